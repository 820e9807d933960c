"""The one way to reserve devices and run a stage of the trainer, on one node or several."""
