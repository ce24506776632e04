"""Curves that are flat, or have a second mode, near Stan's default starts. The answers are from least squares."""

import numpy as np
import pytest
from scipy import optimize

import bbstan
from bbstan.analysis.multimodality import has_nonlinear_predictor
from bbstan.inference.nuts import initialization
from bbstan.numerics.optimization import ModeSearch, NoModeError

DAYS = [120, 480, 660, 1000, 1230, 1370, 1580]
CURVES = {
    "decay": ("exp(b[1] - exp(b[2]) * x[n])", [6, -8], [400, 1000, 2000, 4000, 8000], 10, "[10, 10]"),
    "saturation": (
        "b[1] * (1 - exp(-exp(b[2]) * x[n]))",
        [100, -6],
        [100, 200, 400, 800, 1600],
        2,
        "[100, 10]",
    ),
    "logistic": ("b[1] / (1 + exp(-(x[n] - b[2]) / b[3]))", [190, 730, 350], DAYS, 8, "[1000, 1000, 1000]"),
    "peak": (
        "b[1] * exp(-(x[n] - b[2]) ^ 2 / exp(2 * b[3]))",
        [10, 520, 3.5],
        range(400, 700, 20),
        0.5,
        "[100, 1000, 5]",
    ),
}


def evaluate_curve(expression, x, *coefficients):
    python = expression.replace("x[n]", "x").replace("^", "**")
    return eval(python, {"x": x, "b": [None, *coefficients], "exp": np.exp})


@pytest.mark.parametrize("method", [bbstan.laplace, bbstan.bootstrap, bbstan.sample])
@pytest.mark.parametrize("name", CURVES)
def test_fit_agrees_with_least_squares_started_at_the_truth(name, method):
    expression, truth, levels, sd, prior_sds = CURVES[name]
    x = np.tile(levels, 8).astype(float)
    y = evaluate_curve(expression, x, *truth) + np.random.default_rng(1).normal(0, sd, len(x))
    code = f"""
    data {{ int N; vector[N] x; vector[N] y; }}
    parameters {{ vector[{len(truth)}] b; real<lower=0> sigma; }}
    model {{
      b ~ normal(0, {prior_sds});
      sigma ~ cauchy(0, 5);
      for (n in 1:N) y[n] ~ normal({expression}, sigma);
    }}
    """
    expected, covariance = optimize.curve_fit(lambda *args: evaluate_curve(expression, *args), x, y, truth)
    medians = np.median(
        method(bbstan.Model(code, {"x": x, "y": y}), draws=400, seed=1).stan_variable("b"), axis=0
    )
    assert (np.abs(medians - expected) < 0.4 * np.sqrt(covariance.diagonal())).all()


def decay(x, log_amplitude, log_rate):
    return np.exp(log_amplitude - np.exp(log_rate) * x)


def absorb_dose(x, log_absorption, log_clearance):
    absorption, elimination = np.exp(log_absorption), 0.086
    difference = np.exp(-elimination * x) - np.exp(-absorption * x)
    return 4 * absorption * elimination * difference / (absorption - elimination) / np.exp(log_clearance)


MIXED_MODELS = {
    "flat near the origin": (
        "exp(u - exp(v) * x[n])",
        (decay, [20, 50, 100, 200, 400], [6, -5], [0.3, 0.3], 10),
    ),
    "two rates that can be swapped": (
        "4 * exp(u + b[3] - v) * (exp(-exp(b[3]) * x[n]) - exp(-exp(u) * x[n])) / (exp(u) - exp(b[3]))",
        (absorb_dose, [0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24], [0.5, -3.2], [0.6, 0.2], 0.7),
    ),
}


@pytest.mark.parametrize(("method", "draws"), [(bbstan.bootstrap, 40), (bbstan.sample, 2000)])
@pytest.mark.parametrize("name", MIXED_MODELS)
def test_nonlinear_mixed_model_recovers_the_simulated_effects(name, method, draws):
    expression, (curve, levels, means, sds, noise_sd) = MIXED_MODELS[name]
    rng, group_count = np.random.default_rng(2), 24
    groups, x = np.repeat(np.arange(group_count), len(levels)), np.tile(levels, group_count).astype(float)
    effects = rng.normal(means, sds, (group_count, 2))
    y = curve(x, *effects[groups].T) + rng.normal(0, noise_sd, len(x))
    code = f"""
    data {{ int N; int J; array[N] int g; vector[N] x; vector[N] y; }}
    parameters {{
      vector[{2 + ("b[3]" in expression)}] b;
      vector<lower=0>[2] tau; real<lower=0> sigma; matrix[J, 2] z;
    }}
    model {{
      b ~ normal(0, 10);
      tau ~ normal(0, 1);
      to_vector(z) ~ std_normal();
      for (n in 1:N) {{
        real u = b[1] + tau[1] * z[g[n], 1];
        real v = b[2] + tau[2] * z[g[n], 2];
        y[n] ~ normal({expression}, sigma);
      }}
    }}
    """
    fit = method(bbstan.Model(code, {"J": group_count, "g": groups + 1, "x": x, "y": y}), draws, seed=1)
    assert np.allclose(np.median(fit.stan_variable("b"), axis=0)[:2], effects.mean(axis=0), atol=0.15)
    assert np.allclose(np.median(fit.stan_variable("tau"), axis=0), effects.std(axis=0), rtol=0.3)
    assert np.median(fit.stan_variable("sigma")) == pytest.approx(noise_sd, rel=0.2)
    if method is bbstan.sample:
        assert (fit.sampler, fit.problems) == ("transport", [])


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("y ~ normal(a * exp(-b * x), 1);", True),
        ("vector[N] shifted = x + b; y ~ normal(a * x ./ shifted, 1);", True),
        ("for (n in 1:N) y[n] ~ normal(a * x[n] ^ b, 1);", True),
        ("y ~ normal(a + b * x, 1 / sqrt(exp(b)));", False),
        ("y ~ normal(a + b * exp(x) / N, 1);", False),
    ],
)
def test_nonlinear_predictor_combines_parameters_and_rows_inside_a_curve(statements, expected):
    code = f"data {{ int N; vector[N] x; vector[N] y; }} parameters {{ real a; real b; }} model {{ {statements} }}"
    assert has_nonlinear_predictor(bbstan.Model(code, {"x": [1, 2], "y": [1, 2]}).program) is expected


def test_sample_uses_a_dispersed_mode_after_its_own_search_runs_out_of_budget(monkeypatch):
    x = np.tile([400.0, 1000, 2000, 4000, 8000], 8)
    y = decay(x, 6, -8) + np.random.default_rng(1).normal(0, 10, len(x))
    code = """data { int N; vector[N] x; vector[N] y; } parameters { vector[2] b; }
              model { b ~ normal(0, 10); y ~ normal(exp(b[1] - exp(b[2]) * x), 10); }"""
    exhausted_search = ModeSearch(failures=[NoModeError("No mode was found within the budget.")])
    monkeypatch.setattr(initialization, "_search_modes", lambda *_: exhausted_search)
    fit = bbstan.sample(bbstan.Model(code, {"x": x, "y": y}), 400, seed=1)
    assert np.allclose(fit.stan_variable("b").mean(axis=0), [6, -8], atol=0.05)
