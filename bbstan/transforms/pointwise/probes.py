"""Replace the probabilities of the outcome in a weighted program by other expressions, called probes.

The weighted program calls each density for one row at a time, so a probe's value is attributed to that row.
"""

import zlib
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Literal

from bbstan.analysis.dataflow.frames import BoundExpr, DataFlow, Frame
from bbstan.analysis.dataflow.sizes import DeclaredSizes
from bbstan.analysis.dataflow.statements import run_row_analysis
from bbstan.analysis.outcome_density import (
    UnknownDensityError,
    find_defining_sites,
    find_operands,
    is_builtin_density,
)
from bbstan.frontend import Source, ast, parse
from bbstan.frontend.ast import Expr
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.naming import GIVEN_WEIGHT_COUNT, GIVEN_WEIGHTS
from bbstan.frontend.printer import format_expression
from bbstan.frontend.rewriting import Rewrites, build_expression, to_expression
from bbstan.frontend.signatures import find_vectorized_arguments
from bbstan.transforms.pointwise.tangents import Differentiator

_Kind = Literal["density", "event", "normalizer"]
"""An event is a cdf that is added, as for a censored row. A normalizer is one that is subtracted, as in truncation."""


@dataclass(frozen=True)
class Probe:
    """What to put in place of each log probability of the outcome: the sum of the selected parts, or 0."""

    keeps_probability: bool = False
    adds_jacobian: bool = False
    """Add the log absolute derivative of the variate in the outcome."""
    jacobian_sign: int = 1
    """With -1, subtract it instead."""
    adds_slope_sign: bool = False
    """Add the sign of that derivative."""
    offset: float = 0.0
    """Add this for each element of the variate."""
    offsets_only_densities: bool = False
    """Add no `offset` to a probability function or a cdf."""
    is_truncated: bool = False
    """Add an arbitrary function of the family and its arguments, and put the same function in place of each
    normalizer. The two cancel only if the normalizer belongs to the density."""
    variate: int | None = None
    """With `keeps_probability`, evaluate each discrete density at this value."""


class ProbeBuilder:
    """Finds the probabilities of the outcomes in a weighted program, and builds the program for any `Probe`.

    Raises `UnknownDensityError` if a variate is not an invertible elementwise transformation of an outcome.
    """

    def __init__(self, source: Source, sizes: DeclaredSizes, prefix: str, outcomes: Collection[str]) -> None:
        program = parse(source)
        data = {**sizes.data, GIVEN_WEIGHT_COUNT: 0, GIVEN_WEIGHTS: []}
        self.flow = DataFlow(
            program, DeclaredSizes(program, data, sizes.stan_evaluator, sizes.by_column), f"{prefix}probe_"
        )
        run_row_analysis(self.flow)
        self.outcomes = outcomes
        self.differentiator = Differentiator(self.flow, outcomes)
        self._sites: dict[Frame, dict[Expr, _Kind]] = defaultdict(dict)
        self._visited: set[BoundExpr] = set()
        for frame in self.flow.main.iter_frames():
            for site in frame.increments.values():
                if isinstance(site.statement, ast.TargetIncrement):
                    self._find_sites(BoundExpr(site.expression, frame), is_subtracted=False)
        self._differentiate_variates(self.differentiator)

    @property
    def kinds(self) -> set[str]:
        return {kind for sites in self._sites.values() for kind in sites.values()}

    def _find_sites(self, expression: BoundExpr, is_subtracted: bool) -> None:
        node, frame = expression
        if expression in self._visited or not expression.value.densities:
            return
        self._visited.add(expression)
        if _get_cdf_call(node):
            self._sites[frame][node] = "normalizer" if is_subtracted else "event"
        elif isinstance(node, ast.Call) and is_builtin_density(node):
            variate = node.arguments[0]
            is_indicator = isinstance(variate, ast.Binary) and variate.operator in ("==", "!=", ">")
            if self.differentiator.depends_on_outcome(variate, frame) and not is_indicator:
                self._sites[frame][node] = "density"
        else:
            negated = [site.expression for site in find_defining_sites(expression) if site.operator == "-="]
            match node:
                case ast.Binary("-", _, operand) | ast.Unary("-", operand):
                    negated.append(operand)
                case ast.Binary("*", coefficient, operand) if _has_minus_sign(coefficient):
                    negated.append(operand)
            for item in find_operands(expression):
                self._find_sites(item, is_subtracted != (item.node in negated))

    def _differentiate_variates(self, differentiator: Differentiator) -> dict[BoundExpr, Expr]:
        """Return the tangent of each continuous density's variate, and check the variates of the discrete ones."""
        tangents = {}
        for frame, sites in self._sites.items():
            for call in (node for node, kind in sites.items() if kind == "density"):
                assert isinstance(call, ast.Call)
                variate = call.arguments[0]
                is_vectorized = find_vectorized_arguments(call.family, [item.type for item in call.arguments])
                if variate.type.is_scalar and any(is_vectorized):
                    raise UnknownDensityError(f"One value is the variate of several {call.family} densities.")
                if call.suffix.endswith("pmf") or call.family == "dirichlet":
                    Differentiator(self.flow, self.outcomes, is_discrete=True).differentiate(variate, frame)
                else:
                    tangents[BoundExpr(call, frame)] = differentiator.differentiate(variate, frame)
        return tangents

    def build_program(self, probe: Probe) -> Source:
        differentiator = Differentiator(self.flow, self.outcomes)
        needs_tangents = probe.adds_jacobian or probe.adds_slope_sign
        tangents = self._differentiate_variates(differentiator) if needs_tangents else {}

        def collect_rewrites(frame: Frame) -> Rewrites:
            rewrites = Rewrites()
            for node, kind in self._sites.get(frame, {}).items():
                tangent = tangents.get(BoundExpr(node, frame))
                rewrites.update_node(node, partial(_create_probe_expression, probe, kind, tangent))
            for call, callee in frame.callees.items():
                if isinstance(call, ast.Call) and call.definition and (inner := collect_rewrites(callee)):
                    rewrites.replace_node(
                        call, differentiator.specialize_call(call, call.definition, callee, inner)
                    )
            return rewrites

        builder, main_rewrites = ProgramBuilder(self.flow.program), collect_rewrites(self.flow.main)
        differentiator.insert_prologues(self.flow.main, main_rewrites)
        builder.rewrite_nodes(main_rewrites)
        builder.append_statements("functions", differentiator.functions)
        builder.prepend_statements("transformed data", differentiator.seeds.values())
        return builder.to_source()


