"""Calls of the program's own functions. One that summarises observations is copied, with weights as arguments."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Node, Symbol
from bbstan.frontend.rewriting import create_type_spec, refer_to_symbol, rewrite_expression, rewrite_nodes
from bbstan.frontend.signatures import normalize_density_name
from bbstan.frontend.types import MATRIX, REAL, VECTOR, Type, to_real_type
from bbstan.transforms.outputs.inputs import WEIGHT_SCOPE
from bbstan.transforms.outputs.simulation import is_in_row_loop
from bbstan.transforms.outputs.stan_functions import bind_argument, define_function
from bbstan.transforms.outputs.state import Frame, State, Variable
from bbstan.transforms.outputs.values import (
    ANY_PARAMETER,
    UNTRACED,
    Row,
    RowAxis,
    Trait,
    TypedCall,
    Value,
    compute_key,
    derive_value,
    get_expressions,
    join_values,
)


def translate_user_call(
    state: State, node: ast.Call, function: ast.FunctionDefinition, arguments: Sequence[Value]
) -> Value:
    arguments = [
        argument.convert_to(formal.symbol.type)
        for formal, argument in zip(function.arguments, arguments, strict=True)
    ]
    expression = TypedCall(node.function, get_expressions(arguments), return_type=function.return_type.type)
    call = derive_value(expression, arguments)
    simulated = Trait.SIMULATED if node.function.endswith("_rng") and is_in_row_loop(state) else Trait.NONE
    if not any(argument.axes or argument.count for argument in arguments):
        return call.add_traits(simulated)
    if not state.interpreter.can_enter_call(node):
        return state.mark_unweightable(call, node, "is recursive or too deeply nested to analyse")
    return _Specialisation(state, node, function, arguments).create_result(call).add_traits(simulated)


class _Specialisation:
    """The translation of a function's body for one call."""

    def __init__(
        self, state: State, node: ast.Call, function: ast.FunctionDefinition, arguments: Sequence[Value]
    ) -> None:
        self.state, self.node, self.function = state, node, function
        self.bindings = list(zip(function.arguments, get_expressions(arguments), strict=True))
        """The formal and actual arguments, followed by those that pass weights and weighted counts."""
        self.actuals = {formal.symbol: actual for formal, actual in self.bindings}
        self.extra_arguments: dict[tuple[Type, str], ast.Name] = {}
        self.caller_axes: dict[Expr | None, RowAxis] = {}
        """The caller's axis for each extra argument that passes weights."""
        store = {
            formal.symbol: Variable(
                formal.symbol, self._import_value(formal.symbol, argument), is_constant=True
            )
            for formal, argument in zip(function.arguments, arguments, strict=True)
        }
        self.frame = Frame("functions", loop_offset=len(state.interpreter.loops))
        caller_frame, state.frame = state.frame, self.frame
        with state.interpreter.enter_call(node, store):
            state.interpreter.run_statements([function.body])
        state.frame = caller_frame

    # From the caller to the function

    def _add_argument(self, formal_type: Type, actual: Expr) -> ast.Name:
        key = (formal_type, compute_key(actual))
        if key not in self.extra_arguments:
            name = f"{self.state.inputs.prefix}argument_{len(self.extra_arguments) + 1}"
            symbol = Symbol(name, formal_type, WEIGHT_SCOPE)
            self.extra_arguments[key], self.actuals[symbol] = refer_to_symbol(symbol), actual
            self.bindings.append(bind_argument(name, actual, formal_type))
        return self.extra_arguments[key]

    def _import_axis(self, axis: RowAxis) -> RowAxis:
        if axis.weights is None:
            return axis
        weights = next((name for name, other in self.caller_axes.items() if other.key == axis.key), None)
        weights = weights or self._add_argument(MATRIX if axis.is_per_element else VECTOR, axis.weights)
        self.caller_axes[weights] = axis
        total = axis.total and self._add_argument(REAL, axis.total)
        return RowAxis(weights, total=total, is_per_element=axis.is_per_element)

    def _import_value(self, formal: Symbol, argument: Value) -> Value:
        count = argument.count
        return Value(
            refer_to_symbol(formal),
            count=count
            and replace(count, expression=self._add_argument(to_real_type(formal.type), count.expression)),
            axes={dimension: self._import_axis(axis) for dimension, axis in argument.axes.items()},
            length_of=argument.length_of and self._import_axis(argument.length_of),
            loops=argument.loops,
            is_position=argument.is_position,
            reads=argument.reads & {ANY_PARAMETER},
            traits=argument.traits,
            sources=argument.sources,
        )

    # From the function to the caller

    def create_result(self, call: Value) -> Value:
        """Return the value of the call. `call` is the unweighted call, with the dependencies of its arguments."""
        if not self.frame.returns:
            return call
        returned = reduce(join_values, self.frame.returns.values())
        rows = {self._export_row(row) for row in returned.rows}
        for row in rows:
            self.state.record_row(row)
        count = returned.count
        if count:
            real_type = create_type_spec(to_real_type(call.type))
            body = self._rewrite_body(lambda value: value.to_real().expression)
            count = replace(count, expression=self._define_copy("count", real_type, body))
        expression, body = call.expression, self._rewrite_body(lambda value: value.expression)
        if self.state.uses_generated_names(body):
            expression = self._define_copy("value", self.function.return_type, body)
        return replace(
            call,
            expression=expression,
            axes={dimension: self._export_axis(dimension, axis) for dimension, axis in returned.axes.items()},
            rows=call.rows | rows,
            count=count,
            length_of=returned.length_of and self.caller_axes.get(returned.length_of.weights),
            traits=returned.traits,
            sources=returned.sources | {source for source in call.sources if source.loops},
            failure=call.failure or returned.failure,
        )

    def _export_expression(self, expression: Expr | None) -> Expr | None:
        """Substitute the actual arguments for the formal ones. Return None if the expression reads a local."""
        if expression is None or not expression.symbols <= self.actuals.keys():
            return None
        return rewrite_expression(
            expression,
            lambda node, rebuilt: (
                self.actuals[node.symbol] if isinstance(node, ast.Name) and node.symbol else rebuilt
            ),
        )

    def _export_axis(self, dimension: int, axis: RowAxis) -> RowAxis:
        if axis.weights in self.caller_axes:
            return self.caller_axes[axis.weights]
        if not axis.has_weight_vector:
            return UNTRACED
        if weights := self._export_expression(axis.weights):
            return RowAxis(weights, is_subset=axis.is_subset)
        # The function selects rows by its local variables, so a further copy returns their weights.
        returned_values = self.frame.returns.values()
        if self.function.name.endswith("_rng") or any(
            dimension not in value.axes for value in returned_values
        ):
            return UNTRACED
        body = self._rewrite_body(lambda value: value.axes[dimension].weights)
        return RowAxis(
            self._define_copy(f"weights{dimension}", create_type_spec(VECTOR), body), is_subset=True
        )

    def _export_row(self, row: Row) -> Row:
        index = self._export_expression(row.index)
        if index is None:
            return Row(row.loops)
        axis = self.caller_axes.get(row.axis.weights) or RowAxis(self._export_expression(row.axis.weights))
        return Row(row.loops, axis, index)

    def _rewrite_body(self, get_result: Callable[[Value], Expr | None]) -> ast.Stmt:
        """Return the translated body, in which each `return` gives `get_result` of its abstract value."""
        for statement, value in self.frame.returns.items():
            self.frame.replacements[statement] = ast.Return(get_result(value))
        (body,) = self.frame.rewrite_statements([self.function.body])
        return body

    def _define_copy(self, purpose: str, return_type: ast.TypeSpec, body: ast.Stmt) -> Expr:
        """Add a copy of the function with this body, and return the call of it."""
        suffix = next((suffix for suffix in ("_rng", "_lp") if self.function.name.endswith(suffix)), "")
        name = self.state.create_name(
            f"{self.function.name}_{purpose}{suffix}", self.node, return_type.type
        ).name
        statements = rewrite_nodes(
            body.statements if isinstance(body, ast.Block) else [body], _normalise_density
        )
        return define_function(self.state, name, return_type, self.bindings, statements)


def _normalise_density(_: Node, node: Any) -> Node:
    """Replace `_lupdf` by `_lpdf`. Stan allows the former only within a density, and a copy is not one."""
    if isinstance(node, ast.Call) and node.suffix:
        return replace(node, function=normalize_density_name(node.function))
    if isinstance(node, ast.Name) and node.symbol is None:
        return ast.Name(normalize_density_name(node.name))
    return node
