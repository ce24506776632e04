"""Sparse Hessians from gradients alone, their Cholesky factors, and conditional modes, all batched.

Read in this order: `pattern` finds the nonzero entries, `layout` splits the coordinates into independent blocks and a
dense border, `coloring` groups the columns that share a gradient, `factor` factorises, `hessian` evaluates, and `modes`
runs Newton's method.
"""

from bbstan.numerics.sparse.factor import ArrowFactor, ArrowMatrix
from bbstan.numerics.sparse.hessian import SparseHessian, build_sparse_hessian
from bbstan.numerics.sparse.modes import ConditionalModes, find_conditional_modes

__all__ = [
    "ArrowFactor",
    "ArrowMatrix",
    "ConditionalModes",
    "SparseHessian",
    "build_sparse_hessian",
    "find_conditional_modes",
]
