"""Packs of token sequences that share their prefixes and have no padding."""
