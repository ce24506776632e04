"""Summaries of simulated rows, such as `mean(y_rep)`.

Two copies of a row would each draw a random value, but a row of weight 2 counts one value twice. So the simulation
would add a variance proportional to the sum of the squared weights, where it should be their sum. To correct that,
every row is simulated twice, and the two simulations divide its weight in the shares `s` and `1 - s`:

    real m = mean(y_rep);      real m = s * weighted_mean(y_rep, w) + (1 - s) * weighted_mean(second_y_rep, w);

`WeightInputs.simulation_share` chooses `s` for each draw. The translation marks the reductions and accumulations,
and `add_second_simulation` then duplicates the statements that simulate.
"""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from typing import Any

from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Node, Stmt, Symbol, has_rng_call
from bbstan.frontend.rewriting import build_expression, replace_nodes, rewrite_nodes
from bbstan.frontend.types import REAL_ARRAY
from bbstan.transforms.outputs.state import State
from bbstan.transforms.outputs.values import REAL_BASES, Trait, TypedCall, Value

_MARKER = "average of both simulations"
"""The function of the call that marks a reduction. It is never printed."""

_VariableKey = Symbol | str
"""A variable of the program by its symbol, or a generated one by its name."""


def is_in_row_loop(state: State) -> bool:
    """Return True if a random number that is drawn here belongs to one row."""
    return any(map(state.get_iteration_row, state.loops))


def mark_simulated_reduction(state: State, value: Value) -> Value:
    """Mark a new summary of simulated rows. Within a function that is left to the call."""
    if Trait.SIMULATED in value.traits and value.type.is_scalar and not state.interpreter.loops:
        value = replace(value, traits=value.traits & ~Trait.SIMULATED)
    if Trait.REDUCES_SIMULATED not in value.traits or state.interpreter.calls:
        return value
    value, real = replace(value, traits=value.traits & ~Trait.REDUCES_SIMULATED), value.to_real()
    is_averageable = real.type.base in REAL_BASES and (not real.type.array_rank or real.type == REAL_ARRAY)
    if value.axes or not is_averageable or Trait.SINGLE_SIMULATION in value.traits:
        return value.add_traits(Trait.SINGLE_SIMULATION)
    marked = TypedCall(_MARKER, (real.expression,), return_type=real.type)
    state.has_second_simulation = True
    if value.count:
        return replace(value, count=replace(value.count, expression=marked))
    return replace(value, expression=marked)


def share_weight(state: State, weight: Expr) -> Expr:
    """Return the part of a row's weight that an accumulation gives to the first simulation."""
    state.has_second_simulation = True
    return ast.Binary("*", state.inputs.simulation_share, weight)


def add_second_simulation(state: State, statements: Sequence[Stmt]) -> tuple[Stmt, ...]:
    """Return translated statements with a second copy of each simulated variable, and the marks expanded."""
    return _Duplication(state, statements).rewrite_statements()


