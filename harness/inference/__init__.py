"""Uses models as they are: `score`, `generate`, `best-of-n` and `serve`."""
