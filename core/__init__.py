"""The torch-free language that the harness and the trainer share. Its modules are private."""

__version__ = "0.1.0"
