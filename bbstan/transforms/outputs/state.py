"""The state of the translation: the variables in scope, the present call frame, and what outlives a pass."""

from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from dataclasses import dataclass, field, replace
from typing import Any

from bbstan.analysis.interpreter import Domain, Interpreter
from bbstan.analysis.rescaling import RescalingAnalysis
from bbstan.analysis.use_def import build_dependency_graph, find_likelihood_symbols, find_variate_symbols
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Loop, Node, Stmt, Symbol
from bbstan.frontend.rewriting import Replacement, build_statement, refer_to_symbol, rewrite_nodes
from bbstan.frontend.types import VECTOR, Type
from bbstan.transforms.outputs.inputs import WEIGHT_SCOPE, WeightInputs, parse_sizes
from bbstan.transforms.outputs.values import (
    CONSTANT,
    Axes,
    Row,
    RowAxis,
    Value,
    WeightedCount,
    compute_key,
    join_values,
)

OUTPUT_BLOCKS = ("transformed parameters", "generated quantities")
AUXILIARY_SCOPE = "auxiliary"
"""The `Symbol.scope` of the variables that the translation adds to the program's blocks and functions."""

# Causes for `State.describe_failure` that several modules report.
ORDER_DEPENDENT = "depends on the order of the observations"
UNTRACED_ROWS = "combines values that each mix several observations, or whose observations cannot be traced"
NEEDS_INTEGER = "needs a whole number, and a weighted count is not one"
NO_WEIGHTED_FORM = "has no weighted form"

_MAX_QUOTE_LENGTH = 60

Site = tuple[Any, ...]
"""A node or symbol with the calls that lead to it. A function is translated separately for each call."""


@dataclass(frozen=True)
class Variable:
    """A variable in scope, and its abstract value."""

    symbol: Symbol
    value: Value
    declared_axes: Axes = field(default_factory=dict)
    """The axes that run along observations according to its declared sizes."""
    sizes: Sequence[Expr] = field(default=(), compare=False)
    """Its translated sizes."""
    is_constant: bool = False
    """True for data, parameters, arguments, loop variables, and fixed variables after their block."""
    enclosing_loops: frozenset[Loop] = frozenset()
    """The loops around its declaration."""
    reset_loops: frozenset[Loop] = frozenset()
    """The loops whose present iteration has overwritten it."""
    partial_sum_loops: frozenset[Loop] = frozenset()
    """The loops over rows within which it holds an incomplete sum."""
    carried_loops: frozenset[Loop] = frozenset()
    """The loops over rows within which it may hold a value from an earlier row."""


Store = Mapping[Symbol, Variable]


@dataclass
class Requirements:
    """What later statements require of earlier ones. The translation is repeated until these stop growing."""

    counts: set[Site] = field(default_factory=set)
    """The integer variables that need a real variable for their weighted count."""
    tracked_axes: dict[tuple[Site, int], dict[Node, Expr]] = field(default_factory=dict)
    """The dimensions that need a tracker of their weights, with the `RowAxis.identity` that each assignment stores."""
    weighted_variables: set[Site] = field(default_factory=set)
    """The variables that receive a weighted value, and so lose their bounds."""
    normalisers: set[Symbol] = field(default_factory=set)
    """The grids and row-level parameters whose sum normalises a weighted sum, and so must be weighted too."""
    loop_rows: dict[Site, set[Row]] = field(default_factory=dict)
    """The rows that each loop's body reads."""

    @property
    def size(self) -> int:
        collections: list[Sized] = [
            self.counts,
            self.normalisers,
            self.weighted_variables,
            *self.tracked_axes.values(),
            *self.loop_rows.values(),
        ]
        return sum(map(len, collections))


