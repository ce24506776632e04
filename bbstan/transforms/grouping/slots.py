"""Weights for terms that have no rows.

Such a term takes its weights from a vector of slots: one for each element, in each iteration of its loops. The vector
may be longer than the term needs, since its length has to be known before the program runs.
"""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from bbstan.analysis.dataflow.frames import DataFlow
from bbstan.analysis.dataflow.values import ONE_ROW, WEIGHTS, RowRef, Selection
from bbstan.analysis.terms.term import Form, Term
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Stmt
from bbstan.frontend.constant_evaluation import evaluate_constant
from bbstan.frontend.rewriting import (
    Rewrites,
    build_expression,
    build_statements,
    create_variable,
    refer_to_symbol,
)
from bbstan.frontend.signatures import find_vectorized_arguments
from bbstan.frontend.types import INT

_RESIZING_FUNCTION_PREFIXES = ("segment", "head", "tail", "block", "sub_col", "sub_row", "rep_")


def find_vectorized_operand(term: Term) -> Expr | None:
    """Return an operand with an element for each of the term's elements, or None if the term is a scalar."""
    if term.form is Form.CONTAINER:
        return term.node
    if term.form is Form.DOT_PRODUCT:
        return term.arguments[0].node
    if term.form is not Form.DENSITY or not term.call:
        return None
    arguments = term.call.arguments
    flags = find_vectorized_arguments(term.call.family, [argument.type for argument in arguments])
    return next(
        (argument for argument, is_vectorized in zip(arguments, flags, strict=True) if is_vectorized), None
    )


def get_outermost_loop(term: Term) -> ast.For | None:
    """Return the outermost loop around a term, if it is a loop over integers in the main program."""
    match term.site.loops:
        case [(ast.For() as loop, frame), *_] if not frame.caller:
            return loop
    return None


def compute_slot_count(flow: DataFlow, terms: Sequence[Term], effect_sizes: Mapping[str, int]) -> int:
    """Return an upper bound on the slots that `terms` use: the effects' size, plus their largest other extent."""
    if len(terms) == 1 and not (terms[0].site.loops or terms[0].site.frame.caller):
        # Every gradient gathers all the slots, so the commonest form, `z ~ normal(0, 1)`, takes no spare ones.
        operand = find_vectorized_operand(terms[0])
        if isinstance(operand, ast.Name) and operand.name in effect_sizes:
            return effect_sizes[operand.name]
    # In a loop, an effect may occur twice, as both ends of a difference.
    effect_count = sum(effect_sizes.values()) * (2 if any(term.site.loops for term in terms) else 1)
    names = {ref.name for term in terms for ref in term.reads | term.value.variates}
    names |= {
        name for term in terms for name in term.node.variable_names | term.parameters
    } - effect_sizes.keys()
    extents = [
        *(_count_elements(flow, name) for name in names),
        *(_count_iterations(flow, term) for term in terms),
    ]
    return effect_count + max(extents)


def _count_iterations(flow: DataFlow, term: Term) -> int:
    """Return the number of iterations of the loops around a term whose bounds Python can evaluate."""
    count = 1
    for loop in term.site.loop_nodes:
        if isinstance(loop, ast.For):
            low, high = (evaluate_constant(bound, flow.sizes.data) for bound in (loop.low, loop.high))
            if isinstance(low, int) and isinstance(high, int):
                count *= max(1, high - low + 1)
    return count


def _count_elements(flow: DataFlow, name: str) -> int:
    """Return a top-level variable's size. If only Stan can evaluate it, assume twice that of the largest data."""
    data = flow.sizes.data
    declarations = flow.program.get_declarations("transformed data", "parameters", "transformed parameters")
    symbol = next((item.symbol for item in declarations if item.name == name), None)
    if symbol is None:
        return int(np.size(data.get(name, 0)))
    shape = [evaluate_constant(size, data) for size in symbol.shape]
    if all(isinstance(size, int) for size in shape):
        return prod(shape)
    return 2 * max((np.size(values) for values in data.values()), default=1)


