"""Resuming a run that was stopped or killed."""
