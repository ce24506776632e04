"""Totals in transformed data follow the weights, unless the likelihood depends on their value.

The statements that compute them are translated a second time, as if they were outputs. The model goes on reading the
original variables, and so do sizes and subscripts.
"""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from typing import Any

from bbstan.analysis.use_def import (
    build_dependency_graph,
    find_assigned_symbols,
    find_defined_symbols,
    find_reachable_symbols,
    iter_density_terms,
)
from bbstan.frontend import ast
from bbstan.frontend.ast import Node, Stmt, Symbol, has_rng_call
from bbstan.frontend.rewriting import (
    Replacement,
    build_statement,
    create_type_spec,
    refer_to_symbol,
    rewrite_nodes,
)
from bbstan.frontend.types import to_real_type
from bbstan.transforms.outputs.builtins import count_value_arguments
from bbstan.transforms.outputs.state import OUTPUT_BLOCKS, Frame, State
from bbstan.transforms.outputs.statements import Translator
from bbstan.transforms.outputs.values import REAL_BASES, CountKind, Trait, Value, WeightedCount

FOLLOWS_WEIGHTS = Trait.WEIGHTED | Trait.READS_SIZE


def recompute_totals(state: Translator, summaries: Set[Symbol]) -> dict[str, Sequence[Stmt]]:
    """Give a weighted value to those of `summaries` that the outputs read, after transformed data have run.

    Return the statements that compute these values, under the name of each variable that they declare.
    """
    output_symbols = {
        symbol
        for block in OUTPUT_BLOCKS
        for node in state.program.get_statements(block)
        for symbol in node.symbols
    }
    if summaries.isdisjoint(output_symbols):
        return {}
    fixed_symbols, scaling_integers = _find_likelihood_constants(state, summaries)
    totals = {symbol for symbol in summaries - fixed_symbols if not _is_prediction_set(state, symbol)}
    totals -= {symbol for symbol in totals if any(map(has_rng_call, _compute_slice(state, {symbol}, totals)))}
    while statements := _compute_slice(state, totals & output_symbols, totals):
        store, frame = state.store, state.frame
        body = state.translate_block(
            Frame(OUTPUT_BLOCKS[0], fixed_symbols, is_recomputation=True), statements
        )
        values = {
            symbol: replace(state.store[symbol].value, expression=refer_to_symbol(symbol))
            for symbol in sorted(totals & find_assigned_symbols(*statements), key=lambda symbol: symbol.name)
        }
        state.store, state.frame = store, frame
        if unweightable := {symbol for symbol, value in values.items() if not _has_weighted_form(value)}:
            totals -= unweightable
            continue
        exports = [
            _export_total(state, symbol, value, symbol in scaling_integers)
            for symbol, value in values.items()
            if symbol in output_symbols
        ]
        state.fixed_summaries = [
            symbol for symbol in state.fixed_summaries if symbol not in values.keys() - scaling_integers
        ]
        block = build_statement("{ $body; }", body=[*body, *(assignment for _, assignment in exports)])
        definition = [*(declaration for declaration, _ in exports), *_rename_locals(state, block, statements)]
        return {declaration.name: definition for declaration, _ in exports}
    return {}


def _has_weighted_form(value: Value) -> bool:
    real = value.to_real()
    return bool(real.traits & FOLLOWS_WEIGHTS) and not real.failure and real.type.base in REAL_BASES


def _export_total(state: State, symbol: Symbol, value: Value, is_scaling: bool) -> tuple[ast.Declare, Stmt]:
    """Return the declaration and the assignment of a total's weighted value, and make the outputs read it."""
    total = state.create_name(f"recomputed_{symbol.name}", symbol, to_real_type(symbol.type))
    kind = CountKind.DATA if Trait.WEIGHTED in value.traits else CountKind.SIZE
    count, variable = WeightedCount(total, value.count.kind if value.count else kind), state.store[symbol]
    if is_scaling:
        state.fixed_counts[symbol.name] = count  # A weighted sum over a fixed count would not be a mean.
    else:
        weighted = replace(
            variable.value,
            count=count,
            reads=frozenset(used for used in value.reads if used.scope == "data"),
            traits=variable.value.traits | (value.traits & (Trait.SUBSET | Trait.GROUP_SUM)),
            summed_subsets=frozenset(
                axis for axis in value.summed_subsets if state.is_invariant(axis.weights)
            ),
        )
        state.store_variable(replace(variable, value=weighted))
    return (
        ast.Declare(create_type_spec(total.type, symbol.shape), total.name),
        ast.Assign(total, "=", value.to_real().expression),
    )


