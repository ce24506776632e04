"""The fitting needs nothing but a `WeightedDensity`: here, a normal mean written in numpy."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np

import bbstan
from bbstan.inference.bootstrap.optima.job import Task
from bbstan.inference.bootstrap.optima.planning import plan_job
from bbstan.inference.bootstrap.optima.workers import fit_all_tasks
from bbstan.model.weighted.density import WeightedDensity
from bbstan.model.weighted.weights import GivenWeights

Y = np.random.default_rng(0).normal(size=25)
WEIGHTS = np.random.default_rng(1).exponential(size=(40, 25))
MEANS = WEIGHTS @ Y / WEIGHTS.sum(axis=1)
MODEL = bbstan.Model("data { vector[25] y; } parameters { real mu; } model { y ~ normal(mu, 1); }", {"y": Y})


@dataclass(frozen=True)
class NormalMean(WeightedDensity):
    """Its optima are `bias` too high, which it admits where they are above 0."""

    bias: float = 0.0
    mismatch: float = 0.0
    """A slope that the log density has and the gradient lacks."""
    noise: float = 0.0
    has_precise_warm_start: bool = False
    bijector, jacobian, weight_count, max_batch = MODEL.bijector, False, 25, 100

    def evaluate(self, points, weights):
        residuals = Y + self.bias - points
        log_densities = self.mismatch * points[:, 0] - (weights * residuals**2).sum(axis=1) / 2
        return log_densities, (weights * residuals).sum(axis=1, keepdims=True)

    def bind_weights(self, weights):
        return lambda points, rows: self.evaluate(points, weights[rows])

    def compute_warm_start(self, starts, weights):
        return (weights @ Y / weights.sum(axis=1))[:, None]

    def confirm_optima(self, points, weights):
        return (points[:, 0] <= 0) | (self.bias == 0)

    def measure_changes(self, points, refined_points):
        return np.abs(points - refined_points)[:, 0] / 1e-3

    def refine_density(self):
        return replace(self, bias=0.0)


def fit(density):
    scheme = GivenWeights(WEIGHTS)
    job, _ = plan_job(SimpleNamespace(model=MODEL, density=density, count=25), scheme, 1.0, 0, None, 1)
    return fit_all_tasks(job, [Task(0, 40, scheme, None)], 1, None)


def test_inexact_draws_are_refitted_on_the_refined_density():
    fits = fit(NormalMean(bias=0.01))
    np.testing.assert_allclose(fits.points[:, 0], np.where(MEANS + 0.01 > 0, MEANS, MEANS + 0.01), atol=1e-6)
    assert not fits.inexact.any()


class StallingMean(NormalMean):
    """It cannot be computed under weights whose first element is over 2, until it is refined."""

    def bind_weights(self, weights):
        return super().bind_weights(np.where(weights[:, :1] > 2, np.nan, weights))

    def refine_density(self):
        return NormalMean()


def test_failed_draws_are_refitted_on_the_refined_density():
    assert (WEIGHTS[:, 0] > 2).any()
    np.testing.assert_allclose(fit(StallingMean()).points[:, 0], MEANS, atol=1e-6)


def test_noisy_density_converges_by_its_gradient():
    np.testing.assert_allclose(fit(NormalMean(mismatch=0.05, noise=0.03)).points[:, 0], MEANS, atol=1e-4)


def test_precise_warm_start_needs_one_gradient():
    fits = fit(NormalMean(has_precise_warm_start=True))
    np.testing.assert_allclose(fits.points[:, 0], MEANS, atol=1e-9)
    assert (fits.gradient_counts == 1).all()
