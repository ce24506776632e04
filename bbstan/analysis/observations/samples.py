"""Outcomes of one size: do their rows describe the same units, or independent samples?"""

from collections.abc import Iterable, Iterator, Sequence

from bbstan.analysis.observations.outcomes import Outcomes
from bbstan.analysis.refusals import format_names
from bbstan.analysis.terms.term import Form, Term
from bbstan.frontend import Program, ast
from bbstan.frontend.ast import Expr
from bbstan.frontend.printer import format_expression
from bbstan.frontend.types import COMPARISON_OPERATORS

_ELEMENTWISE_OPERATORS = ("-", "+", "*", "/", ".*", "./", *COMPARISON_OPERATORS)
_PAIRED_ADVICE = (
    "If row n of each describes the same unit, as before and after a treatment, give `paired=True` (`--paired`). "
    "If they are independent samples, as two arms of a trial are, give `paired=False` (`--no-paired`)."
)


def split_into_samples(outcomes: Outcomes, table: str, terms: list[Term]) -> list[list[Term]]:
    """Partition a table's terms by the set of outcomes that share their weights."""
    spec, names = outcomes.spec, outcomes.get_table_outcomes(table)
    has_one_size = len({outcomes.sizes.keys[name] for name in names}) == 1
    if (
        len(names) < 2
        or not has_one_size
        or spec.paired
        or (spec.paired is None and not spec.refuses_ambiguity)
    ):
        return [terms]
    term_outcomes = {term: outcomes.find_row_variables(term) & outcomes.names for term in terms}
    strong_links = list(_find_strong_links(outcomes, table, term_outcomes))
    samples = _find_components(names, [*strong_links, *_find_weak_links(outcomes, table, term_outcomes)])
    if spec.paired is None:
        if len(samples) == 1:
            return [terms]
        cause = (
            f"cannot tell whether {format_names(samples[0])} and {format_names(samples[1])} describe the same units: "
            "they have the same number of rows, but nothing in the program ties them together."
        )
        raise outcomes.create_ambiguity_error(
            next(term for term in terms if term_outcomes[term] & samples[1]), cause, _PAIRED_ADVICE
        )
    if len(samples) == 1 and len(outcomes.tables) == 1:
        samples = _find_components(names, strong_links)
        if len(samples) == 1 and len(outcomes.variate_names.intersection(names)) > 1:
            cause = (
                f"`paired=False` separates {format_names(names)}, but the program ties their rows together."
            )
            raise outcomes.create_refusal(terms[0], cause, "Leave `paired` out.")
    if len(samples) == 1:
        return [terms]
    indices = {term: _find_sample_index(outcomes, term, samples, term_outcomes) for term in terms}
    return [[term for term in terms if indices[term] == index] for index in sorted(set(indices.values()))]


def _find_strong_links(
    outcomes: Outcomes, table: str, term_outcomes: dict[Term, set[str]]
) -> Iterator[set[str]]:
    """Yield sets of outcomes whose rows the program treats as the same units."""
    yield from term_outcomes.values()
    for parameter in outcomes.sizes.find_parameters_sized_by(table):
        yield {
            name for term, names in term_outcomes.items() if parameter in term.parameters for name in names
        }
    for term, names in term_outcomes.items():
        # `-rate * sum(t)` is not a likelihood by itself: it belongs with `sum(event) * log(rate)`.
        is_only_reader = not any(
            names & other_names for other, other_names in term_outcomes.items() if other is not term
        )
        if is_only_reader and term.form is Form.CONTAINER and not term.value.parameters:
            partners = [
                other
                for other in term_outcomes
                if not other.value.variates and other.parameters & term.parameters
            ]
            yield {name for other in partners for name in term_outcomes[other]}
    for declaration in outcomes.flow.program.get_declarations("data"):
        bounds = declaration.type_spec.constraints.values()  # as in `vector<lower=first>[N] second`
        yield {declaration.name, *(bound.name for bound in bounds if isinstance(bound, ast.Name))}


def _find_weak_links(
    outcomes: Outcomes, table: str, term_outcomes: dict[Term, set[str]]
) -> Iterator[set[str]]:
    """Yield sets of outcomes that share a covariate or are combined row by row.

    `paired=False` overrides these: two samples may be taken at the same doses, and `mean(second - first)`
    needs no pairs.
    """
    for name, symbol in outcomes.sizes.symbols.items():
        if symbol.scope == "data" and outcomes.get_table(name) == table:
            readers = [term for term in term_outcomes if any(ref.name == name for ref in term.row_reads)]
            yield {outcome for term in readers for outcome in term_outcomes[term]}
    for operands in iter_elementwise_operands(outcomes.flow.program):
        match operands:
            case ast.Name(first), ast.Name(second):
                yield {first, second}
            case ast.Index(ast.Name(first), (ast.Name(), *_) as subscripts), ast.Index(
                ast.Name(second), other_subscripts
            ):
                if list(map(format_expression, subscripts)) == list(map(format_expression, other_subscripts)):
                    yield {first, second}


def iter_elementwise_operands(program: Program) -> Iterator[tuple[Expr, Expr]]:
    """Yield the operands of each expression outside the model block such as `second[n] - first[n]`."""
    pooled: set[Expr] = set()
    for node in program.iter_nodes("transformed data", "transformed parameters", "generated quantities"):
        match node:
            case ast.Call("sum" | "mean", (ast.Binary("+") as total,)):
                pooled.add(total)  # `mean(first + second) / 2` pools two samples, and does not pair them.
            case ast.Binary(operator, left, right) if (
                operator in _ELEMENTWISE_OPERATORS and node not in pooled
            ):
                yield left, right
            case ast.Call("dot_product", (left, right)):
                yield left, right


def _find_components(names: Sequence[str], links: Iterable[set[str]]) -> list[set[str]]:
    """Return the connected components of `names`, in the order of their first members."""
    components = {name: {name} for name in names}
    for link in links:
        merged = {member for name in link & components.keys() for member in components[name]}
        components.update(dict.fromkeys(merged, merged))
    return [components[name] for name in names if name == min(components[name], key=names.index)]


def _find_sample_index(
    outcomes: Outcomes, term: Term, samples: list[set[str]], term_outcomes: dict[Term, set[str]]
) -> int:
    """A term with no outcome, such as a normaliser, joins the sample whose statement or parameters it shares."""
    same_statement = [other for other in term_outcomes if other.site is term.site]
    same_parameters = [other for other in term_outcomes if term.parameters <= other.parameters]
    for neighbors in ([term], same_statement, same_parameters):
        indices = [
            index
            for index, names in enumerate(samples)
            if any(term_outcomes[other] & names for other in neighbors)
        ]
        if len(indices) == 1:
            return indices[0]
    advice = "Add each sample's share of it in the statement that holds that sample's density."
    raise outcomes.create_refusal(
        term, "cannot tell which of the independent samples this belongs to.", advice
    )
