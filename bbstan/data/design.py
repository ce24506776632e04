"""Design matrices, built from a table's columns and a formula such as `age + site`."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from bbstan.data.coding import describe_similar_levels, get_observed_levels, recode_levels
from bbstan.data.column_types import Column, ColumnType
from bbstan.data.formula.evaluation import CONSTANTS
from bbstan.data.formula.functions import FACTOR_FUNCTIONS, FUNCTIONS, FactorValue
from bbstan.data.formula.matrix import build_model_matrix, find_aliased_columns
from bbstan.data.formula.syntax import (
    Call,
    Expr,
    FormulaError,
    Literal,
    Name,
    Operation,
    iter_nodes,
    parse_formula,
)
from bbstan.data.formula.terms import Terms, expand_terms
from bbstan.data.messages import format_names, quote_value, suggest_name
from bbstan.data.table import DataTable
from bbstan.data.values import ParsedArray
from bbstan.errors import ArgumentError, DataError

_AMBIGUOUS_TYPE_ADVICE = {
    ColumnType.DATE: "For a slope, convert them to numbers, such as days since the first.",
    ColumnType.QUANTITY: "For a slope, save them as plain numbers.",
    ColumnType.MIXED: "If that is a mistyped number, correct it.",
    ColumnType.TEXT: "For a slope, convert them to numbers.",
}
"""The advice for a column that could be meant as numbers or as labels."""


def parse_designs(options: Iterable[str] | None) -> dict[str, str]:
    """Return the formula for each matrix, from the values of `--design name=formula` options."""
    designs: dict[str, str] = {}
    for option in options or ():
        name, _, formula = (part.strip() for part in option.partition("="))
        if not name.isidentifier() or not formula or name in designs:
            raise ArgumentError(
                f'--design {quote_value(option)}: give each matrix once, as in --design "X=age + site".'
            )
        designs[name] = formula
    return designs


@dataclass(frozen=True)
class DesignInput:
    """A column that a formula reads: numbers, or the codes of labels."""

    type: ColumnType
    values: ParsedArray


@dataclass(frozen=True)
class DesignMatrix:
    """A built matrix, with the note and warnings that describe it to the user."""

    values: ParsedArray
    column_names: list[str]
    note: str
    warnings: list[str]


@dataclass(frozen=True)
class Design:
    """A parsed formula for the data block's matrix `name`."""

    name: str
    text: str
    terms: Terms
    columns: Mapping[str, bool]
    """The names that the formula reads. True marks one that it reads only as labels, as in `factor(code)`."""
    program_has_intercept: bool

    @classmethod
    def from_formula(cls, name: str, text: str, program_has_intercept: bool) -> "Design":
        """Parse `text`. Unless it has an explicit `1`, the program's intercept replaces the column of ones."""
        columns: dict[str, bool] = {}
        with _add_error_context(name, text):
            terms = expand_terms(parse_formula(str(text)))
            for node, parent in (pair for variable in terms.variables for pair in iter_nodes(variable)):
                if isinstance(node, Name):
                    columns[node.name] = columns.get(node.name, True) and _reads_labels(parent)
                elif isinstance(node, Call) and node.function not in FUNCTIONS:
                    raise FormulaError(
                        f"{node.function}() is not supported. A formula may hold only columns, arithmetic and "
                        f"{', '.join(FUNCTIONS)}."
                    )
        return cls(name, text, terms, columns, program_has_intercept)

    def read_inputs(self, table: DataTable) -> dict[str, DesignInput]:
        """Read the formula's columns from `table`. They may have missing values."""
        inputs = {}
        for name in self.columns:
            if name in table.names or name not in CONSTANTS:
                inputs[name] = self._read_input(
                    name, table, require_column(table, name, self.name, self.columns)
                )
        shapes = {column.values.array.shape for column in inputs.values()}
        if len(shapes) != 1 or len(shape := shapes.pop()) != 1 or shape == (0,):
            raise DataError(f"The design of {self.name} needs one or more columns, all of the same length.")
        return inputs

    def _read_input(self, name: str, table: DataTable, index: int) -> DesignInput:
        column = table.classify_column(index)
        is_explicit_factor = self.columns[name]
        is_numeric = column.type in (ColumnType.NUMERIC, ColumnType.LOGICAL)
        if column.labels is None or (is_numeric and not is_explicit_factor):
            numbers = table.read_numbers(index)
            if numbers.array.dtype.kind == "c":
                raise DataError(f"{numbers.locate(())}: a design cannot use complex numbers. Give reals.")
            return DesignInput(column.type, numbers)
        if not is_explicit_factor and _is_ambiguous(column):
            example = quote_value(column.example)
            spelling = name if name.replace(".", "_").isidentifier() else f"`{name}`"
            content = (
                "a different label in most rows" if column.type is ColumnType.TEXT else column.type.value
            )
            raise DataError(
                f"{table.locate_cell(index, column.example_row)}: {example} is not a number, and the column holds "
                f"{content}. {_AMBIGUOUS_TYPE_ADVICE[column.type]} For one 0/1 column for each value, write "
                f"factor({spelling}) in the design of {self.name}."
            )
        return DesignInput(column.type, column.labels)

    def build_matrix(self, inputs: Mapping[str, DesignInput], fitted: slice = slice(None)) -> DesignMatrix:
        """Build the matrix from the complete rows of `inputs`, with the levels and scales of the rows in `fitted`."""
        columns = {name: _to_formula_value(column) for name, column in inputs.items()}
        first = next(iter(inputs.values())).values

        def locate_row(row: int) -> str:
            return first.locate((row,)).partition(", column ")[0]

        with _add_error_context(self.name, self.text):
            array, names = build_model_matrix(self.terms, columns, len(first.array), locate_row, fitted)
        omits_intercept = self.program_has_intercept and self.terms.intercept is None
        if omits_intercept:
            array, names = array[:, 1:], names[1:]

        def locate(index: tuple[int, ...]) -> str:
            if not index:
                return f"The design of {self.name}"
            return f"{locate_row(index[0])}, {names[index[1]]} in the design"

        values = ParsedArray(array, locate)
        values.reject_where(
            ~np.isfinite(array), "VALUE is not a finite number. Change the formula or the value."
        )
        note = f"{self.name} has the columns {_abbreviate_names(names)}."
        if omits_intercept:
            note += " It has no column of ones, since the program has its own intercept."
        for name, column in inputs.items():
            if column.type is ColumnType.ORDERED:
                note += f" {name} is coded as unordered, without R's polynomial contrasts."
            note += describe_similar_levels(column.values.levels)
        return DesignMatrix(values, names, note, self._describe_aliasing(array, names))

    def _describe_aliasing(self, array: np.ndarray, names: list[str]) -> list[str]:
        """Return a warning if the data cannot identify every coefficient. Such a model is valid with proper priors."""
        if self.program_has_intercept:
            array = np.column_stack([np.ones(len(array)), array])
            names = ["the program's intercept", *names]
        if array.shape[1] > len(array):
            return [f"{self.name} has more coefficients than rows, so only the priors identify some of them."]
        causes = [
            f"{names[index]} is a linear combination of {_abbreviate_names([names[other] for other in others])}"
            if others
            else f"{names[index]} is zero in every row"
            for index, others in find_aliased_columns(array).items()
        ]
        if not causes:
            return []
        remainder = f"; and {len(causes) - 12} more" if len(causes) > 12 else ""
        return [
            f"{self.name} has aliased columns: {'; '.join(causes[:12])}{remainder}. Only the priors identify their "
            "coefficients. Remove the redundant terms from the formula."
        ]


