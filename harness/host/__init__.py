"""This machine and this installation: paths, cache, source snapshot, stacks, pins and signals."""
