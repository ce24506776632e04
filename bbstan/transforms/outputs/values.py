"""The abstract value: a translated expression, and the observations that it holds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, Flag, auto
from typing import Any, NamedTuple

from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Loop, Symbol
from bbstan.frontend.printer import format_expression
from bbstan.frontend.types import REAL, Type

REAL_BASES = ("real", "vector", "row_vector", "matrix")

# Nodes compare by identity and each iteration of a loop builds new ones. So the classes below exclude their
# expressions from `==`, which detects the fixed point, and compare structural keys instead.


def compute_key(expression: Expr | None) -> str:
    """Return a key that is equal for expressions of equal structure. A variable's key is its name."""
    return format_expression(expression) if expression else ""


@dataclass(frozen=True, eq=False)
class TypedCall(ast.Call):
    """A created call whose return type the front end cannot infer, such as that of a generated function."""

    return_type: Type = field(default=REAL, kw_only=True)

    @property
    def type(self) -> Type:
        return self.return_type


SignedTerm = tuple[str, Expr]
"""`+` or `-`, and a term of a sum."""


def split_terms(expression: Expr) -> list[SignedTerm]:
    """Return the terms of `a + b - c`. A parenthesised sum on the right of an operator is one term."""
    match expression:
        case ast.Binary("+" | "-" as sign, left, right):
            return [*split_terms(left), (sign, right)]
    return [("+", expression)]


def sum_terms(terms: Sequence[SignedTerm]) -> Expr:
    (first_sign, first_term), *other_terms = terms
    total = first_term if first_sign == "+" else ast.Unary("-", first_term)
    for sign, term in other_terms:
        total = ast.Binary(sign, total, term)
    return total


