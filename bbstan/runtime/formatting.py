"""Formatting of lists in messages."""

from collections.abc import Sequence

_MAX_LISTED_ITEMS = 5


def join_with_and(items: Sequence[str]) -> str:
    """Join `items` as "a, b and c", or as "a, b, c, d, e and 4 more"."""
    shown = list(items[:_MAX_LISTED_ITEMS])
    if len(items) > _MAX_LISTED_ITEMS:
        shown.append(f"{len(items) - _MAX_LISTED_ITEMS:,} more")
    *others, last = shown
    return f"{', '.join(others)} and {last}" if others else last
