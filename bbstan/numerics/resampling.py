"""Resampling of weighted points to equal weights."""

import numpy as np

from bbstan.numerics.arrays import Floats, Ints


def resample_systematic(weights: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Draw indices by systematic resampling (Kitagawa, 1996).

    Parameters
    ----------
    weights : ndarray
        Non-negative, with any sum.
    count : int
        The number of indices to draw.

    Returns
    -------
    ndarray
        Indices in increasing order. The count of each is within one of its expectation.
    """
    edges = np.cumsum(weights)
    return np.searchsorted(edges, (rng.random() + np.arange(count)) / count * edges[-1])
