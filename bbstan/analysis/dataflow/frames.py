"""The result of the row-dependence analysis: a frame for the main program, and one for each call of a function."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bbstan.analysis.dataflow.sizes import DeclaredSizes
from bbstan.analysis.dataflow.values import CONSTANT, DATA_SUMMARY, AbstractValue, RowRef
from bbstan.frontend import Program, ast
from bbstan.frontend.ast import Expr, Node, Stmt, Symbol

WorkArrays = Mapping[ast.For, Sequence[ast.Declare]]
"""For each loop, the variables declared outside it that are assumed to carry nothing between its iterations."""


class ActiveLoop(NamedTuple):
    """A loop within one frame. A function that is called twice has two."""

    node: ast.Loop
    frame: "Frame"


@dataclass(eq=False)
class Site:
    """A statement that may add to the log density or to a variable, with its context."""

    statement: Stmt | ast.Call
    """For a call of an `_lp` function, the call itself."""
    expression: Expr
    """The value that is added, assigned or returned."""
    frame: "Frame"
    block: str
    loops: tuple[ActiveLoop, ...]
    """Outermost first, including those of the callers."""
    control: AbstractValue
    """What determines whether, and how often, it runs."""

    @property
    def operator(self) -> str:
        """The operator of an assignment, and `=` for any other statement."""
        return self.statement.operator if isinstance(self.statement, ast.Assign) else "="

    @property
    def loop_nodes(self) -> list[ast.Loop]:
        return [loop.node for loop in self.loops]

    def shares_loop_with(self, other: "Site") -> bool:
        return not set(self.loops).isdisjoint(other.loops)


@dataclass(eq=False)
class Frame:
    """The main program, or a function as called from one call site."""

    call: ast.Call | None = None
    caller: "Frame | None" = None
    loop_depth: int = 0
    """The number of loops around the call."""
    values: dict[Node, AbstractValue] = field(default_factory=dict)
    """Each expression that was evaluated."""
    pointwise: dict[Node, AbstractValue] = field(default_factory=dict)
    """For a call of a built-in density, its terms before they are summed."""
    callees: dict[Node, "Frame"] = field(default_factory=dict)
    increments: dict[Node, Site] = field(default_factory=dict)
    """The `~` and `target +=` statements, and the calls of `_lp` functions."""
    returns: dict[Node, Site] = field(default_factory=dict)
    assignments: dict[Symbol, dict[Node, Site]] = field(default_factory=dict)
    counters: dict[ast.ForEach, Symbol] = field(default_factory=dict)
    """For each `for (x in xs)`, a variable for the position of x, which the weighted program declares."""

    @property
    def stack(self) -> "list[Frame]":
        """This frame, its caller, and so on up to the main program."""
        return [self, *self.caller.stack] if self.caller else [self]

    def get_assignments(self, symbol: Symbol) -> list[Site]:
        return list(self.assignments.get(symbol, {}).values())

    def get_loop_depth(self, symbol: Symbol) -> int:
        """Return the number of loops around a variable's declaration, including those of the callers."""
        return self.loop_depth + symbol.loop_depth

    def iter_frames(self) -> "Iterator[Frame]":
        """Iterate over this frame and all that it calls, directly or not."""
        yield self
        for callee in self.callees.values():
            yield from callee.iter_frames()


class BoundExpr(NamedTuple):
    """An expression, with the frame in which it was evaluated."""

    node: Expr
    frame: Frame

    @property
    def value(self) -> AbstractValue:
        return self.frame.values.get(self.node, CONSTANT)

    @property
    def rows(self) -> list[RowRef]:
        """The rows that it is computed from, other than through subscripts and summaries."""
        return [ref for ref in self.value.reads if ref.role != "index" and ref.axis != DATA_SUMMARY]

    def bind(self, node: Expr) -> "BoundExpr":
        """Return another expression of the same frame."""
        return BoundExpr(node, self.frame)


class Gather(NamedTuple):
    """An assignment `subset[position] = y[source_row]` in transformed data."""

    position: Expr
    source_row: Expr


@dataclass(eq=False)
class DataFlow:
    """What the analysis found in one program."""

    program: Program
    sizes: DeclaredSizes
    prefix: str
    """A prefix for new identifiers that no identifier of the program has."""
    derived_outcomes: frozenset[str] = frozenset()
    """The computed variables that are treated as data, with rows of their own."""
    work_arrays: WorkArrays = field(default_factory=dict)
    main: Frame = field(default_factory=Frame)
    constants: dict[Symbol, AbstractValue] = field(default_factory=dict)
    """The variables that no later statement assigns to: data, transformed data, parameters and loop variables."""
    gathers: dict[Symbol, dict[ast.Assign, Gather]] = field(default_factory=dict)
    """The assignments by which each array of transformed data is filled from scattered rows."""
    dead_branches: list[Stmt] = field(default_factory=list)
    """The branches that a switch in the data turns off."""

    def get_source_rows_name(self, symbol: Symbol) -> str:
        """Return the name of the array in which the weighted program records a gathered variable's source rows."""
        return f"{self.prefix}row_of_{symbol.name}"