def select_iteration_slot(vector: ast.Name, loop: ast.For, call: ast.Call | None = None) -> RowRef:
    """Select the slot that a loop's variable indexes. `call` is that of the function that holds the loop."""
    return _create_row_ref(vector, Selection.from_subscript(refer_to_symbol(loop.symbol), call))


def select_element_slots(vector: ast.Name, term: Term, counter_name: str, rewrites: Rewrites) -> RowRef:
    """Select a slot for each element of a term in each iteration, adding to `rewrites` any statements that needs."""
    site, operand = term.site, find_vectorized_operand(term)
    if site.loops and not site.frame.caller:
        return _create_row_ref(vector, _select_in_main_loops(term, operand, counter_name, rewrites))
    if operand:
        return _create_row_ref(vector, None)
    match site.loops:
        case [*_, (ast.For() as loop, frame)]:
            # A function has no access to a counter, so the innermost loop's variable serves as one.
            return select_iteration_slot(vector, loop, frame.call)
    return _create_row_ref(vector, Selection.from_subscript(ast.IntLiteral(1), site.frame.call))


def _create_row_ref(vector: ast.Name, selection: Selection | None) -> RowRef:
    axis = ONE_ROW if selection and selection.is_single else 0
    return RowRef(vector.name, "data", axis, (selection,) if selection else (), is_exact=False)


def _select_in_main_loops(
    term: Term, operand: Expr | None, counter_name: str, rewrites: Rewrites
) -> Selection:
    """Compute the position from the loops' variables if all iterations have the same size, and otherwise count it."""
    statement, loops = term.site.statement, term.site.loop_nodes
    assert isinstance(statement, Stmt)
    length: Expr = ast.IntLiteral(1)
    if operand:
        # The embedded engine accepts a variable as the length of a segment, but not a call of `size`.
        length = create_variable(f"{counter_name}_size", INT)
        rewrites.insert_before(statement, build_statements("int $n = size($x);", n=length, x=operand))
    iteration = None if operand and _can_vary_in_size(operand, loops) else _build_iteration_index(loops)
    if iteration:
        start = build_expression("($i - 1) * $n + 1", i=iteration, n=length) if operand else iteration
    else:
        counter = create_variable(counter_name, INT)
        rewrites.declare_counter(loops[0], counter)
        rewrites.insert_before(statement, build_statements("$counter += $n;", counter=counter, n=length))
        start = build_expression("$counter - $n + 1", counter=counter, n=length) if operand else counter
    if not operand:
        return Selection.from_subscript(start, None)
    return Selection.from_template(ast.Call("segment", (WEIGHTS, start, length)), None, is_single=False)


def _build_iteration_index(loops: Sequence[ast.Loop]) -> Expr | None:
    """Return the 1-based index of the iteration of nested loops, or None unless all their bounds are data."""
    index: Expr | None = None
    for loop in loops:
        if not isinstance(loop, ast.For) or not all(
            symbol.is_data for symbol in loop.low.symbols | loop.high.symbols
        ):
            return None
        position: Expr = refer_to_symbol(loop.symbol)
        count = loop.high
        if evaluate_constant(loop.low, {}) != 1:
            position, count = (
                build_expression("$x - $low + 1", x=x, low=loop.low) for x in (position, count)
            )
        index = (
            build_expression("($outer - 1) * $n + $i", outer=index, n=count, i=position)
            if index
            else position
        )
    return index


def _can_vary_in_size(operand: Expr, loops: Sequence[ast.Loop]) -> bool:
    """Return True if an operand has a slice, a call that sets a size, or a variable that is declared in a loop."""
    if any(symbol.loop_depth and symbol.loop not in loops for symbol in operand.symbols):
        return True
    return any(
        isinstance(node, ast.Slice)
        or (isinstance(node, ast.Call) and node.function.startswith(_RESIZING_FUNCTION_PREFIXES))
        for node in operand.walk()
    )
