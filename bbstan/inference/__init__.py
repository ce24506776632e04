"""The inference methods. Each takes a model and returns `Draws`."""
