"""Centred effects whose scale is far below its posterior mode, against the closed-form marginal density."""

import numpy as np
import pytest
from scipy import optimize, stats

import bbstan
from bbstan.model.marginal.effects import build_marginal_model
from bbstan.numerics.optimization.diagnosis import UnboundedDensityError

PROGRAM = """
data { int J; vector[J] y; vector[J] se; }
parameters { real<lower=0> tau; vector[J] u; }
model { tau ~ PRIOR; u ~ normal(5, tau); y ~ normal(u, se); }
"""
Y, SE = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18])


def make_model(prior, y=Y, se=SE):
    return bbstan.Model(PROGRAM.replace("PRIOR", prior), {"y": y, "se": se})


def compute_log_likelihoods(log_taus, y=Y, se=SE):
    return stats.norm.logpdf(y, 5, np.hypot(se, np.exp(log_taus)[..., None]))


@pytest.mark.parametrize(
    ("prior", "distribution"),
    [
        ("gamma(0.2, 0.1)", stats.gamma(0.2, scale=10)),
        ("lognormal(0, 3)", stats.lognorm(3)),
        ("inv_gamma(0.01, 1e-5)", stats.invgamma(0.01, scale=1e-5)),
    ],
)
def test_density_and_gradient_follow_the_prior_towards_zero(prior, distribution):
    weights = np.random.default_rng(1).exponential(size=len(Y) + 1)

    def compute_expected(log_taus):
        log_priors = distribution.logpdf(np.exp(log_taus))
        return compute_log_likelihoods(log_taus) @ weights[:-1] + weights[-1] * log_priors + log_taus

    log_taus = np.array([1.0, -5, -10, -15, -19])
    density = build_marginal_model(make_model(prior)).build_marginal_density(weigh_prior=True)
    values, gradients = density.evaluate(log_taus[:, None], weights)
    expected = compute_expected(log_taus)
    assert values - values[0] == pytest.approx(expected - expected[0], abs=1e-4)
    slopes = (compute_expected(log_taus + 1e-4) - compute_expected(log_taus - 1e-4)) / 2e-4
    assert gradients[:, 0] == pytest.approx(slopes, rel=1e-4, abs=1e-4)


def test_bootstrap_finds_the_mode_of_a_prior_that_vanishes_at_zero():
    fit = bbstan.bootstrap(make_model("lognormal(0, 3)"), draws=20, seed=1)
    assert np.log(fit.stan_variable("tau")) == pytest.approx(-9, abs=0.01)


def test_bootstrap_refuses_a_prior_that_is_infinite_at_zero():
    with pytest.raises(UnboundedDensityError, match="tau goes to 0"):
        bbstan.bootstrap(make_model("gamma(0.2, 0.1)"), draws=20, seed=1)


def test_optimum_without_an_outlier_that_sets_the_scale():
    """The last group has almost no data, so its effect's sd is proportional to tau at every value."""
    rng = np.random.default_rng(1)
    y, se = np.append(3e4, rng.normal(5, 2, 19)), np.append(np.ones(19), 1e5)
    weights = np.ones((2, 20))
    weights[0, 0] = 0
    expected = optimize.minimize_scalar(
        lambda log_tau: -compute_log_likelihoods(np.array(log_tau), y, se) @ weights[0], (0, 1)
    ).x
    fit = bbstan.bootstrap(make_model("normal(0, 1e5)", y, se), weights=weights, seed=1)
    assert np.log(fit.stan_variable("tau")[0]) == pytest.approx(expected, abs=0.005)
