"""What a run keeps: its folder, checkpoints, exports and evaluations."""
