"""Conversion of one variable's value, from any Python object to a validated array."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence, ValuesView
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from bbstan.data.cells import MISSING_UNLESS_QUOTED, NOT_A_NUMBER_ADVICE, parse_cell
from bbstan.data.constraints import find_violated_constraint
from bbstan.data.declared import DataVariable
from bbstan.data.json_text import DUPLICATE_KEY
from bbstan.data.messages import quote_value
from bbstan.errors import DataError

MAX_DIMENSIONS = 16
MISSING_VALUE = "the value is missing (blank, NA or NaN)."
FILL_OR_REMOVE_ADVICE = "Fill it in or remove that observation."
Locator = Callable[[tuple[int, ...]], str]
"""Maps an element's index to its location in a message. The empty index means the entire value."""


@dataclass(frozen=True)
class ParsedArray:
    """A numeric array from the user's data, with NaN for missing values, and the location of each element."""

    array: np.ndarray
    locate: Locator
    is_table_column: bool = False
    """Whether the first axis is a table's rows, where a short column ends in blanks."""
    levels: tuple[str, ...] = ()
    """The labels that 1, 2, ... stand for, if the numbers are codes."""
    is_categorical: bool = False
    """Whether the user chose the levels and their order, with a pandas categorical."""
    missing_marker: str = ""
    """Text such as `NA` that was read as a missing value among labels, where it may have been meant as a label."""

    def locate_first(self, mask: np.ndarray) -> str:
        """Describe the location of the first element at which `mask` is true."""
        return self.locate(tuple(int(i) for i in np.unravel_index(mask.argmax(), mask.shape)))

    def reject_where(self, is_invalid: np.ndarray, cause: str) -> None:
        """Raise DataError at the first invalid element, if any. Its value replaces `VALUE` in `cause`."""
        if is_invalid.any():
            value = repr(self.array.flat[is_invalid.argmax()].item()).removesuffix(".0")
            raise DataError(f"{self.locate_first(is_invalid)}: {cause.replace('VALUE', value, 1)}")

    def require_complete(
        self, advice: str = "Fill it in, or drop such rows with drop_missing=True (--drop-missing)."
    ) -> "ParsedArray":
        """Return `self`, or raise DataError with `advice` at the first missing value."""
        if self.array.dtype.kind == "f" and np.isnan(self.array.min(initial=0)):
            self.reject_where(
                np.isnan(self.array), f"{MISSING_VALUE}{self.describe_missing_marker()} {advice}"
            )
        return self

    def describe_missing_marker(self) -> str:
        """Return a sentence, with a leading space, on how to keep `missing_marker` as a label; or ""."""
        if not self.missing_marker:
            return ""
        alternative = ", or put it in quotes in a CSV file" * (self.missing_marker in MISSING_UNLESS_QUOTED)
        return f" If {self.missing_marker!r} is a label and not a missing value, rename it{alternative}."

    def take_indices(self, positions: np.ndarray, axis: int) -> "ParsedArray":
        """Select `positions` along `axis`. Messages still give the original locations."""

        def locate(index: tuple[int, ...]) -> str:
            return self.locate(
                tuple(int(positions[i]) if index_axis == axis else i for index_axis, i in enumerate(index))
            )

        return replace(self, array=self.array.take(positions, axis), locate=locate)

    def reshape_to(self, shape: tuple[int, ...]) -> "ParsedArray":
        def locate(index: tuple[int, ...]) -> str:
            if index:
                flat = np.ravel_multi_index(index, shape)
                index = tuple(int(i) for i in np.unravel_index(flat, self.array.shape))
            return self.locate(index)

        return replace(self, array=self.array.reshape(shape), locate=locate)


def make_element_locator(label: str, name: str) -> Locator:
    return lambda index: f"{label}, {name}" + (f"[{','.join(str(i + 1) for i in index)}]" if index else "")


def is_null(value: Any) -> bool:
    """Return True for None, NaN, a masked element or pandas's NA, without importing pandas."""
    return value is None or type(value).__name__ in ("NAType", "MaskedConstant") or bool(value != value)


