"""Output for the user: terminal text, progress, plots and HTML pages."""
