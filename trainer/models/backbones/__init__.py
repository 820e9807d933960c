"""Runs a model without its head, by its own `forward`."""
