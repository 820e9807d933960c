"""One module for each stage that the harness can ask for."""
