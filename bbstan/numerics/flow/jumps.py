"""Metropolis jumps between the distant modes of one coordinate's conditional density.

No trajectory crosses the valley between them, and every chain may start on the same side, where R-hat detects nothing.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.optimization.ray_scan import find_distant_modes
from bbstan.numerics.target import LogDensity


class _JumpSettings(NamedTuple):
    scanned_point_count: int = 4
    min_mass_ratio: float = 0.005
    """Of the other mode to the current one, at any scanned point."""
    scale_factors: tuple[float, ...] = (0.7, 4.0)
    """Each mode has a component for each factor on its sd, since its location varies with the other coordinates."""


_SETTINGS = _JumpSettings()
BURN_IN_ATTEMPTS = 20
"""Of each jump, to leave a mode that has no mass."""


class Jump(NamedTuple):
    """An independence proposal for one coordinate: an equal mixture of Cauchy densities."""

    coordinate: int
    centers: Floats
    """The first is a scanned value of the coordinate, and the last is another mode."""
    scales: Floats

    def _compute_log_proposals(self, values: Floats) -> Floats:
        scores = (values[:, None] - self.centers) / self.scales
        return np.asarray(np.log((1 / (self.scales * (1 + scores**2))).sum(axis=1)))

    def update_points(
        self, log_density: LogDensity, points: Floats, log_densities: Floats, rng: np.random.Generator
    ) -> None:
        """Make one transition of each row. This changes `points` and `log_densities` in place."""
        components, trials = rng.integers(len(self.centers), size=len(points)), points.copy()
        values = self.centers[components] + self.scales[components] * rng.standard_cauchy(len(points))
        trials[:, self.coordinate] = values
        trial_log_densities = log_density(trials)[0]
        log_ratios = trial_log_densities - self._compute_log_proposals(values)
        log_ratios -= log_densities - self._compute_log_proposals(points[:, self.coordinate])
        is_accepted = log_ratios > -rng.exponential(size=len(points))
        points[is_accepted], log_densities[is_accepted] = (
            trials[is_accepted],
            trial_log_densities[is_accepted],
        )


@np.errstate(all="ignore")
def make_jumps(
    log_density: LogDensity,
    points: Floats,
    log_densities: Floats,
    jumps: Iterable[Jump],
    rng: np.random.Generator,
) -> Floats:
    """Return the rows of `points`, which have `log_densities`, after one transition by each of `jumps`."""
    points, log_densities = points.copy(), log_densities.copy()
    for jump in jumps:
        jump.update_points(log_density, points, log_densities, rng)
    return points


@np.errstate(all="ignore")
def find_jumps(log_density: LogDensity, points: Floats, coordinate_sets: Sequence[Ints]) -> list[Jump]:
    """Return a proposal for each coordinate that has a second mode, given the others, at a few evenly spaced `points`.

    `coordinate_sets` is as for `find_distant_modes`.
    """
    sds, count = 1 / log_density(points)[1].std(axis=0), _SETTINGS.scanned_point_count
    modes: dict[int, list[tuple[float, float]]] = {}
    for index, point in enumerate(points[np.linspace(0, len(points) - 1, count).astype(int)]):
        # Staggered grids find a mode that one grid would step over.
        for mode in find_distant_modes(
            log_density, point, sds, coordinate_sets, _SETTINGS.min_mass_ratio, phase=index / count
        ):
            coordinate = mode.coordinate
            modes.setdefault(coordinate, []).extend(
                [(point[coordinate], sds[coordinate]), (mode.location, mode.sd)]
            )
    jumps = []
    for coordinate, pairs in modes.items():
        centers, scales = np.transpose(pairs)
        factors = _SETTINGS.scale_factors
        jumps.append(Jump(coordinate, np.repeat(centers, len(factors)), np.outer(scales, factors).ravel()))
    return jumps
