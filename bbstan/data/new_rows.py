"""Appending a user's new rows to the fitted data, in the fitted coding. New groups extend the groups' sizes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bbstan.data.cells import MAX_CELLS
from bbstan.data.declared import DataVariable
from bbstan.data.encoding import FILL_ADVICE, DataEncoding, read_label_codes
from bbstan.data.from_table import read_table_variable
from bbstan.data.messages import format_names, quote_value, suggest_name
from bbstan.data.sizes import Sizes
from bbstan.data.sources import Document, open_data, to_table
from bbstan.data.table import DataTable
from bbstan.data.values import (
    ParsedArray,
    describe_declaration,
    make_element_locator,
    to_numbers,
    validate_array,
)
from bbstan.errors import DataError

MAX_UNUSED_GROUPS = 10_000
"""The most codes that the numbering of new groups may skip. Each skipped group still draws an effect."""


@dataclass(frozen=True)
class ExtendedData:
    """The fitted data with further rows, and perhaps further groups, at the end of each axis."""

    values: dict[str, Any]
    row_size: str
    """The variable that counts the rows, such as `N`."""
    fitted_sizes: dict[str, int]
    """The fitted value of each size that has grown."""
    absent: Mapping[str, DataError] = field(default_factory=dict)
    """The variables that the new rows lack, with the error to raise if they matter. Each repeats its first row."""
    new_groups: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each size, the labels or codes of the groups that only the new rows have."""


def get_axes(variable: DataVariable, size: str) -> list[int]:
    """Return the axes of `variable` whose length is `size`."""
    return [axis for axis, expression in enumerate(variable.shape) if expression.text == size]


