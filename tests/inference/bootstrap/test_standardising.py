"""Outputs that undo the model's centring and scaling. The oracle is the unmodified program, fitted to repeated rows."""

import numpy as np
import pytest

import bbstan

_rng = np.random.default_rng(5)
X = _rng.normal(2, 3, 30)
ROWS = {"x": X, "y": 1 + X + _rng.normal(size=30), "C": _rng.normal(1, 2, (30, 2))}
REPEATS = _rng.integers(0, 4, 30)
FUNCTIONS = """vector standard(vector v) { real centre = mean(v); return (v - centre) / sd(v); }
real natural(real slope, vector u, vector v) { return slope * sd(v) / sd(u); }"""

BOTH = "vector[N] zx = (x - mean(x)) / sd(x); vector[N] zy = standard(y);", "zy ~ normal(a + b * zx, s);"
NATURAL = """real beta = b * sd(y) / sd(x); real sigma = sd(y) * s;
real alpha = sd(y) * (a - b * mean(x) / sd(x)) + mean(y);"""
CASES = {
    "coefficients": (*BOTH, NATURAL),
    "in a function": (*BOTH, "real beta = natural(b, x, y); real v = s^2 * variance(y);"),
    "by way of locals": (*BOTH, "real beta; { real ratio = sd(y) / sd(x); beta = ratio * b; }"),
    "a prediction": (*BOTH, "real at_3 = mean(y) + sd(y) * (a + b * (3 - mean(x)) / sd(x));"),
    "standardised again": (*BOTH, NATURAL + "real per_sd = beta * sd(x) / sd(y); real m = mean(y);"),
    "shares of variance": (
        *BOTH,
        NATURAL
        + "real r2 = 1 - sigma^2 / variance(y); real same = 1 - variance(zy - a - b * zx) / variance(zy);"
        "real also = 1 - dot_self(y - alpha - beta * x) / dot_self(y - mean(y));",
    ),
    "at the mean": (*BOTH, NATURAL + "real fitted = alpha + beta * mean(x); real gap = fitted - mean(y);"),
    "centred in the model": (
        "",
        "y ~ normal(a + b * (x - mean(x)), s);",
        "real alpha = a - b * mean(x); real elasticity = b * mean(x) / mean(y); real per_sd = b * sd(x);",
    ),
    "by a sum": (
        "vector[N] u = x - sum(x) / N;",
        "y ~ normal(a + b * u, s);",
        "real alpha = a - b * sum(x) / N;",
    ),
    "a square": (
        "vector[N] u = x - mean(x);",
        "y ~ normal(a + b * u + c[1] * square(u), s); c[2] ~ std_normal();",
        "real beta = b - 2 * c[1] * mean(x); real alpha = a - beta * mean(x) - c[1] * mean(x)^2;",
    ),
    "by hand": (
        "vector[N] u; { real m = 0; for (n in 1:N) m += x[n]; m /= N; u = (x - m) / sqrt(dot_self(x - m) / N); }",
        "y ~ normal(a + b * u, s);",
        "real beta = b / sqrt(dot_self(x - mean(x)) / N); real alpha;"
        "{ real m = 0; for (n in 1:N) m += x[n] / N; alpha = a - beta * m; }",
    ),
    "a curve, and its fit": (
        "vector[N] u = x - mean(x); vector[N] v = y - mean(y);",
        "v ~ normal(a + b * u + c[1] * square(u), s); c[2] ~ std_normal();",
        "real tss = 0; for (n in 1:N) tss += (y[n] - mean(y))^2; real r2 = (tss - N * s^2) / tss;"
        "real at_9 = mean(y) + a + b * (9 - mean(x)) + c[1] * square(9 - mean(x));"
        "real spread = sd(b * (x - mean(x)) + c[1] * square(x - mean(x)));",
    ),
    "columns": (
        "matrix[N, 2] Z; for (k in 1:2) Z[, k] = (C[, k] - mean(C[, k])) / sd(C[, k]);",
        "y ~ normal(a + Z * c, s);",
        "vector[2] beta; real alpha = a;"
        "for (j in 1:2) { beta[j] = c[j] / sd(col(C, j)); alpha -= beta[j] * mean(col(C, j)); }",
    ),
    "only a prior's scale": (
        "",
        "a ~ normal(mean(y), 1e3 * sd(y)); y ~ normal(a + b * x, s);",
        "real d = b / sd(y);",
    ),
}


def build_model(prepare, likelihood, outputs, repeats=1):
    unused = " ".join(f"{name} ~ std_normal();" for name in "bc" if f" {name}" not in likelihood)
    code = f"""functions {{ {FUNCTIONS} }} data {{ int N; vector[N] x; vector[N] y; matrix[N, 2] C; }}
        transformed data {{ {prepare} }} parameters {{ real a; real b; vector[2] c; real<lower=0> s; }}
        model {{ {likelihood} {unused} }} generated quantities {{ {outputs} }}"""
    return bbstan.Model(code, {name: rows.repeat(repeats, axis=0) for name, rows in ROWS.items()})


@pytest.mark.parametrize("name", CASES)
def test_outputs_in_natural_units_equal_those_on_repeated_rows(name):
    fit = bbstan.bootstrap(build_model(*CASES[name]), weights=[REPEATS])
    repeated = build_model(*CASES[name], REPEATS)
    expected = repeated.compute_outputs(
        bbstan.bootstrap(repeated, weights=np.ones((1, REPEATS.sum()))).points, 1
    ).values
    np.testing.assert_allclose(fit.values[:, 5:], expected[:, 5:], atol=1e-3)


def test_summary_names_the_fixed_statistics():
    notes = repr(bbstan.bootstrap(build_model(*CASES["centred in the model"]), 5, seed=1))
    assert (
        "stay fixed at their full-data values: mean(x)." in notes
        and "keep their full-data values: mean(x)." in notes
    )


def test_one_variable_cannot_be_both_fixed_and_weighted():
    outputs = "real spread = sd(y); real sigma = s * spread; real r2 = 1 - (sigma / spread)^2;"
    assert bbstan.bootstrap(build_model(*BOTH, outputs), 5, seed=1).unweightable == ["r2"]


def test_sum_in_the_likelihood_is_not_a_scaling_statistic():
    likelihood = (
        "target += 2 * b * dot_product(x, y) + 2 * a * sum(y) - dot_self(a + b * x); s ~ gamma(2, 1);"
    )
    fit = bbstan.bootstrap(build_model("", likelihood, "real d = b - a * sum(y);"), weights=[REPEATS])
    a, b, *_, d = fit.values[0]
    assert d == pytest.approx(b - a * REPEATS @ ROWS["y"])
