"""Selecting, ordering and naming the columns that a summary or a plot shows."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from bbstan.numerics.arrays import get_column_variable, to_bracketed_name

Labels = Mapping[str, Sequence[Sequence[str] | None]]


def group_columns_by_variable(
    stan_columns: Sequence[str], parameter_count: int, effects: Collection[str]
) -> dict[str, list[int]]:
    """Return each variable's column indices, in declaration order but with the group effects last.

    Derived variables with a value for each group or row are listed last too.
    """
    indices = defaultdict(list)
    for index, column in enumerate(stan_columns):
        indices[get_column_variable(column)].append(index)

    def get_longest_axis(name: str) -> int:
        return max(map(int, re.findall(r"\.(\d+)", stan_columns[indices[name][-1]])), default=1)

    group_count = min((get_longest_axis(name) for name in effects if name in indices), default=math.inf)

    def is_listed_last(name: str) -> bool:
        return name in effects or (
            indices[name][0] >= parameter_count and get_longest_axis(name) >= group_count
        )

    return {name: indices[name] for name in sorted(indices, key=is_listed_last)}


def select_overview_columns(variables: Mapping[str, Sequence[int]], limit: int) -> list[int]:
    """Select at most `limit` columns. Long variables are truncated, so that the short ones are still shown."""
    index_lists = list(variables.values())[:limit]
    max_length = limit
    while sum(min(len(indices), max_length) for indices in index_lists) > limit:
        max_length -= 1
    return [index for indices in index_lists for index in indices[:max_length]]


def _get_index_labels(stan_column: str, labels: Labels) -> list[str | None]:
    """Return the label of each index of a column, or None for an axis that has none."""
    name, *indices = stan_column.split(".")
    return [
        " ".join(axis[int(index) - 1].split()) if axis else None
        for axis, index in zip(labels.get(name, ()), indices, strict=False)
    ]


def format_title(stan_column: str, labels: Labels) -> str:
    """Return cmdstanpy's name for a column, then any labels of its indices from the data: `a[2] Leeds`."""
    index_labels = filter(None, _get_index_labels(stan_column, labels))
    return f"{to_bracketed_name(stan_column)} {', '.join(index_labels)}".rstrip()


def find_labeled_columns(stan_columns: Sequence[str], labels: Labels, text: str) -> list[int]:
    """Return the columns that `text` names: by a label (`Leeds`), a labelled index (`a[Leeds]`) or a title."""
    text, matches = " ".join(text.split()), []
    for position, column in enumerate(stan_columns):
        name, *indices = column.split(".")
        if name in labels:
            index_labels = _get_index_labels(column, labels)
            subscripts = [label or index for label, index in zip(index_labels, indices, strict=False)]
            subscripted = (f"{name}[{separator.join(subscripts)}]" for separator in (",", ", "))
            if text in (*index_labels, *subscripted, format_title(column, labels)):
                matches.append(position)
    return matches
