"""Match a user's data to a program's declarations."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bbstan.data.coding import describe_coding, get_index_codes, is_index, merge_shared_levels
from bbstan.data.column_types import Factor, classify_column, normalize_label
from bbstan.data.declared import DataVariable
from bbstan.data.design import Design, DesignInput, require_column
from bbstan.data.encoding import DataEncoding, FittedDesign
from bbstan.data.from_table import read_table_column, read_table_variable
from bbstan.data.messages import format_names, format_set_option, quote_value, suggest_name
from bbstan.data.missing_rows import drop_incomplete_rows
from bbstan.data.sizes import Sizes
from bbstan.data.sources import Document, FilteredData, open_data, to_table
from bbstan.data.table import DataTable
from bbstan.data.values import (
    ParsedArray,
    describe_declaration,
    make_element_locator,
    to_complex_pairs,
    to_numbers,
    to_tuples,
    validate_array,
)
from bbstan.errors import ArgumentError, DataError
from bbstan.runtime.console import select_option_text


@dataclass(frozen=True)
class MatchedData:
    """Validated data for Stan, with the labels and notes that describe how they were derived."""

    values: dict[str, Any]
    """Validated copies of exactly the declared variables."""
    size_labels: dict[str, list[str]]
    """For a size such as `J` or `K`, the name of each position: an index's levels or a design's columns."""
    sorted_text: list[str]
    """The variables whose text was coded in sorted order."""
    notes: Sequence[str]
    warnings: Sequence[str]
    """The notes to print at once as well, since they may explain a fit that fails."""
    infinities: Mapping[str, str]
    """For each variable with an infinite value, the location of the first."""
    original_data: Any
    """The user's data for `read_column`, less any rows that were dropped."""
    encoding: DataEncoding


