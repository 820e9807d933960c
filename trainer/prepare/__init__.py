"""The prepare stage, which tokenizes the staged rows without a GPU."""
