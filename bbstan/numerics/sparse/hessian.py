"""A target's negative Hessian among some of its coordinates, by forward differences of one gradient a colour."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bbstan.errors import ConvergenceError
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.sparse.coloring import Coloring, color_columns
from bbstan.numerics.sparse.factor import ArrowMatrix
from bbstan.numerics.sparse.layout import ArrowLayout, choose_layout
from bbstan.numerics.sparse.pattern import Pattern, find_pattern
from bbstan.numerics.target import Target


class _HessianSettings(NamedTuple):
    relative_step: float = 1e-4
    """In conditional sds. Truncation and rounding errors are then both about a millionth."""
    initial_scale: float = 0.01
    """The assumed conditional sd, until `rescale_steps` is called."""
    generic_radii: tuple[float, ...] = (0.01, 0.5, 2.0, 2.0, 2.0)
    """The sizes of the random points at which the pattern is sought. A small one saturates no link function."""
    probe_scales: tuple[float, ...] = (1.0, 1e-2, 1e-4, 1e-6)
    """Factors on those, for a covariate so large that even the smallest radius saturates or overflows a link."""
    batch_elements: int = 250_000
    """For the points of one call, so that they stay in the processor's cache."""


_SETTINGS = _HessianSettings()


class _Entries(NamedTuple):
    """Where one array of an `ArrowMatrix` is read from."""

    sources: Ints
    """Indices in the flattened gradient differences, of shape (colours, dims)."""
    columns: Ints
    """The perturbed coordinate, or the layout's size for a structural zero."""


class HessianEvaluation(NamedTuple):
    log_densities: Floats
    gradients: Floats
    """With respect to `coordinates`."""
    precisions: ArrowMatrix
    """The negative Hessians."""


