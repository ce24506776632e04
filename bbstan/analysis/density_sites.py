"""The statements that define the distribution of an outcome or a group effect, once functions are inlined."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from bbstan.analysis.effects.hierarchy import get_variate_parameters, is_data_density
from bbstan.analysis.outcome_density import (
    check_constant_normalizers,
    check_likelihood_terms,
    find_group_outcomes,
    find_row_refs,
    is_builtin_density,
)
from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.analysis.terms.term import Form, Role, Term
from bbstan.analysis.use_def import build_dependency_graph, find_reachable_symbols
from bbstan.errors import UnsupportedModelError
from bbstan.frontend import Program, ast
from bbstan.frontend.printer import format_expression
from bbstan.frontend.rewriting import build_expression
from bbstan.frontend.signatures import DISCRETE_FAMILIES
from bbstan.frontend.types import COMPARISON_OPERATORS

GENERATED_QUANTITIES_ADVICE = "Simulate it in the program's generated quantities instead."


class SimulationError(UnsupportedModelError):
    """An outcome or a new group's effect cannot be simulated from the program's density."""

    @classmethod
    def from_node(
        cls, program: Program, node: ast.Node, cause: str, advice: str = GENERATED_QUANTITIES_ADVICE
    ) -> "SimulationError":
        return cls(f"{program.locate_node(node)}: `{program.quote_node(node)}` {cause}. {advice}")


@dataclass(frozen=True, eq=False)
class DensitySite:
    """A call of a built-in density or cdf, which is truncated to `lower < variate <= upper`."""

    statement: ast.Node
    call: ast.Call
    lower: ast.Expr | None = None
    upper: ast.Expr | None = None

    @staticmethod
    def from_node(statement: ast.Node, node: ast.Call | ast.Truncated) -> "DensitySite":
        if isinstance(node, ast.Call):
            return DensitySite(statement, node)
        is_inclusive = node.lower and node.density.family in DISCRETE_FAMILIES
        lower = build_expression("$bound - 1", bound=node.lower) if is_inclusive else node.lower
        return DensitySite(statement, node.density, lower, node.upper)


@dataclass(frozen=True, eq=False)
class RowLoop:
    """A loop whose every iteration adds the log density of one element of an outcome, in several terms."""

    loop: ast.For
    element: ast.Index
    """The element, such as `y[n]`."""
    terms: Sequence[Term]
    compared_values: Sequence[int]
    """The literals that the element is compared with, such as the 0 of a hurdle."""


@dataclass(frozen=True, eq=False)
class OutcomeLikelihood:
    """The likelihood of one outcome, or of several that share a multivariate density."""

    outcomes: tuple[str, ...]
    terms: Sequence[Term]
    sites: Sequence[DensitySite] = ()
    row_loop: RowLoop | None = None
    """None if each element's density is that of one of `sites`. Otherwise they are the components of a mixture."""
    notes: Sequence[str] = ()


def _get_data_root(expression: ast.Expr) -> str | None:
    root = ast.get_root_name(expression)
    return root.name if root and root.symbol and root.symbol.scope == "data" else None


def _is_builtin_density_term(term: Term) -> bool:
    return term.call is not None and is_builtin_density(term.call) and not term.site.frame.caller


def _list_cdf_calls(term: Term) -> list[ast.Call]:
    """Return the cdfs of a term that is the log probability of an interval, and none for any other term."""
    node, factors = term.node, term.get_scalings("*")
    if term.form is Form.ROW_COUNT and len(factors) == 1:  # as in `N * normal_lccdf(limit | mu, sigma)`
        node = factors[0].node
    nodes = node.arguments if isinstance(node, ast.Call) and node.function == "log_diff_exp" else [node]
    calls = [node for node in nodes if isinstance(node, ast.Call) and node.suffix in ("lcdf", "lccdf")]
    is_builtin = not term.site.frame.caller and not any(call.definition for call in calls)
    return calls if is_builtin and len(calls) == len(nodes) else []


def _describe_call(term: Term, call: ast.Call) -> list[object]:
    """Return the texts of a call's variate and arguments, its family, and when it runs."""
    return [*map(format_expression, call.arguments), call.family, term.site.loop_nodes, term.site.control]


def _describe_scalings(term: Term) -> list[tuple[str, str]]:
    return [
        (operator, format_expression(item.node)) for operator in "*/" for item in term.get_scalings(operator)
    ]


