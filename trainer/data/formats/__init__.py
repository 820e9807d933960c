"""One module for each way to store records. Each reads a few at a time."""
