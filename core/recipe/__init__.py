"""Recipes: every setting of a run, and how it is loaded."""
