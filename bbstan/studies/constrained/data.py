"""The tutorial's observations, simulated or supplied by the user."""

from typing import Any

import numpy as np

from bbstan.data import read_observations
from bbstan.errors import ArgumentError, DataError
from bbstan.numerics.arrays import Floats
from bbstan.runtime.seeds import create_random_stream
from bbstan.runtime.validation import validate_integer

DEFAULT_N, MAX_N = 30, 1_000_000


def load_observations(data: Any, n: int | None, seed: int) -> Floats:
    """Return the column `y` of `data`, or `n` standard normal draws if `data` is None."""
    if data is None:
        return create_random_stream(seed).standard_normal(
            validate_integer("n", DEFAULT_N if n is None else n, 1, MAX_N)
        )
    y = read_observations(data, "y")[0]
    if n not in (None, len(y)):
        raise ArgumentError("n applies only to simulated data. Omit it when data is given.")
    validate_integer("The number of observations", len(y), 1, MAX_N)
    if not 1e-9 <= np.abs(y).max() <= 1e9:
        raise DataError(
            f"The largest absolute value of y is {np.abs(y).max():g}, but must be between 1e-9 and 1e9 to estimate "
            "sigma. Give data that are not all zero, rescaled if necessary."
        )
    return y


def rotate_to_nonzero_start(y: Floats) -> Floats:
    """Rotate `y` if it starts near zero: given a prefix of zeros, the posterior of sigma would collapse to 0."""
    return y if abs(y[0]) > 1e-4 * np.abs(y).max() else np.roll(y, -np.abs(y).argmax())
