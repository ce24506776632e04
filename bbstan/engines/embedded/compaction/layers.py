"""The schedule of a graph. A layer is the nodes of one operation at one depth, which one vector operation computes."""

from collections import defaultdict
from collections.abc import Container, Iterable
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from bbstan.engines.embedded.compaction.graph import Graph, Node, Scalar, Signature
from bbstan.numerics.arrays import Ints


class Layer(NamedTuple):
    operation: str | Signature
    rows: list[list[Scalar]]
    """The operands of each node. A sum with fewer than the others is padded with zeros."""
    nodes: list[Node]


class Positions(dict[Scalar, int]):
    """Numbers the nodes from 0 as they are added, and the constants from -1 downwards as they are looked up."""

    def __init__(self) -> None:
        self.constants: list[Scalar] = []

    def __missing__(self, constant: Scalar) -> int:
        self.constants.append(constant)
        position = self[constant] = -len(self.constants)
        return position

    def add_nodes(self, nodes: Iterable[Node]) -> None:
        self.update(zip(nodes, count(len(self) - len(self.constants))))

    def look_up(self, values: Iterable[Scalar]) -> Ints:
        return np.fromiter(map(self.__getitem__, values), np.intp)


def collect_operands(
    graph: Graph, roots: Iterable[Scalar], inputs: Container[Node] = ()
) -> dict[Node, list[Scalar]]:
    """Map the nodes that `roots` need to their operands, operands first. A sum absorbs the sums that only it reads.

    A parameter has no operands, and neither has a node in `inputs`.
    """
    # A root is read once more, by the caller, so no other sum absorbs it.
    use_counts = {root: 1 for root in roots if type(root) is Node}
    for node in reversed(graph.values()):
        if node in use_counts and node not in inputs:
            for operand in node.key:
                if type(operand) is Node:
                    use_counts[operand] = use_counts.get(operand, 0) + 1
    operands: dict[Node, list[Scalar]] = {}
    for node in filter(use_counts.__contains__, graph.values()):
        operation, values = node.key[0], node.key[1:]
        terms: list[Scalar] = []
        if operation == "+":
            for value in values:
                if type(value) is Node and value.key[0] == "+" and use_counts[value] == 1:
                    # Extending the longer list keeps an accumulator over many rows linear in time.
                    absorbed = operands.pop(value)
                    if len(absorbed) > len(terms):
                        absorbed, terms = terms, absorbed
                    terms += absorbed
                else:
                    terms.append(value)
        elif operation != "parameter" and node not in inputs:
            terms += values
        operands[node] = terms
    return operands


def list_layers(operands: dict[Node, list[Scalar]]) -> list[Layer]:
    """Group the nodes by depth, operation and operand count, which for a long sum is rounded up to 3 binary digits."""
    depths: dict[Node, int] = {}
    groups: dict[tuple[int, Any, int], list[Node]] = defaultdict(list)
    for node, values in operands.items():
        operation, width, depth = node.key[0], len(values), 0
        for value in values:
            if type(value) is Node and depths[value] >= depth:
                depth = depths[value] + 1
        depths[node] = depth
        if operation == "+" and width > 8:
            width += -width % (1 << (width.bit_length() - 3))
        if width:
            groups[depth, operation, width].append(node)
    return [
        Layer(
            operation, [row + [0.0] * (width - len(row)) for row in map(operands.__getitem__, nodes)], nodes
        )
        for (_, operation, width), nodes in sorted(groups.items(), key=lambda item: item[0][0])
    ]
