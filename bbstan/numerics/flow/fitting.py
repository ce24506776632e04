"""Estimates a flow from draws and their gradients, by regressions and one small eigendecomposition.

A Gaussian's gradients have its precision as their covariance. With the draws, they give its shape almost without
Monte Carlo error, as in nutpie's low-rank metric.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.flow.layers import CouplingLayer, Flow, LinearLayer


class _FittingSettings(NamedTuple):
    feature_range: float = 3.0
    """In sds of a hyperparameter. Its feature levels off at this distance."""
    regression_iterations: int = 5
    log_offset: float = 0.05
    max_ratio: float = 15.0
    """Relative to the expected squared gradient. These limit the influence of a very small or a very large one."""
    min_t_statistic: float = 2.0
    """A smaller slope is set to 0, and a larger one is shrunk."""
    ridge: float = 1e-5
    """Relative to unit variances."""
    draws_per_axis: int = 4
    max_principal_axes: int = 32
    """With few draws for their dimension, only this many principal axes of the draws and gradients are examined."""
    min_variance_ratio: float = 1.5
    """An axis whose variance is within this factor of 1 is not stretched."""


_SETTINGS = _FittingSettings()


@np.errstate(all="ignore")
def fit_flow(
    points: Floats, gradients: Floats, hyperparameters: Ints, multimodal_coordinates: Ints
) -> tuple[Flow, float]:
    """Return a flow under which the rows of `points` are nearly standard normal, and their largest sd under it.

    In `multimodal_coordinates` it fits the shape of the modes, and ignores the distance between them.

    Raises
    ------
    numpy.linalg.LinAlgError
        If a coordinate is constant or not finite.
    """
    coupling = _fit_coupling(points, gradients, hyperparameters)
    coupling = _refit_multimodal_slopes(coupling, points, gradients, multimodal_coordinates)
    factors = coupling.compute_factors(points)
    values = (points - coupling.pivots) / factors.factors
    gradients = coupling.pull_gradients(values, factors, gradients)
    # These are the deviations from a Gaussian mode that would give the same gradients.
    columns = gradients[:, multimodal_coordinates]
    values[:, multimodal_coordinates] = -columns / columns.var(axis=0)
    linear = fit_linear_layer(values, gradients, hyperparameters)
    return Flow(linear, coupling), float(linear.to_noise(values).std(axis=0).max())


def _regress_curvatures(features: Floats, gradients: Floats) -> Floats:
    """Return the slopes of each coordinate's log curvature, by a gamma regression of its squared gradient."""
    design = np.column_stack([np.ones(len(features)), features])
    covariance = np.linalg.inv(design.T @ design + _SETTINGS.ridge * len(design) * np.eye(design.shape[1]))
    solver, squares = covariance @ design.T, gradients**2
    squares /= squares.mean(axis=0)
    coefficients = solver @ np.log(squares + _SETTINGS.log_offset)
    for _ in range(_SETTINGS.regression_iterations):
        residuals = np.minimum(squares * np.exp(design @ -coefficients), _SETTINGS.max_ratio) - 1
        coefficients += solver @ residuals
    variances = np.outer(covariance.diagonal(), residuals.var(axis=0))
    shrinkage = np.fmax(1 - _SETTINGS.min_t_statistic**2 * variances / coefficients**2, 0)
    return np.asarray(np.nan_to_num(coefficients * shrinkage)[1:])


def _fit_coupling(points: Floats, gradients: Floats, hyperparameters: Ints) -> CouplingLayer:
    """Scale each coordinate so that its curvature no longer depends on the hyperparameters."""
    columns, dims = points[:, hyperparameters], points.shape[1]
    widths, no_slopes = _SETTINGS.feature_range * columns.std(axis=0), np.zeros((len(hyperparameters), dims))
    layer = CouplingLayer(hyperparameters, columns.mean(axis=0), widths, no_slopes, np.zeros(dims))
    slopes = -_regress_curvatures(layer.compute_factors(points).features, gradients) / 2
    slopes[:, hyperparameters] = 0
    layer = replace(layer, slopes=slopes)
    # This pivot minimises the variance of the layer's input. It is 0 where the factor is constant.
    inverses = 1 / layer.compute_factors(points).factors
    deviations = inverses - inverses.mean(axis=0)
    pivots = (points * inverses * deviations).sum(axis=0) / np.square(deviations).sum(axis=0)
    return replace(layer, pivots=np.nan_to_num(pivots, posinf=0, neginf=0))


