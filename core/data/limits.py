"""Size limits on input data. Each is well above real use, and keeps a bad file from exhausting the host."""

MAX_ROW_BYTES = 64 << 20
MAX_TEXT_CHARACTERS = 4_000_000
MAX_NESTING = 32
MAX_IMAGES = 64
MAX_IMAGE_BYTES = 256 << 20
MAX_PIXELS = 120_000_000
MAX_ASPECT = 200
"""Processors scale up an image's short side, so a very thin image would grow to gigabytes."""
MAX_EXPANSION = 200
"""A gzip file may decompress to this many times its size, plus FREE_EXPANSION_BYTES."""
FREE_EXPANSION_BYTES = 32 << 20
