"""The runtimes that the trainer can run in. No other package knows which ones exist."""
