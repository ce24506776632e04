"""The jackknife's calibration: the effect of deleting units, measured at the posterior mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from bbstan.inference.calibration.adjustment import (
    adjust_variances,
    find_unidentified_columns,
    report_withheld,
)
from bbstan.inference.calibration.deletions import count_degrees_of_freedom, count_units, get_unit_name
from bbstan.inference.calibration.intervals import Calibration
from bbstan.inference.calibration.local_model import LocalModel
from bbstan.inference.calibration.support import find_support, flag_scale_columns
from bbstan.inference.calibration.thresholds import THRESHOLDS
from bbstan.inference.jackknife.influence import split_indices
from bbstan.inference.jackknife.observations import Observations
from bbstan.model.weighted.design import Design
from bbstan.numerics.arrays import Bools, Floats, Ints

_MAX_REFITTED_UNITS = 128
"""For `influence`: this many units of the highest leverage, and as many of the largest influence."""
_MIN_LIKELIHOOD_SHARE = 0.3
_IMMOBILE_VARIANCE_RATIO = 0.05
"""Counted trials that differ reproduce about all of the variance that the likelihood implies."""


@dataclass(frozen=True)
class Linearization:
    """The local model at the posterior mean, and each column's regression on its coordinates."""

    local: LocalModel
    gradients: Floats
    """Of shape (dims, columns)."""

    @classmethod
    def from_draws(cls, observations: Observations, points: Floats, values: Floats) -> "Linearization | None":
        """Return None where the rows are not independent units, or `LocalModel` does not apply."""
        if observations.unintegrated_effects or points.shape[1] > min(
            THRESHOLDS.max_refit_dims, len(points) // 4
        ):
            return None
        centre = points.mean(axis=0)
        basis, triangle = np.linalg.qr(points - centre)
        local = LocalModel.from_point(observations.weighted, centre, triangle.T / np.sqrt(len(points)))
        if local is None or not np.diag(triangle).all():
            return None
        offsets = np.nan_to_num(values - values[0], posinf=0, neginf=0)
        return cls(local, local.scale.T @ np.linalg.solve(triangle, basis.T @ offsets))

    def correct_influences(self, influences: Floats, unit_of_weight: Ints) -> Floats:
        """Add the higher-order effect of deletion to the first-order `influences` of the units on the first column."""
        length, axes = np.linalg.norm(self.gradients[:, 0]), np.eye(len(self.gradients))
        if not length:
            return influences
        scores = next(self.local.differentiate_weights(self.gradients[:, :1].T / length))[0, :, 0]
        traces = reduce(np.add, (batch[1].sum(axis=1) for batch in self.local.differentiate_weights(axes)))
        linear, leverages = np.bincount(unit_of_weight, length * scores), np.bincount(unit_of_weight, traces)
        units = np.unique([np.argsort(-np.abs(key))[:_MAX_REFITTED_UNITS] for key in (leverages, linear)])
        corrected = influences.copy()
        for chunk in split_indices(len(units), len(unit_of_weight)):
            weights = np.where(unit_of_weight == units[chunk, None], THRESHOLDS.residual_weight, 1.0)
            corrected[units[chunk]] -= self.local.refit(weights) @ self.gradients[:, 0] + linear[units[chunk]]
        return corrected


def _flag_identical_counts(linearization: Linearization, variances: Floats) -> Bools:
    """Flag the columns that the likelihood determines but no deletion moves, as when an arm's trials all failed."""
    gradients = linearization.gradients
    expected = (gradients * (linearization.local.likelihood_information @ gradients)).sum(axis=0)
    is_informed = expected > _MIN_LIKELIHOOD_SHARE * np.square(gradients).sum(axis=0)
    return np.asarray(is_informed & (variances < _IMMOBILE_VARIANCE_RATIO * expected))


def calibrate_jackknife(
    observations: Observations,
    design: Design,
    points: Floats,
    values: Floats,
    columns: Sequence[str],
    robust_sd: Floats,
    robust_sd_mcse: Floats,
    conditional_variances: Floats,
) -> tuple[Calibration, Ints | None]:
    """Correct each column's `robust_sd`. Its `conditional_variances` are not estimated from the units, and stay.

    It also returns the indices of the columns that one unit determines, or None if leverage could not be measured.
    """
    weighted, unit_count, max_degrees = (
        observations.weighted,
        count_units(design),
        count_degrees_of_freedom(design),
    )
    unit_name = get_unit_name(design, observations.marginal is not None)
    sampling_variances = np.maximum(np.square(robust_sd) - conditional_variances, 0)
    variances, degrees = (
        sampling_variances * unit_count / max_degrees,
        np.full(len(columns), float(max_degrees)),
    )
    bias, is_unidentified = np.zeros(len(columns)), np.zeros(len(columns), dtype=bool)
    immobile = None
    centre = points.mean(axis=0)
    scale = (points[:: max(1, len(points) // 200)] - centre).T
    bounds = find_support(
        weighted, observations.outputs, design, values, centre, scale / np.sqrt(scale.shape[1])
    )
    if linearization := Linearization.from_draws(observations, points, values):
        local, gradients = linearization.local, linearization.gradients
        effects = local.measure_deletions(design)
        shifts, refitted = effects.newton_shifts.copy(), np.flatnonzero(effects.needs_refit)
        for chunk in split_indices(len(refitted), weighted.count) if len(refitted) else []:
            shifts[refitted[chunk]] = local.refit(effects.deletions.select_rows(refitted[chunk]))
        # The regression of a random column has Monte Carlo error, so only the others are tested.
        is_deterministic = conditional_variances <= 1e-12 * np.square(gradients).sum(axis=0)
        adjustment = adjust_variances(
            effects.deletions,
            shifts @ gradients,
            effects.linear_shifts @ gradients,
            effects.information,
            gradients,
            flag_scale_columns(weighted, bounds) & is_deterministic,
            effects.remaining_scores,
        )
        corrected = sampling_variances + adjustment.variance - adjustment.linear_variance
        # Within its Monte Carlo error, the estimate from the draws does not lower that of the deletions.
        plausible = corrected + np.square(robust_sd + 2 * robust_sd_mcse) - np.square(robust_sd)
        set_error = np.sqrt(2 / len(effects.deletions) - 2 / unit_count)  # From deleting the units in sets.
        floors = [
            variances,
            np.minimum((1 - 2 * set_error) * adjustment.variance, plausible),
            adjustment.min_variance,
        ]
        variances, degrees = np.max([corrected, *floors], axis=0), adjustment.degrees_of_freedom
        is_unidentified = is_deterministic & find_unidentified_columns(
            local.likelihood_information, gradients
        )
        bias = adjustment.bias
        if effects.information is not None:
            is_immobile = adjustment.has_single_unit
            if (design.counts > 1).any():
                is_immobile = is_immobile | _flag_identical_counts(linearization, adjustment.variance)
            immobile = np.flatnonzero(is_deterministic & is_immobile & ~is_unidentified)

    totals = variances + conditional_variances
    with np.errstate(all="ignore"):
        degrees = np.fmin(degrees * np.square(totals / variances), max_degrees)
    totals[is_unidentified] = np.nan

    calibration = Calibration(
        standard_error=np.sqrt(totals),
        linear_sd=robust_sd,
        degrees_of_freedom=degrees,
        bias=bias,
        bounds=bounds,
        unit_count=unit_count,
        unit_name=unit_name,
        withheld=report_withheld(columns, unit_name, unidentified=is_unidentified),
    )
    return calibration, immobile
