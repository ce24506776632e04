"""A scan for the distant modes of single coordinates, given all others. One gradient serves many coordinates.

Under a heavy-tailed likelihood, a distant group is explained either by a large effect or as noise. No local method
crosses the valley between the two.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.target import LogDensity


class _RayScanSettings(NamedTuple):
    distance_ratio: float = 1.15
    """Distances grow geometrically from one sd. The density rises over about this last part of the way to a mode that
    has mass."""
    stage_length: int = 16
    stage_count: int = 5
    max_depth: float = 150.0
    """In log density. A direction ends after the stage in which it falls by this much, since a distant point can be
    costly."""
    bisection_count: int = 8
    distant_escape_time: float = 150.0
    """The integral of the inverse density along the way to a mode is about the number of steps that a diffusion needs
    to reach it. With fewer than this, local methods reach it often enough."""
    same_mode_escape_time: float = 5.0
    """Within about two sds. The scan's point need not be exactly at its mode."""


_SETTINGS = _RayScanSettings()


class DistantMode(NamedTuple):
    coordinate: int
    location: float
    sd: float
    log_mass_ratio: float
    """To the mode that the scan started in, by Laplace's method."""


class _Rays(NamedTuple):
    """Rays from one point, each along its own coordinate."""

    log_density: LogDensity
    point: Floats
    coordinates: Ints
    steps: Floats
    """The signed unit of distance."""

    def compute_slopes(self, distances: Floats) -> Floats:
        """`distances` and the result have a row for each evaluation, and a column for each ray."""
        trials = np.tile(self.point, (len(distances), 1))
        trials[:, self.coordinates] += distances * self.steps
        return self.log_density(trials)[1][:, self.coordinates] * self.steps


def _bracket_modes(rays: _Rays, phase: float, min_escape_time: float) -> Floats:
    """Return the distances just before and after the first mode beyond a valley on each ray, or 0 for both."""
    length = _SETTINGS.stage_length
    grid = np.append(0, _SETTINGS.distance_ratio ** (phase + np.arange(length * _SETTINGS.stage_count)))
    brackets, is_active = np.zeros((2, len(rays.steps))), np.ones(len(rays.steps), dtype=bool)
    heights, escape_times = np.zeros((2, 1, len(rays.steps)))
    for start in range(0, len(grid) - 1, length):
        distances = grid[start : start + length + 1]
        slopes, widths = rays.compute_slopes(distances[:, None] * is_active), np.diff(distances)[:, None]
        heights = heights[-1] + np.cumsum(widths * (slopes[1:] + slopes[:-1]) / 2, axis=0)
        escape_times = escape_times[-1] + np.cumsum(widths * np.exp(-heights), axis=0)
        is_mode = is_active & (slopes[:-1] > 0) & (slopes[1:] <= 0) & (escape_times > min_escape_time)
        is_found, first = is_mode.any(axis=0), is_mode.argmax(axis=0)
        brackets[:, is_found] = distances[[first, first + 1]][:, is_found]
        is_active &= ~is_found & (heights[-1] > -_SETTINGS.max_depth)
        if not is_active.any():
            break
    return brackets


def _iter_modes(rays: _Rays, phase: float, min_escape_time: float) -> Iterator[DistantMode]:
    lower, upper = _bracket_modes(rays, phase, min_escape_time)
    if not upper.any():
        return
    for _ in range(_SETTINGS.bisection_count):
        middle = (lower + upper) / 2
        is_rising = rays.compute_slopes(middle[None])[0] > 0
        lower, upper = np.where(is_rising, middle, lower), np.where(is_rising, upper, middle)
    relative_sds = np.sqrt((upper - lower) / np.subtract(*rays.compute_slopes(np.stack([lower, upper]))))
    log_density = rays.log_density(rays.point[None])[0][0]
    for ray in np.flatnonzero(np.isfinite(relative_sds)):
        # The coordinates may depend on each other after all, so each height is measured on its own.
        trial, coordinate = rays.point.copy(), int(rays.coordinates[ray])
        trial[coordinate] += upper[ray] * rays.steps[ray]
        log_ratio = rays.log_density(trial[None])[0][0] - log_density + np.log(relative_sds[ray])
        yield DistantMode(coordinate, trial[coordinate], relative_sds[ray] * abs(rays.steps[ray]), log_ratio)


@np.errstate(all="ignore")
def find_distant_modes(
    log_density: LogDensity,
    point: Floats,
    sds: Floats,
    coordinate_sets: Sequence[Ints],
    min_mass_ratio: float,
    phase: float = 0.0,
    min_escape_time: float = _SETTINGS.distant_escape_time,
) -> list[DistantMode]:
    """Return the first distant mode on each side of each coordinate, if it has `min_mass_ratio`, the lightest first.

    `sds` are those of each coordinate given the others. The coordinates of one set are scanned together, so a mode may
    be missed unless they are conditionally independent. A `phase` between 0 and 1 shifts the grid by that many cells.
    """
    modes = (
        mode
        for coordinates in coordinate_sets
        for steps in (sds[coordinates], -sds[coordinates])
        for mode in _iter_modes(_Rays(log_density, point, coordinates, steps), phase, min_escape_time)
        if mode.log_mass_ratio > np.log(min_mass_ratio)
    )
    return sorted(modes, key=lambda mode: mode.log_mass_ratio)


def find_heavier_modes(
    log_density: LogDensity, point: Floats, sds: Floats, coordinate_sets: Sequence[Ints]
) -> list[DistantMode]:
    """As `find_distant_modes`, for the modes at any distance that have more mass than the one at `point`."""
    return find_distant_modes(
        log_density, point, sds, coordinate_sets, 1, min_escape_time=_SETTINGS.same_mode_escape_time
    )
