"""Holds and updates weights: the engines that train them, checkpoint shards, sharding, and parking on the host."""
