"""How a table became a program's data: the state with which new rows are encoded in the same way."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bbstan.data.cells import is_number
from bbstan.data.coding import recode_levels
from bbstan.data.column_types import ColumnType, encode_labels, normalize_label
from bbstan.data.design import Design, DesignInput, require_column
from bbstan.data.table import DataTable
from bbstan.data.values import ParsedArray
from bbstan.errors import DataError

FILL_ADVICE = "Fill it in, or remove that row."


def read_label_codes(table: DataTable, column: int, levels: Sequence[str]) -> ParsedArray:
    """Code a column by `levels`. Other labels get further codes, in the order of their first rows.

    Where no level is a number, a column of numbers is returned as it is, with no levels.
    """
    labels = table.classify_column(column).labels
    if labels is None:
        numbers = table.read_numbers(column).require_complete(FILL_ADVICE)
        if not any(map(is_number, levels)):
            return numbers
        labels = encode_labels([normalize_label(number) for number in numbers.array], numbers.locate, None)
    codes = dict.fromkeys(labels.require_complete(FILL_ADVICE).array.astype(int).tolist())
    return recode_levels(
        labels, tuple(dict.fromkeys([*levels, *(labels.levels[code - 1] for code in codes)]))
    )


@dataclass(frozen=True, eq=False)
class FittedDesign:
    """A formula with the columns that it read, which determine its levels, scales and knots."""

    formula: str
    program_has_intercept: bool
    inputs: Mapping[str, Mapping[str, Any]]
    """For each column: its `type`, its `values`, and its `levels` if the values are codes."""

    @staticmethod
    def from_inputs(design: Design, inputs: Mapping[str, DesignInput]) -> FittedDesign:
        columns = {
            name: {
                "type": item.type.name,
                "values": item.values.array.copy(),
                "levels": list(item.values.levels),
            }
            for name, item in inputs.items()
        }
        return FittedDesign(str(design.text), design.program_has_intercept, columns)

    def encode_rows(self, name: str, table: DataTable) -> ParsedArray:
        """Return the rows of the matrix `name` for the rows of `table`."""
        fitted_count = len(next(iter(self.inputs.values()))["values"])
        inputs = {column: self._append_rows(name, column, table) for column in self.inputs}
        if len({len(item.values.array) for item in inputs.values()}) > 1:
            raise DataError(
                f"{table.label}: the columns for the design of {name} differ in length. Correct them."
            )
        design = Design.from_formula(name, self.formula, self.program_has_intercept)
        matrix = design.build_matrix(inputs, slice(fitted_count)).values
        return matrix.take_indices(np.arange(fitted_count, len(matrix.array)), 0)

    def _append_rows(self, name: str, column: str, table: DataTable) -> DesignInput:
        fitted, index = self.inputs[column], require_column(table, column, name, self.inputs)
        new = (
            read_label_codes(table, index, fitted["levels"])
            if fitted["levels"]
            else table.read_numbers(index)
        )
        if new.array.ndim != 1 or (fitted["levels"] and not new.levels):
            expected = f"labels such as {fitted['levels'][0]!r}" if fitted["levels"] else "numbers"
            raise DataError(f"{new.locate(())}: give one column of {expected}, as in the fitted data.")
        values = ParsedArray(
            np.concatenate([fitted["values"], new.require_complete(FILL_ADVICE).array]),
            lambda index: new.locate(tuple(row - len(fitted["values"]) for row in index)),
            levels=new.levels,
        )
        return DesignInput(ColumnType[fitted["type"]], values)


@dataclass(frozen=True, eq=False)
class DataEncoding:
    """Each mapping is keyed by a variable of the data block."""

    levels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The labels that an index's codes 1, 2, ... stand for."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The column of another name from which a variable was read."""
    designs: Mapping[str, FittedDesign] = field(default_factory=dict)

    def replace_variables(self, names: Collection[str], levels: Mapping[str, Sequence[str]]) -> DataEncoding:
        """Return the encoding after the variables in `names` were given new values, with these `levels`."""

        def omit_names(mapping: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in mapping.items() if name not in names}

        return DataEncoding({**omit_names(self.levels), **levels}, self.columns, omit_names(self.designs))

    def to_record(self) -> dict[str, Any]:
        """Convert to the saved schema."""
        designs = {
            name: {
                "formula": item.formula,
                "has_intercept": item.program_has_intercept,
                "inputs": item.inputs,
            }
            for name, item in self.designs.items()
        }
        return {"levels": self.levels, "columns": self.columns, "designs": designs}

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> DataEncoding:
        designs = {
            name: FittedDesign(item["formula"], item["has_intercept"], item["inputs"])
            for name, item in record.get("designs", {}).items()
        }
        return DataEncoding(record.get("levels", {}), record.get("columns", {}), designs)
