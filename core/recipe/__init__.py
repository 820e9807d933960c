"""Recipes: the settings of a run, and how they are loaded."""
