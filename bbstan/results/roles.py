"""Which of a program's variables are observed, and which are simulated."""

from collections.abc import Iterator
from contextlib import contextmanager

from bbstan.analysis.interpreter import BudgetExceededError, Domain, Interpreter
from bbstan.frontend import Program, ast
from bbstan.frontend.ast import Symbol, has_rng_call
from bbstan.frontend.signatures import CONVERSION_FUNCTIONS, DENSITY_SUFFIXES
from bbstan.frontend.types import INT

_BLOCK = "generated quantities"


def find_variates(program: Program) -> set[str]:
    """Return the variables that the model block has on the left of a `~`, or before the `|` of a density."""
    return {
        root.name
        for node in program.iter_nodes("model")
        if isinstance(node, ast.Call) and node.function.endswith(DENSITY_SUFFIXES) and node.arguments
        if (root := ast.get_root_name(node.arguments[0]))
    }


def _get_assigned_symbol(statement: ast.Node) -> Symbol | None:
    if isinstance(statement, ast.Assign):
        root = ast.get_root_name(statement.target)
        return root.symbol if root else None
    return statement.symbol if isinstance(statement, ast.Declare) else None


class _RandomnessDomain(Domain[frozenset[Symbol]]):
    """The store holds the variables that may depend on a random number, through their value or a condition."""

    def __init__(self) -> None:
        self.store = frozenset()
        self._has_random_control = False

    def _is_random(self, node: ast.Node | None) -> bool:
        return node is not None and (has_rng_call(node) or not self.store.isdisjoint(node.symbols))

    def execute_statement(self, statement: ast.Stmt) -> None:
        match statement:
            case ast.Declare(value=value) | ast.Assign(ast.Name(), "=", value):
                is_random = self._is_random(value)
            case _:
                is_random = self._is_random(statement)
        if symbol := _get_assigned_symbol(statement):
            self.store = (
                self.store | {symbol} if is_random or self._has_random_control else self.store - {symbol}
            )

    def join_stores(self, first: frozenset[Symbol], second: frozenset[Symbol]) -> frozenset[Symbol]:
        return first | second

    @contextmanager
    def _enter_control(self, statement: ast.Stmt) -> Iterator[None]:
        outer_control = self._has_random_control
        self._add_control(statement)
        yield
        self._has_random_control = outer_control

    def _add_control(self, statement: ast.Stmt) -> None:
        headers = (child for child in statement.children if isinstance(child, ast.Expr))
        self._has_random_control |= any(map(self._is_random, headers))

    enter_branches = enter_loop = _enter_control  # type: ignore[assignment]
    begin_iteration = _add_control  # type: ignore[assignment]


def find_drawn_variables(program: Program, is_untransformed: bool = False) -> set[str]:
    """Return the generated quantities that are assigned an expression which draws a random number.

    With `is_untransformed`, the expression must be the call of a built-in generator itself.
    """
    symbols = (
        _get_assigned_symbol(node)
        for node in program.iter_nodes(_BLOCK)
        if isinstance(node, ast.Assign | ast.Declare) and node.value and has_rng_call(node.value)
        if not is_untransformed or _is_builtin_draw(node.value)
    )
    return {symbol.name for symbol in symbols if symbol and symbol.scope == _BLOCK}


def _is_builtin_draw(node: ast.Expr) -> bool:
    if not isinstance(node, ast.Call) or node.definition:
        return False
    return (
        _is_builtin_draw(node.arguments[0])
        if node.function in CONVERSION_FUNCTIONS
        else node.function.endswith("_rng")
    )


def find_simulated_variables(program: Program) -> set[str]:
    """Return the generated quantities that depend on a random number."""
    domain = _RandomnessDomain()
    try:
        Interpreter(domain).run_statements(program.get_statements(_BLOCK))
    except BudgetExceededError:
        return find_drawn_variables(program)
    return {symbol.name for symbol in domain.store if symbol.scope == _BLOCK}


def create_simulation_notes(program: Program) -> list[str]:
    """Return a warning if the program simulates a discrete unknown, such as a sign.

    Such a variable has the right distribution under every method, even one that could not estimate it.
    """
    drawn_names = find_drawn_variables(program)
    names = [
        declaration.name
        for declaration in program.get_declarations(_BLOCK)
        if declaration.name in drawn_names and declaration.symbol.type == INT
    ]
    if not names:
        return []
    return [
        f"Stan simulates {', '.join(names)} in generated quantities, after the fit. So its probabilities, and those "
        "of whatever depends on it, are no test of the method: a bootstrap that had to find a sign or a mode by "
        "optimising could get them wrong."
    ]
