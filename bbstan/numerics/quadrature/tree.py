"""Effects in nested blocks, and a log density that is a sum over those blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from bbstan.numerics.arrays import Floats, Ints


@dataclass(frozen=True)
class Level:
    """Blocks of effects that are conditionally independent given the levels above, such as classrooms in schools.

    A flat vector of effects stores the levels in order. Within a level it stores every block's first effect, then
    every block's second, and so on. A block's path is the effects of its ancestors, followed by its own.
    """

    parents: Ints
    """Each block's index in the level above, in ascending order. In the top level, the block's own index."""
    width: int
    """The number of effects in a block."""
    effects: slice
    """This level's range among all effects."""
    blocks: slice
    """This level's range among all blocks."""
    path: Ints
    """The indices of the effects on each block's path: (depth, blocks)."""

    @property
    def block_count(self) -> int:
        return len(self.parents)

    @property
    def depth(self) -> int:
        """The length of a path."""
        return len(self.path)

    @property
    def local_positions(self) -> slice:
        """The positions of a path that belong to this level."""
        return slice(self.depth - self.width, self.depth)

    def sum_by_parent(self, values: Floats, parent_count: int) -> Floats:
        """Reduce the last axis of `values` from this level's blocks to their parents."""
        nonempty_sums = np.add.reduceat(values, self._first_children, axis=-1)
        if len(self._first_children) == parent_count:
            return nonempty_sums
        sums = np.zeros((*values.shape[:-1], parent_count))
        sums[..., self.parents[self._first_children]] = nonempty_sums
        return sums

    @cached_property
    def _first_children(self) -> Ints:
        return np.flatnonzero(np.diff(self.parents, prepend=-1))


class EffectTree:
    """Levels of blocks. The blocks of the top level are the groups, which are mutually independent.

    Parameters
    ----------
    parents, widths : sequence
        `Level.parents` and `Level.width` of each level, starting with the top.
    """

    def __init__(self, parents: Sequence[Ints], widths: Sequence[int]) -> None:
        self.levels: list[Level] = []
        self.effect_count = self.block_count = 0
        for level_parents, width in zip(parents, widths, strict=True):
            count = len(level_parents)
            effects = slice(self.effect_count, self.effect_count + width * count)
            blocks = slice(self.block_count, self.block_count + count)
            path = np.arange(effects.start, effects.stop).reshape(width, count)
            if self.levels:
                path = np.vstack([self.levels[-1].path[:, level_parents], path])
            self.levels.append(Level(level_parents, width, effects, blocks, path))
            self.effect_count, self.block_count = effects.stop, blocks.stop
        self.widths = tuple(widths)
        self.group_count, self.depth = self.levels[0].block_count, self.levels[-1].depth
        self.block_of_effect = np.concatenate(
            [np.tile(np.arange(level.blocks.start, level.blocks.stop), level.width) for level in self.levels]
        )
        self.position_of_effect = np.concatenate(
            [
                np.repeat(np.arange(level.depth)[level.local_positions], level.block_count)
                for level in self.levels
            ]
        )
        self.group_of_block = self.find_ancestors(0)
        self.group_of_effect = self.group_of_block[self.block_of_effect]

    def find_ancestors(self, level_index: int) -> Ints:
        """For each block at or below level `level_index`, return its ancestor's index within that level."""
        ancestors = [np.arange(self.levels[level_index].block_count)]
        for level in self.levels[level_index + 1 :]:
            ancestors.append(ancestors[-1][level.parents])
        return np.concatenate(ancestors)

    def sum_by_block(self, values: Floats) -> Floats:
        """Reduce the last axis of `values` from effects to blocks."""
        sums = [
            values[..., level.effects]
            .reshape(*values.shape[:-1], level.width, level.block_count)
            .sum(axis=-2)
            for level in self.levels
        ]
        return np.concatenate(sums, axis=-1)

    def sum_subtrees(self, values: Floats, level_index: int = 0) -> Floats:
        """Reduce the last axis from all blocks to those of one level, adding each block's descendants to it."""
        sums = values[..., self.levels[-1].blocks]
        for index in range(len(self.levels) - 1, level_index, -1):
            parent_level = self.levels[index - 1]
            child_sums = self.levels[index].sum_by_parent(sums, parent_level.block_count)
            sums = values[..., parent_level.blocks] + child_sums
        return sums


class JointDensity(Protocol):
    """A log density of population parameters and effects: a prior, plus one term per block, which reads its path.

    Both methods take `population` of shape (points, parameters) and `effects` of shape (points, sets, effects), and
    return NaN where the density cannot be computed.
    """

    tree: EffectTree

    def evaluate_terms(self, population: Floats, effects: Floats) -> tuple[Floats, Floats]:
        """Return the terms, (points, sets, blocks + 1) with the prior last, and the gradient in the effects."""

    def evaluate_weighted(
        self, population: Floats, effects: Floats, weights: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Return the same terms, and the gradients of their weighted sum in `population` and in `effects`."""
