"""`scorewright compare`: which settings won, from what the runs recorded. It needs no model and no data."""
