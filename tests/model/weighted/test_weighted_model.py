"""What the weighted model gives to the methods, held to closed forms."""

import numpy as np
import pytest

import bbstan
from bbstan.model.weighted.model import build_weighted_model
from bbstan.model.weighted.options import ObservationOptions

Y = np.array([0.3, -1.2, 2.0, 0.7, 1.1])
POINTS = np.array([[0.2, 0.1], [-0.5, 0.4]])
DECLARATIONS = "data { int N; vector[N] y; } parameters { real m; real<lower=0> s; }"


@pytest.fixture(scope="module")
def weighted():
    model = bbstan.Model(DECLARATIONS + "model { m ~ normal(0, 3); y ~ normal(m, s); }", {"y": Y})
    return build_weighted_model(model, jacobian=True)


def test_scores(weighted):
    residuals = (Y - 0.2) / np.exp(0.1)
    expected = np.column_stack([residuals / np.exp(0.1), residuals**2 - 1])
    np.testing.assert_allclose(weighted.compute_scores(POINTS[0], np.eye(2)), expected, atol=1e-5)


def test_fixed_weights_give_the_posterior_of_repeated_rows(weighted):
    repeats = np.array([2, 0, 1, 3, 1])
    expected = weighted.model.with_data(N=7, y=np.repeat(Y, repeats)).log_density_gradient(POINTS)[1]
    np.testing.assert_allclose(weighted.fix_weights(repeats).log_density_gradient(POINTS)[1], expected)
    np.testing.assert_allclose(weighted.create_target(repeats).log_density(POINTS)[1], expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"paired": "yes"}, "paired must be True or False"),
        ({"unit": "trial"}, "unit"),
        ({"outcome": [1]}, "outcome must be a variable's name"),
        ({"weight_variable": np.ones(3)}, "name of a data vector"),
        ({"outcome": "y", "weight_variable": "w"}, "not both"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(bbstan.BBStanError, match=cause):
        ObservationOptions(**options)


def test_working_space_that_does_carry_rows_over_is_refused():
    likelihood = """vector[2] last; for (n in 1:N) {
      for (j in 1:2) last[j] = n == 1 ? y[n] : y[n] + m * last[j];
      target += normal_lpdf(sum(last) | 0, s); }"""
    with pytest.raises(bbstan.BBStanError, match="carries one row's data over"):
        build_weighted_model(bbstan.Model(f"{DECLARATIONS} model {{ {likelihood} }}", {"y": Y}))
