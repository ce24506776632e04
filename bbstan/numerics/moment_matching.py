"""Importance weighted moment matching (Paananen, Piironen, Bürkner and Vehtari, 2021).

Affine maps move a proposal's draws until their moments equal their importance-weighted moments. A map's Jacobian is
constant, so the density of the moved draws is known up to the proposal's own normalising constant.

Unlike in the paper, the map is cross-fitted: each half of the draws is moved by the map of the other half. A map
suppresses the largest weights of the draws that it was fitted to, which lowers their Pareto k and hides the bias.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Floats
from bbstan.numerics.gaussian import Gaussian, compute_cholesky_from_root, compute_whitener
from bbstan.numerics.psis import PARETO, PSIS, smooth_importance_ratios


class MomentMatchingSettings(NamedTuple):
    max_evaluations: int = 12
    """Of the target, in fitting one map. More would cost as much as sampling the target."""
    sufficient_efficiency: float = 0.5
    """The efficiency at which a map with an acceptable Pareto k is final."""
    min_draws_per_dimension: int = 10
    """With fewer, a weighted covariance matrix is too noisy to match."""
    min_efficiency: float = 0.025
    """The weights' effective sample size over the number of draws: 100 of 4,000, or an error of 0.1 sd in a mean."""
    min_gain: float = 1.05
    """The factor by which a map must raise the efficiency. A smaller gain is mostly a fit to the draws' noise."""


MOMENT_MATCHING = MomentMatchingSettings()


@dataclass(frozen=True, eq=False)
class ImportanceSample:
    """Draws with their importance ratios."""

    points: Floats
    log_ratios: Floats
    """The mean of their exponentials estimates the target's normalising constant over the original proposal's."""
    worst_half_efficiency: float = 1.0
    """If one half's map fails, that half's ratios are all too small, and the pooled weights do not show it."""

    @cached_property
    def _psis(self) -> PSIS:
        return smooth_importance_ratios(self.log_ratios)

    @property
    def pareto_k(self) -> float:
        return self._psis.pareto_k

    @cached_property
    def weights(self) -> Floats:
        """Pareto-smoothed, with a sum of 1."""
        return np.exp(self._psis.log_weights)

    @property
    def efficiency(self) -> float:
        """The effective sample size of `weights`, over the number of draws, and at most that of either half."""
        if not self.weights.any():
            return 0.0
        return min(float(1 / (len(self.weights) * (self.weights @ self.weights))), self.worst_half_efficiency)

    def is_reliable(self, max_k: float) -> bool:
        return self.pareto_k <= max_k and self.efficiency >= MOMENT_MATCHING.min_efficiency


class _AffineMap(NamedTuple):
    """Subtracts `origin`, and treats the result as the noise of `gaussian`."""

    origin: Floats
    gaussian: Gaussian

    @property
    def log_determinant(self) -> float:
        return float(np.log(self.gaussian.diagonal).sum())

    def transform_points(self, points: Floats) -> Floats:
        return self.gaussian.transform_noise(points - self.origin)


def match_moments(
    points: Floats,
    log_proposal: Floats,
    compute_log_target: Callable[[Floats], Floats],
    log_ratios: Floats | None = None,
    max_k: float = PARETO.finite_variance_k,
) -> ImportanceSample:
    """Move draws towards a target until their importance weights are reliable, or no map improves them.

    Parameters
    ----------
    points : ndarray
        Draws of the proposal in unconstrained coordinates, of shape (draws, dims). Markov chains follow one another.
    log_proposal : ndarray
        The proposal's log density at `points`, up to a constant.
    compute_log_target : callable
        Returns the target's log density at rows of points, up to a constant. NaN counts as zero density.
    log_ratios : ndarray, optional
        The log target less `log_proposal` at `points`, if the caller has it.
    max_k : float
        The largest acceptable Pareto k. Draws that are reliable already are not moved.

    Returns
    -------
    ImportanceSample
        The moved draws, in the same order. The caller must check `is_reliable`.
    """
    if log_ratios is None:
        log_ratios = compute_log_target(points) - log_proposal
    sample = ImportanceSample(points, _replace_nan(log_ratios))
    if sample.is_reliable(max_k):
        return sample

    def move_draws(draws: slice, affine_maps: Sequence[_AffineMap]) -> ImportanceSample:
        if not affine_maps:
            return ImportanceSample(points[draws], sample.log_ratios[draws])
        moved = points[draws]
        for affine_map in affine_maps:
            moved = affine_map.transform_points(moved)
        log_determinant = sum(affine_map.log_determinant for affine_map in affine_maps)
        return ImportanceSample(
            moved, _replace_nan(compute_log_target(moved) - log_proposal[draws] + log_determinant)
        )

    first, second = slice(len(points) // 2), slice(len(points) // 2, None)
    halves = [
        move_draws(held_out, _fit_maps(partial(move_draws, training), max_k))
        for held_out, training in ((first, second), (second, first))
    ]
    return ImportanceSample(
        np.vstack([half.points for half in halves]),
        np.concatenate([half.log_ratios for half in halves]),
        min(half.efficiency for half in halves),
    )


def _fit_maps(move_draws: Callable[[list[_AffineMap]], ImportanceSample], max_k: float) -> list[_AffineMap]:
    """Return maps to apply in order. Each is the simplest one that raises the efficiency."""
    affine_maps: list[_AffineMap] = []
    sample = move_draws(affine_maps)
    candidates = _generate_maps(sample)
    for _ in range(MOMENT_MATCHING.max_evaluations):
        is_final = sample.pareto_k <= max_k and sample.efficiency >= MOMENT_MATCHING.sufficient_efficiency
        if is_final or (candidate := next(candidates, None)) is None:
            break
        moved = move_draws([*affine_maps, candidate])
        if moved.efficiency > MOMENT_MATCHING.min_gain * sample.efficiency:
            affine_maps.append(candidate)
            sample, candidates = moved, _generate_maps(moved)
    return affine_maps


def _replace_nan(log_ratios: Floats) -> Floats:
    return np.where(np.isnan(log_ratios), -math.inf, log_ratios)


def _generate_maps(sample: ImportanceSample) -> Iterator[_AffineMap]:
    """Yield the maps that match the mean, also the sds, and also the covariance."""
    points, weights = sample.points, sample.weights
    if not weights.any():
        return
    (draw_count, dims), mean, weighted_mean = points.shape, points.mean(axis=0), weights @ points
    yield _AffineMap(mean, Gaussian(weighted_mean, np.ones(dims)))

    deviations = points - mean
    weighted_deviations = np.sqrt(weights * draw_count)[:, None] * (points - weighted_mean)
    sds, weighted_sds = np.linalg.norm(deviations, axis=0), np.linalg.norm(weighted_deviations, axis=0)
    if not (sds.all() and weighted_sds.all()):
        return
    yield _AffineMap(mean, Gaussian(weighted_mean, weighted_sds / sds))

    if 1 < dims <= draw_count / MOMENT_MATCHING.min_draws_per_dimension:
        root, weighted_root = map(compute_cholesky_from_root, (deviations.T, weighted_deviations.T))
        if root.diagonal().all() and weighted_root.diagonal().all():
            yield _AffineMap(mean, Gaussian(weighted_mean, weighted_root @ compute_whitener(root)))
