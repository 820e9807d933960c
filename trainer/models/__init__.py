"""Models: chat rendering, image inputs, networks, attention, adapters, loading and export."""
