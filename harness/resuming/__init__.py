"""Going on with a run that was stopped or killed."""
