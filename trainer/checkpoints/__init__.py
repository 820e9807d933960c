"""Checkpoints: safetensors and JSON, by parameter name, so that any number of ranks can read them."""
