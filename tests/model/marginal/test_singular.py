"""Covariances whose optimum is singular, which is common where the data show little spread in the slopes."""

import numpy as np
import pytest
from scipy import optimize

import bbstan

J, ROWS = 40, 5
PROGRAM = """
data { int N; int J; array[N] int g; matrix[N, 2] X; vector[N] y; }
parameters { real<lower=0> sigma; vector<lower=0>[2] tau; cholesky_factor_corr[2] L; matrix[2, J] z; }
transformed parameters { matrix[2, 2] root = diag_pre_multiply(tau, L); }
model { to_vector(z) ~ std_normal(); y ~ normal(rows_dot_product(transpose(root * z)[g], X), sigma); }
"""


@pytest.mark.parametrize("sds", [(0, 0), (1, 0), (0, 0.6)])
def test_each_draw_is_the_global_optimum(sds):
    rng = np.random.default_rng(1)
    X = np.stack([np.ones((J, ROWS)), rng.normal(size=(J, ROWS))], axis=2)
    y = (X * rng.normal(scale=sds, size=(J, 1, 2))).sum(axis=2) + rng.normal(size=(J, ROWS))
    data = {
        "N": y.size,
        "J": J,
        "g": np.repeat(np.arange(J), ROWS) + 1,
        "X": X.reshape(-1, 2),
        "y": y.ravel(),
    }
    weights = rng.exponential(size=(20, J))
    fit = bbstan.bootstrap(bbstan.Model(PROGRAM, data), weights=weights, seed=1)
    assert fit.on_bound.any() and not fit.failed.any()

    def compute_loss(values, draw_weights):
        loadings = X @ [[values[1], 0], values[2:]]
        covariances = loadings @ loadings.swapaxes(1, 2) + values[0] ** 2 * np.eye(ROWS)
        squares = (y * np.linalg.solve(covariances, y[..., None])[..., 0]).sum(axis=1)
        return draw_weights @ (np.linalg.slogdet(covariances)[1] + squares) / 2

    for draw_weights, sigma, root in zip(
        weights, fit.stan_variable("sigma"), fit.stan_variable("root"), strict=True
    ):
        estimate = np.append(sigma, root[np.tril_indices(2)])
        assert (
            compute_loss(estimate, draw_weights)
            < optimize.minimize(compute_loss, estimate + np.array([0, 0.2, 0, 0.2]), args=(draw_weights,)).fun
            + 5e-4
        )
