"""Old Stan that parses but no longer compiles: removed functions, `_log` densities and real-valued conditions."""

import re
from collections.abc import Iterator

from bbstan.frontend import ast
from bbstan.frontend.ast import Call, Expr, Span
from bbstan.frontend.program import Program
from bbstan.frontend.signatures import DISCRETE_FAMILIES, split_distribution_name
from bbstan.frontend.types import INT
from bbstan.frontend.upgrade.text_edits import Edit

_RENAMED_FUNCTIONS = {
    "binomial_coefficient_log": "lchoose",
    "cov_exp_quad": "gp_exp_quad_cov",
    "fabs": "abs",
    "get_lp": "target",
    "integrate_ode": "integrate_ode_rk45",
    "multiply_log": "lmultiply",
}
_MAX_TYPED_DEPTH = 100
"""Type inference recurses, so the type of a deeper expression is treated as unknown."""
_INTEGER_CALL = re.compile(r"logical_|int_divide|modulus|\w+_rng$")
_NEXT_TOKEN = re.compile(r"(?:\s|\)|//[^\n]*|/\*.*?\*/)*(.)", re.DOTALL)


def find_call_edits(program: Program) -> list[Edit]:
    """Return the edits that replace the functions and conditions that Stan has removed."""
    upgrader = _CallUpgrader(program)
    return [edit for node in program.iter_nodes() for edit in upgrader.find_edits(node)]


def _get_span(node: ast.Node) -> Span:
    assert node.span is not None  # the parser gives one to every expression and statement
    return node.span


def _is_real(expression: Expr) -> bool:
    """Return True if an expression is certainly not an integer."""
    if expression.depth >= _MAX_TYPED_DEPTH or expression.type.base in ("int", "unknown"):
        return False
    # Type inference takes these integer-valued functions for real.
    return not any(
        isinstance(node, Call) and _INTEGER_CALL.match(node.function) for node in expression.walk()
    )


def _compare_with_zero(condition: Expr) -> Iterator[Edit]:
    start, end = _get_span(condition)
    yield start, start, "(("
    yield end, end, ") != 0)"


def _is_integer(expression: Expr) -> bool:
    """Return True if an expression is certainly an integer. Comparing any other condition with 0 is harmless."""
    return expression.depth < _MAX_TYPED_DEPTH and expression.type == INT


class _CallUpgrader:
    def __init__(self, program: Program) -> None:
        self.text = program.text
        self.functions = {function.name: function for function in program.functions}
        self.tilde_densities = {node.density for node in program.iter_nodes() if isinstance(node, ast.Tilde)}
        self.tilde_families = {density.family for density in self.tilde_densities}

    def find_edits(self, node: ast.Node) -> Iterator[Edit]:
        conditions: tuple[Expr, ...] = ()
        match node:
            case ast.FunctionDefinition(return_type, name):
                start = self._find_next_token(_get_span(return_type).end)
                yield start, start + len(name), self._upgrade_name(name)
            case Call("increment_log_prob", (_,)):
                start, end = _get_span(node)
                yield start, self._find_next_token(start + len(node.function)) + 1, "target += "
                yield end - 1, end, ""
            case ast.Assign(ast.Name("lp__")):
                yield from self._upgrade_lp_increment(node)
            case Call("if_else", (_, _, _)) if not node.definition:
                yield from self._upgrade_if_else(node)
            case Call() if node not in self.tilde_densities:
                yield from self._upgrade_call(node)
            case (
                ast.If(condition)
                | ast.While(condition)
                | ast.Conditional(condition)
                | ast.Unary("!", condition)
            ):
                conditions = (condition,)
            case ast.Binary("&&" | "||", left, right):
                conditions = (left, right)
        for condition in conditions:
            if not _is_integer(condition):
                yield from _compare_with_zero(condition)

    def _upgrade_name(self, name: str) -> str:
        definition = self.functions.get(name)
        if definition is None and name in _RENAMED_FUNCTIONS:
            return _RENAMED_FUNCTIONS[name]
        match = re.fullmatch(r"(?P<family>.+?)(?:_(?P<cdf>c?cdf))?_log", name)
        # A user's `_log` function keeps its name unless a `~` statement needs it as a distribution.
        if not match or (definition and match["family"] not in self.tilde_families):
            return name
        if match["cdf"]:
            return f"{match['family']}_l{match['cdf']}"
        if definition:
            is_discrete = any(argument.type_spec.kind == "int" for argument in definition.arguments[:1])
        else:
            is_discrete = match["family"] in DISCRETE_FAMILIES
        return match["family"] + ("_lpmf" if is_discrete else "_lpdf")

    def _upgrade_call(self, call: Call) -> Iterator[Edit]:
        start, end = _get_span(call)
        name = self._upgrade_name(call.function)
        if name != call.function:
            yield start, start + len(call.function), name
        if split_distribution_name(name)[1] and len(call.arguments) > 1:
            comma = self._find_next_token(_get_span(call.arguments[0]).end)
            if self.text[comma] == ",":
                yield comma, comma + 1, " |"
        # `fabs` of an integer was real and `abs` is not, which would change a division.
        if (
            (call.function, name) == ("fabs", "abs")
            and len(call.arguments) == 1
            and not _is_real(call.arguments[0])
        ):
            opening = self._find_next_token(start + len(call.function))
            yield opening, opening + 1, "(1.0 * ("
            yield end - 1, end, "))"

    def _upgrade_if_else(self, call: Call) -> Iterator[Edit]:
        """Rewrite `if_else(c, a, b)` as `(c ? a : b)`, which must stay real if both branches are integers."""
        start, end = _get_span(call)
        condition, if_true, if_false = call.arguments
        is_real = _is_real(if_true) or _is_real(if_false)
        yield start, start + len(call.function), "" if is_real else "(1.0 * "
        if isinstance(condition, ast.Conditional) or not _is_integer(condition):
            yield from _compare_with_zero(condition)
        for argument, operator in ((condition, " ?"), (if_true, " :")):
            comma = self._find_next_token(_get_span(argument).end)
            yield comma, comma + 1, operator
        if not is_real:
            yield end - 1, end, "))"

    def _upgrade_lp_increment(self, assignment: ast.Assign) -> Iterator[Edit]:
        """Rewrite `lp__ = lp__ + term` as `target += term`."""
        first = assignment.value
        while isinstance(first, ast.Binary) and first.operator in ("+", "-"):
            first = first.left
        if isinstance(first, ast.Name) and first.name == "lp__" and first is not assignment.value:
            equals = self._find_next_token(_get_span(assignment.target).end)
            sign = self._find_next_token(_get_span(first).end)
            yield *_get_span(assignment.target), "target"
            yield equals, equals + 1, "+="
            yield *_get_span(first), ""
            if self.text[sign] == "+":
                yield sign, sign + 1, ""

    def _find_next_token(self, offset: int) -> int:
        """Return the offset of the next character that is not whitespace, a comment or a closing parenthesis."""
        match = _NEXT_TOKEN.match(self.text, offset)
        return match.start(1) if match else offset
