"""Posteriors on which plain importance sampling fails. The result must be correct, or declined."""

import numpy as np
import pytest
from known_cases import CASES, load_case_model, read_case_json
from scipy import stats

import bbstan
from bbstan.inference.multimodal import run

SCHOOLS = read_case_json("tempered/centred_schools", "data")


def assert_events(fit, case):
    for event in read_case_json(case)["events"]:
        estimate, se = fit.probability(event["column"], event["low"], event["high"])
        assert abs(estimate - event["probability"]) < 4 * se < 0.025


@pytest.mark.parametrize(("seed", "integrated"), [(1, True), (3, True), (4, False)])
def test_centred_eight_schools(seed, integrated, monkeypatch):
    if not integrated:
        monkeypatch.setattr(run, "choose_marginal_posterior", lambda model: None)
    fit = bbstan.multimodal(load_case_model("tempered/centred_schools"), seed=seed)
    assert_events(fit, "tempered/centred_schools")
    mu, tau = fit.stan_variable("mu"), fit.stan_variable("tau")
    assert [mu.mean(), mu.std(), tau.mean()] == pytest.approx([4.40, 3.32, 3.60], abs=0.2)
    assert fit.modes["mass"].tolist() == pytest.approx([1])


@pytest.mark.slow
def test_galaxies_has_six_equal_labellings():
    fit = bbstan.multimodal(load_case_model("tempered/galaxies"), seed=1)
    assert_events(fit, "tempered/galaxies")
    # The search may list a minor mode within a labelling, so the labellings are counted in the draws.
    counts = np.unique(fit.stan_variable("mu").argsort(), axis=0, return_counts=True)[1]
    tolerance = 4 * np.sqrt(5 / 36 / fit.diagnostics["ess"])
    assert (counts / len(fit)).tolist() == pytest.approx([1 / 6] * 6, abs=tolerance)
    assert fit.modes["mass"][:6].sum() > 0.95


@pytest.mark.parametrize("size", [1, 9])
def test_neals_funnel(size):
    code = (
        f"parameters {{ real v; vector[{size}] x; }} model {{ v ~ normal(0, 3); x ~ normal(0, exp(v / 2)); }}"
    )
    fit = bbstan.multimodal(bbstan.Model(code), seed=1)
    for threshold in (-6, -3, 3):
        assert fit.probability("v", high=threshold)[0] == pytest.approx(
            stats.norm.cdf(threshold / 3), abs=0.015
        )


def test_many_skewed_parameters_are_annealed():
    fit = bbstan.multimodal(
        bbstan.Model("parameters { vector<lower=0>[30] x; } model { x ~ exponential(1); }"), seed=1
    )
    assert fit.diagnostics["temperatures"] > 0
    assert np.abs(fit.values.mean(axis=0) - 1).max() < 4.5 / fit.diagnostics["ess"] ** 0.5
    assert np.mean(fit.values < 0.1) == pytest.approx(stats.expon.cdf(0.1), abs=0.005)


@pytest.mark.parametrize("seed", [1, 2])
def test_mass_near_a_zero_scale_follows_a_prior_that_is_singular_there(seed):
    code = (CASES / "tempered/centred_schools/model.stan").read_text()
    model = bbstan.Model(code.replace("cauchy(0, 5)", "gamma(0.6, 0.1)"), SCHOOLS)
    log_taus, y, variances = np.arange(-40, 6, 0.05), SCHOOLS["y"], np.square(SCHOOLS["se"])
    masses = np.exp(0.6 * log_taus - 0.1 * np.exp(log_taus)) * [
        stats.multivariate_normal.pdf(y, cov=25 + np.diag(variances + np.exp(2 * value)))
        for value in log_taus
    ]
    expected = masses[log_taus < -7.025].sum() / masses.sum()
    estimate, error = bbstan.multimodal(model, seed=seed).probability("tau", high=np.exp(-7.025))
    assert abs(estimate - expected) < 4 * error < expected


def test_funnel_with_slowly_decaying_mass_is_declined():
    """Near zero the mass below tau falls only as tau ** 0.2, so a few percent lies below 1e-7."""
    code = (
        (CASES / "tempered/centred_schools/model.stan")
        .read_text()
        .replace("cauchy(0, 5)", "gamma(0.2, 0.05)")
    )
    fit = bbstan.multimodal(bbstan.Model(code, SCHOOLS), seed=1)
    assert not fit.reliable


@pytest.mark.slow
def test_isolated_component_deep_in_a_funnel_does_not_hide_missing_mass():
    """The optimiser's peak, near s = 1e-15, fills the densest 0.03% of a sample that lacks 4% of the mass."""
    code = """parameters { real<lower=0> s; vector[4] x; }
    model { s ~ gamma(0.2, 0.05); x ~ normal(0, s); x ~ normal(1, 5); }"""
    fit, s = bbstan.multimodal(bbstan.Model(code), seed=2), np.exp(np.linspace(-200, 8, 20_001))
    density = s**0.2 * np.exp(-0.05 * s) * stats.norm.pdf(1, 0, np.hypot(5, s)) ** 4
    expected = density[s <= 1e-4].sum() / density.sum()
    assert not fit.reliable or fit.probability("s", high=1e-4)[0] == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_component_that_collapses_on_tied_points_is_declined():
    """The posterior is improper, since four equal values make the density grow as sigma ** -4."""
    code = """data { vector[12] y; } parameters { real mu; real<lower=0> sigma; }
    model {
      mu ~ normal(0, 5); sigma ~ normal(0, 3);
      for (n in 1:12) target += log_mix(0.5, normal_lpdf(y[n] | 0, 2), normal_lpdf(y[n] | mu, sigma));
    }"""
    y = [-2.3, -1.1, -0.4, 0.2, 0.7, 1.6, 2.4, 3.1, 1, 1, 1, 1]
    fit = bbstan.multimodal(bbstan.Model(code, {"y": y}), seed=1)
    assert not fit.reliable
    assert "sigma" in fit.failure.details["advice"]


def test_mass_that_extends_to_overflow_is_declined():
    code = """parameters { real<lower=0> s; }
    model { target += log_sum_exp(lognormal_lpdf(s | 0, 1), -log1p(s) - 6); }"""
    assert not bbstan.multimodal(bbstan.Model(code), seed=1).reliable


def test_underflowing_normalizer_holds_no_mass():
    code = """data { int N; vector[N] y; } parameters { real mu; }
              model { y ~ normal(mu, 1); target += -N * log(Phi(mu + 9)); }"""
    y = np.random.default_rng(1).normal(size=60)
    fit = bbstan.multimodal(bbstan.Model(code, {"y": y}), seed=1)
    # The truncation is so far out that mu has the untruncated posterior, which is centred on the mean.
    assert fit.reliable and fit.stan_variable("mu").mean() == pytest.approx(y.mean(), abs=0.01)
