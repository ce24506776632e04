"""The tracing domain's rules for statements, and the record of each term's executions."""

from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from bbstan.analysis.dataflow.frames import DataFlow, Frame
from bbstan.analysis.interpreter import JumpTaken
from bbstan.analysis.terms.term import Form, Term
from bbstan.analysis.tracing.expressions import (
    TracedValue,
    TracingEvaluator,
    UntraceableError,
    to_numpy_index,
)
from bbstan.analysis.tracing.graph import NO_NODE, Nodes
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Node, Stmt
from bbstan.frontend.signatures import find_vectorized_arguments

Iteration = tuple[ast.Loop, int, int]
"""A loop, the number of the iteration from 0, and an identifier that is unique in the whole execution."""


@dataclass
class TermTrace:
    """The instances of a term: one for each execution in a loop, or else one for each element."""

    nodes: list[int] = field(default_factory=list)
    iterations: list[tuple[Iteration, ...]] = field(default_factory=list)
    """For each instance, the iterations that it lies in, outermost first."""
    is_vectorized: bool = False
    multipliers: list[Any] = field(default_factory=list)
    """For each execution, the product of its coefficients that are read from rows of data."""
    binomial_counts: list[list[Any]] = field(default_factory=list)
    """For each execution of a binomial density, its successes and trials."""


