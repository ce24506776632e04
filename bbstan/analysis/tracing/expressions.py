"""The tracing domain's rules for expressions: actual values for data, and graph nodes for everything."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bbstan.analysis.dataflow.frames import DataFlow, Frame
from bbstan.analysis.dataflow.values import DATA_SUMMARY
from bbstan.analysis.interpreter import Domain, Interpreter, JumpTaken
from bbstan.analysis.tracing.graph import NO_NODE, DependenceGraph, Nodes
from bbstan.frontend import ast, signatures
from bbstan.frontend.ast import Expr, Symbol
from bbstan.frontend.constant_evaluation import apply_constant_operation
from bbstan.frontend.types import MATRIX, ROW_VECTOR, VECTOR
from bbstan.numerics.arrays import Ints

MAX_TRACE_STEPS = 30_000_000
"""Expressions evaluated, at a few microseconds each."""


class UntraceableError(Exception):
    """The program's indices or control flow depend on something that the trace does not compute."""


@dataclass(slots=True)
class TracedValue:
    nodes: Nodes = NO_NODE
    data: Any = None
    """The actual value. None if it depends on parameters, or if only Stan can compute it."""

    def require_data(self) -> Any:
        if self.data is None:
            raise UntraceableError
        return self.data


class TracingEvaluator(Domain[None], ABC):
    """Evaluates expressions. `domain.TracingDomain` completes it.

    There is one execution, so variables are updated in place and the interpreter's store is unused.
    """

    def __init__(self, flow: DataFlow, by_cell: Collection[str]) -> None:
        """The variables in `by_cell` get a source node for each cell, and other containers one for each row."""
        self.flow, self.by_cell, self.store = flow, by_cell, None
        self.interpreter, self.graph = Interpreter(self, MAX_TRACE_STEPS), DependenceGraph()
        self.frame: Frame | None = flow.main
        self.variables: dict[Symbol, TracedValue] = {}
        self.sources: dict[Symbol, Ints] = {}
        """The source nodes of each container of data or transformed data that was read."""
        self.return_value = TracedValue()

    def read_variable(self, symbol: Symbol) -> TracedValue:
        if symbol not in self.variables:
            self.variables[symbol] = self._load_constant(symbol)
        return self.variables[symbol]

    def _load_constant(self, symbol: Symbol) -> TracedValue:
        """Load data, transformed data or a parameter. Stan computes the integers of transformed data."""
        sizes, shape = self.flow.sizes, self.flow.sizes.evaluate_shape(symbol)
        if symbol.type.base in ("tuple", "unknown"):
            raise UntraceableError
        data = sizes.data.get(symbol.name) if symbol.is_data else None
        if data is None and symbol.is_data and symbol.type.base == "int":
            elements = (
                sizes.evaluate_elements(symbol)
                if shape
                else sizes.evaluate_scalar(ast.Name(symbol.name, symbol=symbol))
            )
            data = np.asarray(elements).astype(np.intp)
        if not shape:
            return TracedValue(NO_NODE, None if data is None else np.asarray(data).item())
        refs = self.flow.constants[symbol].reads
        if all(ref.axis == DATA_SUMMARY for ref in refs):
            return TracedValue(np.broadcast_to(NO_NODE, shape), data)
        axis_count = 2 if symbol.name in self.by_cell else 1
        self.sources[symbol] = self.graph.add_nodes(int(np.prod(shape[:axis_count])))
        nodes = self.sources[symbol].reshape(shape[:axis_count] + [1] * (len(shape) - axis_count))
        return TracedValue(np.broadcast_to(nodes, shape), data)

    def evaluate_expression(self, node: Expr) -> TracedValue:
        self.interpreter.count_steps(node)
        match node:
            case ast.Name(symbol=symbol):
                return self.read_variable(symbol) if symbol else TracedValue()
            case ast.IntLiteral() | ast.RealLiteral():
                return TracedValue(NO_NODE, node.value)
            case ast.Index(base, subscripts):
                return self._select_elements(self.evaluate_expression(base), subscripts)
            case ast.Binary("&&" | "||" as operator, left, right):
                first = self.evaluate_expression(left)
                if first.data is not None and bool(first.data) == (operator == "||"):
                    return TracedValue(first.nodes, int(operator == "||"))
                return self._combine_operands(node, [first, self.evaluate_expression(right)])
            case ast.Conditional(condition, if_true, if_false):
                if (test := self.evaluate_expression(condition).data) is not None:
                    return self.evaluate_expression(if_true if test else if_false)
        return self._combine_operands(
            node, [self.evaluate_expression(child) for child in node.children if isinstance(child, Expr)]
        )

    def evaluate_subscripts(self, subscripts: Sequence[Expr]) -> tuple[list[Any], list[Nodes]]:
        """Return a 0-based NumPy index for each subscript, and the nodes of those that are not slices."""
        indices: list[Any] = []
        nodes = []
        for subscript in subscripts:
            if isinstance(subscript, ast.Slice):
                low, high = (
                    end and self.evaluate_expression(end).require_data()
                    for end in (subscript.low, subscript.high)
                )
                indices.append(slice(low and low - 1, high))
            else:
                value = self.evaluate_expression(subscript)
                indices.append(value.require_data() - 1)
                nodes.append(value.nodes)
        return indices, nodes

    def _select_elements(self, base: TracedValue, subscripts: Sequence[Expr]) -> TracedValue:
        indices, subscript_nodes = self.evaluate_subscripts(subscripts)
        result = _index_value(base, indices)
        if np.any(result.nodes):
            return result
        # An element of a parameter depends on the row that selected it, as in `log_p[y[n]]`.
        is_elementwise = len(subscripts) == 1 and np.ndim(result.nodes) == 1
        if is_elementwise:
            return TracedValue(self.graph.merge_elementwise([result.nodes, *subscript_nodes]), result.data)
        return TracedValue(result.nodes + self.graph.merge_all(subscript_nodes), result.data)

    def _combine_operands(self, node: Expr, operands: list[TracedValue]) -> TracedValue:
        if isinstance(node, ast.Call):
            if node.definition:
                return self._run_function(node, operands)
            if selected := self._apply_selecting_function(node, operands):
                return selected
        values = [operand.data for operand in operands]
        is_known = not any(value is None for value in values)
        data = apply_constant_operation(node, values) if is_known else None
        return TracedValue(self.merge_operand_nodes(node, [operand.nodes for operand in operands]), data)

    def merge_operand_nodes(self, node: Expr, operands: list[Nodes]) -> Nodes:
        """Return the nodes of an operation's result. Unless it is known to keep an axis, they are one for all."""
        graph, types = self.graph, [child.type for child in node.children if isinstance(child, Expr)]
        match node:
            case _ if node.type.is_scalar:
                pass
            case ast.Binary("*") if types == [MATRIX, VECTOR] and isinstance(
                matrix := operands[0], np.ndarray
            ):
                return graph.merge_elementwise([graph.merge_last_axis(matrix), graph.merge_all(operands[1:])])
            case ast.Binary("*" | "/") if (
                not (types[0].is_scalar and node.operator == "*") and not types[1].is_scalar
            ):
                pass
            case ast.Binary(operator) if operator != "\\":
                return graph.merge_elementwise(operands)
            case ast.Unary():
                return operands[0]
            case ast.Transpose():
                return operands[0].T if isinstance(operands[0], np.ndarray) else operands[0]
            case ast.Call(function) if signatures.is_elementwise(function, types):
                return graph.merge_elementwise(operands)
            case ast.Call(function) if (
                function in signatures.CONVERSION_FUNCTIONS and types[0].rank == node.type.rank
            ):
                return operands[0]
        return graph.merge_all(operands)

    def _apply_selecting_function(self, call: ast.Call, operands: list[TracedValue]) -> TracedValue | None:
        """Evaluate a function that selects elements or gives a size. None for any other."""
        if call.function in signatures.SIZE_FUNCTIONS:
            operand_type, shape = call.arguments[0].type, np.shape(operands[0].nodes)
            if len(shape) != operand_type.rank or not shape:
                return TracedValue()
            rows, columns = (1, shape[0]) if operand_type == ROW_VECTOR else (*shape, 1)[:2]
            count = int(np.prod(shape))
            size = shape[0] if operand_type.array_rank else count
            sizes = {
                "dims": np.array(shape),
                "num_elements": count,
                "size": size,
                "rows": rows,
                "cols": columns,
            }
            return TracedValue(NO_NODE, sizes[call.function])
        if call.function not in ("head", "tail", "segment", "row", "col", "block", "sub_col"):
            return None
        indices: list[Any]
        match call.function, [operand.require_data() for operand in operands[1:]]:
            case "head", [length]:
                indices = [slice(length)]
            case "tail", [length]:
                indices = [slice(-length, None if length else 0)]
            case "segment", [start, length]:
                indices = [slice(start - 1, start - 1 + length)]
            case "row", [row]:
                indices = [row - 1]
            case "col", [column]:
                indices = [slice(None), column - 1]
            case "sub_col", [start, column, length]:
                indices = [slice(start - 1, start - 1 + length), column - 1]
            case _, [row, column, row_count, column_count]:
                indices = [slice(row - 1, row - 1 + row_count), slice(column - 1, column - 1 + column_count)]
        return _index_value(operands[0], indices)

    def _run_function(self, call: ast.Call, operands: list[TracedValue]) -> TracedValue:
        if call.is_reduce_sum:
            length = TracedValue(NO_NODE, len(np.atleast_1d(operands[1].nodes)))
            operands = [operands[1], TracedValue(NO_NODE, 1), length, *operands[3:]]
        if not self.interpreter.can_enter_call(call):
            return TracedValue(self.graph.merge_all([operand.nodes for operand in operands]))
        caller = self.frame
        self.frame = caller and caller.callees.get(call)
        with self.interpreter.enter_call(call, None) as definition:
            self.variables.update(
                zip((argument.symbol for argument in definition.arguments), operands, strict=True)
            )
            try:
                self.interpreter.run_statements([definition.body])
            except JumpTaken:
                pass
            except UntraceableError:
                # Whatever the function does, its result depends on nothing but its arguments.
                if self.has_traced_terms(self.frame):
                    raise
                self.return_value = TracedValue(self.graph.merge_all([operand.nodes for operand in operands]))
        self.frame = caller
        return self.return_value

    @abstractmethod
    def has_traced_terms(self, frame: Frame | None) -> bool:
        """Return True if a frame, or one that it calls, holds terms that are being recorded."""


def to_numpy_index(indices: Sequence[Any], shape: Sequence[int]) -> tuple[Any, ...]:
    """Stan combines several index arrays as an outer product, where NumPy would pair them."""
    if not any(isinstance(index, np.ndarray) for index in indices) or len(indices) == 1:
        return tuple(indices)
    axes = [np.arange(size)[index] for index, size in zip(indices, shape, strict=False)]
    grids = iter(np.ix_(*(axis for axis in axes if axis.ndim)))
    return tuple(next(grids) if axis.ndim else axis for axis in axes)


def _index_value(value: TracedValue, indices: Sequence[Any]) -> TracedValue:
    def select(array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        selected = array[to_numpy_index(indices, array.shape)]
        return selected if selected.ndim else selected.item()

    return TracedValue(select(value.nodes), select(value.data))
