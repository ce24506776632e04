"""Group the terms: rewrite a program so that every term that reads a group effect has a weight.

`program` is the entry point. `slots` assigns weights to the terms that have no rows, and `jacobians` writes out the
log Jacobians of the effects' constraints.
"""
