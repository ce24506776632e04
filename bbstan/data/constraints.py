"""Validation of the data block's constrained types by Stan's rules, so that errors name the data."""

from collections.abc import Iterator

import numpy as np

TOLERANCE = 1e-8
"""Stan's tolerance for sums, norms and symmetry."""

_MATRIX_KINDS = ("_matrix", "_corr", "_cov")
Check = tuple[np.ndarray | np.bool, str]
"""A mask of the vectors or matrices of an array that violate a rule, and the rule's description."""


def find_violated_constraint(array: np.ndarray, kind: str) -> tuple[tuple[int, ...], str] | None:
    """Return the index of the first vector or matrix that violates `kind`, and the violated rule."""
    if not array.size:
        return None
    checks = _iter_matrix_checks if kind.endswith(_MATRIX_KINDS) else _iter_vector_checks
    with np.errstate(all="ignore"):
        for is_violated, rule in checks(array, kind):
            if is_violated.any():
                return tuple(int(i) for i in np.unravel_index(is_violated.argmax(), is_violated.shape)), rule
    return None


def _exceeds_tolerance(values: np.ndarray, expected: float | np.ndarray) -> np.ndarray:
    return ~(np.abs(values - expected) <= TOLERANCE)


def _iter_vector_checks(array: np.ndarray, kind: str) -> Iterator[Check]:
    if kind in ("simplex", "positive_ordered"):
        yield (array < 0).any(axis=-1), "no value may be negative"
    if kind in ("ordered", "positive_ordered"):
        yield (array[..., 1:] <= array[..., :-1]).any(axis=-1), "each value must be above the one before"
    if kind == "simplex":
        yield _exceeds_tolerance(array.sum(axis=-1), 1), "the values must sum to 1, within 1e-8"
    if kind == "sum_to_zero_vector":
        yield _exceeds_tolerance(array.sum(axis=-1), 0), "the values must sum to 0, within 1e-8"
    if kind == "unit_vector":
        yield _exceeds_tolerance((array**2).sum(axis=-1), 1), "the squares must sum to 1, within 1e-8"


def _iter_matrix_checks(array: np.ndarray, kind: str) -> Iterator[Check]:
    matrix_axes = (-2, -1)
    diagonal = np.diagonal(array, axis1=-2, axis2=-1)
    if kind.endswith("stochastic_matrix"):
        yield (array < 0).any(axis=matrix_axes), "no value may be negative"
    for axis, line in ((-1, "row"), (-2, "column")):
        if kind == f"{line}_stochastic_matrix":
            yield (
                _exceeds_tolerance(array.sum(axis), 1).any(axis=-1),
                f"each {line} must sum to 1, within 1e-8",
            )
        if kind == "sum_to_zero_matrix":
            yield (
                _exceeds_tolerance(array.sum(axis), 0).any(axis=-1),
                f"each {line} must sum to 0, within 1e-8",
            )
    if kind.startswith("cholesky_"):
        yield (np.triu(array, 1) != 0).any(axis=matrix_axes), "every value above the diagonal must be 0"
        yield (diagonal <= 0).any(axis=-1), "the diagonal must be positive"
    if kind == "cholesky_factor_corr":
        yield (
            _exceeds_tolerance((array**2).sum(axis=-1), 1).any(axis=-1),
            "each row's squares must sum to 1, within 1e-8",
        )
    if kind == "corr_matrix":
        yield _exceeds_tolerance(diagonal, 1).any(axis=-1), "the diagonal must be 1, within 1e-8"
    if kind in ("cov_matrix", "corr_matrix"):
        yield (
            _exceeds_tolerance(array, np.swapaxes(array, -1, -2)).any(axis=matrix_axes),
            "it must be symmetric, within 1e-8",
        )
        indefinite = [not _is_positive_definite(matrix) for matrix in array.reshape(-1, *array.shape[-2:])]
        yield np.reshape(indefinite, array.shape[:-2]), "it must be positive definite"


def _is_positive_definite(matrix: np.ndarray) -> bool:
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return False
    return True
