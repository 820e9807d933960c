"""Scores rows with trained models: from a file, or as a server."""
