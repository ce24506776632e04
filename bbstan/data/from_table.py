"""Mapping of a table's columns to declared variables."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bbstan.data.coding import get_index_codes, is_index
from bbstan.data.declared import DataVariable
from bbstan.data.messages import format_set_option
from bbstan.data.table import DataTable
from bbstan.data.values import ParsedArray


def read_table_variable(
    variable: DataVariable, table: DataTable, declared: Mapping[str, DataVariable]
) -> ParsedArray | None:
    """Return the value of `variable`, or None if `table` has no column for it."""
    name, rank = variable.data_name, len(variable.shape)
    if name != variable.name and variable.name in table.names:
        name = variable.name
    column = table.find_column(name, declared)
    if variable.scalar == "tuple":
        return None
    if rank == 2 and (matrix := table.read_matrix(name, declared)):
        return _orient_matrix(matrix, variable, table, declared)
    if column is None or ((rank != 1 or name != "X") and table.is_r_row_names(column)):
        return None
    if rank:
        return read_table_column(variable, table, column)
    # A column `n` of trials or `k` of successes is not the size `N` or `K`.
    is_size = any(name in size.names for other in declared.values() for size in other.shape)
    if is_size and table.names[column] != name:
        return None
    return _extract_scalar(table.read_numbers(column), name)


def read_table_column(variable: DataVariable, table: DataTable, column: int) -> ParsedArray:
    """Return the column at index `column` as numbers, or as codes if it has labels and `variable` is an index."""
    codes = get_index_codes(table.classify_column(column), variable) if is_index(variable) else None
    return replace(codes, is_table_column=True) if codes else table.read_numbers(column)


def _orient_matrix(
    matrix: ParsedArray, variable: DataVariable, table: DataTable, declared: Mapping[str, DataVariable]
) -> ParsedArray:
    """Transpose `matrix` if its second declared size is the row count, as in `array[K] vector[N]`."""
    row_counts = {
        other.shape[0].text
        for other in declared.values()
        if len(other.shape) == 1 and table.find_column(other.name, declared) is not None
    }
    if variable.shape[1].text in row_counts and variable.shape[0].text not in row_counts:
        return ParsedArray(matrix.array.T, lambda index: matrix.locate(index[::-1]))
    return matrix


def _extract_scalar(column: ParsedArray, name: str) -> ParsedArray:
    """Return the scalar in a column that is constant, or filled in its first row only."""
    array = column.array
    if not array.size:
        return column
    if not np.isnan(array[1:]).all():
        cause = (
            f"VALUE differs from the first row, but {name} is a single number. Make the column constant, "
            f"or give it with {format_set_option(name)}."
        )
        column.require_complete().reject_where(array != array[0], cause)
    return ParsedArray(np.asarray(array[0]), lambda _: column.locate((0,)))
