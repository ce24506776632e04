"""The expression for a term's weights, in the main program or in a weighted copy of a function."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bbstan.analysis.dataflow.frames import DataFlow, Frame, Site
from bbstan.analysis.dataflow.values import WEIGHTS, RowRef, Selection
from bbstan.analysis.observations.count_rules import SCALAR_COUNT_ROW
from bbstan.analysis.terms.term import Term, WeightGroup
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Symbol
from bbstan.frontend.printer import format_expression
from bbstan.frontend.rewriting import create_type_spec, create_variable

_MEAN = Selection.from_template(ast.Call("mean", (WEIGHTS,)), None, is_single=True)


class TermWeights(NamedTuple):
    """Weights that a caller gives to a term, in place of those of its classification."""

    vector: Expr
    rows: RowRef
    """How the term selects from `vector`."""


@dataclass
class WeightingPlan:
    """The weights of one program, and what its rewriting has needed so far."""

    flow: DataFlow
    group_vectors: Mapping[WeightGroup, Expr]
    prior_weight: Expr | None
    term_weights: Mapping[Term, TermWeights]
    counters: Mapping[Site, ast.Name]
    is_optimized: bool
    """True to prefer speed to staying close to the user's program."""
    keeps_constants: bool
    function_copies: list[ast.FunctionDefinition] = field(default_factory=list)
    selector_symbols: set[Symbol] = field(default_factory=set)
    """The variables by which weights are selected."""
    weighted_blocks: set[str] = field(default_factory=set)

    def get_rows(self, term: Term) -> RowRef | None:
        return self.term_weights[term].rows if term in self.term_weights else term.rows

    def get_vector(self, term: Term, group_index: int = 0) -> Expr:
        """Return the vector of the main program from which a term selects its weights."""
        if term in self.term_weights:
            return self.term_weights[term].vector
        return self.group_vectors[term.groups[group_index]]

    def has_rows(self, term: Term) -> bool:
        return any(map(self.get_rows, term.iter_leaves()))


class WeightScope:
    """The weights as seen from one frame. A function cannot read them, so its copy takes them as arguments."""

    def __init__(self, plan: WeightingPlan, frame: Frame, caller: "WeightScope | None" = None) -> None:
        self.plan, self.frame, self.caller = plan, frame, caller
        self.formal_arguments: list[ast.Argument] = []
        self.actual_arguments: list[Expr] = []
        self._variables: dict[str, Expr] = {}

    def get_prior_weight(self) -> Expr | None:
        if not self.caller:
            return self.plan.prior_weight
        weight = self.caller.get_prior_weight()
        return weight and self._pass_argument(weight)

    def get_term_weights(self, term: Term, group_index: int = 0) -> Expr:
        """Return the weight of a term's row, or a vector that starts with the weights of its rows."""
        rows = self.plan.get_rows(term)
        assert rows
        counts_table_rows = rows == SCALAR_COUNT_ROW and term.groups[group_index].keys
        return self._apply_selections(
            self.plan.get_vector(term, group_index), [_MEAN] if counts_table_rows else rows.path
        )

    def _apply_selections(self, weights: Expr, path: Sequence[Selection]) -> Expr:
        """Apply the program's own selections to the weights, each in the frame that made it."""
        local_path = [selection for selection in path if selection.call is self.frame.call]
        if self.caller:
            weights = self._pass_argument(
                self.caller._apply_selections(weights, path[: len(path) - len(local_path)])
            )
        for selection in local_path:
            self.plan.selector_symbols |= selection.symbols
            weights = selection.apply_to(weights)
        return weights

    def _pass_argument(self, value: Expr) -> Expr:
        """Return the argument through which the function receives an expression of its caller."""
        key = format_expression(value)
        if key not in self._variables:
            name = f"{self.plan.flow.prefix}given_{len(self._variables) + 1}_"
            self._variables[key] = create_variable(name, value.type)
            self.formal_arguments.append(ast.Argument(create_type_spec(value.type), name))
            self.actual_arguments.append(value)
        return self._variables[key]
