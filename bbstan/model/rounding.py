"""Projection of values onto their constraints, when they violate them only through decimal rounding."""

import numpy as np

from bbstan.numerics.arrays import Floats

_MAX_ROUNDING_ERROR = 1e-3
"""Covers rounding to three decimals. Stan's tolerance is 1e-8, which six significant digits do not meet."""


@np.errstate(all="ignore")
def project_rounded_values(value: Floats, kind: str) -> Floats:
    """Project `value` onto the sums, norms or symmetry of the Stan type `kind`. Leading axes are array axes.

    An element that would change by more than rounding explains is left unchanged, and so still fails
    validation.
    """
    corrected = _project_onto_constraint(value, kind)
    return np.where(np.abs(corrected - value) <= _MAX_ROUNDING_ERROR, corrected, value)


def _project_onto_constraint(value: Floats, kind: str) -> Floats:
    if kind in ("simplex", "row_stochastic_matrix"):
        return value / value.sum(axis=-1, keepdims=True)
    if kind == "column_stochastic_matrix":
        return value / value.sum(axis=-2, keepdims=True)
    if kind in ("unit_vector", "cholesky_factor_corr"):
        return value / np.linalg.norm(value, axis=-1, keepdims=True)
    if kind == "sum_to_zero_vector":
        return value - value.mean(axis=-1, keepdims=True)
    if kind == "sum_to_zero_matrix":
        centred = value - value.mean(axis=-1, keepdims=True)
        return centred - centred.mean(axis=-2, keepdims=True)
    if kind == "cov_matrix":
        return (value + np.swapaxes(value, -1, -2)) / 2
    if kind == "corr_matrix":
        return np.where(
            np.eye(value.shape[-1], dtype=bool), 1.0, _project_onto_constraint(value, "cov_matrix")
        )
    return value
