"""The torch-free code that the harness and the trainer share. Its modules are not a public API."""

__version__ = "0.2.0"
