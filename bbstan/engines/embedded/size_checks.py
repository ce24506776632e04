"""The size checks that CmdStan makes and stanli omits.

stanli broadcasts a vector of one element, lets an assignment resize a variable, and treats any other mismatch as a
rejected point. So a copy of the program with explicit checks runs at loading, wherever the declarations do not prove
that the sizes match. Sizes depend on the data alone, so that finds every mismatch that a later point could meet.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from bbstan.engines.embedded.compiler import Sections
from bbstan.engines.embedded.passes.all_branches import SIZE_CHECK_MARKER
from bbstan.engines.embedded.shapes import Shape, ShapeInference
from bbstan.engines.protocol import (
    SIZE_MISMATCH_PATTERN,
    LoadedProgram,
    SizeMismatchError,
    UnsupportedProgramError,
)
from bbstan.errors import DataError
from bbstan.frontend import Program, Source, ast
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.printer import format_expression
from bbstan.frontend.rewriting import Replacement, build_expression, build_statement, build_statements
from bbstan.frontend.types import Type

_MULTIVARIATE_FAMILY = re.compile(r"categorical|dirichlet|gaussian_dlm|(inv_)?wishart|lkj|multi|ordered")
_SQUARE_SIZES = (("rows", 0, "rows", 2), ("cols", 0, "cols", 2))
_GAUSSIAN_PROCESS_SIZES = (("cols", 0, "rows", 1), ("rows", 0, "size", 2))
_MATCHING_SIZES = {
    "diag_pre_multiply": (("size", 0, "rows", 1),),
    "diag_post_multiply": (("cols", 0, "size", 1),),
    "quad_form_diag": (("rows", 0, "size", 1), ("cols", 0, "size", 1)),
    "binomial_logit_glm": (("cols", 2, "size", 4),),
    "categorical_logit_glm": (("size", 2, "cols", 3),),
    **dict.fromkeys(["multi_gp", "multi_gp_cholesky"], _GAUSSIAN_PROCESS_SIZES),
    **dict.fromkeys(["wishart", "wishart_cholesky", "inv_wishart", "inv_wishart_cholesky"], _SQUARE_SIZES),
}
"""The functions whose checks stanli omits. Each size is a query and the index of the argument that it applies to."""
_NONEMPTY_FUNCTIONS = ("mean", "dirichlet_rng")
"""Stan rejects an empty argument of these. stanli returns NaN or crashes, even at loading."""
_COUNT_FAMILY = re.compile(r"bernoulli(_logit)?|poisson(_log)?|neg_binomial(_2|_2_log)?")
"""With one outcome and an empty container of parameters these are 0 in Stan, and an error in stanli."""
_DENSITY_BLOCKS = ("functions", "transformed data", "transformed parameters", "model")
_CHECKED_BLOCKS = {
    "density": _DENSITY_BLOCKS,
    "outputs": ("functions", "generated quantities"),
    "all": (*_DENSITY_BLOCKS, "generated quantities"),
}
_MAX_COMPARED_ELEMENTS = 6
"""Of an array expression, because every pair of them gets a check."""
_FAILED_CHECK = re.compile(rf"{SIZE_CHECK_MARKER}_(\d+)(?: (-?\d+) (-?\d+))?")
_CONTAINER_TYPES = (
    *(Type(base, rank) for base in ("vector", "row_vector", "matrix") for rank in (0, 1)),
    *(Type(base, rank) for base in ("real", "int") for rank in (1, 2)),
)

Loader = Callable[[Source, bool], LoadedProgram]
"""Loads a source. The second argument is `takes_all_branches` of `compile_program`."""


def check_sizes(
    program: Program,
    data: Mapping[str, Any],
    load: Loader,
    has_parameter_branches: bool,
    sections: Sections,
) -> None:
    """Raise `SizeMismatchError` if Stan meets a mismatch at one of the points that are tried.

    Raise `UnsupportedProgramError` for a mismatch in a branch that none of them takes, and for an empty argument
    that stanli mishandles. CmdStan handles both. Only the blocks of `sections` are checked.
    """
    checks = _SizeChecks(program, data, _CHECKED_BLOCKS[sections])
    if not (checks.descriptions or has_parameter_branches):
        return
    source = checks.build_source()
    # In that form a failed check stops the loading, before stanli meets the empty argument.
    takes_all_branches = has_parameter_branches or bool(checks.emptiness_checks)
    failure = _find_failure(lambda: load(source, takes_all_branches), sections, bounds=(0, 1), point_count=3)
    if (match := _FAILED_CHECK.search(failure)) and int(match[1]) in checks.emptiness_checks:
        call, description, _ = checks.descriptions[int(match[1])]
        raise UnsupportedProgramError(f"{program.locate_node(call)}: {description} is empty")
    if failure and takes_all_branches:
        hidden_failure, failure = (
            failure,
            _find_failure(lambda: load(source, False), sections, bounds=(-10, 10), point_count=100),
        )
        if not failure:
            raise UnsupportedProgramError(
                f"sizes do not match in a branch on parameters: {checks.describe_failure(hidden_failure)}"
            )
    if failure:
        raise SizeMismatchError(f"{checks.describe_failure(failure)}\nCorrect the program or its data.")


def _find_failure(
    load: Callable[[], LoadedProgram], sections: Sections, bounds: tuple[float, float], point_count: int
) -> str:
    """Return stanli's message for the first size mismatch at loading or at random points, or "" if there is none."""
    try:
        loaded = load()
    except (DataError, UnsupportedProgramError) as error:
        messages = [str(error)]
    else:
        points = np.random.default_rng(0).uniform(*bounds, (point_count, loaded.dims))
        rejected_points = points[np.isinf(loaded.log_density(points, True, keep=0)[0])]
        messages = [
            *map(loaded.explain_rejection, rejected_points),
            "" if sections == "density" else loaded.compute_outputs(points, 0).failure,
        ]
    return next((text for text in messages if _is_size_failure(text)), "")


