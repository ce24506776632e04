"""Adding the elements of a container such as `log_lik` to the target one by one, where they are assigned."""

from bbstan.analysis.use_def import build_dependency_graph, find_reachable_symbols
from bbstan.frontend import Program, ast, parse
from bbstan.frontend.builder import ProgramBuilder

_BLOCKS = ("transformed parameters", "model")


def _get_summed_container(value: ast.Expr) -> ast.Name | None:
    """Return `v` for `v`, `sum(v)` or a sum of `v` with weights that are data, which do not affect a prediction."""
    match value:
        case ast.Name() if value.type.rank == 1:
            return value
        case ast.Call("sum", (operand,)):
            return _get_summed_container(operand)
        case ast.Call("dot_product", (left, right)) | ast.Binary(".*", left, right):
            for weights, terms in ((left, right), (right, left)):
                if isinstance(weights, ast.Name) and weights.symbol and weights.symbol.scope == "data":
                    return _get_summed_container(terms)
    return None


def distribute_containers(program: Program) -> Program:
    """Return the program with `v[n] = density` as an increment too, and without `target += sum(v)`."""
    nodes = list(program.iter_nodes(*_BLOCKS))
    increments = [
        (node, name.symbol)
        for node in nodes
        if isinstance(node, ast.TargetIncrement) and (name := _get_summed_container(node.value))
    ]
    graph = build_dependency_graph(program)
    replacements: dict[ast.Node, ast.Stmt] = {}
    for increment, symbol in increments:
        writes = [
            node
            for node in nodes
            if isinstance(node, ast.Assign)
            and (root := ast.get_root_name(node.target))
            and root.symbol is symbol
        ]
        is_elementwise = all(
            node.operator == "="
            and node.target.type.is_scalar
            and symbol not in find_reachable_symbols(graph, node.value.symbols)
            for node in writes
        )
        is_initialized = any(
            isinstance(node, ast.Declare) and node.symbol is symbol and node.value for node in nodes
        )
        is_in_loop = any(increment in node.walk() for node in nodes if isinstance(node, ast.Loop))
        is_added_once = sum(other is symbol for _, other in increments) == 1
        if writes and is_elementwise and is_added_once and not (is_initialized or is_in_loop):
            replacements[increment] = ast.Skip()
            replacements |= {
                node: ast.Block((node, ast.TargetIncrement(node.value, span=node.span))) for node in writes
            }
    if not replacements:
        return program
    builder = ProgramBuilder(program)
    builder.replace_nodes(replacements)
    return parse(builder.to_source())
