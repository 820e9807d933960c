"""Models: loading, backbones, heads and adapters."""
