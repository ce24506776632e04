"""Coordinates and curvature for a batch of problems whose optima are all near one mode, as in a bootstrap."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.optimization.active_set import Limits
from bbstan.numerics.optimization.box import Box, infer_box
from bbstan.numerics.optimization.mode import CURVATURE, Mode, compute_curvature
from bbstan.numerics.rowwise import compute_row_norms, multiply_rows
from bbstan.numerics.target import Objective, Target


class _PreconditionerSettings(NamedTuple):
    limit_range: float = 5.0
    """In sds. A bound or a gradient jump that is further from the mode is seldom reached."""
    bound_gap: float = 1e-5
    """In sds. Stan cannot evaluate a point on a bound, so the limit is this far inside it."""
    min_upper_gap: float = 1e-12
    """As a fraction of an interval, so that the upper limit does not round to 1."""
    on_bound_distance: float = 3e-3
    """In sds. A column this close to its bound counts as on it."""
    singular_slope: float = 0.01
    """Of the log density in the log distance to a bound. Above it, the density goes to 0 or to infinity there."""
    zero_gap: float = 1e-12
    """In sds. The distance from 0 at which an L1 column is held, so that its gradient has a definite sign."""
    zero_offset: float = 0.05
    """In sds. The distance from 0 at which an L1 column's smooth gradient and curvature are measured."""
    jump_step: float = 1e-100
    """The offset on each side of 0 at which a gradient jump is measured. No smooth term changes over it."""
    min_jump: float = 1e-6
    """In the whitened gradient. A smaller jump is rounding error."""
    min_curvature: float = 0.02
    """Relative to the mode's curvature, for directions that only the bounds determine."""
    min_estimated_curvature: float = 0.1
    """The same for one problem's curvature from an approximation, whose errors would otherwise cause long steps."""


_SETTINGS = _PreconditionerSettings()


@dataclass(frozen=True)
class Preconditioner:
    """A box, a point in it, and a square root of the inverse curvature there. With an empty box, this is a mode."""

    box: Box
    origin: Floats
    scale: Floats
    log_scaled: Bools
    """A mask of the bounded columns that the box leaves as logs or logits."""
    l1_columns: Ints
    """The columns whose gradient jumps at 0, as under a lasso prior. Within one orthant, 0 acts as a bound."""
    units: Floats
    """The mode's sd in each column, or its distance to the bound if that is smaller."""
    noise: float
    """See `Target.noise`."""

    @cached_property
    def sds(self) -> Floats:
        return compute_row_norms(self.scale)

    @cached_property
    def limited(self) -> Ints:
        return np.concatenate([self.box.limited, self.l1_columns])

    @cached_property
    def bounds(self) -> tuple[Floats, Floats]:
        """The minimum and maximum of every column."""
        lower, upper = np.full(self.box.width, -np.inf), np.full(self.box.width, np.inf)
        lower[self.box.limited] = _SETTINGS.bound_gap * self.units[self.box.limited]
        upper[self.box.interval] = 1 - np.maximum(lower[self.box.interval], _SETTINGS.min_upper_gap)
        return lower, upper

    def compute_limits(self, starts: Floats) -> Limits | None:
        """Return the limits of problems that start at these box points. An L1 column stays in its start's orthant."""
        if not len(self.limited):
            return None
        lower, upper = (np.tile(bound, (len(starts), 1)) for bound in self.bounds)
        gaps, is_positive = _SETTINGS.zero_gap * self.units[self.l1_columns], starts[:, self.l1_columns] >= 0
        lower[:, self.l1_columns] = np.where(is_positive, gaps, -np.inf)
        upper[:, self.l1_columns] = np.where(is_positive, np.inf, -gaps)
        return Limits(self.limited, lower[:, self.limited], upper[:, self.limited])

    def project_points(self, points: Floats) -> Floats:
        """Convert rows of unconstrained points to box points that are within the bounds and off the L1 zeros."""
        if not len(self.limited):
            return points.copy()
        values = self.box.from_points(points).clip(*self.bounds)
        gaps, l1_values = _SETTINGS.zero_gap * self.units[self.l1_columns], values[:, self.l1_columns]
        values[:, self.l1_columns] = np.copysign(np.maximum(np.abs(l1_values), gaps), l1_values)
        return values

    def measure_bound_distances(self, values: Floats) -> tuple[Floats, Floats]:
        """Return each column's distance to its nearer bound, and the sign of the inward direction."""
        above_lower, below_upper = values - self.bounds[0], self.bounds[1] - values
        return np.minimum(above_lower, below_upper), np.where(above_lower <= below_upper, 1.0, -1.0)

    def is_on_bound(self, values: Floats) -> Bools:
        """Return a mask of the box points that have a column on its bound."""
        if not len(self.box.limited):
            return np.zeros(len(values), dtype=bool)
        distances = self.measure_bound_distances(values)[0]
        return np.asarray((distances < _SETTINGS.on_bound_distance * self.units).any(axis=1))

    def is_singular(self, values: Floats, gradients: Floats) -> Bools:
        """Return a mask of the box points on a bound at which the density is infinite. They are not optima."""
        distances, inward = self.measure_bound_distances(values)
        log_slopes = -inward * gradients * np.where(inward > 0, values, 1 - values)
        is_active = distances < _SETTINGS.on_bound_distance * self.units
        return np.asarray((is_active & (log_slopes > _SETTINGS.singular_slope)).any(axis=1))


