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
"""A compressed file may decompress to this many times its size, plus FREE_EXPANSION_BYTES."""
FREE_EXPANSION_BYTES = 32 << 20
MAX_XZ_MEMORY = 256 << 20
"""An xz file says how much memory to unpack it with. `xz -9` needs 65 MiB."""
MAX_WORKBOOK_BYTES = 512 << 20
"""An Excel workbook's size once unzipped. Unlike the other formats, a sheet is loaded whole."""
MAX_SHEET_CELLS = 20_000_000
"""The rectangle from A1 to a sheet's last row and column with a value. Even its empty cells take 32 bytes each."""
MAX_WORKBOOK_MEMORY = 2 << 30
MAX_WORKBOOK_SECONDS = 60
