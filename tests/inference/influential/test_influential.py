"""The search for influential observations, against closed-form posteriors and exhaustive search."""

import tracemalloc
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bbstan
from bbstan.errors import ArgumentError
from bbstan.report.figures import render_plot

REGRESSION = """data { int N; vector[N] x; vector[N] z; vector[N] y; }
parameters { real a; real b; real c; real<lower=0> sigma; }
model { target += -log(sigma); y ~ normal(a + b * x + c * z, sigma); }
generated quantities { real mean_effect = b * mean(square(x)); real constant = 1; }"""
MULTILEVEL = """data { int N; int J; array[N] int<lower=1, upper=J> site; vector[N] y; }
parameters { real mu; vector[J] u; real<lower=0> tau; }
model { tau ~ lognormal(0, 0.01); u ~ std_normal(); y ~ normal(mu + tau * u[site], 1); }"""


def simulate_rows(seed, count=60, slope=1.0):
    x, z, noise = np.random.default_rng(seed).normal(size=(3, count))
    return pd.DataFrame({"x": x, "z": z, "y": slope * x + z + noise})


def fit_regression(frame, **options):
    return bbstan.sample(bbstan.Model(REGRESSION, frame, **options), seed=1)


def compute_exact_posterior(frame, removed=()):
    """Return the mean and the 95% interval of `b`, which are those of least squares. `removed` counts from 1."""
    frame = frame.drop(index=[number - 1 for number in removed]).dropna()
    design = np.column_stack([np.ones(len(frame)), frame["x"], frame["z"]])
    inverse, degrees = np.linalg.pinv(design), len(frame) - 3
    coefficients = inverse @ frame["y"]
    variance = np.square(frame["y"] - design @ coefficients).sum() / degrees * (inverse[1] @ inverse[1])
    return coefficients[1], *stats.t.interval(0.95, degrees, coefficients[1], np.sqrt(variance))


@pytest.fixture(scope="module")
def masked():
    frame = simulate_rows(0)
    frame.loc[10:13, ["x", "y"]] = [[30, -30], [30.1, -29], [29.9, -31], [30, -30.5]]
    return frame, fit_regression(frame)


def test_outliers_that_mask_each_other_are_found(masked):
    frame, fit = masked
    assert all(compute_exact_posterior(frame, [number])[2] < 0 for number in range(1, 61))
    result = bbstan.find_influential_observations(fit, "b", change="sign")
    assert (result.found, result.observations, result.share) == (True, [11, 12, 13, 14], 4 / 60)
    refit, expected = result.table.loc[4], compute_exact_posterior(frame, result.observations)
    assert refit[["mean", "2.5%", "97.5%"]].tolist() == pytest.approx(expected, abs=0.2 * refit["sd"])
    assert "Removing 4 of 60 rows (6.67%) makes the posterior mean of b positive." in repr(result)
    assert render_plot(result.plot())


def test_generated_quantity_is_averaged_over_the_remaining_rows(masked):
    frame, fit = masked
    result = bbstan.find_influential_observations(fit, "mean_effect")
    expected = (
        compute_exact_posterior(frame, [11, 12, 13, 14])[0] * (frame["x"].drop(range(10, 14)) ** 2).mean()
    )
    assert result.table.loc[4, "mean"] == pytest.approx(expected, rel=0.02)


def test_one_row_of_extreme_leverage_is_found():
    frame = simulate_rows(1)
    frame.loc[6, ["x", "y"]] = [1e6, -1e6]
    assert bbstan.find_influential_observations(fit_regression(frame), "b").observations == [7]


def test_outliers_in_a_confounder_are_found():
    frame = simulate_rows(2)
    frame["z"] = 0.7 * (frame["x"] + frame["z"])
    frame["y"] = 0.3 * frame["y"] - frame["x"] + 2 * frame["z"]
    frame.loc[:2, "z"] = 999
    result = bbstan.find_influential_observations(fit_regression(frame), "b")
    assert compute_exact_posterior(frame)[0] > 0 > compute_exact_posterior(frame, [1, 2, 3])[0]
    assert result.observations == [1, 2, 3]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("change", ["sign", "interval"])
def test_set_is_valid_and_within_one_of_exhaustive_search(seed, change):
    frame = simulate_rows(seed, count=16, slope=0.3)

    def get_conclusion(removed):
        mean, lower, upper = compute_exact_posterior(frame, removed)
        return mean > 0 if change == "sign" else np.sign(lower) + np.sign(upper)

    result = bbstan.find_influential_observations(fit_regression(frame), "b", change, max_share=0.3)
    assert not result.found or get_conclusion(result.observations) != get_conclusion([])
    size, conclusion = min(len(result.observations) - 2 if result.found else 2, 2), get_conclusion([])
    assert all(get_conclusion(rows) == conclusion for rows in combinations(range(1, 17), max(size, 0)))


def test_no_set_is_reported_with_the_share_that_was_searched():
    result = bbstan.find_influential_observations(fit_regression(simulate_rows(3)), "b", max_share=0.05)
    assert (result.found, result.observations, result.share) == (False, [], 0.05)
    assert "found no set of up to 3 of 60 rows (5%)" in repr(result) and "robust" not in repr(result).lower()
    assert result.table.index.tolist() == [0, 3]


def test_row_numbers_count_dropped_rows_after_saving(masked, tmp_path):
    frame = masked[0].copy()
    frame.loc[[0, 5], "z"] = np.nan
    path = fit_regression(frame, drop_missing=True).save(tmp_path / "fit.bbstan")
    assert bbstan.find_influential_observations(path, "b").observations == [11, 12, 13, 14]


