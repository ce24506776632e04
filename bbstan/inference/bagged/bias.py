"""The check that weights have not biased a learned scale.

Weights on an effect's observations add noise to that effect. Unless the effect is integrated out and its group is
weighted whole, the model reads the noise as spread between effects, and every bag errs in the same direction.
"""

from collections.abc import Sequence

import numpy as np

from bbstan.errors import UnsupportedModelError
from bbstan.inference.bagged.result import BaggedDraws, decompose_variance
from bbstan.inference.bagged.thresholds import THRESHOLDS
from bbstan.numerics.arrays import Floats, get_column_variable


class BiasedBagsError(UnsupportedModelError):
    """The bags are centred away from the posterior in the parameter `column`."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


def require_unbiased_bags(fit: BaggedDraws, posterior: Floats, effects: Sequence[str]) -> None:
    """Raise if the pool's distance from `posterior`, the unweighted draws, costs an interval its coverage.

    Only the parameters outside `effects` are checked.
    """
    from scipy.special import ndtri

    pool, medians = fit.values[:, : fit.parameter_count], np.median(posterior, axis=0)
    is_checked = posterior.std(axis=0) > 1e-12 * np.abs(medians)
    is_checked &= [
        get_column_variable(column) not in effects for column in fit.stan_columns[: fit.parameter_count]
    ]
    # Shifts are in the pool's sds. They come from a share of the draws, which is the same on any scale.
    signs = np.sign(pool - medians)
    shifts = np.abs(ndtri((1 + np.nanmean(signs, axis=0)) / 2))
    within, between = decompose_variance(pool, fit.bag)
    with np.errstate(invalid="ignore"):
        # The estimate's error is taken as the larger of the posterior sd and the robust sd.
        error_sds = np.sqrt(np.maximum(within, between) / (within + between))
    excesses = shifts - (ndtri(0.975) - ndtri(THRESHOLDS.min_coverage) * error_sds)
    excesses = np.where(is_checked & ~np.isnan(excesses), excesses, 0)
    index = int(excesses.argmax())
    if excesses[index] <= 0:
        return
    column, bag_count = fit.columns[index], len(fit.converged)
    message = (
        f"bagged gives a biased {column} for this model: its median is {np.nanmedian(pool[:, index]):.3g} in the bags "
        f"and {medians[index]:.3g} in the posterior. The effects could not be weighted as independent groups, and "
        "weights on their observations add noise that a learned scale reads as spread between effects. Use "
        "`jackknife` for robust errors, or `sample` for the posterior."
    )
    if shifts[index] <= THRESHOLDS.chance_shift_z / np.sqrt(bag_count):
        message += f" With bags={bag_count} this could be chance, which more bags would rule out."
    raise BiasedBagsError(message, column)
