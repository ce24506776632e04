"""Use-def analysis: which variables a statement assigns, and which of them the log density depends on."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set

from bbstan.frontend import Program, ast
from bbstan.frontend.ast import Expr, Node, Symbol


def find_target_symbols(target: Expr) -> set[Symbol]:
    """Return the variables that the left side of an assignment writes: several if it unpacks a tuple."""
    if isinstance(target, ast.TupleLiteral):
        return {symbol for element in target.elements for symbol in find_target_symbols(element)}
    root = ast.get_root_name(target)
    return {root.symbol} if root and root.symbol else set()


def find_defined_symbols(node: Node) -> set[Symbol]:
    """Return the variables that this node itself declares or assigns."""
    if isinstance(node, ast.Declare):
        return {node.symbol}
    return find_target_symbols(node.target) if isinstance(node, ast.Assign) else set()


def find_assigned_symbols(*statements: Node) -> set[Symbol]:
    """Return the variables that are declared or assigned anywhere within these statements."""
    nodes = (node for statement in statements for node in statement.walk())
    return {symbol for node in nodes for symbol in find_defined_symbols(node)}


def find_header_symbols(statement: ast.If | ast.Loop) -> set[Symbol]:
    """Return the variables in a branch's condition, or in a loop's bounds, container or condition."""
    return {symbol for child in statement.children if isinstance(child, Expr) for symbol in child.symbols}


DependencyGraph = Mapping[Symbol, Set[Symbol]]
"""For each variable that statements assign, the variables that it is directly computed from."""

_MODEL_BLOCKS = ("transformed data", "transformed parameters", "model")


def build_dependency_graph(program: Program) -> DependencyGraph:
    """Return the dependencies of all blocks before generated quantities: flow-insensitive, with control dependence."""
    graph: defaultdict[Symbol, set[Symbol]] = defaultdict(set)
    for node in program.iter_nodes(*_MODEL_BLOCKS):
        match node:
            case ast.If() | ast.For() | ast.ForEach() | ast.While():
                used, defined = find_header_symbols(node), find_assigned_symbols(node)
            case ast.Declare(_, _, value):
                used, defined = set(value.symbols if value else ()), {node.symbol}
            case ast.Assign(target):
                used, defined = set(node.symbols), find_target_symbols(target)
            case _:
                continue
        for symbol in defined:
            graph[symbol] |= used
    return dict(graph)


def find_reachable_symbols(graph: DependencyGraph, roots: Iterable[Symbol]) -> set[Symbol]:
    """Return `roots` and everything that they depend on."""
    reachable = set(roots)
    worklist = list(reachable)
    while worklist:
        new_symbols = graph.get(worklist.pop(), set()) - reachable
        reachable |= new_symbols
        worklist += new_symbols
    return reachable


def iter_density_terms(program: Program) -> Iterator[tuple[Node, set[Symbol]]]:
    """Yield each summand of the log density, with the variables that it or its enclosing headers read."""
    stack: list[tuple[Node, set[Symbol]]] = [
        (statement, set()) for block in _MODEL_BLOCKS for statement in program.get_statements(block)
    ]
    while stack:
        node, header_symbols = stack.pop()
        match node:
            case ast.If() | ast.For() | ast.ForEach() | ast.While():
                stack += [(child, header_symbols | find_header_symbols(node)) for child in node.children]
            case ast.TargetIncrement(ast.Binary("+" | "-", left, right)):
                stack += [(ast.TargetIncrement(summand), header_symbols) for summand in (left, right)]
            case _ if isinstance(node, ast.Tilde | ast.TargetIncrement) or increments_density(node):
                yield node, header_symbols | node.symbols
            case _:
                stack += [(child, header_symbols) for child in node.children]


def find_likelihood_symbols(program: Program) -> set[Symbol]:
    """Return the variables that the log density depends on, except through a prediction declared as a parameter.

    Such a parameter is the variate of one term, and no other term reads it.
    """
    graph = build_dependency_graph(program)
    terms = [(term, find_reachable_symbols(graph, symbols)) for term, symbols in iter_density_terms(program)]
    term_counts = Counter(symbol for _, symbols in terms for symbol in symbols)
    likelihood_symbols: set[Symbol] = set()
    for term, symbols in terms:
        match term:
            case ast.Tilde(ast.Call(_, (variate, *_)) as call) | ast.TargetIncrement(
                ast.Call(_, (variate, *_)) as call
            ):
                root = ast.get_root_name(variate)
                symbol = root.symbol if root and call.suffix else None
                if symbol and symbol.scope == "parameters" and term_counts[symbol] == 1:
                    continue
        likelihood_symbols |= symbols
    return likelihood_symbols


def find_variate_symbols(program: Program) -> set[Symbol]:
    """Return the variables that the variates of the model's densities are computed from."""
    variates = [
        node.arguments[0]
        for node in program.iter_nodes(*_MODEL_BLOCKS)
        if isinstance(node, ast.Call) and node.suffix and node.arguments
    ]
    return find_reachable_symbols(
        build_dependency_graph(program), (symbol for node in variates for symbol in node.symbols)
    )


def find_model_dependencies(program: Program) -> frozenset[Symbol]:
    """Return the variables of the two transformed blocks that the model block or the log density depends on."""
    roots = {symbol for statement in program.get_statements("model") for symbol in statement.symbols}
    roots = roots.union(*(symbols for _, symbols in iter_density_terms(program)))
    statements = [statement for block in _MODEL_BLOCKS[:2] for statement in program.get_statements(block)]
    return frozenset(
        find_reachable_symbols(build_dependency_graph(program), roots) & find_assigned_symbols(*statements)
    )


def increments_density(node: Node) -> bool:
    """Return True for `jacobian +=`, and for a call of a function that adds to the target or the Jacobian."""
    if isinstance(node, ast.Call):
        return node.function.endswith(("_lp", "_jacobian"))
    return isinstance(node, ast.JacobianIncrement)
