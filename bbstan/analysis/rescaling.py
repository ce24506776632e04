"""Find the statistics by which a model centres or scales, and the outputs that repeat them to transform back.

    transformed data { vector[N] z = (x - mean(x)) / sd(x); }
    generated quantities { real slope = slope_z / sd(x); real per_sd = slope * sd(x); }

`z` is fixed under the bootstrap, so `slope_z` is in units of the full data's sd, and only that sd converts it to
`slope`. The second `sd(x)` multiplies a value in natural units, so it is an ordinary summary and is weighted.

The program is interpreted twice. The first run ends with the model block, and collects the rescalings that reach the
likelihood. The second ends with generated quantities. There each statistic is pending until it is combined with a
value that depends on a parameter, and that operation decides whether it is a back-transform.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from bbstan.analysis.interpreter import Domain, Interpreter
from bbstan.analysis.use_def import find_defined_symbols, find_target_symbols
from bbstan.frontend import Program, ast
from bbstan.frontend.ast import Expr, Node, Stmt, Symbol
from bbstan.frontend.signatures import ELEMENTWISE_FUNCTIONS, SIZE_FUNCTIONS, split_names

Site = tuple[Node, ...]
"""The calls that lead to a node, outermost first, and then the node."""

_STATISTIC_KINDS = {"sum": "mean", "dot_self": "mean", "variance": "sd"} | {
    name: name for name in ("mean", "sd", "min", "max", "quantile")
}
_SQUARES = split_names("square dot_self pow ^ .^")
_PRODUCTS = split_names("* .* dot_product diag_pre_multiply diag_post_multiply quad_form_diag")
_QUOTIENTS = ("/", "./")
_SUMS = ("+", "-")
_MAX_CALL_DEPTH = 5
"""Every call is interpreted anew, so the cost is exponential in this depth."""


@dataclass(frozen=True)
class RescalingAnalysis:
    """Where a program computes statistics of the data that must not follow the weights."""

    model_statistics: Set[Node] = field(default_factory=set)
    """The centring and scaling statistics that the model block itself computes."""
    back_transforms: Set[Site] = field(default_factory=set)
    """The statistics in the outputs that must keep their full-data values."""
    conflicts: Set[Site] = field(default_factory=set)
    """The operations that need a weighted statistic, but read it from a variable that holds a back-transform."""


def analyse_rescaling(program: Program, fixed_symbols: Set[Symbol]) -> RescalingAnalysis:
    """Find the back-transforms. `fixed_symbols` are the transformed data and parameters that the model reads."""
    rescalings = _RescalingDomain(program, fixed_symbols, set(), "model").likelihood_rescalings
    if not rescalings:
        return RescalingAnalysis()
    outputs = _RescalingDomain(program, fixed_symbols, rescalings, "generated quantities")
    return RescalingAnalysis(
        {rescaling.use.site[0] for rescaling in rescalings} & set(program.iter_nodes("model")),
        outputs.back_transforms,
        {operation for site, operation in outputs.weighted_uses if site in outputs.back_transforms},
    )


class _Statistic(NamedTuple):
    kind: str
    data: frozenset[Symbol]
    functions: frozenset[str]
    """The elementwise functions applied to the data first, so that `mean(log(x))` differs from `mean(x)`."""


class _StatisticUse(NamedTuple):
    """An occurrence of a statistic within a value."""

    statistic: _Statistic
    site: Site
    is_total: bool = False
    """True for a sum that has not been divided. In the model that is a term, as in `-rate * sum(t)`."""
    is_divisor: bool = False
    is_from_earlier_statement: bool = False


class _Rescaling(NamedTuple):
    """A statistic by which the model centres or scales."""

    use: _StatisticUse
    is_scale: bool
    parameters: frozenset[Symbol]
    """The parameters that it is applied to. Empty if it is applied to the data, which affects all parameters."""


class _Value(NamedTuple):
    """The abstract value: what an expression was computed from."""

    data: frozenset[Symbol] = frozenset()
    functions: frozenset[str] = frozenset()
    parameters: frozenset[Symbol] = frozenset()
    rescalings: frozenset[_Rescaling] = frozenset()
    pending: frozenset[_StatisticUse] = frozenset()
    """The statistics that have not been combined with a value in the model's units yet."""
    applied: frozenset[_StatisticUse] = frozenset()
    """The statistics that have converted it to natural units."""


_Store = Mapping[Symbol, _Value]


def _join_values(values: Iterable[_Value]) -> _Value:
    return _Value(*(frozenset().union(*field_values) for field_values in zip(*values, strict=True)))


