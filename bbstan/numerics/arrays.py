"""Array types, and Stan's flat columns as named variables."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bbstan.errors import ArgumentError

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.intp]
Bools: TypeAlias = NDArray[np.bool_]


def to_bracketed_name(column: str) -> str:
    """Convert Stan's CSV name `Sigma.1.2` to cmdstanpy's `Sigma[1,2]`."""
    parts = (part.partition(".") for part in column.split(":"))
    return ".".join(f"{name}[{index.replace('.', ',')}]" if index else name for name, _, index in parts)


def get_column_variable(column: str) -> str:
    """Return the name of the variable that a Stan CSV column belongs to."""
    return column.partition(".")[0].partition(":")[0]


def split_into_variables(columns: Sequence[str], values: Floats) -> dict[str, NDArray[Any]]:
    """Split the last axis of `values`, named by Stan CSV columns, into variables of their declared shapes."""
    import stanio

    return stanio.stan_variables(stanio.parse_header(",".join(columns)), values) if columns else {}


def to_row_matrix(values: ArrayLike, width: int) -> Floats:
    """Return one row or several as a matrix with `width` columns, or raise ArgumentError."""
    try:
        rows = np.asarray(values, dtype=float)
    except (TypeError, ValueError):
        raise ArgumentError(f"Expected rows of {width} numbers, and got something else.") from None
    if rows.ndim > 2 or np.atleast_1d(rows).shape[-1] != width:
        raise ArgumentError(
            f"Expected {width} numbers, or rows of {width}, and got an array of shape {rows.shape}."
        )
    return np.atleast_2d(rows)
