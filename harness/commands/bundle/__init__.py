"""`scorewright bundle`: gathers what a replay needs on a host with no network."""
