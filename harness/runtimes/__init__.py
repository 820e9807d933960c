"""The places where the trainer can run. No other package knows which ones exist."""
