"""Samples responses from a policy."""
