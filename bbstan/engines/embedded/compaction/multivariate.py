"""Cholesky factors and normal densities of a few variables, as arithmetic. Correlated group effects use them."""

import math
import operator
from typing import Any

import numpy as np

from bbstan.engines.embedded.compaction.graph import MAX_FINITE, Check, Graph, NotCompactableError
from bbstan.engines.embedded.compaction.library import (
    apply_unary,
    compute_dot_product,
    fill_container,
    map_elements,
)

_MAX_SIZE = 4
"""Stan's own functions are faster on a larger matrix."""
_PIVOT = Check("a pivot of a Cholesky factor", 1 / MAX_FINITE, math.inf)
_ASYMMETRY = Check("the asymmetry of a covariance matrix", -1e-8, 1e-8)
"""The tolerance is Stan's."""
_UPPER_ELEMENT = Check("an element above the diagonal of a Cholesky factor", -1e-300, 1e-300)


def _get_size(matrix: np.ndarray) -> int:
    if not 0 < matrix.shape[0] == matrix.shape[1] <= _MAX_SIZE:
        raise NotCompactableError(f"a covariance matrix has the shape {matrix.shape}")
    return len(matrix)


def compute_cholesky_factor(graph: Graph, matrix: np.ndarray) -> np.ndarray:
    factor = fill_container(0.0, *matrix.shape)
    for row, column in zip(*np.tril_indices(_get_size(matrix)), strict=True):
        value = matrix[row, column] - compute_dot_product(
            graph, factor[row, :column], factor[column, :column]
        )
        if row == column:
            graph.require_interval([value], _PIVOT)
            factor[row, row] = apply_unary("sqrt", graph, value)
        else:
            graph.require_interval([matrix[row, column] - matrix[column, row]], _ASYMMETRY)
            factor[row, column] = value / factor[column, column]
    return factor


def compute_normal_density(
    graph: Graph, is_data: tuple[bool, ...], outcomes: np.ndarray, means: np.ndarray, factor: np.ndarray
) -> Any:
    """`outcomes` and `means` are each a vector or an array of them. `is_data` is as for `compute_density`."""
    size, pivots = _get_size(factor), factor.diagonal().tolist()
    graph.require_interval(pivots, _PIVOT)
    graph.require_interval(factor[np.triu_indices(size, 1)].tolist(), _UPPER_ELEMENT)
    if outcomes.ndim != means.ndim:
        count = len(outcomes if outcomes.ndim == 2 else means)
        outcomes, means = (
            rows if rows.ndim == 2 else fill_container(rows, count) for rows in (outcomes, means)
        )
    residuals, terms = np.atleast_2d(map_elements(operator.sub, graph, outcomes, means)), []
    if residuals.shape[1] != size:
        raise NotCompactableError("the sizes of an outcome and of its covariance matrix differ")
    for row in residuals:
        for index in range(size):
            explained = compute_dot_product(graph, factor[index, :index], row[:index])
            row[index] = (row[index] - explained) / pivots[index]
        terms.append(-0.5 * graph.sum_values([apply_unary("square", graph, value) for value in row]))
    if not (is_data and is_data[2]):
        terms += [-len(residuals) * apply_unary("log", graph, value) for value in pivots]
    if not is_data:
        terms.append(-residuals.size * math.log(2 * math.pi) / 2)
    return 0.0 if is_data and all(is_data) else graph.sum_values(terms)