class _Duplication:
    def __init__(self, state: State, statements: Sequence[Stmt]) -> None:
        self.prefix, self.share, self.statements = (
            state.inputs.prefix,
            state.inputs.simulation_share,
            statements,
        )
        self.variables: set[_VariableKey] = set(state.simulated_symbols)
        """The variables that get a second copy."""
        variable_count = -1
        while variable_count < len(self.variables):
            variable_count = len(self.variables)
            self.duplicated = list(self._iter_duplicated(statements))
            for node in (node for statement in self.duplicated for node in statement.walk()):
                if not self._is_shared_accumulation(node):
                    self.variables |= self._find_targets(node)

    def _get_key(self, node: Any) -> _VariableKey:
        return node.name if node.name.startswith(self.prefix) else node.symbol

    def _find_targets(self, node: Node) -> Set[_VariableKey]:
        if isinstance(node, ast.Declare):
            return {self._get_key(node)}
        if not isinstance(node, ast.Assign):
            return set()
        targets = node.target.elements if isinstance(node.target, ast.TupleLiteral) else [node.target]
        return {self._get_key(ast.get_root_name(target)) for target in targets}

    def _is_shared_accumulation(self, node: Node) -> bool:
        return isinstance(node, ast.Assign) and self.share.symbol in node.value.symbols

    def _reads_simulation(self, node: Node) -> bool:
        """Return True if the expression reads a duplicated variable outside a marked reduction."""
        if isinstance(node, ast.Name):
            return self._get_key(node) in self.variables
        is_marked = isinstance(node, ast.Call) and node.function == _MARKER
        return not is_marked and any(map(self._reads_simulation, node.children))

    def _iter_duplicated(self, statements: Sequence[Node]) -> Iterator[Node]:
        """Yield the outermost statements that the second simulation must repeat."""
        for statement in statements:
            children = [child for child in statement.children if isinstance(child, Stmt)]
            if self._must_repeat(statement, children):
                yield statement
            else:
                yield from self._iter_duplicated(children)

    def _must_repeat(self, statement: Node, children: Sequence[Node]) -> bool:
        if isinstance(statement, ast.Declare | ast.Assign):
            if self._is_shared_accumulation(statement) or self._find_targets(statement) & self.variables:
                return True
            # An integer that is computed from a simulated one may be its size or subscript.
            is_integer = any(
                isinstance(key, Symbol) and key.type.base == "int" for key in self._find_targets(statement)
            )
            return is_integer and any(map(self._reads_simulation, statement.children))
        repeated = list(self._iter_duplicated(children))
        if not repeated and not any(map(_has_jump, children)):
            return False
        if isinstance(statement, ast.For | ast.ForEach | ast.While) and any(map(_has_jump, repeated)):
            return True
        headers = [child for child in statement.children if isinstance(child, Expr)]
        return any(has_rng_call(header) or self._reads_simulation(header) for header in headers)

    def _rename_variables(self, root: Node) -> Any:
        def rename_node(_: Node, node: Any) -> Any:
            if isinstance(node, ast.Name | ast.Declare) and self._get_key(node) in self.variables:
                return replace(node, name=f"{self.prefix}second_{node.name}")
            return node

        return rewrite_nodes([root], rename_node)[0]

    def _replace_share(self, root: Node, share: Expr) -> Node:
        """Put `share` in the shared accumulations. One whose total has a second copy takes the whole weight."""
        replacements = {}
        for node in root.walk():
            if self._is_shared_accumulation(node):
                has_copy = self._find_targets(node) & self.variables
                replacements[node] = replace_nodes(
                    [node], {self.share: ast.IntLiteral(1) if has_copy else share}
                )
        return replace_nodes([root], replacements)[0]

    def rewrite_statements(self) -> tuple[Stmt, ...]:
        other_share = build_expression("1 - $share", share=self.share)
        copies = {
            statement: [
                self._replace_share(statement, self.share),
                self._rename_variables(self._replace_share(statement, other_share)),
            ]
            for statement in self.duplicated
        }

        def expand_marker(_: Node, node: Any) -> Any:
            if not isinstance(node, ast.Call) or node.function != _MARKER:
                return node
            template = "$share * $first + $other * $second"
            if node.type == REAL_ARRAY:
                template = "to_array_1d($share * to_vector($first) + $other * to_vector($second))"
            (first,) = node.arguments
            return build_expression(
                template,
                share=self.share,
                other=other_share,
                first=first,
                second=self._rename_variables(first),
            )

        return rewrite_nodes(replace_nodes(self.statements, copies), expand_marker)


def _has_jump(statement: Node) -> bool:
    """Return True for a statement with a `break` or `continue` that belongs to a loop around it."""
    if isinstance(statement, ast.For | ast.ForEach | ast.While):
        return False
    return isinstance(statement, ast.Break | ast.Continue) or any(map(_has_jump, statement.children))
