"""`scorewright eval`: measures scorers on labelled rows, and policies on held-out prompts."""
