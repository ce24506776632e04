"""Optima of nonsmooth densities, against sorting, and linear and quadratic programming."""

import numpy as np
import pytest
from known_cases import load_case_model
from scipy.optimize import linprog, lsq_linear

import bbstan

DATA = "data { int N; int K; matrix[N, K] X; vector[N] y; }"
MEDIAN = """data { int N; vector[N] y; } parameters { real mu; real<lower=0> s; }
            model { y ~ double_exponential(mu, s); }"""


def simulate_regression(rows, columns):
    rng = np.random.default_rng(rows + columns)
    x = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    return x, x @ (rng.random(columns) * (np.arange(columns) % 3 == 0)) + rng.normal(size=rows)


def assert_close(draws, exact):
    sds = exact.std(axis=0)
    assert (np.abs(draws - exact) / np.maximum(sds, 0.3 * sds.mean())).max() < 0.01


def compute_median_range(weights, y):
    """The ends of each draw's interval of medians, which are the same unless the weights split exactly."""
    below, half = weights[:, np.argsort(y)].cumsum(axis=1), weights.sum(axis=1, keepdims=True) / 2
    return np.sort(y)[(below < half).sum(axis=1)], np.sort(y)[(below <= half).sum(axis=1)]


def test_the_median_case():
    model = load_case_model("faults/median")
    fit = bbstan.bootstrap(model, seed=1)
    assert_close(fit.stan_variable("mu"), compute_median_range(fit.weights(), model.data["y"])[0])


@pytest.mark.parametrize("rows", [8, 31, 3000])
@pytest.mark.parametrize("weights", ["dirichlet", "multinomial"])
def test_laplace_errors_give_weighted_medians(rows, weights):
    y = np.random.default_rng(1).normal(500, 20, size=rows)
    fit = bbstan.bootstrap(bbstan.Model(MEDIAN, {"y": y}), 100, seed=1, weights=weights)
    (low, high), mu = compute_median_range(fit.weights(), y), fit.stan_variable("mu")
    assert np.abs(mu - mu.clip(low, high)).max() < 0.01 * low.std()
    assert_close(fit.stan_variable("s"), (fit.weights() * np.abs(y - low[:, None])).mean(axis=1))


@pytest.mark.parametrize("weights", ["dirichlet", "multinomial"])
def test_medians_that_are_far_apart_for_the_models_scale(weights):
    y = 1000 * np.random.default_rng(1).normal(size=60)
    code = "data { vector[60] y; } parameters { real mu; } model { y ~ double_exponential(mu, 1); }"
    fit = bbstan.bootstrap(bbstan.Model(code, {"y": y}), 100, seed=1, weights=weights)
    (low, high), mu = compute_median_range(fit.weights(), y), fit.stan_variable("mu")
    assert np.abs(mu - mu.clip(low, high)).max() < 0.01


def solve_quantile_regression(x, y, weights, level, bounds):
    rows, columns = x.shape
    costs = np.concatenate([np.zeros(columns), level * weights, (1 - level) * weights])
    system = np.hstack([x, np.eye(rows), -np.eye(rows)])
    return linprog(costs, A_eq=system, b_eq=y, bounds=[bounds] * columns + [(0, None)] * 2 * rows).x[:columns]


@pytest.mark.parametrize(
    ("declared", "bounds", "columns"), [("vector", (None, None), 8), ("vector<lower=0>", (0, None), 4)]
)
def test_quantile_regression_matches_its_linear_programme(declared, bounds, columns):
    x, y = simulate_regression(90, columns)
    code = f"""{DATA} parameters {{ {declared}[K] b; real<lower=0> s; }}
               model {{ y ~ skew_double_exponential(X * b, s, 0.8); }}"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"X": x, "y": y}), 120, seed=1)
    weights, actual = fit.weights(), fit.stan_variable("b")
    expected = np.array([solve_quantile_regression(x, y, row, 0.8, bounds) for row in weights])
    assert_close(actual, expected)


def solve_lasso(x, y, weights, rate):
    """By the dual problem, in which the correlation of each column with the residuals is within the rate."""
    whitener = np.linalg.inv(np.linalg.cholesky(x.T @ (x * weights[:, None])))
    dual = lsq_linear(whitener, whitener @ x.T @ (weights * y), (-rate, rate), method="bvls", tol=1e-14)
    return np.where(dual.active_mask == 0, 0, -whitener.T @ dual.fun)


@pytest.mark.parametrize(("rows", "columns", "rate"), [(40, 3, 10), (40, 3, 200), (400, 2, 1), (100, 40, 15)])
def test_a_lasso_matches_its_quadratic_programme(rows, columns, rate):
    x, y = simulate_regression(rows, columns)
    code = f"""{DATA} parameters {{ vector[K] b; }}
               model {{ b ~ double_exponential(0, 1.0 / {rate}); y ~ normal(X * b, 1); }}"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"X": x, "y": y}), 40, seed=1, prior_weight="random")
    b = np.array(
        [solve_lasso(x, y, *draw) for draw in zip(fit.weights(), rate * fit.prior_weights, strict=True)]
    )
    assert_close(fit.values, b)
    assert (fit.values[b == 0] == 0).mean() > 0.95


def test_a_fused_lasso_of_two_means():
    """The difference of the means is shrunk as a lasso shrinks a coefficient, at a kink that lies along no axis."""
    y = np.random.default_rng(4).normal(size=(2, 20))
    code = """data { vector[40] y; } parameters { real a; real b; }
              model { target += -3 * abs(a - b); y[1:20] ~ normal(a, 1); y[21:40] ~ normal(b, 1); }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"y": y.ravel()}), 60, seed=1)
    weights = fit.weights().reshape(60, 2, 20)
    totals = weights.sum(axis=2)
    means = (weights * y).sum(axis=2) / totals
    pull = ((means[:, 0] - means[:, 1]) / (1 / totals).sum(axis=1)).clip(-3, 3)
    assert 0.2 < (np.abs(pull) < 3).mean() < 0.9
    assert_close(fit.values, means - pull[:, None] * [1, -1] / totals)