def transform_objective(objective: Objective, box: Box) -> Objective:
    """Return `objective` as a function of box points."""

    def evaluate_in_box(values: Floats, rows: Ints) -> tuple[Floats, Floats]:
        log_densities, gradients = objective(box.to_points(values), rows)
        return log_densities, box.convert_gradients(values, gradients)

    return evaluate_in_box if len(box.limited) else objective


@np.errstate(all="ignore")
def estimate_inverse_curvatures(
    objective: Objective, preconditioner: Preconditioner, points: Floats
) -> Floats:
    """Return each problem's whitened inverse curvature at its point, made positive definite, by finite differences."""
    objective, step = transform_objective(objective, preconditioner.box), CURVATURE.difference_step
    (lower, upper), margins = preconditioner.bounds, 2 * step * preconditioner.sds
    values = preconditioner.project_points(points).clip(lower + margins, upper - margins)
    rows, scale = np.arange(len(points)), preconditioner.scale
    offsets = step * np.vstack([np.zeros(len(scale)), scale.T])
    gradients = np.stack(
        [multiply_rows(objective(values + offset, rows)[1], scale) for offset in offsets], axis=1
    )
    curvatures = (gradients[:, :1] - gradients[:, 1:]) / step
    curvatures[~np.isfinite(curvatures).all(axis=(1, 2))] = np.eye(scale.shape[1])
    eigenvalues, vectors = np.linalg.eigh((curvatures + curvatures.swapaxes(1, 2)) / 2)
    return np.asarray(
        vectors
        / np.maximum(np.abs(eigenvalues), _SETTINGS.min_estimated_curvature)[:, None]
        @ vectors.swapaxes(1, 2)
    )


def transform_target(target: Target, box: Box) -> Target:
    """Return `target` as a function of box points. Its bijector still describes the unconstrained coordinates."""
    objective = transform_objective(target.evaluate_objective, box)
    return Target(lambda values: objective(values, np.arange(len(values))), target.bijector)


def generate_preconditioners(
    target: Target, mode: Mode, may_drop_terms: bool = False, is_smooth: bool = True
) -> Iterator[Preconditioner]:
    """Yield the preconditioners to try in order: with the limits near the mode, with all limits, and with none.

    The first omits a bound at which the density vanishes, such as 0 for a residual sd, since the log scale conditions
    it better. That test is skipped if the problems `may_drop_terms` of the density. Unless `is_smooth`, the mode's
    curvature is reused, since finite differences are meaningless at a gradient jump. Distant limits are then included
    too: a log scale would bend the straight edges of the density, and BFGS stalls on a curved edge.
    """
    with np.errstate(all="ignore"):
        full_box, l1_columns = infer_box(target.bijector, mode.point), _find_l1_columns(target, mode)
        origin, scale = _convert_mode(full_box, mode)
        limit_range = _SETTINGS.limit_range if is_smooth else np.inf
        is_near = np.abs(origin) < limit_range * compute_row_norms(scale)
        is_near[full_box.limited] &= may_drop_terms or _is_reachable(target, full_box, origin, scale, is_near)
        if is_near[full_box.limited].any():
            # On such a bound the collapsed parameters have zero gradients, so a run might never leave it.
            is_near[full_box.find_collapsing_columns(target.bijector)] = False
        near_box = full_box.select_columns(is_near)
        first = _build_preconditioner(target, mode, near_box, l1_columns[is_near[l1_columns]], is_smooth)
    yield first
    if len(first.limited) < len(full_box.limited) + len(l1_columns):
        yield _build_preconditioner(target, mode, full_box, l1_columns, is_smooth)
    if len(first.limited):
        yield _build_preconditioner(target, mode, Box(full_box.dims), l1_columns[:0], is_smooth)


