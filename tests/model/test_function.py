import math

import numpy as np
import pytest
from gaussian_targets import make_density_model

import bbstan
from bbstan.errors import ArgumentError, UnsupportedModelError

ALPHA = np.array([3.0, 5, 9])


def evaluate_dirichlet(x):
    return (ALPHA - 1) @ np.log(x), (ALPHA - 1) / x


@pytest.fixture(scope="module")
def model():
    return bbstan.FunctionModel(evaluate_dirichlet, "simplex[K] x;", {"K": 3})


@pytest.mark.parametrize("jacobian", [True, False])
def test_has_the_density_of_the_same_stan_program(model, jacobian):
    points = np.random.default_rng(0).normal(size=(20, 2))
    log_densities, gradients = model.log_density_gradient(points, jacobian)
    expected = make_density_model("simplex[3] x;", "x ~ dirichlet([3, 5, 9]');").log_density_gradient(
        points, jacobian
    )
    assert np.ptp(log_densities - expected[0]) < 1e-10
    np.testing.assert_allclose(gradients, expected[1])
    assert model.log_density(points[0], jacobian) == log_densities[0]


@pytest.mark.parametrize(
    ("method", "tolerance"), [("variational", 0.015), ("laplace", 0.025), ("multimodal", 0.01)]
)
def test_fits_find_the_dirichlets_mean(model, method, tolerance):
    fit = getattr(bbstan, method)(model, seed=1)
    np.testing.assert_allclose(fit.stan_variable("x").mean(axis=0), ALPHA / 17, atol=tolerance)
    assert "x[3]" in repr(fit)


@pytest.mark.parametrize("method", ["sample", "bootstrap", "compare"])
def test_stan_only_methods_reject_function_models(model, method):
    with pytest.raises(UnsupportedModelError, match="needs a Stan program"):
        getattr(bbstan, method)(model)


def test_a_domain_error_rejects_the_point():
    model = bbstan.FunctionModel(lambda x: (2 * math.log(x[0]) - x[0], 2 / x - 1), "real x;")
    assert model.log_density([-1]) == -np.inf
    fit = bbstan.laplace(model, seed=1)
    assert fit.values.min() > 0
    assert "ValueError" in fit.notes[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: -x @ x, "must return a pair"),
        (lambda x: (-x @ x, x[:1]), "array of length 2"),
        (lambda x: (-(x**2), -2 * x), "must return a pair"),
        (lambda x: (-x @ x, [-2 * x[0], -x[1]]), "disagrees with its log density in b"),
        ("not a function", "Give a function"),
    ],
)
def test_invalid_function_raises(function, message):
    with pytest.raises(ArgumentError, match=message):
        bbstan.FunctionModel(function, "real a; real<lower=0> b;")


@pytest.mark.parametrize("offset", [0, 1e3, 1e6])
def test_float32_gradient_is_accepted(offset):
    def evaluate_in_float32(x):
        return np.float32(offset - x @ x / 2), -x.astype(np.float32)

    np.testing.assert_allclose(
        bbstan.FunctionModel(evaluate_in_float32, "vector[5] x;").log_density_gradient(np.ones(5))[1], -1
    )
