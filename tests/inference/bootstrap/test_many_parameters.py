"""Past 200 parameters the optimiser takes one Hessian, and no draw gets its own."""

import numpy as np
import pytest

import bbstan

GROUP = np.repeat(np.arange(300), 6)
Y = np.random.default_rng(0).normal(GROUP % 7)
MEANS = """data { int N; array[N] int g; vector[N] y; } parameters { vector[300] mu; real<lower=0> s; }
           model { y ~ normal(mu[g], s); }"""


@pytest.mark.parametrize("kind", ["dirichlet", "multinomial"])
def test_three_hundred_means(kind):
    fit = bbstan.bootstrap(bbstan.Model(MEANS, {"g": GROUP + 1, "y": Y}), 24, seed=1, weights=kind)
    weights = fit.weights().reshape(24, 300, 6)
    empty = (weights.sum(axis=2) == 0).any(axis=1)
    np.testing.assert_array_equal(fit.failed, empty)
    assert empty.any() == (kind == "multinomial")
    exact = (weights * Y.reshape(300, 6))[~empty].sum(axis=2) / weights[~empty].sum(axis=2)
    np.testing.assert_allclose(fit.stan_variable("mu")[~empty], exact, atol=0.01 / 6**0.5)


def test_flat_direction_is_detected_among_300_parameters():
    code = MEANS.replace("real<lower=0> s;", "real a;").replace("mu[g], s", "a + mu[g], 1")
    with pytest.raises(bbstan.BBStanError, match="flat ridge"):
        bbstan.bootstrap(bbstan.Model(code, {"g": GROUP + 1, "y": Y}), 5, seed=1)
