"""Hierarchies with no funnel get NUTS, under a metric from the transport sampler's draws."""

import numpy as np
from arviz_stats.base import array_stats
from hierarchies import build_binary_groups
from scipy import integrate, stats

import bbstan

POISSON_RATES = """data { int J; array[J] int y; } parameters { real<lower=0> shape; vector<lower=0>[J] rate; }
                   model { shape ~ exponential(0.2); rate ~ gamma(shape, shape / 12); y ~ poisson(rate); }"""
COUNTS = np.array([3, 25, 9, 2, 41, 14, 6, 19, 1, 11])


def assert_shape_quantiles(fit, counts):
    shapes = np.linspace(0.01, 30, 6000)
    likelihoods = stats.nbinom.pmf(counts[:, None], shapes, shapes / (shapes + 12)).prod(axis=0)
    cdf = integrate.cumulative_trapezoid(likelihoods * np.exp(-0.2 * shapes), shapes, initial=0)
    for probability in (0.01, 0.1, 0.5, 0.9, 0.99):
        is_below = 1.0 * (fit.by_chain()[..., 0] < np.interp(probability, cdf / cdf[-1], shapes))
        error = np.sqrt(probability * (1 - probability) / array_stats.ess(is_below, method="mean"))
        assert abs(is_below.mean() - probability) < 4 * error


def test_rates_without_a_funnel_get_nuts_and_match_quadrature():
    fit = bbstan.sample(bbstan.Model(POISSON_RATES, {"y": COUNTS}), seed=1)
    assert (fit.sampler, fit.adaptation, fit.problems) == ("nuts", "transport", [])
    assert_shape_quantiles(fit, COUNTS)


def test_small_centred_funnel_keeps_the_transport_sampler():
    model, _ = build_binary_groups("centred", 10)
    assert {bbstan.sample(model, seed=seed).sampler for seed in range(5)} == {"transport"}


def test_many_well_identified_groups_get_nuts_and_match_quadrature():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(1.5, 12 / 1.5, 80))
    fit = bbstan.sample(bbstan.Model(POISSON_RATES, {"y": counts}), seed=1)
    assert (fit.sampler, fit.adaptation, fit.problems) == ("nuts", "transport", [])
    assert_shape_quantiles(fit, counts)


def test_kinked_likelihood_with_informative_groups_gets_nuts_and_not_the_flow_sampler():
    code = """data { array[12] vector[8] y; } parameters { real<lower=0> tau; vector[12] u; }
              model { tau ~ normal(0, 3); u ~ normal(0, tau); for (j in 1:12) y[j] ~ double_exponential(u[j], 0.5); }"""
    rng, effects, taus = np.random.default_rng(0), np.linspace(-8, 8, 1601), np.linspace(0.3, 8, 500)
    y = 2 * rng.normal(size=(12, 1)) + 0.5 * rng.laplace(size=(12, 8))
    fit = bbstan.sample(bbstan.Model(code, {"y": y}), seed=1)
    assert (fit.sampler, fit.problems) == ("nuts", [])
    likelihoods = stats.laplace.pdf(y[..., None], effects, 0.5).prod(axis=1)
    masses = (likelihoods @ stats.norm.pdf(effects[:, None], 0, taus)).prod(axis=0) * stats.norm.pdf(
        taus, 0, 3
    )
    draws = fit.by_chain()[..., 0]
    assert abs(draws.mean() - np.average(taus, weights=masses)) < 4 * array_stats.mcse(draws)
