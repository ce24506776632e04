"""Name resolution and type inference."""

import pytest

from bbstan.frontend import Source, ast, parse
from bbstan.frontend.types import INT, INT_ARRAY, MATRIX, REAL, ROW_VECTOR, VECTOR

DECLARATIONS = """
functions {
  vector f(vector v) { return v; }
  int f(int k) { return k; }
  real f(real x) { return x; }
  real dice_lpmf(int k) { return 0; }
}
data { int N; vector[N] v; matrix[N, N] M; array[N] int g; array[N] simplex[2] S; tuple(int, real) pair; }
"""


def parse_model(statements):
    return parse(Source.from_text(f"{DECLARATIONS} model {{ {statements} }}")).get_statements("model")


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("N / 2", INT),
        ("N ^ 2", REAL),
        ("0.5 * rows(v)", REAL),
        ("dims(M)", INT_ARRAY),
        ("M * v", VECTOR),
        ("v * v'", MATRIX),
        ("v' * v", REAL),
        ("M[1]", ROW_VECTOR),
        ("M[g, 1]", VECTOR),
        ("S[1]", VECTOR),
        ("transpose(v)", ROW_VECTOR),
        ("N > 1 ? 1 : 2.0", REAL),
        ("pair.1", INT),
        ("f(v)", VECTOR),
        ("f(N)", INT),
        ("f(0.5)", REAL),
    ],
)
def test_inferred_types_are_stans(expression, expected):
    assert parse_model(f"target += {expression};")[0].value.type == expected


def test_variables_of_one_name_in_different_scopes_are_different_symbols():
    first, second = parse_model("for (x in v) target += x; for (n in 1:N) { int x = n; target += x; }")
    (element,), (local,) = first.body.symbols, second.body.statements[1].symbols
    assert (element.type, element.scope, element.loop) == (REAL, "loop", first)
    assert (local.type, local.scope, local.loop_depth) == (INT, "local", 1)


def test_a_tilde_statement_calls_the_programs_own_mass_function():
    (statement,) = parse_model("N ~ dice() T[1, ];")
    assert isinstance(statement.value, ast.Truncated)
    assert (statement.density.function, statement.density.definition.name) == ("dice_lupmf", "dice_lpmf")
