"""The structural conditions under which a program's likelihood is a density of its observed variables.

A row's likelihood must be linear in the densities of its outcome: a product of them, or a weighted sum of such
products. Its total mass then follows by replacing each density with its own mass, which `model.pointwise` does.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from bbstan.analysis.dataflow.frames import BoundExpr, Site
from bbstan.analysis.dataflow.provenance import evaluate_for_all_rows, find_definitions, get_indexed_symbol
from bbstan.analysis.dataflow.values import DATA_SUMMARY, AbstractValue, RowRef
from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.analysis.terms.term import Form, Role, Term, WeightGroup
from bbstan.errors import UnsupportedModelError
from bbstan.frontend import Program, ast
from bbstan.frontend.printer import format_expression
from bbstan.frontend.signatures import CONVERSION_FUNCTIONS, find_vectorized_arguments

_HALF_CONSTANTS = ("log(2)", "log(2.0)", "log2()", "log(0.5)")
_LINEAR_FUNCTIONS = ("sum", "transpose", "append_row", "append_col", *CONVERSION_FUNCTIONS)


class UnknownDensityError(UnsupportedModelError):
    """The program's likelihood cannot be shown to be the normalised density of its outcome, row by row."""

    @classmethod
    def from_node(cls, program: Program, node: ast.Node, cause: str) -> "UnknownDensityError":
        return cls(f"{program.locate_node(node)}: `{program.quote_node(node)}` {cause}.")


def find_row_refs(value: AbstractValue, names: Collection[str]) -> set[RowRef]:
    """Return the rows of `names` that a value is computed from, other than through summaries and subscripts."""
    return {
        ref for ref in value.reads if ref.name in names and ref.role != "index" and ref.axis != DATA_SUMMARY
    }


def is_builtin_density(node: ast.Node) -> bool:
    return isinstance(node, ast.Call) and node.suffix.endswith(("pdf", "pmf")) and not node.definition


def find_defining_sites(expression: BoundExpr) -> list[Site]:
    """Return the assignments to a variable, or the `return` statements of a called function."""
    node, frame = expression
    if node in frame.callees:
        return list(frame.callees[node].returns.values())
    return frame.get_assignments(node.symbol) if isinstance(node, ast.Name) and node.symbol else []


def find_operands(expression: BoundExpr) -> list[BoundExpr]:
    """Return what an expression is directly computed from, looking through variables and the program's functions."""
    node = expression.node
    if sites := find_defining_sites(expression):
        return [BoundExpr(site.expression, site.frame) for site in sites]
    if isinstance(node, ast.Name):
        return find_definitions(expression)
    children = [node.base] if isinstance(node, ast.Index) else node.children
    return [expression.bind(child) for child in children if isinstance(child, ast.Expr)]


def _iter_density_calls(term: Term) -> Iterator[BoundExpr]:
    """Iterate over the built-in densities and cdfs of rows of data that a term contains."""
    worklist, visited = [BoundExpr(term.call or term.node, term.site.frame)], set()
    while worklist:
        expression = worklist.pop()
        node = expression.node
        if expression not in visited:
            visited.add(expression)
            if isinstance(node, ast.Call) and node.suffix and not node.definition:
                yield expression
            else:
                worklist += [operand for operand in find_operands(expression) if operand.value.densities]


def _find_variate_sources(variate: BoundExpr, preferred_names: Collection[str]) -> set[str]:
    """Return the data that a variate transforms: `y` of `(y - b * x) / s`, or both of `[y1[n], y2[n]]`.

    Among several operands it is the one in `preferred_names`, and then the one that is least deeply nested.
    """
    worklist, visited, names = deque([variate]), {variate}, []
    while worklist:
        expression = worklist.popleft()
        node = expression.node
        if isinstance(node, ast.Name) and node.symbol and node.symbol.scope == "data":
            names += [node.name] if node.type.rank else []
        elif isinstance(node, ast.RowLiteral | ast.ArrayLiteral) and not names:
            return set().union(
                *(_find_variate_sources(item, preferred_names) for item in find_operands(expression))
            )
        else:
            operands = [item for item in find_operands(expression) if item.rows and item not in visited]
            visited.update(operands)
            if isinstance(node, ast.Binary):
                worklist.extend(operands)
            else:
                worklist.extendleft(reversed(operands))
    return set(([name for name in names if name in preferred_names] or names)[:1])


