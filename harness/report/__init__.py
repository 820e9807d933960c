"""Output for the user: reports, as text or as pages, and progress."""
