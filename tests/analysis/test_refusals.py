"""What cannot be weighted with confidence is refused, and naming the outcome settles what it can."""

import json
import re
from ast import literal_eval
from pathlib import Path

import numpy as np
import pytest
from weighting_table import TABLE, analyze_program, format_weight_count, print_weighted

from bbstan.errors import WeightingError
from bbstan.frontend import parse, read_source

CASES = Path(__file__).parents[1] / "cases"
JOINT, DOUBT = "one joint term", "cannot tell"
COUNTS = "array[J] int cells = rep_array(0, J); for (n in 1:N) cells[g[n]] += 1;"
REFUSED = {
    "mixture of whole samples": (
        JOINT,
        "target += log_mix(p, normal_lpdf(y | a, 1), normal_lpdf(y | 0, 1));",
        "",
    ),
    "sample mean": (JOINT, "mean(y) ~ normal(a, 1 / sqrt(N));", ""),
    "cell counts": (JOINT, "cells ~ poisson_log(e);", COUNTS),
    "sorted": (JOINT, "sort_asc(y) - x ~ normal(a, 1);", ""),
    "whitened": (JOINT, "mdivide_left_tri_low(diag_matrix(t * s), y) ~ std_normal();", ""),
    "differences": (JOINT, "for (n in 2:N) y[n] - y[n - 1] ~ normal(a, 1);", ""),
    "partial likelihood": (
        JOINT,
        "for (n in 1:N) if (d[n]) target += a * x[n] - log_sum_exp(a * x[n:N]);",
        "",
    ),
    "forward algorithm": (
        JOINT,
        "vector[2] f = mu; for (n in 1:N) { vector[2] h; for (j in 1:2) h[j] = log_sum_exp(f)"
        " + normal_lpdf(y[n] | mu[j], 1); f = h; } target += log_sum_exp(f);",
        "",
    ),
    "discounted": (
        JOINT,
        "real l = 0; for (n in 1:N) { l += normal_lpdf(y[n] | a, 1); l *= 0.9; } target += l;",
        "",
    ),
    "profile likelihood": (JOINT, "target += -N * log(dot_self(y - a));", ""),
    "starting value": (JOINT, "vector[N] h = a * rep_vector(1, N); h[1] = y[1]; h ~ normal(0, s);", ""),
    "no likelihood": ("no likelihood", "a ~ normal(mean(y), 1);", ""),
    "reversed": (DOUBT, "z ~ normal(a, 1); a ~ normal(y, s);", ""),
    "constants on the left": (DOUBT, "y ~ normal(a, 1); m0 ~ normal(b, 1);", ""),
    "prior or residual": (DOUBT, "y ~ normal(a * x, 1); a * x ~ normal(0, 5);", ""),
    "one more observation": (DOUBT, "y ~ normal(a, 1); U ~ normal(a, 1);", ""),
    "tangled count": (DOUBT, "t ~ exponential(s); target += log1m_exp(-N * s);", ""),
    "own count": (
        DOUBT,
        "t ~ exponential(s); target += m * log1m_exp(-s);",
        "int m = 0; for (n in 1:N) m += 1;",
    ),
    "repeated apart": (DOUBT, "t ~ exponential(s); for (v in t) target += log1m_exp(-s);", ""),
    "table of levels": ("repeats elements", "level[g] ~ normal(a, 1);", ""),
    "zeros counted": (
        "all the rows together",
        "for (n in 1:N) if (k[n]) k[n] ~ poisson(s); target += zeros * log(p);",
        "int zeros = 0; for (n in 1:N) zeros += k[n] == 0;",
    ),
    "shuffled for ever": (JOINT, "v ~ normal(a, 1);", "vector[N] v = y; for (j in 1:J) v = v[g];"),
    "target": ("reads `target", "y ~ normal(a, 1); target += -0.5 * target();", ""),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_quotes_the_line_and_names_the_options(name):
    cause, model, prepare = REFUSED[name]
    text = TABLE.create_program(model, prepare=prepare)
    with pytest.raises(WeightingError, match=cause) as error_info:
        TABLE.analyze_text(text)
    location, quote, advice = str(error_info.value).splitlines()
    assert location.startswith(f"program, line {text.splitlines().index(model) + 1}: ")
    assert quote.strip() in model
    assert "--outcome" in advice and "weight_variable=" in advice


@pytest.mark.parametrize(
    "model",
    [
        "y ~ normal(a, 1); z ~ normal(s, 1);",
        "y ~ normal(a, 1); level ~ normal(s, 1);",
        "for (n in 1:N) target += k[n] * normal_lpdf(y[n] | a, s);",
        "t ~ exponential(s); target += -s * sum(level);",
        "t ~ exponential(s); target += -J * U * s;",
        "t ~ exponential(s); target += exponential_lccdf(U | s);",
    ],
)
def test_every_option_value_that_a_refusal_advises_works(model):
    text = TABLE.create_program(model)
    with pytest.raises(WeightingError) as error_info:
        TABLE.analyze_text(text)
    options = re.findall(r"`(paired|unit|outcome)=([^`]+)`", str(error_info.value))
    assert options
    for name, value in options:
        assert TABLE.analyze_text(text, **{name: literal_eval(value)}).weight_count >= TABLE.row_count


def test_a_joint_gaussian_process_is_refused():
    case_directory = CASES / "refused" / "joint_gaussian_process"
    with pytest.raises(WeightingError, match=JOINT):
        analyze_program(
            parse(read_source(case_directory / "model.stan")),
            json.loads((case_directory / "data.json").read_text()),
        )


def test_one_row_is_refused():
    with pytest.raises(WeightingError, match="one observation"):
        TABLE.analyze_text(
            TABLE.create_program("y ~ normal(a, 1);"), TABLE.create_data([1, 0, 0, 0, 0, 0, 0])
        )


def test_a_likelihood_that_the_data_switch_off_is_refused():
    text = TABLE.create_program("a ~ normal(0, 1); if (!prior_only) y ~ normal(a, 1);")
    with pytest.raises(WeightingError, match="prior_only"):
        TABLE.analyze_text(text, TABLE.create_data() | {"prior_only": 1})


def test_censored_values_as_parameters_are_refused():
    text = TABLE.create_program(
        "y ~ normal(a, s); late ~ normal(a, s); // U", parameters="vector<lower=U>[J] late;"
    )
    with pytest.raises(WeightingError, match="censored"):
        TABLE.analyze_text(text)


def test_reserved_names_are_refused():
    with pytest.raises(WeightingError, match="bb_given"):
        TABLE.analyze_text(TABLE.create_program("y ~ normal(bb_given, 1);", parameters="real bb_given;"))


@pytest.mark.parametrize("outcome", ["nothing", "N", "a", ["y", "Y2"]])
def test_an_outcome_must_be_an_array_of_data(outcome):
    with pytest.raises(WeightingError, match="Choose among `y`"):
        TABLE.analyze_text(TABLE.create_program("y ~ normal(a, 1);"), outcome=outcome)


@pytest.mark.parametrize(
    ("model", "outcome"),
    [
        ("y ~ normal(a, 1); m0 ~ normal(b, 1);", "y"),
        ("y ~ normal(a, 1); U ~ normal(a, 1); target += -dot_self(b - m0);", "y"),
        ("a ~ normal(y, s);", "y"),
        ("z ~ normal(a, 1); y - a * x ~ normal(0, s);", ["y", "z"]),
        ("target += -dot_self(y - X * b) / s - N * log(s) - dot_self(b - m0);", "y"),
    ],
)
def test_naming_the_outcome_settles_a_doubt(model, outcome):
    text, repeats = TABLE.create_program(model), [3, 0, 1, 5, 2, 7, 4]
    with pytest.raises(WeightingError):
        TABLE.analyze_text(text)
    weighted = print_weighted(TABLE.analyze_text(text, outcome=outcome, paired=True), "parameters")
    expected = TABLE.compute_gradient(text, TABLE.create_data(repeats))
    np.testing.assert_allclose(TABLE.compute_gradient(weighted, TABLE.create_data(), repeats), expected)


def test_data_that_are_not_named_keep_weight_one():
    data, weights = TABLE.create_data(), np.arange(7.0)
    analysis = TABLE.analyze_text(TABLE.create_program("y ~ normal(a, 1); z ~ normal(a, 1);"), outcome="z")
    a = 0.4 * np.sin(1)
    expected = np.sum(data["y"] - a) + weights @ (data["z"] - a)
    assert TABLE.compute_gradient(print_weighted(analysis, "parameters"), data, weights) == pytest.approx(
        [expected]
    )


def test_a_computed_outcome_may_be_named():
    data, weights = TABLE.create_data(), np.arange(6.0)
    text = TABLE.create_program(
        "change ~ normal(a, 1);", prepare="vector[N - 1] change = y[2:N] - y[1:N - 1];"
    )
    analysis = TABLE.analyze_text(text, outcome="change")
    expected = weights @ (np.diff(data["y"]) - 0.4 * np.sin(1))
    assert format_weight_count(analysis) == "N - 1"
    assert TABLE.compute_gradient(print_weighted(analysis, "parameters"), data, weights) == pytest.approx(
        [expected]
    )


@pytest.mark.parametrize(
    "model",
    [
        "y ~ normal(" + " + ".join(["a"] * 3000) + ", 1);",
        "{" * 2000 + "y ~ normal(a, 1);" + "}" * 2000,
        "".join(f"real q{i} = 0; for (i{i} in 1:2) {{ q{i} += y[i{i}];" for i in range(40)) + "}" * 40,
    ],
    ids=["operators", "braces", "loops"],
)
def test_nesting_past_the_limit_is_refused(model):
    with pytest.raises(WeightingError, match="deep"):
        TABLE.analyze_text(TABLE.create_program(model))
