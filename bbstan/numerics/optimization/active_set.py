"""Quasi-Newton steps subject to limits on some coordinates.

Each step solves the dual of a quadratic programme by block principal pivoting (Júdice and Pires, 1994). The dual needs
the inverse curvature only among the limited coordinates, so the free coordinates add no cost.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.gaussian import TINY
from bbstan.numerics.optimization.bfgs import InverseCurvature, add_symmetric
from bbstan.numerics.rowwise import compute_row_dots, compute_row_norms, multiply_rows


class _ActiveSetSettings(NamedTuple):
    slack: float = 1e-9
    """In sds. A smaller violation of a limit, or of a multiplier's sign, is rounding error."""
    max_pivots: int = 40
    """Pivoting can cycle on strongly correlated columns, such as an ordered vector's gaps. NNLS then takes over."""
    nnls_iterations_per_limit: int = 30
    max_stacked_size: int = 30
    """In limited columns. Up to this size, one padded batch solve is faster than a solve per problem."""
    relative_jitter: float = 1e-14
    """Added to the diagonal, so that a singular system fails its problem and does not raise for the whole batch."""


_SETTINGS = _ActiveSetSettings()


@dataclass(frozen=True)
class Limits:
    """The range of some columns of the points. `lower` and `upper` have one row per problem, and may be infinite."""

    columns: Ints
    lower: Floats
    upper: Floats


class ActiveSet:
    """The limits of a batch of problems, and which of them are active in each problem's step."""

    def __init__(self, limits: Limits, scale: Floats, inverses: Floats | None = None) -> None:
        """`inverses` are the problems' initial inverse curvatures, whitened by `scale`. The default is the identity."""
        self.columns, self._lower, self._upper = limits.columns, limits.lower, limits.upper
        self.sds = compute_row_norms(scale[self.columns])
        self.normals = scale[self.columns] / self.sds[:, None]
        self._covariance = np.tile(self.normals @ self.normals.T, (len(self._lower), 1, 1))
        if inverses is not None:
            self._covariance = self.normals @ inverses @ self.normals.T
        self._sides = np.zeros(self._lower.shape)
        """1 where the lower limit is active, -1 where the upper limit is active, and 0 elsewhere."""

    def solve_step(
        self, points: Floats, gradients: Floats, inverse: InverseCurvature
    ) -> tuple[Floats, Floats, Floats]:
        """Return the best whitened step within the limits, the gradient of the Lagrangian, and the step's slope."""
        values = points[:, self.columns]
        low, high = (self._lower - values) / self.sds, (self._upper - values) / self.sds
        unconstrained = multiply_rows(inverse.apply_to(gradients), self.normals.T)
        multipliers = self._solve_multipliers(unconstrained, low, high)
        residual = gradients + multiply_rows(multipliers, self.normals)
        direction = inverse.apply_to(residual)
        # This equals dot(gradients, direction), written as two terms that rounding cannot make negative.
        active_limits = _select_active_limits(self._sides, low, high)
        return (
            direction,
            residual,
            compute_row_dots(residual, direction) + np.abs(compute_row_dots(multipliers, active_limits)),
        )

    def _solve_multipliers(self, unconstrained: Floats, low: Floats, high: Floats) -> Floats:
        """Return the Lagrange multipliers. Pivoting starts from the previous step's active set."""
        multipliers, rows, slack = np.zeros_like(low), np.arange(len(low)), _SETTINGS.slack
        for pivot_count in range(_SETTINGS.max_pivots + 1):
            covariance = self._covariance if len(rows) == len(low) else self._covariance[rows]
            is_last = pivot_count == _SETTINGS.max_pivots
            if is_last:
                for row, matrix in zip(rows, covariance, strict=True):
                    self._sides[row] = _find_sides_by_nnls(
                        matrix, low[row] - unconstrained[row], high[row] - unconstrained[row]
                    )
            sides = self._sides[rows]
            corrections = _select_active_limits(sides, low[rows], high[rows]) - unconstrained[rows]
            multipliers[rows] = solution = _solve_active_subsystems(covariance, corrections, sides != 0)
            moves = unconstrained[rows] + (covariance @ solution[:, :, None])[:, :, 0]
            violated = (moves < low[rows] - slack).astype(float) - (moves > high[rows] + slack)
            has_wrong_sign = sides * solution < -slack
            # Releasing and activating limits in the same pivot cycles far more often.
            must_pivot = np.where(
                has_wrong_sign.any(axis=1, keepdims=True), has_wrong_sign, (sides == 0) & (violated != 0)
            )
            if is_last or not must_pivot.any():
                break
            self._sides[rows] = np.where(must_pivot, np.where(sides == 0, violated, 0), sides)
            rows = rows[must_pivot.any(axis=1)]
        return multipliers

    def measure_distances(self, points: Floats) -> Floats:
        """Return each limited column's distance to its nearer limit, in sds."""
        values = points[:, self.columns]
        return np.asarray(np.minimum(values - self._lower, self._upper - values) / self.sds)

    def compute_max_step(self, points: Floats, moves: Floats) -> Floats:
        """Return the largest multiple of each move that stays within the limits. It is at least 1."""
        values, moves = points[:, self.columns], moves[:, self.columns]
        distances = np.where(moves < 0, self._lower, self._upper) - values
        is_moving = np.abs(moves) > _SETTINGS.slack * self.sds
        return np.maximum(np.where(is_moving, distances / moves, np.inf).min(axis=1), 1)

    def clip_points(self, points: Floats) -> None:
        """Clip, in place, the points that rounding has moved past a limit."""
        points[:, self.columns] = points[:, self.columns].clip(self._lower, self._upper)

    def update_covariance(self, step: Floats, update_vector: Floats) -> None:
        """Apply a BFGS update of the full inverse curvature to its limited block."""
        add_symmetric(
            self._covariance,
            multiply_rows(step, self.normals.T),
            multiply_rows(update_vector, self.normals.T),
        )

    def select_problems(self, mask: Bools) -> None:
        self._lower, self._upper = self._lower[mask], self._upper[mask]
        self._covariance, self._sides = self._covariance[mask], self._sides[mask]


