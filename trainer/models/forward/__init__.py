"""Computes any model by its own `forward`, with our attention registered in it. Only transformers-5 uses it."""
