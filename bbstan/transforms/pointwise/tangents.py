"""Forward-mode differentiation of a variate with respect to the outcome element that it transforms.

Each variable on the way from the outcome to the variate gets a tangent variable of the same shape, which is
assigned just before the variable is. Summaries of the data, such as `mean(y)`, are constants.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from bbstan.analysis.dataflow.frames import BoundExpr, DataFlow, Frame, Site
from bbstan.analysis.dataflow.provenance import find_definitions
from bbstan.analysis.outcome_density import UnknownDensityError, find_row_refs
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Node, Stmt, Symbol
from bbstan.frontend.printer import format_expression
from bbstan.frontend.rewriting import (
    Rewrites,
    build_expression,
    build_statement,
    create_type_spec,
    create_variable,
    rewrite_nodes,
)
from bbstan.frontend.signatures import CONVERSION_FUNCTIONS, ELEMENTWISE_FUNCTIONS
from bbstan.frontend.types import INT, to_real_type

_DERIVATIVES = {
    "log": "inv($x)",
    "log2": "inv($x * log(2))",
    "log10": "inv($x * log(10))",
    "log1p": "inv(1 + $x)",
    "log1m": "inv($x - 1.0)",
    "exp": "exp($x)",
    "exp2": "exp2($x) * log(2)",
    "expm1": "exp($x)",
    "sqrt": "0.5 * inv_sqrt($x)",
    "cbrt": "inv(3 * square(cbrt($x)))",
    "inv_sqrt": "-0.5 * inv($x) .* inv_sqrt($x)",
    "inv": "-inv_square($x)",
    "square": "2.0 * $x",
    "inv_square": "-2 * inv($x) .* inv_square($x)",
    "logit": "inv($x) .* inv(1 - $x)",
    "inv_logit": "inv_logit($x) .* inv_logit(-$x)",
    "log_inv_logit": "inv_logit(-$x)",
    "log1m_inv_logit": "-inv_logit($x)",
    "log1p_exp": "inv_logit($x)",
    "log1m_exp": "-inv(expm1(-$x))",
    "inv_cloglog": "exp($x - exp($x))",
    "Phi": "exp(-0.5 * square($x)) / sqrt(2 * pi())",
    "inv_Phi": "exp(0.5 * square(inv_Phi($x))) * sqrt(2 * pi())",
    "std_normal_qf": "exp(0.5 * square(inv_Phi($x))) * sqrt(2 * pi())",
    "sinh": "cosh($x)",
    "asinh": "inv_sqrt(square($x) + 1)",
    "acosh": "inv_sqrt(square($x) - 1)",
    "tanh": "inv_square(cosh($x))",
    "atanh": "inv(1 - square($x))",
    "asin": "inv_sqrt(1 - square($x))",
    "acos": "-inv_sqrt(1 - square($x))",
    "atan": "inv(1 + square($x))",
}
"""Stan's functions that are invertible, at least for arguments of one sign."""
_SELECTION_FUNCTIONS = (
    *(name for name in CONVERSION_FUNCTIONS if name != "to_int"),
    *("segment", "head", "tail", "col", "row", "sub_col", "sub_row", "block", "transpose", "reverse"),
)
_NOT_INVERTIBLE = "is not known to be an invertible elementwise transformation of the outcome"