def _is_size_failure(message: str) -> bool:
    """A check inside a region that stanli cannot compile has not failed: it was never evaluated."""
    is_failed_check = _FAILED_CHECK.search(message) and "runtime-control region" not in message
    return bool(is_failed_check or SIZE_MISMATCH_PATTERN.search(message))


@cache
def _build_helper_functions() -> tuple[ast.Stmt, ...]:
    """`bb_length` and `bb_rows` return -1 for an argument that Stan broadcasts."""
    scalar_overloads = build_statements("""
        int bb_length(real x) { return -1; }
        int bb_rows(row_vector x) { return -1; }
        int bb_rows(matrix x) { return rows(x); }""")
    body = build_statement("{ return num_elements(x); }")
    arguments = (ast.Argument(ast.TypeSpec(base, rank), "x") for base, rank, _ in _CONTAINER_TYPES)
    return (
        *scalar_overloads,
        *(ast.FunctionDefinition(ast.TypeSpec("int"), "bb_length", (x,), body) for x in arguments),
    )


class _Size(NamedTuple):
    expression: ast.Expr
    description: str
    shape: Shape = None


class _SizeChecks:
    """The program with checks. Each check rejects with its index in `descriptions` and the two sizes."""

    def __init__(self, program: Program, data: Mapping[str, Any], blocks: Sequence[str]) -> None:
        self.descriptions: list[tuple[ast.Node, str, str]] = []
        self.emptiness_checks: set[int] = set()
        """The indices in `descriptions` of the checks for an empty argument."""
        self._program, self._data, self._shapes = program, data, ShapeInference(program)
        self._added: dict[ast.Node, tuple[list[ast.Stmt], list[ast.Stmt]]] = {}
        """The checks that run before and after each statement."""
        for node in program.iter_nodes(*blocks):
            if isinstance(node, ast.Stmt):
                expressions = (child for child in node.children if isinstance(child, ast.Expr))
                before = [check for expression in expressions for check in self._check_expression(expression)]
                if (after := list(self._check_assignment(node))) or before:
                    self._added[node] = before, after

    def build_source(self) -> Source:
        def add_checks(original: ast.Node, rebuilt: ast.Node) -> Replacement:
            before, after = self._added.get(original, ((), ()))
            return [*before, rebuilt, *after] if before or after else rebuilt

        if not self._added:
            return self._program.source
        builder = ProgramBuilder(self._program)
        builder.rewrite_nodes(add_checks)
        builder.prepend_statements("functions", _build_helper_functions())
        return builder.to_source()

    def describe_failure(self, message: str) -> str:
        if not (match := _FAILED_CHECK.search(message)):
            return f"{self._program.source.name}: {message}"
        node, first, second = self.descriptions[int(match[1])]
        if isinstance(node, ast.ArrayLiteral):  # Stan's manual forbids this too, but CmdStan runs it.
            raise UnsupportedProgramError("it cannot hold containers of different sizes in one array")
        location = self._program.locate_node(node)
        if match[2] is None:
            return f"{location}: {first} differs from {second}"
        quote = self._program.source.quote_line(node.span.start) if node.span else ""
        return f"{location}: {first} is {match[2]} and {second} is {match[3]}, but these sizes must match.\n    {quote}"

    def _build_check(
        self, node: ast.Node, first: _Size, second: _Size, guards: Sequence[ast.Expr] = ()
    ) -> ast.Stmt:
        marker = ast.StringLiteral(f"{SIZE_CHECK_MARKER}_{len(self.descriptions)} ")
        self.descriptions.append((node, first.description, second.description))
        template = 'if ($first != $second) reject($marker, $first, " ", $second);'
        check = build_statement(template, first=first.expression, second=second.expression, marker=marker)
        for guard in guards:
            check = ast.If(guard, check)
        return check

    def _check_expression(self, expression: ast.Expr) -> list[ast.Stmt]:
        """An operand that Stan evaluates conditionally is checked under the same condition."""
        checks: list[ast.Stmt] = []
        worklist: list[ast.Node] = [expression]
        for node in worklist:
            match node:
                case ast.Conditional(condition, if_true, if_false):
                    arms = [(condition, if_true), (ast.Unary("!", condition), if_false)]
                case ast.Binary("&&" | "||" as operator, condition, right):
                    arms = [(condition if operator == "&&" else ast.Unary("!", condition), right)]
                case _:
                    checks += self._check_arguments(node)
                    worklist += node.children
                    continue
            worklist.append(condition)
            for guard, operand in arms:
                if nested_checks := self._check_expression(operand):
                    checks.append(ast.If(guard, ast.Block(tuple(nested_checks))))
        return checks

    def _check_arguments(self, node: ast.Node) -> Iterator[ast.Stmt]:
        if isinstance(node, ast.ArrayLiteral):
            lengths = [*map(self._get_length, node.elements[:_MAX_COMPARED_ELEMENTS])]
        elif isinstance(node, ast.Call) and not node.definition:
            yield from self._check_nonempty(node)
            for query, index, other_query, other_index in _MATCHING_SIZES.get(
                node.family or node.function, ()
            ):
                calls = (
                    ast.Call(query, (node.arguments[index],)),
                    ast.Call(other_query, (node.arguments[other_index],)),
                )
                first, second = (_Size(call, format_expression(call)) for call in calls)
                yield self._build_check(node, first, second)
            lengths = self._list_vectorized_lengths(node)
        else:
            return
        for first, second in combinations([length for length in lengths if length.shape != ()], 2):
            if first.shape is None or first.shape != second.shape:
                guards = [
                    build_expression("$length >= 0", length=size.expression) for size in (first, second)
                ]
                yield self._build_check(node, first, second, guards)

    def _check_nonempty(self, call: ast.Call) -> Iterator[ast.Stmt]:
        has_single_count = (
            _COUNT_FAMILY.fullmatch(call.family) and self._shapes.infer_shape(call.arguments[0]) == ()
        )
        for argument in call.arguments if has_single_count or call.function in _NONEMPTY_FUNCTIONS else ():
            if not self._shapes.is_nonempty(argument, self._data):
                self.emptiness_checks.add(len(self.descriptions))
                is_empty = build_expression(
                    "bb_length($argument) == 0" if has_single_count else "num_elements($argument) == 0",
                    argument=argument,
                )
                description = (
                    f"the argument {self._program.quote_node(argument)} of {call.family or call.function}"
                )
                yield self._build_check(call, _Size(is_empty, description), _Size(build_expression("0"), ""))

    def _list_vectorized_lengths(self, call: ast.Call) -> list[_Size]:
        """Return the lengths of the arguments that hold either one value for each outcome or one for all."""
        family, arguments = call.family, call.arguments
        if family in ("ordered_logistic", "ordered_probit"):
            return [*map(self._get_length, arguments[:2])]
        if not family.endswith("_glm"):
            is_vectorized = call.function == "fma" or (family and not _MULTIVARIATE_FAMILY.match(family))
            return [*map(self._get_length, arguments)] if is_vectorized else []
        index = 2 if family.startswith("binomial") else 1
        # The coefficients are never per row, and nor are the intercepts of a model with categories.
        has_categories = family.startswith(("categorical", "ordered"))
        others = () if has_categories else (arguments[index + 1], *arguments[index + 3 :])
        return [*map(self._get_length, arguments[:index] + others), self._get_row_count(arguments[index])]

    def _get_length(self, argument: ast.Expr) -> _Size:
        shape = self._shapes.infer_shape(argument)
        description = "" if shape == () else f"the length of {self._program.quote_node(argument)}"
        return _Size(ast.Call("bb_length", (argument,)), description, shape)

    def _get_row_count(self, predictors: ast.Expr) -> _Size:
        """A row vector of predictors applies to every outcome, as a scalar does."""
        shape = self._shapes.infer_shape(predictors)
        description = f"the number of rows of {self._program.quote_node(predictors)}"
        return _Size(ast.Call("bb_rows", (predictors,)), description, shape and shape[:-1])

    def _check_assignment(self, statement: ast.Stmt) -> Iterator[ast.Stmt]:
        match statement:
            case ast.Declare(value=ast.Expr() as value, symbol=symbol) | ast.Assign(
                ast.Name(symbol=ast.Symbol() as symbol), "=", value
            ):
                declared_shape = self._shapes.get_declared_shape(symbol)
            case _:
                return
        if declared_shape and declared_shape != self._shapes.infer_shape(value):
            # Stan lets a variable with no elements take any size.
            guards = [build_expression("$size > 0", size=size) for size in symbol.shape]
            for axis, size in enumerate(symbol.shape, start=1):
                actual_size = build_expression("dims($name)[$axis]", name=symbol, axis=axis)
                first = _Size(actual_size, f"the size of the value for {symbol.name}")
                yield self._build_check(statement, first, _Size(size, "its declared size"), guards)
