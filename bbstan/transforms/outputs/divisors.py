"""Fixed numbers that count a subset of the rows, as `n_treated` does in `sum(effect[treated]) / n_treated`.

Data do not follow the weights. But a weighted sum divided by a fixed count is not a mean, so within a divisor an
integer that counts rows is replaced by the sum of their weights, and the summary says so. A real is never replaced.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Stmt, Symbol
from bbstan.frontend.rewriting import build_expression, build_statements
from bbstan.frontend.types import INT, INT_ARRAY, REAL_ARRAY
from bbstan.transforms.outputs.sample_data import is_row_count
from bbstan.transforms.outputs.state import OUTPUT_BLOCKS, State
from bbstan.transforms.outputs.values import UNTRACED, CountKind, Trait, Value, WeightedCount, compute_key

MAY_COUNT_SUBSET = "may count the rows of a subset; count them in this block"
_MAX_COINCIDENTAL_COUNT = 3
"""Numbers up to this equal a count by chance too often to be taken for one."""


def _is_indicator(values: Any) -> bool:
    return bool(np.isin(np.asarray(values), (0, 1)).all())


def find_divisor_counts(state: State, divisor: Expr, dividend: Value) -> dict[str, WeightedCount]:
    """Return the weighted counts that replace expressions within this divisor, by structural key."""
    counts = {
        compute_key(axis.length): WeightedCount(axis.weight_sum, CountKind.SUM)
        for axis in dividend.summed_subsets
    }
    if len(counts) < len(dividend.summed_subsets):
        counts = {}  # Two subsets have the same length, so the divisor is ambiguous.
    if state.interpreter.calls:
        return counts
    for axis in dividend.summed_subsets:
        if axis.length and any(symbol.scope == "data" for symbol in axis.length.symbols):
            state.count_meanings[compute_key(axis.length)] = "the length of the slice that it divides"
    is_weighted = Trait.WEIGHTED in dividend.traits
    for symbol in divisor.symbols if is_weighted else ():
        if totals := _find_indicator_totals(state, symbol, dividend):
            ambiguity = state.describe_failure(
                divisor, "may count either of two subsets; count the rows in this block"
            )
            counts[symbol.name] = WeightedCount(
                totals[0], CountKind.SUM, ambiguity if len(totals) > 1 else None
            )
    # A parameter divided by a count is not a mean over rows, and the model may have divided it likewise.
    is_over_rows = is_weighted or dividend.axes or dividend.rows or not dividend.reads
    return counts | state.fixed_counts if is_over_rows else counts


def _find_indicator_totals(state: State, count: Symbol, dividend: Value) -> list[Expr]:
    """Return the weighted number of ones, or zeros, of each indicator in `dividend` that has `count` of them."""
    data = state.inputs.data
    if count.scope != "data" or count.type != INT or is_row_count(state, count):
        return []
    totals = []
    for symbol in sorted(dividend.reads, key=lambda symbol: symbol.name):
        if symbol.scope != "data" or symbol.type.rank != 1:
            continue
        weights, values = state.store[symbol].value.axes.get(0, UNTRACED).weights, data[symbol.name]
        if weights and _is_indicator(values) and data[count.name] > _MAX_COINCIDENTAL_COUNT:
            if data[count.name] == np.sum(values):
                totals.append(build_expression("dot_product($w, to_vector($x))", w=weights, x=symbol))
                state.count_meanings[count.name] = f"the number of ones in {symbol.name}"
            if data[count.name] == len(values) - np.sum(values):
                totals.append(build_expression("dot_product($w, 1 - to_vector($x))", w=weights, x=symbol))
                state.count_meanings[count.name] = f"the number of zeros in {symbol.name}"
    return totals


def find_index_array_sizes(state: State) -> dict[str, WeightedCount]:
    """Return a count for each `n` where the outputs read `y[index]` or `y[index[i]]` with `array[n] int index`."""
    parameter_sizes = state.program.find_identifiers("parameters")
    totals_by_size: dict[str, dict[str, Expr]] = {}
    for node in state.program.iter_nodes(*OUTPUT_BLOCKS):
        match node:
            case ast.Index(ast.Name() as base, ((ast.Name() as index) | ast.Index(ast.Name() as index), *_)):
                if not (base.symbol and index.symbol and {base.symbol, index.symbol} <= state.store.keys()):
                    continue
                axis, index_array = (
                    state.store[base.symbol].value.axes.get(0, UNTRACED),
                    state.store[index.symbol],
                )
                is_sample = axis.has_weight_vector and state.store[base.symbol].value.sources
                if is_sample and len(index_array.sizes) == 1 and not index_array.declared_axes:
                    state.count_meanings[compute_key(index_array.sizes[0])] = (
                        f"the number of rows in {index.name}"
                    )
                    total = build_expression("sum($w[$index])", w=axis.weights, index=index)
                    totals_by_size.setdefault(compute_key(index_array.sizes[0]), {})[compute_key(total)] = (
                        total
                    )
    return {
        size: WeightedCount(totals.popitem()[1], CountKind.SUM)
        for size, totals in totals_by_size.items()
        if len(totals) == 1 and size not in parameter_sizes
    }


def recompute_group_sizes(state: State) -> dict[str, Sequence[Stmt]]:
    """Sum the weights by group, for each integer array of the data that tabulates a column of group labels.

    Return the statements that compute each new variable, by its name.
    """
    data, definitions = state.inputs.data, dict[str, Sequence[Stmt]]()
    arrays = [node.symbol for node in state.program.get_declarations("data") if node.symbol.type == INT_ARRAY]
    for sizes in (symbol for symbol in arrays if not state.store[symbol].value.sources):
        groupings = [
            (labels, weights)
            for labels in arrays
            if state.store[labels].value.sources
            and (weights := state.store[labels].value.axes[0].weights)
            and _is_frequency_table(data[sizes.name], data[labels.name])
        ]
        if not groupings:
            continue
        (labels, weights), total = (
            groupings[0],
            state.create_name(f"recomputed_{sizes.name}", sizes, REAL_ARRAY),
        )
        ambiguity = f"`{sizes.name}` may count the rows of either of two groupings; count them in this block"
        state.fixed_counts[sizes.name] = WeightedCount(
            total, CountKind.SUM, ambiguity if len(groupings) > 1 else None
        )
        state.count_meanings[sizes.name] = f"the number of rows with each value of {labels.name}"
        definitions[total.name] = build_statements(
            """array[size($sizes)] real $total = rep_array(0.0, size($sizes));
            for ($i in 1:size($labels)) $total[$labels[$i]] += $weights[$i];""",
            i=f"{state.inputs.prefix}row",
            sizes=sizes,
            total=total,
            labels=labels,
            weights=weights,
        )
    return definitions


def _is_frequency_table(sizes: np.ndarray, labels: np.ndarray) -> bool:
    if not len(labels) or labels.min() < 1 or labels.max() > len(sizes):
        return False
    return np.array_equal(np.bincount(labels - 1, minlength=len(sizes)), sizes)


def check_divisor(state: State, node: Expr, dividend: Value, divisor: Value) -> Value:
    """Return `divisor`, with a failure if a subset's sum is divided by a fixed number that may be its size."""
    if Trait.WEIGHTED in divisor.traits or divisor.count or dividend.axes:
        return divisor
    # Dividing by the bound of an enclosing loop, such as a number of simulations, averages over that loop.
    bounds = {
        loop.high.symbol
        for loop in state.loops
        if isinstance(loop, ast.For) and isinstance(loop.high, ast.Name)
    }
    if not any(_may_count_rows(state, symbol) for symbol in node.symbols if symbol not in bounds):
        return divisor
    if dividend.rows:
        return divisor.add_traits(
            Trait.FIXED_DIVISOR
        )  # It fails only if the row is later added to a subset's sum.
    if (Trait.WEIGHTED | Trait.SUBSET) in dividend.traits:
        return state.mark_unweightable(divisor, node, f"is fixed, but {MAY_COUNT_SUBSET}")
    return divisor


def _may_count_rows(state: State, symbol: Symbol) -> bool:
    variable = state.store[symbol]
    if not variable.is_constant or isinstance(symbol.loop, ast.For) or is_row_count(state, symbol):
        return False
    column_counts = (
        size for node in state.program.get_declarations("data") for size in node.symbol.shape[1:]
    )
    if variable.value.count or variable.value.axes or symbol.name in map(compute_key, column_counts):
        return False
    return symbol.type.base == "int"
