"""One streaming reader for each file format."""
