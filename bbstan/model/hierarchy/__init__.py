"""A hierarchical program as a few hyperparameters and the latent rest. It needs no independent groups.

`hyperparameters` makes the split. `model` integrates the latent parameters out by Laplace's method, `search` finds
that marginal's maxima, and `modes` turns them into Gaussians on all the parameters.
"""
