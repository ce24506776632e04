"""The weighted program in which each row's terms keep all their constants."""

from dataclasses import replace
from functools import partial, reduce

from bbstan.analysis.outcome_density import UnknownDensityError
from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.analysis.terms.term import Form, Role, Sum, Term
from bbstan.frontend import Source, ast
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.signatures import normalize_density_name
from bbstan.transforms.weighting.inputs import WeightInput, declare_weights
from bbstan.transforms.weighting.program import weight_terms


def build_likelihood_program(
    analysis: ProgramAnalysis, weight_input: WeightInput, is_optimized: bool = True
) -> Source:
    """Return a weighted program whose derivative in each weight is that row's log likelihood with its constants.

    Unless it `is_optimized`, it calls a built-in density for each row, and has no closed forms.
    """
    flow, builder = analysis.flow, ProgramBuilder(analysis.flow.program)
    count = reduce(partial(ast.Binary, "+"), [group.size for group in analysis.groups])
    weights = declare_weights(builder, weight_input, f"{flow.prefix}weight", count)
    whole_terms = ProgramAnalysis(
        flow, _keep_multinomials_whole(analysis, list(map(_weight_constants, analysis.sums))), analysis.groups
    )
    weight_terms(
        builder, whole_terms, weights, weights_prior=False, is_optimized=is_optimized, keeps_constants=True
    )
    builder.rewrite_nodes(restore_density_constants)
    return builder.to_source()


def _weight_constants(statement_sum: Sum) -> Sum:
    """Give a row the constants that are added to its mixture, as in `log(0.5) + log_sum_exp(...)`."""
    site, terms = statement_sum
    mixtures = [term for term in terms if term.rows and term.call and term.call.function == "log_sum_exp"]
    if not mixtures:
        return statement_sum
    row = mixtures[0]
    return Sum(
        site,
        [
            replace(term, role=row.role, rows=row.rows, groups=row.groups)
            if term.role is Role.CONSTANT
            else term
            for term in terms
        ],
    )


def _keep_multinomials_whole(analysis: ProgramAnalysis, sums: list[Sum]) -> list[Sum]:
    """Make each multinomial one scalar term, since weighting it by cell drops the multinomial coefficient."""

    def convert_term(term: Term) -> Term:
        if term.rows and term.is_multinomial:
            if term.rows.axis >= 0:
                raise UnknownDensityError.from_node(
                    analysis.flow.program,
                    term.node,
                    "is one joint observation, whose cells are not independent",
                )
            return replace(term, form=Form.SCALAR)
        if any(leaf.is_multinomial for leaf in term.iter_leaves()):
            return replace(term, parts=_keep_multinomials_whole(analysis, term.parts))
        return term

    return [Sum(site, list(map(convert_term, terms))) for site, terms in sums]


def restore_density_constants(_: ast.Node, node: ast.Node) -> ast.Node:
    """A rewrite rule that turns `_lupdf` into `_lpdf`, also where `reduce_sum` names it."""
    match node:
        case ast.Call(function) if node.suffix.startswith("lup"):
            return replace(node, function=normalize_density_name(function))
        case ast.Name(name, symbol=None):
            return replace(node, name=normalize_density_name(name))
    return node