def to_numbers(raw: Any, locate: Locator) -> np.ndarray:
    """Convert `raw` to a numeric array, which may share its memory."""
    if isinstance(raw, np.ma.MaskedArray):
        raw = raw.tolist() if np.ma.is_masked(raw) else raw.data
    elif hasattr(raw, "toarray"):
        raw = raw.toarray()
    if not hasattr(raw, "__array__"):
        if type(_find_first_leaf(raw)[0]) in (float, int):
            with contextlib.suppress(TypeError, ValueError, OverflowError):  # _convert_nested locates it
                return np.array(raw, dtype=float)
        return _convert_nested(raw, locate, ())
    array = np.asarray(raw)
    if array.dtype.kind in "mM":
        raise DataError(f"{locate(())}: dates and times are not numbers. Convert them, such as to days.")
    return array if array.dtype.kind in "biufc" else _convert_nested(array.tolist(), locate, ())


def _find_first_leaf(raw: Any) -> tuple[Any, int]:
    """Return the first item inside nested lists, and its nesting depth."""
    depth = 0
    while isinstance(raw, list) and raw and depth < MAX_DIMENSIONS:
        raw, depth = raw[0], depth + 1
    return raw, depth


def _check_depth(depth: int, locate: Locator) -> None:
    if depth > MAX_DIMENSIONS:
        raise DataError(f"{locate(())}: nested more than {MAX_DIMENSIONS} deep. Check its brackets.")


def _convert_nested(raw: Any, locate: Locator, index: tuple[int, ...]) -> np.ndarray:
    """Convert nested containers item by item, which is slow but locates an invalid item."""
    _check_depth(len(index), locate)
    if isinstance(raw, Mapping) and list(raw) == [str(i) for i in range(len(raw))]:
        raw = list(raw.values())  # a column from pandas's to_json
    if hasattr(raw, "__array__"):
        array = np.asarray(raw)
        if array.dtype.kind in "biufcmM":
            return to_numbers(raw, lambda inner: locate((*index, *inner)))
        raw = array.tolist()
    if isinstance(raw, str | bytes) or not isinstance(raw, Sequence | ValuesView):
        return np.array(_convert_scalar(raw, locate, index))
    rows = list(raw)
    if rows and all(isinstance(row, Mapping) for row in rows):  # a data frame from jsonlite
        keys = [key for key in max(rows, key=len) if key != "_row"]
        if len({key for row in rows for key in row} - {"_row"}) == len(keys):
            rows = [[row.get(key) for key in keys] for row in rows]
    items: list[Any] = [
        item if type(item) is float else _convert_nested(item, locate, (*index, i))
        for i, item in enumerate(rows)
    ]
    shapes = [getattr(item, "shape", ()) for item in items]
    for i, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise DataError(
                f"{locate((*index, i))}: {describe_shape(shape)}, but the first has {describe_shape(shapes[0])}. "
                "Give every row the same length."
            )
    return np.array(items)


def _convert_scalar(raw: Any, locate: Locator, index: tuple[int, ...]) -> complex:
    if raw is DUPLICATE_KEY:
        raise DataError(f"{locate(index)}: the key appears twice, with different values. Keep one.")
    if isinstance(raw, str) and "," not in raw and "." in (values := parse_cell(raw)):
        return values["."]
    if isinstance(raw, Real | Decimal):
        try:
            return float(raw)
        except OverflowError:
            raise DataError(f"{locate(index)}: the number is too large for Stan. Rescale it.") from None
    if isinstance(raw, complex):
        return raw
    if is_null(raw):
        return math.nan
    shown = quote_value(raw) if isinstance(raw, str) else f"a {type(raw).__name__}"
    raise DataError(f"{locate(index)}: {shown} is not a number. {NOT_A_NUMBER_ADVICE}")


def describe_shape(shape: tuple[Any, ...]) -> str:
    if len(shape) == 1:
        return f"{shape[0]} value{'' if shape[0] == 1 else 's'}"
    return f"{' x '.join(map(str, shape))} values" if shape else "a single number"