def find_group_outcomes(analysis: ProgramAnalysis) -> dict[WeightGroup, set[str]]:
    """Return the variables of the data block that each group's rows observe. A censoring limit is not one."""
    outcomes: dict[WeightGroup, set[str]] = {group: set() for group in analysis.groups}
    for term in analysis.terms:
        for call in _iter_density_calls(term) if term.groups else ():
            if is_builtin_density(call.node):
                outcomes[term.groups[0]] |= _find_variate_sources(find_operands(call)[0], analysis.outcomes)
    data_names = {declaration.name for declaration in analysis.flow.program.get_declarations("data")}
    for term in analysis.terms:
        if term.groups and term.groups[0].counts is None and not outcomes[term.groups[0]]:
            outcomes[term.groups[0]] = data_names.intersection(term.outcomes)
    return outcomes


def has_only_direct_densities(analysis: ProgramAnalysis) -> bool:
    """Return True if each outcome is the untransformed variate of one built-in density that runs once for each row."""
    terms = [term for term in analysis.terms if term.role is Role.LIKELIHOOD]
    if not all(map(_is_direct_density, terms)):
        return False
    return len({get_indexed_symbol(term.arguments[0].node) for term in terms}) == len(terms)


def _is_direct_density(term: Term) -> bool:
    if not (term.call and is_builtin_density(term.call)) or term.parent or term.scalings or term.is_negated:
        return False
    if (
        term.site.frame.caller
        or term.context.parameters
        or any(group.counts is not None for group in term.groups)
    ):
        return False
    is_vectorized = find_vectorized_arguments(term.call.family, [item.type for item in term.call.arguments])
    if any(is_vectorized) and not is_vectorized[0]:
        return False
    match term.call.arguments[0], term.site.loop_nodes:
        case ast.Name(symbol=ast.Symbol(scope="data")), []:
            return True
        case ast.Index(ast.Name(symbol=ast.Symbol(scope="data")), (ast.Name() as row,)), [ast.For() as loop]:
            return row.symbol is loop.symbol and not any(ref.is_aligned for ref in term.context.reads)
    return False


def check_likelihood_terms(analysis: ProgramAnalysis, outcomes: Sequence[str]) -> None:
    """Raise `UnknownDensityError` for a term that rules out a density of `outcomes`, whatever its total mass."""
    program = analysis.flow.program
    for term in analysis.terms:
        if term.role is Role.LIKELIHOOD:
            for call in _iter_density_calls(term):
                _check_density_arguments(analysis, call, outcomes)
        elif term.role is Role.ASSUMED_PRIOR and find_row_refs(term.value, outcomes):
            raise UnknownDensityError.from_node(
                program, term.node, "reads the outcome, but belongs to no row"
            )
        elif term.role is Role.CONSTANT and _is_constant_probability(term, outcomes):
            raise UnknownDensityError.from_node(
                program, term.node, "is a probability with no parameter in it"
            )


def check_constant_normalizers(analysis: ProgramAnalysis) -> None:
    """Refuse a constant for each row that may normalise a truncated density, as log(2) does a half-normal."""
    row_sites = [term.site for term in analysis.terms if term.groups]
    for term in analysis.terms:
        factors = [BoundExpr(term.node, term.site.frame), *term.get_scalings("*")]
        is_per_row = any(factor.value.counted_rows for factor in factors) or any(
            map(term.site.shares_loop_with, row_sites)
        )
        is_normalizer = any(
            factor.value.densities or format_expression(factor.node) in _HALF_CONSTANTS for factor in factors
        )
        if term.role is Role.CONSTANT and is_per_row and is_normalizer and not term.value.variates:
            raise UnknownDensityError.from_node(
                analysis.flow.program,
                term.site.statement,
                "may normalise a truncation that is not written `T[, ]`",
            )


def _is_constant_probability(term: Term, outcomes: Sequence[str]) -> bool:
    """Return True for a parameter-free density of the outcome, or a constant that only some of its values add."""
    if term.call and term.call.function == "negative_infinity":
        return False
    is_conditional = any(ref.name in outcomes and ref.is_aligned for ref in term.context.reads)
    return any(ref.name in outcomes for ref in term.value.variates) or (
        is_conditional and not term.value.reads
    )


def _check_density_arguments(analysis: ProgramAnalysis, call: BoundExpr, outcomes: Sequence[str]) -> None:
    """Refuse a density whose other arguments read the element that its variate reads."""
    program = analysis.flow.program
    variate, *arguments = find_operands(call)
    variate_rows = {(ref.name, ref.path) for ref in find_row_refs(variate.value, outcomes)}
    vector_names = [name for name, _ in variate_rows if np.ndim(analysis.flow.sizes.data[name]) == 1]
    for argument in arguments:
        for ref in argument.value.reads:
            is_same_row = ref.is_aligned and (ref.name, ref.path) in variate_rows
            if ref.name in vector_names and is_same_row:
                raise UnknownDensityError.from_node(
                    program, call.node, f"has `{ref.name}` both in its variate and in its other arguments"
                )


