"""Split the densities of the effects, which the row analysis leaves whole because they are not likelihood."""

from collections.abc import Collection
from dataclasses import replace

from bbstan.analysis.dataflow.frames import DataFlow
from bbstan.analysis.dataflow.values import AbstractValue
from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.analysis.terms.splitting import SplitPriority, TermSplitter
from bbstan.analysis.terms.term import Form, Sum, Term
from bbstan.frontend import ast


def split_effect_terms(analysis: ProgramAnalysis, effects: Collection[str]) -> ProgramAnalysis:
    """Return a copy of `analysis` in which each term that reads `effects` and has no rows is split further."""
    splitter = _EffectSplitter(analysis.flow, effects)
    return replace(analysis, sums=list(map(splitter.refine_sum, analysis.sums)))


class _EffectSplitter(TermSplitter):
    """Also distributes `c * sum(...)`, and splits the bodies of user-defined functions, where they read an effect."""

    def __init__(self, flow: DataFlow, effects: Collection[str]) -> None:
        super().__init__(flow)
        self.effects = frozenset(effects)

    def get_priority(self, value: AbstractValue) -> SplitPriority:
        return SplitPriority.DENSITY if value.parameters & self.effects else super().get_priority(value)

    def split_call(self, term: Term, call: ast.Call) -> Term:
        has_effect_container = any(
            argument.value.parameters & self.effects and argument.node.type.rank
            for argument in term.arguments
        )
        if isinstance(term.node, ast.Truncated) or not has_effect_container:
            return term
        returns = term.site.frame.callees[call].returns.values()
        return replace(term, form=Form.CALL, parts=[self.split_site(site, term) for site in returns])

    def refine_sum(self, statement_sum: Sum) -> Sum:
        terms: list[Term] = []
        for term in statement_sum.terms:
            if term.form is Form.SCALAR and not term.rows and term.value.parameters & self.effects:
                terms += self.split_term(term, term.node)
            else:
                terms.append(
                    replace(term, parts=list(map(self.refine_sum, term.parts))) if term.parts else term
                )
        return Sum(statement_sum.site, terms)
