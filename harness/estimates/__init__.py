"""Estimates of a run's memory and disk, made without weights, torch or a GPU."""
