"""One module for each model family, which defines `FAMILY`. core/architectures/table.py names them."""
