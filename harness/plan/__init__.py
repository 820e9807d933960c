"""`scorewright plan`: what a run would do and need."""
