"""The row-dependence domain's rules for expressions, including calls of the program's own functions."""

from abc import ABC
from collections.abc import Sequence

from bbstan.analysis.dataflow import axes
from bbstan.analysis.dataflow.frames import ActiveLoop, DataFlow, Frame, Site
from bbstan.analysis.dataflow.store import AbstractStore
from bbstan.analysis.dataflow.values import (
    CONSTANT,
    DATA_SUMMARY,
    MANY_ROWS,
    WEIGHTS,
    AbstractValue,
    DensityCall,
    RowRef,
    Selection,
    add_control_dependence,
    combine_arbitrarily,
    combine_elementwise,
    find_variate_refs,
    join_values,
)
from bbstan.analysis.interpreter import Domain, Interpreter
from bbstan.analysis.refusals import create_refusal
from bbstan.frontend import ast, signatures
from bbstan.frontend.ast import Expr, Stmt, Symbol
from bbstan.frontend.printer import format_expression
from bbstan.frontend.rewriting import build_expression, create_variable
from bbstan.frontend.types import INT, INT_ARRAY

_REFS_PER_STEP = 20
"""An expression with this many dependences costs about one more step of the interpreter's budget."""


class ExpressionDomain(Domain[AbstractStore], ABC):
    """Evaluates expressions, and records their values in `flow`. `statements.RowDomain` completes it."""

    def __init__(self, flow: DataFlow) -> None:
        self.flow, self.frame = flow, flow.main
        self.interpreter = Interpreter(self)
        self.store = AbstractStore()
        self.block = "data"
        self.loops: tuple[ActiveLoop, ...] = ()
        self.control = CONSTANT
        """What determines whether, and how often, the present statement runs."""
        self.return_values: list[tuple[AbstractValue, AbstractValue]] = []
        """The value and the control of each `return` that the present function has executed."""

    def create_site(self, statement: Stmt | ast.Call, expression: Expr) -> Site:
        return Site(statement, expression, self.frame, self.block, self.loops, self.control)

    def register_data(self, symbol: Symbol) -> AbstractValue:
        """Make a variable a source of rows, and return its value."""
        name, sizes = symbol.name, self.flow.sizes
        sizes.register_variable(symbol)
        if symbol.type.is_scalar:
            counted_rows = RowRef(name, "data", 0) if symbol.type == INT else None
            return AbstractValue(scalars=frozenset([name]), counted_rows=counted_rows)
        return AbstractValue(
            frozenset([RowRef(name, "data", sizes.get_row_axis(symbol) if symbol.shape else MANY_ROWS)])
        )

    def read_variable(self, symbol: Symbol) -> AbstractValue:
        if symbol in self.flow.constants:
            return self.flow.constants[symbol]
        value = self.store.read_variable(symbol)
        if symbol.name in self.flow.derived_outcomes and not self.frame.caller and symbol.type.rank:
            value = self.register_data(symbol)._replace(parameters=value.parameters)
        if value.parameters and symbol.shape:
            return value._replace(
                extents=value.extents.union(*(size.variable_names for size in symbol.shape))
            )
        return value

    def evaluate_expression(self, expression: Expr) -> AbstractValue:
        value = self.frame.values[expression] = self._compute_value(expression)
        self.interpreter.count_steps(expression, 1 + len(value.reads) // _REFS_PER_STEP)
        return value

    def _compute_value(self, expression: Expr) -> AbstractValue:
        match expression:
            case ast.Name(symbol=symbol):
                return self.read_variable(symbol) if symbol else CONSTANT
            case ast.IntLiteral() | ast.RealLiteral():
                return CONSTANT
            case ast.Index(base, subscripts):
                base_value = self.evaluate_expression(base)
                selections, subscript_values = self.evaluate_subscripts(subscripts)
                return join_values([axes.select_elements(base_value, selections), *subscript_values])
            case ast.Truncated(density, lower, upper):
                values = list(map(self.evaluate_expression, density.arguments))
                bounds = [self.evaluate_expression(bound) for bound in (lower, upper) if bound]
                return self._evaluate_density(density, values, bounds)
        values = [self.evaluate_expression(child) for child in expression.children if isinstance(child, Expr)]
        match expression:
            case ast.Binary(operator, left, right):
                return axes.apply_operator(operator, left.type, right.type, values)
            case ast.Unary():
                return combine_elementwise(values)
            case ast.Transpose(operand):
                return axes.transpose_value(values[0], operand.type)
            case ast.Conditional():
                return add_control_dependence(join_values(values[1:]), values[0].as_index())
            case ast.Call():
                return self._evaluate_call(expression, values)
            case ast.RowLiteral() | ast.ArrayLiteral():
                return join_values(value.map_axes({0: 1, 1: 2, 2: 3}) for value in values)
            case ast.Member():
                return values[0].map_axes({})
        return combine_arbitrarily(values)

    def evaluate_subscripts(
        self, subscripts: Sequence[Expr]
    ) -> tuple[list[Selection | None], list[AbstractValue]]:
        """Return each subscript's selection (None for `:` and `1:n`), and the dependences of the subscripts."""
        selections: list[Selection | None] = []
        values, axis = [], 0
        for subscript in subscripts:
            if isinstance(subscript, ast.Slice):
                values += [
                    self.evaluate_expression(end).as_index() for end in (subscript.low, subscript.high) if end
                ]
            else:
                values.append(self.evaluate_expression(subscript).as_index().map_axes({0: axis}))
            match subscript:
                case ast.Slice(None | ast.IntLiteral(1)):
                    selections.append(None)
                case _:
                    selections.append(self._select_by_subscript(subscript))
            axis += bool(subscript.type.array_rank)
        return selections, values

    def _check_repeatable(self, expression: Expr) -> None:
        """The weighted program evaluates a selection a second time, so it must have no side effect."""
        for node in expression.walk():
            if isinstance(node, ast.Call) and node.function.endswith(("_rng", "_lp")):
                raise create_refusal(
                    self.flow.program, node, "store this subscript in a variable before using it."
                )

    def _select_by_subscript(self, subscript: Expr) -> Selection:
        self._check_repeatable(subscript)
        return Selection.from_subscript(subscript, self.frame.call)

    def _select_by_function(self, function: str, *arguments: Expr) -> Selection:
        template = ast.Call(function, arguments)
        self._check_repeatable(template)
        return Selection.from_template(template, self.frame.call, is_single=False)

    def flatten_value(self, value: AbstractValue, operand: Expr) -> AbstractValue:
        if operand.type.rank != 1:
            self._check_repeatable(operand)
        return axes.flatten_value(value, operand, self.frame.call)

    def _evaluate_call(self, call: ast.Call, values: list[AbstractValue]) -> AbstractValue:
        function, argument_types = call.function, [argument.type for argument in call.arguments]
        if call.suffix:
            return self._evaluate_density(call, values) if values else CONSTANT
        if call.is_reduce_sum:
            return self._run_function(call, [values[1], CONSTANT, CONSTANT, *values[3:]])
        if call.definition or (call.overloads and function.endswith("_lp")):
            return self._run_function(call, values)
        if function in ("target", "get_lp"):
            raise create_refusal(
                self.flow.program, call, "the program reads `target()`, which weights would change."
            )
        if function in signatures.SIZE_FUNCTIONS and values:
            return axes.measure_size(function, argument_types[0], values[0])
        if signatures.is_elementwise(function, argument_types):
            return combine_elementwise(values)
        if (function, len(values)) == ("transpose", 1):
            return axes.transpose_value(values[0], argument_types[0])
        if function in ("to_vector", "to_row_vector", "to_array_1d") and len(values) == 1:
            return self.flatten_value(values[0], call.arguments[0])
        if values and (selections := self._get_function_selections(call, values[0])):
            return join_values(
                [axes.select_elements(values[0], selections), *map(AbstractValue.as_index, values[1:])]
            )
        return axes.apply_builtin(call, values)

    def _get_function_selections(
        self, call: ast.Call, operand_value: AbstractValue
    ) -> list[Selection | None]:
        """Return the subscripts that are equivalent to a function such as `segment`, or none for other functions."""
        match call.function, call.arguments:
            case "head", (_, _):
                return [None]
            case "row", (_, row):
                return [self._select_by_subscript(row)]
            case "col", (_, column):
                return [None, self._select_by_subscript(column)]
            case "segment", (_, start, length):
                return [self._select_by_function("segment", WEIGHTS, start, length)]
            case "sub_col", (_, start, column, length):
                return [
                    self._select_by_function("segment", WEIGHTS, start, length),
                    self._select_by_subscript(column),
                ]
            case ("tail", (operand, _)) | ("reverse", (operand,)):
                # These count from the end, so the weights must first be cut to the operand's length.
                is_exact = all(ref.is_exact for ref in operand_value.reads)
                weights = (
                    WEIGHTS if is_exact else build_expression("head($w, size($x))", w=WEIGHTS, x=operand)
                )
                return [self._select_by_function(call.function, weights, *call.arguments[1:])]
        return []

    def _evaluate_density(
        self, call: ast.Call, values: Sequence[AbstractValue], bounds: Sequence[AbstractValue] = ()
    ) -> AbstractValue:
        variates, density = _describe_density(call, values[0])
        operands = [value._replace(variates=frozenset(), densities=frozenset()) for value in values]
        operands[0] = operands[0]._replace(variates=variates, densities=frozenset([density]))
        if call.definition:
            body_value = self._run_function(call, values)
            inner_variates = AbstractValue(variates=frozenset() if variates else body_value.variates)
            return join_values([*operands, *bounds, inner_variates]).map_axes({}, is_summary=False)
        is_vectorized = signatures.find_vectorized_arguments(
            call.family, [item.type for item in call.arguments]
        )
        operands = [
            operand.map_axes({0: 0} if has_term_axis else {}, is_summary=False)
            for operand, has_term_axis in zip(operands, is_vectorized, strict=True)
        ]
        pointwise = self.frame.pointwise[call] = join_values([*operands, *bounds])
        return pointwise.map_axes({}, is_summary=False)

    def _run_function(self, call: ast.Call, arguments: Sequence[AbstractValue]) -> AbstractValue:
        """Run one of the program's functions in a new frame. A recursive call may combine its arguments in any way."""
        program, adds_to_target = self.flow.program, call.function.endswith("_lp")
        if len(call.best_overloads) > 1:
            function = call.best_overloads[0]
            raise create_refusal(program, function, f"cannot tell which `{function.name}` the program calls.")
        if not self.interpreter.can_enter_call(call):
            if adds_to_target:
                raise create_refusal(
                    program, call, f"cannot follow what `{call.function}` adds to the target."
                )
            return combine_arbitrarily(arguments)
        if adds_to_target:
            self.frame.increments[call] = self.create_site(call, call)

        caller, caller_return_values = self.frame, self.return_values
        self.frame = caller.callees[call] = Frame(call, caller, len(self.loops))
        return_values = self.return_values = []
        with self.interpreter.enter_call(call, AbstractStore()) as definition:
            for argument, value in zip(definition.arguments, arguments, strict=True):
                self.store = self.store.write_variable(argument.symbol, value)
            self.interpreter.run_statements([definition.body])
        self.frame, self.return_values = caller, caller_return_values

        conditions = join_values(control for _, control in return_values)
        conditions = conditions._replace(reads=conditions.reads - self.control.reads)
        result = add_control_dependence(join_values(value for value, _ in return_values), conditions)
        result = result.invalidate_selections(lambda selection: selection.call is call)
        return result.as_summary() if definition.return_type.type.is_scalar else result

    def select_source_rows(self, symbol: Symbol) -> Selection:
        """Return the selection of the rows from which a variable was gathered. Assigning to it invalidates that."""
        source_rows = create_variable(self.flow.get_source_rows_name(symbol), INT_ARRAY)
        selection = Selection.from_subscript(source_rows, None)
        return Selection(selection.key, frozenset([symbol]), None, False, selection.template)


def _describe_density(call: ast.Call, variate: AbstractValue) -> tuple[frozenset[RowRef], DensityCall]:
    """Return the rows whose probability a distribution function gives, and the record of the call."""
    refs, is_cdf = find_variate_refs(variate), call.suffix.endswith("cdf")
    if is_cdf:
        is_data = not variate.parameters and any(ref.axis != DATA_SUMMARY for ref in variate.reads)
        refs = frozenset(ref._replace(role="cdf") for ref in refs if is_data)
    argument_keys = tuple(map(format_expression, call.arguments[1:]))
    density = DensityCall(call.family, is_cdf, call.suffix.endswith("mf"), "literal", argument_keys)
    if refs:
        density = density._replace(variate="rows")
    elif variate.parameters:
        density = density._replace(variate="parameter")
    elif variate.scalars or variate.extents:
        density = density._replace(variate="scalar")
    return refs, density
