"""Training data: file readers, column layouts, rows, and the order in which they are trained on."""
