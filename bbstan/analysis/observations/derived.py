"""Variables computed by the program that need special treatment: derived outcomes and work arrays."""

from collections.abc import Iterator, Sequence

from bbstan.analysis.dataflow.frames import BoundExpr, DataFlow, Site, WorkArrays
from bbstan.analysis.dataflow.provenance import get_indexed_symbol
from bbstan.analysis.dataflow.values import MANY_ROWS
from bbstan.analysis.terms.term import Form, Term
from bbstan.frontend import Program, ast
from bbstan.frontend.ast import Symbol


def find_expanded_outcomes(flow: DataFlow, terms: Sequence[Term], excluded: frozenset[str]) -> list[str]:
    """Return the derived outcomes that repeat each row of a frequency table, or copy data in an unknown order."""
    names = []
    for symbol, term in _iter_derived_variates(flow, terms, excluded):
        sites = flow.main.get_assignments(symbol)
        is_unaligned = any(ref.axis == MANY_ROWS for ref in term.value.variates)
        if any(_is_row_repetition(flow, site) for site in sites) or (
            is_unaligned and sites and all(map(_is_element_copy, sites))
        ):
            names.append(symbol.name)
    return names


def find_filtered_outcomes(flow: DataFlow, terms: Sequence[Term], excluded: frozenset[str]) -> list[str]:
    """Return the derived outcomes that hold a subset of the rows. The other rows may be known only by their count."""
    return [
        symbol.name for symbol, _ in _iter_derived_variates(flow, terms, excluded) if symbol in flow.gathers
    ]


def find_tabulated_outcomes(flow: DataFlow, terms: Sequence[Term]) -> list[str]:
    """Return the counts of a binomial or multinomial that are tabulated from rows, as in `count[y[n]] += 1`."""
    arguments = [
        argument
        for term in terms
        if term.is_multinomial or term.binomial_arguments
        for argument in term.arguments[:-1]
    ]
    symbols = filter(None, (_get_derived_container(argument) for argument in arguments))
    return [symbol.name for symbol in symbols if _is_accumulated(flow, symbol)]


def _get_derived_container(expression: BoundExpr) -> Symbol | None:
    symbol = get_indexed_symbol(expression.node)
    return symbol if symbol and symbol.scope == "transformed data" and symbol.type.rank else None


def _is_accumulated(flow: DataFlow, symbol: Symbol) -> bool:
    return any(site.operator != "=" for site in flow.main.get_assignments(symbol))


def _iter_derived_variates(
    flow: DataFlow, terms: Sequence[Term], excluded: frozenset[str]
) -> Iterator[tuple[Symbol, Term]]:
    """Yield the containers of transformed data that are the variate of a density, and are not accumulated."""
    for term in terms:
        symbol = _get_derived_container(term.arguments[0]) if term.form is Form.DENSITY else None
        if symbol and symbol.name not in excluded and not _is_accumulated(flow, symbol):
            yield symbol, term


def _is_row_repetition(flow: DataFlow, site: Site) -> bool:
    """Return True if an assignment writes a row's value as often as another column says, by a loop or `rep_array`."""
    repetition_counts = [loop.high for loop in site.loop_nodes if isinstance(loop, ast.For)]
    if isinstance(site.expression, ast.Call) and site.expression.function.startswith("rep_"):
        repetition_counts += site.expression.arguments[1:]
    paths = {ref.path for count in repetition_counts for ref in BoundExpr(count, site.frame).rows}
    # A ragged array is also indexed by the inner loop, so it has another path or a higher rank.
    refs = BoundExpr(site.expression, site.frame).rows
    return bool(paths) and all(
        flow.sizes.symbols[ref.name].type.rank == 1 and ref.path in paths for ref in refs
    )


def _is_element_copy(site: Site) -> bool:
    source = get_indexed_symbol(site.expression)
    return (
        site.operator == "="
        and site.expression.type.is_scalar
        and source is not None
        and source.scope == "data"
    )


def find_work_arrays(program: Program) -> WorkArrays:
    """Return the uninitialised real locals that only one loop uses, if it has an inner loop and adds to the target.

    The forward algorithm for each animal of a capture-recapture study is often written so. Whether an iteration reads
    only what it wrote depends on the data. The analysis assumes that it does, and the weighted program resets the
    variables to NaN in each iteration, so that a false assumption gives a NaN density and a refusal.
    """
    statements, work_arrays = program.get_statements("model"), {}
    for loop in (statement for statement in statements if isinstance(statement, ast.For)):
        node_types = set(map(type, loop.body.walk()))
        if not node_types >= {ast.For, ast.TargetIncrement}:
            continue
        private_symbols = loop.symbols.difference(
            *(other.symbols for other in statements if other is not loop)
        )
        declarations = [
            declaration
            for declaration in program.get_declarations("model")
            if declaration.symbol in private_symbols
            and declaration.type_spec.element_kind == "real"
            and not declaration.value
        ]
        if declarations:
            work_arrays[loop] = declarations
    return work_arrays
