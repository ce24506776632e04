"""Writes a graph as Stan statements: one vector for each layer."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from bbstan.engines.embedded import mir
from bbstan.engines.embedded.compaction.graph import Graph, Node, NotCompactableError, Scalar, Signature
from bbstan.engines.embedded.compaction.layers import Positions, collect_operands, list_layers
from bbstan.engines.embedded.mir import Leaf
from bbstan.numerics.arrays import Ints


class _CostSettings(NamedTuple):
    """The time of one gradient in stanli, in nanoseconds."""

    per_vector: int = 100
    """For each vector that an operand is gathered from."""
    per_operand: int = 4
    per_function: int = 15
    """For each element of a function such as `log`."""
    per_call: int = 80
    """For each node with a `Signature`."""
    max_vectors: int = 3000
    """More, as from a long recursion over time, would take longer to load than the original."""


_COST = _CostSettings()
_OPERATORS = ("+", "-", ".*", "./")
_CONSTANTS = -1
"""The layer number of an operand that is no node."""


class Emitter:
    """Collects the statements that compute `roots`, and the data that they read.

    Attributes
    ----------
    statements : list of str
    data : dict
        An array of integers and a vector, by name.
    nanoseconds : int
        An estimate of the time of one gradient.
    """

    def __init__(self, graph: Graph, roots: Iterable[Scalar], prefix: str) -> None:
        self.statements: list[str] = []
        self.nanoseconds = self._vector_count = 0
        self._graph, self._prefix = graph, prefix
        self._integers: list[int] = []
        self._reals: list[float] = []
        self._positions, self._layer_starts = Positions(), [0]
        operands = collect_operands(graph, roots)
        for name in dict.fromkeys(node.key[1] for node in operands if node.key[0] == "parameter"):
            self._add_parameter(name)
        for layer in list_layers(operands):
            self._add_layer(*layer)

    @property
    def data(self) -> dict[str, np.ndarray]:
        return {
            f"{self._prefix}integers": np.array(self._integers, dtype=int),
            f"{self._prefix}reals": np.array(self._reals, dtype=float),
        }

    @property
    def data_declarations(self) -> str:
        prefix = self._prefix
        return f"array[{len(self._integers)}] int {prefix}integers; vector[{len(self._reals)}] {prefix}reals;"

    def store_reals(self, values: Sequence[Any]) -> str:
        """Return a Stan expression for a vector of constants."""
        self._reals += values
        return f"{self._prefix}reals[{len(self._reals) - len(values) + 1}:{len(self._reals)}]"

    def _store_integers(self, values: Sequence[Any]) -> str:
        self._integers += values
        return f"{self._prefix}integers[{len(self._integers) - len(values) + 1}:{len(self._integers)}]"

    def _select_elements(self, vector: str, size: int, indices: Ints) -> str:
        """`indices` count from 0."""
        if (np.diff(indices) == 1).all():
            return vector if len(indices) == size else f"{vector}[{indices[0] + 1}:{indices[-1] + 1}]"
        self.nanoseconds += _COST.per_operand * len(indices)
        return f"{vector}[{self._store_integers((indices + 1).tolist())}]"

    def gather_values(self, values: Sequence[Scalar]) -> str:
        """Return a Stan expression for the vector of `values`."""
        positions = self._positions.look_up(values)
        layers = np.searchsorted(self._layer_starts, positions, side="right") - 1
        used_layers = np.unique(layers).tolist()
        self._vector_count += len(used_layers)
        self.nanoseconds += _COST.per_vector * len(used_layers)
        if self._vector_count > _COST.max_vectors:
            raise NotCompactableError("its operations form a long chain")
        parts, offsets, size = [], np.empty_like(positions), 0
        for layer in used_layers:
            is_member = layers == layer
            sources, indices = positions[is_member], np.arange(is_member.sum())
            if len(used_layers) > 1:
                sources, indices = np.unique(sources, return_inverse=True)
            if layer == _CONSTANTS:
                parts.append(
                    self.store_reals([self._positions.constants[~index] for index in sources.tolist()])
                )
            else:
                start, stop = self._layer_starts[layer : layer + 2]
                if len(used_layers) > 1 and sources[-1] - sources[0] < 2 * len(sources):
                    # Copying a range is faster than gathering most of it.
                    sources, indices = np.arange(sources[0], sources[-1] + 1), sources[indices] - sources[0]
                parts.append(self._select_elements(f"{self._prefix}{layer}", stop - start, sources - start))
            offsets[is_member] = size + indices
            size += len(sources)
        return parts[0] if len(parts) == 1 else self._select_elements(_concatenate(parts), size, offsets)

    def _declare_layer(self, nodes: list[Node], value: str = "") -> str:
        layer = len(self._layer_starts) - 1
        self._positions.add_nodes(nodes)
        self._layer_starts.append(self._layer_starts[-1] + len(nodes))
        self.statements.append(f"vector[{len(nodes)}] {self._prefix}{layer}{value and ' = '}{value};")
        return f"{self._prefix}{layer}"

    def _add_parameter(self, name: str) -> None:
        sized_type, shape = self._graph.parameters[name]
        nodes = [self._graph["parameter", name, index] for index in range(int(np.prod(shape)))]
        element_type = sized_type.array_element or sized_type.base
        loop_count = max(0, len(shape) - (2 if element_type == "SMatrix" else 1))
        indices = [f"{self._prefix}i{axis}" for axis in range(loop_count)]
        element = f"{name}[{', '.join(indices)}]" if indices else name
        transpose = "'" if element_type == "SMatrix" else ""
        value = f"to_vector({element}{transpose})" if shape else f"rep_vector({name}, 1)"
        if not indices:
            self._declare_layer(nodes, value)
            return
        strides = [int(np.prod(shape[axis + 1 :])) for axis in range(loop_count)]
        offset = " + ".join(
            f"({index} - 1) * {stride}" for index, stride in zip(indices, strides, strict=True)
        )
        loops = "".join(f"for ({index} in 1:{size}) " for index, size in zip(indices, shape, strict=False))
        layer = self._declare_layer(nodes)
        self.statements.append(f"{loops}{layer}[{offset} + 1:{offset} + {strides[-1]}] = {value};")
        self.nanoseconds += _COST.per_call * len(nodes) // strides[-1]

    def _add_layer(self, operation: str | Signature, rows: list[list[Scalar]], nodes: list[Node]) -> None:
        count, width = len(rows), len(rows[0])
        self.nanoseconds += count * (width if operation in _OPERATORS else _COST.per_function * width)
        if isinstance(operation, Signature):
            self._add_calls(operation, rows, nodes)
        elif width > 2:
            terms = self.gather_values([*chain(*zip(*rows, strict=True))])
            self._declare_layer(nodes, f"to_matrix({terms}, {count}, {width}) * rep_vector(1, {width})")
        else:
            arguments = list(map(self.gather_values, zip(*rows, strict=True)))
            is_operator = operation in _OPERATORS
            self._declare_layer(
                nodes,
                f" {operation} ".join(arguments) if is_operator else f"{operation}({', '.join(arguments)})",
            )

    def _add_calls(self, signature: Signature, rows: list[list[Scalar]], nodes: list[Node]) -> None:
        self.nanoseconds += _COST.per_call * len(rows)
        counter, arguments, start = f"{self._prefix}i", [], 0
        for argument_type, size in zip(signature.argument_types, signature.argument_sizes, strict=True):
            values = [value for row in rows for value in row[start : start + size]]
            if argument_type.leaf == Leaf.INT:
                vector, offset = f"{self._prefix}integers", len(self._integers)
                self._store_integers(values)
            elif argument_type.is_data:
                vector, offset = f"{self._prefix}reals", len(self._reals)
                self.store_reals(values)
            else:
                # Stan keeps the terms of a local variable where it drops constants, whatever the variable holds.
                vector, offset = f"{self._prefix}{len(self._layer_starts) - 1}_{start}", 0
                self.statements.append(f"vector[{len(values)}] {vector} = {self.gather_values(values)};")
            last = f"{offset} + {counter} * {size}"
            text = f"{vector}[{last}]" if argument_type.is_scalar else f"{vector}[{last} - {size - 1}:{last}]"
            arguments.append(_convert_vector(text, argument_type))
            start += size
        is_distribution = signature.name.endswith(("pdf", "pmf", "cdf"))
        text = f"{arguments[0]}{' | ' if is_distribution else ', ' * (len(arguments) > 1)}{', '.join(arguments[1:])}"
        layer = self._declare_layer(nodes)
        self.statements.append(
            f"for ({counter} in 1:{len(rows)}) {layer}[{counter}] = {signature.name}({text});"
        )


def _convert_vector(text: str, argument_type: mir.Type) -> str:
    if argument_type.leaf == Leaf.ROW_VECTOR:
        return f"{text}'"
    return f"to_array_1d({text})" if argument_type[:2] == (Leaf.REAL, 1) else text


def _concatenate(vectors: list[str]) -> str:
    """A balanced tree copies each element the fewest times."""
    half = len(vectors) // 2
    return (
        f"append_row({_concatenate(vectors[:half])}, {_concatenate(vectors[half:])})" if half else vectors[0]
    )
