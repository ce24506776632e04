"""Use-def analysis: the variables that statements assign, and those that the log density depends on."""

import pytest

from bbstan.analysis.use_def import find_assigned_symbols, find_model_dependencies
from bbstan.frontend import Source, parse


def parse_program(transformed_data, transformed_parameters="", model=""):
    return parse(
        Source.from_text(f"""data {{ vector[3] x; }} transformed data {{ {transformed_data} }} parameters {{ real mu; }}
        transformed parameters {{ {transformed_parameters} }} model {{ {model} }}""")
    )


def get_names(symbols):
    return sorted(symbol.name for symbol in symbols)


def test_assigned_symbols_include_elements_members_and_unpacked_tuples():
    program = parse_program("""real a; real b; vector[3] v; tuple(real, real) t; int unchanged = 1;
        for (i in 1:3) { real local; v[unchanged] = i; t.1 = 2; (a, b) = t; }""")
    loop = program.get_statements("transformed data")[-1]
    assert get_names(find_assigned_symbols(loop)) == ["a", "b", "local", "t", "v"]


@pytest.mark.parametrize(
    ("transformed_data", "transformed_parameters", "model", "expected"),
    [
        (
            "real a = sd(x); real b = mean(x);",
            "real c = a * mu; real d = b;",
            "c ~ normal(0, 1);",
            ["a", "c"],
        ),
        ("int a = 1; real b; if (a) b = 2;", "", "mu ~ normal(b, 1);", ["a", "b"]),
        ("int a = 2; real b = 0; for (i in 1:a) b += 1;", "", "mu ~ normal(b, 1);", ["a", "b"]),
        ("int a = 1; real b = 2; real c = 3;", "if (a) jacobian += b * mu;", "", ["a", "b"]),
        ("real a = 1; real b = 2;", "real c = shift_lp(mu, a);", "", ["a"]),
        # The two locals named `m` are distinct variables.
        ("real a; real b = 1; { real m = 2; a = m; } { real m = b; }", "", "mu ~ normal(a, 1);", ["a", "m"]),
    ],
)
def test_model_dependencies(transformed_data, transformed_parameters, model, expected):
    program = parse_program(transformed_data, transformed_parameters, model)
    assert get_names(find_model_dependencies(program)) == expected


def test_dependencies_are_transitive():
    program = parse_program(
        "real total = sum(x); vector[3] w = x / total; real c = 1;", model="target += w * mu * c;"
    )
    assert get_names(find_model_dependencies(program)) == ["c", "total", "w"]
