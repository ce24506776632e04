"""Inference of absent sizes such as `N`, and validation of each value's shape."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bbstan.data.declared import DataVariable, Expression
from bbstan.data.messages import format_names
from bbstan.data.values import ParsedArray, describe_declaration, describe_shape, validate_array
from bbstan.errors import DataError


class _SizeConstraint(NamedTuple):
    """The equation `size == length`, implied by one array's shape or number of levels."""

    priority: int
    """The constraint with the lowest value is solved, and the others are then validated against the solution."""
    size: Expression
    length: int
    origin: str


def find_group_counts(variables: Iterable[DataVariable]) -> set[str]:
    """Return the sizes that bound an index, as `J` does in `array[N] int<upper=J> group`."""
    return {
        variable.upper.text
        for variable in variables
        if variable.scalar == "int"
        and variable.shape
        and variable.upper
        and variable.upper.text != variable.shape[0].text
    }


class Sizes:
    """Size inference. `known` holds the given and inferred scalars, and `origins` the source of each."""

    def __init__(
        self,
        variables: Mapping[str, DataVariable],
        arrays: Mapping[str, ParsedArray],
        tuples: Mapping[str, Any],
    ) -> None:
        self.variables, self.arrays, self.tuples = variables, arrays, tuples
        self.known: dict[str, Any] = {}
        self.origins: dict[str, str] = {}

    def infer_sizes(self) -> None:
        """Validate the given scalars, then infer the absent sizes one at a time."""
        for name, parsed in self.arrays.items():
            if not (variable := self.variables[name]).shape:
                self.known[name] = validate_array(self.conform_shape(parsed, variable), variable, {})
                self.origins[name] = parsed.locate(())
        while self._infer_next_size():
            pass

    def evaluate_shape(self, variable: DataVariable) -> list[int | None]:
        """Return the declared shape, with None for each unknown size."""
        sizes = [
            size.evaluate(self.known) if size.names <= self.known.keys() else None for size in variable.shape
        ]
        if variable.scalar == "complex":
            sizes.append(2)  # the real and imaginary parts
        return [None if size is None else int(size) for size in sizes]

    def _infer_next_size(self) -> bool:
        """Solve the first constraint that has one unknown size. Return False if there is none."""
        for _, size, length, origin in sorted(
            self._iter_constraints(), key=lambda constraint: constraint.priority
        ):
            unknown = [self.variables.get(name) for name in size.names if name not in self.known]
            if (
                len(unknown) == 1
                and (size_variable := unknown[0])
                and size_variable.scalar == "int"
                and not size_variable.shape
            ):
                value = _solve_size(size, size_variable.name, length, self.known)
                if value is not None:
                    self.known[size_variable.name], self.origins[size_variable.name] = value, origin
                    return True
        return False

    def _iter_constraints(self) -> Iterator[_SizeConstraint]:
        # Where a column indexes J groups, a column of size J may just repeat each group's value in every row.
        groups = find_group_counts(self.variables.values())
        for name, value in self.tuples.items():
            for size in self.variables[name].shape[:1]:
                yield _SizeConstraint(0, size, len(value), f"the size of {name}")
        for name, parsed in self.arrays.items():
            variable = self.variables[name]
            expected_shape = self.evaluate_shape(variable)
            array = _adjust_rank(parsed.array, expected_shape)
            if parsed.levels and variable.upper:
                yield _SizeConstraint(9, variable.upper, len(parsed.levels), f"the levels of {name}")
            if array.ndim != len(expected_shape):
                continue
            # A column with trailing blanks may be shorter than the table, so full columns take priority.
            priority = (array.ndim != parsed.array.ndim) + _has_trailing_blanks(parsed)
            for axis, (size, length) in enumerate(zip(variable.shape, array.shape, strict=False)):
                if not (parsed.is_table_column and axis == 0 and size.text in groups):
                    yield _SizeConstraint(
                        priority + (size.text not in size.names), size, length, f"the size of {name}"
                    )

    def conform_shape(self, parsed: ParsedArray, variable: DataVariable) -> ParsedArray:
        """Return `parsed` in its declared shape, or raise a DataError that names the source of each size."""
        expected_shape = self.evaluate_shape(variable)
        if (
            _has_trailing_blanks(parsed)
            and expected_shape
            and expected_shape[0]
            and np.isnan(parsed.array[expected_shape[0] :]).all()
        ):
            parsed = replace(parsed, array=parsed.array[: expected_shape[0]])
        actual = _adjust_rank(parsed.array, expected_shape).shape
        if len(actual) == len(expected_shape) and all(
            w in (None, a) for w, a in zip(expected_shape, actual, strict=True)
        ):
            return parsed.reshape_to(actual)
        if not parsed.array.size and 0 in expected_shape and all(w is None or w >= 0 for w in expected_shape):
            return parsed.reshape_to(tuple(size or 0 for size in expected_shape))
        sizes = sorted({name for size in variable.shape for name in size.names} & self.origins.keys())
        origin_text = "".join(f"; {name} = {self.known[name]} is from {self.origins[name]}" for name in sizes)
        advice = "Transpose it." if list(actual[::-1]) == expected_shape else "Correct the data or the size."
        needed = describe_shape(tuple("?" if size is None else size for size in expected_shape))
        raise DataError(
            f"{parsed.locate(())}: {describe_shape(parsed.array.shape)}, but {describe_declaration(variable)}, "
            f"which needs {needed}{origin_text}. {advice}"
        )

    def check_levels(self, parsed: ParsedArray, variable: DataVariable) -> None:
        """Require as many sorted labels as the upper bound: an absent group would shift all later codes."""
        upper = variable.upper
        if (
            not parsed.levels
            or parsed.is_categorical
            or upper is None
            or not upper.names <= self.known.keys()
        ):
            return
        count = upper.evaluate(self.known)
        if count not in (None, len(parsed.levels)):
            raise DataError(
                f"{parsed.locate(())}: {len(parsed.levels)} labels ({format_names(parsed.levels)}), but "
                f"{describe_declaration(variable)}, and that bound is {count}. "
                "Correct the labels or the bound, or code the labels as 1, 2, ..."
            )


