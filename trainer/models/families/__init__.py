"""Our layer code for transformers-4.48. Each module defines `FAMILY`, and core/architectures/table.py names them."""
