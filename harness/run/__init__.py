"""A training run on the host: its request, its supervisor and its stages."""
