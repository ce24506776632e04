"""The functions that a formula may call, with R's arguments and results.

Parameters have R's names, in lowercase and with `_` for `.`, so that keyword arguments bind as they do in R.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bbstan.data.cells import check_cell_count
from bbstan.data.column_types import normalize_label
from bbstan.data.formula.syntax import FormulaError
from bbstan.data.messages import format_names, quote_value


@dataclass(frozen=True)
class Contrasts:
    """Sum-to-zero contrasts, or treatment contrasts against `base` (by default the first level)."""

    is_sum: bool = False
    base: str | None = None


CONTRASTS = {"contr.treatment": Contrasts(), "contr.sum": Contrasts(is_sum=True)}


@dataclass(frozen=True)
class FactorValue:
    """A categorical variable. `codes` are 0-based indexes into `levels`."""

    codes: np.ndarray
    levels: tuple[str, ...]
    contrasts: Contrasts = CONTRASTS["contr.treatment"]

    def find_level(self, level: object) -> int:
        label = normalize_label(level)
        if label not in self.levels:
            raise FormulaError(f"{quote_value(label)} is not among the levels {format_names(self.levels)}.")
        return self.levels.index(label)

    def reorder_levels(self, order: list[int]) -> "FactorValue":
        """Return the factor with the levels at the indexes `order`, which must be a permutation."""
        return replace(self, codes=np.argsort(order)[self.codes], levels=tuple(self.levels[i] for i in order))


@dataclass(frozen=True)
class Basis:
    """The columns of `poly` or `bs`."""

    matrix: np.ndarray


def to_numeric(x: Any) -> np.ndarray:
    """Return a numeric or logical value as floats."""
    if not isinstance(x, np.ndarray | np.generic | float | int):
        kind = "labels" if isinstance(x, FactorValue | str) else "several values for each row"
        raise FormulaError(f"it needs numbers, and is given {kind}.")
    return np.asarray(x, dtype=float)


def to_factor(x: Any) -> FactorValue:
    """Return `x` as a factor. Numbers become levels in increasing order."""
    if isinstance(x, FactorValue):
        return x
    numbers, codes = np.unique(_require_column(x), return_inverse=True)
    labels = [str(bool(number)).upper() if x.dtype == bool else normalize_label(number) for number in numbers]
    # As in R, numbers that agree to 15 digits are one level.
    code_by_level = {level: code for code, level in enumerate(dict.fromkeys(labels))}
    return FactorValue(np.array([code_by_level[label] for label in labels])[codes], tuple(code_by_level))


def _require_column(x: Any) -> np.ndarray:
    column = to_numeric(x)
    if column.ndim != 1 or not np.isfinite(column).all():
        raise FormulaError("its first argument must be a column of finite numbers.")
    return column


def _require_count(value: Any, name: str) -> int:
    if not isinstance(value, float) or not value.is_integer() or value < 1:
        raise FormulaError(f"{name} must be a positive integer.")
    return int(value)


def _require_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise FormulaError(f"{name} must be TRUE or FALSE.")
    return value


def _require_constants(value: Any, name: str) -> np.ndarray:
    values = value if isinstance(value, tuple) else (value,)
    if not all(isinstance(item, float) and np.isfinite(item) for item in values):
        raise FormulaError(f"{name} must be a number, or numbers inside c().")
    return np.sort(values)


def _apply_elementwise(function: Callable[[np.ndarray], Any], /, x: Any) -> Any:
    return function(to_numeric(x))


def _compute_log(x: Any, base: Any = None) -> Any:
    if base is None:
        return np.log(to_numeric(x))
    x, base = to_numeric(x), to_numeric(base)
    # R's results for bases 2 and 10 are exact at their powers, which matters in a comparison.
    return np.select([base == 2, base == 10], [np.log2(x), np.log10(x)], np.log(x) / np.log(base))


def _scale_column(fitted: slice, x: Any, center: Any = True, scale: Any = True) -> np.ndarray:
    x = _require_column(x)
    if any(np.ndim(to_numeric(option)) for option in (center, scale)):
        raise FormulaError("center and scale must be TRUE, FALSE or one number.")
    x = x - (x[fitted].mean() if center is True else center)
    if scale is True:
        return x / np.sqrt(x[fitted] @ x[fitted] / max(len(x[fitted]) - 1, 1))
    return x if scale is False else x / scale


def _build_polynomial(fitted: slice, x: Any, /, *orders: Any, degree: Any = None, raw: Any = False) -> Basis:
    x = _require_column(x)
    degrees = [*orders, *([] if degree is None else [degree])] or [1.0]
    if len(degrees) > 1:
        raise FormulaError("it takes one column and one degree, as in poly(x, 2, raw=TRUE).")
    degree = _require_count(degrees[0], "the degree")
    check_cell_count(degree * len(x), "The polynomial basis")
    if _require_flag(raw, "raw"):
        return Basis(x[:, None] ** np.arange(1, degree + 1))
    if degree >= len(np.unique(x[fitted])):
        raise FormulaError("the degree must be less than the number of distinct values.")
    # Orthogonalising x times the previous column is stable where a QR decomposition of the powers is not.
    x = x - x[fitted].mean()
    basis = np.full((len(x), degree + 1), len(x[fitted]) ** -0.5)
    for k in range(1, degree + 1):
        column = x * basis[:, k - 1]
        for _ in range(2):
            column -= basis[:, :k] @ (column[fitted] @ basis[fitted, :k])
        basis[:, k] = column / np.linalg.norm(column[fitted])
    return Basis(basis[:, 1:])


def _build_spline(
    fitted: slice,
    x: Any,
    df: Any = None,
    knots: Any = None,
    degree: Any = 3.0,
    intercept: Any = False,
    boundary_knots: Any = None,
) -> Basis:
    from scipy.interpolate import BSpline

    x, degree = _require_column(x), _require_count(degree, "degree")
    intercept = _require_flag(intercept, "intercept")
    if df is not None and knots is not None:
        raise FormulaError("give df or knots, not both.")
    knot_count = 0 if df is None else _require_count(df, "df") - degree - intercept
    if knot_count < 0:
        raise FormulaError(f"df must be at least {degree + intercept}.")
    check_cell_count((knot_count + degree) * len(x), "The spline basis")
    low, high = x[fitted].min(), x[fitted].max()
    quantiles = np.quantile(x[fitted], np.linspace(0, 1, knot_count + 2)[1:-1])
    knots = quantiles if knots is None else _require_constants(knots, "knots")
    limits = [low, high] if boundary_knots is None else _require_constants(boundary_knots, "Boundary.knots")
    if len(limits) != 2 or not limits[0] <= low < high <= limits[1]:
        raise FormulaError("the column must vary, and lie between two Boundary.knots.")
    if ((knots <= limits[0]) | (knots >= limits[1])).any():
        raise FormulaError("every knot must lie strictly inside the column's range. Lower df, or give knots.")
    all_knots = np.concatenate([np.repeat(limits[0], degree + 1), knots, np.repeat(limits[1], degree + 1)])
    # As in R's `predict`, the outermost polynomial pieces continue beyond the boundary knots.
    basis = BSpline.design_matrix(x, all_knots, degree, extrapolate=True).toarray()
    return Basis(basis[:, 0 if intercept else 1 :])


def _make_factor(x: Any, levels: Any = None) -> FactorValue:
    factor = replace(to_factor(x), contrasts=Contrasts())
    if isinstance(levels, Contrasts):
        return replace(factor, contrasts=levels)
    if levels is None:
        return factor
    order = [factor.find_level(level) for level in levels] if isinstance(levels, tuple) else []
    if sorted(order) != list(range(len(factor.levels))):
        raise FormulaError(f"levels must list each of {format_names(factor.levels)} once, inside c().")
    return factor.reorder_levels(order)


def _set_contrasts(x: Any, /, contr: Any = CONTRASTS["contr.treatment"]) -> FactorValue:
    if not isinstance(contr, Contrasts):
        raise FormulaError('its second argument must be contr.treatment("base") or contr.sum.')
    return replace(to_factor(x), contrasts=contr)


def _make_treatment_contrasts(base: Any) -> Contrasts:
    # In R a number here is a count or a position of levels, not a level.
    if not isinstance(base, str):
        raise FormulaError('give the base level in quotes, as in contr.treatment("2").')
    return Contrasts(base=base)


def _relevel_factor(x: Any, ref: Any) -> FactorValue:
    if not isinstance(x, FactorValue) or not isinstance(ref, str):
        raise FormulaError('it takes a factor and a level in quotes, as in relevel(factor(dose), ref="2").')
    first = x.find_level(ref)
    return _make_factor(x).reorder_levels([first, *(i for i in range(len(x.levels)) if i != first)])


_ELEMENTWISE = ("abs", "exp", "log1p", "log2", "log10", "sqrt", "sin", "cos")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "I": lambda x: x,
    "log": _compute_log,
    **{name: partial(_apply_elementwise, getattr(np, name)) for name in _ELEMENTWISE},
    "as.numeric": to_numeric,
    "mean": lambda fitted, x: _require_column(x)[fitted].mean(),
    "sd": lambda fitted, x: _require_column(x)[fitted].std(ddof=1),
    "center": lambda fitted, x: _scale_column(fitted, x, scale=False),
    "scale": _scale_column,
    "poly": _build_polynomial,
    "bs": _build_spline,
    "factor": _make_factor,
    "as.factor": to_factor,
    "relevel": _relevel_factor,
    "C": _set_contrasts,
    "contr.treatment": _make_treatment_contrasts,
    "contr.sum": lambda: CONTRASTS["contr.sum"],
    "c": lambda *values: values,
}
STATEFUL_FUNCTIONS = frozenset({"mean", "sd", "center", "scale", "poly", "bs"})
"""The functions that summarise a column. Their first argument is the slice of the rows that they summarise."""
FACTOR_FUNCTIONS = frozenset({"factor", "as.factor", "relevel", "C"})
"""The functions that read a column as labels, whatever its type."""
