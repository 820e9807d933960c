"""Finds a run's model and data, on disk or on the hub, and checks them against their pins."""
