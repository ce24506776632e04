"""Quantiles of Student's t. Importing scipy for them would take longer than a typical bootstrap does."""

from math import lgamma
from statistics import NormalDist

import numpy as np

from bbstan.numerics.arrays import Floats

_NODE_COUNT, _MAX_ITERATIONS = 48, 60
_MAX_DEGREES = 1e6
"""Beyond this, the normalising constant loses more to rounding than the quantile changes."""


def compute_t_multipliers(degrees_of_freedom: Floats, level: float) -> Floats:
    """Return t such that P(|T| < t) is `level`, for each of `degrees_of_freedom`, which are at least 1.

    With t = sqrt(degrees) sinh(u), the density of u is proportional to cosh(u)^-degrees. Its integral is concave,
    so Newton's method converges from the normal quantile, which is too small.
    """
    degrees = np.minimum(degrees_of_freedom, _MAX_DEGREES)
    log_constants = [lgamma((value + 1) / 2) - lgamma(value / 2) for value in degrees.tolist()]
    constants = 2 * np.exp(log_constants) / np.sqrt(np.pi)
    nodes, weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
    limits = np.arcsinh(NormalDist().inv_cdf((1 + level) / 2) / np.sqrt(degrees))
    for _ in range(_MAX_ITERATIONS):
        masses = weights @ np.cosh(np.outer((nodes + 1) / 2, limits)) ** -degrees * limits / 2
        steps = (level / constants - masses) * np.cosh(limits) ** degrees
        limits += steps
        if not (np.abs(steps) > 1e-8 * limits).any():
            break
    return np.asarray(np.sqrt(degrees) * np.sinh(limits))
