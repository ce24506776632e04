"""A scan along the axes through a mode, for other modes that no start near the origin leads to.

A prior such as the inverse gamma gives a group variance one mode near 0 and another at the spread of the data.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Floats


class _ScanSettings(NamedTuple):
    offsets: tuple[float, ...] = (0.7, 2.0, 4.0, 6.5, 9.0, 12.0, 15.0, 18.5, 22.0)
    """In each direction. They suit the log of a scale. The first only measures the slope, since it is never a start."""
    stage_ends: tuple[int, ...] = (3, 5, 9)
    """The offsets are evaluated in these stages, since a distant point can be costly."""
    min_slopes: tuple[float, ...] = (-np.inf, -4.0, -np.inf)
    """A direction ends if the last slope of a stage is lower. Between two distant modes, only the prior changes."""
    max_depth: float = 150.0
    """In log density below the mode. A direction ends where it is lower. The other coordinates stay fixed, so a point
    can be far below the mode that it leads to."""
    min_slope_change: float = 0.2


SCAN = _ScanSettings()


def scan_axes(evaluate: Callable[[Floats], Floats], point: Floats, axes: Floats) -> Floats:
    """Return starts for other modes of the log density `evaluate`, from a grid along each row of `axes` from `point`.

    A mode that lies off an axis may give it no local maximum. So a start is wherever the outward slope begins
    to fall after it has risen. In a plain funnel it rises to a limit, and in a concave density it only falls.
    """
    directions = np.concatenate([axes, -axes])
    trials = point + np.array(SCAN.offsets)[:, None] * directions[:, None]
    heights = np.full((len(directions), len(SCAN.offsets) + 1), np.nan)
    heights[:, 0], widths = evaluate(point[None])[0], np.diff([0, *SCAN.offsets])
    floor, rows, start = heights[0, 0] - SCAN.max_depth, np.arange(len(directions)), 0
    for end, min_slope in zip(SCAN.stage_ends, SCAN.min_slopes, strict=True):
        values = evaluate(trials[rows, start:end].reshape(-1, len(point))).reshape(len(rows), -1)
        heights[rows, start + 1 : end + 1] = np.where(np.isfinite(values), values, np.nan)
        last_slopes = (heights[rows, end] - heights[rows, end - 1]) / widths[end - 1]
        rows, start = rows[(heights[rows, end] > floor) & (last_slopes > min_slope)], end
        if not len(rows):
            break
    slopes = np.diff(heights) / widths
    # An unknown slope counts as 0, so a direction that ends while it ascends gives a start.
    next_slopes = np.nan_to_num(np.pad(slopes[:, 2:], [(0, 0), (0, 1)]))
    has_risen = slopes[:, 1:] > np.fmin.accumulate(slopes[:, :-1], axis=1) + SCAN.min_slope_change
    is_start = has_risen & (slopes[:, 1:] > next_slopes + SCAN.min_slope_change) & (heights[:, 2:] > floor)
    is_start[:, 1:] &= ~is_start[:, :-1].copy()
    return trials[:, 1:][is_start]
