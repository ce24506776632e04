"""Each observation's influence on a posterior mean: the covariance of the quantity with its log likelihood.

The draws are split into batches that are nearly independent, and each batch gives a separate estimate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from bbstan.inference.jackknife.thresholds import THRESHOLDS
from bbstan.numerics.arrays import Floats, Ints


def split_indices(count: int, width: int) -> list[Ints]:
    """Split `range(count)` into chunks that fit in memory, if each index needs `width` numbers."""
    return np.array_split(np.arange(count), min(count, 1 + count * width // THRESHOLDS.max_batch_values))


@dataclass(frozen=True)
class Covariances:
    """Covariances over the draws with the log likelihood, which is evaluated a few draws at a time."""

    log_likelihood: Callable[[Floats], Floats]
    """From rows of points to an array (points, weights)."""
    points: Floats
    """The draws of the parameters that the log likelihood depends on, chain after chain."""
    row_count: int
    """The number of rows in the data, which sets the cost of the log likelihood."""
    is_integral: bool = False
    """Whether each log likelihood is an integral over group effects, which is costly however few the rows."""

    def estimate_by_batch(self, quantities: Floats, combine: Callable[[Floats], Floats]) -> Floats:
        """Return the covariances with each column of `quantities`, of shape (batches, weights, columns).

        `combine` is a linear map of the weights' axis, such as a sum within clusters. It is applied early, so that
        the covariances of the single weights are never held in memory.
        """
        means, totals = quantities.mean(axis=0), []
        for batch in np.array_split(np.arange(len(self.points)), THRESHOLDS.batch_count):
            # The column of ones gives the mean log likelihood.
            centred = np.column_stack([np.ones(len(batch)), quantities[batch] - means])
            points, coefficients = self._thin_and_calibrate(self.points[batch], centred)
            parts = (
                combine(self.log_likelihood(points[chunk]).T) @ coefficients[chunk]
                for chunk in split_indices(len(points), self.row_count)
            )
            totals.append((reduce(np.add, parts), centred[:, 1:].mean(axis=0)))
        mean_log_likelihood = np.mean([total[:, :1] for total, _ in totals], axis=0)
        return np.stack([total[:, 1:] - mean_log_likelihood * offsets for total, offsets in totals])

    def _thin_and_calibrate(self, points: Floats, quantities: Floats) -> tuple[Floats, Floats]:
        """Return a subset of `points`, and c such that `f(subset).T @ c` estimates the mean of f times `quantities`.

        The coefficients c are calibrated (Deville and Särndal, 1992): the estimate equals that of all the points if f
        is linear. One observation's log likelihood is nearly linear across a posterior, so little is lost.
        """
        subset_size = max(
            THRESHOLDS.thinned_batch_draws, THRESHOLDS.thinned_draws_per_parameter * points.shape[1]
        )
        step = len(points) // subset_size
        if step <= 1 or (self.row_count <= THRESHOLDS.max_unthinned_rows and not self.is_integral):
            return points, quantities / len(points)
        sds = np.maximum(points.std(axis=0), np.finfo(float).tiny)
        basis = np.column_stack([np.ones(len(points)), (points - points.mean(axis=0)) / sds])
        uncalibrated = quantities[::step] / len(basis[::step])
        residuals = basis.T @ quantities / len(points) - basis[::step].T @ uncalibrated
        return points[::step], uncalibrated + np.linalg.pinv(basis[::step].T, rcond=1e-10) @ residuals
