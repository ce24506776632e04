"""Expected output of the row analysis, the splitting into terms and the table of rules."""

import pytest
from weighting_table import TABLE

from bbstan.analysis.dataflow.values import DATA_SUMMARY, MANY_ROWS, ONE_ROW
from bbstan.analysis.observations.classification import STAGES
from bbstan.analysis.program_analysis import ProgramAnalyzer
from bbstan.errors import WeightingError
from bbstan.frontend import Source, parse
from bbstan.frontend.printer import format_expression


def create_analyzer(model):
    return ProgramAnalyzer(parse(Source.from_text(TABLE.create_program(model))), TABLE.create_data())


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("target += y;", {("y", "data", 0)}),
        ("target += (X * b)';", {("X", "combined", 0)}),
        ("target += X';", {("X", "data", 1)}),
        ("target += e[g];", {("g", "index", 0)}),
        ("target += mean(y);", {("y", "data", DATA_SUMMARY)}),
        ("target += cumulative_sum(y - a);", {("y", "combined", MANY_ROWS)}),
        ("for (n in 1:N) target += y[n];", {("y", "data", ONE_ROW)}),
        ("vector[N] v; for (n in 1:N) v[n] = y[n]; target += v;", {("y", "data", 0)}),
        ("real v = 0; for (n in 1:N) { target += v; v = a * y[n]; }", {("y", "combined", MANY_ROWS)}),
        (
            "real v = 0; for (i in g) { target += v; v = a * level[i]; }",
            {("level", "combined", MANY_ROWS), ("g", "index", MANY_ROWS)},
        ),
    ],
)
def test_row_dependences(statements, expected):
    main = create_analyzer(statements).split_terms().flow.main
    (site,) = main.increments.values()
    assert {ref[:3] for ref in main.values[site.expression].reads} == expected


def test_a_sum_is_split_into_products():
    terms = create_analyzer("target += -0.5 * dot_self(y - a) / s - N * log(s);").split_terms().terms
    assert [
        (
            term.form.name,
            term.product.sign,
            [format_expression(factor.node) for factor in term.product.data_factors],
        )
        for term in terms
    ] == [("DOT_PRODUCT", -1, ["0.5"]), ("ROW_COUNT", -1, ["N"])]


RULE_CASES = {
    "outcome": ("y ~ normal(a, s);", "LIKELIHOOD"),
    "parameter_density": ("a ~ normal(0, 1);", "PRIOR"),
    "prior_normalizer": ("target += normal_lpdf(s | a, 1) - normal_lccdf(0 | a, 1);", "PRIOR"),
    "row_companion": ("target += -N * normal_lccdf(-9 | a, s);", "LIKELIHOOD"),
    "censored_rows": ("target += normal_lccdf(level | a, s);", "LIKELIHOOD"),
    "scalar_trials": ("K ~ binomial(J, p);", "LIKELIHOOD"),
    "scalar_count": ("target += J * normal_lccdf(U | a, s);", "LIKELIHOOD"),
    "arithmetic": ("target += -U * abs(a);", "ASSUMED_PRIOR"),
    "other_data_density": ("m0 ~ normal(b, 1);", "ASSUMED_PRIOR"),
    "other_density_body": ("m0 ~ ridge(a);", "ASSUMED_PRIOR"),
}


@pytest.mark.parametrize("rule", RULE_CASES)
def test_each_rule_decides_its_kind_of_term(rule):
    statement, role = RULE_CASES[rule]
    functions = "real ridge_lpdf(vector v, real a) { return -dot_self(v - a); }"
    text = TABLE.create_program("y ~ normal(a, s);" + statement, functions=functions)
    term = TABLE.analyze_text(text, outcome="y").terms[-1]
    assert (term.rule, term.role.name) == (rule, role)


def test_every_deciding_rule_has_a_case():
    assert {name for stage in STAGES for name in stage.rules} == {*RULE_CASES, "no_likelihood"}


@pytest.mark.parametrize(
    "prior",
    [
        "(U - 1) * log(s)",
        "(-1 + U) * log(s)",
        "-(1 - U) * log(s)",
        "log(s) * (U - 1.0)",
        "U * log(s) - log(s)",
    ],
)
def test_a_gamma_prior_is_a_prior_however_it_is_spelt(prior):
    analysis = TABLE.analyze_text(TABLE.create_program(f"t ~ exponential(s); target += {prior} - U * s;"))
    assert [term.rows is not None for term in analysis.terms if term.parameters][:2] == [True, False]
    assert analysis.weight_count == TABLE.row_count


@pytest.mark.parametrize(
    "model",
    [
        "t ~ exponential(s); target += -190 * s;",
        "t ~ exponential(exp(a)); target += exp(a) * -(100 + 90);",
        "k ~ poisson(s); target += -(12.5 * s);",
        "d ~ bernoulli(p); target += 30 * log1m(p);",
    ],
)
def test_a_literal_that_may_stand_for_observations_is_refused_until_the_outcome_is_named(model):
    text = TABLE.create_program(model)
    with pytest.raises(WeightingError, match="outcome="):
        TABLE.analyze_text(text)
    assert TABLE.analyze_text(text, outcome=model[0]).terms[-1].role.name == "ASSUMED_PRIOR"


@pytest.mark.parametrize("prior", ["-2 * log(s)", "-0.5 * square(s)", "-s", "log(s)"])
def test_other_arithmetic_is_reported_as_an_assumed_prior(prior):
    analysis = TABLE.analyze_text(TABLE.create_program(f"t ~ exponential(s); target += {prior};"))
    assert analysis.terms[-1].role.name == "ASSUMED_PRIOR"
