"""What a run will need, worked out without weights, torch or a GPU."""
