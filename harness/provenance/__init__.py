"""Questions about an existing run: its state, whether it matches its receipt, and how two differ."""