def find_lagged_outcomes(analysis: ProgramAnalysis, outcomes: Sequence[str]) -> set[RowRef]:
    """Return the rows of an outcome that the other arguments of its own density read, as in an autoregression."""
    refs: set[RowRef] = set()
    for term in analysis.terms:
        for call in _iter_density_calls(term) if term.role is Role.LIKELIHOOD else ():
            variate, *arguments = find_operands(call)
            names = {ref.name for ref in find_row_refs(variate.value, outcomes)}
            refs.update(*(find_row_refs(argument.value, names) for argument in arguments))
    return refs


def has_recursive_arguments(analysis: ProgramAnalysis, outcomes: Sequence[str]) -> bool:
    """Return True if a density's arguments read untracked rows of the outcome that is its variate, as in GARCH."""
    return any(not ref.is_aligned for ref in find_lagged_outcomes(analysis, outcomes))


def check_linear_likelihood(analysis: ProgramAnalysis, outcomes: Sequence[str]) -> None:
    """Raise `UnknownDensityError` unless every row's likelihood is linear in the densities of `outcomes`."""
    program = analysis.flow.program
    terms = [term for term in analysis.terms if term.role is Role.LIKELIHOOD]
    for term in terms:
        if _contains_density(term.value, outcomes):
            if term.is_subtracted or not _has_indicator_coefficients(analysis, term):
                raise UnknownDensityError.from_node(program, term.site.statement, "scales a log density")
            if term.form is Form.DOT_PRODUCT:
                raise UnknownDensityError.from_node(program, term.node, "scales a log density")
            _check_linear_expression(
                program, BoundExpr(term.call or term.node, term.site.frame), outcomes, True, set()
            )


def count_conditional_densities(analysis: ProgramAnalysis, outcomes: Sequence[str]) -> int:
    """Return the number of densities among which a condition on their own variate selects."""
    calls = set()
    for term in analysis.terms:
        tested_rows = {
            (ref.name, ref.path) for ref in term.reads if ref.role == "index" or ref in term.context.reads
        }
        for call in _iter_density_calls(term) if term.role is Role.LIKELIHOOD else ():
            refs = find_row_refs(find_operands(call)[0].value, outcomes)
            if is_builtin_density(call.node) and any((ref.name, ref.path) in tested_rows for ref in refs):
                calls.add(call)
    return len(calls)


def _contains_density(value: AbstractValue, outcomes: Sequence[str]) -> bool:
    return any(ref.name in outcomes for ref in value.reads) and any(
        not density.is_cdf and density.variate != "literal" for density in value.densities
    )


def _has_indicator_coefficients(analysis: ProgramAnalysis, term: Term) -> bool:
    coefficients = [*term.get_scalings("*"), *term.get_scalings("/")]
    values = (evaluate_for_all_rows(analysis.flow, coefficient) for coefficient in coefficients)
    return all(value is not None and np.isin(value, (0, 1)).all() for value in values)


def _check_linear_expression(
    program: Program, expression: BoundExpr, outcomes: Sequence[str], is_log: bool, visited: set[BoundExpr]
) -> None:
    """Check an expression that contains a density. `is_log` is False for the argument of `log`."""
    node = expression.node
    if expression in visited:
        return
    visited.add(expression)
    operands = [item for item in find_operands(expression) if _contains_density(item.value, outcomes)]
    operand_nodes, sites = [operand.node for operand in operands], find_defining_sites(expression)
    match node:
        case _ if sites:
            is_linear = all(
                site.operator in ("=", "+=")
                or (site.operator == "-=" and site.expression not in operand_nodes)
                for site in sites
            )
        case ast.Call() if is_builtin_density(node):
            is_linear = is_log and not operands
        case ast.Call("log" | "exp" as function):
            is_linear, is_log = is_log == (function == "log"), not is_log
        case ast.Call("log_sum_exp"):
            is_linear = is_log
        case ast.Call("log_mix", (weight, *_)):
            weight_refs = find_row_refs(expression.bind(weight).value, outcomes)
            variate_rows = {(ref.name, ref.path) for ref in expression.value.variates}
            is_linear = is_log and not any((ref.name, ref.path) in variate_rows for ref in weight_refs)
        case ast.Conditional(condition):
            is_linear = condition not in operand_nodes
        case ast.Call(function):
            is_linear = function in _LINEAR_FUNCTIONS
        case ast.Binary(operator, _, right):
            allowed_operators = ("-",) if is_log else ("*", ".*", "/", "./")
            is_linear = operator == "+" or (
                operator in allowed_operators and (right not in operand_nodes or "*" in operator)
            )
        case _:
            is_linear = not isinstance(node, ast.Unary)
    if not is_linear:
        raise UnknownDensityError.from_node(program, node, "is neither a product nor a mixture of densities")
    for operand in operands:
        _check_linear_expression(program, operand, outcomes, is_log, visited)
