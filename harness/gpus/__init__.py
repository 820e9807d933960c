"""Finding idle GPUs, and keeping them for the length of a run."""
