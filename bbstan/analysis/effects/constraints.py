"""The sums and means through which a program may constrain its effects to sum to zero."""

from collections.abc import Collection, Iterator

from bbstan.analysis.dataflow.frames import BoundExpr, DataFlow, Frame
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Node
from bbstan.frontend.signatures import split_names

_LINEAR_FUNCTIONS = split_names("""
    to_vector to_row_vector to_array_1d row col head segment transpose sum mean dot_product
""")


def find_effect_sums(flow: DataFlow, names: Collection[str]) -> dict[Node, frozenset[str]]:
    """Return each node that sums elements of the parameters in `names`, with the names that it reads.

    A node is a call such as `mean(z)`, or the statement `total += z[j]` of a loop. One in a function must be such a
    sum at every call site.
    """
    sums: dict[Node, frozenset[str]] = {}
    rejected: set[Node] = set()
    for frame in flow.main.iter_frames():
        for node, summand in _iter_sums(frame):
            bound = BoundExpr(summand, frame)
            summed_names = bound.value.parameters & frozenset(names)
            if summed_names and not bound.value.reads and _is_linear(bound, summed_names):
                sums[node] = sums.get(node, frozenset()) | summed_names
            else:
                rejected.add(node)
    return {node: summed_names for node, summed_names in sums.items() if node not in rejected}


def _iter_sums(frame: Frame) -> Iterator[tuple[Node, Expr]]:
    """Yield each reduction to a scalar, with its summand."""
    for node in frame.values:
        match node:
            case ast.Call("sum" | "mean", (summand,)):
                yield node, summand
            case ast.Call(
                "dot_product", (ast.Call("rep_vector" | "rep_row_vector" | "ones_vector"), summand)
            ) | ast.Call("dot_product", (summand, ast.Call("rep_vector" | "rep_row_vector" | "ones_vector"))):
                yield node, summand
    for symbol, sites in frame.assignments.items():
        for statement, site in sites.items():
            if len(site.loops) <= frame.get_loop_depth(symbol):
                continue
            match statement:
                case ast.Assign(ast.Name(), "+=" | "-=", summand) if not symbol.type.rank:
                    yield statement, summand
                case ast.Assign(ast.Name(name), "=", ast.Binary("+" | "-", ast.Name(operand), summand)) if (
                    name == operand and not symbol.type.rank
                ):
                    yield statement, summand


def _is_linear(summand: BoundExpr, names: frozenset[str]) -> bool:
    """Return False for a summand such as `square(z)`, which belongs to a density and not to a constraint."""

    def reads_effect(node: Expr) -> bool:
        return not names.isdisjoint(summand.bind(node).value.parameters)

    for node in summand.node.walk():
        match node:
            case ast.Call(function) if function not in _LINEAR_FUNCTIONS and reads_effect(node):
                return False
            case ast.Binary("^" | ".^") if reads_effect(node):
                return False
            case ast.Binary("*" | ".*", left, right) if reads_effect(left) and reads_effect(right):
                return False
    return not summand.value.densities