def _has_trailing_blanks(parsed: ParsedArray) -> bool:
    return parsed.is_table_column and parsed.array.size > 0 and bool(np.isnan(parsed.array[-1]).all())


def _adjust_rank(array: np.ndarray, expected_shape: list[int | None]) -> np.ndarray:
    """Add or drop axes of length one, as R and data frames do freely, to reach the declared rank."""
    if array.ndim == len(expected_shape):
        return array
    if not array.size:
        empty = [size or 0 for size in expected_shape]
        return array.reshape(empty) if math.prod(empty) == 0 and min(empty) >= 0 else array
    lengths = [length for length in array.shape if length != 1]
    spare_axes = len(expected_shape) - len(lengths)
    if spare_axes < 0:
        return array
    shape = []
    for size in expected_shape:
        is_one = not lengths or (spare_axes > 0 and size == 1)
        spare_axes -= is_one
        shape.append(1 if is_one else lengths.pop(0))
    return array.reshape(shape)


def _solve_size(size: Expression, name: str, length: int, known: Mapping[str, Any]) -> int | None:
    """Return the unique value of `name` at which a linear `size`, such as `K - 1`, equals `length`."""

    def evaluate_at(value: int) -> Any:
        return size.evaluate({**known, name: value})

    size_at_1, size_at_2 = evaluate_at(1), evaluate_at(2)
    if size_at_1 is None or size_at_2 is None or size_at_1 == size_at_2:
        return None
    value = 1 + int((length - size_at_1) // (size_at_2 - size_at_1))
    return (
        value
        if evaluate_at(value) == length and length not in (evaluate_at(value - 1), evaluate_at(value + 1))
        else None
    )
