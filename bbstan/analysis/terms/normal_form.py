"""Normal forms of expressions, so that the classification of a term does not depend on how it is spelt."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from bbstan.analysis.dataflow.frames import BoundExpr
from bbstan.analysis.dataflow.provenance import find_definitions
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr
from bbstan.frontend.printer import format_expression
from bbstan.frontend.signatures import CONVERSION_FUNCTIONS, split_names

_MAX_DEFINITION_DEPTH = 4
"""The number of assignments and calls through which a factor is followed."""
_MAX_FUNCTION_SEARCH_DEPTH = 2
_LOGARITHMS = split_names(
    "log lmultiply multiply_log log_inv_logit log1m_inv_logit log_softmax log1m log1m_exp "
    "log_mix log_sum_exp log_diff_exp"
)
_CDFS = split_names("Phi Phi_approx erf erfc gamma_p gamma_q inc_beta")
_PENALTIES = split_names(
    "square dot_self abs fabs norm1 norm2 squared_distance quad_form quad_form_sym trace_quad_form"
)


class LinearForm(NamedTuple):
    """`constant + sum(sign * operand)`: `a - 1`, `-1 + a` and `-(1 - a)` have the same one."""

    constant: float
    operands: tuple[tuple[int, Expr], ...]


def to_linear_form(expression: Expr, sign: int = 1) -> LinearForm:
    match expression:
        case ast.IntLiteral() | ast.RealLiteral():
            return LinearForm(sign * expression.value, ())
        case ast.Unary("+" | "-" as operator, operand):
            return to_linear_form(operand, sign if operator == "+" else -sign)
        case ast.Binary("+" | "-" as operator, left, right):
            first, second = (
                to_linear_form(left, sign),
                to_linear_form(right, sign if operator == "+" else -sign),
            )
            return LinearForm(first.constant + second.constant, first.operands + second.operands)
    return LinearForm(0, ((sign, expression),))


@dataclass
class Product:
    """`sign * prod(data_factors) * prod(parameter_factors)`, added once in each iteration of `repetitions`."""

    sign: int = 1
    data_factors: list[BoundExpr] = field(default_factory=list)
    parameter_factors: list[BoundExpr] = field(default_factory=list)
    repetitions: list[tuple[BoundExpr, BoundExpr]] = field(default_factory=list)
    """The bounds of each enclosing loop whose body does not read the loop's variable."""

    @property
    def key(self) -> tuple[str, ...]:
        """Equal for like terms, which differ only in their data factors, as the two of `(N - M) * f` do."""
        return tuple(sorted(format_expression(factor.node) for factor in self.parameter_factors))

    @property
    def has_row_factor(self) -> bool:
        return any(factor.rows for factor in self.data_factors)

    @property
    def has_cdf(self) -> bool:
        return any(
            any(density.is_cdf for density in factor.value.densities) or _CDFS & _find_functions(factor)
            for factor in self.parameter_factors
        )

    @property
    def is_log_probability(self) -> bool:
        """True if the parameter factor has the form of one observation's log probability."""
        if len(self.parameter_factors) != 1 or self.parameter_factors[0].value.has_prior:
            return False
        return bool(self.parameter_factors[0].value.densities) or _is_logarithm(self.parameter_factors[0])

    @property
    def is_log_cdf(self) -> bool:
        return self.has_cdf and self.is_log_probability

    def multiply_by(self, factor: BoundExpr, depth: int = 0) -> None:
        node = factor.node
        if operands := _get_product_operands(node):
            self.sign *= -1 if isinstance(node, ast.Unary) else 1
            for operand in operands:
                self.multiply_by(factor.bind(operand), depth)
        elif not factor.value.parameters:
            self.data_factors.append(factor)
        elif multiplier := _get_implicit_multiplier(factor):
            self.multiply_by(factor.bind(multiplier), depth)
            self.parameter_factors.append(factor)
        elif depth < _MAX_DEFINITION_DEPTH and (inner := _factor_definitions(factor, depth)):
            self.sign *= inner.sign
            self.data_factors += inner.data_factors
            self.parameter_factors += inner.parameter_factors
        else:
            self.parameter_factors.append(factor)


