"""The host's side of `eval`, `score`, `best-of-n` and `serve`."""