@dataclass(frozen=True)
class RowAxis:
    """An axis of a container that runs along observations."""

    weights: Expr | None = field(compare=False)
    """The vector of their weights. None if the elements cannot be traced to observations."""
    identity: Expr | None = field(default=None, compare=False)
    """Replaces `weights` in `key`, where different variables hold the same weights. It is never printed."""
    length: Expr | None = field(default=None, compare=False)
    """The length as the program would write it, if that is known."""
    total: Expr | None = field(default=None, compare=False)
    """The sum of the weights, if there is a cheaper expression for it than `sum(weights)`."""
    is_subset: bool = False
    is_per_element: bool = False
    """True if `weights` is a matrix with one weight for each element of the first two axes."""
    key: str = field(init=False)
    """Equal for two axes that hold the same observations in the same order."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", compute_key(self.identity or self.weights))

    @property
    def weight_sum(self) -> Expr:
        assert self.weights
        return self.total or ast.Call("sum", (self.weights,))

    @property
    def has_weight_vector(self) -> bool:
        return self.weights is not None and not self.is_per_element

    def map_weights(self, function: Callable[[Expr], Expr], **fields: Any) -> "RowAxis":
        """Return the axis whose weights are `function(weights)`, with the other `fields` given."""
        assert self.weights
        return RowAxis(function(self.weights), self.identity and function(self.identity), **fields)

    def select_rows(self, selection: Callable[[Expr], Expr], length: Expr | None = None) -> "RowAxis":
        """Return the axis after a selection such as `head(x, n)`, by making that selection from the weights."""
        if not self.has_weight_vector:
            return UNTRACED
        return self.map_weights(selection, length=length, is_subset=True)


UNTRACED = RowAxis(None)
"""An axis whose elements come from unknown observations, or from several each."""

Axes = Mapping[int, RowAxis]
"""The row axes of a container, by zero-based dimension."""


def align_axes(*operand_axes: Axes) -> dict[int, RowAxis]:
    """Return the axes of an elementwise operation. Where the operands disagree, an element mixes observations."""
    result: dict[int, RowAxis] = {}
    for axes in operand_axes:
        for dimension, axis in axes.items():
            if result.setdefault(dimension, axis).key != axis.key:
                result[dimension] = UNTRACED
    return result


def shift_axes(axes: Axes, offset: int) -> dict[int, RowAxis]:
    """Move each axis by `offset` dimensions. Per-element weights do not survive that."""
    return {dimension + offset: UNTRACED if axis.is_per_element else axis for dimension, axis in axes.items()}


@dataclass(frozen=True)
class Row:
    """The single observation that a value comes from within a loop, as `y[n]` does."""

    loops: frozenset[Loop]
    """The loops whose iterations change which observation it is."""
    axis: RowAxis = field(default=UNTRACED, compare=False)
    index: Expr | None = field(default=None, compare=False)
    """The subscript that selects it from `axis`."""
    key: tuple[str, str] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", (self.axis.key, compute_key(self.axis.weights and self.index)))

    @property
    def weight(self) -> Expr | None:
        """None if the observation cannot be traced."""
        return ast.Index(self.axis.weights, (self.index,)) if self.axis.weights and self.index else None

    def is_indexed_by(self, subscript: Expr) -> bool:
        return self.key[1] == compute_key(subscript)


class RowSource(NamedTuple):
    """A variable of sample data whose rows a value holds, and has not reduced."""

    symbol: Symbol
    loops: frozenset[Loop] = frozenset()
    """Those of the `Row`, if the value holds one row. Empty if it holds the rows along an axis."""


class CountKind(Enum):
    """What an integer counts. When counts are combined, the kind that is listed first prevails."""

    SUM = auto()
    """A sum or count that the program computes over rows."""
    DATA = auto()
    """Data that count observations, such as successes."""
    SIZE = auto()
    """A number of rows, such as `N` or `size(y)`."""


@dataclass(frozen=True)
class WeightedCount:
    """The real value that a count takes under weights. Arithmetic reads it; sizes and subscripts read the integer."""

    expression: Expr = field(compare=False)
    kind: CountKind
    failure: str | None = None


class Trait(Flag):
    """Properties that a value inherits from its operands."""

    NONE = 0
    WEIGHTED = auto()
    """It summarises observations."""
    READS_SIZE = auto()
    """Its arithmetic reads a number of rows."""
    FIXED_ROWS = auto()
    """It reads a container that has as many elements as there are rows or groups, but is not sample data."""
    LATENT_ROWS = auto()
    """It reads a parameter that has one element for each row of an outcome."""
    FULL_DATA_TRIALS = auto()
    """It was simulated from a total of transformed data, so that total stays fixed as its divisor."""
    SUBSET = auto()
    """It involves a selection among the observations."""
    SIMULATED = auto()
    """It holds one random number per row."""
    REDUCES_SIMULATED = auto()
    """It summarises simulated rows, and `simulation.py` has not marked it yet."""
    SINGLE_SIMULATION = auto()
    """It summarises simulated rows in a way that cannot be averaged over two simulations, as an extreme does."""
    INCLUDES_WEIGHTS = auto()
    """Its rows are already multiplied by the program's declared weight variable."""
    GROUP_SUM = auto()
    """It is a weighted sum over the rows of one group, so it includes that group's weight."""
    RATIO = auto()
    """Sample data divided by a value that varies by row or by group."""
    GROUP_DIVISOR = auto()
    """It is one row's value divided by a weighted sum of its group, so its sum over the group is a mean."""
    REORDERED = auto()
    """Its rows have been sorted, or selected by data."""
    FIXED_DIVISOR = auto()
    """It is one row's value divided by a fixed integer, which may be the size of a subset of the rows."""
    COMPARES_POSITIONS = auto()
    """It compares the positions of two rows, as `i != j` does."""


ANY_RANDOM_NUMBER = Symbol("random number", REAL, "marker")
"""In `Value.reads`, marks a value that depends on a call of an `_rng` function."""
ANY_PARAMETER = Symbol("parameter", REAL, "marker")
"""In `Value.reads`, marks a value that depends on a parameter."""


