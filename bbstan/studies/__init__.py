"""The reproductions: `free_lunch`, `constrained` and `mixture`. Each has a `run` that returns a `Study`."""
