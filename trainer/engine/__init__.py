"""Holds and updates weights: the engine that trains them, its checkpoint shards, and parking for frozen ones."""
