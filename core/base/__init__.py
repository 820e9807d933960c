"""Errors, JSON documents, hashing, atomic writes and file locks."""
