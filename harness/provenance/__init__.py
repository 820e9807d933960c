"""Inspects existing runs: their state, whether they match their receipts, and how two of them differ."""
