"""Abstract values: the rows of data, the parameters and the densities that a value depends on."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Symbol
from bbstan.frontend.printer import format_expression
from bbstan.frontend.rewriting import create_variable, replace_nodes
from bbstan.frontend.types import VECTOR

WEIGHTS = create_variable("weights__", VECTOR)
"""The placeholder in a selection's template."""


@dataclass(frozen=True)
class Selection:
    """A subscript, or a call such as `segment`, by which the program selects rows.

    Applying the same selection to the vector of weights gives the weights of those rows.
    """

    key: str
    """Equal for selections of the same rows."""
    symbols: frozenset[Symbol]
    """The variables that it reads. Assigning to one of them invalidates it."""
    call: ast.Call | None
    """The call of the function in whose scope it is valid. None in the main program."""
    is_single: bool
    """True if it selects one row, and so removes an axis."""
    template: Expr = field(compare=False)
    """An expression of `WEIGHTS`, such as `WEIGHTS[J[1:n]]`."""
    is_fastest_axis: bool | None = None
    """For the flattening of a matrix or array: whether the rows' index varies fastest in the result."""

    @classmethod
    def from_template(cls, template: Expr, call: ast.Call | None, is_single: bool) -> "Selection":
        symbols = frozenset(symbol for symbol in template.symbols if symbol is not WEIGHTS.symbol)
        return cls(format_expression(template), symbols, call, is_single, template)

    @classmethod
    def from_subscript(cls, subscript: Expr, call: ast.Call | None) -> "Selection":
        return cls.from_template(ast.Index(WEIGHTS, (subscript,)), call, not subscript.type.array_rank)

    @property
    def subscript(self) -> Expr | None:
        """The `n` of `WEIGHTS[n]`. None for any other template."""
        return self.template.subscripts[0] if isinstance(self.template, ast.Index) else None

    def apply_to(self, weights: Expr) -> Expr:
        return replace_nodes([self.template], {WEIGHTS: weights})[0]


# Values of `RowRef.axis` for a value that has no axis along the rows.
ONE_ROW = -1
"""The whole value depends on one row, as `y[n]` and `X[n] * beta` do."""
MANY_ROWS = -2
"""An element may depend on several rows, as in `dot_self(y - mu)`."""
DATA_SUMMARY = -3
"""The value depends on several rows and on no parameter, as `mean(y)` does."""


class RowRef(NamedTuple):
    """A value's dependence on the rows of one data variable."""

    name: str
    role: Literal["data", "combined", "index", "cdf"]
    """data: with no parameter, as in `log(y)`. combined: with parameters, as in `y - mu`.
    index: only in a subscript or a condition. cdf: as the variate of a cdf."""
    axis: int
    """The value's 0-based axis that runs along the rows, or ONE_ROW, MANY_ROWS or DATA_SUMMARY."""
    path: tuple[Selection, ...] = ()
    """The selections in the order applied: `y[J][n]` has `[J]`, then `[n]`."""
    is_exact: bool = True
    """False if the axis may hold only a prefix of the rows that `path` selects, as in `y[1:n]`."""

    @property
    def is_aligned(self) -> bool:
        """True if each element of the value depends on one known row."""
        return self.axis >= ONE_ROW

    def drop_alignment(self, axis: int = MANY_ROWS) -> "RowRef":
        """Return the same dependence, with no record of which element depends on which row."""
        return RowRef(self.name, self.role, axis)

    def varies_with(self, loops: Collection[ast.Loop]) -> bool:
        """Return True if the selected rows depend on the variable of one of these loops."""
        return any(symbol.loop in loops for selection in self.path for symbol in selection.symbols)


class DensityCall(NamedTuple):
    """A call of a density or a cdf that a value depends on."""

    family: str
    is_cdf: bool
    is_discrete: bool
    variate: Literal["parameter", "rows", "scalar", "literal"]
    """What its variate depends on. `scalar` means scalar data."""
    argument_keys: tuple[str, ...]
    """The canonical text of the other arguments, which matches a truncation's normaliser with its density."""


