"""One module for each vision family, which defines `FAMILY`. core/architectures/table.py names them."""
