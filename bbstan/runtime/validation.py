"""Validation of arguments that many methods share, so that each error has one message."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from bbstan.errors import ArgumentError, LimitExceededError

MAX_DRAWS = 10_000_000
MAX_RESULT_VALUES = 1_000_000_000
"""Draws times columns, which is 8 GB."""
_BYTES_PER_VALUE = 16
"""A run holds each value about twice: as an unconstrained point and as a column."""
_MIN_CHECKED_VALUES = 10_000_000
"""A smaller result fits in any machine's memory."""


def validate_integer(name: str, value: object, low: int, high: int) -> int:
    """Return `value` as an int from `low` to `high`, or raise an ArgumentError that names the argument."""
    is_integer = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not is_integer or isinstance(value, bool) or not low <= int(value) <= high:  # type: ignore[call-overload]
        raise ArgumentError(f"{name} must be an integer from {low:,} to {high:,}, not {value!r}.")
    return int(value)  # type: ignore[call-overload]


def validate_real(
    name: str, value: object, low: float, high: float = math.inf, *, ends: bool = True
) -> float:
    """Return `value` as a finite float from `low` to `high`. `ends=False` excludes the end points."""
    if isinstance(value, Real) and math.isfinite(value):
        converted = float(value)
        if low <= converted <= high if ends else low < converted < high:
            return converted
    expected = (
        f"between {low:g} and {high:g}" if high < math.inf else f"{'at least' if ends else 'above'} {low:g}"
    )
    raise ArgumentError(f"{name} must be a number {expected}, not {value!r}.")


def validate_choice(name: str, value: object, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ArgumentError(f"{name} must be one of {', '.join(options)}, not {value!r}.")
    return value


def validate_draw_count(draws: object) -> int:
    return validate_integer("draws", draws, 1, MAX_DRAWS)


def validate_result_size(draws: int, column_count: int, advice: str) -> None:
    """Raise a LimitExceededError if draws times columns exceeds the limit, or this machine's memory."""
    if draws * column_count < _MIN_CHECKED_VALUES:
        return
    import psutil

    limit = min(MAX_RESULT_VALUES, psutil.virtual_memory().total // _BYTES_PER_VALUE)
    if draws * column_count > limit:
        cause = "" if limit == MAX_RESULT_VALUES else " that this machine's memory allows"
        raise LimitExceededError(
            f"{draws:,} draws of {column_count:,} columns exceed the limit of {limit:,} values{cause}. "
            f"At most {limit // column_count:,} draws fit. {advice}"
        )
