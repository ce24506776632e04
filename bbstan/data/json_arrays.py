"""JSON arrays of numbers, parsed by simdjson straight into numpy: exact, and with no Python object per number."""

import math
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np


def parse_numbers(text: bytes) -> np.ndarray | None:
    """Parse a JSON array as floats. Return None unless it is valid, rectangular and numeric."""
    import simdjson

    try:
        return _to_rectangular_array(simdjson.Parser().parse(text), integers=False)
    except ValueError:
        return None


def parse_object(text: str) -> dict[str, Any] | None:
    """Parse a JSON object, with NumPy arrays for numeric arrays.

    Return None for invalid JSON, duplicate keys or irregular nesting, which the slower parser then locates.
    """
    import simdjson

    try:
        document = simdjson.Parser().parse(text)
    except ValueError:
        return None
    if not isinstance(document, simdjson.Object) or len(set(document)) < len(document):
        return None
    values: dict[str, Any] = {}
    bracket_count = 0
    for key in document:
        value: Any = document[key]
        array = _to_rectangular_array(value, integers=True) if isinstance(value, simdjson.Array) else None
        if array is not None:
            bracket_count += sum(math.prod(array.shape[:axis]) for axis in range(array.ndim))
            value = array
        elif isinstance(value, simdjson.Array | simdjson.Object):
            bracket_count += value.mini.count(b"[")
            value = value.as_list() if isinstance(value, simdjson.Array) else value.as_dict()
        elif isinstance(value, str):
            bracket_count += value.count("[")
        bracket_count += key.count("[")
        values[key] = value
    # simdjson also flattens a list that stands in place of a number, as in [1, [2]]. Only its bracket shows it.
    return values if bracket_count == text.count("[") else None


def _to_rectangular_array(array: Any, integers: bool) -> np.ndarray | None:
    """Convert a simdjson array, or return None. `integers` keeps int64, since long ids collide as floats."""
    flat = None
    for code, dtype in (("i", np.int64), ("d", np.float64)) if integers else (("d", np.float64),):
        with suppress(TypeError, ValueError):
            flat = np.frombuffer(array.as_buffer(of_type=code), dtype)
            break
    if flat is None or not flat.size:
        return None
    # simdjson flattens ragged arrays too, so check the lengths at each level of nesting.
    shape, first = [len(array)], array[0]
    while isinstance(first, type(array)) and len(first) and len(shape) <= 16:
        if _collect_lengths(array, len(shape)) != {len(first)}:
            return None
        shape, first = [*shape, len(first)], first[0]
    return flat.reshape(shape) if math.prod(shape) == flat.size and len(shape) <= 16 else None


def _collect_lengths(array: Any, depth: int) -> set[int] | None:
    """Return the lengths of the arrays at nesting level `depth`, or None if that level has a number."""
    level = iter(array)
    for _ in range(depth - 1):
        level = chain.from_iterable(level)
    try:
        return set(map(len, level))
    except TypeError:
        return None