def _rename_locals(state: State, block: Stmt, statements: Sequence[Stmt]) -> tuple[Stmt, ...]:
    """Make the variables that `statements` declare local to `block`. Stan forbids shadowing and local constraints."""
    declaring_nodes = ast.Declare | ast.For | ast.ForEach
    new_names = {
        node.symbol: f"{state.inputs.prefix}local_{node.name}"
        for statement in statements
        for node in statement.walk()
        if isinstance(node, declaring_nodes)
    }

    def rewrite_node(_: Node, node: Any) -> Replacement:
        if isinstance(node, ast.CallStatement):
            return ast.Skip()  # `print` and `reject` have run in transformed data.
        if not isinstance(node, ast.Name | declaring_nodes) or node.symbol not in new_names:
            return node
        if isinstance(node, ast.Declare) and node.symbol.type.base != "tuple":
            node = replace(node, type_spec=create_type_spec(node.symbol.type, node.type_spec.shape))
        return replace(node, name=new_names[node.symbol])

    return rewrite_nodes([block], rewrite_node)


def _compute_slice(state: State, targets: Set[Symbol], totals: Set[Symbol]) -> list[Stmt]:
    """Return the statements of transformed data that compute `targets`, and the `totals` that those read.

    Any other variable is read at its final value, unless it is assigned again after that read.
    """
    symbols, statements, has_grown = set(targets), list[Stmt](), True
    while has_grown:
        symbol_count, statements, assigned_later = len(symbols), [], set[Symbol]()
        for statement in reversed(state.program.get_statements("transformed data")):
            assigned = find_assigned_symbols(statement)
            if not symbols.isdisjoint(assigned):
                statements.insert(0, statement)
                symbols |= assigned | (statement.symbols & (assigned_later | totals))
            assigned_later |= assigned
        has_grown = len(symbols) > symbol_count
    return statements


def _is_prediction_set(state: State, symbol: Symbol) -> bool:
    """Return True for a container that is built from a grid or from fixed real data, such as a basis at new points."""
    value = state.store[symbol].value
    if not symbol.type.rank or value.sources:
        return False
    return value.is_fixed_rows or any(
        used.scope == "data"
        and used.type.rank
        and used.type.base != "int"
        and not _holds_observations(state, used)
        for used in find_reachable_symbols(state.dependencies, [symbol])
    )


def _holds_observations(state: State, symbol: Symbol) -> bool:
    value = state.store[symbol].value
    return bool(value.axes) or value.has_count(CountKind.DATA)


def _find_likelihood_constants(state: State, summaries: Set[Symbol]) -> tuple[set[Symbol], set[Symbol]]:
    """Return the variables that give the parameters their meaning, and the integer totals that the model scales by.

    The first are what the likelihood's rows depend on. A total that only enters a prior, or a term of its own as in
    `-rate * total_time`, is not among them. Nor is a count that only serves as a size, a bound or a subscript.
    """
    program, multipliers = state.program, state.inputs.layout.multipliers
    graph = {
        symbol: used
        for symbol, used in build_dependency_graph(program).items()
        if symbol.name not in multipliers
    }
    scalar_summaries = {symbol for symbol in summaries if not state.store[symbol].value.axes}
    row_graph = {symbol: used for symbol, used in graph.items() if symbol not in scalar_summaries}
    constants, value_nodes = set[Symbol](), list[Node]()
    for term, symbols in iter_density_terms(program):
        row_symbols = find_reachable_symbols(row_graph, symbols) - scalar_summaries
        if any(symbol.is_data and _holds_observations(state, symbol) for symbol in row_symbols):
            constants |= find_reachable_symbols(graph, symbols) & graph.keys()
            value_nodes.append(term)
    for node in program.iter_nodes("transformed data", "transformed parameters", "model"):
        if any(symbol.type.base != "int" for symbol in find_defined_symbols(node) & constants):
            value_nodes += [node.value] if isinstance(node, ast.Declare | ast.Assign) and node.value else []
    counts = {
        symbol
        for symbol in constants
        if symbol.type.base == "int" and (symbol in scalar_summaries or not symbol.is_data)
    }
    parameter_sizes = {
        symbol
        for node in program.get_declarations("parameters")
        for size in node.symbol.shape
        for symbol in size.symbols
    }
    scaling_integers = counts & {symbol for node in value_nodes for symbol in _iter_value_symbols(node)}
    return constants - counts, scaling_integers | (parameter_sizes & summaries)


def _iter_value_symbols(node: Node) -> Iterator[Symbol]:
    """Yield the variables of an expression, except those that only serve as sizes or subscripts."""
    children = node.children
    match node:
        case ast.Name(symbol=Symbol() as symbol):
            yield symbol
        case ast.Index(base):
            children = (base,)
        case ast.Call(function, arguments):
            children = arguments[: count_value_arguments(function, len(arguments))]
    for child in children:
        yield from _iter_value_symbols(child)
