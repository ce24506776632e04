"""The mode search under a limit on the steps of an explicit ODE solver."""

import numpy as np
import pytest
from scipy import optimize

import bbstan
from bbstan.model.step_limit import limit_solver_steps, search_under_step_limit
from bbstan.numerics.optimization.maximize import RestrictedTarget, maximize_target

CODE = """
functions {
  vector decay(real t, vector y, real rate) { return -rate * y; }
  array[] real decay_legacy(real t, array[] real y, array[] real rate, array[] real r, array[] int i) {
    return {-rate[1] * y[1]};
  }
}
data { int N; array[N] real t; vector[N] y; }
parameters { real<lower=0> rate; }
model { y ~ normal(to_vector(%s[:, 1]), 0.01); }
"""
TIMES = np.arange(1.0, 6.0)
DATA = {"t": TIMES, "y": np.exp(-0.3 * TIMES)}


@pytest.mark.parametrize(
    "call",
    [
        "ode_rk45(decay, [1]', 0, t, rate)",
        "ode_ckrk_tol(decay, [1]', 0, t, 1e-8, 1e-8, 1000000, rate)",
        "integrate_ode_rk45(decay_legacy, {1.0}, 0, t, {rate}, {0.0}, {0})",
        "integrate_ode_rk45(decay_legacy, {1.0}, 0, t, {rate}, {0.0}, {0}, 1e-8, 1e-8, 1e6)",
    ],
)
def test_step_limit_rejects_only_stiff_points(call):
    model = bbstan.Model(CODE % call, DATA)
    points = np.log([[0.5], [5000.0]])
    limited = model.load_variant(limit_solver_steps(model.program).text).log_density(points, True)[0]
    assert np.isfinite(model.log_density(points)).all()
    assert limited.tolist() == [pytest.approx(model.log_density(points[0]), rel=1e-12), -np.inf]
    assert np.exp(search_under_step_limit(model).get_highest_mode().point) == pytest.approx([0.3], abs=1e-3)


def test_solver_noise_does_not_prolong_the_line_search():
    times, rng = np.arange(1.0, 11.0), np.random.default_rng(0)
    y, weights = np.exp(-0.3 * times) + rng.normal(0, 0.01, 10), rng.exponential(size=(20, 10))
    model = bbstan.Model(
        CODE % "ode_bdf_tol(decay, [1]', 0, t, 1e-6, 1e-6, 1000, rate)", {"t": times, "y": y}
    )
    fit = bbstan.bootstrap(model, weights=weights)
    expected = [
        optimize.minimize_scalar(lambda rate, row=row: row @ (y - np.exp(-rate * times)) ** 2, (0.2, 0.4)).x
        for row in weights
    ]
    np.testing.assert_allclose(fit.stan_variable("rate"), expected, atol=1e-5)
    assert fit.metrics["gradients_per_draw"] < 5


def test_run_stops_evaluating_after_max_rejections():
    points = []

    def evaluate_slope(rows):
        points.extend(rows[:, 0])
        return np.where(rows[:, 0] < 1, rows[:, 0], -np.inf), np.ones_like(rows)

    bijector = bbstan.Model("parameters { real a; }").bijector
    result = maximize_target(
        RestrictedTarget(evaluate_slope, bijector, max_rejections=5), np.zeros((1, 1)), 1e-4
    )
    assert not result.converged[0] and np.count_nonzero(np.array(points) >= 1) == 5


def test_bootstrap_finds_an_optimum_beyond_the_step_limit():
    code = (CODE % "ode_rk45(decay, [1]', 0, t, rate)").replace("model {", "model { rate ~ normal(1500, 1);")
    code = code.replace("y ~ normal(", "y ~ normal(rate / 1500 + ").replace("0.01)", "1)")
    model = bbstan.Model(code, {"t": [1.0, 2.0], "y": [0.0, 2.0]})
    assert search_under_step_limit(model) is None
    assert bbstan.bootstrap(model, weights=[[1, 1]]).stan_variable("rate") == pytest.approx([1500], abs=1e-2)
