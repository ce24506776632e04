"""Detection of the unconstrained coordinates that parameterise correlations."""

import numpy as np

from bbstan.numerics.arrays import Bools, Ints
from bbstan.numerics.target import Coordinates


def find_correlation_coordinates(bijector: Coordinates) -> tuple[Ints, Bools]:
    """Return the correlation coordinates, and for each a mask of the parameter values that it determines.

    With the other coordinates at 0, an off-diagonal correlation is an odd function of its coordinate, in (-1, 1).
    """
    bounded = np.flatnonzero(bijector.nonlinear_mask)
    steps = np.eye(bijector.dims)[bounded]
    forward, backward = bijector.forward(steps), bijector.forward(-steps)
    is_odd = np.isclose(forward, -backward) & (forward != 0) & (np.abs(forward) < 1)
    is_correlation = np.asarray(is_odd.any(axis=1))
    return bounded[is_correlation], is_odd[is_correlation]
