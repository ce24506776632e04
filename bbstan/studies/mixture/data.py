"""The experiment's observations, simulated or supplied by the user."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bbstan.data import read_observations
from bbstan.errors import ArgumentError, DataError
from bbstan.numerics.arrays import Floats
from bbstan.runtime.seeds import create_random_stream
from bbstan.runtime.validation import validate_integer

TRUE_SHARES, TRUE_MEANS = np.array([0.1, 0.3, 0.6]), np.array([0.0, 2.0, 4.0])
TRUE_PARAMETERS = {"share": TRUE_SHARES, "mu": TRUE_MEANS, "sigma": np.ones(3)}
ASYMMETRIC_PRIOR_MEAN = [-0.2, 0.0, 0.2]
DEFAULT_N, MIN_N, MAX_N = 1000, 20, 20_000
NARROW_N, NARROW_SD = 400, 0.35
"""The sample size and component sd for the asymmetric prior, at which the six modes are well separated."""

_MIXTURE_MEAN = TRUE_SHARES @ TRUE_MEANS
_MIXTURE_SD = np.sqrt(1 + TRUE_SHARES @ (TRUE_MEANS - _MIXTURE_MEAN) ** 2)


@dataclass(frozen=True)
class Observations:
    train: Floats
    test: Floats
    asymmetric_train: Floats
    """The training data for the experiment with the asymmetric prior."""

    def to_stan_data(self, y: Floats) -> dict[str, Any]:
        """Return the data of `stan/mixture.stan` for training data `y`, with the symmetric prior."""
        sizes = {"K": 3, "N": len(y), "N_test": len(self.test)}
        return sizes | {"y": y, "y_test": self.test, "prior_mean": np.zeros(3)}


def load_observations(data: Any, n: int | None, seed: int) -> Observations:
    """Simulate observations, or rescale `data` to the mean and sd that the initial values and priors assume."""
    rng = create_random_stream(seed)
    if data is None:
        n = validate_integer("n", DEFAULT_N if n is None else n, MIN_N, MAX_N)

        def simulate_mixture(size: int, sd: float) -> Floats:
            return rng.normal(rng.choice(TRUE_MEANS, size, p=TRUE_SHARES), sd)

        return Observations(
            simulate_mixture(n, 1), simulate_mixture(n // 4, 1), simulate_mixture(NARROW_N, NARROW_SD)
        )
    if n is not None:
        raise ArgumentError("n applies only to simulated data. Omit it when data is given.")
    y = read_observations(data, "y")[0]
    validate_integer("The number of observations", len(y), MIN_N, MAX_N)
    if (distinct_count := len(np.unique(y))) < 10:
        raise DataError(
            f"y has {distinct_count} distinct values. A mixture of normals needs continuous data, with at least 10."
        )
    y = y / np.abs(y).max()  # Prevents overflow in the variance.
    rescaled = _MIXTURE_MEAN + _MIXTURE_SD * (y - y.mean()) / y.std()
    test, train = np.split(rng.permutation(rescaled), [len(y) // 5])
    return Observations(train, test, train[:DEFAULT_N])
