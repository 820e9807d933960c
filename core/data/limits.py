"""How large data may be. Each is well above real use, and keeps a damaged or hostile file from filling the host."""

MOST_ROW_BYTES = 64 << 20
MOST_TEXT_CHARACTERS = 4_000_000
MOST_NESTING = 32
MOST_RESPONSES = 1024
MOST_PICTURES = 64
MOST_PICTURE_BYTES = 256 << 20
MOST_PIXELS = 120_000_000
MOST_ASPECT = 200
"""Processors scale a picture's short side up, and a thin line would become gigabytes."""
MOST_EXPANSION = 200
"""A gzip file may grow this many times, beyond its first FREE_EXPANSION_BYTES."""
FREE_EXPANSION_BYTES = 32 << 20
