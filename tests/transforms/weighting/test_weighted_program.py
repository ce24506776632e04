"""The forms of a weighted program, what it reports, and rows that repeating cannot check."""

import re

import numpy as np
import pytest
import stanli
from hypothesis import given, settings
from hypothesis import strategies as st
from weighting_table import TABLE, format_weight_count, print_weighted

from bbstan.analysis.terms.term import Role
from bbstan.errors import WeightingError
from bbstan.frontend import Source, parse
from bbstan.model.weighted.description import quote_statements
from bbstan.transforms.weighting.declared import find_declared_weights

WEIGHTS = np.array([0.3, 0, 1.5, 2, 0.1, 1, 2.1])
A = 0.4 * np.sin(1)
REGRESSION = """functions {
  real twice(real v) { return 2 * v; }
}
data {
  int N;  // rows
  vector[N] x;
  vector[N] y;
  array[N] int d;
}
parameters {
  real a;
  real<lower=0> s;
}
model {
  a ~ normal(0, 2);  /* weak */
  y ~ normal(twice(a) * x, s);
  for (n in 1:N)
    if (d[n]) target += normal_lccdf(x[n] | a, s); else x[n] ~ normal(a, s);
}
generated quantities {
  real half = a / 2;
}
"""


def test_it_says_what_was_weighted():
    analysis = TABLE.analyze_text(REGRESSION)
    assert (format_weight_count(analysis), analysis.outcomes) == ("N", ("x", "y"))
    assert quote_statements(analysis, Role.LIKELIHOOD) == [
        "  program, line 16: y ~ normal(twice(a) * x, s);",
        "  program, line 18: target += normal_lccdf(x[n] | a, s);",
        "  program, line 18: x[n] ~ normal(a, s);",
    ]


@pytest.mark.parametrize("prior", [[], [0.7]])
def test_the_forms_agree(prior):
    analysis, data, weights = TABLE.analyze_text(REGRESSION), TABLE.create_data(), [*WEIGHTS, *prior]
    as_parameters, switch, readable = (
        print_weighted(analysis, form, bool(prior)) for form in ("parameters", "switch", "readable")
    )
    expected = TABLE.compute_gradient(as_parameters, data, weights)
    for actual in (
        TABLE.compute_gradient(switch, data | {"bb_given_count": 0, "bb_given": []}, weights),
        TABLE.compute_gradient(switch, data | {"bb_given_count": len(weights), "bb_given": weights}),
        TABLE.compute_gradient(readable, data | {"bb_weight": weights}),
    ):
        np.testing.assert_allclose(actual, expected)
    assert "generated" not in as_parameters + switch
    assert all(fragment in readable for fragment in ("// rows", "/* weak */", "real half = a / 2;"))


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(
    names=st.permutations(["lprior", "bb_weight", "bb_1", "bb1_i", "log_lik", "prior", "weights", "T", "y"]),
    gaps=st.lists(
        st.sampled_from([" ", "\n", "\t ", " /* y ~ a; } */ ", " // target += 1; @\n"]), min_size=1
    ),
)
def test_names_layout_and_comments_change_nothing(names, gaps):
    renamed = dict(zip(["N", "x", "y", "d", "a", "s", "n", "twice"], names, strict=False))
    tokens = re.findall(r"\w+|\+=|\S", re.sub(r"//.*|/\*.*\*/", "", REGRESSION))
    text = "".join(renamed.get(token, token) + gaps[at % len(gaps)] for at, token in enumerate(tokens))
    data = {renamed[name]: TABLE.create_data()[name] for name in "Nxyd"}
    analysis = TABLE.analyze_text(text, data)
    assert analysis.outcomes == (renamed["x"], renamed["y"])
    np.testing.assert_allclose(
        TABLE.compute_gradient(print_weighted(analysis, "parameters"), data, WEIGHTS),
        TABLE.compute_gradient(
            print_weighted(TABLE.analyze_text(REGRESSION), "parameters"), TABLE.create_data(), WEIGHTS
        ),
    )


@pytest.mark.parametrize(
    "model",
    [
        "y ~ normal(h, 1); h ~ normal(a, 1);",
        "for (n in 1:N) { h[n] ~ normal(a, 1); y[n] ~ normal(h[n], 1); }",
    ],
)
def test_the_prior_of_a_parameter_for_each_row_is_not_weighted(model):
    text, y = TABLE.create_program(model, parameters="vector[N] h;"), TABLE.create_data()["y"]
    h = 0.4 * np.sin(2.0 + np.arange(7))
    actual = TABLE.compute_gradient(
        print_weighted(TABLE.analyze_text(text), "parameters"), TABLE.create_data(), WEIGHTS
    )
    np.testing.assert_allclose(actual, [np.sum(h - A), *(WEIGHTS * (y - h) - (h - A))])


