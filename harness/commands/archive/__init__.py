"""`scorewright archive`: a folder cut into parts, for moving large checkpoints over an unreliable link."""
