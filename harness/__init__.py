"""The part of Scorewright that decides and records. It runs on the host, and its modules are private."""
