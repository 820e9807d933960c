"""Turns rows into named scores, for RL, `score` and the server."""