class Differentiator:
    """Builds tangents on demand, and records the statements and function arguments that they need.

    Parameters
    ----------
    flow : DataFlow
    outcomes : collection of str
        The variables of the data block whose tangent is 1.
    is_discrete : bool
        Whether to refuse everything but shifts and reflections, which map integers one to one.
    """

    def __init__(self, flow: DataFlow, outcomes: Collection[str], is_discrete: bool = False) -> None:
        self.flow, self.outcomes, self.is_discrete = flow, outcomes, is_discrete
        self.has_jacobian = False
        """True once a tangent may differ from 1 in absolute value."""
        self.may_change_sign = False
        """True once a transformation is not monotone by construction, as `square(y)` or `y - log(y)`."""
        self.seeds: dict[Symbol, Stmt] = {}
        """The declarations of the outcomes' own tangents, for the start of transformed data."""
        self.functions: list[Stmt] = []
        self.prologues: dict[Frame, dict[Stmt, list[Stmt]]] = defaultdict(dict)
        """The statements to insert before each statement of a frame."""
        self.extra_arguments: dict[Frame, dict[ast.Argument, Expr]] = defaultdict(dict)
        """For a called function's frame, the tangents to declare and to pass."""
        self._variables: dict[tuple[Frame, Symbol], ast.Name] = {}

    def depends_on_outcome(self, node: Expr, frame: Frame) -> bool:
        if node in frame.values:
            return bool(find_row_refs(frame.values[node], self.outcomes))
        operands = [node.base] if isinstance(node, ast.Index) else node.children
        return any(self.depends_on_outcome(item, frame) for item in operands if isinstance(item, Expr))

    def differentiate(self, node: Expr, frame: Frame) -> Expr:
        """Return the tangent of an expression that depends on the outcome."""
        match node := _distribute_selection(node):
            case ast.Name(symbol=Symbol() as symbol):
                return self._get_tangent_variable(node, symbol, frame)
            case ast.Index(base):
                return replace(node, base=self.differentiate(base, frame))
            case ast.Transpose(operand) | ast.Unary("-" | "+", operand):
                return replace(node, operand=self.differentiate(operand, frame))
            case ast.RowLiteral(elements) | ast.ArrayLiteral(elements):
                return replace(node, elements=tuple(self.differentiate(item, frame) for item in elements))
            case ast.Conditional(condition, if_true, if_false):
                self.may_change_sign |= self.depends_on_outcome(condition, frame)
                return ast.Conditional(
                    condition, self.differentiate(if_true, frame), self.differentiate(if_false, frame)
                )
            case ast.Call() if node in frame.callees:
                return self._differentiate_function(node, frame.callees[node])
            case ast.Call(function, (operand, *others)) if function in _SELECTION_FUNCTIONS:
                return ast.Call(function, (self.differentiate(operand, frame), *others))
            case ast.Call("append_row" | "append_col" | "append_array" as function, operands):
                return ast.Call(function, tuple(self.differentiate(item, frame) for item in operands))
            case ast.Call(function, (operand,)) if function in _DERIVATIVES and not node.type.array_rank:
                self._record_scaling(node)
                self.may_change_sign |= function.endswith("square")
                derivative = build_expression(_DERIVATIVES[function], x=operand)
                return ast.Binary(".*", derivative, self.differentiate(operand, frame))
            case ast.Call("pow", (left, right)) if not node.type.array_rank:
                return self._differentiate_binary(node, ast.Binary("^", left, right), frame)
            case ast.Binary():
                return self._differentiate_binary(node, node, frame)
        raise self._create_error(node)

    def _create_error(self, node: Node) -> UnknownDensityError:
        program = self.flow.program
        return UnknownDensityError(f"`{program.quote_node(node)}` {_NOT_INVERTIBLE}.")

    def _record_scaling(self, node: Node) -> None:
        if self.is_discrete:
            raise self._create_error(node)
        self.has_jacobian = True

    def _differentiate_binary(self, source: Node, node: ast.Binary, frame: Frame) -> Expr:
        operator, left, right = node.operator, node.left, node.right
        is_update = isinstance(source, ast.Assign)
        is_varying = (
            is_update or self.depends_on_outcome(left, frame),
            self.depends_on_outcome(right, frame),
        )
        is_matrix_operation = operator in ("*", "/") and left.type.rank and right.type.rank
        is_broadcast = any(
            varies and operand.type.rank != node.type.rank
            for varies, operand in zip(is_varying, (left, right), strict=True)
        )
        if is_matrix_operation or is_broadcast or not any(is_varying):
            raise self._create_error(source)
        if all(is_varying):
            if is_update or len(self._find_varying_variables(node, frame)) > 1:
                raise self._create_error(source)
            self.may_change_sign = True
        operator = operator.lstrip(".")
        if operator not in ("+", "-") or all(is_varying):
            self._record_scaling(source)
        if operator not in ("+", "-", "*", "/", "^") or (operator == "/" and node.type == INT):
            raise self._create_error(source)
        self.may_change_sign |= operator == "^"
        terms = [
            _apply_chain_rule(operator, left, right, self.differentiate(operand, frame), operand is left)
            for varies, operand in zip(is_varying, (left, right), strict=True)
            if varies
        ]
        return terms[0] if len(terms) == 1 else ast.Binary("+", *terms)

    def _find_varying_variables(self, node: Expr, frame: Frame) -> set[str]:
        """Return the text of each variable or element in `node` that depends on the outcome."""
        if not self.depends_on_outcome(node, frame):
            return set()
        if isinstance(node, ast.Name | ast.Index):
            return {format_expression(node)}
        operands = (child for child in node.children if isinstance(child, Expr))
        return set().union(*(self._find_varying_variables(operand, frame) for operand in operands))

    def _differentiate_function(self, call: ast.Call, callee: Frame) -> Expr:
        """Define a copy of one of the program's functions that returns the tangent, and call it."""
        assert call.definition
        rewrites = Rewrites()
        for statement, site in callee.returns.items():
            self._record_branch(site)
            rewrites.replace_node(statement, ast.Return(self.differentiate(site.expression, callee)))
        definition = replace(call.definition, return_type=create_type_spec(to_real_type(call.type)))
        return self.specialize_call(call, definition, callee, rewrites)

    def specialize_call(
        self, call: ast.Call, definition: ast.FunctionDefinition, callee: Frame, rewrites: Rewrites
    ) -> ast.Call:
        """Define a copy of `definition` with these rewrites and with its tangents, and return the call of the copy."""
        self.insert_prologues(callee, rewrites)
        name = f"{self.flow.prefix}{len(self.functions)}_{definition.name}"
        extra_arguments = self.extra_arguments[callee]
        (body,) = rewrite_nodes([definition.body], rewrites)
        self.functions.append(
            replace(definition, name=name, arguments=(*definition.arguments, *extra_arguments), body=body)
        )
        arguments = call.arguments
        if call.is_reduce_sum:
            arguments = (arguments[1], ast.IntLiteral(1), ast.Call("size", (arguments[1],)), *arguments[3:])
        return ast.Call(name, (*arguments, *extra_arguments.values()))

    def insert_prologues(self, frame: Frame, rewrites: Rewrites) -> None:
        for statement, prologue in self.prologues[frame].items():
            rewrites.insert_before(statement, prologue)

    def _record_branch(self, site: Site) -> None:
        self.may_change_sign |= any(ref.name in self.outcomes for ref in site.control.reads)

    def _get_tangent_variable(self, node: Expr, symbol: Symbol, frame: Frame) -> Expr:
        if symbol.scope == "data":
            if symbol.name not in self.outcomes:
                raise self._create_error(node)
            ones = create_variable(f"{self.flow.prefix}d_{symbol.name}", to_real_type(symbol.type))
            self.seeds[symbol] = _declare_filled(ones, symbol, "1.0")
            return ones
        if symbol.loop:
            # The elements of a container have one tangent only if it is untransformed data.
            container = symbol.loop.container if isinstance(symbol.loop, ast.ForEach) else node
            root = ast.get_root_name(container)
            if not (root and root.name in self.outcomes):
                raise self._create_error(node)
            return ast.Index(self.differentiate(container, frame), (ast.IntLiteral(1),))
        if (frame, symbol) not in self._variables:
            variable = create_variable(f"{self.flow.prefix}d_{symbol.name}", to_real_type(symbol.type))
            self._variables[frame, symbol] = variable
            if symbol.scope == "argument":
                actual_arguments = find_definitions(BoundExpr(node, frame))
                if not actual_arguments:
                    raise self._create_error(node)
                argument = ast.Argument(create_type_spec(variable.type), variable.name)
                self.extra_arguments[frame][argument] = self.differentiate(*actual_arguments[0])
            else:
                self._declare_tangent(symbol, variable, frame)
        return self._variables[frame, symbol]

    def _declare_tangent(self, symbol: Symbol, variable: ast.Name, frame: Frame) -> None:
        definition = frame.call.definition if frame.call else None
        nodes = definition.walk() if definition else self.flow.program.iter_nodes()
        declaration = next(node for node in nodes if isinstance(node, ast.Declare) and node.symbol is symbol)
        prologues = self.prologues[frame]
        prologues[declaration] = [_declare_filled(variable, symbol, "0.0")]
        for site in frame.get_assignments(symbol):
            assert isinstance(site.statement, Stmt)
            prologues.setdefault(site.statement, []).extend(self._differentiate_assignment(site, variable))

    def _differentiate_assignment(self, site: Site, variable: ast.Name) -> list[Stmt]:
        statement, value, frame = site.statement, site.expression, site.frame
        self._record_branch(site)
        target: Expr = variable
        if isinstance(statement, ast.Assign):
            target = _replace_root(statement.target, variable)
            if statement.operator != "=":
                update = ast.Binary(statement.operator[:-1], statement.target, value)
                if statement.operator == "+=" and self._is_first_dependence(site):
                    return self._assign_tangent(target, value, frame)
                return [ast.Assign(target, "=", self._differentiate_binary(statement, update, frame))]
        if self.depends_on_outcome(value, frame):
            return self._assign_tangent(target, value, frame)
        # An initial value is overwritten later. A conditional or imputed one replaces an observation.
        is_conditional = any(ref.name in self.outcomes for ref in site.control.reads)
        if is_conditional or (isinstance(statement, ast.Assign) and not self._is_first_dependence(site)):
            raise self._create_error(statement)
        return []

    def _is_first_dependence(self, site: Site) -> bool:
        """Return True if no other assignment gives the variable that `site` assigns a dependence on the outcome."""
        sites = next(sites for sites in site.frame.assignments.values() if site.statement in sites)
        return not any(
            self.depends_on_outcome(other.expression, site.frame)
            for other in sites.values()
            if other is not site
        )

    def _assign_tangent(self, target: Expr, value: Expr, frame: Frame) -> list[Stmt]:
        if not _is_array_function(value):
            return [ast.Assign(target, "=", self.differentiate(value, frame))]
        # Stan has no arithmetic on arrays.
        index = create_variable(f"{self.flow.prefix}d{value.type.array_rank}", INT)
        body = self._assign_tangent(ast.Index(target, (index,)), ast.Index(value, (index,)), frame)
        return [build_statement("for ($i in 1:size($x)) { $body; }", i=index, x=target, body=body)]


