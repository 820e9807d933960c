"""Turns conversations and images into a model's inputs."""