class _RescalingDomain(Domain[_Store]):
    """One run through transformed data, transformed parameters and `last_block`."""

    def __init__(
        self, program: Program, fixed_symbols: Set[Symbol], model_rescalings: Set[_Rescaling], last_block: str
    ) -> None:
        self.fixed_symbols, self.model_rescalings = fixed_symbols, model_rescalings
        self.likelihood_rescalings: set[_Rescaling] = set()
        self.back_transforms: set[Site] = set()
        self.weighted_uses: set[tuple[Site, Site]] = set()
        """Each statistic that must follow the weights, with the operation that requires it."""
        self.is_fixed = True
        """True if the present statement computes something that does not follow the weights."""
        self.targets: set[Symbol] = set()
        self.returned_values: list[_Value] = []
        data, parameters = (
            [node.symbol for node in program.get_declarations(block)] for block in ("data", "parameters")
        )
        self.store = {
            **{symbol: _Value(data=frozenset([symbol])) for symbol in data if symbol.shape},
            **{symbol: _Value(parameters=frozenset([symbol])) for symbol in parameters},
        }
        self.interpreter = Interpreter(self)
        for self.block in ("transformed data", "transformed parameters", last_block):
            self.interpreter.run_statements(program.get_statements(self.block))

    def join_stores(self, first: _Store, second: _Store) -> _Store:
        return {
            symbol: value if second.get(symbol, value) is value else _join_values([value, second[symbol]])
            for symbol, value in first.items()
        }

    def begin_iteration(self, loop: ast.Loop) -> None:
        if isinstance(loop, ast.ForEach):
            self.store = {**self.store, loop.symbol: self._evaluate_expression(loop.container)}

    def end_iteration(self, loop: ast.Loop) -> _Store:
        """Carry nothing over, so that the body runs once. A second run would see `m += x[n] / N` as centring `x`."""
        return {}

    def exit_loop(self, loop: ast.Loop, entry_store: _Store) -> None:
        """Keep the store of the body's end."""

    def execute_statement(self, statement: Stmt) -> None:
        match statement:
            case ast.Declare(_, _, None):
                self.store = {**self.store, statement.symbol: _Value()}
            case ast.Declare(_, _, Expr() as value) | ast.Assign(_, _, value):
                self._assign_value(statement, value)
            case ast.Return(Expr() as value):
                self.returned_values.append(self._evaluate_expression(value))
            case ast.Tilde(value) | ast.TargetIncrement(value) | ast.CallStatement(value):
                self.is_fixed |= self.block == "model"
                term = self._evaluate_expression(value.density if isinstance(value, ast.Truncated) else value)
                if term.data:  # The scale of a prior does not change a parameter's meaning.
                    self.likelihood_rescalings |= term.rescalings

    def _assign_value(self, statement: Stmt, expression: Expr) -> None:
        targets = self.targets = find_defined_symbols(statement)
        if not self.interpreter.calls:
            is_output = self.block != "model" and targets.isdisjoint(self.fixed_symbols)
            self.is_fixed = not is_output
        value = self._evaluate_expression(expression)
        if isinstance(statement, ast.Assign):
            if statement.operator != "=":
                operands = [self._evaluate_expression(statement.target), value]
                value = self._combine_operands(statement, statement.operator[:-1], operands)
            if value.data and _is_sum_over_rows(statement):
                value = self._create_statistic(statement, "mean", value)
            if not isinstance(statement.target, ast.Name):
                value = _join_values([value, *(self.store.get(symbol, _Value()) for symbol in targets)])
        self.store = {**self.store, **dict.fromkeys(targets, value)}

    def _evaluate_expression(self, node: Node) -> _Value:
        self.interpreter.count_steps(node)
        if isinstance(node, ast.Name):
            value = self.store.get(node.symbol, _Value()) if node.symbol else _Value()
            if node.symbol in self.targets:
                return value
            applied = frozenset(use._replace(is_from_earlier_statement=True) for use in value.applied)
            return value._replace(applied=applied)
        operator = _get_operator(node)
        if operator in SIZE_FUNCTIONS:
            return _Value()
        operands = [self._evaluate_expression(child) for child in node.children]
        if isinstance(node, ast.Call) and node.definition and not node.is_reduce_sum:
            return self._evaluate_call(node, operands)
        if isinstance(node, ast.Index):
            return _join_values(operands)
        value = self._combine_operands(node, operator, operands)
        if value.data and (operator in _SQUARES or operator in ELEMENTWISE_FUNCTIONS):
            function = "square" if operator in _SQUARES else operator
            value = value._replace(functions=value.functions | {function})
        if value.data and operator in _STATISTIC_KINDS:
            return self._create_statistic(node, _STATISTIC_KINDS[operator], value)
        return value

    def _evaluate_call(self, call: ast.Call, arguments: Sequence[_Value]) -> _Value:
        if not self.interpreter.can_enter_call(call) or len(self.interpreter.calls) >= _MAX_CALL_DEPTH:
            return _join_values(arguments)
        caller_state, self.returned_values = (self.targets, self.returned_values), []
        with self.interpreter.enter_call(call, {}) as function:
            self.store = {
                formal.symbol: value for formal, value in zip(function.arguments, arguments, strict=True)
            }
            self.interpreter.run_statements([function.body])
        result = _join_values(self.returned_values)
        self.targets, self.returned_values = caller_state
        return result

    def _get_site(self, node: Node) -> Site:
        return (*self.interpreter.calls, node)

    def _create_statistic(self, node: Node, kind: str, argument: _Value) -> _Value:
        statistic = _Statistic(kind, argument.data, argument.functions)
        # Neither `sd(y - mu)` nor `sd(z)` repeats the `sd(y)` by which z was scaled.
        if argument.parameters or any(scaling.use.statistic == statistic for scaling in argument.rescalings):
            return argument
        # The mean within a sum of squares is part of that sum, and is not a back-transform.
        inner_uses = frozenset() if kind == "sd" or "square" in argument.functions else argument.pending
        is_total = kind == "mean" and not any(_get_operator(part) in ("mean", "/") for part in node.walk())
        return _Value(pending=inner_uses | {_StatisticUse(statistic, self._get_site(node), is_total)})

    def _combine_operands(self, node: Node, operator: str, operands: list[_Value]) -> _Value:
        """Join the operands, and resolve each pending statistic that meets the data or the model's units here."""
        if operator == "/" and operands[1] == _Value() and node.children[1].symbols:
            # The N of `sum(x) / N` must stay fixed if the sum does.
            means = {use._replace(is_total=False) for use in operands[0].pending}
            counts = {use._replace(site=self._get_site(node.children[1])) for use in means}
            return operands[0]._replace(pending=frozenset(means | counts))
        if operator in (*_QUOTIENTS, "inv"):
            operands = [*operands[:-1], _invert_value(operands[-1])]
        is_scale = operator in _PRODUCTS or operator in _QUOTIENTS
        is_fixed_arithmetic = self.is_fixed and (is_scale or operator in _SUMS)
        rescalings, resolved, applied = set(), set(), set()
        for index, operand in enumerate(operands):
            for use in operand.pending:
                others = _join_values(operands[:index] + operands[index + 1 :])
                can_rescale = is_fixed_arithmetic and (use.is_divisor or not use.is_total)
                if can_rescale and use.statistic.data <= others.data:
                    rescalings.add(_Rescaling(use, is_scale, frozenset()))
                    resolved.add(use)
                    continue
                if can_rescale and others.parameters:
                    rescalings.add(_Rescaling(use, is_scale, others.parameters))
                if not self._can_transform_back(use, others, is_scale):
                    continue
                resolved.add(use)
                if self.is_fixed:
                    applied.add(use)
                elif _is_in_natural_units(others, use, operator, is_scale):
                    self.weighted_uses.add((use.site, self._get_site(node)))
                else:
                    self.back_transforms.add(use.site)
                    applied.add(use)
        result = _join_values(
            [*operands, _Value(rescalings=frozenset(rescalings), applied=frozenset(applied))]
        )
        return result._replace(pending=result.pending - resolved)

    def _can_transform_back(self, use: _StatisticUse, operand: _Value, is_scale: bool) -> bool:
        """Return True if `operand` is in the model's units, and the model rescales it by this statistic.

        A centring statistic stays pending under multiplication: `a - b * mean(x)` resolves it, `b * mean(x)` does not.
        """
        return bool(operand.parameters or operand.rescalings) and any(
            rescaling.use.statistic == use.statistic
            and (rescaling.is_scale or not is_scale)
            and (not rescaling.parameters or rescaling.parameters & operand.parameters)
            for rescaling in self.model_rescalings
        )


