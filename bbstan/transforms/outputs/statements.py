"""The interpreter's domain: what statements, branches and loops do to the state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from bbstan.analysis.use_def import find_assigned_symbols
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Loop, Stmt, Symbol
from bbstan.frontend.rewriting import refer_to_symbol
from bbstan.frontend.signatures import ELEMENTWISE_FUNCTIONS, SIZE_FUNCTIONS
from bbstan.frontend.types import INT, MATRIX
from bbstan.transforms.outputs.assignments import (
    translate_accumulation,
    translate_assignment,
    translate_declaration,
)
from bbstan.transforms.outputs.expressions import to_condition, translate_expression
from bbstan.transforms.outputs.indexing import create_slice
from bbstan.transforms.outputs.state import ORDER_DEPENDENT, Frame, State, Store, Variable
from bbstan.transforms.outputs.units import assign_rows_to_units, find_selected_rows
from bbstan.transforms.outputs.values import CountKind, Row, Trait, Value, derive_value, merge_dependencies


class Translator(State):
    """Records the weighted form of each statement in the present frame, as the interpreter runs it."""

    def translate_block(self, frame: Frame, statements: Sequence[Stmt]) -> tuple[Stmt, ...]:
        """Run top-level statements in `frame`, and return their translation."""
        self.frame = frame
        self.interpreter.run_statements(statements)
        return frame.rewrite_statements(statements)

    def execute_statement(self, statement: Stmt) -> None:
        frame = self.frame
        match statement:
            case ast.Declare():
                frame.replacements[statement] = translate_declaration(self, statement)
            case ast.Assign():
                with self._select_rows(statement.value if statement.operator in ("+=", "-=") else None):
                    frame.replacements[statement] = translate_assignment(self, statement)
            case ast.Return(Expr() as result):
                frame.returns[statement] = self._translate_result(statement, result)
                frame.jump_control = merge_dependencies(frame.jump_control, frame.control)
            case ast.Break() | ast.Continue():
                frame.jump_control = merge_dependencies(frame.jump_control, frame.control)
                if isinstance(statement, ast.Break):
                    self._check_exit_condition(self.loops[-1], frame.jump_control)

    def exit_scope(self, symbols: Sequence[Symbol]) -> None:
        self.store = {symbol: variable for symbol, variable in self.store.items() if symbol not in symbols}
        self.invalidate_selections(set(symbols))

    def _translate_result(self, statement: ast.Return, result: Expr) -> Value:
        function = self.interpreter.calls[-1].definition
        assert function
        value = translate_expression(self, result).convert_to(function.return_type.type)
        operands = [value, self.frame.control, self.frame.jump_control]
        value = derive_value(
            value.expression, operands, axes=value.axes, count=value.count, length_of=value.length_of
        )
        if any(self.find_innermost_loop(row.loops) for row in value.rows):
            value = self.mark_unweightable(value, statement, f"returns at one row, so it {ORDER_DEPENDENT}")
        return replace(
            value, rows=frozenset(row for row in value.rows if row.loops.isdisjoint(function.walk()))
        )

    def _replace_header(self, statement: Stmt, original: Expr, value: Value) -> None:
        """Record a translated condition or loop bound. It stays unchanged if it controls a fixed variable."""
        if not self._assigns_fixed_variable(statement):
            self.frame.replacements[original] = value.expression

    def _assigns_fixed_variable(self, statement: Stmt) -> bool:
        fixed_symbols = self.frame.fixed_symbols
        return bool(fixed_symbols) and not fixed_symbols.isdisjoint(find_assigned_symbols(statement))

    @contextmanager
    def enter_branches(self, statement: ast.If) -> Iterator[bool]:
        frame, outer_control = self.frame, self.frame.control
        if accumulation := translate_accumulation(self, statement):
            frame.replacements[statement] = accumulation
            yield True
            return
        frame.replacements.pop(statement, None)
        condition = to_condition(translate_expression(self, statement.condition))
        self._replace_header(statement, statement.condition, condition)
        traits = condition.traits & ~(Trait.INCLUDES_WEIGHTS | Trait.REORDERED)
        if condition.rows:
            traits |= Trait.SUBSET
        frame.control = merge_dependencies(outer_control, replace(condition, traits=traits))
        with self._select_rows(None if statement.else_branch else statement.condition):
            yield False
        frame.control = outer_control
        match statement:
            case ast.If(ast.Binary("!=", left, right), ast.Continue() | ast.Block((ast.Continue(),)), None):
                self._restrict_to_units(ast.Binary("==", left, right))

    @contextmanager
    def _select_rows(self, factor: Expr | None) -> Iterator[None]:
        frame = self.frame
        outer_control, outer_rows = frame.control, frame.selected_rows
        self._restrict_to_units(factor)
        yield
        frame.control, frame.selected_rows = outer_control, outer_rows

    def _restrict_to_units(self, factor: Expr | None) -> None:
        """Select the rows of one unit, if `factor` is zero on all others, as `group[n] == j` is."""
        frame = self.frame
        match factor:
            case ast.Binary("&&" | "*", left, right):
                self._restrict_to_units(left)
                self._restrict_to_units(right)
            case ast.Conditional(condition, _, ast.IntLiteral(value=0) | ast.RealLiteral(value=0)):
                self._restrict_to_units(condition)
            case ast.Binary("==", left, right) if self.unit_axis_keys and left.type == right.type == INT:
                sides = [translate_expression(self, side) for side in (left, right)]
                rows = find_selected_rows(self, *sides) | find_selected_rows(self, *reversed(sides))
                frame.selected_rows = {**frame.selected_rows, **rows}
                frame.control = assign_rows_to_units(self, frame.control)
                frame.jump_control = assign_rows_to_units(self, frame.jump_control)

    # Loops

    @contextmanager
    def enter_loop(self, loop: Loop) -> Iterator[None]:
        frame, is_outermost = self.frame, not self.loops
        outer_controls = frame.control, frame.jump_control, frame.selected_rows
        if is_outermost:
            frame.compares_parameters = False
        if isinstance(loop, ast.For):
            self._enter_range_loop(loop)
        elif isinstance(loop, ast.ForEach):
            self._enter_container_loop(loop)
        for symbol in find_assigned_symbols(loop) & self.store.keys():
            # A counter changes with the loop even where it is read before it is incremented.
            if symbol.type == INT:
                variable = self.store[symbol]
                value = replace(variable.value, loops=variable.value.loops | {loop})
                self.store_variable(replace(variable, value=value))
        frame.loop_controls[loop] = frame.control, frame.jump_control, frame.selected_rows
        yield
        frame.control, frame.jump_control, frame.selected_rows = outer_controls
        if is_outermost and frame.compares_parameters and self._can_guard_loop(loop):
            frame.guarded_loops.add(loop)

    def _can_guard_loop(self, loop: Loop) -> bool:
        """Return True for a loop of plain arithmetic. The embedded engine runs other calls slowly under a guard."""
        functions = {node.function for node in loop.walk() if isinstance(node, ast.Call)}
        return functions <= ELEMENTWISE_FUNCTIONS | SIZE_FUNCTIONS and not self._assigns_fixed_variable(loop)

    def _add_loop_control(self, loop: Loop, original: Expr, bound: Value) -> None:
        """Record a translated bound or `while` condition, on which everything in the body depends."""
        self._replace_header(loop, original, bound)
        bound = replace(bound, traits=bound.traits & Trait.WEIGHTED)
        self.frame.control = merge_dependencies(self.frame.control, bound)

    def _check_exit_condition(self, loop: Loop, condition: Value) -> None:
        if any(loop in row.loops for row in condition.rows):
            self.frame.interrupted_loops.add(loop)

    def _enter_range_loop(self, loop: ast.For) -> None:
        frame, index = self.frame, refer_to_symbol(loop.symbol)
        loops: frozenset[Loop] = frozenset([loop])
        low, high = translate_expression(self, loop.low), translate_expression(self, loop.high)
        self._add_loop_control(loop, loop.low, low)
        self._add_loop_control(loop, loop.high, high)
        loop_range, index_loops = create_slice(low, high), loops
        for outer_loop in low.loops.intersection(frame.iteration_rows):
            if frame.iteration_rows[outer_loop].axis.key in self.unit_axis_keys.values():
                index_loops |= {outer_loop}  # It runs through the rows of one unit.
        if self.is_invariant(loop_range.expression):
            frame.loop_ranges[loop.symbol] = loop_range
        starts_at_row = isinstance(low.expression, ast.IntLiteral) and low.expression.value > 0
        if high.length_of and (low.loops or starts_at_row):
            frame.iteration_rows[loop] = Row(loops, high.length_of, index)
        elif high.count and high.count.kind is not CountKind.SIZE:
            if self.requirements.loop_rows.get(self.get_site(loop)):
                frame.iteration_rows.pop(loop, None)
            else:
                frame.iteration_rows[loop] = Row(loops)  # It cannot run a fractional number of times.
        self.store_variable(
            Variable(loop.symbol, Value(index, loops=index_loops, is_position=True), is_constant=True)
        )

    def _enter_container_loop(self, loop: ast.ForEach) -> None:
        frame, container = self.frame, translate_expression(self, loop.container)
        self._replace_header(loop, loop.container, container)
        loops: frozenset[Loop] = frozenset([loop])
        axis, rows = container.axes.get(0), container.rows
        axes = {dimension - 1: other for dimension, other in container.axes.items() if dimension}
        frame.loop_counters.pop(loop, None)
        if container.count or (container.axes and container.type == MATRIX) or (axis and axis.is_per_element):
            rows, axes = rows | {Row(loops)}, {}
        elif axis:
            counter = frame.loop_counters[loop] = self.create_name(f"index_{loop.name}", loop, INT)
            frame.iteration_rows[loop] = Row(loops, axis, counter)
            rows |= {frame.iteration_rows[loop]}
        element = derive_value(refer_to_symbol(loop.symbol), [container], axes=axes)
        element = replace(element, loops=element.loops | loops).add_rows(rows)
        self.store_variable(Variable(loop.symbol, element, is_constant=True))

    def begin_iteration(self, loop: Loop) -> None:
        frame = self.frame
        frame.control, frame.jump_control, frame.selected_rows = frame.loop_controls[loop]
        if isinstance(loop, ast.While):
            condition = to_condition(translate_expression(self, loop.condition))
            self._check_exit_condition(loop, condition)
            self._add_loop_control(loop, loop.condition, condition)

    def end_iteration(self, loop: Loop) -> Store:
        """Return the store in which each value of this iteration's row has become a carried value."""
        store = dict(self.store)
        for symbol, variable in self.store.items():
            changes: dict[str, Any] = {}
            if loop in variable.reset_loops:
                changes["reset_loops"] = variable.reset_loops - {loop}
            outer_rows = _remove_loop_rows(variable.value, loop)
            if outer_rows != variable.value.rows and not variable.is_constant:
                changes["value"] = replace(variable.value, rows=outer_rows)
                changes["carried_loops"] = variable.carried_loops | {loop}
            if changes:
                store[symbol] = replace(variable, **changes)
        return store

    def exit_loop(self, loop: Loop, entry_store: Store) -> None:
        self.store = {
            symbol: entry
            if self.store[symbol] == entry
            else self._finish_variable(loop, self.store[symbol], entry)
            for symbol, entry in entry_store.items()
        }
        if not isinstance(loop, ast.While):
            self.invalidate_selections({loop.symbol})

    def _finish_variable(self, loop: Loop, variable: Variable, entry: Variable) -> Variable:
        """Return a variable that the loop has changed, as the statements after the loop see it."""
        value = variable.value
        if loop in variable.carried_loops or loop in self.frame.interrupted_loops:
            cause = f"carries `{variable.symbol.name}` from row to row, so it {ORDER_DEPENDENT}"
            value = self.mark_unweightable(value, loop, cause)
        loops, is_position = value.loops, value.is_position
        if loop in variable.partial_sum_loops:
            # A complete count is no longer a position.
            loops, is_position = loops | entry.value.loops, is_position and len(self.loops) > 1
        return replace(
            variable,
            value=replace(
                value, rows=_remove_loop_rows(value, loop), loops=loops - {loop}, is_position=is_position
            ),
            reset_loops=variable.reset_loops - {loop},
            partial_sum_loops=variable.partial_sum_loops - {loop},
            carried_loops=variable.carried_loops - {loop},
        )


def _remove_loop_rows(value: Value, loop: Loop) -> frozenset[Row]:
    return frozenset(row for row in value.rows if loop not in row.loops)
