"""Which of stanli's optimisations are verified for a program. `library.py` disables the others while it loads."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from bbstan.engines.embedded import mir
from bbstan.engines.embedded.mir import Call, Expression, Statement, Variable
from bbstan.engines.embedded.passes.dependence import Dependence, is_shape_query, list_extents

_MIN_FUSED_ITERATIONS = 4


def can_retain_loops(procedure: list[Statement]) -> bool:
    """Return False if a size inside a loop depends on an earlier iteration.

    stanli can execute a long loop without unrolling it. It then allocates each local for the largest size that it
    infers, and it infers too small a bound for a size that is carried between iterations.
    """
    for statement in procedure:
        if not isinstance(statement, mir.For | mir.While):
            if not all(map(can_retain_loops, statement.bodies)):
                return False
        elif extents := list_extents(statement.body):
            nested = mir.list_statements(statement.body)
            counts = Counter(node.name for node in nested if isinstance(node, mir.Assign))
            local_names = {node.name for node in nested if isinstance(node, mir.Declare)}
            carried_names = [name for name, count in counts.items() if count > 1 or name not in local_names]
            if Dependence([statement], carried_names).is_varying(extents):
                return False
    return True


def can_fuse_iterations(log_density: list[Statement], dependence: Dependence) -> bool:
    """Return False if the density assigns to elements in a way that stanli's fusion of unrolled iterations breaks.

    If evenly spaced elements get the same value, the fused assignment writes only the first. If a container is
    assigned to after its elements were read, the fused reads use the new values for the gradient.
    """
    stores = _list_varying_stores(log_density, dependence)
    if not stores:
        return True
    loops = [node for node in mir.list_statements(log_density) if isinstance(node, mir.For | mir.While)]
    stores_in_loops = set(_list_varying_stores(loops, dependence))
    store_counts = Counter(store.name for store in stores)
    for store in stores:
        can_be_fused = store in stores_in_loops or store_counts[store.name] >= _MIN_FUSED_ITERATIONS
        if can_be_fused and _may_repeat_value(store, dependence):
            return False
    return not _StoreAfterReadSearch(log_density, dependence).search_body(log_density, is_in_loop=False)


def _list_varying_stores(statements: Sequence[Statement], dependence: Dependence) -> list[mir.Assign]:
    nodes = mir.list_statements(statements)
    return [node for node in nodes if isinstance(node, mir.Assign) and _is_varying_store(node, dependence)]


def _is_varying_store(statement: Statement, dependence: Dependence) -> bool:
    return (
        isinstance(statement, mir.Assign)
        and bool(statement.indices)
        and statement.name in dependence.varying_names
    )


def _may_repeat_value(store: mir.Assign, dependence: Dependence) -> bool:
    """It cannot if the value reads a different element of a non-constant container for each element that it stores."""
    if not store.value.type.is_scalar or not dependence.is_varying([store.value]):
        return False
    index_names = mir.get_variable_names(store.indices) & dependence.local_names
    read_names: set[str] = set()
    worklist = [store.value]
    for node in worklist:
        match node:
            case Call() if not is_shape_query(node):
                worklist += node.arguments
            case mir.Indexed(Variable(name), indices) if name == store.name or dependence.is_never_constant(
                name
            ):
                read_names.update(filter(None, map(_get_offset_variable, indices)))
    return not (index_names and index_names <= read_names)


def _get_offset_variable(index: Expression) -> str | None:
    """Return `n` for the index `n`, `n + 1` or `n - 1`, with any literal offset."""
    match index:
        case Call(
            "IndexSingle", [Variable(name) | Call("Plus__" | "Minus__", [Variable(name), mir.Literal()])]
        ):
            return name
    return None


class _StoreAfterReadSearch:
    def __init__(self, procedure: list[Statement], dependence: Dependence) -> None:
        self.dependence = dependence
        self.read_names: set[str] = set()
        self.aliases: dict[str, set[str]] = defaultdict(set)
        """Variables that can share storage, because one is assigned as a whole from an expression of the other."""
        for node in mir.list_statements(procedure):
            if isinstance(node, mir.Assign) and not node.value.type.is_scalar:
                names = {node.name, *self.find_viewed_names(node.value)}
                names = names.union(*(self.aliases[name] for name in names))
                self.aliases.update(dict.fromkeys(names, names))

    def find_viewed_names(self, value: Expression) -> set[str]:
        """Return the variables of which `value` can be a view. Arithmetic allocates new storage."""
        if isinstance(value, Variable):
            return {value.name}
        if isinstance(value, Call) and value.name in ("Plus__", "Minus__", "Times__", "EltTimes__"):
            return set()
        operands = (operand for operand in value.operands if not operand.type.is_scalar)
        return set().union(*map(self.find_viewed_names, operands))

    def search_body(self, statements: list[Statement], is_in_loop: bool) -> bool:
        """Return True if an indexed assignment can follow a read of elements of the same container."""
        for statement in statements:
            names = {
                name
                for node in mir.list_subexpressions(statement.expressions)
                if isinstance(node, mir.Indexed) and (is_in_loop or node.type.is_scalar)
                for name in self.find_viewed_names(node.base)
            }
            if isinstance(statement, mir.Assign) and _is_varying_store(statement, self.dependence):
                if statement.name in self.read_names or self.aliases[statement.name] & self.read_names:
                    return True
                names.discard(
                    statement.name
                )  # stanli does not fuse reads across a store to the same container
            self.read_names |= names
            is_loop = isinstance(statement, mir.For | mir.While)
            # A second pass over an outermost loop finds a store that follows a read of the previous iteration.
            bodies = list(statement.bodies) * (2 if is_loop and not is_in_loop else 1)
            if any(self.search_body(body, is_in_loop or is_loop) for body in bodies):
                return True
        return False
