"""Build the whole weighted program from a `ProgramAnalysis`."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from bbstan.analysis.dataflow.frames import DataFlow
from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.analysis.terms.term import Term
from bbstan.frontend import Source, ast
from bbstan.frontend.ast import Expr, Stmt, Symbol
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.rewriting import Rewrites, build_statement, build_statements, create_variable
from bbstan.frontend.types import REAL, VECTOR
from bbstan.transforms.weighting.inputs import WeightInput, declare_weights
from bbstan.transforms.weighting.terms import TermRewriter
from bbstan.transforms.weighting.weights import TermWeights, WeightingPlan

_ONE = ast.IntLiteral(1)


def build_weighted_program(
    analysis: ProgramAnalysis,
    weight_input: WeightInput,
    weights_prior: bool = False,
) -> Source:
    """Return the program in which each observation's terms are multiplied by its weight.

    Parameters
    ----------
    analysis : ProgramAnalysis
    weight_input : WeightInput
    weights_prior : bool
        Whether one more weight, the last, multiplies the prior.
    """
    prefix, builder = analysis.flow.prefix, ProgramBuilder(analysis.flow.program)
    count = _sum_sizes([*(group.size for group in analysis.groups), *[_ONE] * weights_prior])
    if weight_input in ("data", "readable") and any(symbol.scope != "data" for symbol in count.symbols):
        # The data block cannot read a size that transformed data compute.
        count = ast.Name(f"{prefix}count")
        builder.append_statements("data", build_statements("int $count;", count=count))
    weights = declare_weights(builder, weight_input, f"{prefix}weight", count)
    weight_terms(builder, analysis, weights, weights_prior, is_optimized=weight_input != "readable")
    return builder.to_source(keep_comments=weight_input == "readable")


def weight_terms(
    builder: ProgramBuilder,
    analysis: ProgramAnalysis,
    weights: Expr,
    weights_prior: bool,
    *,
    is_optimized: bool = True,
    keeps_constants: bool = False,
    term_weights: Mapping[Term, TermWeights] | None = None,
    rewrites: Rewrites | None = None,
) -> None:
    """Weight the terms of the program in `builder`, whose original statements must not have been rewritten yet.

    Parameters
    ----------
    builder : ProgramBuilder
    analysis : ProgramAnalysis
    weights : Expr
        The vector of all weights, in the order of `analysis.groups`. The caller declares it.
    weights_prior : bool
        Whether it has one more element, which multiplies the prior.
    is_optimized : bool
        Whether to vectorise loops and use closed forms.
    keeps_constants : bool
        Whether a closed form has the constants that `~` drops.
    term_weights : mapping, optional
        Other weights for some terms.
    rewrites : Rewrites, optional
        The caller's own changes to the main program, to be applied in the same pass.
    """
    flow, rewrites = analysis.flow, Rewrites() if rewrites is None else rewrites
    sizes, vectors = [group.size for group in analysis.groups], dict.fromkeys(analysis.groups, weights)
    declarations: list[Stmt] = []
    if len(sizes) > 1 or weights_prior or not isinstance(weights, ast.Name):
        # With a vector for each group, an index past its end is an error and not another group's weight.
        for index, group in enumerate(analysis.groups):
            vectors[group] = create_variable(f"{flow.prefix}weight_{index + 1}", VECTOR)
            bindings: dict[str, Any] = {
                "n": group.size,
                "start": _sum_sizes([*sizes[:index], _ONE]),
                "w": weights,
            }
            declarations += build_statements(
                "vector[$n] $part = segment($w, $start, $n);", part=vectors[group], **bindings
            )
    prior_weight = create_variable(f"{flow.prefix}prior", REAL) if weights_prior else None
    if prior_weight:
        template = "real $prior = $w[$last];"
        declarations += build_statements(
            template, prior=prior_weight, w=weights, last=_sum_sizes([*sizes, _ONE])
        )

    plan = WeightingPlan(
        flow,
        vectors,
        prior_weight,
        term_weights or {},
        analysis.unit_maps.counters,
        is_optimized,
        keeps_constants,
    )
    TermRewriter(plan, flow.main, rewrites).rewrite_frame(analysis.sums)
    _record_source_rows(rewrites, flow, plan.selector_symbols)
    _guard_dead_branches(rewrites, flow)
    _reset_work_arrays(rewrites, flow)
    builder.rewrite_nodes(rewrites)
    for name, units in analysis.unit_maps.data.items():
        builder.append_statements("data", build_statements("array[$n] int $units;", n=len(units), units=name))
    builder.append_statements("functions", plan.function_copies)
    first_block = "transformed parameters" if "transformed parameters" in plan.weighted_blocks else "model"
    builder.prepend_statements(first_block, declarations)


def _sum_sizes(sizes: Sequence[Expr]) -> Expr:
    return reduce(lambda left, right: ast.Binary("+", left, right), sizes)


def _record_source_rows(rewrites: Rewrites, flow: DataFlow, selector_symbols: set[Symbol]) -> None:
    """Where transformed data gather scattered rows, record the row that each element came from."""
    for declaration in flow.program.get_declarations("transformed data"):
        symbol = declaration.symbol
        if symbol in flow.gathers and symbol in selector_symbols:
            name = flow.get_source_rows_name(symbol)
            template = "array[$n] int $rows = rep_array(1, $n);"
            rewrites.insert_before(declaration, build_statements(template, n=symbol.shape[0], rows=name))
            for assignment, (index, source_row) in flow.gathers[symbol].items():
                rewrites.insert_before(
                    assignment, build_statements("$rows[$i] = $row;", rows=name, i=index, row=source_row)
                )


def _reset_work_arrays(rewrites: Rewrites, flow: DataFlow) -> None:
    """Fill each work array with NaN at the start of each iteration, so that no row can pass anything to the next."""
    for loop, declarations in flow.work_arrays.items():
        for declaration in declarations:
            unset = ast.Declare(declaration.type_spec, f"{flow.prefix}empty")
            reset = build_statement(
                "{ $declare; $x = $unset; }", declare=unset, x=declaration.name, unset=unset.name
            )
            rewrites.insert_before(loop.body, [reset])


def _guard_dead_branches(rewrites: Rewrites, flow: DataFlow) -> None:
    """Reject in branches that were not weighted, in case the program is run with other data."""
    for branch in flow.dead_branches:
        if any(isinstance(node, ast.Tilde | ast.TargetIncrement) for node in branch.walk()):
            rejection = 'reject("This branch is not weighted: the data that bbstan saw do not reach it.");'
            rewrites.insert_before(branch, build_statements(rejection))
