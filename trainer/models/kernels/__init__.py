"""The ways to compute attention and the elementwise parts of a layer, and the choice among them."""