@dataclass(frozen=True, eq=False)
class SparseHessian:
    """Points have all the target's coordinates. Vectors and matrices have only `coordinates`, in that order."""

    target: Target
    coordinates: Ints
    layout: ArrowLayout
    coloring: Coloring
    entries: tuple[_Entries, ...]
    steps: Floats

    @property
    def gradient_count(self) -> int:
        """The cost of one evaluation."""
        return self.coloring.color_count + 1

    def with_target(self, target: Target) -> "SparseHessian":
        """Return the Hessian of another target whose pattern is the same, or a subset."""
        return replace(self, target=target)

    def rescale_steps(self, precisions: ArrowMatrix) -> "SparseHessian":
        """Return a copy whose steps suit the median curvature of `precisions`."""
        with np.errstate(all="ignore"):
            steps = _SETTINGS.relative_step / np.sqrt(np.median(np.abs(precisions.get_diagonals()), axis=0))
        steps = np.where(np.isfinite(steps) & (steps > 0), steps, self.steps)
        # Adding a power of 2 is exact. A rounded step would swamp the curvature that effects share in a funnel's neck.
        return replace(self, steps=np.exp2(np.log2(steps).round()))

    @cached_property
    def _offsets(self) -> Floats:
        offsets = np.zeros((self.gradient_count, self.target.bijector.dims))
        offsets[self.coloring.colors + 1, self.coordinates] = self.steps
        return offsets

    @cached_property
    def _multipliers(self) -> list[Floats]:
        return [np.append(-1 / self.steps, 0)[entries.columns] for entries in self.entries]

    @np.errstate(all="ignore")
    def evaluate_points(self, points: Floats) -> HessianEvaluation:
        """Evaluate at rows of points. A rejected point gives NaN."""
        count, dims = points.shape
        log_densities, gradients = np.empty(count), np.empty((count, len(self.coordinates)))
        arrays = [np.empty((count, *entries.sources.shape)) for entries in self.entries]
        batch_size = max(1, _SETTINGS.batch_elements // self._offsets.size)
        for start in range(0, count, batch_size):
            rows = slice(start, start + batch_size)
            perturbed = points[rows, None] + self._offsets
            values, all_gradients = self.target.log_density(perturbed.reshape(-1, dims))
            all_gradients = all_gradients.reshape(perturbed.shape)
            log_densities[rows] = values[:: self.gradient_count]
            gradients[rows] = all_gradients[:, 0, self.coordinates]
            differences = (all_gradients[:, 1:] - all_gradients[:, :1]).reshape(len(perturbed), -1)
            for array, entries, multipliers in zip(arrays, self.entries, self._multipliers, strict=True):
                np.multiply(differences.take(entries.sources, axis=1), multipliers, out=array[rows])
        slots, blocks = np.nonzero(self.layout.blocks == self.layout.size)
        arrays[0][:, slots, slots, blocks] = 1
        return HessianEvaluation(log_densities, gradients, ArrowMatrix(self.layout, *arrays))


def _locate_entries(
    pattern: Pattern, layout: ArrowLayout, coloring: Coloring, coordinates: Ints, dims: int
) -> tuple[_Entries, ...]:
    size = pattern.size
    keys = np.append(pattern.rows * (size + 1) + pattern.columns, (size + 1) ** 2)
    # A padding index, `size`, matches no key.
    ranks, colors, targets = (np.append(item, 0) for item in (coloring.ranks, coloring.colors, coordinates))

    def locate_array(first: Ints, second: Ints) -> _Entries:
        first, second = np.broadcast_arrays(first, second)
        entry_keys = first * (size + 1) + second
        is_nonzero = (keys[np.searchsorted(keys, entry_keys)] == entry_keys) | (first == second)
        is_first_read = ranks[first] < ranks[second]
        columns, rows = np.where(is_first_read, first, second), np.where(is_first_read, second, first)
        return _Entries(colors[columns] * dims + targets[rows], np.where(is_nonzero, columns, size))

    blocks, border = layout.blocks, layout.border
    if layout.pairs is None:
        coupling = locate_array(border[:, None], blocks.ravel())
    else:
        coupling = locate_array(border[layout.sparse_indices[0]], blocks.ravel()[layout.sparse_indices[1]])
    return locate_array(blocks[:, None], blocks), coupling, locate_array(border[:, None], border)


@np.errstate(all="ignore")
def _choose_scale(target: Target, center: Floats, coordinates: Ints) -> float:
    """Return the first of `probe_scales` at which the gradient is about linear near `center`, or 1 if there is none."""
    direction = np.zeros(len(center))
    direction[coordinates] = _SETTINGS.generic_radii[0] * np.random.default_rng(1).uniform(
        0.5, 1, len(coordinates)
    )
    for scale in _SETTINGS.probe_scales:
        gradients = target.log_density(center + scale * np.outer([0, 1, 2], direction))[1][:, coordinates]
        first, second = np.diff(gradients, axis=0)
        if np.linalg.norm(second - first) < np.linalg.norm(first) / 2:
            return scale
    return 1.0


def _find_generic_pattern(target: Target, coordinates: Ints, centers: Floats) -> Pattern:
    rng, entries = np.random.default_rng(0), []
    for center in centers:
        scale = _choose_scale(target, center, coordinates)
        for radius in _SETTINGS.generic_radii:
            with suppress(ConvergenceError):
                point = center + scale * rng.uniform(-radius, radius, len(center))
                pattern = find_pattern(target, point, coordinates, scale)
                entries.append(np.stack([pattern.rows, pattern.columns]))
                break
    if not entries:
        raise ConvergenceError(
            "The gradient is not finite at any of the points that were tried for its sparsity."
        )
    return Pattern.from_entries(len(coordinates), *np.hstack(entries))


def build_sparse_hessian(
    target: Target, coordinates: Ints | None = None, center: Floats | None = None
) -> SparseHessian:
    """Find the sparsity of `target` among `coordinates`, which are all by default, at a random point near `center`.

    If `center` has several rows, the pattern is the union of theirs.

    Raises
    ------
    ConvergenceError
        If the gradient is not finite near `center`, which is 0 by default.
    LimitExceededError
        If the Hessian is too dense for its size.
    """
    dims = target.bijector.dims
    coordinates = np.arange(dims) if coordinates is None else coordinates
    pattern = _find_generic_pattern(
        target, coordinates, np.atleast_2d(np.zeros(dims) if center is None else center)
    )
    layout = choose_layout(pattern)
    coloring = color_columns(pattern, layout)
    entries = _locate_entries(pattern, layout, coloring, coordinates, dims)
    steps = np.full(len(coordinates), _SETTINGS.relative_step * _SETTINGS.initial_scale)
    return SparseHessian(target, coordinates, layout, coloring, entries, steps)
