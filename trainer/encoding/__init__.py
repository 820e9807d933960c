"""Turns conversations and images into a model's tokens and pixels."""
