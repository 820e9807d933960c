"""`scorewright archive`: splits a folder into parts, for moving large checkpoints over an unreliable link."""
