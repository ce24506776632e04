"""Results that use a coarse quadrature rule, against finer integrals."""

import numpy as np
import pytest
from scipy import optimize, special

import bbstan

PROGRAM = """
data { int J; int K; array[J * K] int y; array[J * K] int group; matrix[J * K, 40] X; }
parameters { real<lower=0> tau; vector[40] b; vector[J] z; }
model { b ~ normal(0, 0.05); z ~ std_normal(); y ~ bernoulli_logit(X * b + tau * z[group]); }
"""


def test_bias_of_a_scale_is_that_of_exact_deletions():
    """With over 40 parameters every deletion is refitted, so an error that the refits share is multiplied by J."""
    J, K, rng = 60, 10, np.random.default_rng(1)
    X, nodes = rng.normal(size=(J, K, 40)), np.linspace(-6, 6, 61)
    y = rng.binomial(1, special.expit(rng.normal(0, 1.5, (J, 1))), (J, K))

    def compute_loss(values, weights):
        log_odds = (X @ values[1:])[..., None] + values[0] * nodes
        terms = (y[..., None] * log_odds - np.logaddexp(0, log_odds)).sum(axis=1) - nodes**2 / 2
        shares = weights[:, None, None] * special.softmax(terms, axis=1)[:, None]
        residuals = shares * (y[..., None] - special.expit(log_odds))
        gradient = np.append(
            (residuals @ nodes).sum(), np.einsum("jkn,jkp->p", residuals, X) - 400 * values[1:]
        )
        return 200 * values[1:] @ values[1:] - weights @ special.logsumexp(terms, axis=1), -gradient

    scales = np.append(0.3, np.full(40, 0.05))

    def find_tau(weights):
        def compute_scaled_loss(steps):
            loss, gradient = compute_loss(steps * scales, weights)
            return loss, gradient * scales

        return 0.3 * optimize.minimize(compute_scaled_loss, 6 * np.eye(41)[0], jac=True).x[0]

    changes = np.array([find_tau(weights) for weights in 1 - np.eye(J)]) - find_tau(np.ones(J))
    data = {"J": J, "K": K, "y": y.ravel(), "group": np.repeat(np.arange(J), K) + 1, "X": X.reshape(-1, 40)}
    calibration = bbstan.bootstrap(bbstan.Model(PROGRAM, data), draws=20, seed=1).calibration
    standard_error = np.linalg.norm(changes)
    assert calibration.bias[0] == pytest.approx(changes.sum() * (1 - 1 / J), abs=0.1 * standard_error)