def prepare_data(
    data: Any, variables: Sequence[DataVariable], extra: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return validated copies of the declared variables. Values in `extra` override those in `data`."""
    return match_data(data, variables, extra or {}).values


def replace_data(
    values: Mapping[str, Any], variables: Sequence[DataVariable], changes: Mapping[str, Any]
) -> MatchedData:
    """Return validated `values` with `changes`. The sizes of the changed arrays are inferred again."""
    stale_sizes: set[str] = set()
    for variable in variables:
        value = changes.get(variable.name, changes.get(variable.data_name))
        if value is None or variable.name not in values or not variable.shape or variable.scalar == "tuple":
            continue
        locate = make_element_locator(format_set_option(), variable.name)
        codes = get_index_codes(classify_column(value, locate), variable) if is_index(variable) else None
        if codes and variable.upper:
            stale_sizes |= variable.upper.names
        shape, old_shape = (
            (codes.array if codes else to_numbers(value, locate)).shape,
            values[variable.name].shape,
        )
        for axis, size in enumerate(variable.shape):
            if shape[axis : axis + 1] != old_shape[axis : axis + 1]:
                stale_sizes |= size.names
    kept = {name: value for name, value in values.items() if name not in stale_sizes or np.ndim(value)}
    return match_data(kept, variables, changes)


def match_data(
    data: Any,
    variables: Sequence[DataVariable],
    extra: Mapping[str, Any],
    designs: Collection[Design] = (),
    drop_missing: bool = False,
    columns: Mapping[str, str] | None = None,
) -> MatchedData:
    """Read each declared variable from `data`, infer the absent sizes, and validate every value.

    Parameters
    ----------
    data
        A mapping, a DataFrame, or the path of a file.
    variables
        The program's data block.
    extra
        Values that override those in `data`.
    designs
        The matrices to build from formulas.
    drop_missing
        Whether to drop the rows that have a missing value, which is otherwise an error.
    columns
        For a one-dimensional variable, the column of another name that holds it.
    """
    columns = columns or {}
    declared = {variable.name: variable for variable in variables}
    renamed = {variable.data_name: variable.name for variable in variables}
    extra = {renamed.get(name, name): value for name, value in extra.items()}
    for option, names in (
        (format_set_option(), list(extra)),
        ("design", [*columns, *(design.name for design in designs)]),
    ):
        for name in (name for name in names if name not in declared):
            hint = suggest_name(name, declared) or f"It declares {format_names(declared) or 'nothing'}."
            raise ArgumentError(
                f"{option} {quote_value(name)}: the program's data block has no such variable. {hint}"
            )
    source = open_data(
        data, [*renamed, *columns.values(), *(column for design in designs for column in design.columns)]
    )
    matcher = _DataMatcher(source, declared)
    matcher.read_variables(extra, designs, columns)
    row_mask = matcher.drop_missing() if drop_missing else None
    matcher.build_designs(designs, row_mask)
    matcher.encode_indexes()
    values = matcher.validate_values(drop_missing)
    sorted_text = [
        name for name, parsed in matcher.arrays.items() if parsed.levels and not parsed.is_categorical
    ]
    size_labels = {
        size: labels for size, labels in matcher.size_labels.items() if len(labels) == values[size]
    }
    return MatchedData(
        values,
        size_labels,
        sorted_text,
        matcher.notes,
        matcher.warnings,
        matcher.locate_infinities(),
        data if row_mask is None else FilteredData(data, row_mask),
        DataEncoding(matcher.levels, dict(columns), matcher.fitted_designs),
    )


class _DataMatcher:
    """The steps of `match_data`, in order, and their intermediate state."""

    def __init__(self, source: DataTable | Document, variables: Mapping[str, DataVariable]) -> None:
        self.source, self.variables = source, variables
        self.arrays: dict[str, ParsedArray] = {}
        self.tuples: dict[str, Any] = {}
        self.design_inputs: dict[str, dict[str, DesignInput]] = {}
        self.size_labels: dict[str, list[str]] = {}
        self.levels: dict[str, Sequence[str]] = {}
        self.fitted_designs: dict[str, FittedDesign] = {}
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def read_variables(
        self, extra: Mapping[str, Any], designs: Collection[Design], columns: Mapping[str, str]
    ) -> None:
        for design in designs:
            self._read_design(design, extra)
        for name, variable in self.variables.items():
            if name in self.design_inputs:
                continue
            if name in extra:
                self._read_value(variable, extra[name], format_set_option())
            elif name in columns:
                table = to_table(self.source)
                self._store_array(
                    variable, read_table_column(variable, table, require_column(table, columns[name], name))
                )
            elif isinstance(self.source, DataTable):
                self._store_array(variable, read_table_variable(variable, self.source, self.variables))
            elif keys := [key for key in (name, variable.data_name) if key in self.source.require_mapping()]:
                self._read_value(variable, self.source.content[keys[0]], self.source.label)

    def _read_value(self, variable: DataVariable, raw: Any, label: str) -> None:
        locate = make_element_locator(label, variable.name)
        if variable.scalar == "tuple":
            self.tuples[variable.name] = to_tuples(raw, len(variable.shape), locate)
        else:
            may_be_labels = is_index(variable) and not isinstance(
                raw, Factor
            )  # an R factor has its codes already
            if isinstance(raw, Factor) and raw.levels:
                self.levels[variable.name] = [normalize_label(level) for level in raw.levels]
            codes = get_index_codes(classify_column(raw, locate), variable) if may_be_labels else None
            self._store_array(variable, codes or ParsedArray(to_numbers(raw, locate), locate))

    def _store_array(self, variable: DataVariable, parsed: ParsedArray | None) -> None:
        if parsed is None:
            return
        if variable.scalar == "complex":
            parsed = to_complex_pairs(parsed, len(variable.shape))
        elif parsed.array.dtype.kind == "c":
            raise DataError(
                f"{parsed.locate(())}: complex numbers, but {describe_declaration(variable)}. Give reals."
            )
        self.arrays[variable.name] = parsed

    def _read_design(self, design: Design, extra: Mapping[str, Any]) -> None:
        variable = self.variables[design.name]
        if len(variable.shape) != 2 or design.name in extra:
            raise ArgumentError(
                f"A design builds a matrix that is not set otherwise, but {describe_declaration(variable)}."
            )
        inputs = self.design_inputs[design.name] = design.read_inputs(to_table(self.source))
        # Levels and centring depend on which rows are dropped, so until then the inputs are a placeholder matrix.
        placeholder = np.column_stack([column.values.array for column in inputs.values()])
        self.arrays[design.name] = ParsedArray(
            placeholder, make_element_locator(self.source.label, design.name)
        )

    def drop_missing(self) -> np.ndarray | None:
        """Drop the incomplete rows. Return the mask of the remaining rows, or None if none was dropped."""
        complete = drop_incomplete_rows(self.arrays, self.variables)
        if complete is None:
            return None
        incomplete: dict[str, ParsedArray] = {}
        for name in complete.incomplete:
            inputs = {key: column.values for key, column in self.design_inputs.get(name, {}).items()}
            missing_inputs = {key: values for key, values in inputs.items() if np.isnan(values.array).any()}
            incomplete |= missing_inputs or {name: self.arrays[name]}
        row_mask = complete.row_mask
        advice = "".join(dict.fromkeys(values.describe_missing_marker() for values in incomplete.values()))
        self.notes.append(
            f"Dropped {(~row_mask).sum():,} of {len(row_mask):,} rows for missing values in "
            f"{', '.join(incomplete)}.{advice}"
        )
        return row_mask

    def build_designs(self, designs: Collection[Design], row_mask: np.ndarray | None) -> None:
        for design in designs:
            inputs = self.design_inputs[design.name]
            input_row_count = len(next(iter(inputs.values())).values.array)
            if row_mask is not None and len(self.arrays[design.name].array) < input_row_count:
                rows = np.flatnonzero(row_mask)
                inputs = {
                    name: replace(column, values=column.values.take_indices(rows, 0))
                    for name, column in inputs.items()
                }
            matrix = design.build_matrix(inputs)
            self.arrays[design.name] = matrix.values
            self.fitted_designs[design.name] = FittedDesign.from_inputs(design, inputs)
            self._label_size(self.variables[design.name].shape[1].text, matrix.column_names)
            self.notes += [matrix.note, *matrix.warnings]
            self.warnings += matrix.warnings

    def locate_infinities(self) -> dict[str, str]:
        """Return the location of the first infinite value of each variable that has one."""
        locations = {}
        for name, parsed in self.arrays.items():
            if parsed.array.dtype.kind == "f" and (is_infinite := np.isinf(parsed.array)).any():
                locations[name] = parsed.locate_first(is_infinite)
        return locations

    def encode_indexes(self) -> None:
        for name, parsed in merge_shared_levels(self.arrays, self.variables).items():
            self.arrays[name], self.levels[name] = parsed, list(parsed.levels)
            self.notes.append(describe_coding(name, parsed.levels))
            if upper := self.variables[name].upper:
                self._label_size(upper.text, list(parsed.levels))

    def _label_size(self, size: str, labels: list[str]) -> None:
        """Record the labels of the positions along `size`. Conflicting labels leave it unlabelled."""
        if size in self.variables and not self.variables[size].shape:
            self.size_labels[size] = labels if self.size_labels.get(size, labels) == labels else []

    def validate_values(self, dropped_missing: bool) -> dict[str, Any]:
        sizes = Sizes(self.variables, self.arrays, self.tuples)
        sizes.infer_sizes()
        known = sizes.known
        absent = [name for name in self.variables if name not in self.arrays and name not in self.tuples]
        # A size is usually absent because its array is, so report arrays first.
        for name in sorted(absent, key=lambda name: not self.variables[name].shape):
            variable = self.variables[name]
            if name not in known and 0 not in sizes.evaluate_shape(variable):
                raise self._make_absence_error(variable)
            inferred = make_element_locator(self.source.label, f"{name} (from {sizes.origins.get(name)})")
            self.arrays[name] = ParsedArray(np.array(known.get(name, [])), inferred)
        for name, variable in self.variables.items():
            if name in self.tuples:
                known[name] = self.tuples[name]
            else:
                sizes.check_levels(self.arrays[name], variable)
                fitted = sizes.conform_shape(self.arrays[name], variable)
                if dropped_missing:
                    fitted.require_complete(
                        "Fill it in: drop_missing drops only rows that a variable such as N counts."
                    )
                known[name] = validate_array(fitted, variable, known)
        return {name: known[name] for name in self.variables}

    def _make_absence_error(self, variable: DataVariable) -> DataError:
        name, source = variable.data_name, self.source
        is_table = isinstance(source, DataTable)
        available_names = source.names if isinstance(source, DataTable) else list(source.content)
        hint = suggest_name(name, (other for other in available_names if other not in self.variables))
        if not variable.shape:
            advice = f"Add it to the data, or give it with {format_set_option(name)}."
        elif is_table and len(variable.shape) == 2:
            option = select_option_text(f'design={{"{name}": "age + site"}}', f'--design "{name}=age + site"')
            advice = f"Name its columns {name}.1, {name}.2, ..., or build it with {option}."
        elif is_table and len(variable.shape) > 2:
            advice = f"A table cannot hold it: use JSON or {format_set_option()}."
        else:
            advice = f"Add it or rename one; the data has {format_names(filter(None, available_names)) or 'no names'}."
            if len(variable.shape) == 1 and available_names:
                option = select_option_text(f'design={{"{name}": "COLUMN"}}', f"--design {name}=COLUMN")
                advice += f" To read it from a column of another name, use {option}."
        for other, parsed in self.arrays.items():
            upper = self.variables[other].upper
            if upper and upper.text == name and variable.scalar == "int" and parsed.array.size:
                largest = f"{parsed.require_complete().array.max():.0f}"
                option = format_set_option(name, largest)
                advice = f"The largest {other} is {largest}: if that is the maximum, use {option}."
        problem = f"{source.label} has no {name}, but {describe_declaration(variable)}."
        return DataError(" ".join(filter(None, [problem, hint, advice])))
