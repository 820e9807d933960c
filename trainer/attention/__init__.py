"""Attention over a pack: one entry point, its kernels, and the cache of keys and values."""
