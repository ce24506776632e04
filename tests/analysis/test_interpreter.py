"""The abstract interpreter, on a small domain: the data that each variable may depend on."""

import pytest

from bbstan.analysis.interpreter import BudgetExceededError, Domain, Interpreter
from bbstan.frontend import Source, ast, parse


class TaintDomain(Domain):
    def __init__(self):
        self.store = {name: frozenset(name) for name in "xyz"}

    def execute_statement(self, statement):
        if isinstance(statement, ast.Declare | ast.Assign):
            name = statement.name if isinstance(statement, ast.Declare) else statement.target.name
            sources = frozenset().union(
                *(self.store.get(read, ()) for read in statement.value.variable_names)
            )
            self.store = self.store | {name: sources}

    def join_stores(self, first, second):
        return {name: sources | second.get(name, sources) for name, sources in first.items()}

    def exit_scope(self, symbols):
        self.store = {
            name: self.store[name] for name in self.store.keys() - {symbol.name for symbol in symbols}
        }


def run_model(statements):
    domain = TaintDomain()
    program = parse(Source.from_text(f"model {{ real a = 0; real b = 0; {statements} }}"))
    Interpreter(domain).run_statements(program.get_statements("model"))
    return domain.store


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("a = x; a = y;", "y"),
        ("a = x; if (1) a = y;", "xy"),
        ("a = x; if (1) a = y; else a = z;", "yz"),
        ("a = x; for (n in 1:2) a = y;", "xy"),
        ("while (1) { a = b; b = z; }", "z"),
        ("for (n in 1:2) { a = x; if (1) break; a = y; }", "xy"),
    ],
)
def test_every_path_reaches_the_result(statements, expected):
    assert run_model(statements)["a"] == set(expected)


def test_a_local_ends_with_its_scope():
    assert run_model("{ real c = x; a = c; }").keys() == set("abxyz")


def test_loops_past_the_depth_limit_are_refused():
    with pytest.raises(BudgetExceededError, match="12 deep"):
        run_model("while (1) " * 13 + "a = x;")
