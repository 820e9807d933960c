"""Speed and memory. docs/figures.md gives the method and the figures."""
