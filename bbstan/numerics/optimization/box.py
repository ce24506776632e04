"""Coordinates in which Stan's constraints are box limits that a step can reach.

On Stan's unconstrained scale a bound is at infinity. An optimiser approaches it slowly, and cannot return because the
gradient there vanishes. Near a bound the transform is therefore inverted: a coordinate u becomes exp(u) >= 0 or a
fraction of its interval, and a simplex becomes its K values. Stan still evaluates every density, at u.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.rowwise import multiply_rows
from bbstan.numerics.target import Coordinates


class _TransformDetectionSettings(NamedTuple):
    """A transform f is identified by its growth, (f(2) - f(-2)) / (f(1) - f(-1))."""

    min_exp_growth: float = 2.5
    """The growth of exp is 3.09."""
    inv_logit_growth_range: tuple[float, float] = (1.45, 1.9)
    """The growth of inv_logit is 1.65. That of tanh is 1.27, between 1 and this range."""
    simplex_sum_tolerance: float = 1e-12
    bound_probe: float = 12.0
    """The log or logit at which the log Jacobian has reached its asymptotic slope."""
    max_jacobian_slope: float = 1.25
    """Relative to the slope of the coordinate's transform alone. Each collapsing parameter adds about 1."""


_SETTINGS = _TransformDetectionSettings()


@dataclass(frozen=True)
class Simplex:
    """K - 1 coordinates whose K values are softmax(basis @ u). The columns of `basis` are orthonormal."""

    coordinates: Ints
    basis: Floats


@dataclass(frozen=True)
class Box:
    """A change of coordinates. Box points have one extra column per simplex, after all the other columns."""

    dims: int
    positive: Ints = field(default_factory=lambda: np.empty(0, dtype=np.intp))
    """The coordinates that become exp(u)."""
    interval: Ints = field(default_factory=lambda: np.empty(0, dtype=np.intp))
    """The coordinates that become inv_logit(rate * u)."""
    rates: Floats = field(default_factory=lambda: np.empty(0))
    simplexes: tuple[Simplex, ...] = ()

    @property
    def width(self) -> int:
        return self.dims + len(self.simplexes)

    @property
    def limited(self) -> Ints:
        """The columns that must stay above 0. The first `len(interval)` of them must also stay below 1."""
        return np.concatenate(
            [self.interval, self.positive, *(columns for _, columns in self._simplex_columns)]
        )

    @property
    def _simplex_columns(self) -> list[tuple[Simplex, Ints]]:
        return [
            (simplex, np.append(simplex.coordinates, self.dims + index))
            for index, simplex in enumerate(self.simplexes)
        ]

    def from_points(self, points: Floats) -> Floats:
        """Convert rows of unconstrained points to box points."""
        values = np.hstack([points, np.empty((len(points), len(self.simplexes)))])
        values[:, self.positive] = np.exp(points[:, self.positive])
        values[:, self.interval] = 1 / (1 + np.exp(-self.rates * points[:, self.interval]))
        for simplex, columns in self._simplex_columns:
            logits = multiply_rows(points[:, simplex.coordinates], simplex.basis.T)
            unnormalized = np.exp(logits - logits.max(axis=1, keepdims=True))
            values[:, columns] = unnormalized / unnormalized.sum(axis=1, keepdims=True)
        return values

    def to_points(self, values: Floats) -> Floats:
        """Convert rows of box points to unconstrained points."""
        points, fractions = values[:, : self.dims].copy(), values[:, self.interval]
        points[:, self.positive] = np.log(values[:, self.positive])
        points[:, self.interval] = np.log(fractions / (1 - fractions)) / self.rates
        for simplex, columns in self._simplex_columns:
            points[:, simplex.coordinates] = multiply_rows(np.log(values[:, columns]), simplex.basis)
        return points

    def convert_gradients(self, values: Floats, gradients: Floats) -> Floats:
        """Convert gradients in the unconstrained coordinates to gradients at the box points `values`."""
        result, fractions = np.hstack([gradients, values[:, self.dims :]]), values[:, self.interval]
        result[:, self.positive] /= values[:, self.positive]
        result[:, self.interval] /= self.rates * fractions * (1 - fractions)
        for simplex, columns in self._simplex_columns:
            result[:, columns] = (
                multiply_rows(gradients[:, simplex.coordinates], simplex.basis.T) / values[:, columns]
            )
        return result

    def find_collapsing_columns(self, bijector: Coordinates) -> Ints:
        """Return the columns at whose bound another parameter's range collapses, as in `real<lower=0, upper=1 - a>`.

        The log Jacobian then decreases faster than the column's transform accounts for.
        """
        columns = np.concatenate([self.positive, self.interval, self.interval])
        if not len(columns):
            return columns
        signs = np.repeat([-1, -1, 1], [len(self.positive), len(self.interval), len(self.interval)])
        rates = np.abs(np.concatenate([np.ones(len(self.positive)), self.rates, self.rates]))
        points, entries = np.zeros((len(columns), self.dims)), (np.arange(len(columns)), columns)
        points[entries] = signs * _SETTINGS.bound_probe / rates
        slopes = np.abs(bijector.log_jacobian_gradient(points)[entries])
        return columns[slopes > _SETTINGS.max_jacobian_slope * rates]

    def select_columns(self, mask: Bools) -> "Box":
        """Return the box that transforms only the columns in `mask`, and each simplex that has a column in it."""
        return replace(
            self,
            positive=self.positive[mask[self.positive]],
            interval=self.interval[mask[self.interval]],
            rates=self.rates[mask[self.interval]],
            simplexes=tuple(simplex for simplex, columns in self._simplex_columns if mask[columns].any()),
        )