class SiteFinder:
    """Finds density sites among the terms of `analysis`. They may be unclassified, if the likelihood has no rows."""

    def __init__(self, analysis: ProgramAnalysis) -> None:
        self.analysis, self.program = analysis, analysis.flow.program
        self._graph = build_dependency_graph(self.program)
        data_sites = [term.site for term in analysis.terms if is_data_density(term)]

        def is_likelihood(term: Term) -> bool:
            if term.role:
                return term.role is Role.LIKELIHOOD
            may_normalize = not _is_builtin_density_term(term) and any(
                map(term.site.shares_loop_with, data_sites)
            )
            return is_data_density(term) or (bool(term.parameters) and may_normalize)

        self.likelihood_terms = terms = list(filter(is_likelihood, analysis.terms))
        names = set().union(*find_group_outcomes(analysis).values())
        if not any(
            term.enclosing_variates or any(not item.is_cdf for item in term.densities) for term in terms
        ):
            # Arithmetic does not mark its outcome, and it can be simulated only if that is an integer.
            symbols, indexes = analysis.flow.sizes.symbols, find_index_sizes(self.program)
            read_names = {ref.name for term in terms for ref in term.row_reads} - indexes.keys()
            integers = {name for name in read_names & symbols.keys() if symbols[name].type.base == "int"}
            names = (integers & names) or integers or names
        for term in self.likelihood_terms:
            if term.call and term.call.suffix.endswith(("pdf", "pmf")):
                names.add(_get_data_root(term.call.arguments[0]) or "")
        self.outcomes = tuple(
            item.name for item in self.program.get_declarations("data") if item.name in names
        )

    def _find_source_outcomes(self, expression: ast.Expr) -> set[str]:
        loops = [symbol.loop for symbol in expression.symbols if isinstance(symbol.loop, ast.ForEach)]
        symbols = find_reachable_symbols(
            self._graph, expression.symbols.union(*(loop.container.symbols for loop in loops))
        )
        return {symbol.name for symbol in symbols if symbol.scope == "data" and symbol.name in self.outcomes}

    def _find_term_outcomes(self, term: Term) -> set[str]:
        if term.call and term.call.suffix and (names := self._find_source_outcomes(term.call.arguments[0])):
            return names
        refs = term.value.variates or term.enclosing_variates or term.reads
        return {ref.name for ref in refs}.intersection(self.outcomes)

    def group_likelihood_terms(self) -> list[OutcomeLikelihood]:
        """Partition the outcomes and their terms. A term that reads no outcome joins those of its statement, or all."""
        term_outcomes = {term: self._find_term_outcomes(term) for term in self.likelihood_terms}
        groups = [{name} for name in self.outcomes]
        for names in filter(None, term_outcomes.values()):
            merged = names.union(*(group for group in groups if group & names))
            groups = [*(group for group in groups if not group & names), merged]

        def find_owners(term: Term) -> Collection[str]:
            neighbours = (names for other, names in term_outcomes.items() if other.site is term.site)
            return term_outcomes[term] or set().union(*neighbours) or self.outcomes

        likelihoods = [
            OutcomeLikelihood(
                tuple(name for name in self.outcomes if name in group),
                [term for term in self.likelihood_terms if not group.isdisjoint(find_owners(term))],
            )
            for group in groups
        ]
        return sorted(likelihoods, key=lambda item: self.outcomes.index(item.outcomes[0]))

    def find_outcome_sites(self, likelihood: OutcomeLikelihood) -> OutcomeLikelihood:
        """Return `likelihood` with its sites, or raise SimulationError."""
        other_terms = [term for term in likelihood.terms if not self._is_direct(term, likelihood.outcomes)]
        if other_terms or not any(map(_is_builtin_density_term, likelihood.terms)):
            return self._find_row_loop(likelihood, (other_terms or likelihood.terms)[0])
        check_likelihood_terms(self.analysis, likelihood.outcomes)
        check_constant_normalizers(self.analysis)
        self._check_row_parameters(likelihood)
        scaled = [term for term in likelihood.terms if _describe_scalings(term)]
        densities = [
            _describe_call(term, term.call) for term in scaled if _is_builtin_density_term(term) and term.call
        ]
        sites, notes = {}, []
        for term in likelihood.terms:
            if _is_builtin_density_term(term):
                sites[term.node] = DensitySite.from_node(term.site.statement, term.node)  # type: ignore[arg-type]
                if term.get_scalings("*") or term.get_scalings("/"):
                    notes.append("The weights that multiply the likelihood do not affect the predictions.")
            elif not term.is_negative:
                # A cdf beside a density of the same element, each times an indicator, needs no site of its own.
                sites |= {
                    call: DensitySite(term.site.statement, call)
                    for call in _list_cdf_calls(term)
                    if self._find_source_outcomes(call.arguments[0])
                    and not (term in scaled and _describe_call(term, call) in densities)
                }
                notes.append("The predictions are of the uncensored outcome.")
        for term in likelihood.terms:
            if term.is_negative:
                density = self._find_truncated_term(term, likelihood.terms)
                sites[density.node] = self._add_truncation(sites[density.node], term)
        return replace(likelihood, sites=list(sites.values()), notes=list(dict.fromkeys(notes)))

    def _check_row_parameters(self, likelihood: OutcomeLikelihood) -> None:
        """Refuse arithmetic on a parameter of each row, which reads no data but may normalise that row's density."""
        shapes = {
            item.name: set(map(format_expression, item.type_spec.shape))
            for item in self.program.get_declarations("data", "parameters")
        }
        sizes = set().union(*(shapes[name] for name in likelihood.outcomes))
        names = {
            name for term in likelihood.terms for name in term.parameters if shapes.get(name, set()) & sizes
        }
        for term in self.analysis.terms:
            if (
                term not in self.likelihood_terms
                and names & term.parameters
                and not (term.densities or term.is_penalty)
            ):
                cause = f"may be a prior, or may normalise the density of {likelihood.outcomes[0]}"
                raise SimulationError.from_node(self.program, term.site.statement, cause)

    def _is_direct(self, term: Term, outcomes: Collection[str]) -> bool:
        """Return True for an unconditional density of an outcome, a censored row, or a truncation's normaliser."""
        context = term.site.control if term.form is Form.ROW_COUNT else term.context
        if context.parameters or any(ref.name in outcomes for ref in context.reads):
            return False
        if _is_builtin_density_term(term):
            return not term.is_negative and bool(self._find_source_outcomes(term.arguments[0].node))
        calls = _list_cdf_calls(term)
        reads_outcome = any(ref.name in outcomes for ref in term.row_reads)
        is_censored_row = not term.is_negative and any(
            _get_data_root(call.arguments[0]) in outcomes for call in calls
        )
        return bool(calls) and (is_censored_row or not reads_outcome)

    def _find_truncated_term(self, normalizer: Term, terms: Sequence[Term]) -> Term:
        """Return the density with the same arguments that `normalizer` normalises once for each element."""

        calls = _list_cdf_calls(normalizer)
        for term in filter(_is_builtin_density_term, terms):
            assert term.call
            (_, *context), (variate, *arguments) = _describe_call(term, term.call), term.call.arguments
            has_scalar_arguments = all(argument.type.is_scalar for argument in arguments)
            if normalizer.form is Form.ROW_COUNT:
                shape = variate.symbol.shape if isinstance(variate, ast.Name) and variate.symbol else ()
                is_row_count = list(map(format_expression, shape)) == [format_expression(normalizer.node)]
                is_once_per_element = has_scalar_arguments and is_row_count and not _describe_scalings(term)
            else:
                is_elementwise = variate.type.is_scalar or (not has_scalar_arguments and len(calls) == 1)
                is_once_per_element = is_elementwise and _describe_scalings(term) == _describe_scalings(
                    normalizer
                )
            if is_once_per_element and all(_describe_call(normalizer, call)[1:] == context for call in calls):
                return term
        cause = "is subtracted from the likelihood, but does not normalise one density once for each row"
        raise SimulationError.from_node(
            self.program, normalizer.node, cause, "Write the truncation as `T[, ]`."
        )

    def _add_truncation(self, site: DensitySite, normalizer: Term) -> DensitySite:
        calls = _list_cdf_calls(normalizer)
        bounds = [call.arguments[0] for call in calls]
        if site.lower or site.upper or len({call.suffix for call in calls}) > 1:
            raise SimulationError.from_node(
                self.program, normalizer.node, "is not a truncation's only normaliser"
            )
        upper, lower = [*bounds, None][:2] if calls[0].suffix == "lcdf" else [*bounds, None][1::-1]
        return DensitySite(normalizer.site.statement, site.call, lower, upper)

    def _find_row_loop(self, likelihood: OutcomeLikelihood, example: Term) -> OutcomeLikelihood:
        name, *other_names = likelihood.outcomes
        for term in self.analysis.terms:
            if term.role is Role.ASSUMED_PRIOR and find_row_refs(term.value, [name]):
                raise SimulationError.from_node(
                    self.program, term.node, f"reads {name}, but belongs to no row"
                )
        loop = next(reversed(example.site.loop_nodes), None)
        elements = [
            node
            for node in (loop.walk() if loop else ())
            if isinstance(node, ast.Index) and node.type.is_scalar and _get_data_root(node) == name
        ]
        terms = [
            term
            for term in self.analysis.terms
            if term in likelihood.terms or (term.role is Role.CONSTANT and loop in term.site.loop_nodes)
        ]
        if (
            other_names
            or not isinstance(loop, ast.For)
            or len(set(map(format_expression, elements))) != 1
            or any(loop not in term.site.loop_nodes for term in terms)
        ):
            raise SimulationError.from_node(
                self.program,
                example.site.statement,
                f"is neither a built-in density of {name}, nor part of a loop that reads one element "
                f"of {name} at a time",
            )
        # A term may lie inside a function that was not inlined, and then its call stands for it.
        terms = list(dict.fromkeys(map(_get_outermost_call, terms)))
        sites = [
            DensitySite.from_node(statement, node)
            for statement in loop.walk()
            if isinstance(statement, ast.Assign | ast.Declare | ast.Tilde | ast.TargetIncrement)
            for node in self._list_densities(statement, name)
        ]
        row_loop = RowLoop(loop, elements[0], terms, _find_compared_values(loop, elements))
        return replace(likelihood, sites=sites, row_loop=row_loop)

    def _list_densities(self, statement: ast.Stmt, name: str) -> list[ast.Call | ast.Truncated]:
        nodes = statement.walk()
        calls = [node for node in nodes if isinstance(node, ast.Call) and is_builtin_density(node)]
        calls = [call for call in calls if _get_data_root(call.arguments[0]) == name]
        is_truncated = isinstance(statement, ast.Tilde) and statement.density in calls
        return [statement.value] if is_truncated else [*calls]  # type: ignore[attr-defined]

    def find_effect_sites(self, name: str) -> list[DensitySite]:
        """Return the densities of the parameter `name`, or raise SimulationError."""
        terms = [
            term
            for term in self.analysis.terms
            if term not in self.likelihood_terms and name in get_variate_parameters(term)
        ]
        for term in terms:
            is_scaled = term.get_scalings("*") or term.get_scalings("/") or term.is_subtracted
            if is_scaled or term.context.parameters or not _is_builtin_density_term(term):
                cause = f"is not a built-in density, so a new element of `{name}` cannot be drawn from it"
                raise SimulationError.from_node(self.program, term.site.statement, cause)
        return [DensitySite.from_node(term.site.statement, term.node) for term in terms]  # type: ignore[arg-type]


