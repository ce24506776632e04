"""The row-dependence domain's rules for statements, and the function that runs the analysis."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from bbstan.analysis.dataflow import axes
from bbstan.analysis.dataflow.expressions import ExpressionDomain
from bbstan.analysis.dataflow.frames import ActiveLoop, DataFlow, Gather
from bbstan.analysis.dataflow.store import UNKNOWN_REGION, WHOLE_VARIABLE, AbstractStore, Region
from bbstan.analysis.dataflow.values import (
    CONSTANT,
    DATA_SUMMARY,
    ONE_ROW,
    AbstractValue,
    RowRef,
    Selection,
    add_control_dependence,
    find_variate_refs,
    join_values,
)
from bbstan.analysis.interpreter import BudgetExceededError
from bbstan.analysis.refusals import create_refusal
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Stmt, Symbol
from bbstan.frontend.printer import format_expression
from bbstan.frontend.rewriting import refer_to_symbol
from bbstan.frontend.signatures import MESSAGE_FUNCTIONS
from bbstan.frontend.types import INT, MATRIX

ANALYZED_BLOCKS = ("data", "transformed data", "parameters", "transformed parameters", "model")


def run_row_analysis(flow: DataFlow) -> None:
    """Interpret the program up to the end of its model block, and record the result in `flow`."""
    domain = RowDomain(flow)
    try:
        for domain.block in ANALYZED_BLOCKS:
            domain.interpreter.run_statements(flow.program.get_statements(domain.block))
            if domain.block == "transformed data":
                domain.freeze_transformed_data()
    except BudgetExceededError as error:
        raise create_refusal(flow.program, error.node, str(error)) from None


class RowDomain(ExpressionDomain):
    """Tracks which rows of the data each variable depends on."""

    def execute_statement(self, statement: Stmt) -> None:
        match statement:
            case ast.Declare():
                self._execute_declaration(statement)
            case ast.Assign():
                self._execute_assignment(statement)
            case ast.Tilde(value) | ast.TargetIncrement(value):
                self.evaluate_expression(value)
                self.frame.increments[statement] = self.create_site(statement, value)
            case ast.CallStatement(call) if call.function not in MESSAGE_FUNCTIONS:
                self.evaluate_expression(call)
            case ast.Return(Expr() as value):
                self.return_values.append((self.evaluate_expression(value), self.control))
                self.frame.returns[statement] = self.create_site(statement, value)

    def join_stores(self, first: AbstractStore, second: AbstractStore) -> AbstractStore:
        return first.join_with(second)

    def exit_scope(self, symbols: Sequence[Symbol]) -> None:
        self.store = self.store.remove_variables(symbols)
        self._invalidate_selections(symbols.__contains__)

    def _invalidate_selections(
        self, has_changed: Callable[[Symbol], bool], exempt: Symbol | None = None
    ) -> None:
        """Once `n` has changed, a stored `y[n]` no longer comes from row `n`."""
        self.store = self.store.invalidate_selections(
            lambda selection: any(map(has_changed, selection.symbols)), exempt
        )

    # Branches and loops

    def select_branch(self, statement: ast.If) -> bool | None:
        condition = None if self.frame.caller else self.flow.sizes.evaluate_switch(statement.condition)
        dead_branch = statement.else_branch if condition else statement.then_branch
        if condition is not None and dead_branch and dead_branch not in self.flow.dead_branches:
            self.flow.dead_branches.append(dead_branch)
        return condition

    @contextmanager
    def enter_branches(self, statement: ast.If) -> Iterator[None]:
        outer_control, condition = self.control, self.evaluate_expression(statement.condition).as_index()
        if condition.reads or condition.parameters:
            self.control = join_values([outer_control, condition])
        yield
        self.control = outer_control

    @contextmanager
    def enter_loop(self, loop: ast.Loop) -> Iterator[None]:
        outer_loops, outer_control = self.loops, self.control
        if isinstance(loop, ast.For):
            ends = [self.evaluate_expression(loop.low), self.evaluate_expression(loop.high)]
            self.flow.constants[loop.symbol] = join_values(map(AbstractValue.as_index, ends))
            self._add_iteration_control(join_values(ends))
        elif isinstance(loop, ast.ForEach):
            container = self.evaluate_expression(loop.container)
            self._add_iteration_control(container)
            if loop.container.type == MATRIX:
                container = self.flatten_value(container, loop.container)
            counter = Symbol(f"{self.flow.prefix}at_{loop.name}", INT, "loop", loop=loop)
            position = Selection.from_subscript(
                refer_to_symbol(self.frame.counters.setdefault(loop, counter)), self.frame.call
            )
            self.flow.constants[loop.symbol] = axes.select_elements(container, [position])
        self.loops = (*outer_loops, ActiveLoop(loop, self.frame))
        yield
        self.loops, self.control = outer_loops, outer_control

    def _add_iteration_control(self, header: AbstractValue) -> None:
        """Add to `control` what determines the number of a loop's iterations."""
        extents = header.scalars | header.extents | {ref.name for ref in header.reads}
        reads = frozenset(ref for ref in header.as_index().reads if ref.axis == ONE_ROW)
        self.control = join_values([self.control, AbstractValue(reads, extents=extents)])

    def begin_iteration(self, loop: ast.Loop) -> None:
        if isinstance(loop, ast.While):
            condition = self.evaluate_expression(loop.condition)
            self.control = join_values([self.control, condition.as_index()])
            self._add_iteration_control(condition)
        for symbol in self._get_work_arrays(loop):
            self.store = self.store.write_variable(symbol, CONSTANT)

    def _get_work_arrays(self, loop: ast.Loop) -> list[Symbol]:
        declarations = self.flow.work_arrays.get(loop, ()) if isinstance(loop, ast.For) else ()
        return [declaration.symbol for declaration in declarations]

    def end_iteration(self, loop: ast.Loop) -> AbstractStore:
        self._invalidate_selections(lambda symbol: symbol.loop is loop)
        return self.store

    def exit_loop(self, loop: ast.Loop, entry_store: AbstractStore) -> None:
        self.store = self.store.join_with(entry_store, overwrites_regions=True).mark_summaries(entry_store)

    # Declarations and assignments

    def _record_assignment(self, symbol: Symbol, statement: Stmt, value: Expr) -> None:
        self.frame.assignments.setdefault(symbol, {})[statement] = self.create_site(statement, value)

    def _execute_declaration(self, declaration: ast.Declare) -> None:
        symbol = declaration.symbol
        if symbol.scope == "data":
            self.flow.constants[symbol] = self.register_data(symbol)
        elif symbol.scope == "parameters":
            self.flow.constants[symbol] = AbstractValue(parameters=frozenset([symbol.name]))
        elif declaration.value:
            value = self.evaluate_expression(declaration.value)
            self.store = self.store.write_variable(symbol, value)
            self._record_assignment(symbol, declaration, declaration.value)
        else:
            self.store = self.store.write_variable(symbol, CONSTANT)

    def _execute_assignment(self, assignment: ast.Assign) -> None:
        target, value = assignment.target, self.evaluate_expression(assignment.value)
        if assignment.operator != "=":
            operands = [self.evaluate_expression(target), value]
            value = axes.apply_operator(
                assignment.operator[:-1], target.type, assignment.value.type, operands
            )
        if self.control is not CONSTANT:
            value = add_control_dependence(value, self.control)
        root = ast.get_root_name(target)
        if not (root and (symbol := root.symbol)):
            return
        target, subscripts = ast.split_subscripts(target)
        if target is not root:
            # A tuple's member, or a subscript of a slice: the value may be anywhere in the variable.
            self.store = self.store.write_variable(
                symbol, value.map_refs(RowRef.drop_alignment), UNKNOWN_REGION
            )
        else:
            self._record_assignment(symbol, assignment, assignment.value)
            if subscripts:
                self._assign_elements(assignment, symbol, subscripts, value)
            else:
                self.store = self.store.write_variable(symbol, value)
        self._invalidate_selections(
            lambda other: other is symbol, exempt=symbol if symbol in self.flow.gathers else None
        )

    def _assign_elements(
        self, assignment: ast.Assign, symbol: Symbol, subscripts: Sequence[Expr], value: AbstractValue
    ) -> None:
        sizes, (selections, subscript_values) = self.flow.sizes, self.evaluate_subscripts(subscripts)
        if gathered := self._try_gather(assignment, symbol, selections, value):
            stored, region = gathered, UNKNOWN_REGION
        else:
            selections += [None] * (symbol.type.rank - len(selections))
            has_same_length = sizes.has_same_length(symbol, {ref.name for ref in value.reads})
            stored = axes.assign_elements(
                value, selections, has_same_length, self._get_outer_loops(symbol)
            ).map_refs(
                lambda ref: (
                    ref.drop_alignment() if sizes.exceeds_row_count(symbol, ref.axis, ref.name) else ref
                )
            )
            region = _get_region(subscripts)
            if symbol in self.flow.gathers:
                stored = join_values(
                    [stored, self.store.read_variable(symbol).map_refs(RowRef.drop_alignment)]
                )
        positions = join_values(subscript_values).map_refs(lambda ref: ref.drop_alignment(DATA_SUMMARY))
        self.store = self.store.write_variable(symbol, join_values([stored, positions]), region)

    def _get_outer_loops(self, symbol: Symbol) -> Collection[ast.Loop]:
        """Return the loops in each iteration of which a variable starts anew."""
        loops = [loop.node for loop in self.loops]
        is_work_array = bool(loops) and symbol in self._get_work_arrays(loops[0])
        return loops[: 1 if is_work_array else self.frame.get_loop_depth(symbol)]

    def _try_gather(
        self,
        assignment: ast.Assign,
        symbol: Symbol,
        selections: Sequence[Selection | None],
        value: AbstractValue,
    ) -> AbstractValue | None:
        """Handle `subset[k] = y[n]` in transformed data, for which the weighted program will record each `n`."""
        sources = {(ref.axis, ref.path) for ref in find_variate_refs(value)}
        if symbol.scope != "transformed data" or len(sources) != 1 or len(selections) != 1:
            return None
        (axis, path), destination = sources.pop(), selections[0]
        if (
            not destination
            or not destination.is_single
            or axis != ONE_ROW
            or len(path) != 1
            or path[0] == destination
        ):
            return None
        if path[0].call or self.store.regions.get(symbol, {}).get(WHOLE_VARIABLE, CONSTANT).reads:
            return None
        assert destination.subscript and path[0].subscript
        self.flow.gathers.setdefault(symbol, {})[assignment] = Gather(
            destination.subscript, path[0].subscript
        )
        gathered_path = (self.select_source_rows(symbol),)
        return value.map_refs(
            lambda ref: (
                RowRef(ref.name, ref.role, 0, gathered_path)
                if ref.path == path
                else ref.drop_alignment(DATA_SUMMARY)
            )
        )

    def freeze_transformed_data(self) -> None:
        """Make transformed data constant. A container that depends on no rows becomes a source of rows."""
        for symbol, regions in self.store.regions.items():
            value = self.read_variable(symbol)
            is_gathered = symbol in self.flow.gathers and symbol.name not in self.flow.derived_outcomes
            if symbol.type.rank and not value.reads:
                value = self.register_data(symbol)
            elif is_gathered and regions.keys() - {WHOLE_VARIABLE} != {UNKNOWN_REGION}:
                value = value.map_refs(RowRef.drop_alignment)
            self.flow.constants[symbol] = value
        self.store = AbstractStore()


def _get_region(subscripts: Sequence[Expr]) -> Region:
    """Return the elements that an assignment covers, if they are the same each time that its loops finish."""
    ranges = []
    for subscript in subscripts:
        match subscript:
            case ast.Name(symbol=Symbol(loop=ast.For(_, low, high))):
                subscript = ast.Slice(low, high)
        if not all(symbol.is_data or symbol.scope == "argument" for symbol in subscript.symbols):
            return UNKNOWN_REGION
        ranges.append(format_expression(subscript))
    return Region(tuple(ranges), isinstance(subscripts[0], ast.IntLiteral))