def describe_declaration(variable: DataVariable) -> str:
    return f"{variable.source_location} declares `{' '.join(variable.text.split())}`"


def validate_array(parsed: ParsedArray, variable: DataVariable, known: Mapping[str, Any]) -> Any:
    """Check the elements against the type, bounds and constraints, and return a copy in that type."""
    array = (parsed.require_complete() if variable.shape else parsed.require_complete("Fill it in.")).array
    declared = describe_declaration(variable)
    if variable.scalar == "int":
        if array.dtype.kind == "f":
            cause = f"VALUE is not an integer, but {declared}. Correct it or declare it real."
            parsed.reject_where(array != np.floor(array), cause)
        wide = array.astype(float)
        cause = "VALUE is too large for Stan's 32-bit integers. Correct it or declare it real."
        parsed.reject_where((wide < -(2**31)) | (wide >= 2**31), cause)
    array = np.array(array, dtype=np.int64 if variable.scalar == "int" else np.float64, order="C")
    for bound, violates, side in ((variable.lower, np.less, "below"), (variable.upper, np.greater, "above")):
        limit = bound.evaluate(known) if bound and bound.names <= known.keys() else None
        if limit is not None and np.shape(limit) in ((), array.shape):
            shown = "its bound" if np.ndim(limit) else limit
            cause = f"VALUE is {side} {shown}, but {declared}. Correct the value or the bound."
            parsed.reject_where(violates(array, limit), cause)
    if variable.scalar == "real" and (violation := find_violated_constraint(array, variable.kind)):
        index, rule = violation
        which = f" (number {', '.join(str(i + 1) for i in index)})" if index else ""
        raise DataError(f"{parsed.locate(())}{which}: {declared}, so {rule}. Correct the values or the type.")
    return array if array.ndim else array.item()


def to_complex_pairs(parsed: ParsedArray, rank: int) -> ParsedArray:
    """Return complex numbers in Stan's JSON layout, with a last axis of real and imaginary parts."""
    array = parsed.array
    if array.dtype.kind != "c" and (array.ndim > rank or not array.size):
        return parsed
    return ParsedArray(np.stack([array.real, array.imag], axis=-1), lambda index: parsed.locate(index[:-1]))


def to_tuples(raw: Any, rank: int, locate: Locator, depth: int = 0) -> Any:
    """Return a tuple, inside `rank` arrays, in Stan's JSON layout. Stan validates the members."""
    _check_depth(depth, locate)

    def convert_member(item: Any) -> Any:
        first, levels = _find_first_leaf(item)
        if isinstance(first, tuple | Mapping):
            return to_tuples(item, levels, locate, depth + 1)
        parsed = ParsedArray(to_numbers(item, locate), locate).require_complete(FILL_OR_REMOVE_ADVICE)
        array = to_complex_pairs(parsed, 0).array if parsed.array.dtype.kind == "c" else parsed.array
        # The member's type is unknown here, and Stan takes an integer for a real but not the reverse.
        is_integer = np.all((array == np.floor(array + 0.0)) & (np.abs(array + 0.0) < 2**31))
        array = array.astype(np.int64 if is_integer else np.float64)
        return array if array.ndim else array.item()

    if isinstance(raw, np.ndarray):
        raw = raw.tolist()
    if rank and isinstance(raw, list | tuple):
        return [to_tuples(item, rank - 1, locate, depth + 1) for item in raw]
    if not rank and isinstance(raw, list | tuple):
        raw = dict(enumerate(raw, 1))
    if rank or not isinstance(raw, Mapping) or set(map(str, raw)) != {str(i + 1) for i in range(len(raw))}:
        expected = "a list of tuples" if rank else "a tuple"
        raise DataError(f'{locate(())}: this must be {expected}. Write a tuple as {{"1": ..., "2": ...}}.')
    return {str(key): convert_member(raw[key]) for key in sorted(raw, key=int)}
