"""The exact posterior: mu integrates out in closed form, and log sigma by quadrature.

Teachers' copies of the "Constraints" lesson import `posterior` and `moments`, so those names are public.
"""

import numpy as np
import pandas as pd

from bbstan.numerics.arrays import Floats

_REFINEMENT_COUNT = 3
_LOG_DENSITY_RANGE = 25
"""The grid covers the region where the log density is within this distance of its maximum."""


def posterior(y: Floats, with_jacobian: bool = True) -> pd.DataFrame:
    """Return the densities of log sigma and of sigma, on an even grid of log sigma that covers the posterior."""
    mu_mean = y.sum() / (len(y) + 1)
    sum_of_squares = np.sum((y - mu_mean) ** 2) + mu_mean**2
    exponent = len(y) + (not with_jacobian)

    @np.errstate(over="ignore")
    def compute_log_density(log_sigma: Floats) -> Floats:
        return -exponent * log_sigma - sum_of_squares * np.exp(-2 * log_sigma) / 2 - log_sigma**2 / 18

    grid = np.linspace(-250, 250, 801)
    log_density = compute_log_density(grid)
    for _ in range(_REFINEMENT_COUNT):
        support = np.flatnonzero(log_density > log_density.max() - _LOG_DENSITY_RANGE)
        grid = np.linspace(grid[max(support[0] - 1, 0)], grid[min(support[-1] + 1, len(grid) - 1)], len(grid))
        log_density = compute_log_density(grid)
    density = np.exp(log_density - log_density.max())
    density /= np.trapezoid(density, grid)
    return pd.DataFrame(
        {
            "log_sigma": grid,
            "log_sigma_density": density,
            "sigma": np.exp(grid),
            "sigma_density": density / np.exp(grid),
        }
    )


def moments(grid: pd.DataFrame) -> tuple[float, float]:
    """Return the mean and sd of log sigma, from the result of `posterior`."""
    mean = np.average(grid["log_sigma"], weights=grid["log_sigma_density"])
    variance = np.average((grid["log_sigma"] - mean) ** 2, weights=grid["log_sigma_density"])
    return float(mean), float(variance**0.5)


def compute_quantiles(grid: pd.DataFrame, *probabilities: float) -> Floats:
    """Return quantiles of log sigma, from the result of `posterior`."""
    density = grid["log_sigma_density"].to_numpy()
    return np.interp(probabilities, (density.cumsum() - density / 2) / density.sum(), grid["log_sigma"])
