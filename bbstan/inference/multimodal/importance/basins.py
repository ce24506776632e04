"""Assignment of points to modes by their basins of attraction under gradient ascent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bbstan.inference.multimodal.importance.proposal import Proposal
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.optimization import Mode
from bbstan.numerics.optimization.line_search import StartInfo
from bbstan.numerics.optimization.maximize import maximize_target
from bbstan.numerics.rowwise import compute_row_dots, compute_row_norms
from bbstan.numerics.target import Target


class _BasinSettings(NamedTuple):
    decisive_responsibility: float = 0.99
    """A mode with this fraction of the proposal density at a point needs no ascent, if the gradient agrees."""
    core_radius: float = 0.5
    """In sds. Nor does a point this close to a mode."""
    height_margin: float = 1.0
    """In log density. A point this far above a mode cannot ascend to it."""
    ascent_steps: int = 8
    max_step_fraction: float = 0.3
    """Of the distance to the nearest mode. Short steps follow the gradient, where BFGS could jump across a valley."""
    step_growth: float = 2.0
    step_shrinkage: float = 4.0
    """After an accepted and a rejected step."""
    bfgs_tolerance: float = 0.05
    bfgs_steps: int = 30
    """For the points that gradient ascent leaves undecided. They only have to come near a mode."""
    arrival_radius: float = 1.0
    """In sds. If BFGS ends further from every mode, the proposal decides."""


_SETTINGS = _BasinSettings()


@dataclass(frozen=True)
class Basins:
    """The basins of attraction of some modes. The proposal decides most points without an ascent."""

    modes: Sequence[Mode]
    proposal: Proposal

    @np.errstate(all="ignore")
    def assign_points(self, target: Target, points: Floats) -> Ints:
        """Return the index of each point's mode."""
        if len(self.modes) == 1 or not len(points):
            return np.zeros(len(points), dtype=int)
        log_densities, gradients = target.log_density(points)
        _, indices, responsibilities = self.proposal.evaluate_points(points)
        mask = self.is_ambiguous(points, log_densities, gradients, indices, responsibilities)
        indices[mask] = self.run_ascents(target, points[mask], log_densities[mask], gradients[mask])
        return indices

    def is_ambiguous(
        self,
        points: Floats,
        log_densities: Floats,
        gradients: Floats,
        dominant_modes: Ints,
        responsibilities: Floats,
    ) -> Bools:
        """Return a mask of the points that may not belong to the mode that dominates the proposal there."""
        nearest, _, is_decided = self._classify_points(
            points, log_densities, gradients, dominant_modes, responsibilities
        )
        return ~(is_decided & (nearest == dominant_modes)) & np.isfinite(log_densities)

    def run_ascents(self, target: Target, points: Floats, log_densities: Floats, gradients: Floats) -> Ints:
        """Return the mode that each point reaches by gradient ascent. An ascent stops once its mode is decided."""
        indices, distances = self._find_nearest_modes(points, log_densities)
        rows: Ints = np.arange(len(points))
        fractions: Floats = np.full(len(points), _SETTINGS.max_step_fraction / _SETTINGS.step_growth)
        for _ in range(_SETTINGS.ascent_steps):
            if not len(rows):
                return indices
            trials = points + self._compute_steps(gradients, indices[rows], fractions * (1 + distances))
            trial_log_densities, trial_gradients = target.log_density(trials)
            accepted = trial_log_densities > log_densities
            points = np.where(accepted[:, None], trials, points)
            gradients = np.where(accepted[:, None], trial_gradients, gradients)
            log_densities = np.where(accepted, trial_log_densities, log_densities)
            longer = np.minimum(_SETTINGS.step_growth * fractions, _SETTINGS.max_step_fraction)
            fractions = np.where(accepted, longer, fractions / _SETTINGS.step_shrinkage)
            indices[rows], distances, is_decided = self._classify_points(
                points, log_densities, gradients, *self.proposal.evaluate_points(points)[1:]
            )
            pending = ~is_decided
            rows, points, log_densities = rows[pending], points[pending], log_densities[pending]
            gradients, distances, fractions = gradients[pending], distances[pending], fractions[pending]
        if len(rows):
            # These points have left the valleys, and are on ridges that gradient ascent follows too slowly.
            info = StartInfo(evaluation=(log_densities, gradients))
            result = maximize_target(
                target, points, _SETTINGS.bfgs_tolerance, start_info=info, max_steps=_SETTINGS.bfgs_steps
            )
            nearest, distances = self._find_nearest_modes(result.points, result.log_densities)
            fallback = self.proposal.find_dominant_modes(result.points)
            indices[rows] = np.where(distances < _SETTINGS.arrival_radius, nearest, fallback)
        return indices

    def _classify_points(
        self,
        points: Floats,
        log_densities: Floats,
        gradients: Floats,
        dominant_modes: Ints,
        responsibilities: Floats,
    ) -> tuple[Ints, Floats, Bools]:
        """Return each point's nearest mode, the distance to it, and whether the point clearly belongs to it."""
        nearest, distances = self._find_nearest_modes(points, log_densities)
        is_uphill = (
            compute_row_dots(np.array([mode.point for mode in self.modes])[nearest] - points, gradients) > 0
        )
        is_dominant = (responsibilities >= _SETTINGS.decisive_responsibility) & (dominant_modes == nearest)
        return nearest, distances, (is_dominant & is_uphill) | (distances < _SETTINGS.core_radius)

    def _find_nearest_modes(self, points: Floats, log_densities: Floats) -> tuple[Ints, Floats]:
        """Return the nearest mode that is not below each point, and the distance in that mode's sds."""
        highest = int(np.argmax([mode.log_density for mode in self.modes]))
        nearest, min_distances = np.full(len(points), highest), np.full(len(points), np.inf)
        for index, mode in enumerate(self.modes):
            ceiling = np.inf if index == highest else mode.log_density + _SETTINGS.height_margin
            rows = np.flatnonzero(log_densities < ceiling)
            distances = compute_row_norms((points[rows] - mode.point) @ mode.whitener.T)
            is_closer = distances < min_distances[rows]
            nearest[rows[is_closer]], min_distances[rows[is_closer]] = index, distances[is_closer]
        return nearest, min_distances

    def _compute_steps(self, gradients: Floats, indices: Ints, lengths: Floats) -> Floats:
        """Return steepest-ascent steps, with direction and length in the whitened coordinates of each point's mode."""
        steps = np.empty_like(gradients)
        for index in np.unique(indices):
            rows, scale = indices == index, self.modes[index].scale
            whitened = gradients[rows] @ scale
            steps[rows] = (
                np.nan_to_num(whitened * (lengths[rows] / compute_row_norms(whitened))[:, None]) @ scale.T
            )
        return steps
