"""The trainer's processes: launch, process group, determinism, heartbeat and DeepSpeed's import."""