@dataclass
class Frame:
    """The translation of one block of the program, or of one call of a function."""

    block: str
    fixed_symbols: Set[Symbol] = frozenset()
    """The variables that must be computed as in the original program."""
    is_recomputation: bool = False
    """True while statements of transformed data are translated a second time, under the weights."""
    loop_offset: int = 0
    """The number of the interpreter's loops that belong to callers."""
    control: Value = CONSTANT
    """The dependencies of the conditions and loop bounds around the present statement."""
    jump_control: Value = CONSTANT
    """The dependencies of the conditions under which a `break`, `continue` or `return` may have been taken."""
    loop_controls: dict[Loop, tuple[Value, Value, Mapping[Row, Row]]] = field(default_factory=dict)
    """`control`, `jump_control` and `selected_rows` at the start of each iteration."""
    iteration_rows: dict[Loop, Row] = field(default_factory=dict)
    """For a loop whose header runs through the rows, the row of the present iteration."""
    selected_rows: Mapping[Row, Row] = field(default_factory=dict)
    """Under a condition such as `group[n] == j`, the unit that each such row belongs to."""
    loop_ranges: dict[Symbol, Value] = field(default_factory=dict)
    """For a loop variable with invariant bounds, the slice that it runs through."""
    interrupted_loops: set[Loop] = field(default_factory=set)
    """The loops that may end early at some row."""
    compares_parameters: bool = False
    """True if the present outermost loop has a comparison that depends on parameters or weights."""
    divisor_counts: Mapping[str, WeightedCount] = field(default_factory=dict)
    """While a divisor is translated, the weighted counts that replace parts of it, by structural key."""
    returns: dict[ast.Return, Value] = field(default_factory=dict)
    replacements: dict[Node, Replacement] = field(default_factory=dict)
    """The translation of each simple statement, condition and loop bound. A loop's last iteration sets it."""
    loop_counters: dict[Loop, ast.Name] = field(default_factory=dict)
    """The `for (x in container)` loops that need a counter to index the weights."""
    guarded_loops: set[Loop] = field(default_factory=set)
    """The loops to pass through `_guard_loop`."""

    def rewrite_statements(self, statements: Iterable[Stmt]) -> tuple[Stmt, ...]:
        """Apply the recorded translation to statements that have run in this frame."""

        def rewrite_node(original: Any, node: Any) -> Replacement:
            if counter := self.loop_counters.get(original):
                body = build_statement("{ $counter += 1; $body; }", counter=counter, body=node.body)
                loop = replace(node, body=body)
                node = build_statement("{ int $counter = 0; $loop; }", counter=counter, loop=loop)
            return (
                _guard_loop(node) if original in self.guarded_loops else self.replacements.get(original, node)
            )

        return rewrite_nodes(statements, rewrite_node)


def _guard_loop(loop: Stmt) -> Stmt:
    """Wrap a loop that indexes the weights in a condition on them that is always true.

    The embedded engine unrolls a bare loop, and then copies all rows for each branch on parameters, which takes
    quadratic time. Inside a branch on parameters it keeps the loop.
    """
    for node in loop.walk():
        match node:
            case ast.Index(ast.Name(symbol=Symbol(scope=scope)) as weights):
                if scope == WEIGHT_SCOPE and weights.type == VECTOR:
                    return build_statement("{ if (sum($weights) >= 0) $loop; }", weights=weights, loop=loop)
    return loop


