"""Archives: a folder cut into parts, for moving 80 GB through a hub or a bad link."""