class NewDataReader:
    """Reads new rows for the variables that a prediction depends on.

    Parameters
    ----------
    new_data
        A mapping, a DataFrame, or the path of a file.
    variables
        The declarations of the data block, by name.
    fitted, encoding
        The fitted data, and how they were read.
    index_sizes
        For each array of group indexes, the variable that counts its groups.
    """

    def __init__(
        self,
        new_data: Any,
        variables: Mapping[str, DataVariable],
        fitted: Mapping[str, Any],
        encoding: DataEncoding,
        index_sizes: Mapping[str, str],
    ) -> None:
        self.variables, self.fitted, self.encoding, self.index_sizes = (
            variables,
            fitted,
            encoding,
            index_sizes,
        )
        columns = [
            *(variable.data_name for variable in variables.values() if len(variable.shape) == 1),
            *encoding.columns.values(),
            *(column for design in encoding.designs.values() for column in design.inputs),
        ]
        self.source = _broadcast_scalars(open_data(new_data, [*variables, *columns]), columns)
        self.table = to_table(self.source)
        self._levels: dict[str, Sequence[str]] = {}
        """The fitted labels and then the new ones, by size. Indexes of the same groups share them."""
        self._arrays: dict[str, ParsedArray | None] = {}

    def _read_variable(self, name: str) -> ParsedArray | None:
        if name not in self._arrays:
            self._arrays[name] = self._parse_variable(self.variables[name])
        return self._arrays[name]

    def _parse_variable(self, variable: DataVariable) -> ParsedArray | None:
        name, table = variable.name, self.table
        if (design := self.encoding.designs.get(name)) and name not in table.names:
            return design.encode_rows(name, table)
        column = None
        if name in self.encoding.columns:
            column = table.find_column(self.encoding.columns[name])
        elif name in self.encoding.levels:
            column = table.find_column(variable.data_name, self.variables)
        if column is not None:
            return self._read_column(name, column)
        if name in self.encoding.columns or variable.scalar in ("tuple", "complex"):
            return None
        if isinstance(self.source, DataTable):
            parsed = read_table_variable(variable, table, self.variables)
            if parsed and parsed.levels:
                raise DataError(
                    f"{parsed.locate(())}: the fitted data gave {name} as numbers. Give numbers here too."
                )
            return parsed
        if keys := [key for key in (name, variable.data_name) if key in self.source.content]:
            locate = make_element_locator(table.label, name)
            return ParsedArray(to_numbers(self.source.content[keys[0]], locate), locate)
        return None

    def _read_column(self, name: str, column: int) -> ParsedArray:
        if name not in self.encoding.levels:
            return replace(
                self.table.read_numbers(column), is_table_column=isinstance(self.source, DataTable)
            )
        size = self.index_sizes.get(name)
        levels = self._levels.get(size or "", self.encoding.levels[name])
        codes = read_label_codes(self.table, column, levels)
        if size and codes.levels:
            self._levels[size] = codes.levels
        elif len(codes.levels) > len(levels):
            raise DataError(
                f"{codes.locate_first(codes.array > len(levels))}: {quote_value(codes.levels[len(levels)])} is not "
                f"among the fitted levels, {format_names(levels)}. Use one of those."
            )
        return replace(codes, is_table_column=isinstance(self.source, DataTable))

    def has_variable(self, name: str) -> bool:
        """Return True if the new data give `name` any value, whether or not it is valid."""
        try:
            parsed = self._read_variable(name)
        except DataError:
            return True
        return parsed is not None and not np.isnan(parsed.array).all()

    def find_row_size(self, sizes: Sequence[str]) -> str:
        """Return the first of `sizes` along which the new data have a variable, or else the first."""
        axes = {
            size: [name for name, item in self.variables.items() if get_axes(item, size)] for size in sizes
        }
        return next((size for size in sizes if any(map(self.has_variable, axes[size]))), sizes[0])

    def append_rows(self, row_size: str, names: Sequence[str], outcomes: Collection[str]) -> ExtendedData:
        """Append the new rows of the variables in `names`. Those of `outcomes` are placeholders."""
        row_names = [name for name in names if get_axes(self.variables[name], row_size)]
        given = {
            name: parsed
            for name in row_names
            if name not in outcomes and (parsed := self._read_variable(name))
        }
        row_count = self._count_rows(row_size, given)
        tails = {
            name: self._conform_tail(name, parsed, row_size, row_count) for name, parsed in given.items()
        }
        sizes = {row_size: self.fitted[row_size] + row_count}
        axis_sizes = dict.fromkeys(row_names, row_size)
        # A new group may belong to a new group of the next level, so repeat until no size grows.
        while grown := self._find_grown_sizes(tails, sizes, row_size):
            sizes |= grown
            for size in grown:
                for name in (name for name in names if get_axes(self.variables[name], size)):
                    if axis_sizes.setdefault(name, size) != size:
                        raise self._create_shape_error(name)
                    tails[name] = self._read_group_tail(name, size, sizes[size], tails)
        values = {**self.fitted, **sizes}
        for name in names:
            if name in axis_sizes:
                values[name] = self._join_rows(
                    name, axis_sizes[name], tails.get(name), values, name in outcomes
                )
            elif name not in sizes and name not in outcomes:
                self._check_unchanged(name)
        absent = {
            name: self._create_absence_error(name) for name in row_names if name not in {*given, *outcomes}
        }
        if absent and not self.fitted[row_size]:  # No fitted row can show that a variable does not matter.
            raise next(iter(absent.values()))
        new_groups = {size: self._list_new_groups(size, tails) for size in sizes if size != row_size}
        return ExtendedData(values, row_size, {size: self.fitted[size] for size in sizes}, absent, new_groups)

    def _count_rows(self, row_size: str, given: Mapping[str, ParsedArray]) -> int:
        for name, parsed in given.items():
            variable = self.variables[name]
            if parsed.array.ndim == len(variable.shape):
                count = parsed.array.shape[get_axes(variable, row_size)[0]]
                break
        else:
            if declared := self._read_variable(row_size):
                declared.reject_where(
                    declared.array > MAX_CELLS, f"VALUE exceeds the limit of {MAX_CELLS:,} rows."
                )
                count = validate_array(declared, self.variables[row_size], {})
            elif given:
                count = 1
            else:
                columns = map(self.table.get_cells, range(len(self.table.names)))
                count = max((len(cells) for cells in columns if _has_length(cells)), default=0)
        if np.ndim(count) or count < 1:
            raise DataError(
                f"{self.table.label} has no rows to predict. Give the predictors' columns, or the number of rows "
                f"as {row_size}."
            )
        return int(count)

    def _conform_tail(self, name: str, parsed: ParsedArray, size: str, length: int) -> ParsedArray:
        """Return `parsed` in its declared shape, with `length` elements along `size`."""
        variable = self.variables[name]
        if len(get_axes(variable, size)) > 1:
            raise self._create_shape_error(name)
        sizes = Sizes(self.variables, {}, {})
        sizes.known = {**self.fitted, size: length}
        return sizes.conform_shape(parsed, variable).require_complete(FILL_ADVICE)

    def _find_grown_sizes(
        self, tails: Mapping[str, ParsedArray], sizes: Mapping[str, int], row_size: str
    ) -> dict[str, int]:
        grown: dict[str, int] = {}
        for name, tail in tails.items():
            size = self.index_sizes.get(name, row_size)
            if size == row_size:
                continue
            count = self.fitted[size]
            cause = f"VALUE is far beyond the {count} fitted groups. Number new groups {count + 1}, {count + 2}, ..."
            tail.reject_where(tail.array > count + tail.array.size + MAX_UNUSED_GROUPS, cause)
            largest = int(tail.array.max(initial=0))
            if largest > grown.get(size, sizes.get(size, self.fitted[size])):
                grown[size] = largest
        for size, value in grown.items():
            # A mapping may declare groups that no row is in, together with their predictors.
            declared = None if isinstance(self.source, DataTable) else self._read_variable(size)
            grown[size] = int(
                np.clip(declared.array.max() if declared else 0, value, value + MAX_UNUSED_GROUPS)
            )
        return grown

    def _read_group_tail(
        self, name: str, size: str, total: int, tails: Mapping[str, ParsedArray]
    ) -> ParsedArray:
        """Return a group-level variable for the new groups. It may be given for each row, new group or group."""
        parsed, fitted_count = self._read_variable(name), self.fitted[size]
        if parsed is None:
            raise self._create_absence_error(name, f"The new groups that {size} counts need it.")
        axis = get_axes(self.variables[name], size)[0]
        length = parsed.array.shape[axis] if axis < parsed.array.ndim else 1
        is_given_by_row = parsed.is_table_column or length not in (total, total - fitted_count)
        for index_name, index in tails.items() if is_given_by_row else ():
            if self.index_sizes.get(index_name) == size and index.array.shape == (length,):
                return self._collapse_rows(
                    name, self._conform_tail(name, parsed, size, length), index, axis, total
                )
        if length != total:
            return self._conform_tail(name, parsed, size, total - fitted_count)
        parsed = self._conform_tail(name, parsed, size, total)
        self._reject_changes(name, parsed.take_indices(np.arange(fitted_count), axis), self.fitted[name])
        return parsed.take_indices(np.arange(fitted_count, total), axis)

    def _collapse_rows(
        self, name: str, parsed: ParsedArray, index: ParsedArray, axis: int, total: int
    ) -> ParsedArray:
        """Return each new group's value of a group-level variable that is repeated in each of the group's rows."""
        groups, first_rows = index.array.astype(int) - 1, np.zeros(total, dtype=int)
        first_rows[groups[::-1]] = np.arange(len(groups))[::-1]
        tail = parsed.take_indices(first_rows[self.fitted[name].shape[axis] :], axis)
        expected = np.concatenate([self.fitted[name], tail.array], axis).take(groups, axis)
        cause = (
            f"VALUE differs from the value of {name} that this row's group has elsewhere. Give each group "
            "one value."
        )
        parsed.reject_where(~np.isclose(parsed.array, expected), cause)
        return tail

    def _join_rows(
        self, name: str, size: str, tail: ParsedArray | None, known: Mapping[str, Any], is_outcome: bool
    ) -> np.ndarray:
        variable, fitted = self.variables[name], self.fitted[name]
        axis, *other_axes = get_axes(variable, size)
        if other_axes:
            raise self._create_shape_error(name)
        if tail is not None:
            return np.concatenate([fitted, validate_array(tail, variable, known)], axis)
        widths = [(0, (known[size] - self.fitted[size]) * (index == axis)) for index in range(fitted.ndim)]
        if not fitted.size:
            return np.pad(fitted, widths, constant_values=1)
        # The smallest outcome is valid in any row, such as one with fewer trials.
        row = np.argmin(fitted) if is_outcome and fitted.ndim == 1 else 0
        return np.concatenate([fitted, fitted.take(np.full(widths[axis][1], row), axis)], axis)

    def _check_unchanged(self, name: str) -> None:
        """Raise DataError if the new data change a variable that has no rows, which would otherwise be ignored."""
        is_group_count = name in self.index_sizes.values()
        if name in self.encoding.designs or is_group_count or not (parsed := self._read_variable(name)):
            return
        expected = np.asarray(self.fitted[name])
        for index_name, size in self.index_sizes.items():
            index = self._arrays.get(index_name)
            is_by_row = parsed.is_table_column or parsed.array.shape != expected.shape
            has_group_axis = get_axes(self.variables[name], size) == [0]
            if index and is_by_row and has_group_axis and parsed.array.shape[:1] == index.array.shape:
                expected = expected[index.array.astype(int) - 1]
                break
        self._reject_changes(name, parsed, expected)

    def _reject_changes(self, name: str, parsed: ParsedArray, expected: Any) -> None:
        if parsed.array.size != np.size(expected) or not np.allclose(
            parsed.array.ravel(), np.ravel(expected)
        ):
            raise DataError(
                f"{parsed.locate(())}: {name} differs from the fitted data, but only new rows and new groups can "
                f"have new values, and {describe_declaration(self.variables[name])}. Leave it out."
            )

    def _list_new_groups(self, size: str, tails: Mapping[str, ParsedArray]) -> list[str]:
        indexes = [tail.array.ravel() for name, tail in tails.items() if self.index_sizes.get(name) == size]
        codes, levels = np.unique(np.concatenate(indexes)).astype(int), self._levels.get(size, ())
        return [
            levels[code - 1] if code <= len(levels) else str(code)
            for code in codes[codes > self.fitted[size]]
        ]

    def _create_absence_error(self, name: str, reason: str = "The prediction depends on it.") -> DataError:
        variable = self.variables[name]
        column = self.encoding.columns.get(name, variable.data_name)
        hint = suggest_name(column, (other for other in self.table.names if other not in self.variables))
        problem = f"{self.table.label} has no {column}, but {describe_declaration(variable)}."
        return DataError(" ".join(filter(None, [problem, reason, hint, "Add it to the new data."])))

    def _create_shape_error(self, name: str) -> DataError:
        return DataError(
            f"New rows cannot be appended, since {describe_declaration(self.variables[name])}, of which two sizes "
            "would grow. Predict in generated quantities, or ask for replicates of the fitted rows."
        )


def _broadcast_scalars(source: DataTable | Document, columns: Collection[str]) -> DataTable | Document:
    """Repeat a mapping's single values of `columns` in every row, as in `{"x": [1, 2], "site": "Leeds"}`."""
    if isinstance(source, DataTable):
        return source
    given = {name: value for name, value in source.require_mapping().items() if name in columns}
    row_count = max((len(value) for value in given.values() if _has_length(value)), default=1)
    repeated = {name: [value] * row_count for name, value in given.items() if not _has_length(value)}
    return Document(source.label, {**source.content, **repeated})


def _has_length(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