class State(Domain[Store]):
    """Everything that the translation of a statement reads or updates. `statements.py` adds the transfer functions."""

    def __init__(
        self, inputs: WeightInputs, rescaling: RescalingAnalysis, fixed_data: Set[Symbol] = frozenset()
    ) -> None:
        self.program, self.inputs, self.rescaling = inputs.program, inputs, rescaling
        self.fixed_data = fixed_data
        """The data that are declared with the size of the rows, but are not part of the sample."""
        self.dependencies = build_dependency_graph(self.program)
        self.model_symbols = find_likelihood_symbols(self.program)
        self.outcomes = {
            symbol for symbol in find_variate_symbols(self.program) if symbol.is_data
        } or self.model_symbols
        self.requirements = Requirements()
        self.row_links: set[frozenset[Symbol]] = set()
        """Sets of data that some value combines row by row."""
        self.row_sizes: dict[str, list[RowAxis]] = {}
        """For the structural key of a size such as `N`, the groups of rows that have that size."""
        for group, axis in zip(inputs.layout.groups, inputs.group_axes, strict=True):
            for key in dict.fromkeys(map(compute_key, parse_sizes(group))):
                self.row_sizes.setdefault(key, []).append(axis)
        self.effect_axis_keys = inputs.find_effect_axes()
        self.unit_axis_keys = inputs.find_unit_axes()
        self.group_axis_keys = self.effect_axis_keys | set(self.unit_axis_keys.values())
        """The axes that have one element for each group of rows."""
        self._names: dict[tuple[str, Site], ast.Name] = {}
        self.start_pass()

    def start_pass(self) -> None:
        """Forget everything except `requirements` and the generated names."""
        self.interpreter = Interpreter(self)
        self.store = {}
        self.frame = Frame("data")
        self.fixed_summaries: list[Symbol] = []
        """The variables that summarise the rows but stay fixed."""
        self.summaries: set[Symbol] = set()
        """The fixed variables whose values would change with the weights."""
        self.fixed_counts: dict[str, WeightedCount] = {}
        """The weighted forms of fixed counts and totals, by structural key. They are used only in divisors."""
        self.count_meanings: dict[str, str] = {}
        """For an integer of the data that may replace a divisor, by structural key, what it is taken to count."""
        self.assumed_counts: dict[str, str] = {}
        """Those of `count_meanings` that did replace one."""
        self.simulated_symbols: set[Symbol] = set()
        """The variables that hold a random number for each row."""
        self.has_second_simulation = False
        self.functions: dict[str, ast.FunctionDefinition] = {}
        """The generated Stan functions, by name."""

    def join_stores(self, first: Store, second: Store) -> Store:
        return {
            symbol: _join_variables(variable, second.get(symbol, variable))
            for symbol, variable in first.items()
        }

    def store_variable(self, variable: Variable) -> None:
        self.store = {**self.store, variable.symbol: variable}

    def get_site(self, item: Node | Symbol) -> Site:
        return (self.frame.is_recomputation, *self.interpreter.calls, item)

    def is_back_transform(self, node: Node) -> bool:
        """Return True for a statistic that inverts the model's centring or scaling, and so stays fixed."""
        return (*self.interpreter.calls, node) in self.rescaling.back_transforms

    def check_rescaling_conflict(self, value: Value, node: Node) -> Value:
        """Return `value`, with a failure if the operation `node` reads a back-transform as a weighted summary."""
        if (*self.interpreter.calls, node) not in self.rescaling.conflicts:
            return value
        cause = (
            "needs a weighted summary, from a variable that also undoes the model's scaling; compute it twice"
        )
        return self.mark_unweightable(value, node, cause)

    def create_name(self, stem: str, owner: Node | Symbol, value_type: Type) -> ast.Name:
        """Return a new identifier. It is the same on every request with this stem for this owner's site."""
        key = (stem, self.get_site(owner))
        if key not in self._names:
            name = f"{self.inputs.prefix}{len(self._names) + 1}_{stem}"
            self._names[key] = refer_to_symbol(Symbol(name, value_type, AUXILIARY_SCOPE))
        return self._names[key]

    def uses_generated_names(self, *nodes: Node) -> bool:
        """Return True if the translation has added a variable or function to these nodes."""
        return any(identifier.startswith(self.inputs.prefix) for identifier in find_identifiers(nodes))

    def describe_failure(self, node: Node, cause: str) -> str:
        """Return the reason why a value that depends on `node` cannot be weighted."""
        quote = self.program.quote_node(node)
        if len(quote) > _MAX_QUOTE_LENGTH:
            quote = f"{quote[:_MAX_QUOTE_LENGTH]} ..."
        return f"`{quote}` ({self.program.locate_node(node)}) {cause}"

    def mark_unweightable(self, value: Value, node: Node, cause: str) -> Value:
        return value.add_failure(self.describe_failure(node, cause))

    def is_invariant(self, expression: Expr | None, per_iteration: bool = False) -> bool:
        """Return True if the expression has one value throughout the frame, or else throughout one iteration."""
        for symbol in expression.symbols if expression else ():
            if symbol.scope in ("loop", AUXILIARY_SCOPE):
                if not per_iteration:
                    return False
            elif symbol in self.store and not self.store[symbol].is_constant:
                return False
        return True

    @property
    def loops(self) -> tuple[Loop, ...]:
        """The enclosing loops within the present frame, outermost first."""
        return self.interpreter.loops[self.frame.loop_offset :]

    def find_innermost_loop(self, loops: Set[Loop]) -> Loop | None:
        return next((loop for loop in reversed(self.loops) if loop in loops), None)

    def record_row(self, row: Row) -> None:
        """Record that the innermost loop which changes `row` is a loop over observations."""
        if loop := self.find_innermost_loop(row.loops):
            is_traced = self.is_invariant(row.index, per_iteration=True)
            self.requirements.loop_rows.setdefault(self.get_site(loop), set()).add(
                row if is_traced else Row(row.loops)
            )

    def get_iteration_row(self, loop: Loop) -> Row | None:
        """Return the observation of one iteration, or None if the loop does not run over observations."""
        if any(loop in row.loops for row in self.frame.selected_rows):
            return None
        if loop in self.frame.iteration_rows:
            return self.frame.iteration_rows[loop]
        rows = self.requirements.loop_rows.get(self.get_site(loop), set())
        return Row(frozenset([loop])) if len(rows) > 1 else next(iter(rows), None)

    def invalidate_selections(self, symbols: Set[Symbol]) -> None:
        """Stop tracing the rows and subsets that were selected by variables which have changed or left the scope."""

        def is_stale(*expressions: Expr | None) -> bool:
            return any(
                expression and not symbols.isdisjoint(expression.symbols) for expression in expressions
            )

        for variable in self.store.values():
            value = variable.value
            stale_rows = {row for row in value.rows if is_stale(row.weight)}
            stale_subsets = {axis for axis in value.summed_subsets if is_stale(axis.length, axis.weights)}
            if stale_rows or stale_subsets:
                rows = (value.rows - stale_rows) | {Row(row.loops) for row in stale_rows}
                value = replace(value, rows=rows, summed_subsets=value.summed_subsets - stale_subsets)
                self.store_variable(replace(variable, value=value))


def _join_variables(first: Variable, second: Variable) -> Variable:
    if first is second:
        return first
    return replace(
        first,
        value=join_values(first.value, second.value),
        reset_loops=first.reset_loops & second.reset_loops,
        partial_sum_loops=first.partial_sum_loops | second.partial_sum_loops,
        carried_loops=first.carried_loops | second.carried_loops,
    )


def find_identifiers(roots: Iterable[Node]) -> set[str]:
    """Return the names of the variables and functions that these trees refer to."""
    nodes = (node for root in roots for node in root.walk())
    return {
        node.name if isinstance(node, ast.Name) else node.function
        for node in nodes
        if isinstance(node, ast.Name | ast.Call)
    }
