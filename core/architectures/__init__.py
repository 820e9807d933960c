"""What is known about each model type without loading it."""