def require_column(
    table: DataTable, name: str, variable_name: str, reserved_names: Collection[str] = ()
) -> int:
    """Return the index of the column `name`, which the design of `variable_name` reads."""
    index = table.find_column(name, reserved_names)
    if index is None:
        hint = suggest_name(name, table.names) or f"It has {format_names(table.names)}."
        raise DataError(
            f"{table.label} has no column {quote_value(name)} for the design of {variable_name}. {hint}"
        )
    return index


@contextmanager
def _add_error_context(name: str, text: str) -> Iterator[None]:
    prefix = f"The design of {name}, {quote_value(text)}"
    try:
        yield
    except FormulaError as error:
        raise FormulaError(f"{prefix}: {error}") from None
    except RecursionError:
        raise FormulaError(
            f"{prefix}: the formula is nested too deeply. Compute that column beforehand."
        ) from None


def _reads_labels(parent: Expr | None) -> bool:
    """Return True if `parent` treats a column as labels: `factor(code)`, or `code == "a"`."""
    if isinstance(parent, Operation) and parent.operator in ("==", "!="):
        return any(
            isinstance(operand, Literal) and isinstance(operand.value, str) for operand in parent.operands
        )
    return isinstance(parent, Call) and parent.function in FACTOR_FUNCTIONS


def _is_ambiguous(column: Column) -> bool:
    """Return True if a column of labels may be meant as numbers, so that the formula must say `factor()`."""
    if column.type is not ColumnType.TEXT or column.labels is None:
        return column.type in _AMBIGUOUS_TYPE_ADVICE
    # Measurements in a format that we do not recognise: digits, and a new value in most rows.
    numeric_count = sum(any(map(str.isdigit, level)) for level in column.labels.levels)
    return numeric_count > max(5, len(column.labels.array) / 2)


def _to_formula_value(column: DesignInput) -> Any:
    values = column.values.require_complete()
    if not values.levels:
        return values.array.astype(bool if column.type is ColumnType.LOGICAL else float)
    values = recode_levels(values, get_observed_levels(values))  # as R's lm does, drop levels with no rows
    return FactorValue(values.array.astype(int) - 1, values.levels)


def _abbreviate_names(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 12 else [*names[:10], "...", names[-1]])
