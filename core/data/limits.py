"""How large data may be. Each is well above real use, and keeps a damaged or hostile file from filling the host."""

MAX_ROW_BYTES = 64 << 20
MAX_TEXT_CHARACTERS = 4_000_000
MAX_NESTING = 32
MAX_RESPONSES = 1024
MAX_IMAGES = 64
MAX_IMAGE_BYTES = 256 << 20
MAX_PIXELS = 120_000_000
MAX_ASPECT = 200
"""Processors scale an image's short side up, and a thin line would become gigabytes."""
MAX_EXPANSION = 200
"""A gzip file may grow this many times, beyond its first FREE_EXPANSION_BYTES."""
FREE_EXPANSION_BYTES = 32 << 20
