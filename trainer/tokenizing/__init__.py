"""Tokenizes the staged rows, without a GPU."""