def _select_active_limits(sides: Floats, low: Floats, high: Floats) -> Floats:
    return np.where(sides > 0, low, np.where(sides < 0, high, 0))


def _find_sides_by_nnls(covariance: Floats, low: Floats, high: Floats) -> Floats:
    """Return the active set of the shortest feasible move, by NNLS (Lawson and Hanson, 1974, ch. 23)."""
    from scipy.optimize import nnls

    limits = np.concatenate([low, -high])
    is_finite, coefficients = np.isfinite(limits), np.zeros(len(limits))
    if np.isfinite(covariance).all() and (limits[is_finite] > 0).any():
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        root = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T
        system = np.vstack([np.hstack([root, -root]), limits / limits[is_finite].max()])[:, is_finite]
        max_iterations = _SETTINGS.nnls_iterations_per_limit * len(limits)
        with suppress(RuntimeError):  # The iteration limit was reached. Only this problem's step then fails.
            coefficients[is_finite] = nnls(system, np.eye(len(system))[-1], maxiter=max_iterations)[0]
    return np.sign(coefficients[: len(low)] - coefficients[len(low) :])


def _solve_active_subsystems(matrices: Floats, right_sides: Floats, active: Bools) -> Floats:
    """Solve each system in its active rows and columns. The other unknowns are zero."""
    size = active.shape[1]
    if size <= _SETTINGS.max_stacked_size:
        padded = np.where(active[:, :, None] & active[:, None, :], matrices, np.eye(size))
        return _solve_with_jitter(padded, np.where(active, right_sides, 0))
    solutions = np.zeros_like(right_sides)
    for matrix, right_side, mask, solution in zip(matrices, right_sides, active, solutions, strict=True):
        solution[mask] = _solve_with_jitter(matrix[mask][:, mask], right_side[mask])
    return solutions


def _solve_with_jitter(matrices: Floats, right_sides: Floats) -> Floats:
    diagonal, factor = np.arange(right_sides.shape[-1]), 1 + _SETTINGS.relative_jitter
    matrices[..., diagonal, diagonal] = matrices[..., diagonal, diagonal] * factor + TINY
    return np.asarray(np.linalg.solve(matrices, right_sides[..., None])[..., 0], dtype=float)