@np.errstate(all="ignore")
def infer_box(bijector: Coordinates, point: Floats) -> Box:
    """Identify each bounded coordinate's transform by probing it. An interval's 0 is the end nearer to `point`."""
    dims, positive, rates = bijector.dims, [], {}
    simplex_bases: dict[bytes, dict[int, Floats]] = {}
    centre = bijector.forward(np.zeros((1, dims)))[0]
    min_logit_growth, max_logit_growth = _SETTINGS.inv_logit_growth_range
    for coordinate in np.flatnonzero(bijector.nonlinear_mask).tolist():
        probes = np.zeros((4, dims))
        probes[:, coordinate] = [-2, -1, 1, 2]
        values = bijector.forward(probes)
        changed = (values != centre).any(axis=0)
        sum_error = np.abs(values[:, changed].sum(axis=1) - 1).max()
        if changed.sum() > 1 and sum_error < _SETTINGS.simplex_sum_tolerance:
            logs = np.log(values[2, changed])
            simplex_bases.setdefault(changed.tobytes(), {})[coordinate] = logs - logs.mean()
            continue
        inner, outer = values[2] - values[1], values[3] - values[0]
        column = np.abs(inner).argmax()
        growth = outer[column] / inner[column]
        if growth > _SETTINGS.min_exp_growth:
            positive.append(coordinate)
        elif 1 < growth < max_logit_growth:
            # tanh(u) is inv_logit(2 u), rescaled.
            rates[coordinate] = (1.0 if growth > min_logit_growth else 2.0) * (
                -1 if point[coordinate] > 0 else 1
            )
    simplexes = [
        Simplex(np.array(list(basis)), np.column_stack(list(basis.values())))
        for basis in simplex_bases.values()
    ]
    return Box(
        dims,
        np.array(positive, dtype=np.intp),
        np.array(list(rates), dtype=np.intp),
        np.array(list(rates.values())),
        tuple(filter(_is_isometric, simplexes)),
    )


def _is_isometric(simplex: Simplex) -> bool:
    """Return True for the isometric log-ratio transform, which Stan has used for simplexes since 2.37."""
    size = len(simplex.coordinates)
    return len(simplex.basis) == size + 1 and np.allclose(simplex.basis.T @ simplex.basis, np.eye(size))
