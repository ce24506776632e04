"""Which columns of a Hessian can share one perturbation (Curtis, Powell and Reid, 1974; Powell and Toint, 1979)."""

from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Bools, Ints
from bbstan.numerics.sparse.layout import ArrowLayout
from bbstan.numerics.sparse.pattern import Pattern


class Coloring(NamedTuple):
    colors: Ints
    """For each coordinate."""
    ranks: Ints
    """An entry is read from the column of its two coordinates that has the lower rank. Symmetry gives the other."""

    @property
    def color_count(self) -> int:
        return int(self.colors.max()) + 1


def color_columns(pattern: Pattern, layout: ArrowLayout) -> Coloring:
    """Give each slot of the blocks one colour, and colour the border greedily, its densest columns first."""
    colors, ranks = np.zeros(pattern.size + 1, dtype=np.intp), np.full(pattern.size, len(layout.border))
    order = layout.border[np.argsort(-pattern.degrees[layout.border], kind="stable")]
    ranks[order] = np.arange(len(order))
    # For each row and colour: whether the colour changes the row, and whether an entry is read there.
    is_changed: Bools = np.zeros((pattern.size, 1), dtype=bool)
    is_read, color_count = is_changed.copy(), 0
    for column in order.tolist():
        if color_count == is_changed.shape[1]:
            is_changed, is_read = (np.hstack([mask, np.zeros_like(mask)]) for mask in (is_changed, is_read))
        changed_rows = np.append(pattern.get_neighbors(column), column)
        read_rows = changed_rows[ranks[changed_rows] >= ranks[column]]
        conflicts = is_changed[read_rows].any(axis=0) | is_read[changed_rows].any(axis=0)
        colors[column] = color = int(conflicts.argmin())
        is_changed[changed_rows, color] = is_read[read_rows, color] = True
        color_count = max(color_count, color + 1)
    colors[layout.blocks] = color_count + np.arange(len(layout.blocks))[:, None]
    return Coloring(colors[:-1], ranks)
