"""The state that the classification rules share."""

from collections.abc import Iterable, Sequence

from bbstan.analysis.dataflow.values import MANY_ROWS, ONE_ROW, RowRef, Selection
from bbstan.analysis.observations.outcomes import Outcomes
from bbstan.analysis.refusals import JOINT_TERM_ADVICE, format_names
from bbstan.analysis.terms.term import Role, Term, WeightGroup
from bbstan.frontend import ast
from bbstan.frontend.rewriting import refer_to_symbol


class Classification:
    """A classification in progress. A rule decides a term's role by calling one of the `mark_` methods."""

    def __init__(self, outcomes: Outcomes, terms: Sequence[Term]) -> None:
        self.outcomes, self.sizes = outcomes, outcomes.sizes
        self.terms = terms
        """The terms that depend on parameters."""
        self.outcome_terms: list[Term] = []
        """The terms that plainly give the probability of an outcome. The other terms are judged against them."""
        self.trial_groups: dict[object, tuple[WeightGroup, ...]] = {}
        """The weights of each binomial of scalars."""
        self.rule_name = ""
        """The rule that is being applied."""

    def mark_role(self, term: Term, role: Role) -> None:
        if term.enclosing_variates and role is not Role.LIKELIHOOD and self.is_in_outcome_density(term):
            raise self.outcomes.create_joint_term_error(
                term, "this part of the outcome's density belongs to no one row."
            )
        term.role, term.rule = role, self.rule_name

    def mark_ambiguous(self, term: Term, cause: str) -> None:
        """Refuse a term that may be prior or likelihood, unless the user has named the outcome."""
        if not self.outcomes.user_named:
            raise self.outcomes.create_refusal(term, cause)
        self.mark_role(term, Role.ASSUMED_PRIOR)

    def mark_rows(self, term: Term, refs: Iterable[RowRef]) -> None:
        """Make a term likelihood, with the row or rows on which all of `refs` agree."""
        outcomes = self.outcomes
        refs = sorted(refs, key=lambda ref: (ref.role == "index", not ref.is_exact, ref.name))
        if not term.value.variates and not term.value.has_prior:
            refs += [ref for ref in term.reads if ref.axis == MANY_ROWS and outcomes.get_table(ref.name)]
        names = {ref.name for ref in refs}
        if (
            len({(outcomes.get_table(ref.name), ref.axis, ref.path) for ref in refs}) > 1
            or not refs[0].is_aligned
        ):
            cause = f"the data enter as one joint term: this cannot be split by the rows of {format_names(names)}."
            raise outcomes.create_joint_term_error(term, cause, JOINT_TERM_ADVICE)
        self._check_not_lookup(term, refs[0])
        term.rows = refs[0]
        term.outcomes = outcomes.sort_names({ref.name for ref in refs if ref.role != "index"} or names)
        self.mark_role(term, Role.LIKELIHOOD)

    def _check_not_lookup(self, term: Term, ref: RowRef) -> None:
        """In `level[code[n]] ~ ...` the observations may be the codes rather than the levels."""
        sizes = self.sizes
        if ref.name in self.outcomes.user_named or sizes.symbols[ref.name].type.rank != 1 or not ref.path:
            return
        row_count = sizes.try_evaluate_key(sizes.keys[ref.name])
        for symbol in ref.path[0].symbols:
            if symbol.type.rank == 1 and row_count and len(sizes.data.get(symbol.name, ())) > row_count:
                cause = (
                    f"`{symbol.name}` repeats elements of `{ref.name}`, so either may hold the observations."
                )
                raise self.outcomes.create_refusal(term, cause)

    def is_in_outcome_density(self, term: Term) -> bool:
        return any(ref.name in self.outcomes.names for ref in term.enclosing_variates)

    @property
    def outcome_families(self) -> set[str]:
        return {family for term in self.outcome_terms for family in term.value.families}

    @property
    def row_parameters(self) -> frozenset[str]:
        """The parameters that have an element for each row of an outcome."""
        return frozenset().union(*map(self.sizes.find_parameters_sized_by, self.outcomes.tables))

    def find_counted_rows(self, term: Term) -> list[RowRef]:
        """Return the rows that a term stands for by being multiplied by their number, or by looping over it."""
        if term.value.counted_rows:
            return [term.value.counted_rows]
        for loop, frame in reversed(term.site.loops):
            match loop:
                case ast.For(_, ast.IntLiteral(1), high) if frame is term.site.frame:
                    if (key := self.sizes.get_key(high)) in self.sizes.keys:
                        row = Selection.from_subscript(refer_to_symbol(loop.symbol), frame.call)
                        return [RowRef(key, "data", ONE_ROW, (row,))]
        return []

    def find_counted_outcome_rows(self, term: Term) -> list[RowRef]:
        return [ref for ref in self.find_counted_rows(term) if self.outcomes.get_table(ref.name)]


def has_arithmetic_term(likelihood: Iterable[Term]) -> bool:
    """Return True if some of the likelihood has no density call, so that other arithmetic may be part of it."""
    return any(not term.value.variates for term in likelihood)


def find_matching_densities(term: Term, candidates: Iterable[Term]) -> list[Term]:
    """Return the candidates whose density has the family and the arguments of a cdf in `term`."""
    cdfs = {(density.family, density.argument_keys) for density in term.densities if density.is_cdf}
    return [
        other
        for other in candidates
        if other.site.frame is term.site.frame
        and any(
            (item.family, item.argument_keys) in cdfs for item in other.value.densities if not item.is_cdf
        )
    ]


def is_valid_at(ref: RowRef, term: Term) -> bool:
    """Return True if the selections of `ref` select the same rows where `term` is evaluated."""
    calls, loops = [frame.call for frame in term.site.frame.stack], term.site.loop_nodes
    return all(
        selection.call in calls
        and all(
            symbol.loop in loops or symbol.is_data or symbol.scope == "argument"
            for symbol in selection.symbols
        )
        for selection in ref.path
    )
