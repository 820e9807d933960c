"""Turns tokenized rows into each rank's micro-batches."""
