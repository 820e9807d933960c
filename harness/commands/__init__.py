"""The logic of the commands that combine several lower layers. It prints no results."""
