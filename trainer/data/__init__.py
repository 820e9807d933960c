"""Preference data, from the user's files to token ids. Nothing here imports torch."""
