"""The normalising flow, its estimate and its transition, against closed forms."""

import numpy as np
import pytest
from scipy import stats

from bbstan.numerics.flow.fitting import fit_flow
from bbstan.numerics.flow.kernel import FlowKernel
from bbstan.numerics.flow.layers import CouplingLayer, Flow, LinearLayer
from bbstan.numerics.target import Target

NO_INDICES = np.empty(0, dtype=int)


def evaluate_funnel(points):
    """The first coordinate is standard normal, and is the log sd of the others."""
    log_sds, scores = points[:, :1], points[:, 1:] * np.exp(-points[:, :1])
    squares, count = np.square(scores).sum(axis=1, keepdims=True), scores.shape[1]
    log_densities = -(log_sds**2 + squares) / 2 - count * log_sds
    return log_densities[:, 0], np.hstack([squares - count - log_sds, -scores * np.exp(-log_sds)])


def draw_funnel(count, dims, rng):
    points = rng.normal(size=(count, dims))
    points[:, 1:] *= np.exp(points[:, :1])
    return points


FUNNEL = Target(evaluate_funnel, None)


def draw_flow(dims, hyperparameters, rng):
    slopes, count = rng.normal(size=(len(hyperparameters), dims)) / 2, len(hyperparameters)
    pivots, axes = rng.normal(size=dims), np.linalg.qr(rng.normal(size=(dims, 2)))[0]
    slopes[:, hyperparameters], pivots[hyperparameters] = 0, 0
    return Flow(
        LinearLayer(axes, rng.lognormal(size=2), rng.uniform(0.3, 1, dims), rng.normal(size=dims)),
        CouplingLayer(hyperparameters, rng.normal(size=count), rng.uniform(1, 2, count), slopes, pivots),
    )


@pytest.mark.parametrize("seed", range(6))
def test_flow_is_invertible_and_its_density_has_the_jacobian(seed):
    rng, dims, step = np.random.default_rng(seed), 5, 1e-6
    flow = draw_flow(dims, rng.choice(dims, seed % 3, replace=False), rng)
    noise, constants = rng.normal(size=(3, dims)) / 2, []
    state = flow.evaluate_noise(FUNNEL, noise)
    np.testing.assert_allclose(flow.to_noise(state.points), noise, atol=1e-10)
    for row in range(len(noise)):
        above, below = (
            flow.evaluate_noise(FUNNEL, noise[row] + sign * step * np.eye(dims)) for sign in (1, -1)
        )
        differences = (above.noise_log_densities - below.noise_log_densities) / (2 * step)
        np.testing.assert_allclose(state.noise_gradients[row], differences, rtol=1e-5, atol=1e-5)
        log_determinant = np.linalg.slogdet((above.points - below.points) / (2 * step))[1]
        constants.append(state.noise_log_densities[row] - state.log_densities[row] - log_determinant)
    assert np.ptp(constants) < 1e-6


def compute_noise_variances(root, draw_count, rng):
    """Return the eigenvalues of a Gaussian's covariance under the flow that is fitted to its draws."""
    noise = rng.normal(size=(draw_count, len(root)))
    flow, _ = fit_flow(noise @ root, -noise @ np.linalg.inv(root).T, NO_INDICES, NO_INDICES)
    return np.linalg.svd(flow.to_noise(root) - flow.to_noise(0 * root), compute_uv=False) ** 2


def test_fit_whitens_a_correlated_gaussian_whose_scales_span_six_orders():
    rng = np.random.default_rng(0)
    variances = compute_noise_variances(rng.normal(size=(12, 12)) * np.logspace(-3, 3, 12), 200, rng)
    assert variances.min() > 0.6 and variances.max() < 1.7


def test_fit_finds_a_ridge_with_fewer_draws_than_dimensions():
    rng, dims = np.random.default_rng(0), 400
    variances = compute_noise_variances(np.eye(dims) + 19 / dims, 300, rng)
    assert variances.max() / variances.min() < 400 / 20


def test_fit_removes_most_of_a_funnel():
    rng = np.random.default_rng(0)
    points = draw_funnel(1000, 21, rng)
    flow, _ = fit_flow(points, evaluate_funnel(points)[1], np.array([0]), NO_INDICES)
    log_factors = np.log(flow.coupling.compute_factors(np.outer([-1, 1], np.eye(21)[0])).factors)
    np.testing.assert_allclose(np.diff(log_factors, axis=0)[0, 1:], 2, atol=0.5)


def test_fit_rejects_a_constant_coordinate():
    points = np.random.default_rng(0).normal(size=(50, 2)) * [1, 0]
    with pytest.raises(np.linalg.LinAlgError):
        fit_flow(points, -points, NO_INDICES, NO_INDICES)


@np.errstate(all="ignore")
def test_transition_with_frequent_retries_leaves_a_funnel_invariant():
    rng, count, dims = np.random.default_rng(0), 20_000, 3
    linear = LinearLayer(np.empty((dims, 0)), np.empty(0), np.ones(dims), np.zeros(dims))
    coupling = CouplingLayer(NO_INDICES, np.empty(0), np.empty(0), np.empty((0, dims)), np.zeros(dims))
    starts = draw_funnel(count, dims, rng)
    kernel = FlowKernel(FUNNEL, Flow(linear, coupling), starts)
    for _ in range(8):
        previous = kernel.state.points.copy()
        statistics = kernel.advance_runs(np.full(count, 0.8), 3, rng)
    points = kernel.state.points
    is_accepted_retry = (statistics["accept_stat__"] == 0) & (points != previous).any(axis=1)
    assert is_accepted_retry.mean() > 0.1 and 0 < statistics["divergent__"].mean() < 0.1
    for scores in (points[:, 0], points[:, 1] * np.exp(-points[:, 0])):
        assert stats.kstest(scores, "norm").pvalue > 0.001