def _get_outermost_call(term: Term) -> Term:
    while term.site.frame.caller and term.parent:
        term = term.parent
    return term


def _find_compared_values(loop: ast.For, elements: Collection[ast.Node]) -> list[int]:
    values = {
        int(operand.value)
        for node in loop.walk()
        if isinstance(node, ast.Binary) and node.operator in COMPARISON_OPERATORS
        if node.left in elements or node.right in elements
        for operand in node.children
        if isinstance(operand, ast.IntLiteral | ast.RealLiteral) and operand.value in (0, 1)
    }
    return sorted(values)


def find_index_sizes(program: Program) -> dict[str, str]:
    """Return, for each integer array of the data that indexes groups, the data variable that counts the groups."""
    data = {item.name: item.type_spec for item in program.get_declarations("data")}
    sizes = {}

    def add_size(index_name: str | None, size: ast.Expr | None) -> None:
        if index_name and data[index_name].shape and isinstance(size, ast.Name) and size.name in data:
            sizes[index_name] = size.name

    for node in program.iter_nodes("transformed data", "transformed parameters", "model"):
        base, subscripts = ast.split_subscripts(node) if isinstance(node, ast.Index) else (node, ())
        if isinstance(base, ast.Name) and base.symbol:
            for subscript, size in zip(subscripts, base.symbol.shape, strict=False):
                add_size(_get_data_root(subscript), size)
    for name, type_spec in data.items():
        if type_spec.kind == "int" and type_spec.lower and format_expression(type_spec.lower) == "1":
            add_size(name, type_spec.upper)
    return sizes
