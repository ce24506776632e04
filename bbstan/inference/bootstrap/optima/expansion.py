"""Taylor expansions of the weighted density at the draws' starting point. They are linear in the weights.

The first order gives a draw's first gradient without calling Stan. The second order predicts its optimum, often so well
that one gradient confirms it: this is the higher-order infinitesimal jackknife of Giordano, Jordan and Broderick
(2019). Offsets, gradients and curvatures here are whitened by the preconditioner's scale.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bbstan.model.weighted.density import WeightedDensity
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.gaussian import compute_whitener
from bbstan.numerics.optimization.mode import MAX_CHEAP_HESSIAN_DIMS, uses_central_differences
from bbstan.numerics.rowwise import multiply_rows


class _ExpansionSettings(NamedTuple):
    difference_step: float = 0.01
    """In sds."""
    max_score_elements: int = 20_000_000
    max_curvature_elements: int = 8_000_000
    """Memory limits for the per-observation arrays: 160 MB and 32 MB."""
    max_second_order_dims: int = 25
    """The second order costs dims ** 2 / 2 evaluations, which more parameters do not repay."""
    elements_per_batch: int = 2**18
    """Points times observations in one call of Stan."""
    curvature_tile_rows: int = 16
    max_squared_deviation: float = 0.9
    """The squared Frobenius distance of a curvature from the identity. Below 1, it is positive definite."""
    density_rtol: float = 1e-10
    density_atol: float = 1e-8
    gradient_tolerance: float = 1e-3
    """For the test of linearity in the weights. The scores are finite differences, and so are less precise."""


_SETTINGS = _ExpansionSettings()


@dataclass(frozen=True)
class SecondOrder:
    """The curvature under any weights, as `intercept + weights @ per_weight`, and its derivative in the point."""

    intercept: Floats
    per_weight: NDArray[np.float32]
    """Each observation's curvature, as a packed upper triangle. Single precision is enough for a prediction."""
    third_derivatives: Floats
    """The derivative of the curvature along each axis at unit weights, of shape (dims, dims * dims)."""

    def predict_optima(
        self, weights: Floats, gradients: Floats, first_draw: int
    ) -> tuple[Floats, Floats, Bools]:
        """Return each draw's predicted optimum, the inverse curvature there, and a mask of the reliable ones."""
        count, dims = gradients.shape
        packed = multiply_rows(
            weights.astype(np.float32), self.per_weight, _SETTINGS.curvature_tile_rows, first_draw
        )
        start_curvature = (self.intercept + packed).take(_compute_packed_indices(dims), axis=1)
        # One Newton step on the cubic model, from the first-order optimum, which is the whitened gradient.
        change = multiply_rows(gradients, self.third_derivatives).reshape(count, dims, dims)
        residuals = gradients - np.einsum("bij,bj->bi", start_curvature + change / 2, gradients)
        curvature = start_curvature + change
        deviations = np.square(curvature - np.eye(dims)).reshape(count, -1).sum(axis=1)
        is_reliable = deviations < _SETTINGS.max_squared_deviation
        curvature[~is_reliable] = np.eye(dims)
        inverse = np.asarray(np.linalg.inv(curvature), dtype=float)
        return gradients + np.einsum("bij,bj->bi", inverse, residuals), inverse, is_reliable


@dataclass(frozen=True)
class Expansion:
    """The log density and its gradient at one point, as `intercept + weights @ per_weight`."""

    intercept: Floats
    per_weight: Floats
    """Each observation's log likelihood, followed by its score."""
    whitener: Floats
    second_order: SecondOrder | None

    def evaluate_weights(self, weights: Floats, tile: int) -> tuple[Floats, Floats, Floats]:
        """Return the log densities, the gradients and the whitened gradients under rows of weights."""
        values = self.intercept + multiply_rows(weights, self.per_weight, tile)
        return values[:, 0], multiply_rows(values[:, 1:], self.whitener), values[:, 1:]


