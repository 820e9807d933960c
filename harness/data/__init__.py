"""Reads, audits, splits and stages a run's data on the host, and has it tokenized."""