def _has_minus_sign(node: Expr) -> bool:
    if isinstance(node, ast.Binary) and node.operator == "*":
        return _has_minus_sign(node.left) != _has_minus_sign(node.right)
    return isinstance(node, ast.Unary) and node.operator == "-"


def _get_cdf_call(node: Expr) -> ast.Call | None:
    """Return a cdf call of `node` if it is the log probability of an interval under one built-in distribution."""
    match node:
        case ast.Call() if node.suffix in ("lcdf", "lccdf") and not node.definition:
            return node
        case ast.Call("log1m_exp" | "log", (operand,)):
            is_cdf = isinstance(operand, ast.Call) and operand.suffix == "cdf" and not operand.definition
            if node.function == "log":
                return operand if is_cdf and isinstance(operand, ast.Call) else None
            return _get_cdf_call(operand)
        case ast.Call("log_diff_exp", (left, right)):
            first, second = _get_cdf_call(left), _get_cdf_call(right)
            if first and second and _format_distribution(first) == _format_distribution(second):
                return first
    return None


def _format_distribution(call: ast.Call) -> list[str]:
    return [call.function, *map(format_expression, call.arguments[1:])]


def _sum_elements(expression: Expr, rank: int) -> Expr:
    return build_expression("sum($x)", x=expression) if rank else expression


def _create_probe_expression(probe: Probe, kind: _Kind, tangent: Expr | None, node: Expr) -> Expr:
    call = _get_cdf_call(node) or node
    assert isinstance(call, ast.Call)
    variate, *arguments = call.arguments
    if kind == "normalizer" and not probe.is_truncated:
        return node
    parts: list[Expr] = []
    if probe.is_truncated:
        # Irrational coefficients make the function differ between families and between orders of the arguments.
        phase = to_expression(zlib.crc32(call.family.encode()) / 2**32)
        for position, argument in enumerate(arguments, start=2):
            total = _sum_elements(argument, argument.type.rank)
            phase = build_expression("$phase + sqrt($k) * $x", phase=phase, k=position, x=total)
        parts.append(build_expression("sin($phase)", phase=phase))
    if kind == "normalizer":
        return parts[0]
    if probe.keeps_probability:
        is_moved = probe.variate is not None and kind == "density"
        parts.append(
            replace(call, arguments=(to_expression(probe.variate or 0), *arguments)) if is_moved else node
        )
    else:
        # The embedded engine cannot run a branch on a parameter if nothing uses its result.
        operands = [
            item
            for item in call.arguments
            if item.type.base not in ("int", "unknown") and not item.type.is_nested
        ]
        parts += [
            build_expression("0 * atan($x)", x=_sum_elements(item, item.type.rank)) for item in operands
        ]
    if tangent:
        template = "$sign * log(abs($d))" if probe.adds_jacobian else "$d ./ abs($d)"
        parts.append(
            _sum_elements(build_expression(template, d=tangent, sign=probe.jacobian_sign), variate.type.rank)
        )
    if probe.offset and (call.suffix.endswith("pdf") or not probe.offsets_only_densities):
        count = build_expression("num_elements($x)", x=variate) if variate.type.rank else ast.IntLiteral(1)
        parts.append(build_expression("$offset * $count", offset=probe.offset, count=count))
    return reduce(partial(ast.Binary, "+"), parts) if parts else ast.RealLiteral("0.0")
