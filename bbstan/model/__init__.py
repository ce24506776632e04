"""Log densities with named parameters: a Stan program with its data, a Python function, and their weighted forms."""
