"""What the harness asks of the trainer, and what the trainer answers."""
