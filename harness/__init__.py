"""The host side of Scorewright: it checks inputs, launches the trainer and records runs. Its modules are private."""
