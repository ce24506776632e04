"""Products of large data matrices that BLAS computes, against closed forms and against Stan's own products."""

import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import stanli

import bbstan
from bbstan.engines.embedded import predictor_rewriting, program
from bbstan.errors import DataError, EngineError

N, K = 5000, 12
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, K)) / 3
DATA = {
    "N": N,
    "K": K,
    "X": X,
    "Z": RNG.normal(size=(N, K)) / 3,
    "y": X @ np.linspace(-1, 1, K) + RNG.normal(size=N),
    "binary": RNG.integers(0, 2, N),
    "count": RNG.integers(1, 4, N),
}


def build_regression(model, parameters="", derived="", data=""):
    return f"""
    data {{ int N; int K; matrix[N, K] X; matrix[N, K] Z; vector[N] y; array[N] int binary; array[N] int count; }}
    transformed data {{ {data} }}
    parameters {{ simplex[4] p; real a; real<lower=0> s; vector[K] b; ordered[2] cuts; {parameters} }}
    {derived and f"transformed parameters {{ {derived} }}"}
    model {{ {model} }}
    """


REWRITTEN = {
    "plain": build_regression("y ~ normal(a + X * b, s);"),
    "two matrices": build_regression("y ~ normal(X * b, exp(Z * g));", "vector[K] g;"),
    "one matrix twice": build_regression("y ~ normal(X * b + X * g .* (X * b), s);", "vector[K] g;"),
    "one vector twice": build_regression("y ~ normal(X * b - 2 * (Z * b), s); b ~ normal(0, s);"),
    "declared together": build_regression("y ~ normal(X * g, s);", "vector[K] h, g;"),
    "by rows": build_regression("for (n in 1:N) y[n] ~ normal(a + X[n] * b + Z[n, ] * b, s);"),
    "some rows": build_regression(
        "y[2:9] ~ normal(X[2:9] * b, s); y ~ normal(X[count] * b + X[:, :] * b, s);"
    ),
    "also read whole": build_regression(
        "y ~ normal(X * b + m * a - X * b .^ 2, s);", data="real m = mean(X);"
    ),
    "derived": build_regression("y ~ normal(mu, s);", derived="vector[N] mu = a + X * b;"),
    "normal": build_regression("target += normal_id_glm_lpdf(y | X, a, b, s);"),
    "logistic": build_regression("binary ~ bernoulli_logit_glm(X, a * y, b);"),
    "binomial": build_regression("binary ~ binomial_logit_glm(count, X, a, b);"),
    "Poisson": build_regression("target += poisson_log_glm_lupmf(count | X, a, b);"),
    "negative binomial": build_regression("count ~ neg_binomial_2_log_glm(X, a, b, s);"),
    "ordinal": build_regression("count ~ ordered_logistic_glm(X, b, cuts);"),
}
NOT_REWRITTEN = {
    "bounded": build_regression("y ~ normal(X * g, s);", "vector<lower=0>[K] g;"),
    "scaled": build_regression("y ~ normal(X * g, s);", "vector<multiplier=s>[K] g;"),
    "an array": build_regression("y ~ normal(X * g[2], s);", "array[2] vector[K] g;"),
    "multiplied first": build_regression("y ~ normal(Z .* X * b + a * X * b, s);"),
    "some columns": build_regression("y ~ normal(X[, 1:4] * p, s);"),
    "its own GLM": "functions { real poisson_log_glm_lpmf(array[] int y, matrix x, vector b) { return x[1] * b; } }"
    + build_regression("count ~ poisson_log_glm(X, b);"),
}


@pytest.mark.parametrize("name", [*REWRITTEN, *NOT_REWRITTEN])
def test_density_matches_original_program(name):
    code = (REWRITTEN | NOT_REWRITTEN)[name]
    model, reference = bbstan.Model(code, DATA, "embedded"), stanli.Model(stan_code=code, data=DATA)
    assert (model.loaded._predictors is not None) == (name in REWRITTEN)
    points = np.random.default_rng(1).uniform(-0.5, 0.5, (9, model.dims))
    log_densities, gradients = zip(*map(reference.log_prob_grad, points), strict=True)
    for count in (1, 9):
        actual = model.log_density_gradient(points[:count])
        np.testing.assert_allclose(actual[0], log_densities[:count], rtol=1e-12)
        np.testing.assert_allclose(actual[1], gradients[:count], rtol=1e-9, atol=1e-8)
    np.testing.assert_allclose(model.log_density(points), log_densities, rtol=1e-12)


