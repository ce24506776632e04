"""Row-wise products whose result for a row is bitwise independent of the other rows in the batch.

This makes a draw identical for any number of workers.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bbstan.numerics.arrays import Floats

_LARGE_MATRIX_SIZE = 10_000
"""In elements. For a larger matrix, padding a single row to a tall tile wastes too much work."""
_TALL_TILE_ROWS, _SHORT_TILE_ROWS = 48, 8


def compute_row_dots(left: Floats, right: Floats) -> Floats:
    return np.einsum("ij,ij->i", left, right)


def compute_row_norms(rows: Floats) -> Floats:
    return np.sqrt(compute_row_dots(rows, rows))


def multiply_rows(
    rows: NDArray[Any], matrix: NDArray[Any], tile: int | None = None, first: int = 0
) -> Floats:
    """Return `rows @ matrix`, computed in tiles of `tile` rows because BLAS selects its kernel by shape.

    In single precision the result also depends on a row's position in its tile. To fix that position when `rows` is a
    slice of a longer sequence, pass the index of its first row as `first`.
    """
    tile = tile or (_TALL_TILE_ROWS if matrix.size < _LARGE_MATRIX_SIZE else _SHORT_TILE_ROWS)
    (count, width), start = rows.shape, first % tile
    stop = start + count
    if start or stop % tile:
        rows, unpadded = np.zeros((stop + -stop % tile, width), dtype=rows.dtype), rows
        rows[start:stop] = unpadded
    tiles = np.ascontiguousarray(rows).reshape(-1, tile, width)
    return (tiles @ matrix).reshape(-1, matrix.shape[1])[start:stop]


def compute_max_abs(rows: Floats) -> Floats:
    """Return the largest magnitude in each row. numpy reduces a short last axis slowly, hence the transpose."""
    return np.abs(rows.T, order="C").max(axis=0, initial=0.0)
