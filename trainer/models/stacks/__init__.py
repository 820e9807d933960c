"""Everything in which the two stacks differ. `current.STACK` is the one that is installed."""