LEAST_SQUARES = """
data { int N; int K; matrix[N, K] X; vector[N] y; } parameters { vector[K] b; } model { y ~ normal(X * b, 1); }
"""


def test_each_draw_is_weighted_least_squares_and_stan_never_reads_the_matrix(monkeypatch):
    sent_names, write = set(), program.serialize_stan_json
    monkeypatch.setattr(
        program, "serialize_stan_json", lambda values: sent_names.update(values) or write(values)
    )
    weights = np.random.default_rng(2).exponential(size=(5, N))
    fit = bbstan.bootstrap(bbstan.Model(LEAST_SQUARES, DATA), weights=weights)
    exact = [np.linalg.solve(X.T * row @ X, X.T * row @ DATA["y"]) for row in weights]
    np.testing.assert_allclose(fit.stan_variable("b"), exact, atol=1e-6)
    assert "y" in sent_names
    assert "X" not in sent_names


@pytest.mark.parametrize("shape", [(N, K), (600, 210)])
def test_the_draws_are_the_same_with_any_workers(shape):
    rng = np.random.default_rng(3)
    model = bbstan.Model(LEAST_SQUARES, {"X": rng.normal(size=shape), "y": rng.normal(size=shape[0])})
    serial_points = bbstan.bootstrap(model, 70, seed=1, workers=1).points
    np.testing.assert_array_equal(bbstan.bootstrap(model, 3, seed=1, workers=1).points, serial_points[:3])
    np.testing.assert_array_equal(bbstan.bootstrap(model, 70, seed=1, workers=3).points, serial_points)
    with ProcessPoolExecutor(2) as pool:
        np.testing.assert_array_equal(
            bbstan.bootstrap(model, 70, seed=1, executor=pool).points, serial_points
        )


def test_unpickled_model_samples_original_program():
    model = pickle.loads(pickle.dumps(bbstan.Model(LEAST_SQUARES, DATA)))
    summary = bbstan.sample(model, 1000, seed=1).summary()
    exact = np.linalg.lstsq(X, DATA["y"])[0]
    assert (np.abs(summary["mean"] - exact) < 4 * summary["mcse"]).all()


def test_rejected_point_does_not_affect_tile():
    model = bbstan.Model(REWRITTEN["logistic"], DATA)
    points = np.zeros((10, model.dims))
    points[3, 5:7] = np.inf, -np.inf
    log_densities, gradients = model.log_density_gradient(points)
    assert log_densities[3] == -np.inf
    assert np.isnan(gradients[3]).all()
    assert np.isfinite(np.delete(gradients, 3, axis=0)).all()


def test_unused_infinite_row_does_not_affect_gradient():
    code = LEAST_SQUARES.replace("y ~ normal(X * b, 1);", "y[2:] ~ normal(X[2:] * b, 1);")
    model = bbstan.Model(code, {**DATA, "X": np.vstack([np.full(K, np.inf), X[1:]])})
    np.testing.assert_allclose(model.log_density_gradient(np.zeros(K))[1], DATA["y"][1:] @ X[1:])


@pytest.mark.parametrize(
    "change", [("vector[K] b", "vector[K - 1] b"), ("y ~ normal(X * b, 1)", "y[1] ~ normal(X[N + 1] * b, 1)")]
)
def test_size_error_matches_original_program(change, monkeypatch):
    def get_error_message():
        with pytest.raises((DataError, EngineError)) as raised:
            bbstan.Model(LEAST_SQUARES.replace(*change), DATA, "embedded")
        return str(raised.value)

    actual = get_error_message()
    monkeypatch.setattr(predictor_rewriting, "MIN_ELEMENTS", np.inf)
    assert actual == get_error_message()
