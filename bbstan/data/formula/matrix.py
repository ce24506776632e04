"""The model matrix of an expanded formula, by the rules of R's `model.matrix`, and its aliased columns."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bbstan.data.cells import MAX_CELLS
from bbstan.data.formula.evaluation import evaluate_variable
from bbstan.data.formula.functions import Basis, FactorValue
from bbstan.data.formula.syntax import FormulaError
from bbstan.data.formula.terms import Terms
from bbstan.data.messages import format_names, quote_value
from bbstan.errors import DataError, LimitExceededError

INTERCEPT_NAME = "Intercept"
ALIAS_TOLERANCE = 1e-9
"""A column is aliased if its residual on the earlier columns is below this fraction of its norm."""


def build_model_matrix(
    terms: Terms,
    columns: Mapping[str, Any],
    row_count: int,
    locate_row: Callable[[int], str],
    fitted: slice = slice(None),
) -> tuple[np.ndarray, list[str]]:
    """Return the model matrix and its column names.

    `columns` maps each name in the formula to a float array, a boolean array or a FactorValue. The rows in
    `fitted` determine the levels, scales and knots, and any others are encoded with those.
    """
    values = [
        _to_predictor(evaluate_variable(node, columns, locate_row, fitted), node.text)
        for node in terms.variables
    ]
    for value, node in zip(values, terms.variables, strict=True):
        if isinstance(value, FactorValue):
            _reject_new_levels(value, node.text, locate_row, fitted)
    has_intercept = terms.intercept is not False
    blocks, names = [np.ones((row_count, int(has_intercept)))], [INTERCEPT_NAME] * has_intercept
    needs_full_factor = not has_intercept
    for position, term in enumerate(terms.terms):
        parts = []
        for index in sorted(term):
            # A factor gets contrasts if an earlier term contains the rest of this term, and else one column a level.
            # Without an intercept, the first factor always gets one column a level.
            margin = term - {index}
            uses_contrasts = not margin or any(margin <= earlier for earlier in terms.terms[:position])
            if needs_full_factor and isinstance(values[index], FactorValue):
                uses_contrasts = needs_full_factor = False
            parts.append(_encode_variable(values[index], terms.variables[index].text, uses_contrasts))
        if len(parts) > 1:
            _check_column_count(
                len(names) + math.prod(len(labels) for _, labels in parts), row_count, "The interaction"
            )
        block, labels = parts[0]
        for next_block, next_labels in parts[1:]:  # the first variable varies fastest
            with np.errstate(all="ignore"):
                block = (next_block[:, :, None] * block[:, None, :]).reshape(row_count, -1)
            labels = [f"{label}:{next_label}" for next_label in next_labels for label in labels]
        blocks.append(block)
        names += labels
    return np.hstack(blocks), names


def _reject_new_levels(
    factor: FactorValue, name: str, locate_row: Callable[[int], str], fitted: slice
) -> None:
    fitted_codes = np.unique(factor.codes[fitted])
    if (is_new := ~np.isin(factor.codes, fitted_codes)).any():
        row = int(is_new.argmax())
        raise DataError(
            f"{locate_row(row)}: {name} is {quote_value(factor.levels[factor.codes[row]])}, which has no coefficient, "
            "since the fitted data have only "
            f"{format_names(factor.levels[code] for code in fitted_codes)}. Use one of those."
        )


def _check_column_count(column_count: int, row_count: int, subject: str) -> None:
    if column_count * row_count > MAX_CELLS:
        raise LimitExceededError(
            f"{subject} needs {column_count:,} columns of {row_count:,} rows, above the limit of {MAX_CELLS:,} "
            "cells for a design. Use an index for a variable with many levels."
        )


def _to_predictor(value: Any, name: str) -> np.ndarray | FactorValue | Basis:
    """Validate a variable's value. As in R, a logical variable is a factor with the levels FALSE and TRUE."""
    if isinstance(value, np.ndarray) and value.dtype == bool:
        return FactorValue(value.astype(int), ("FALSE", "TRUE"))
    if not isinstance(value, np.ndarray | FactorValue | Basis):
        raise FormulaError(f"{name} does not have one value for each row.")
    return value


def _encode_variable(
    value: np.ndarray | FactorValue | Basis, name: str, uses_contrasts: bool
) -> tuple[np.ndarray, list[str]]:
    """Return the columns for one variable of a term, and their names."""
    if isinstance(value, np.ndarray):
        return value[:, None], [name]
    if isinstance(value, Basis):
        return value.matrix, [f"{name}[{k + 1}]" for k in range(value.matrix.shape[1])]
    if len(value.levels) < 2:
        raise FormulaError(f"{name} has the same level in every row. Remove it from the formula.")
    _check_column_count(len(value.levels), len(value.codes), name)
    indicators = (value.codes[:, None] == np.arange(len(value.levels))).astype(float)
    labels = [f"{name}={level}" for level in value.levels]
    base = 0 if value.contrasts.base is None else value.find_level(value.contrasts.base)
    if not uses_contrasts:
        return indicators, labels
    if value.contrasts.is_sum:
        return indicators[:, :-1] - indicators[:, -1:], [f"{name}=S.{level}" for level in value.levels[:-1]]
    return np.delete(indicators, base, axis=1), labels[:base] + labels[base + 1 :]


def find_aliased_columns(matrix: np.ndarray) -> dict[int, list[int]]:
    """Map each column that is a linear combination of earlier columns to the indexes of those columns.

    These are the columns whose coefficients R's `lm` reports as NA. `matrix` has no more columns than rows.
    """
    with np.errstate(all="ignore"):
        gram = matrix.T @ matrix
        norms = np.sqrt(np.diagonal(gram))
        correlations = gram / np.outer(norms, norms)
    # A well-conditioned Gram matrix rules out aliasing, at a fraction of the cost of a QR decomposition.
    if np.isfinite(correlations).all() and (np.linalg.eigvalsh(correlations) > ALIAS_TOLERANCE).all():
        return {}
    scales = np.abs(matrix).max(axis=0, initial=0)
    triangle = np.asarray(np.linalg.qr(matrix / np.where(scales > 0, scales, 1), mode="r"))
    thresholds = ALIAS_TOLERANCE * np.linalg.norm(triangle, axis=0)
    # The diagonal of R is unreliable after an aliased column, so orthogonalise again and skip those columns.
    basis = np.zeros_like(triangle)
    independent: list[int] = []
    aliased: list[int] = []
    for index, column in enumerate(triangle.T):
        for _ in range(2):
            column = column - basis @ (column @ basis)
        if (norm := np.linalg.norm(column)) > thresholds[index]:
            basis[:, index] = column / norm
            independent.append(index)
        else:
            aliased.append(index)
    coefficients = np.linalg.lstsq(triangle[:, independent], triangle[:, aliased])[0]
    return {
        index: [
            other
            for other, weight in zip(independent, weights, strict=True)
            if other < index and abs(weight) > 1e-6
        ]
        for index, weights in zip(aliased, coefficients.T, strict=True)
    }
