"""The files and messages that the harness and the trainer exchange."""
