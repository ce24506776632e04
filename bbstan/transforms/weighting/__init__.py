"""Weight the likelihood: rewrite a program so that each observation's terms are multiplied by its weight.

`program` is the entry point. `terms` rewrites each statement, using `weights` to select the weights, `densities`
and `closed_forms` for vectorised densities, and `vectorization` for loops. `declared` handles a program that
declares its own weights.
"""
