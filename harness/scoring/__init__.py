"""`eval`, `score`, `best-of-n`, `serve` and `export`, on the host's side."""
