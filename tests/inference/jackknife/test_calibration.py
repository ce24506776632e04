"""Calibrated intervals and deletion influences, against least squares and the t interval."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bbstan
from bbstan.errors import ArgumentError
from bbstan.inference.calibration.deletions import Deletions
from bbstan.model.weighted.design import Design
from bbstan.numerics.student_t import compute_t_multipliers

CASES = Path(__file__).parents[2] / "cases" / "intervals"
LINEAR = """
data { int N; vector[N] x; vector[N] y; }
parameters { real a; real b; real<lower=0> sigma; }
model { y ~ normal(a + b * x, sigma); }
generated quantities { real doubled = 2 * b; real probability = inv_logit(3 * b); real y_mean = mean(y); }
"""


def load_case(name, **options):
    return bbstan.Model(CASES / name / "model.stan", next((CASES / name).glob("data.*")), **options)


def get_limits(fit, column, **options):
    return fit.summary(column, **options).filter(regex=r"\.5%").to_numpy()[0]


def compute_slope_changes(x, y, clusters):
    slopes = [np.polyfit(x[clusters != label], y[clusters != label], 1)[0] for label in np.unique(clusters)]
    return np.polyfit(x, y, 1)[0] - np.array(slopes)


def compute_adjusted_jackknife(x, y, clusters):
    """Return a slope's standard error and degrees of freedom, from each deletion's linear map of y."""
    predictors = np.column_stack([np.ones(len(x)), x])
    full = np.linalg.pinv(predictors)[1]
    maps = [
        np.linalg.pinv(predictors * (clusters != label)[:, None])[1] - full for label in np.unique(clusters)
    ]
    covariance = np.inner(maps, maps)
    variance = np.square(maps @ y).sum() * (full @ full) / np.trace(covariance)
    return np.sqrt(variance), np.trace(covariance) ** 2 / np.square(covariance).sum()


def simulate_few_treated(seed):
    rng, clusters = np.random.default_rng(seed), np.arange(16).repeat(5)
    x = 1.0 * (clusters < 3)
    return x, x + rng.normal(size=16)[clusters] + rng.normal(size=80), clusters


@pytest.mark.parametrize("level", [0.01, 0.5, 0.95, 0.9999])
def test_t_multipliers_match_scipy(level):
    degrees = np.array([1, 1.3, 2, 7.5, 499, 1e5, 1e9])
    expected = stats.t.ppf((1 + level) / 2, degrees)
    np.testing.assert_allclose(compute_t_multipliers(degrees, level), expected, rtol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_deletions_partition_the_observations_and_keep_stratum_totals(seed):
    rng = np.random.default_rng(seed)
    counts, strata = rng.integers(2, 4**seed + 3, 12), np.arange(12) % (1 + seed % 3)
    deletions = Deletions.from_design(Design(counts, strata), rng.random(12))
    np.testing.assert_array_equal(np.bincount(deletions.units, deletions.sizes), counts)
    for weights in deletions.get_rows(0, len(deletions)):
        np.testing.assert_allclose(
            np.bincount(strata, weights * counts), np.bincount(strata, counts), rtol=1e-3
        )


@pytest.mark.parametrize("method", [bbstan.bootstrap, bbstan.jackknife])
def test_few_treated_clusters_match_the_adjusted_jackknife(method, tmp_path):
    x, y, clusters = simulate_few_treated(1)
    fit = method(bbstan.Model(LINEAR, {"x": x, "y": y}), draws=2000, seed=1, cluster=clusters)
    standard_error, degrees = compute_adjusted_jackknife(x, y, clusters)
    assert fit.calibration.standard_error[1] == pytest.approx(standard_error, rel=0.1)
    assert fit.calibration.degrees_of_freedom[1] == pytest.approx(degrees, rel=0.1)
    limits = get_limits(fit, "b")
    assert np.ptp(limits) == pytest.approx(2 * stats.t.ppf(0.975, degrees) * standard_error, rel=0.12)
    np.testing.assert_allclose(get_limits(fit, "doubled"), 2 * limits, rtol=0.01)
    assert 0 <= get_limits(fit, "probability")[0] < get_limits(fit, "probability")[1] <= 1
    expected = 2 * stats.t.ppf(0.975, 15) * stats.sem(y.reshape(16, 5).mean(axis=1))
    assert np.ptp(get_limits(fit, "y_mean")) == pytest.approx(expected, rel=0.15)
    assert "16 clusters" in str(fit.find_diagnostic("interval.calibrated"))
    pd.testing.assert_frame_equal(bbstan.load(fit.save(tmp_path / "fit.bbstan")).summary(), fit.summary())


def test_correction_vanishes_with_many_rows_and_percentile_is_raw():
    x, noise = np.random.default_rng(2).normal(size=(2, 500))
    model = bbstan.Model(LINEAR, {"x": x, "y": x + noise})
    bootstrap = bbstan.bootstrap(model, 400, 1)
    raw = np.quantile(bootstrap.stan_variable("b"), [0.025, 0.975])
    np.testing.assert_allclose(get_limits(bootstrap, "b", interval="percentile"), raw)
    for fit in (bootstrap, bbstan.jackknife(model, 1, draws=400)):
        for column in fit.columns:
            assert (
                0.99
                < np.ptp(get_limits(fit, column)) / np.ptp(get_limits(fit, column, interval="percentile"))
                < 1.05
            )


def test_posterior_has_no_calibrated_interval():
    with pytest.raises(ArgumentError, match="calibrated"):
        bbstan.laplace(load_case("few_poisson_rows"), 100, 1).summary(interval="calibrated")


@pytest.mark.parametrize("method", [bbstan.bootstrap, bbstan.jackknife])
def test_empty_cell_withholds_only_the_aliased_columns(method):
    fit = method(load_case("empty_cell", design={"X": "f*g"}), draws=400, seed=1)
    assert fit.find_diagnostic("interval.unidentified").details["columns"] == ["b[1]", "b[3]"]
    assert [column for column in fit.columns if np.isnan(get_limits(fit, column)).any()] == ["b[1]", "b[3]"]


def test_lasso_coefficients_at_zero_get_no_interval():
    fit = bbstan.bootstrap(load_case("lasso_zero_width"), 100, 1)
    assert fit.find_diagnostic("interval.held_by_penalty").details["columns"] == ["b[2]", "b[3]", "b[4]"]
    assert np.isnan(get_limits(fit, "b[4]")).all() and np.ptp(get_limits(fit, "b[1]")) > 0.5


@pytest.mark.parametrize(
    ("prior", "penalized"), [("normal(0, 5)", []), ("double_exponential(0, 0.01)", ["b"])]
)
def test_product_with_a_parameter_on_its_bound_is_not_attributed_to_a_penalty(prior, penalized):
    code = f"""
    data {{ int N; vector[N] x; vector[N] w; vector[N] y; }}
    parameters {{ real a; real b; real<lower=0> c; }}
    transformed parameters {{ real product = a * c; }}
    model {{ b ~ {prior}; y ~ normal(a + b * x + c * w, 1); }}
    """
    x, w, noise = np.random.default_rng(1).normal(size=(3, 30))
    fit = bbstan.bootstrap(bbstan.Model(code, {"x": x, "w": w, "y": 0.6 + 0.25 * w + noise}), 100, 1)
    assert fit.find_diagnostic("interval.mostly_zero").details["columns"] == ["product"]
    lasso_notes = [line for line in str(fit).splitlines() if "lasso" in line]
    assert [line.split("No interval for ")[1].split(",")[0] for line in lasso_notes] == penalized
    if not penalized:
        # Unequal leverages give fewer than N - 1 degrees of freedom, so the other columns were still calibrated.
        assert fit.calibration.degrees_of_freedom[1] < 25


def test_treatment_that_varies_within_four_sites_keeps_its_interval():
    model = load_case("clinics_false_leverage", design={"X": "age + treatment"}, drop_missing=True)
    low, high = get_limits(bbstan.bootstrap(model, 200, 1), "b[2]")
    assert -3 < low < -2 < high < -1
    influence = bbstan.jackknife(model, 1, draws=400).influence("b[2]")
    assert influence.index.tolist() == ["harbour", "hill", "market", "river"]


def test_scale_interval_stays_positive_with_crossed_effects():
    low, high = get_limits(bbstan.jackknife(load_case("interval_outside_support"), 1, draws=400), "sd_i")
    assert 0 <= low < 0.2 and high > 0.9


def test_four_poisson_rows_cover_the_fisher_interval():
    low, high = get_limits(bbstan.bootstrap(load_case("few_poisson_rows"), 200, 1), "b")
    assert low < 0.34 - 1.96 * 0.094 and high > 0.34 + 1.96 * 0.094


@pytest.mark.parametrize(("name", "cluster", "count"), [("few_clusters", "g", 12), ("few_groups", None, 20)])
def test_few_units_widen_the_interval(name, cluster, count):
    fit = bbstan.bootstrap(load_case(name), 200, 1, cluster=cluster)
    assert fit.find_diagnostic("interval.calibrated").value == count
    assert np.ptp(get_limits(fit, "b")) > 1.1 * np.ptp(get_limits(fit, "b", interval="percentile"))


def test_influence_is_the_change_on_deletion_at_high_leverage():
    model = load_case("compare_trusts_leverage")
    expected = compute_slope_changes(model.data["x"], model.data["y"], np.arange(60))
    influence = bbstan.jackknife(model, 1).influence("b")
    assert influence[60] == pytest.approx(expected[59], rel=0.05)
    np.testing.assert_allclose(influence, expected, rtol=0.1, atol=0.04)


def test_influence_is_indexed_by_cluster_label(tmp_path):
    x, y, clusters = simulate_few_treated(3)
    labels = np.array(list("ponmlkjihgfedcba"))[clusters]
    model = bbstan.Model(LINEAR, pd.DataFrame({"x": x, "y": y, "school": labels}))
    fit = bbstan.load(bbstan.jackknife(model, 1, cluster="school").save(tmp_path / "fit.bbstan"))
    influence = fit.influence("b").sort_index()
    assert influence.index.name == "cluster" and influence.index.tolist() == sorted(set(labels))
    np.testing.assert_allclose(influence, compute_slope_changes(x, y, labels), rtol=0.1, atol=0.05)


def test_a_large_residual_at_moderate_leverage_does_not_withhold_the_interval():
    x = np.array([-1, -0.8, -0.6, -0.4, -0.2, 0, 0.2, 0.4, 0.6, 2])
    y = np.array([0.1, -0.2, 0.1, 0.2, -0.1, 0, -0.2, 0.1, -0.1, 3])
    low, high = get_limits(bbstan.bootstrap(bbstan.Model(LINEAR, {"x": x, "y": y}), 200, 1), "b")
    assert low < np.polyfit(x[:-1], y[:-1], 1)[0] < high


def test_an_extreme_estimate_under_a_strong_prior_keeps_its_standard_error():
    x, y = 1.0 * (np.arange(10) < 3), np.array([3.1, 2.9, 3.0, 0.2, -0.4, 0.1, 0.5, -0.3, 0.0, -0.1])
    model = bbstan.Model(LINEAR.replace("model {", "model { b ~ normal(0, 0.2);"), {"x": x, "y": y})
    fit = bbstan.jackknife(model, 1, draws=400)
    # The shrunken estimate's sd at the fitted sigma, if the model were right.
    information = np.square(x - x.mean()).sum() / fit.stan_variable("sigma").mean() ** 2
    assert fit.calibrated_sd[1] > 0.4 * np.sqrt(information) / (information + 1 / 0.2**2)


def test_statistic_interval_of_a_slope_is_about_as_wide_as_the_adjusted_jackknife():
    def compute_slope(data, weights):
        centred = data[0] - compute_mean(data[0], weights)[..., None]
        return (weights * centred) @ data[1] / ((weights * centred) @ data[0])

    ratios = []
    for rng in map(np.random.default_rng, range(15)):
        x, y = rng.lognormal(0, 0.75, 20), rng.normal(size=20)
        fit = bbstan.bootstrap_statistic(compute_slope, (x, y), 400, 1, vectorized=True)
        standard_error, degrees = compute_adjusted_jackknife(x, y, np.arange(20))
        ratios.append(
            np.ptp(get_limits(fit, "statistic")) / (2 * stats.t.ppf(0.975, degrees) * standard_error)
        )
    assert 0.9 < np.median(ratios) < 1.2


def compute_mean(y, weights):
    return weights @ y / weights.sum(axis=-1)


def test_statistic_interval_of_a_mean_is_the_t_interval():
    y = np.random.default_rng(4).normal(size=8)
    fit = bbstan.bootstrap_statistic(compute_mean, y, seed=1, vectorized=True)
    assert fit.calibration.standard_error[0] == pytest.approx(stats.sem(y), rel=0.01)
    assert np.ptp(get_limits(fit, "statistic")) == pytest.approx(
        2 * stats.t.ppf(0.975, 7) * stats.sem(y), rel=0.06
    )


def test_statistic_interval_of_a_proportion_stays_in_the_unit_interval():
    fit = bbstan.bootstrap_statistic(compute_mean, 1.0 * (np.arange(8) > 0), seed=1, vectorized=True)
    low, high = get_limits(fit, "statistic")
    assert 0 < low < 0.6 and 0.99 < high <= 1


def test_median_is_corrected_for_the_number_of_rows_alone():
    y = np.random.default_rng(5).normal(size=201)
    fit = bbstan.bootstrap_statistic(
        lambda y, w: np.quantile(y, 0.5, weights=w, method="inverted_cdf"), y, 200, 1
    )
    ratio = np.ptp(get_limits(fit, "statistic")) / np.ptp(get_limits(fit, "statistic", interval="percentile"))
    assert 1 < ratio < 1.05


def test_statistic_covers_a_difference_with_few_treated_clusters():
    """The percentile interval covers about 71%. The limit is three Monte Carlo errors below 95%."""

    def compute_difference(data, weights):
        return compute_mean(data[1], weights * data[0]) - compute_mean(data[1], weights * (1 - data[0]))

    covered_count = 0
    for seed in range(200):
        x, y, clusters = simulate_few_treated(seed)
        fit = bbstan.bootstrap_statistic(
            compute_difference, (x, y), 200, seed, cluster=clusters, vectorized=True
        )
        low, high = get_limits(fit, "statistic")
        covered_count += low < 1 < high
    assert covered_count >= 181


@pytest.mark.parametrize("cluster_count", [10, 45])
def test_cluster_fixed_effects_leave_the_slope_its_interval(cluster_count):
    """Each deletion leaves one intercept undetermined, which must not disturb the other columns."""
    code = """
    data { int N; int J; array[N] int g; vector[N] x; vector[N] y; }
    parameters { real b; real<lower=0> sigma; vector[J] a; }
    model { y ~ normal(a[g] + b * x, sigma); }
    """
    (x, noise), clusters = np.random.default_rng(6).normal(size=(2, 270)), np.arange(270) % cluster_count
    model = bbstan.Model(code, {"J": cluster_count, "g": clusters + 1, "x": x, "y": x + noise})
    fit = bbstan.jackknife(model, 1, draws=1000, cluster=clusters)
    within_x, within_y = (
        v - (np.bincount(clusters, v) / np.bincount(clusters))[clusters] for v in (x, x + noise)
    )
    expected = np.linalg.norm(compute_slope_changes(within_x, within_y, clusters))
    assert fit.calibrated_sd[0] == pytest.approx(expected, rel=0.25)
    assert np.ptp(get_limits(fit, "sigma")) < 0.6 and np.isnan(get_limits(fit, "a[1]")).all()


def test_arm_without_successes_gets_no_jackknife_interval():
    code = """
    data { int K; array[K] int n; array[K] int y; }
    parameters { vector<lower=0, upper=1>[K] p; }
    model { y ~ binomial(n, p); }
    """
    fit = bbstan.jackknife(bbstan.Model(code, {"n": [20, 20], "y": [0, 9]}), 1, draws=1000, unit="count")
    assert fit.immobile.tolist() == [0] and np.isnan(get_limits(fit, "p[1]")).all()


def test_strata_of_two_give_the_stratified_t_interval():
    y, strata = np.random.default_rng(7).normal(size=60), np.arange(60) // 2
    fit = bbstan.bootstrap_statistic(compute_mean, y, seed=1, strata=strata, vectorized=True)
    expected = 2 * stats.t.ppf(0.975, 30) * np.linalg.norm(y[::2] - y[1::2]) / 60
    assert np.ptp(get_limits(fit, "statistic")) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_group_sd_near_zero_does_not_disturb_the_slope(seed):
    code = """
    data { int N; int J; array[N] int g; vector[N] x; vector[N] y; }
    parameters { real b; real<lower=0> sigma; real<lower=0> tau; vector[J] a; }
    model { a ~ normal(0, tau); tau ~ normal(0, 1); y ~ normal(a[g] + b * x, sigma); }
    """
    x, noise = np.random.default_rng(seed).normal(size=(2, 200))
    model = bbstan.Model(code, {"J": 10, "g": np.arange(200) % 10 + 1, "x": x, "y": x + noise})
    fit = bbstan.jackknife(model, 1, draws=600)
    assert fit.calibrated_sd[0] < 1.5 * fit.robust_sd[0]


@pytest.mark.parametrize("seed", [25, 40, 41, 52])
def test_inflection_of_the_remaining_likelihood_does_not_withhold_a_slope(seed):
    """At these seeds one row's observed information has an eigenvalue of 1, although no row is needed for the slope."""
    x, y = np.random.default_rng(seed).normal(size=(2, 5))
    priors = "model { a ~ normal(0, 10); b ~ normal(0, 10); sigma ~ normal(0, 10);"
    fit = bbstan.bootstrap(bbstan.Model(LINEAR.replace("model {", priors), {"x": x, "y": y}), 100, seed=1)
    lower, upper = get_limits(fit, "b")
    slope = np.polyfit(x, y, 1)[0]
    deleted_slopes = slope - compute_slope_changes(x, y, np.arange(5))
    assert lower < deleted_slopes.min() < slope < deleted_slopes.max() < upper