@pytest.mark.parametrize(
    "model", ["for (n in 2:N) y[n] ~ normal(a * y[n - 1], 1);", "y[2:N] ~ normal(a * y[1:N - 1], 1);"]
)
def test_an_autoregression_weights_the_row_on_the_left(model):
    y = TABLE.create_data()["y"]
    actual = TABLE.compute_gradient(
        print_weighted(TABLE.analyze_text(TABLE.create_program(model)), "parameters"),
        TABLE.create_data(),
        WEIGHTS,
    )
    assert actual == pytest.approx([WEIGHTS[1:] @ ((y[1:] - A * y[:-1]) * y[:-1])])


def test_a_standardised_outcome_keeps_its_rows():
    text = TABLE.create_program("std ~ normal(a, 1);", prepare="vector[N] std = (y - mean(y)) / sd(y);")
    y = TABLE.create_data()["y"]
    actual = TABLE.compute_gradient(
        print_weighted(TABLE.analyze_text(text), "parameters"), TABLE.create_data(), WEIGHTS
    )
    assert actual == pytest.approx([WEIGHTS @ ((y - y.mean()) / y.std(ddof=1) - A)])


def test_an_imputed_outcome_keeps_its_rows():
    text = TABLE.create_program("vector[N] full = y; full[{2, 5}] = b; full ~ normal(a, 1);")
    full = TABLE.create_data()["y"]
    full[[1, 4]] = 0.4 * np.sin([2, 3])
    actual = TABLE.compute_gradient(
        print_weighted(TABLE.analyze_text(text), "parameters"), TABLE.create_data(), WEIGHTS
    )
    assert actual[0] == pytest.approx(WEIGHTS @ (full - A))


@pytest.mark.parametrize(
    ("censored", "limits"),
    [
        ("target += exponential_lccdf(level | exp(a));", [0.3, 1, 2]),
        ("for (j in 1:J) 1 ~ bernoulli(exp(-exp(a) * level[j]));", [0.3, 1, 2]),
        ("target += J * exponential_lccdf(U | exp(a));", [4, 4, 4]),
        ("for (j in 1:J) target += exponential_lccdf(U | exp(a));", [4, 4, 4]),
    ],
)
def test_censored_observations_kept_apart_are_further_rows(censored, limits):
    analysis = TABLE.analyze_text(TABLE.create_program("t ~ exponential(exp(a));" + censored))
    late = np.array([2, 0.5, 3])
    # Outcomes follow the order of the data block, and a lone count has one weight after them.
    count, weights = (
        ("J + N", [*late, *WEIGHTS]) if "level" in censored else ("N + 1", [*WEIGHTS, late.mean()])
    )
    assert format_weight_count(analysis) == count
    expected = WEIGHTS @ (1 - np.exp(A) * TABLE.create_data()["t"]) - np.exp(A) * late @ limits
    assert TABLE.compute_gradient(
        print_weighted(analysis, "parameters"), TABLE.create_data(), weights
    ) == pytest.approx([expected])


@pytest.mark.parametrize(("whole", "outcome", "count"), [("int N;", None, "N1"), ("", ["y", "z"], "N1 + N2")])
def test_responses_of_equal_size_share_rows_only_if_the_data_say_so(whole, outcome, count):
    text = f"""data {{ {whole} int N1; vector[N1] y; int N2; vector[N2] z; }} parameters {{ real a; }}
        model {{ y ~ normal(a, 1); z ~ normal(a, 1); }}"""
    data = TABLE.create_data() | {"N1": 7, "N2": 7}
    if outcome:
        with pytest.raises(WeightingError, match="`y` has N1, `z` has N2"):
            TABLE.analyze_text(text, data)
    analysis, second = TABLE.analyze_text(text, data, outcome), WEIGHTS[::-1] if outcome else WEIGHTS
    actual = TABLE.compute_gradient(
        print_weighted(analysis, "parameters"), data, [*WEIGHTS, *second] if outcome else WEIGHTS
    )
    assert format_weight_count(analysis) == count
    assert actual == pytest.approx([WEIGHTS @ (data["y"] - A) + second @ (data["z"] - A)])


def evaluate_program(text, data, point):
    data = {name: np.asarray(value).tolist() for name, value in data.items()}
    return stanli.Model(stan_code=text, data=data).log_prob_grad(point)


