"""`scorewright replay`: trains a run again, and compares its updates and outputs with the recorded ones."""