class AbstractValue(NamedTuple):
    """What the analysis holds in place of a number."""

    reads: frozenset[RowRef] = frozenset()
    """All the rows that it depends on."""
    variates: frozenset[RowRef] = frozenset()
    """The rows whose density or cdf it contains."""
    parameters: frozenset[str] = frozenset()
    scalars: frozenset[str] = frozenset()
    """The scalar data that it reads, and the data whose size it reads."""
    extents: frozenset[str] = frozenset()
    """The data that determine how many elements or loop iterations contributed to it."""
    densities: frozenset[DensityCall] = frozenset()
    counted_rows: RowRef | None = None
    """Set if the value is the number of these rows."""

    @property
    def has_prior(self) -> bool:
        """True if it contains the density of a parameter."""
        return any(density.variate == "parameter" and not density.is_cdf for density in self.densities)

    @property
    def families(self) -> set[str]:
        return {density.family for density in self.densities}

    def map_refs(self, function: Callable[[RowRef], RowRef]) -> "AbstractValue":
        if not self.reads and not self.variates:
            return self
        reads, variates = frozenset(map(function, self.reads)), frozenset(map(function, self.variates))
        return self._replace(reads=reads, variates=variates)

    def map_axes(self, axes: Mapping[int, int], is_summary: bool | None = None) -> "AbstractValue":
        """Renumber the axes, and reduce over any axis that `axes` omits.

        `is_summary` says whether such a reduction is a DATA_SUMMARY. By default it is if there are no parameters.
        """
        is_summary = not self.parameters if is_summary is None else is_summary

        def move_ref(ref: RowRef, reduced_axis: int) -> RowRef:
            if ref.axis < 0:
                return ref
            return ref._replace(axis=axes[ref.axis]) if ref.axis in axes else ref.drop_alignment(reduced_axis)

        return self._replace(
            reads=frozenset(move_ref(ref, DATA_SUMMARY if is_summary else MANY_ROWS) for ref in self.reads),
            variates=frozenset(move_ref(ref, MANY_ROWS) for ref in self.variates),
            counted_rows=None,
        )

    def as_index(self) -> "AbstractValue":
        """Return the dependence that it passes on as a subscript or a condition."""
        return AbstractValue(
            frozenset(ref._replace(role="index") for ref in self.reads), parameters=self.parameters
        )

    def as_summary(self) -> "AbstractValue":
        """Reclassify each MANY_ROWS dependence as a DATA_SUMMARY, unless the value depends on parameters."""
        if self.parameters:
            return self
        reads = (ref.drop_alignment(DATA_SUMMARY) if ref.axis == MANY_ROWS else ref for ref in self.reads)
        return self._replace(reads=frozenset(reads))

    def invalidate_selections(self, is_stale: Callable[[Selection], bool]) -> "AbstractValue":
        """Drop the alignment of every dependence whose path has a stale selection."""
        value = self.map_refs(lambda ref: ref.drop_alignment() if any(map(is_stale, ref.path)) else ref)
        if value.counted_rows and any(map(is_stale, value.counted_rows.path)):
            return value._replace(counted_rows=None)
        return value


CONSTANT = AbstractValue()
"""A value that depends on nothing, such as a literal."""


def join_values(values: Iterable[AbstractValue]) -> AbstractValue:
    """Return the union of the dependences, axis by axis."""
    reads, variates, parameters, scalars, extents, densities, _ = CONSTANT
    for value in values:
        reads |= value.reads
        variates |= value.variates
        parameters |= value.parameters
        scalars |= value.scalars
        extents |= value.extents
        densities |= value.densities
    return AbstractValue(reads, variates, parameters, scalars, extents, densities)


def combine_elementwise(values: Iterable[AbstractValue]) -> AbstractValue:
    """Return the result of elementwise arithmetic on these values."""
    value = join_values(values)
    if not value.parameters:
        return value
    reads = (ref._replace(role="combined") if ref.role == "data" else ref for ref in value.reads)
    return value._replace(reads=frozenset(reads))


def combine_arbitrarily(values: Iterable[AbstractValue]) -> AbstractValue:
    """Return the result of a function that may combine any elements of these values."""
    return combine_elementwise(values).map_axes({})


def add_control_dependence(value: AbstractValue, condition: AbstractValue) -> AbstractValue:
    """Add the dependence on a condition that selected the value. A choice among constants recodes the tested data."""
    if not (value.parameters or value.reads):
        condition = condition.map_refs(lambda ref: ref._replace(role="data"))
    return join_values([value, condition])


def find_variate_refs(variate: AbstractValue) -> frozenset[RowRef]:
    """Return the rows whose probability a density of `variate` gives. A subtracted mean contributes none."""
    row_refs = [ref for ref in variate.reads if ref.axis != DATA_SUMMARY]
    refs = [ref for ref in row_refs if ref.role != "index"]
    if variate.parameters:
        # One fixed datum among parameters is an initial value, and says nothing about the other elements.
        return frozenset(
            ref.drop_alignment()
            if ref.axis == ONE_ROW and not any(step.symbols for step in ref.path)
            else ref
            for ref in refs
        )
    refs = refs or [ref._replace(role="data") for ref in row_refs]
    return frozenset(refs or [ref._replace(role="data", axis=MANY_ROWS) for ref in variate.reads])
