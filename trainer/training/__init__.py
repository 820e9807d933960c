"""The training loop, with its data loader, evaluation and checkpoints."""