@pytest.mark.parametrize("model", ["t ~ uniform(0, a);", "t ~ normal(0, 1) T[, a];"])
def test_a_row_of_weight_zero_does_not_limit_the_support(model):
    text, t = (
        print_weighted(TABLE.analyze_text(TABLE.create_program(model)), "parameters"),
        TABLE.create_data()["t"],
    )
    limit = np.mean(np.sort(t)[-2:])
    assert np.isfinite(evaluate_program(text, TABLE.create_data(), [limit, *(t < limit)])[0])
    assert not np.isfinite(evaluate_program(text, TABLE.create_data(), [limit, *np.ones(7)])[0])


@pytest.mark.parametrize("model", ["y ~ normal(0, a);", "y ~ normal(0, a * t);", "y ~ student_t(a, 0, 1);"])
def test_an_invalid_argument_is_still_rejected(model):
    with pytest.raises(RuntimeError):
        evaluate_program(
            print_weighted(TABLE.analyze_text(TABLE.create_program(model)), "parameters"),
            TABLE.create_data(),
            [-1, *np.ones(7)],
        )


@pytest.mark.parametrize(
    ("model", "point"),
    [
        ("target += bernoulli_logit_lpmf(d | a * x);", 1e4),
        ("target += bernoulli_logit_lpmf(d | a * x);", 0),
        ("for (n in 1:N) target += log_mix(p, normal_lpdf(y[n] | 0, 1), normal_lpdf(y[n] | 1, 1));", 50),
        ("for (n in 1:N) target += log_mix(0.3, normal_lpdf(y[n] | a, 1), normal_lpdf(y[n] | -a, 1));", 1e3),
    ],
)
def test_formulas_hold_at_extreme_points(model, point):
    text = TABLE.create_program(model)
    value, slope = evaluate_program(
        print_weighted(TABLE.analyze_text(text), "parameters"), TABLE.create_data(), [point, *np.ones(7)]
    )
    expected = evaluate_program(text, TABLE.create_data(), [point])
    assert (value, slope[0]) == pytest.approx((expected[0], expected[1][0]), rel=1e-6)


def parse_with_weights(declaration, use="target += w[n] * normal_lpdf(y[n] | a, 1);", **blocks):
    more = "".join(f"{name} {{ {body} }}" for name, body in blocks.items())
    functions, prepare = (more, "") if "functions" in blocks else ("", more)
    text = f"""{functions} data {{ int N; vector[N] y; {declaration} }} {prepare} parameters {{ real a; }}
        model {{ for (n in 1:N) {use} }}"""
    return parse(Source.from_text(text))


@pytest.mark.parametrize("declaration", ["vector[N] w;", "array[N] real<lower=0> w;", "row_vector[N] w;"])
def test_a_declared_weight_vector_becomes_the_last_parameter(declaration):
    declared, data = (
        find_declared_weights(parse_with_weights(declaration), "w"),
        TABLE.create_data() | {"w": np.ones(7)},
    )
    expected = pytest.approx([WEIGHTS @ (data["y"] - A)])
    assert TABLE.compute_gradient(declared.build_program("parameters").text, data, WEIGHTS) == expected
    assert (
        TABLE.compute_gradient(
            declared.build_program("switch").text, data | {"bb_given_count": 7, "bb_given": WEIGHTS}
        )
        == expected
    )


def test_some_weights_must_stay_data():
    functions = "real f(data real w, real a) { return w * a; }"
    for program in (
        parse_with_weights("array[N] int w;"),
        parse_with_weights("vector[N] w;", **{"transformed data": "real m = sum(w);"}),
        parse_with_weights("vector[N] w;", "target += f(w[n], a);", functions=functions),
    ):
        assert not find_declared_weights(program, "w").can_be_parameter


@pytest.mark.parametrize(
    ("name", "cause"), [("N", "Choose among"), ("v", "Choose among"), ("unused", "never uses")]
)
def test_a_weight_variable_must_be_a_vector_in_use(name, cause):
    with pytest.raises(WeightingError, match=cause):
        find_declared_weights(parse_with_weights("vector[N] w; vector[N] unused;"), name)


def test_a_weighted_line_names_its_included_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fit.stan").write_text("// the likelihood\ny ~ normal(a, 1);\n")
    text = "data { int N; vector[N] y; } parameters { real a; } model {\n#include fit.stan\n}"
    assert quote_statements(TABLE.analyze_text(text), Role.LIKELIHOOD) == [
        "  fit.stan, line 2: y ~ normal(a, 1);"
    ]
