"""Evaluates the graph of a program's outputs with NumPy, one layer at a time for many points.

Stan computes the inputs: the parameters, and the calls of functions that this package does not define.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from bbstan.engines.embedded.compaction.branching import COMPARISONS
from bbstan.engines.embedded.compaction.generators import draw_values
from bbstan.engines.embedded.compaction.graph import (
    Check,
    Graph,
    Node,
    NotCompactableError,
    Scalar,
    Signature,
)
from bbstan.engines.embedded.compaction.layers import Positions, collect_operands, list_layers
from bbstan.engines.embedded.compaction.library import REDUCTIONS, UNARY_FUNCTIONS
from bbstan.engines.embedded.program import EmbeddedProgram
from bbstan.engines.protocol import Outputs
from bbstan.numerics.arrays import Floats, Ints
from bbstan.runtime.seeds import create_random_stream

_MAX_TABLE_ELEMENTS = 2**21
"""Values times points, in one pass over the layers."""
_GENERATOR_STREAM = 2**31
"""No other stream has this key. The points were often drawn from the same seed."""


def _compute_log_sum_exp(operands: Floats) -> Any:
    shifts = np.nan_to_num(operands.max(axis=0), posinf=0, neginf=0)
    return np.log(np.exp(operands - shifts).sum(axis=0)) + shifts


def _choose_values(operands: Floats) -> Any:
    """The first operand is the index of another. An invalid one fails a check, or its value is not used."""
    indices = np.fmin(np.fmax(operands[:1], 1), len(operands) - 1).astype(int)
    return np.take_along_axis(operands, indices, axis=0)[0]


def _apply_special_function(name: str, values: Floats) -> Any:
    from scipy import special

    return getattr(special, name)(values)


_ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **UNARY_FUNCTIONS,
    **COMPARISONS,
    "-": np.subtract,
    ".*": np.multiply,
    "./": np.divide,
    "pow": np.power,
    "trunc": np.trunc,
    "select": np.where,
    "lgamma": lambda values: _apply_special_function("gammaln", values),
    "Phi": lambda values: _apply_special_function("ndtr", values),
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    **REDUCTIONS,
    "+": np.add.reduce,
    "log_sum_exp": _compute_log_sum_exp,
    "choose": _choose_values,
}


def _get_operation_name(operation: str | Signature) -> str:
    return operation.name if isinstance(operation, Signature) else operation


def is_numpy_only(operation: str) -> bool:
    """Return True for a random or conditional operation, which `Emitter` cannot write."""
    return operation in (*COMPARISONS, "select", "choose") or operation.endswith("_rng")


@dataclass(frozen=True)
class Evaluator:
    """Fills a table with a column for each point. Its rows are the inputs, the layers' nodes and the constants."""

    layers: list[tuple[str, Ints]]
    """Each operation, and the rows of its operands, of shape (operands, nodes)."""
    constants: Floats
    checks: dict[Check, Ints]
    distinct_rows: Ints
    """The rows that hold outputs."""
    indices: Ints
    """For each output, its index in `distinct_rows`."""

    def compute_values(self, inputs: Floats, rng: np.random.Generator) -> tuple[Floats, str]:
        """Return a row of outputs for each row of `inputs`, NaN where a check fails, and the first such failure."""
        row_count = inputs.shape[1] + sum(rows.shape[1] for _, rows in self.layers) + len(self.constants)
        size = max(1, _MAX_TABLE_ELEMENTS // max([row_count, *(rows.size for _, rows in self.layers)]))
        distinct, failure = np.empty((len(inputs), len(self.distinct_rows))), ""
        for start in range(0, len(inputs), size):
            table = self._fill_table(inputs[start : start + size], row_count, rng)
            values = distinct[start : start + size]
            values[:] = table[self.distinct_rows].T
            for (description, lower, upper), rows in self.checks.items():
                checked = table[rows]
                if (is_violated := ~((checked >= lower) & (checked <= upper))).any():
                    values[is_violated.any(axis=0)] = np.nan
                    message = (
                        f"{description} is {checked[is_violated][0]:g}, but must be in [{lower:g}, {upper:g}]"
                    )
                    failure = failure or message
        return distinct.take(self.indices, axis=1), failure

    @np.errstate(all="ignore")
    def _fill_table(self, inputs: Floats, row_count: int, rng: np.random.Generator) -> Floats:
        table, start = np.empty((row_count, len(inputs))), inputs.shape[1]
        table[:start], table[row_count - len(self.constants) :] = inputs.T, self.constants[::-1, None]
        for name, rows in self.layers:
            operands, results = table.take(rows, axis=0), table[start : start + rows.shape[1]]
            if name in _REDUCTIONS:
                results[:] = _REDUCTIONS[name](operands)
            elif name in _ELEMENTWISE_FUNCTIONS:
                results[:] = _ELEMENTWISE_FUNCTIONS[name](*operands)
            else:
                results[:] = draw_values(name, rng, operands)
            start += len(results)
        return table


def build_evaluator(graph: Graph, outputs: list[Scalar]) -> tuple[Evaluator, list[Node]]:
    """Return the evaluator of `outputs` and of the graph's checks, and the nodes that are its inputs."""
    checks = {check: nodes for check, nodes in graph.checks.items() if nodes}
    calls = {
        node for key, node in graph.items() if type(key[0]) is Signature and key[0].name not in _REDUCTIONS
    }
    for node in collect_operands(graph, calls) if calls else ():
        if is_numpy_only(_get_operation_name(node.key[0])):
            raise NotCompactableError("only Stan can compute a function of a random or conditional value")
    operands = collect_operands(graph, chain(outputs, *checks.values()), calls)
    inputs, layers = [node for node, values in operands.items() if not values], list_layers(operands)
    rows = Positions()
    for nodes in (inputs, *(layer.nodes for layer in layers)):
        rows.add_nodes(nodes)
    operations = [
        (_get_operation_name(operation), rows.look_up(chain(*values)).reshape(len(nodes), -1).T.copy())
        for operation, values, nodes in layers
    ]
    distinct_rows, indices = np.unique(rows.look_up(outputs), return_inverse=True)
    checked_rows = {check: rows.look_up(nodes) for check, nodes in checks.items()}
    return Evaluator(
        operations, np.array(rows.constants, float), checked_rows, distinct_rows, indices
    ), inputs


@dataclass(frozen=True)
class CompactOutputs:
    loaded: EmbeddedProgram
    """Its generated quantities are the inputs of `evaluator`."""
    columns: tuple[str, ...]
    evaluator: Evaluator

    def compute_outputs(self, points: Floats, seed: int) -> Outputs:
        inputs = self.loaded.compute_outputs(points, seed)
        values, failure = self.evaluator.compute_values(
            inputs.values[:, len(self.loaded.parameter_columns) :],
            create_random_stream(seed, _GENERATOR_STREAM),
        )
        if inputs.failure:
            values[np.isnan(inputs.values).all(axis=1)] = math.nan
        return Outputs(self.columns, values, inputs.failure or failure)
