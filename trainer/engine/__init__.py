"""The DeepSpeed ZeRO-2 optimizer, its checkpoint shards and its gradient fingerprints."""
