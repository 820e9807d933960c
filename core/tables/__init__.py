"""Bytes to records: one streaming reader for each file format."""