def _convert_mode(box: Box, mode: Mode) -> tuple[Floats, Floats]:
    """Return a mode's point and scale in box coordinates."""
    if not len(box.limited):
        return mode.point.copy(), mode.scale
    step = CURVATURE.difference_step / max(1, mode.sds[box.limited[box.limited < box.dims]].max())
    forward, backward = (box.from_points(mode.point + sign * step * mode.scale.T) for sign in (1, -1))
    scale = np.vstack([mode.scale, np.empty((len(box.simplexes), box.dims))])
    scale[box.limited] = (forward - backward).T[box.limited] / (2 * step)
    return box.from_points(mode.point[None])[0], scale


def _is_reachable(target: Target, box: Box, origin: Floats, scale: Floats, candidates: Bools) -> Bools:
    """Return for each limited column whether it is in `candidates` and the log density has a finite slope at 0."""
    mask = candidates[box.limited]
    columns = box.limited[mask]
    if len(columns):
        values, entries = np.tile(origin, (len(columns), 1)), (np.arange(len(columns)), columns)
        values[entries] = _SETTINGS.bound_gap * np.minimum(origin[columns], compute_row_norms(scale[columns]))
        gradients = transform_target(target, box).log_density(values)[1]
        mask[mask] = np.abs(gradients[entries] * values[entries]) < _SETTINGS.singular_slope
    return mask


def _find_l1_columns(target: Target, mode: Mode) -> Ints:
    """Return the unbounded coordinates whose gradient jumps down as they cross 0."""
    unbounded = np.flatnonzero(~target.bijector.nonlinear_mask)
    jitter = np.random.default_rng(0).uniform(0.5, 1, len(mode.point))
    generic_point = mode.point + _SETTINGS.zero_offset * mode.sds * jitter

    def measure_jumps(is_zeroed: Bools) -> Floats:
        sides = [np.where(is_zeroed, sign * _SETTINGS.jump_step, generic_point) for sign in (-1, 1)]
        below, above = np.split(target.log_density(np.concatenate(sides))[1], 2)
        return (below - above) * mode.sds

    # Most densities have no jump, which two gradients with all the coordinates at 0 can show.
    if not len(unbounded):
        return unbounded
    if (
        np.abs(measure_jumps(~target.bijector.nonlinear_mask[None])[0, unbounded]) < _SETTINGS.min_jump
    ).all():
        return unbounded[:0]
    jumps = measure_jumps(unbounded[:, None] == np.arange(len(jitter)))[np.arange(len(unbounded)), unbounded]
    return unbounded[np.isfinite(jumps) & (jumps > _SETTINGS.min_jump)]


@np.errstate(all="ignore")
def _build_preconditioner(
    target: Target, mode: Mode, box: Box, l1_columns: Ints, is_smooth: bool
) -> Preconditioner:
    origin, scale = _convert_mode(box, mode)
    units, limited = compute_row_norms(scale), np.concatenate([box.limited, l1_columns])
    units[box.limited] = np.minimum(units[box.limited], origin[box.limited])
    magnitudes = np.maximum(np.abs(origin[l1_columns]), _SETTINGS.zero_offset * units[l1_columns])
    origin[l1_columns] = np.copysign(magnitudes, origin[l1_columns])
    log_scaled = np.append(target.bijector.nonlinear_mask, np.zeros(len(box.simplexes), dtype=bool))
    log_scaled[limited] = False
    if len(limited) and is_smooth:
        # The mode's curvature includes that of the Jacobian and of the L1 terms, which the limits now replace.
        # So measure it again along the directions that move the limited columns.
        axes = np.linalg.qr((scale[limited] / units[limited, None]).T)[0]
        directions = scale @ axes
        curvature = compute_curvature(transform_target(target, box), origin, directions)
        if np.isfinite(curvature).all():
            eigenvalues, eigenvectors = np.linalg.eigh(curvature)
            widening = 1 / np.sqrt(np.maximum(np.abs(eigenvalues), _SETTINGS.min_curvature)) - 1
            scale = scale + (directions @ eigenvectors * widening) @ (axes @ eigenvectors).T
    return Preconditioner(box, origin, scale, log_scaled, l1_columns, units, target.noise)