def _apply_chain_rule(operator: str, left: Expr, right: Expr, tangent: Expr, is_left: bool) -> Expr:
    """Return the contribution of one operand's tangent to the tangent of `left operator right`."""

    def multiply_by(factor: Expr) -> Expr:
        return ast.Binary("*" if factor.type.is_scalar else ".*", tangent, factor)

    match operator, is_left:
        case ("+", _) | ("-", True):
            return tangent
        case "-", False:
            return ast.Unary("-", tangent)
        case "*", _:
            return multiply_by(right if is_left else left)
        case "/", True:
            return multiply_by(ast.Call("inv", (right,)))
        case "/", False:
            tangent = multiply_by(build_expression("-inv_square($x)", x=right))
            return multiply_by(left)
        case _, True:
            tangent = multiply_by(build_expression("pow($x, $power - 1.0)", x=left, power=right))
            return multiply_by(right)
    tangent = multiply_by(ast.Call("pow", (left, right)))
    return multiply_by(ast.Call("log", (left,)))


def _is_array_function(node: Expr) -> bool:
    node = _distribute_selection(node)
    return isinstance(node, ast.Call) and node.function in ELEMENTWISE_FUNCTIONS and node.type.array_rank > 0


def _distribute_selection(node: Expr) -> Expr:
    """Rewrite `log(y)[n]` as `log(y[n])`, and `to_vector(log(y))` as `log(to_vector(y))`, where y is an array."""
    match node:
        case ast.Index(base) if _is_array_function(base):
            call = _distribute_selection(base)
            assert isinstance(call, ast.Call)
            arguments = [replace(node, base=item) if item.type.rank else item for item in call.arguments]
        case ast.Call(function, (base, *others)) if function in _SELECTION_FUNCTIONS and _is_array_function(
            base
        ):
            call = _distribute_selection(base)
            assert isinstance(call, ast.Call)
            arguments = [
                ast.Call(function, (item, *others)) if item.type.rank else item for item in call.arguments
            ]
        case _:
            return node
    return ast.Call(call.function, tuple(arguments), span=call.span)


def _replace_root(target: Expr, root: Expr) -> Expr:
    return replace(target, base=_replace_root(target.base, root)) if isinstance(target, ast.Index) else root


def _declare_filled(variable: ast.Name, symbol: Symbol, literal: str) -> Stmt:
    """Declare `variable` with the shape of `symbol`, and with `literal` in every element."""
    array_rank = variable.type.array_rank
    value: Expr = ast.RealLiteral(literal)
    if sizes := symbol.shape[array_rank:]:
        value = ast.Call(f"rep_{variable.type.base}", (value, *sizes))
    for size in reversed(symbol.shape[:array_rank]):
        value = ast.Call("rep_array", (value, size))
    return ast.Declare(create_type_spec(variable.type, symbol.shape), variable.name, value)