def _get_product_operands(expression: Expr) -> tuple[Expr, ...]:
    """Return the operands of an elementwise product, a negation or a reshaping. Empty for other expressions."""
    match expression:
        case ast.Binary(".*", left, right):
            return left, right
        case ast.Binary("*", left, right) if left.type.is_scalar or right.type.is_scalar:
            return left, right
        case ast.Call(function, (operand,)) if function in CONVERSION_FUNCTIONS:
            return (operand,)
        case ast.Transpose(operand) | ast.Unary("-", operand):
            return (operand,)
    return ()


def get_variate_copy_count(density: ast.Call) -> Expr | None:
    """Return the `n` of `normal_lccdf(rep_vector(U, n) | ...)`."""
    match density.arguments[0]:
        case ast.Call("rep_vector" | "rep_row_vector" | "rep_array", (_, copy_count)):
            return copy_count
    return None


def _get_implicit_multiplier(factor: BoundExpr) -> Expr | None:
    """Return the `n` of `lmultiply(n, p)`, of `log(p ^ n)` and of a density of `n` copies of one value."""
    match factor.node:
        case (ast.Call() as density) | ast.Truncated(density) if density in factor.frame.pointwise:
            return get_variate_copy_count(density)
        case ast.Call("lmultiply" | "multiply_log", (multiplier, _)):
            return multiplier
        case ast.Call("log", (ast.Binary("^" | ".^", _, exponent) | ast.Call("pow", (_, exponent)),)):
            bound_exponent = factor.bind(exponent)
            return (
                exponent if get_data_names([bound_exponent]) and not bound_exponent.value.parameters else None
            )
    return None


def _factor_definitions(factor: BoundExpr, depth: int) -> Product | None:
    """Factor `lp[n]` after `lp[n] = w[n] * ...`, a call that returns `w * ...`, or `w[n] * a + w[n] * b`.

    A data factor is taken out only if every alternative that depends on parameters has it.
    """
    match factor.node:
        case ast.Conditional(_, left, right) | ast.Binary("+" | "-", left, right):
            alternatives = [factor.bind(left), factor.bind(right)]
        case _:
            alternatives = find_definitions(factor, operators=("=", "+=", "-="))
    products = []
    for alternative in alternatives:
        if alternative.value.parameters:
            products.append(Product())
            products[-1].multiply_by(alternative, depth + 1)
    if not products or (len(products) == 1 and isinstance(factor.node, ast.Binary)):
        return None
    name_sets = [{get_data_names([item]) for item in product.data_factors} for product in products]
    common = [
        item
        for item in products[0].data_factors
        if all(get_data_names([item]) in names for names in name_sets)
    ]
    if not get_data_names(common):
        return None
    return products[0] if len(products) == 1 else Product(1, common, [factor])


def get_data_names(expressions: Iterable[BoundExpr]) -> frozenset[str]:
    """Return the data variables that these expressions read."""
    values = [expression.value for expression in expressions]
    return frozenset(name for value in values for name in value.scalars | {ref.name for ref in value.reads})


def _is_logarithm(expression: BoundExpr, depth: int = 0) -> bool:
    match expression.node:
        case ast.Call(function) if function in _LOGARITHMS:
            return True
        case ast.Index(base):
            definitions = [expression.bind(base)]
        case _:
            definitions = find_definitions(expression)
    if depth >= _MAX_DEFINITION_DEPTH or not definitions:
        return False
    return all(_is_logarithm(definition, depth + 1) for definition in definitions)


def has_penalty_function(expression: BoundExpr) -> bool:
    """Return True if an expression takes a square, a norm or an absolute value."""
    return not _PENALTIES.isdisjoint(_find_functions(expression))


def _find_functions(expression: BoundExpr, depth: int = 0) -> set[str]:
    """Return the functions that an expression calls, also through its definitions. `x ^ 2` counts as `square`."""
    functions = set()
    for node in expression.node.walk():
        match node:
            case ast.Binary("^" | ".^", _, exponent) | ast.Call("pow", (_, exponent)):
                functions.add("square" if to_linear_form(exponent) == (2, ()) else "pow")
            case ast.Call(function):
                functions.add(function)
        if isinstance(node, ast.Name | ast.Call) and depth < _MAX_FUNCTION_SEARCH_DEPTH:
            for definition in find_definitions(expression.bind(node)):
                functions |= _find_functions(definition, depth + 1)
    return functions
