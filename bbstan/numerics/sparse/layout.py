"""The split of a sparse matrix into independent blocks and a dense border, which gives it the shape of an arrow."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bbstan.errors import LimitExceededError
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.sparse.pattern import Pattern


class _LayoutSettings(NamedTuple):
    block_sizes: tuple[int, ...] = (1, 2, 3, 4, 6, 12, 32)
    """The limits on a block's size that are tried."""
    max_border_size: int = 5000
    """A dense border takes 200 MB at this size."""
    min_sparse_entries: int = 50_000
    max_sparse_density: float = 0.1
    """Dense products are about ten times as fast for each entry."""
    elementwise_cost: float = 50.0
    """The time of an elementwise operation, in multiplications of a matrix product."""


_SETTINGS = _LayoutSettings()


@dataclass(frozen=True, eq=False)
class ArrowLayout:
    """No entry links two blocks. The entries that link a block to the border are the coupling."""

    size: int
    blocks: Ints
    """The coordinates, of shape (slots, blocks). A block that is smaller than the largest is padded with `size`."""
    border: Ints
    pairs: Ints | None
    """The block and the border index of each link, of shape (2, pairs). None if the coupling is stored densely."""

    @cached_property
    def _is_padded(self) -> bool:
        return bool((self.blocks == self.size).any())

    @cached_property
    def _positions(self) -> Ints:
        return np.argsort(np.append(self.blocks, self.border), kind="stable")[: self.size]

    @property
    def coupling_size(self) -> int:
        if self.pairs is None:
            return self.blocks.size * len(self.border)
        return len(self.blocks) * self.pairs.shape[1]

    @property
    def entry_count(self) -> int:
        """The numbers that one matrix or factor stores."""
        return len(self.blocks) * self.blocks.size + self.coupling_size + len(self.border) ** 2

    @property
    def factorization_cost(self) -> float:
        """An estimate, in elementwise operations."""
        border_size = len(self.border)
        coupled_size = border_size if self.pairs is None else self.coupling_size / max(self.blocks.size, 1)
        product_cost = border_size**3 + self.coupling_size * coupled_size
        elementwise_count = len(self.blocks) * (self.entry_count - border_size**2) + border_size**2
        return elementwise_count + product_cost / _SETTINGS.elementwise_cost

    def split_vectors(self, vectors: Floats) -> tuple[Floats, Floats]:
        """Return the block parts, of shape (rows, slots, blocks), and the border parts of rows of vectors."""
        if self._is_padded:
            vectors = np.concatenate([vectors, np.zeros((len(vectors), 1))], axis=1)
        return vectors.take(self.blocks, axis=1), vectors.take(self.border, axis=1)

    def join_vectors(self, block_parts: Floats, border_parts: Floats) -> Floats:
        parts = block_parts.reshape(len(block_parts), self.blocks.size), border_parts
        return np.concatenate(parts, axis=1).take(self._positions, axis=1)

    @cached_property
    def sparse_indices(self) -> tuple[Ints, Ints]:
        """The border index and the index in `blocks.ravel()` of each entry of a sparse coupling."""
        assert self.pairs is not None
        slot_count, block_count = self.blocks.shape
        block_indices = self.pairs[0] + block_count * np.arange(slot_count)[:, None]
        return np.tile(self.pairs[1], slot_count), block_indices.ravel()

    @cached_property
    def summation_matrices(self) -> tuple[Any, Any]:
        """Sparse matrices that add up a sparse coupling's entries by each of `sparse_indices`."""
        from scipy.sparse import csr_array

        count = self.coupling_size
        by_border, by_block = (
            csr_array((np.ones(count), (indices, np.arange(count))), shape=(size, count))
            for indices, size in zip(self.sparse_indices, (len(self.border), self.blocks.size), strict=True)
        )
        return by_border, by_block


def _label_blocks(pattern: Pattern, candidates: Bools, max_size: int) -> Ints:
    """Add `candidates` to blocks in order of degree, for as long as they fit. The border has the label -1."""
    order = np.flatnonzero(candidates)
    order = order[np.argsort(pattern.degrees[order], kind="stable")]
    labels = [-1] * pattern.size
    members: dict[int, list[int]] = {}
    for coordinate in order.tolist():
        linked = {labels[neighbor] for neighbor in pattern.get_neighbors(coordinate).tolist()} - {-1}
        if sum(len(members[label]) for label in linked) < max_size:
            members[coordinate] = [coordinate, *(item for label in linked for item in members.pop(label))]
            for member in members[coordinate]:
                labels[member] = coordinate
    return np.array(labels, dtype=np.intp)


def _build_layout(pattern: Pattern, labels: Ints) -> ArrowLayout:
    in_block = labels >= 0
    members, border = np.flatnonzero(in_block), np.flatnonzero(~in_block)
    members = members[np.argsort(labels[members], kind="stable")]
    _, starts, sizes = np.unique(labels[members], return_index=True, return_counts=True)
    block_indices = np.repeat(np.arange(len(sizes)), sizes)
    blocks = np.full((sizes.max(initial=1), len(sizes)), pattern.size)
    blocks[np.arange(len(members)) - starts[block_indices], block_indices] = members

    pairs, dense_size = None, blocks.size * len(border)
    if dense_size >= _SETTINGS.min_sparse_entries:
        is_link = in_block[pattern.rows] & ~in_block[pattern.columns]
        if is_link.sum() < _SETTINGS.max_sparse_density * dense_size:
            indices = np.empty(pattern.size, dtype=np.intp)
            indices[members], indices[border] = block_indices, np.arange(len(border))
            keys = indices[pattern.rows[is_link]] * len(border) + indices[pattern.columns[is_link]]
            pairs = np.stack(np.divmod(np.unique(keys), len(border)))
    return ArrowLayout(pattern.size, blocks, border, pairs)


def choose_layout(pattern: Pattern) -> ArrowLayout:
    """Return the layout that is cheapest to factorise, or raise LimitExceededError if its border is too large."""
    # A coordinate that is linked to most others is in no block, and without these the search is much shorter.
    candidates = pattern.degrees <= pattern.size // 2
    reduced, layouts = pattern.select_coordinates(candidates), []
    for max_size in _SETTINGS.block_sizes:
        labels = _label_blocks(reduced, candidates, max_size)
        layouts.append(_build_layout(pattern, labels))
        # Larger blocks cost at least this much, whatever the border.
        min_cost = max_size**2 * pattern.size
        if (labels[candidates] >= 0).all() or min(item.factorization_cost for item in layouts) < min_cost:
            break
    layout = min(layouts, key=lambda item: item.factorization_cost)
    if len(layout.border) > _SETTINGS.max_border_size:
        raise LimitExceededError(
            f"After the largest set of independent effects is eliminated, {len(layout.border):,} linked parameters "
            f"remain, and the limit is {_SETTINGS.max_border_size:,}."
        )
    return layout
