"""The two places where the trainer can run: a container, and a virtual environment."""