@dataclass(frozen=True)
class Value:
    expression: Expr = field(compare=False)
    """The translated expression."""
    axes: Axes = field(default_factory=dict)
    rows: frozenset[Row] = frozenset()
    count: WeightedCount | None = None
    length_of: RowAxis | None = None
    """The axis whose length this integer is. For a slice, the axis that it spans entirely."""
    loops: frozenset[Loop] = frozenset()
    """The loops whose iterations change it."""
    is_position: bool = False
    """True for constants and loop counters, and for their sums and products."""
    reads: frozenset[Symbol] = frozenset()
    """The variables that it depends on, directly or transitively."""
    traits: Trait = Trait.NONE
    sources: frozenset[RowSource] = frozenset()
    fixed_loops: frozenset[Loop] = frozenset()
    """The loops whose iterations select one of its fixed rows."""
    summed_subsets: frozenset[RowAxis] = frozenset()
    """The subsets of known length that it sums over. Dividing it by such a length makes a mean."""
    failure: str | None = None
    """Why it cannot be weighted."""
    is_sorted: bool = False
    """True for sorted rows. They have a `failure`, which selecting one of them (an order statistic) clears."""

    @property
    def type(self) -> Type:
        return self.expression.type

    @property
    def is_fixed_rows(self) -> bool:
        """True if it reads fixed rows and holds no sample data, so that a reduction of it is not weighted."""
        return Trait.FIXED_ROWS in self.traits and not self.sources

    def add_rows(self, rows: Iterable[Row]) -> "Value":
        """Return the value after single rows have been selected from the sources along its axes."""
        symbols = [source.symbol for source in self.sources if not source.loops]
        sources = {RowSource(symbol, row.loops) for row in rows for symbol in symbols}
        return replace(self, rows=self.rows.union(rows), sources=self.sources | sources)

    def has_count(self, kind: CountKind) -> bool:
        return self.count is not None and self.count.kind is kind

    def add_traits(self, traits: Trait) -> "Value":
        return replace(self, traits=self.traits | traits)

    def add_failure(self, failure: str | None) -> "Value":
        """Return the value with this failure, unless it has one already."""
        return replace(self, failure=self.failure or failure)

    def to_real(self) -> "Value":
        """Return the value as arithmetic reads it: a count is replaced by its weighted form."""
        if self.count is None:
            return self
        real = replace(self, expression=self.count.expression, count=None, length_of=None)
        real = real.add_failure(self.count.failure)
        return real.add_traits(Trait.READS_SIZE if self.count.kind is CountKind.SIZE else Trait.WEIGHTED)

    def convert_to(self, declared_type: Type) -> "Value":
        """Return the value as a variable, argument or function result of `declared_type` receives it."""
        return self if declared_type.base == "int" else self.to_real()


CONSTANT = Value(ast.IntLiteral(0))
"""A value that depends on nothing."""
FULL_SLICE = Value(ast.Slice(None, None), is_position=True)


def get_expressions(values: Iterable[Value]) -> tuple[Expr, ...]:
    return tuple(value.expression for value in values)


def derive_value(expression: Expr, operands: Sequence[Value], **fields: Any) -> Value:
    """Return a value that inherits the dependencies of `operands`. It has no row axes unless `fields` gives them."""
    traits = Trait.NONE
    for operand in operands:
        traits |= operand.traits
    return Value(
        expression,
        rows=frozenset().union(*(operand.rows for operand in operands)),
        loops=frozenset().union(*(operand.loops for operand in operands)),
        reads=frozenset().union(*(operand.reads for operand in operands)),
        traits=traits,
        fixed_loops=frozenset().union(*(operand.fixed_loops for operand in operands)),
        sources=frozenset().union(*(operand.sources for operand in operands)),
        summed_subsets=frozenset().union(*(operand.summed_subsets for operand in operands)),
        failure=next((operand.failure for operand in operands if operand.failure), None),
        **fields,
    )


def derive_elementwise(expression: Expr, operands: Sequence[Value], **fields: Any) -> Value:
    return derive_value(
        expression, operands, axes=align_axes(*(operand.axes for operand in operands)), **fields
    )


def merge_dependencies(*values: Value) -> Value:
    """Return the combined dependencies of these values, with a placeholder for the expression."""
    return derive_value(CONSTANT.expression, values)


def derive_count(expression: Expr, operands: Iterable[Value]) -> WeightedCount | None:
    """Return the weighted form `expression` of an integer operation, or None if no operand is a count."""
    counts = [operand.count for operand in operands if operand.count]
    if not counts:
        return None
    kind = min((count.kind for count in counts), key=lambda kind: kind.value)
    return WeightedCount(expression, kind, next((count.failure for count in counts if count.failure), None))


def join_values(first: Value, second: Value) -> Value:
    """Return a value that allows for either of two, as after a branch."""
    count = first.count or second.count
    return derive_elementwise(
        first.expression,
        [first, second],
        count=count and derive_count(count.expression, [first, second]),
        length_of=first.length_of if first.length_of == second.length_of else None,
        is_position=first.is_position and second.is_position,
    )