def _refit_multimodal_slopes(
    layer: CouplingLayer, points: Floats, gradients: Floats, coordinates: Ints
) -> CouplingLayer:
    """Keep distant modes still as the hyperparameters move, by minimising the variance of the latter's gradients."""
    slopes, pivots = layer.slopes.copy(), layer.pivots.copy()
    derivatives = (1 - layer.compute_factors(points).features ** 2) / layer.widths
    design = gradients[:, coordinates] * points[:, coordinates] + 1
    slopes[:, coordinates] = np.linalg.lstsq(design, -gradients[:, layer.hyperparameters] / derivatives)[0].T
    pivots[coordinates] = 0
    return replace(layer, slopes=slopes, pivots=pivots)


def _find_principal_axes(rows: Floats, count: int) -> Floats:
    """Return unnormalised axes as columns, by subspace iteration from the first rows."""
    axes = rows[:: len(rows) // count][:count].T
    for _ in range(3):
        axes = rows.T @ np.linalg.qr(rows @ axes)[0]
    return axes


def _choose_subspace(scores: Floats, gradients: Floats, hyperparameters: Ints) -> Floats:
    """Return an orthonormal basis of the widest axes, the narrowest, and those that follow the hyperparameters."""
    draw_count, dims = scores.shape
    count = max(1, min(draw_count // _SETTINGS.draws_per_axis, _SETTINGS.max_principal_axes))
    units = np.arange(dims)[:, None] == hyperparameters
    followers = [rows.T @ rows[:, hyperparameters] for rows in (scores, gradients)]
    axes = [_find_principal_axes(rows, count) for rows in (scores, gradients)]
    return np.linalg.qr(np.hstack([units, *axes, *followers]))[0]


def _compute_matrix_powers(matrix: Floats, *powers: float) -> list[Floats]:
    eigenvalues, axes = np.linalg.eigh(matrix)
    return [(axes * np.abs(eigenvalues) ** power) @ axes.T for power in powers]


def fit_linear_layer(values: Floats, gradients: Floats, hyperparameters: Ints) -> LinearLayer:
    """Take the geometric mean of the covariance of the values and the inverse covariance of the gradients."""
    means, gradients = values.mean(axis=0), gradients - gradients.mean(axis=0)
    scales = np.sqrt(values.std(axis=0) / gradients.std(axis=0))
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise np.linalg.LinAlgError("A coordinate or its gradient is constant or not finite.")
    scores, gradients = (values - means) / scales, gradients * scales
    if len(scales) * _SETTINGS.draws_per_axis <= len(scores):
        basis = np.eye(len(scales))
    else:
        # Axes that are chosen for their variance would overstate it in the same draws.
        half = len(scores) // 2
        basis = _choose_subspace(scores[:half], gradients[:half], hyperparameters)
        scores, gradients = scores[half:], gradients[half:]
    covariance, precision = (
        rows.T @ rows / len(rows) + _SETTINGS.ridge * np.eye(basis.shape[1])
        for rows in (scores @ basis, gradients @ basis)
    )
    root, inverse_root = _compute_matrix_powers(precision, 0.5, -0.5)
    (middle_root,) = _compute_matrix_powers(root @ covariance @ root, 0.5)
    variances, axes = np.linalg.eigh(inverse_root @ middle_root @ inverse_root)
    is_kept = np.abs(np.log(variances)) > np.log(_SETTINGS.min_variance_ratio)
    return LinearLayer(basis @ axes[:, is_kept], np.sqrt(variances[is_kept]), scales, means)
