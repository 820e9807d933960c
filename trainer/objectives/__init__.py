"""What each kind of model is trained to do."""
