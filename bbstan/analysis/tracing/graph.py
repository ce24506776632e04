"""A graph in which each node is a row of data, or a value that depends on other nodes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from bbstan.numerics.arrays import Bools, Ints

NO_NODE = 0
"""Stands for a value that depends on no row."""
Nodes = int | Ints
"""A node for each element of a value, or one node for all its elements."""


class DependenceGraph:
    """Add all nodes first: the queries build the adjacency matrix once."""

    def __init__(self) -> None:
        self.node_count = 1
        self._scalar_edges: list[tuple[int, int]] = []
        self._array_edges: list[Ints] = []

    def add_nodes(self, count: int) -> Ints:
        self.node_count += count
        return np.arange(self.node_count - count, self.node_count)

    def merge_all(self, operands: Sequence[Nodes]) -> int:
        """Return one node that depends on every element of the operands."""
        sources: set[int] = set()
        for nodes in operands:
            sources.update(nodes.ravel().tolist() if isinstance(nodes, np.ndarray) else [int(nodes)])
        sources.discard(NO_NODE)
        if len(sources) <= 1:
            return next(iter(sources), NO_NODE)
        self._scalar_edges += [(self.node_count, source) for source in sources]
        self.node_count += 1
        return self.node_count - 1

    def merge_elementwise(self, operands: Sequence[Nodes]) -> Nodes:
        """Return a node for each element, which depends on that element of every operand."""
        if not any(isinstance(nodes, np.ndarray) for nodes in operands):
            return self.merge_all(operands)
        return self.merge_last_axis(np.stack(np.broadcast_arrays(*operands), axis=-1))

    def merge_last_axis(self, nodes: Ints) -> Ints:
        result = np.array(nodes.max(axis=-1, initial=NO_NODE))
        has_several = ((nodes != result[..., None]) & (nodes != NO_NODE)).any(axis=-1)
        result[has_several] = self.add_nodes(int(has_several.sum()))
        edges = np.broadcast_arrays(result[has_several][:, None], nodes[has_several])
        self._array_edges.append(np.stack(edges, axis=-1).reshape(-1, 2))
        return result

    @cached_property
    def _adjacency(self) -> Any:
        """Element (i, j) is nonzero if node i depends directly on node j."""
        from scipy.sparse import csr_array

        edges = np.concatenate(
            [np.array(self._scalar_edges, dtype=np.intp).reshape(-1, 2), *self._array_edges]
        )
        edges = edges[edges[:, 1] != NO_NODE]
        return csr_array((np.ones(len(edges)), edges.T), shape=(self.node_count, self.node_count))

    def find_components(self, dependents: Ints, sources: Ints) -> Ints:
        """Label the connected components of the paths from `dependents` to `sources`. Other nodes get -1."""
        from scipy.sparse.csgraph import connected_components

        is_on_path = _find_reachable(self._adjacency, dependents) & _find_reachable(
            self._adjacency.T, sources
        )
        labels = np.full(self.node_count, -1)
        labels[is_on_path] = connected_components(self._adjacency[is_on_path][:, is_on_path], directed=False)[
            1
        ]
        return labels


def _find_reachable(adjacency: Any, starts: Ints) -> Bools:
    from scipy.sparse.csgraph import dijkstra

    if not len(starts):
        return np.zeros(adjacency.shape[0], dtype=bool)
    return np.isfinite(dijkstra(adjacency, indices=np.unique(starts), min_only=True))
