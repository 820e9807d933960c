"""Finds idle GPUs, and reserves them for the length of a run."""
