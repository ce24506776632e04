"""Optima on bounds, against scipy's solvers for the same least-squares problems."""

import numpy as np
import pytest
from known_cases import load_case_model
from scipy.optimize import lsq_linear, nnls

import bbstan

Y = np.random.default_rng(5).exponential(size=30)


def solve_non_negative(x, y):
    return nnls(x, y, maxiter=10**5)[0]


def solve_on_simplex(x, y):
    """With weights that sum to 1 the residual is linear in them, so their size can be left to NNLS."""
    unscaled = solve_non_negative(np.vstack([x - y[:, None], np.ones(x.shape[1])]), np.append(0 * y, 1))
    return unscaled / unscaled.sum()


def solve_increasing(x, y):
    sums = x[:, ::-1].cumsum(axis=1)[:, ::-1]
    below, *gaps = solve_non_negative(np.column_stack([-sums[:, 0], sums]), y)
    return np.cumsum(gaps) - below


KINDS = {
    "lower": ("vector<lower=0>[K] b;", solve_non_negative, lambda b: b),
    "upper": (
        "vector<upper=2>[K] b;",
        lambda x, y: 2 - solve_non_negative(x, 2 * x.sum(axis=1) - y),
        lambda b: 2 - b,
    ),
    "both": (
        "vector<lower=0, upper=0.5>[K] b;",
        lambda x, y: lsq_linear(x, y, (0, 0.5), method="bvls").x,
        lambda b: b.clip(max=0.5),
    ),
    "simplex": ("simplex[K] b;", solve_on_simplex, lambda b: b / b.sum()),
    "ordered": ("ordered[K] b;", solve_increasing, lambda b: b.cumsum() / 5),
}


def assert_optima(fit, x, y, solve):
    """Every draw is within 0.01 sd. For a coefficient that is nearly always on its bound, a typical sd stands in."""
    exact = np.array([solve(x * root[:, None], y * root) for root in np.sqrt(fit.weights())])
    sds = exact.std(axis=0)
    assert not fit.failed.any()
    assert (np.abs(fit.stan_variable("b") - exact) / np.maximum(sds, 0.3 * sds.mean())).max() < 0.01


def check_regression(kind, rows, columns, draws, weights="dirichlet"):
    declared, solve, reference_draws = KINDS[kind]
    rng = np.random.default_rng(rows + columns)
    x = rng.normal(size=(rows, columns)) + 0.5 * rng.normal(size=(rows, 1))
    y = x @ reference_draws(rng.random(columns) * (np.arange(columns) % 3 == 0)) + 0.5 * rng.normal(size=rows)
    code = f"""data {{ int N; int K; matrix[N, K] X; vector[N] y; }}
               parameters {{ {declared} real<lower=0> s; }} model {{ y ~ normal(X * b, s); }}"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"X": x, "y": y}), draws, seed=1, weights=weights)
    assert_optima(fit, x, y, solve)
    return fit


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("weights", ["dirichlet", "multinomial"])
def test_small_constrained_regression_needs_few_gradients(kind, weights):
    fit = check_regression(kind, 80, 5, 200, weights)
    assert fit.on_bound.any() and fit.diagnostics["gradients_per_draw"] < (
        8 if weights == "dirichlet" else 16
    )


@pytest.mark.parametrize("kind", KINDS)
def test_two_hundred_coefficients(kind):
    check_regression(kind, 300, 200, 8)


def test_more_coefficients_than_rows():
    check_regression("simplex", 60, 100, 12)


@pytest.mark.parametrize("name", ["simplex_failed_draws", "simplex_refused", "simplex_stuck"])
def test_simplex_cases(name):
    model = load_case_model(f"faults/{name}")
    assert_optima(bbstan.bootstrap(model, 100, seed=1), model.data["X"], model.data["y"], solve_on_simplex)


def test_draws_on_bounds_do_not_depend_on_their_batch():
    model = load_case_model("faults/simplex_refused")
    many = bbstan.bootstrap(model, 70, seed=1, workers=2).values
    np.testing.assert_array_equal(bbstan.bootstrap(model, 3, seed=1, workers=1).values, many[:3])


@pytest.mark.parametrize("centre", [-0.3, -1e-4, 0, 1e-3, 0.1, 0.3, 1.0])
@pytest.mark.parametrize("bounds", ["lower=0", "lower=0, upper=100"])
def test_optima_on_and_near_a_bound(centre, bounds):
    # The model takes the data's sd for a third of what it is, so draws reach bounds that look far away.
    y = Y - Y.mean() + centre
    code = f"data {{ vector[30] y; }} parameters {{ real<{bounds}> mu; }} model {{ y ~ normal(mu, 0.3); }}"
    fit = bbstan.bootstrap(bbstan.Model(code, {"y": y}), 500, seed=1)
    free = fit.weights() @ y / 30
    np.testing.assert_allclose(fit.stan_variable("mu"), np.maximum(free, 0), atol=3e-4)
    clear = np.abs(free) > 0.002
    np.testing.assert_array_equal(fit.on_bound[clear], free[clear] < 0)


def test_an_sd_of_zero_is_kept_only_where_it_is_the_maximum():
    """The density is level in tau at 0, whether that is its highest point or its lowest."""
    y = 1.05 * (Y - Y.mean()) / Y.std()
    code = (
        "data { vector[30] y; } parameters { real<lower=0> tau; } model { y ~ normal(0, sqrt(1 + tau^2)); }"
    )
    fit = bbstan.bootstrap(bbstan.Model(code, {"y": y}), 2000, seed=1)
    exact = np.sqrt(np.maximum(fit.weights() @ y**2 / 30 - 1, 0))
    assert 0.2 < fit.on_bound.mean() < 0.7
    np.testing.assert_allclose(fit.stan_variable("tau"), exact, atol=0.01 * exact.std())


def test_a_simplex_with_empty_categories():
    code = "data { int N; array[N] int y; } parameters { simplex[5] p; } model { y ~ categorical(p); }"
    y = np.array([1] * 12 + [2] * 6 + [3, 5])
    fit = bbstan.bootstrap(bbstan.Model(code, {"y": y}), 500, seed=1, weights="multinomial")
    np.testing.assert_allclose(fit.values, fit.weights() @ np.eye(5)[y - 1] / 20, atol=3e-4)


def test_an_array_of_simplexes_with_a_free_parameter_between():
    rng = np.random.default_rng(3)
    x, y = rng.normal(size=(60, 4)), rng.normal(size=60)
    code = """data { matrix[60, 4] X; vector[60] y; } parameters { real a; array[2] simplex[4] b; }
              model { a ~ std_normal(); y[1:30] ~ normal(X[1:30] * b[1], 1); y[31:60] ~ normal(X[31:60] * b[2], 1); }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"X": x, "y": y}), 100, seed=1)
    for index, half in enumerate((slice(30), slice(30, 60))):
        exact = [
            solve_on_simplex(x[half] * root[:, None], y[half] * root)
            for root in np.sqrt(fit.weights()[:, half])
        ]
        np.testing.assert_allclose(fit.stan_variable("b")[:, index], exact, atol=1e-3)


