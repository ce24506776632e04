"""Groups with the same data share one integral. The references are sums over a grid for every group."""

import numpy as np
import pytest
from scipy import special

import bbstan
from bbstan.model.marginal.effects import build_marginal_model

GRID = np.linspace(-7, 7, 71)
GROUP_COUNT = 300
SINGLE_EFFECT = """
data {{ int J; array[J] int k; vector[J] x; }}
parameters {{ real mu; real<lower=0> tau; {} }}
model {{ {} }}
"""


def assert_density_matches(model, class_count, compute_log_likelihoods):
    """Compare each group's integral, up to its constant, and the gradient under random weights. The prior is flat."""
    density = build_marginal_model(model, None, False).build_marginal_density(jacobian=False)
    assert density.integrator.joint.tree.group_count == class_count
    weights = np.random.default_rng(1).exponential(size=GROUP_COUNT)
    point, steps = density.centre + density.scale.sum(axis=1) / 2, 1e-4 * density.scale.T
    expected = [
        weights @ (compute_log_likelihoods(point + step) - compute_log_likelihoods(point - step)) / 2e-4
        for step in steps
    ]
    assert density.evaluate(point[None], weights)[1][0] @ density.scale == pytest.approx(expected, abs=0.01)
    moved, centre = density.compute_log_likelihoods(np.array([point, density.centre]), weights)
    expected = compute_log_likelihoods(point) - compute_log_likelihoods(density.centre)
    assert moved - centre == pytest.approx(expected, abs=2e-3)


def integrate_binomials(k, trials, log_odds):
    """`log_odds` has a column for each point of `GRID`."""
    terms = k[:, None] * log_odds - trials * np.logaddexp(0, log_odds)
    return special.logsumexp(terms - GRID**2 / 2, axis=1)


def simulate_counts():
    rng = np.random.default_rng(0)
    return rng.binomial(5, special.expit(rng.normal(size=GROUP_COUNT)))


@pytest.mark.parametrize(
    "parts",
    [
        ("vector[J] z;", "z ~ std_normal(); k ~ binomial_logit(5, x + mu + tau * z);"),
        (
            "vector<offset=mu, multiplier=tau>[J] u;",
            "u ~ normal(mu, tau); for (j in 1:J) k[j] ~ binomial_logit(5, x[j] + u[j]);",
        ),
        (
            "vector[J] u;",
            "target += -size(u) * log(tau) - 0.5 * dot_self((u - mu) / tau); k ~ binomial_logit(5, x + u);",
        ),
    ],
)
def test_only_groups_with_equal_data_are_merged(parts):
    k, x = simulate_counts(), np.zeros(GROUP_COUNT)
    x[[3, 40]] = 1e-6, 0.5
    model = bbstan.Model(SINGLE_EFFECT.format(*parts), {"k": k, "x": x})
    assert_density_matches(
        model,
        len(set(zip(k, x, strict=True))),
        lambda p: integrate_binomials(k, 5, x[:, None] + p[0] + np.exp(p[1]) * GRID),
    )


def test_duplicates_with_a_matrix_of_effects():
    k = np.array([simulate_counts(), simulate_counts()[::-1] // 2])
    text = """
    data { int J; array[2, J] int k; }
    parameters { matrix[2, J] z; real mu; real<lower=0> tau; }
    model {
        to_vector(z) ~ std_normal();
        for (j in 1:J) target += binomial_logit_lpmf(k[:, j] | 5, mu + tau * [z[1, j], z[1, j] + z[2, j]]');
    }
    """

    def compute_log_likelihoods(p):
        first = p[0] + np.exp(p[1]) * GRID
        second = np.array([integrate_binomials(k[1], 5, value + np.exp(p[1]) * GRID) for value in first]).T
        terms = k[0][:, None] * first - 5 * np.logaddexp(0, first)
        return special.logsumexp(terms + second - GRID**2 / 2, axis=1)

    model = bbstan.Model(text, {"J": GROUP_COUNT, "k": k})
    assert_density_matches(model, np.unique(k, axis=1).shape[1], compute_log_likelihoods)


def test_duplicates_get_independent_draws_of_their_own_effects():
    k, parts = simulate_counts(), ("vector[J] u;", "u ~ normal(mu, tau); k ~ binomial_logit(5, u);")
    model = bbstan.Model(SINGLE_EFFECT.format(*parts), {"k": k, "x": np.zeros(GROUP_COUNT)})
    fit = bbstan.bootstrap(model, weights=np.ones((400, GROUP_COUNT)), seed=1)
    effects, values = fit.stan_variable("u"), fit.values[0, 0] + fit.values[0, 1] * GRID
    masses = special.softmax(k[:, None] * values - 5 * np.logaddexp(0, values) - GRID**2 / 2, axis=1)
    means = masses @ values
    standardized = (effects - means) / np.sqrt(masses @ values**2 - means**2)
    # Each is 4.5 Monte Carlo standard errors.
    assert np.abs(standardized.mean(axis=0)).max() < 4.5 / np.sqrt(400)
    assert np.abs(np.corrcoef(standardized.T) - np.eye(GROUP_COUNT)).max() < 4.5 / np.sqrt(400)
