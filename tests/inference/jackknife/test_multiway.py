"""Crossed effects and two-way clusters, against deletions that are solved with dense linear algebra."""

import numpy as np
import pandas as pd
import pytest
from known_cases import CASES
from typer.testing import CliRunner

import bbstan
from bbstan.cli import app
from bbstan.errors import ArgumentError, ConvergenceError
from bbstan.inference.comparison.error_bars import check_error_bars

FLAT = """data { int N; vector[N] x; vector[N] y; } parameters { real a; real b; real<lower=0> sigma; }
          model { y ~ normal(a + b * x, sigma); }
          generated quantities { real y_mean = mean(y); real y_new = normal_rng(a, sigma); }"""
CROSSED = """
data { int N; int S; int I; array[N] int subject; array[N] int item; vector[N] x; vector[N] y; }
parameters { real a; real b; real<lower=0> sigma; real<lower=0> tau; real<lower=0> omega; vector[S] u; vector[I] v; }
model { u ~ normal(0, tau); v ~ normal(0, omega); y ~ normal(a + b * x + u[subject] + v[item], sigma); }
"""


def simulate_table(subject_count=14, item_count=12, seed=1):
    """Return an incomplete crossed design, in which the slope varies by subject and by item."""
    rng = np.random.default_rng(seed)
    cells = np.flatnonzero(rng.random(subject_count * item_count) < 0.85)
    (subject, item), x = np.divmod(cells, item_count), rng.normal(size=len(cells))
    intercepts, slopes = (
        rng.normal(size=(2, subject_count))[:, subject] + rng.normal(size=(2, item_count))[:, item]
    )
    y = intercepts + 0.6 * slopes * x + rng.normal(size=len(x))
    return pd.DataFrame({"subject": subject + 1, "item": item + 1, "x": x, "y": y})


def create_crossed_model(table, code=CROSSED):
    return bbstan.Model(code, {"S": table["subject"].max(), "I": table["item"].max(), **table})


def compute_two_way_sd(terms, table):
    """Return Cameron, Gelbach and Miller's standard error for an estimate whose error is the sum of `terms`."""
    first, second, cells = (
        np.square(pd.Series(terms).groupby([table[name] for name in names]).sum()).sum()
        for names in (["subject"], ["item"], ["subject", "item"])
    )
    return np.sqrt(max(first + second - cells, first, second))


def compute_deletion_changes(fit, table, factor):
    """Return (a, b) minus their values without each level, by generalised least squares at the fitted scales."""
    sigma, tau, omega = (fit.stan_variable(name).mean() for name in ("sigma", "tau", "omega"))

    def solve_coefficients(rows):
        is_same = [np.equal.outer(*[rows[name].to_numpy()] * 2) for name in ("subject", "item")]
        covariance = sigma**2 * np.eye(len(rows)) + tau**2 * is_same[0] + omega**2 * is_same[1]
        predictors = np.column_stack([np.ones(len(rows)), rows["x"]])
        whitened = np.linalg.solve(covariance, predictors)
        return np.linalg.solve(whitened.T @ predictors, whitened.T @ rows["y"])

    deleted = [solve_coefficients(table[table[factor] != level]) for level in np.unique(table[factor])]
    return solve_coefficients(table) - np.array(deleted)


@pytest.fixture(scope="module")
def crossed_fit():
    return bbstan.jackknife(create_crossed_model(simulate_table()), seed=1, draws=2000)


def test_influence_is_the_change_when_a_level_is_deleted(crossed_fit):
    for index, column in enumerate("ab"):
        influences = crossed_fit.influence(column)
        for factor in ("subject", "item"):
            expected = compute_deletion_changes(crossed_fit, simulate_table(), factor)[:, index]
            np.testing.assert_allclose(
                influences[factor].sort_index(), expected, atol=0.1 * np.abs(expected).max()
            )
    assert set(influences.plot(30).data["unit"]) >= {"subject 14", "item 1"}


