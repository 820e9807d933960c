"""The training stage: the loop, evaluation and checkpoints."""
