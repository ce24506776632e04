"""The optimum of every bootstrap draw. `planning` does the shared work, and `fitting` solves a batch of draws."""
