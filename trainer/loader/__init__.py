"""Turns tokenised rows into each rank's micro-batches."""
