"""The program whose derivative in each weight is one prior statement's log density. It skips the likelihood."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bbstan.analysis.dataflow.values import ONE_ROW, RowRef, Selection
from bbstan.analysis.effects.hierarchy import get_variate_parameters
from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.analysis.terms.term import Term, iter_leaves
from bbstan.frontend import Source, ast
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.rewriting import Rewrites
from bbstan.transforms.grouping.program import find_effect_size_names, is_effect_normalizer
from bbstan.transforms.pointwise.likelihood import restore_density_constants
from bbstan.transforms.slicing import remove_dead_statements
from bbstan.transforms.weighting.inputs import declare_weights
from bbstan.transforms.weighting.program import weight_terms
from bbstan.transforms.weighting.weights import TermWeights


@dataclass(frozen=True)
class TermPartition:
    """The terms of a log density that depend on parameters, by their part in power-scaling."""

    analysis: ProgramAnalysis
    likelihood: Sequence[Term]
    effect_densities: Sequence[Term]
    priors: dict[ast.Node, list[Term]]
    """By statement, in program order. Each list includes the statement's constants."""


def partition_terms(
    analysis: ProgramAnalysis, likelihood: Collection[Term], effects: Collection[str]
) -> TermPartition:
    """Separate the priors from `likelihood`, and from the densities of the parameters in `effects`."""
    others = [term for term in analysis.terms if term.parameters and term not in likelihood]
    effect_terms = [term for term in others if not term.parameters.isdisjoint(effects)]
    size_names = find_effect_size_names(analysis, effects)
    effect_terms += [
        term
        for term in others
        if term not in effect_terms and is_effect_normalizer(term, effect_terms, size_names)
    ]
    priors: dict[ast.Node, list[Term]] = {}
    for term in sorted((term for term in others if term not in effect_terms), key=_get_offset):
        priors.setdefault(term.site.statement, []).append(term)
    for term in analysis.terms:
        if not term.parameters and term.site.statement in priors:
            priors[term.site.statement].append(term)
    return TermPartition(
        analysis, [term for term in analysis.terms if term in likelihood], effect_terms, priors
    )


def find_prior_parameters(terms: Sequence[Term]) -> frozenset[str]:
    """Return the parameters of which one statement's terms are the prior."""
    densities = [term for term in terms if term.value.has_prior]
    return frozenset().union(*map(get_variate_parameters, densities or terms))


def _get_offset(term: Term) -> int:
    span = term.site.statement.span
    return span.start if span else 0


def build_prior_program(partition: TermPartition, is_normalized: bool) -> Source:
    """Return a program whose last parameters are a weight for each prior statement, and one more.

    The last weight multiplies those terms of the likelihood that share a statement or an accumulator with other terms.
    The rest of the likelihood is removed. With `is_normalized`, densities keep their constants.
    """
    analysis, rewrites, sums = partition.analysis, Rewrites(), []
    for statement_sum in analysis.sums:
        terms = [term for term in iter_leaves([statement_sum]) if term.parameters]
        statement = statement_sum.site.statement
        if terms and isinstance(statement, ast.Stmt) and all(term in partition.likelihood for term in terms):
            rewrites.replace_node(statement, ast.Block(()))
        else:
            sums.append(statement_sum)

    builder, parts = ProgramBuilder(analysis.flow.program), [*partition.priors.values(), partition.likelihood]
    weights_name = f"{analysis.flow.prefix}weight"
    weights = declare_weights(builder, "parameters", weights_name, ast.IntLiteral(len(parts)))
    term_weights = {
        term: TermWeights(
            weights,
            RowRef(weights_name, "data", ONE_ROW, (Selection.from_subscript(ast.IntLiteral(number), None),)),
        )
        for number, terms in enumerate(parts, 1)
        for term in terms
    }
    weight_terms(
        builder,
        ProgramAnalysis(analysis.flow, sums),
        weights,
        weights_prior=False,
        is_optimized=False,
        term_weights=term_weights,
        rewrites=rewrites,
    )
    remove_dead_statements(builder)
    if is_normalized:
        builder.rewrite_nodes(restore_density_constants)
    return builder.to_source()
