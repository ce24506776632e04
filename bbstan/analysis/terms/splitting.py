"""Split the log density into terms."""

from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum

from bbstan.analysis.dataflow.frames import DataFlow, Frame, Site
from bbstan.analysis.dataflow.provenance import reads_only_data
from bbstan.analysis.dataflow.values import (
    DATA_SUMMARY,
    MANY_ROWS,
    AbstractValue,
    RowRef,
    combine_elementwise,
    find_variate_refs,
    join_values,
)
from bbstan.analysis.refusals import create_refusal
from bbstan.analysis.terms.term import Form, Scaling, Sum, Term
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Node, Symbol
from bbstan.frontend.types import INT, REAL, ROW_VECTOR, VECTOR

_PARAMETER_DEPENDENT_SCOPES = ("transformed parameters", "model", "local")


class SplitPriority(IntEnum):
    """In a product, the operand of higher priority is split further, and the other is its coefficient."""

    NONE = 0
    READS_SIZE = 1
    ROW_COUNT = 2
    DATA_SUMMARY = 3
    SUM_OVER_ROWS = 4
    DENSITY = 5


class TermSplitter:
    """Splits what a program adds to its target. Subclasses may override `get_priority` and `split_call`."""

    def __init__(self, flow: DataFlow) -> None:
        self.flow = flow
        self._open_accumulators: list[Symbol] = []

    def split_increments(self, frame: Frame) -> list[Sum]:
        """Return everything that a frame adds to the target."""
        sums = []
        for site in frame.increments.values():
            if isinstance(site.statement, ast.Call):
                parts = self.split_increments(frame.callees[site.statement])
                sums.append(Sum(site, [Term(site, site.statement, Form.LP_CALL, parts=parts)]))
            else:
                sums.append(self.split_site(site, None))
        return sums

    def split_site(self, site: Site, parent: Term | None) -> Sum:
        for node in site.expression.walk():
            if isinstance(node, ast.Call) and node.function.endswith("_lp"):
                cause = f"`{node.function}` adds to the target in the middle of another term."
                raise create_refusal(
                    self.flow.program, site.statement, cause, "Call it in a statement of its own."
                )
        term = Term(site, site.expression, context=site.control, parent=parent)
        if parent:
            term.context, term.enclosing_variates = (
                join_values([parent.context, site.control]),
                parent.enclosing_variates,
            )
        return Sum(site, list(self.split_term(term, site.expression)))

    def split_term(self, outer: Term, node: Expr) -> Iterator[Term]:
        """Split `node`, which has the sign and the coefficients of `outer`."""
        term = replace(outer, node=node, value=outer.site.frame.values[node])
        if not node.type.is_scalar:
            yield self._create_container_term(term) if node.type.rank else term
        elif branch := self._select_branch(term):
            yield from self.split_term(term, branch)
        elif rows := self._find_counted_derived_outcome(term):
            yield replace(
                term,
                form=Form.ROW_COUNT,
                value=AbstractValue(scalars=frozenset([rows.name]), counted_rows=rows),
            )
        elif definition := self._find_sum_definition(node):
            yield from self.split_term(term, definition)
        else:
            yield from self._split_operator(term)

    def _split_operator(self, term: Term) -> Iterator[Term]:
        match term.node:
            case ast.Binary("+" | "-" as operator, left, right):
                yield from self.split_term(term, left)
                yield from self.split_term(
                    replace(term, is_negated=term.is_negated != (operator == "-")), right
                )
            case ast.Unary("+" | "-" as operator, operand):
                yield from self.split_term(
                    replace(term, is_negated=term.is_negated != (operator == "-")), operand
                )
            case ast.Binary("*" | "/", left, right) as product if (
                left.type.is_scalar and right.type.is_scalar
            ):
                yield from self._distribute_product(term, product)
            case _:
                yield self._create_leaf(term)

    def _select_branch(self, term: Term) -> Expr | None:
        """Return the active branch of a conditional by which scalar data turn a sum over rows on or off."""
        node = term.node
        if not isinstance(node, ast.Conditional) or term.site.frame.caller or not _is_composite(term.value):
            return None
        condition = self.flow.sizes.evaluate_switch(node.condition)
        return None if condition is None else node.if_true if condition else node.if_false

    def _find_counted_derived_outcome(self, term: Term) -> RowRef | None:
        """Return the rows of an outcome in transformed data, if the term is its size or the counter that filled it."""
        flow, node = self.flow, term.node
        if node.type != INT or term.value.counted_rows or term.site.frame.caller:
            return None
        for symbol, sites in flow.main.assignments.items():
            if symbol.name in flow.derived_outcomes and symbol.scope == "transformed data":
                targets = [item.target for item in sites if isinstance(item, ast.Assign)]
                subscripts = [
                    item for target in targets if isinstance(target, ast.Index) for item in target.subscripts
                ]
                counters = {
                    item.symbol for item in subscripts if isinstance(item, ast.Name) and reads_only_data(item)
                }
                if (isinstance(node, ast.Name) and node.symbol in counters) or flow.sizes.is_first_size(
                    node, symbol
                ):
                    return RowRef(symbol.name, "data", 0)
        return None

    def _find_sum_definition(self, node: Expr) -> Expr | None:
        """Return the definition of `n` in `int n = sum(censored);`, which shows each row's contribution to it."""
        if not (isinstance(node, ast.Name) and node.symbol and node.symbol.scope == "transformed data"):
            return None
        sites = self.flow.main.get_assignments(node.symbol)
        if len(sites) != 1 or sites[0].loops or sites[0].operator != "=":
            return None
        definition = sites[0].expression
        functions = {item.function for item in definition.walk() if isinstance(item, ast.Call)}
        operators = {item.operator for item in definition.walk() if isinstance(item, ast.Binary)}
        is_additive = functions.isdisjoint({"mean", "sd"}) and operators.isdisjoint(
            {"*", "/", "^", "%", "%/%"}
        )
        return (
            definition
            if functions & {"sum", "dot_product"} and is_additive and reads_only_data(definition)
            else None
        )

    def _distribute_product(self, term: Term, product: ast.Binary) -> Iterator[Term]:
        """Expand `c * (a + b)`, `(a + b) * c` and `(a + b) / c`, if that may separate priors from rows."""
        values, inner, coefficient = term.site.frame.values, product.left, product.right
        if product.operator == "*" and self.get_priority(values[coefficient]) > self.get_priority(
            values[inner]
        ):
            inner, coefficient = coefficient, inner
        is_integer_division = product.operator == "/" and product.type == INT
        is_linear = self.get_priority(values[coefficient]) < SplitPriority.DENSITY and not is_integer_division
        if not is_linear or self.get_priority(values[inner]) is SplitPriority.NONE:
            yield term
            return
        context = join_values([term.context, values[coefficient]])
        scalings = (*term.scalings, Scaling(product.operator, coefficient))
        yield from self.split_term(replace(term, context=context, scalings=scalings), inner)

    def get_priority(self, value: AbstractValue) -> SplitPriority:
        axes = {ref.axis for ref in value.reads}
        if value.variates or value.has_prior:
            return SplitPriority.DENSITY
        if MANY_ROWS in axes:
            return SplitPriority.SUM_OVER_ROWS
        if DATA_SUMMARY in axes:
            return SplitPriority.DATA_SUMMARY
        if value.counted_rows:
            return SplitPriority.ROW_COUNT
        return SplitPriority.READS_SIZE if value.scalars & self.flow.sizes.keys.keys() else SplitPriority.NONE

    def _create_leaf(self, term: Term) -> Term:
        frame, call = term.site.frame, term.call
        if call and call in frame.pointwise:
            return replace(term, form=Form.DENSITY, value=frame.pointwise[call])
        if call and call in frame.callees:
            return self.split_call(term, call)
        if term.value.counted_rows and term.node.type == INT:
            return replace(term, form=Form.ROW_COUNT)
        values = [argument.value for argument in term.arguments]
        match term.node:
            case ast.Name(symbol=Symbol() as symbol):
                return self._split_stored_binomials(term) or self._split_accumulator(term, symbol)
            case ast.Call("sum", (container,)) if container.type.rank:
                return self._create_container_term(replace(term, node=container, value=values[0]))
            case ast.Call("log_mix", (_, components)) if (
                components.type.array_rank and components.type.rank == 2
            ):
                value = join_values([values[0].map_axes({}), values[1].map_axes({0: 0}, is_summary=False)])
                return replace(term, form=Form.MIXTURE, value=value)
            case ast.Call("dot_product" | "dot_self"):
                return replace(term, form=Form.DOT_PRODUCT, value=combine_elementwise(values))
            case ast.Binary("*", left, right) if (left.type, right.type) == (ROW_VECTOR, VECTOR):
                return replace(term, form=Form.DOT_PRODUCT, value=combine_elementwise(values))
        return term

    def _create_container_term(self, term: Term) -> Term:
        return self._split_stored_binomials(term) or replace(term, form=Form.CONTAINER)

    def _split_stored_binomials(self, term: Term) -> Term | None:
        """Split `log_lik` after `log_lik[n] = binomial_lpmf(...)`, so that its trials can be weighted."""
        frame, symbol = term.site.frame, term.node.symbol if isinstance(term.node, ast.Name) else None
        if symbol is None or symbol.scope not in _PARAMETER_DEPENDENT_SCOPES or symbol.type.rank > 1:
            return None
        sites = frame.get_assignments(symbol)
        if not sites or not all(site.operator == "=" and _is_binomial(site) for site in sites):
            return None
        is_added_once = len(term.site.loops) == frame.get_loop_depth(symbol)
        if not is_added_once or any(factor.rows for factor in term.get_scalings("*")):
            return None
        if _find_uses(symbol, frame) != {term.node}:
            return None
        return replace(term, form=Form.ACCUMULATOR, parts=[self.split_site(site, term) for site in sites])

    def split_call(self, term: Term, call: ast.Call) -> Term:
        """Split the body of one of the program's functions, unless it all belongs to one row or to the prior."""
        returns = list(term.site.frame.callees[call].returns.values())
        wraps_binomial = len(returns) == 1 and _is_binomial(returns[0])
        if not (_is_composite(term.value) or call.is_reduce_sum or wraps_binomial):
            return term
        if call.suffix:
            if call.suffix == "cdf" or isinstance(term.node, ast.Truncated) or not term.value.variates:
                return term
            term = replace(
                term, enclosing_variates=term.enclosing_variates | find_variate_refs(term.arguments[0].value)
            )
        return replace(term, form=Form.CALL, parts=[self.split_site(site, term) for site in returns])

    def _split_accumulator(self, term: Term, symbol: Symbol) -> Term:
        """Split a variable such as `lp`, if it only sums terms and nothing else reads it."""
        if symbol in self._open_accumulators:
            if term.scalings or term.is_negated:
                # `total = 0.9 * total + ...` gives each row a different coefficient.
                return replace(term, value=term.value.map_refs(RowRef.drop_alignment))
            return replace(term, form=Form.ACCUMULATOR)
        frame = term.site.frame
        sites, loop_depth = frame.get_assignments(symbol), frame.get_loop_depth(symbol)
        has_many_terms = any(len(site.loops) > loop_depth for site in sites) or term.value.has_prior
        is_only_summed = bool(sites) and all(site.operator in ("=", "+=", "-=") for site in sites)
        is_real_local = symbol.type == REAL and symbol.scope in _PARAMETER_DEPENDENT_SCOPES
        is_added_once = len(term.site.loops) == loop_depth
        if not (
            (has_many_terms or _is_composite(term.value))
            and is_only_summed
            and is_real_local
            and is_added_once
        ):
            return term
        self._open_accumulators.append(symbol)
        parts = [self.split_site(site, term) for site in sites]
        self._open_accumulators.pop()
        carried = {inner.node for part in parts for inner in part.terms if inner.form is Form.ACCUMULATOR}
        return (
            replace(term, form=Form.ACCUMULATOR, parts=parts)
            if _find_uses(symbol, frame) <= carried | {term.node}
            else term
        )


def _find_uses(symbol: Symbol, frame: Frame) -> set[Node]:
    """Return the nodes that read a variable, other than on the left of its own assignments."""
    assignments = [statement for statement in frame.assignments[symbol] if isinstance(statement, ast.Assign)]
    targets = {node for assignment in assignments for node in assignment.target.walk()}
    return {
        node for node in frame.values.keys() - targets if isinstance(node, ast.Name) and node.symbol is symbol
    }


def _is_binomial(site: Site) -> bool:
    node = site.expression
    return isinstance(node, ast.Call) and node in site.frame.pointwise and node.family.startswith("binomial")


def _is_composite(value: AbstractValue) -> bool:
    """Return True if a value may be the sum of several rows' terms, or of a prior and a likelihood."""
    if value.has_prior and (value.variates or value.reads):
        return True
    return any(not ref.is_aligned for ref in value.variates or value.reads)
