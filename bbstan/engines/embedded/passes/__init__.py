"""Passes over the MIR. `compiler.py` gives their order, and `subset.py` states what may remain after them."""