def test_clusters_are_removed_whole_and_named(masked, tmp_path):
    frame = masked[0].assign(village=[f"v{index // 5}" for index in range(60)])
    model = bbstan.Model(REGRESSION, frame)
    result = bbstan.find_influential_observations(masked[1], "b", model=model, cluster="village")
    assert (result.unit, result.observations) == ("cluster", ["v2"])
    path = bbstan.jackknife(model, seed=1, fit=masked[1], cluster="village").save(tmp_path / "fit.bbstan")
    assert bbstan.find_influential_observations(path, "b").observations == ["v2"]
    with pytest.raises(ArgumentError, match="jackknife reports a robust one"):
        bbstan.find_influential_observations(path, "b", "interval")
    with pytest.raises(ArgumentError, match="pass model="):
        bbstan.find_influential_observations(masked[1].save(tmp_path / "rows.bbstan"), "b", cluster="village")


def test_groups_of_a_multilevel_program_are_the_units(tmp_path):
    site = np.tile(np.arange(12)[::-1], 3)
    means = np.where(site == 4, 9, -0.4 + 0.05 * np.cos(site))
    frame = pd.DataFrame({"site": [f"s{index:02}" for index in site], "y": means + np.repeat([-1, 0, 1], 12)})
    fit = bbstan.sample(bbstan.Model(MULTILEVEL, frame), 2000, seed=1)
    result = bbstan.find_influential_observations(fit, "mu")
    assert (result.unit, result.observations) == ("group", ["s04"])
    expected = [means[site != 4].mean(), np.sqrt((1 + 1 / 3) / 11)]
    assert result.table.loc[1, ["mean", "sd"]].tolist() == pytest.approx(expected, abs=0.04)
    path = fit.save(tmp_path / "fit.bbstan")
    assert bbstan.find_influential_observations(path, "mu", cluster="site").observations == ["s04"]
    with pytest.raises(ArgumentError, match=r"effects=\[\]"):
        bbstan.find_influential_observations(fit, "u[1]")
    rows = bbstan.find_influential_observations(fit, "mu", effects=[])
    assert (rows.unit, set(rows.observations)) == ("row", set(np.flatnonzero(site == 4) + 1))


def test_groups_that_are_not_rows_are_refitted_on_the_marginal_density():
    code = """data { int I; int J; matrix[I, J] y; } parameters { real mu; real<lower=0> tau; vector[J] u; }
              model { tau ~ lognormal(0, 0.01); u ~ normal(0, tau); for (i in 1:I) y[i] ~ normal(mu + u, 1); }"""
    y = np.where(np.arange(12) == 2, 9, -0.4) + np.array([[-1], [0], [1]])
    result = bbstan.find_influential_observations(
        bbstan.sample(bbstan.Model(code, {"y": y}), 1000, seed=1), "mu"
    )
    assert result.observations == [3]
    assert result.table.loc[1, ["mean", "sd"]].tolist() == pytest.approx([-0.4, np.sqrt(4 / 33)], abs=0.04)


def test_trials_of_a_count_are_removed_singly():
    code = """data { int n; int k; } parameters { real<lower=0, upper=1> p; } model { k ~ binomial(n, p); }
              generated quantities { real excess = p - 0.5; }"""
    fit = bbstan.sample(bbstan.Model(code, {"n": 60, "k": 32}), seed=1)
    result = bbstan.find_influential_observations(fit, "excess")
    assert result.observations == ["k (success)"] * 5
    assert result.table.loc[5, "mean"] == pytest.approx(stats.beta(28, 29).mean() - 0.5, abs=0.005)


def test_rows_of_separate_samples_are_named_by_their_variable():
    code = """data { int N; int M; vector[N] u; vector[M] v; } parameters { real m; real d; }
              model { u ~ normal(m, 1); v ~ normal(m + d, 1); }"""
    fit = bbstan.sample(bbstan.Model(code, {"u": np.zeros(10), "v": [-1, -1, 20, -1, -1]}), seed=1)
    assert bbstan.find_influential_observations(fit, "d", paired=False).observations == ["v[3]"]


def test_autoregression_says_that_removed_outcomes_still_predict():
    code = """data { int N; vector[N] y; } parameters { real b; }
              model { for (n in 2:N) y[n] ~ normal(b * y[n - 1], 1); }"""
    y = np.array([1, -1, 1, -1, 0, 5, 5, 0, 1, -1, 1, -1])
    result = bbstan.find_influential_observations(bbstan.sample(bbstan.Model(code, {"y": y}), seed=1), "b")
    assert result.observations == [7] and result.find_diagnostic("influential.lagged_outcome")
    assert result.table.loc[1, "mean"] == pytest.approx(
        (y[1:] @ y[:-1] - 25) / (y[:-1] @ y[:-1] - 25), abs=0.02
    )


@pytest.mark.parametrize(
    "variable, options, message",
    [
        ("sigma", {}, "cannot pass zero"),
        ("constant", {}, "is constant"),
        ("slope", {}, "no variable 'slope'"),
        (["a", "b"], {}, "must name one column"),
        ("b", {"change": "size"}, "sign, interval"),
        ("b", {"max_share": 0.9}, "max_share"),
    ],
)
def test_bad_arguments_are_refused(masked, variable, options, message):
    with pytest.raises(ArgumentError, match=message):
        bbstan.find_influential_observations(masked[1], variable, **options)


def test_approximations_are_refused(masked):
    with pytest.raises(ArgumentError, match="cannot use a result of laplace"):
        bbstan.find_influential_observations(bbstan.laplace(masked[1].model, 200, seed=1), "b")


def test_memory_is_far_below_draws_times_rows():
    fit = fit_regression(simulate_rows(4, count=10_000, slope=0.02))
    tracemalloc.start()
    result = bbstan.find_influential_observations(fit, "b")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.found and peak_bytes < 0.1 * 8 * len(fit) * 10_000
