"""The change in each column when the levels of one factor are deleted, and the variance that it implies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bbstan.inference.calibration.adjustment import (
    adjust_variances,
)
from bbstan.inference.calibration.deletions import Deletions
from bbstan.inference.calibration.thresholds import THRESHOLDS as CALIBRATION
from bbstan.inference.jackknife.derived import compute_output_changes, flag_variable_columns
from bbstan.inference.jackknife.factors import MultiwayDesign
from bbstan.inference.jackknife.influence import split_indices
from bbstan.inference.jackknife.profile import ProfileModel
from bbstan.inference.jackknife.thresholds import THRESHOLDS
from bbstan.inference.nuts import NutsDraws
from bbstan.model.marginal.coordinates import locate_parameters
from bbstan.model.weighted.design import Design
from bbstan.model.weighted.outputs import OutputsUnderWeights
from bbstan.numerics.arrays import Bools, Floats
from bbstan.results import roles


class FactorVariance(NamedTuple):
    """What the deletion of one factor's levels shows. All but `information` have an entry for each column."""

    linear: Floats
    adjusted: Floats
    degrees_of_freedom: Floats
    squared_error: Floats
    """The sampling variance of `linear`."""
    has_single_unit: Bools
    information: Floats
    """The total that the deletions remove."""


@dataclass(frozen=True)
class LevelDeleter:
    """A `ProfileModel` with each column's gradient in its coordinates."""

    profile: ProfileModel
    outputs: OutputsUnderWeights
    seed: int
    gradients: Floats
    is_conditional: Bools
    """The columns that vary when the coordinates are fixed: they read eliminated effects or random numbers."""
    is_unmeasured: Bools
    """The columns that read eliminated coordinates which belong to no factor."""

    @classmethod
    def from_run(
        cls, run: NutsDraws, design: MultiwayDesign, outputs: OutputsUnderWeights, seed: int
    ) -> "LevelDeleter":
        weighted, points = design.weighted, run.points
        coordinates = locate_parameters(weighted.model)

        def mask_variables(names: Sequence[str]) -> Bools:
            mask = np.zeros(points.shape[1], dtype=bool)
            for name in names:
                mask[coordinates[name]] = True
            return mask

        # Each coordinate that is not eliminated costs one solve for each deletion, so the largest variables go too.
        oversized: list[str] = []
        others = sorted(
            coordinates.keys() - design.level_effects, key=lambda name: (coordinates[name].size, name)
        )
        while len(others) > 1 and mask_variables(others).sum() > min(
            CALIBRATION.max_refit_dims, len(points) // 4
        ):
            oversized.append(others.pop())
        is_eliminated = mask_variables([*design.level_effects, *oversized])
        profile = ProfileModel.from_draws(
            weighted, points, is_eliminated, mask_variables(design.shared_effects)
        )

        step, count, sds = CALIBRATION.difference_step, profile.scale_count, points.std(axis=0)
        jitter = sds * np.random.default_rng(0).uniform(0.5, 1, len(sds))
        offsets = np.vstack(
            [
                0 * sds,
                jitter * is_eliminated,
                jitter * mask_variables(oversized),
                step * profile.directions.T[count:],
            ]
        )
        values = weighted.model.compute_outputs(profile.point + offsets, seed).values
        changes = np.nan_to_num(values[1:] - values[0], posinf=0, neginf=0)
        is_random = flag_variable_columns(run, roles.find_simulated_variables(weighted.model.program))
        is_changed = np.abs(changes[:2]) > 1e-9 * np.nanstd(run.values, axis=0)

        # A regression on the draws gives the gradient of a posterior mean. It fails for a product such as tau * z of
        # coordinates that are far from jointly normal, where the derivative at fixed scales is used.
        uses_regression = is_random | (not design.shared_effects)
        draws = profile.whiten_draws(points)
        draws -= draws.mean(axis=0)
        responses = np.nan_to_num(run.values - run.values[0], posinf=0, neginf=0)
        regression = np.linalg.pinv(draws)[count:] @ responses
        gradients = np.vstack(
            [
                np.linalg.pinv(draws[:, :count]) @ responses,
                np.where(uses_regression, regression, changes[2:] / step),
            ]
        )
        return cls(profile, outputs, seed, gradients, is_changed[0] | is_random, is_changed[1] & ~is_random)

    def _measure_scores(self, deletions: Deletions, has_information: bool) -> tuple[Floats, Floats, Floats]:
        """Return the centred scores, the information, and the columns' direct changes under the weights."""
        scores, information = self.profile.measure_deletions(deletions, has_information)
        direct = np.zeros((len(deletions), 1))
        if self.outputs.follows_weights:
            chunks = split_indices(len(deletions), self.profile.weighted.count)
            batches = (deletions.get_rows(chunk[0], chunk[-1] + 1) for chunk in chunks)
            direct = np.vstack(
                [
                    compute_output_changes(
                        self.outputs, np.tile(self.profile.point, (len(rows), 1)), rows, self.seed
                    )
                    for rows in batches
                ]
            )
        return deletions.centre_rows(scores), information, deletions.centre_rows(np.nan_to_num(direct))

    def compute_changes(self, deletions: Deletions) -> tuple[Floats, Floats, Floats]:
        """Return each column's change on deletion, the same to first order, and the deleted information."""
        scores, information, direct = self._measure_scores(deletions, has_information=True)
        # One deletion's observed information on a scale is mostly noise, so each gets an equal share of the total.
        count = self.profile.scale_count
        shares, axes = np.linalg.eigh(information[:, :count, :count].sum(axis=0))
        information[:, :count], information[:, :, :count] = 0, 0
        information[:, :count, :count] = (axes * shares.clip(0, 1)) @ axes.T / len(deletions)
        leverages, vectors = np.linalg.eigh(information)
        gains = 1 / (1 - leverages.clip(0, CALIBRATION.max_leverage))
        shifts = np.einsum("gij,gj->gi", vectors, gains * np.einsum("gij,gi->gj", vectors, scores))
        linear = scores @ self.gradients + direct / deletions.min_inflation
        return shifts @ self.gradients + direct, linear, information

    def measure_factor(self, design: Design, is_scale: Bools) -> FactorVariance:
        """Measure the leverage on at most `max_deletions` sets of levels, and the variance on more sets if needed."""
        coarse = Deletions.from_design(replace(design, strata=np.zeros_like(design.strata)))
        changes, linear, information = self.compute_changes(coarse)
        adjustment = adjust_variances(coarse, changes, linear, information, self.gradients, is_scale)
        fine = Deletions.from_design(design, max_count=THRESHOLDS.max_level_deletions)
        if len(fine) > len(coarse) or design.strata.any():
            scores, _, direct = self._measure_scores(fine, has_information=False)
            linear = scores @ self.gradients + direct / fine.min_inflation
        squares = np.square(linear)
        ratios = np.nan_to_num(adjustment.variance / adjustment.linear_variance, nan=1)
        ratios *= (1 - 1 / len(coarse)) * len(fine) / (len(fine) - fine.centring_rank)
        # Under a sum-to-zero constraint a deletion also changes which levels an intercept averages. The model then
        # expects more than the whole posterior variance in the squares, and the excess is not an error of estimation.
        expected = (information - information @ information).sum(axis=0)
        excess = (self.gradients * (expected @ self.gradients)).sum(axis=0) / np.square(self.gradients).sum(
            axis=0
        )
        return FactorVariance(
            linear=squares.sum(axis=0) / np.fmax(excess, 1),
            adjusted=ratios * squares.sum(axis=0),
            degrees_of_freedom=np.minimum(adjustment.degrees_of_freedom, len(fine) - fine.centring_rank),
            squared_error=len(squares) * squares.var(axis=0),
            has_single_unit=adjustment.has_single_unit,
            information=information.sum(axis=0),
        )