class TracingDomain(TracingEvaluator):
    """Executes the transformed parameters and the model block, and fills `traces`."""

    def __init__(self, flow: DataFlow, terms: Sequence[Term], by_cell: Collection[str] = ()) -> None:
        super().__init__(flow, by_cell)
        self.traces = {term: TermTrace() for term in terms}
        self._terms_by_statement: dict[tuple[Frame | None, Node], list[Term]] = {}
        for term in terms:
            self._terms_by_statement.setdefault((term.site.frame, term.site.statement), []).append(term)
        self._frames = {frame for term in terms for frame in term.site.frame.stack}
        self._iterations: tuple[Iteration, ...] = ()
        self._iteration_ids = count()
        self._uncertain_conditions: tuple[Nodes, ...] = ()
        """The enclosing conditions whose values are unknown. Both branches run, and assignments only add."""

    def run_program(self) -> None:
        for block in ("transformed parameters", "model"):
            self.interpreter.run_statements(self.flow.program.get_statements(block))

    def has_traced_terms(self, frame: Frame | None) -> bool:
        return frame in self._frames

    def join_stores(self, first: None, second: None) -> None:
        return None

    def execute_statement(self, statement: Stmt) -> None:
        for term in self._terms_by_statement.get((self.frame, statement), ()):
            self._record_term(term)
        match statement:
            case ast.Declare(_, _, value):
                shape = [self.evaluate_expression(size).require_data() for size in statement.symbol.shape]
                data = (
                    np.zeros(shape, dtype=np.intp) if shape and statement.symbol.type.base == "int" else None
                )
                self.variables[statement.symbol] = TracedValue(
                    np.zeros(shape, dtype=np.intp) if shape else NO_NODE, data
                )
                if value:
                    self._assign_value(
                        ast.Name(statement.name, symbol=statement.symbol),
                        self.evaluate_expression(value),
                        False,
                    )
            case ast.Assign(target, operator, value):
                result = self.evaluate_expression(
                    value if operator == "=" else ast.Binary(operator[:-1], target, value)
                )
                self._assign_value(target, result, is_weak=bool(self._uncertain_conditions))
            case ast.Tilde(value) | ast.TargetIncrement(value) | ast.CallStatement(value):
                # Only a function that holds terms of its own has an effect here.
                for node in value.walk() if len(self._frames) > 1 and self.frame else ():
                    if (
                        isinstance(node, ast.Call)
                        and self.frame
                        and self.frame.callees.get(node) in self._frames
                    ):
                        self.evaluate_expression(node)
            case ast.Return() | ast.Break() | ast.Continue():
                if self._uncertain_conditions:
                    raise UntraceableError
                if isinstance(statement, ast.Return):
                    self.return_value = (
                        self.evaluate_expression(statement.value) if statement.value else TracedValue()
                    )
                raise JumpTaken(statement)

    def _assign_value(self, target: Expr, value: TracedValue, is_weak: bool) -> None:
        if is_weak:
            previous = self.evaluate_expression(target)
            value = TracedValue(
                self.graph.merge_elementwise([previous.nodes, value.nodes, *self._uncertain_conditions])
            )
        target, subscripts = ast.split_subscripts(target)
        if not (isinstance(target, ast.Name) and target.symbol):
            raise UntraceableError
        variable = self.variables[target.symbol]
        if not isinstance(variable.nodes, np.ndarray):
            self.variables[target.symbol] = value
            return
        index = to_numpy_index(self.evaluate_subscripts(subscripts)[0], variable.nodes.shape)
        variable.nodes[index] = value.nodes
        if value.data is None:
            variable.data = None
        elif variable.data is not None:
            variable.data[index] = value.data

    def select_branch(self, statement: ast.If) -> bool | None:
        condition = self.evaluate_expression(statement.condition).data
        return None if condition is None else bool(condition)

    @contextmanager
    def enter_branches(self, statement: ast.If) -> Iterator[None]:
        outer_conditions = self._uncertain_conditions
        self._uncertain_conditions += (self.evaluate_expression(statement.condition).nodes,)
        try:
            yield
        finally:
            self._uncertain_conditions = outer_conditions

    def unroll_loop(self, loop: ast.Loop) -> Generator[None, None, None]:
        outer_iterations = self._iterations
        try:
            for number, value in enumerate(self._iter_loop_values(loop)):
                if not isinstance(loop, ast.While):
                    self.variables[loop.symbol] = value
                self._iterations = (*outer_iterations, (loop, number, next(self._iteration_ids)))
                yield
        finally:
            self._iterations = outer_iterations

    def _iter_loop_values(self, loop: ast.Loop) -> Iterable[TracedValue]:
        if isinstance(loop, ast.For):
            low, high = (self.evaluate_expression(end).require_data() for end in (loop.low, loop.high))
            yield from (TracedValue(NO_NODE, index) for index in range(low, high + 1))
        elif isinstance(loop, ast.While):
            while self.evaluate_expression(loop.condition).require_data():
                yield TracedValue()
        else:
            length = self.evaluate_expression(ast.Call("size", (loop.container,))).require_data()
            if loop.container.type.rank > 1 and not loop.container.type.array_rank:
                raise UntraceableError
            for index in range(1, length + 1):
                yield self.evaluate_expression(ast.Index(loop.container, (ast.IntLiteral(index),)))

    def _record_term(self, term: Term) -> None:
        if self._uncertain_conditions:
            raise UntraceableError  # The weighted program counts executions, so their number must be fixed.
        trace, graph = self.traces[term], self.graph
        operands, is_vectorized = self._evaluate_operands(term)
        scalings = [self.evaluate_expression(scaling.operand) for scaling in term.scalings]
        trace.multipliers.append(
            np.prod(
                [
                    value.data
                    for value, scaling in zip(scalings, term.scalings, strict=True)
                    if _is_multiplier(value, scaling.operator)
                ]
            )
            if scalings
            else 1
        )
        if term.binomial_arguments:
            trace.binomial_counts.append([operand.data for operand in operands[:2]])
        nodes = [value.nodes for value in [*operands, *scalings]]
        trace.is_vectorized = any(is_vectorized) and not term.site.loops
        if not trace.is_vectorized:
            instances = [graph.merge_all(nodes)]
        else:
            columns: list[Nodes] = []
            for operand, has_elements in zip(nodes, [*is_vectorized, *[False] * len(scalings)], strict=True):
                has_axis = has_elements and isinstance(operand, np.ndarray) and len(operand) > 0
                columns.append(
                    graph.merge_last_axis(np.reshape(operand, (np.shape(operand)[0], -1)))
                    if has_axis
                    else graph.merge_all([operand])
                )
            merged = graph.merge_elementwise(columns)
            trace.is_vectorized = isinstance(merged, np.ndarray)
            instances = np.atleast_1d(merged).tolist()
        trace.nodes += instances
        trace.iterations += [self._iterations] * len(instances)

    def _evaluate_operands(self, term: Term) -> tuple[list[TracedValue], list[bool]]:
        """Return a term's operands, and whether the first axis of each runs along the term's elements."""
        nodes = [argument.node for argument in term.arguments]
        if term.form is Form.DENSITY and term.call and not term.is_multinomial:
            is_vectorized = find_vectorized_arguments(term.call.family, [node.type for node in nodes])
            bounds = [
                node
                for node in term.node.children[1:]
                if isinstance(node, Expr) and term.node is not term.call
            ]
            nodes, is_vectorized = nodes + bounds, is_vectorized + [False] * len(bounds)
        elif term.form is Form.DOT_PRODUCT:
            is_vectorized = [True] * len(nodes)
        else:
            nodes, is_vectorized = [term.node], [term.form is Form.CONTAINER]
        return list(map(self.evaluate_expression, nodes)), is_vectorized


def _is_multiplier(value: TracedValue, operator: str) -> bool:
    return operator == "*" and value.data is not None and value.nodes != NO_NODE
