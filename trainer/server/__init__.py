"""The HTTP server that scores requests."""