def compute_expansion(
    density: WeightedDensity, point: Floats, scale: Floats, weights: Floats, second_order: bool
) -> Expansion | None:
    """Expand about `point` and `weights`, by finite differences along the columns of `scale`.

    Returns None if that needs too much memory, or if the density is not linear in the weights, which a program with
    its own weight variable need not be.
    """
    dims, width, step = len(point), density.weight_count, _SETTINGS.difference_step
    if width * dims > _SETTINGS.max_score_elements or dims > MAX_CHEAP_HESSIAN_DIMS:
        return None
    centre = density.compute_log_likelihoods(point[None], weights)
    if centre is None:
        return None
    second_order &= dims <= _SETTINGS.max_second_order_dims
    second_order &= width * dims * (dims + 1) // 2 <= _SETTINGS.max_curvature_elements
    steps = step * scale.T
    per_weight, diagonal = np.empty((1 + dims, width)), np.empty((dims if second_order else 0, width))
    per_weight[0] = centre[0]
    if uses_central_differences(dims, density.noise):
        batches = zip(
            *(_iter_log_likelihoods(density, point + side, weights) for side in (steps, -steps)), strict=True
        )
        for (axes, forward), (_, backward) in batches:
            per_weight[1:][axes] = (forward - backward) / (2 * step)
            if second_order:
                diagonal[axes] = (2 * centre - forward - backward) / step**2
    else:
        for axes, forward in _iter_log_likelihoods(density, point + steps, weights):
            per_weight[1:][axes] = (forward - centre) / step

    test_weights = weights * (1 + (np.arange(width) % 3 - 1) / 2)
    (log_density,), (gradient,) = density.evaluate(point[None], weights)
    (test_log_density,), (test_gradient,) = density.evaluate(point[None], test_weights)
    predicted, tolerance = per_weight @ (test_weights - weights), _SETTINGS.gradient_tolerance
    if not (
        np.isclose(
            log_density + predicted[0], test_log_density, _SETTINGS.density_rtol, _SETTINGS.density_atol
        )
        and np.allclose(predicted[1:], (test_gradient - gradient) @ scale, tolerance, tolerance)
    ):
        return None
    intercept = np.append(log_density, gradient @ scale) - per_weight @ weights
    curvatures = (
        _compute_second_order(density, point, scale, weights, per_weight, diagonal) if second_order else None
    )
    return Expansion(intercept, per_weight.T, compute_whitener(scale), curvatures)


def _iter_log_likelihoods(
    density: WeightedDensity, points: Floats, weights: Floats
) -> Iterator[tuple[slice, Floats]]:
    """Yield the pointwise log likelihoods for successive slices of `points`, which bounds the memory."""
    size = max(1, _SETTINGS.elements_per_batch // density.weight_count)
    for start in range(0, len(points), size):
        log_likelihoods = density.compute_log_likelihoods(points[start : start + size], weights)
        assert log_likelihoods is not None
        yield slice(start, start + size), log_likelihoods


def _compute_packed_indices(dims: int) -> Ints:
    """Return each element's index in a packed symmetric matrix: the diagonal, then the strict upper triangle."""
    indices, (rows, columns) = np.diag(np.arange(dims)), np.triu_indices(dims, 1)
    indices[rows, columns] = indices[columns, rows] = dims + np.arange(len(rows))
    return indices


def _compute_second_order(
    density: WeightedDensity,
    point: Floats,
    scale: Floats,
    weights: Floats,
    first_order: Floats,
    diagonal: Floats,
) -> SecondOrder | None:
    """Complete the curvatures from their `diagonal` and one more evaluation for each pair of axes."""
    dims, step = len(point), _SETTINGS.difference_step
    steps, (rows, columns) = step * scale.T, np.triu_indices(dims, 1)
    corners = point + steps[rows] + steps[columns]
    per_weight = np.empty((dims + len(rows), density.weight_count), dtype=np.float32)
    per_weight[:dims] = diagonal
    changes = step * first_order[1:] - step**2 / 2 * diagonal
    for pairs, log_likelihoods in _iter_log_likelihoods(density, corners, weights):
        without_interaction = first_order[0] + changes[rows[pairs]] + changes[columns[pairs]]
        per_weight[dims:][pairs] = (without_interaction - log_likelihoods) / step**2

    gradients = (
        density.evaluate(np.vstack([point, point + steps, point - steps, corners]), weights)[1] @ scale
    )
    centre, forward, backward, at_corners = np.split(gradients, [1, 1 + dims, 1 + 2 * dims])
    curvature = (backward - forward) / (2 * step)
    third = np.vstack(
        [2 * centre - forward - backward, forward[rows] + forward[columns] - centre - at_corners]
    )
    third = (third / step**2)[_compute_packed_indices(dims)].reshape(dims * dims, dims).T
    intercept = np.append(curvature.diagonal(), curvature[rows, columns]) - per_weight @ weights.astype(
        np.float32
    )
    if not np.isfinite(intercept.sum() + third.sum()):
        return None
    return SecondOrder(intercept, per_weight.T, np.ascontiguousarray(third))
