"""The one way to find idle GPUs, reserve them and run a stage of the trainer, on one node or several."""
