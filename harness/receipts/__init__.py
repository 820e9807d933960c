"""The receipt of a run, its signature, and the other records in a run folder."""