def _get_operator(node: Node) -> str:
    """Return a binary operator or a function's name, or an empty string for any other node."""
    match node:
        case ast.Binary(operator) | ast.Call(operator):
            return operator
    return ""


def _is_sum_over_rows(statement: ast.Assign) -> bool:
    """Return True for `total += x[n]` or `total[k] = total[k] + X[n, k]`, and False for `eta[n] += X[n, k]`."""
    target, value = statement.target, statement.value
    is_sum = statement.operator == "+=" or (
        _get_operator(value) == "+" and find_target_symbols(target) & value.symbols
    )
    first_subscripts = (node.subscripts[0] for node in value.walk() if isinstance(node, ast.Index))
    row_indices = {subscript.symbol for subscript in first_subscripts if isinstance(subscript, ast.Name)}
    return bool(is_sum and row_indices) and row_indices.isdisjoint(target.symbols)


def _is_in_natural_units(value: _Value, use: _StatisticUse, operator: str, is_scale: bool) -> bool:
    """Return True if the rescaling by this statistic has been inverted in `value` already."""
    previous_uses = [previous for previous in value.applied if previous.statistic == use.statistic]
    if is_scale:
        return any(previous.is_divisor != use.is_divisor for previous in previous_uses)
    # One sum may subtract the same mean twice, as for a square and its linear term.
    return bool(previous_uses) and (
        operator not in _SUMS or all(previous.is_from_earlier_statement for previous in previous_uses)
    )


def _invert_value(divisor: _Value) -> _Value:
    pending, applied = (
        frozenset(use._replace(is_divisor=not use.is_divisor) for use in uses)
        for uses in (divisor.pending, divisor.applied)
    )
    return divisor._replace(pending=pending, applied=applied)