def test_crossed_intercept_varies_with_both_factors(crossed_fit):
    changes = [
        compute_deletion_changes(crossed_fit, simulate_table(), name)[:, 0] for name in ("subject", "item")
    ]
    expected = np.sqrt(sum((len(part) - 1) * part.var() for part in changes))
    assert crossed_fit.calibrated_sd[0] == pytest.approx(expected, rel=0.08)
    assert 10 < crossed_fit.effective_degrees_of_freedom[0] < 13
    assert np.isfinite(crossed_fit.summary().to_numpy()).all() and not crossed_fit.limitations


def test_named_clusters_agree_with_the_detected_factors(crossed_fit):
    named = bbstan.jackknife(crossed_fit.model, seed=1, fit=crossed_fit, cluster=["subject", "item"])
    np.testing.assert_allclose(named.robust_sd, crossed_fit.robust_sd, rtol=0.01)


@pytest.mark.parametrize(
    ("case", "expected"), [("jackknife_crossed", 0.144), ("compare_trusts_crossed", 0.059)]
)
def test_omitted_slopes_make_the_posterior_overconfident(case, expected):
    """`expected` is the sd of b over simulated data sets, or in closed form."""
    directory = CASES / "intervals" / case
    fit = bbstan.jackknife(
        bbstan.Model(directory / "model.stan", next(directory.glob("data.*"))), seed=1, draws=1000
    )
    assert fit.summary("b")["robust_sd"].iloc[0] == pytest.approx(expected, rel=0.12)
    assert check_error_bars(fit, None).table["overconfident"].tolist() == [False, True, False, False, False]


def test_two_way_clusters_match_the_sandwich(tmp_path):
    table = simulate_table(90, 8)
    fit = bbstan.jackknife(bbstan.Model(FLAT, table), seed=1, cluster=["subject", "item"])
    predictors = np.column_stack([np.ones(len(table)), table["x"]])
    weights, y = np.linalg.pinv(predictors), table["y"].to_numpy()
    terms = [*(weights * (y - predictors @ weights @ y)), (y - y.mean()) / len(y)]
    expected = [compute_two_way_sd(row, table) for row in terms]
    np.testing.assert_allclose(fit.summary(["a", "b", "y_mean"])["robust_sd"], expected, rtol=0.05)
    expected_new = np.hypot(fit.stan_variable("sigma").mean(), expected[0])
    assert fit.summary("y_new")["robust_sd"].iloc[0] == pytest.approx(expected_new, rel=0.05)

    fit.save(tmp_path / "fit.bbstan")
    loaded = bbstan.load(tmp_path / "fit.bbstan")
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
    np.testing.assert_allclose(loaded.influence("b"), fit.influence("b"), rtol=1e-6)


def test_label_arrays_and_nested_factors_give_the_same_errors(tmp_path):
    table = simulate_table()
    model, names = bbstan.Model(FLAT, table), ["subject", "item"]
    run = bbstan.sample(model, 1000, seed=1)
    expected = bbstan.jackknife(model, seed=1, fit=run, cluster=names).robust_sd
    arrays = [table[name].to_numpy() for name in names]
    for cluster in (table[names], arrays, [*arrays, np.arange(len(table))]):
        fit = bbstan.jackknife(model, seed=1, fit=run, cluster=cluster)
        np.testing.assert_allclose(fit.robust_sd, expected)
    fit.save(tmp_path / "fit.bbstan")
    np.testing.assert_allclose(bbstan.load(tmp_path / "fit.bbstan").influence("b"), fit.influence("b"))


def test_a_second_factor_may_split_the_groups_of_a_multilevel_program():
    table = simulate_table()
    code = CROSSED.replace(" real<lower=0> omega;", "").replace(" vector[I] v;", "")
    model = create_crossed_model(table, code.replace(" v ~ normal(0, omega);", "").replace(" + v[item]", ""))
    fit = bbstan.jackknife(model, seed=1, draws=1000, cluster=["subject", "item"])
    expected = compute_two_way_sd((table["y"] - table["y"].mean()) / len(table), table)
    assert fit.summary("a")["robust_sd"].iloc[0] == pytest.approx(expected, rel=0.15)
    for method in (bbstan.bootstrap, bbstan.bagged):
        with pytest.raises(ArgumentError, match="cluster has 2 factors"):
            method(model, cluster=["subject", "item"])


