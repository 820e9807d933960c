"""Rows of training data, whatever file they came from, and the order in which they are trained on."""