def test_a_bound_that_depends_on_another_parameter():
    """At a = 1 there is no room for b, and so no gradient to say that b should be 0 or 1 - a."""
    x = np.random.default_rng(2).normal(size=(30, 2))
    y = x @ [0.85, 0.1] + Y - 1
    code = """data { matrix[30, 2] X; vector[30] y; }
              parameters { real<lower=0, upper=1> a; real<lower=0, upper=1-a> b; }
              model { y ~ normal(X * [a, b]', 1); }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"X": x, "y": y}), 300, seed=1)
    with_slack = np.column_stack([x, np.zeros(30)])
    exact = np.array(
        [solve_on_simplex(with_slack * root[:, None], y * root)[:2] for root in np.sqrt(fit.weights())]
    )
    np.testing.assert_allclose(fit.values, exact, atol=0.01 * exact.std(axis=0).min())


def test_restarts_reach_the_bounds_too():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(40, 3)), rng.normal(size=40)
    code = """data { matrix[40, 3] X; vector[40] y; } parameters { vector<lower=0>[3] b; }
              model { y ~ normal(X * b, 1); }"""
    assert_optima(
        bbstan.bootstrap(bbstan.Model(code, {"X": x, "y": y}), 60, seed=1, restarts=2),
        x,
        y,
        solve_non_negative,
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_intervals_of_a_cholesky_factor_have_its_declared_range(sign):
    correlations = np.array([[1, 0.1, 0.1], [0.1, 1, 0.7 * sign], [0.1, 0.7 * sign, 1]])
    y = np.random.default_rng(1).multivariate_normal(np.zeros(3), correlations, 25)
    code = """data { int N; array[N] vector[3] y; } parameters { cholesky_factor_corr[3] L; }
              model { y ~ multi_normal_cholesky(zeros_vector(3), L); }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"y": y}), 200, seed=1)
    bounds = dict(zip(fit.columns, fit.calibration.bounds.T.tolist(), strict=True))
    assert bounds["L[3,2]"] == bounds["L[2,1]"] == [-1, 1]
    assert bounds["L[2,2]"] == bounds["L[3,3]"] == [0, 1]
    assert fit.summary()["97.5%"].max() <= 1
