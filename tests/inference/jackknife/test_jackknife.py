"""The jackknife against closed forms and the sandwich."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from known_cases import CASES

import bbstan
from bbstan.inference.jackknife.variance import estimate_variances

MEAN = """data { int N; vector[N] y; real prior_sd; } parameters { real mu; }
          model { mu ~ normal(0, prior_sd); y ~ normal(mu, 1); }"""
POISSON = """data { int N; matrix[N, 2] X; array[N] int y; } parameters { vector[2] b; }
             model { y ~ poisson_log(X * b); }"""
GROUPS = """data { int N; int J; array[N] int g; vector[N] y; } parameters { real mu; vector[J] z; }
            transformed parameters { vector[J] a = mu + 2 * z; } model { z ~ std_normal(); y ~ normal(a[g], 1); }"""


def assert_robust_sd(fit, column, expected, relative_tolerance=0.01):
    row = fit.summary(column).loc[column]
    assert row["robust_sd_mcse"] < 0.07 * expected
    assert row["robust_sd"] == pytest.approx(
        expected, abs=3.5 * row["robust_sd_mcse"] + relative_tolerance * expected
    )


def compute_root_sum_of_squares(values):
    return np.sqrt(np.square(values - values.mean()).sum())


@pytest.mark.parametrize(("rows", "prior_sd"), [(30, 0.2), (2000, 10)])
def test_a_normal_mean_has_its_closed_form(rows, prior_sd):
    y = 1 + 3 * np.random.default_rng(1).standard_t(5, rows)
    fit = bbstan.jackknife(bbstan.Model(MEAN, {"y": y, "prior_sd": prior_sd}), seed=1)
    precision = rows + prior_sd**-2
    assert_robust_sd(fit, "mu", compute_root_sum_of_squares(y) / precision)
    exact = (y - y.sum() / precision) / precision
    np.testing.assert_allclose(fit.influence("mu"), exact, atol=0.12 * np.abs(exact).max())
    assert fit.influence("mu").plot(3).data["unit"].iloc[-1] == str(np.abs(exact).argmax() + 1)


def test_an_overdispersed_poisson_regression_has_the_sandwich():
    rng = np.random.default_rng(2)
    x = np.column_stack([np.ones(500), rng.normal(size=500)])
    y = rng.poisson(np.exp(1 + 0.3 * x[:, 1]) * rng.gamma(0.5, 2, 500))
    fit = bbstan.jackknife(bbstan.Model(POISSON, {"X": x, "y": y}), seed=1)
    rate = np.exp(x @ fit.stan_variable("b").mean(axis=0))
    scores = (x * (y - rate)[:, None]) @ np.linalg.inv(x.T * rate @ x)
    for index in range(2):
        assert_robust_sd(fit, f"b[{index + 1}]", compute_root_sum_of_squares(scores[:, index]))
    assert fit.find_diagnostic("jackknife.wider").value > 2
    row = fit.summary(level=0.9).loc["b[1]"]
    assert row["robust_95%"] - row["mean"] == pytest.approx(1.648 * row["robust_sd"], rel=0.02)


def test_clusters_add_their_influences():
    rng, labels = np.random.default_rng(3), np.repeat(np.arange(40), 10)
    y = rng.normal(size=40)[labels] + rng.normal(size=400)
    fit = bbstan.jackknife(bbstan.Model(MEAN, {"y": y, "prior_sd": 100}), seed=1, cluster=labels)
    assert_robust_sd(fit, "mu", compute_root_sum_of_squares(np.bincount(labels, y)) / 400)
    assert fit.diagnostics["units"] == 40


def test_groups_count_by_their_marginal_likelihood():
    rng, group = np.random.default_rng(4), np.repeat(np.arange(40), 20)
    y = 4 * rng.normal(size=40)[group] + rng.normal(size=800)
    fit = bbstan.jackknife(
        bbstan.Model(GROUPS, {"J": 40, "g": group + 1, "y": y}), seed=1, effects=["z"], draws=16000
    )
    # The conditional likelihood would give a hundredth of this.
    assert_robust_sd(fit, "mu", compute_root_sum_of_squares(np.bincount(group, y) / 20) / 40)
    assert fit.influence("mu").index.name == "group" and len(fit.influence("mu")) == 40
    effect = fit.summary("a[1]").iloc[0]
    assert effect["robust_sd"] == pytest.approx(effect["sd"], rel=0.15)


def test_a_mean_of_replicates_varies_with_the_parameters_and_the_simulation():
    case = CASES / "sample_and_population/mean_y_rep"
    model = bbstan.Model(case / "model.stan", case / "data.json")
    fit = bbstan.jackknife(model, seed=1)
    # mrep is m plus the mean of N new errors. Each term has a variance of s^2 / N, and diff is the second alone.
    standard_error = np.std(model.data["y"], ddof=1) / np.sqrt(model.data["N"])
    expected = standard_error * np.sqrt([2, 1])
    np.testing.assert_allclose(fit.summary(["mrep", "diff"])["robust_sd"], expected, rtol=0.1)


def test_an_average_over_the_rows_varies_with_the_rows_too():
    x, noise = np.random.default_rng(6).normal(size=(2, 200))
    code = """data { int N; vector[N] x; vector[N] y; } parameters { real a; real b; }
              model { y ~ normal(a + b * x, 1); }
              generated quantities { real fitted = mean(a + b * x); real next = normal_rng(a, 1); }"""
    fit = bbstan.jackknife(bbstan.Model(code, {"x": x, "y": 3 * x + noise}), seed=1)
    # The mean of the fitted values is the mean of y, under any weights.
    y = 3 * x + noise
    assert_robust_sd(fit, "fitted", compute_root_sum_of_squares(y) / 200)
    np.testing.assert_allclose(fit.influence("fitted"), (y - y.mean()) / 200, atol=0.003)
    assert fit.summary("next")["robust_sd"].iloc[0] == pytest.approx(1, abs=0.12)


def test_a_level_with_one_row_gets_no_interval():
    code = "data { int N; array[N] int g; vector[N] y; } parameters { vector[2] m; } model { y ~ normal(m[g], 1); }"
    model = bbstan.Model(code, {"g": [1] * 59 + [2], "y": np.random.default_rng(7).normal(size=60)})
    fit = bbstan.jackknife(model, seed=1)
    assert fit.summary()["robust_sd"].isna().tolist() == [False, True]
    assert fit.find_diagnostic("jackknife.immobile").details["columns"] == ["m[2]"]


def test_monte_carlo_noise_does_not_inflate_the_variance():
    rng = np.random.default_rng(8)
    parts = rng.normal(size=(5000, 30))
    variances = estimate_variances(parts + 4 * rng.normal(size=(8, 5000, 30)))
    errors = (variances.estimate - np.square(parts).sum(axis=0)) / variances.monte_carlo_error
    assert abs(errors.mean()) < 0.5 and 0.5 < errors.std() < 1.6


def test_memory_is_far_below_draws_times_observations():
    model = bbstan.Model(MEAN, {"y": np.random.default_rng(9).normal(size=20_000), "prior_sd": 1})
    run = bbstan.sample(model, seed=1)
    tracemalloc.start()
    fit = bbstan.jackknife(model, seed=1, fit=run)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * 8 * len(run) * 20_000
    assert_robust_sd(fit, "mu", compute_root_sum_of_squares(model.data["y"]) / 20_001)


def test_settings_repeat_the_run():
    model = bbstan.Model(MEAN, {"y": np.arange(30.0), "prior_sd": 5})
    first = bbstan.jackknife(model, draws=400, cluster=np.arange(30) // 2)
    assert bbstan.jackknife(model, seed=first.seed, **first.settings).robust_sd == first.robust_sd


def test_too_many_population_parameters_fall_back_to_deleting_groups(monkeypatch):
    monkeypatch.setattr("bbstan.model.marginal.model.MAX_HESSIAN_PARAMETERS", 0)
    rng, group = np.random.default_rng(7), np.arange(90) // 3
    model = bbstan.Model(GROUPS, {"J": 30, "g": group + 1, "y": rng.normal(rng.normal(0, 2, 30)[group])})
    assert_robust_sd(
        bbstan.jackknife(model, seed=1), "mu", model.data["y"].reshape(30, 3).mean(1).std() / np.sqrt(30)
    )
    with pytest.raises(bbstan.BBStanError, match=r"beside at most 0\. Use `jackknife`"):
        bbstan.bootstrap(model, seed=1)


def test_influence_uses_the_row_numbers_of_the_file(tmp_path):
    case = CASES / "faults/influence_rows"
    fit = bbstan.jackknife(
        bbstan.Model(case / "model.stan", case / "data.csv", drop_missing=True), seed=1, draws=800
    )
    loaded = bbstan.load(fit.save(tmp_path / "fit.bbstan"))
    for result in (fit, loaded, bbstan.jackknife(loaded.model, seed=1, fit=loaded)):
        influence = result.influence("b")
        assert influence.abs().idxmax() == 28
        assert influence.index.tolist() == [row for row in range(1, 31) if row not in (2, 5, 7)]


@pytest.mark.parametrize(
    "program",
    [
        "parameters { real a; } model { k ~ binomial_logit(n, a); }",
        "parameters { real a; real<lower=0> s; vector[N] z; } model { z ~ std_normal(); k ~ poisson_log(a + s * z); }",
    ],
    ids=["counts", "effect for each row"],
)
def test_influence_of_counts_and_row_effects_skips_dropped_rows(program):
    table = pd.DataFrame({"n": 40, "k": [3, np.nan, 8, 5, 30, 4, 6, 2, 9, 5, 7, 3]})
    model = bbstan.Model(
        "data { int N; array[N] int n; array[N] int k; }" + program, table, drop_missing=True
    )
    influence = bbstan.jackknife(model, seed=1, draws=800).influence("a")
    assert influence.idxmax() == 5 and 2 not in influence.index