def test_a_coefficient_of_one_level_gets_no_interval():
    table = simulate_table().assign(x=lambda rows: 1.0 * (rows["subject"] == 3))
    fit = bbstan.jackknife(create_crossed_model(table), seed=1, draws=1000)
    assert fit.find_diagnostic("interval.single_unit").details["columns"] == ["b"]


def test_sum_to_zero_effects_are_deleted_by_level(crossed_fit):
    code = CROSSED.replace("vector[S] u; vector[I] v", "sum_to_zero_vector[S] u; sum_to_zero_vector[I] v")
    fit = bbstan.jackknife(create_crossed_model(simulate_table(), code), seed=1, draws=1000)
    assert fit.calibrated_sd[1] == pytest.approx(crossed_fit.calibrated_sd[1], rel=0.1)
    # The intercept is the mean of these levels, so that new levels do not add to its error.
    assert fit.robust_sd[0] < 2 * fit.values[:, 0].std() and not fit.limitations


def test_an_unconstrained_log_scale_is_treated_as_a_scale(crossed_fit):
    code = CROSSED.replace("real<lower=0> tau", "real log_tau")
    code = code.replace("u ~ normal(0, tau)", "target += log_tau; u ~ normal(0, exp(log_tau))")
    fit = bbstan.jackknife(create_crossed_model(simulate_table(), code), seed=1, draws=2000)
    expected = crossed_fit.calibrated_sd[3] / crossed_fit.stan_variable("tau").mean()
    assert fit.calibrated_sd[3] == pytest.approx(expected, rel=0.25)


def test_shared_coefficients_get_the_sandwich_plus_the_smoothing_variance():
    rng = np.random.default_rng(2)
    basis = rng.normal(size=(400, 6)) * [0.03, 0.1, 0.3, 1, 1, 1]
    y = basis @ rng.normal(size=6) + 1.5 * np.abs(basis[:, 5]) * rng.normal(size=400)
    code = """data { int N; matrix[N, 6] B; vector[N] y; } parameters { real<lower=0> tau; vector[6] z; }
              transformed parameters { vector[6] f = tau * z; }
              model { tau ~ normal(1, 0.2); z ~ std_normal(); y ~ normal(B * f, 1); }"""
    fit = bbstan.jackknife(bbstan.Model(code, {"B": basis, "y": y}), seed=1)
    penalty = np.eye(6) / fit.stan_variable("tau").mean() ** 2
    bread = np.linalg.inv(basis.T @ basis + penalty)
    scores = basis * (y - basis @ bread @ basis.T @ y)[:, None]
    expected = np.sqrt(np.diag(bread @ (scores.T @ scores + penalty) @ bread))
    np.testing.assert_allclose(fit.summary("f")["robust_sd"], expected, rtol=0.1)
    assert fit.find_diagnostic("jackknife.shared_effects")


def test_cluster_may_be_repeated_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.stan").write_text(FLAT)
    simulate_table().replace({"item": {1: "first"}}).to_csv("data.csv", index=False)
    command = "jackknife model.stan data.csv --cluster subject --cluster item --draws 400 --seed 1"
    output = CliRunner().invoke(app, command.split(), catch_exceptions=False).stdout
    assert "14 levels of subject and of the 12 levels of item" in output


def test_failed_deletions_give_no_interval(crossed_fit, monkeypatch):
    def raise_failure(*_arguments):
        raise ConvergenceError("no mode")

    monkeypatch.setattr("bbstan.inference.jackknife.profile.find_conditional_modes", raise_failure)
    fit = bbstan.jackknife(crossed_fit.model, seed=1, fit=crossed_fit)
    assert fit.summary().filter(like="robust").isna().all(axis=None) and "no mode" in repr(fit)
    assert check_error_bars(fit, None).diagnostic.code == "error_bars.unchecked"
