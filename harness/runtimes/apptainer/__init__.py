"""The Apptainer runtime."""
