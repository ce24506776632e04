"""The expected output of the static analysis of group effects."""

import numpy as np
import pytest

from bbstan.analysis.effects.candidates import Candidate, Hyperparameter, find_candidates
from bbstan.analysis.effects.splitting import split_effect_terms
from bbstan.analysis.effects.unobserved import find_missing_values, find_predictions, is_censored
from bbstan.analysis.program_analysis import ProgramAnalyzer
from bbstan.frontend import Source, parse
from bbstan.frontend.printer import format_expression

DATA = {"N": 6, "J": 3, "g": np.array([1, 1, 2, 2, 3, 3]), "y": np.arange(6.0), "X": np.ones((6, 3))}
ELEMENT_COUNTS = {"mu": 1, "tau": 1, "sigma": 1, "a": 3}
ROWS = "y ~ normal(a[g], sigma);"


def analyze_statements(statements, bounds=""):
    text = f"""
    functions {{ real pool_lpdf(vector a, real tau) {{ return normal_lpdf(a | 0, tau); }} }}
    data {{ int N; int J; array[N] int g; vector[N] y; matrix[N, J] X; }}
    parameters {{ real mu; real<lower=0> tau; real<lower=0> sigma; vector{bounds}[J] a; }}
    model {{ {statements} }}
    """
    return ProgramAnalyzer(parse(Source.from_text(text)), DATA).split_terms()


@pytest.mark.parametrize(
    ("statements", "hyperparameter", "multipliers", "is_indexed_by_row", "parents", "density_scales"),
    [
        (f"a ~ normal(mu, tau); {ROWS}", "SCALE", [], True, ["mu", "tau"], ["tau"]),
        (f"a ~ pool(tau); {ROWS}", "SCALE", [], True, ["tau"], ["tau"]),
        (f"a ~ student_t(3, mu, 1); {ROWS}", "LOCATION", [], True, ["mu"], []),
        (
            "a ~ normal(0, 10 * sigma); y ~ normal(X * a, sigma);",
            "SHARED_SCALE",
            [],
            False,
            ["sigma"],
            ["sigma"],
        ),
        ("a ~ std_normal(); y ~ normal(mu + tau * a[g], sigma);", "NONE", ["tau"], True, [], []),
        ("vector[J] u = a; u *= tau; a ~ std_normal(); y ~ normal(u[g], 1);", "NONE", ["tau"], True, [], []),
        (f"target += -0.5 * dot_self(a / tau) - J * log(tau); {ROWS}", "SCALE", ["tau"], True, [], ["tau"]),
    ],
)
def test_candidate_has_the_expected_fields(
    statements, hyperparameter, multipliers, is_indexed_by_row, parents, density_scales
):
    scales, parents = frozenset(multipliers), frozenset(parents)
    expected = Candidate(
        "a",
        3,
        Hyperparameter[hyperparameter],
        scales,
        scales,
        is_indexed_by_row,
        parents,
        frozenset(density_scales),
    )
    assert find_candidates(analyze_statements(statements), ELEMENT_COUNTS) == [expected]


@pytest.mark.parametrize(
    "statements", ["y ~ normal(X * a, sigma);", "a ~ normal(0, tau); y ~ normal(mu, sigma);"]
)
def test_parameter_without_a_density_or_a_likelihood_is_no_candidate(statements):
    assert find_candidates(analyze_statements(statements), ELEMENT_COUNTS) == []


@pytest.mark.parametrize(
    ("statements", "missing_values", "predictions"),
    [
        ("y ~ normal(mu, sigma); a ~ normal(mu, sigma);", [], ["a"]),
        ("y ~ normal(mu, sigma); a ~ normal(0, tau);", [], []),
        ("append_row(y, a) ~ normal(mu, sigma);", ["a"], []),
        ("vector[N] z = y; z[1:J] = a; z ~ normal(mu, sigma);", ["a"], []),
        ("vector[N] z = y; z[1:J] = 2 * a; z ~ normal(mu, sigma);", [], []),
    ],
)
def test_unobserved_data_are_proposed(statements, missing_values, predictions):
    analysis = analyze_statements(statements)
    assert find_missing_values(analysis, ELEMENT_COUNTS) == missing_values
    assert find_predictions(analysis, ELEMENT_COUNTS) == predictions


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ("", False),
        ("<lower=0>", False),
        ("<lower=0.0, upper=1.0>", False),
        ("<lower=3>", True),
        ("<upper=0>", True),
        ("<lower=max(y)>", True),
        ("<lower=y[1:J]>", True),
    ],
)
def test_censoring_depends_on_the_value_of_a_bound(bounds, expected):
    assert is_censored(analyze_statements(ROWS, bounds).flow.program, "a") == expected


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("target += -0.5 * dot_self(a);", [("DOT_PRODUCT", "dot_self(a)")]),
        ("target += sum(square(a)) / tau;", [("CONTAINER", "square(a)")]),
        ("a ~ pool(tau);", [("DENSITY", "normal_lpdf(a | 0, tau)")]),
        ("target += -0.5 * square(mu);", [("SCALAR", "-0.5 * square(mu)")]),
    ],
)
def test_only_terms_of_effects_are_split(statement, expected):
    terms = split_effect_terms(analyze_statements(statement), ["a"]).terms
    assert [(term.form.name, format_expression(term.node)) for term in terms] == expected
