"""Duplicate output columns. A transformed parameter with an element for each row often has few distinct values."""

import numpy as np

from bbstan.numerics.arrays import Ints


@np.errstate(all="ignore")
def find_distinct_columns(*tables: np.ndarray) -> tuple[Ints, Ints]:
    """Return a column for each set that is equal in all of `tables`, and for each column the index of its set.

    Columns are compared by a random weighted sum in each table. One that is not finite has no duplicates.
    """
    rng = np.random.default_rng(0)
    sums = np.array([rng.uniform(1, 2, len(table)) @ table for table in tables])
    order = np.lexsort(sums)
    is_first = np.append(True, (np.diff(sums[:, order]) != 0).any(axis=0))[: len(order)]
    indices = np.empty_like(order)
    indices[order] = is_first.cumsum() - 1
    return order[is_first], indices
