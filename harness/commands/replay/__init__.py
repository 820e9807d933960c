"""`scorewright replay`: trains a run again, and compares every update with the recorded one."""
