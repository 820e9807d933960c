"""The prepare stage, which tokenises the staged rows without a GPU."""
