"""Listwise deletion of rows with missing values."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bbstan.data.declared import DataVariable
from bbstan.data.sizes import find_group_counts
from bbstan.data.values import ParsedArray
from bbstan.errors import DataError


@dataclass(frozen=True)
class CompleteRows:
    """The result of listwise deletion."""

    row_mask: np.ndarray
    """True for each row that has no missing value."""
    incomplete: list[str]
    """The variables that had missing values."""


def drop_incomplete_rows(
    arrays: dict[str, ParsedArray], variables: Mapping[str, DataVariable]
) -> CompleteRows | None:
    """Drop incomplete rows, in place, from every array with a row axis. Return None if all are complete."""
    size = _find_row_size(arrays, variables)
    axes = {}
    for name, value in arrays.items():
        sizes = [dimension.text for dimension in variables[name].shape]
        if size in sizes and value.array.ndim:
            axes[name] = min(sizes.index(size), value.array.ndim - 1)
    missing = {name: _find_missing_rows(arrays[name].array, axis) for name, axis in axes.items()}
    incomplete = [name for name in missing if missing[name].any()]
    if size is None or not incomplete:
        return None
    first = arrays[incomplete[0]].locate(())
    if len({len(rows) for rows in missing.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(rows)}" for name, rows in missing.items())
        raise DataError(f"{first}: the variables differ in their number of rows ({lengths}). Correct them.")
    for name, variable in variables.items():
        points_at_rows = variable.upper is not None and size in variable.upper.names
        if variable.scalar == "int" and (
            points_at_rows or (variable.shape and name in arrays and name not in axes)
        ):
            raise DataError(
                f"{first} has missing values, but rows cannot be dropped safely, since {name} may count them "
                f"or point at them. Drop them yourself, and correct {name}."
            )
    row_mask = ~np.any(list(missing.values()), axis=0)
    if not row_mask.any():
        incomplete = [name for name in incomplete if missing[name].all()] or incomplete
        raise DataError(
            f"{first}: every row has a missing value in {' or '.join(incomplete)}. Check the data."
        )
    for name, axis in axes.items():
        # A square matrix, such as of distances, has the rows on both of its axes.
        others = [
            i for i, dimension in enumerate(variables[name].shape) if dimension.text == size and i > axis
        ]
        for row_axis in [axis, *(i for i in others if arrays[name].array.shape[i : i + 1] == row_mask.shape)]:
            arrays[name] = arrays[name].take_indices(np.flatnonzero(row_mask), row_axis)
    if size in arrays and arrays[size].array.size == 1 and arrays[size].array.item() == len(row_mask):
        arrays[size] = ParsedArray(np.array(row_mask.sum()), arrays[size].locate)
    return CompleteRows(row_mask, incomplete)


def _find_missing_rows(array: np.ndarray, axis: int) -> np.ndarray:
    return np.isnan(array).any(axis=tuple(other for other in range(array.ndim) if other != axis))


def _find_row_size(arrays: Mapping[str, ParsedArray], variables: Mapping[str, DataVariable]) -> str | None:
    """Return the name of the row count: the largest size that counts neither groups nor matrix columns."""
    declared = [variables[name] for name in arrays if variables[name].shape and arrays[name].array.ndim]
    vector_sizes = {variable.shape[0].text for variable in declared if len(variable.shape) == 1}
    excluded = find_group_counts(variables.values())
    for variable in declared:
        if variable.shape[0].text in vector_sizes:
            excluded |= {size.text for size in variable.shape[1:]} - {variable.shape[0].text}
    lengths: dict[str, int] = {}
    for variable in declared:
        size = variable.shape[0].text
        if (
            size in variables
            and size not in excluded
            and (size in vector_sizes or not vector_sizes - excluded)
        ):
            is_filled = ~_find_missing_rows(arrays[variable.name].array, 0)
            lengths[size] = max(lengths.get(size, 0), int(is_filled.sum()))
    return max(lengths, key=lengths.__getitem__, default=None)
