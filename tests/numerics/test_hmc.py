"""HMC and annealing on the logs of two gamma variables, with a mixture that fits them badly."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special, stats

from bbstan.numerics.hmc import HamiltonianKernel, anneal_particles, run_chains
from bbstan.numerics.mixture import Mixture, StudentT
from bbstan.numerics.target import Target

SHAPES = np.array([1.0, 4.0])
COUNT = 20_000


@pytest.fixture
def kernel():
    target = Target(
        lambda x: ((SHAPES * x - np.exp(x)).sum(axis=1), SHAPES - np.exp(x)), SimpleNamespace(dims=2)
    )
    narrow = StudentT(np.array([0.5, 1.0]), 0.3 * np.eye(2), 8)
    wide = StudentT(np.array([-1.0, 2.0]), np.array([[2.0, 0.0], [0.5, 1.0]]), 5)
    return HamiltonianKernel(target, Mixture([narrow, wide], np.array([0.6, 0.4])))


def test_chains_mix_and_preserve_the_target(kernel):
    rng = np.random.default_rng(1)
    starts = np.log(rng.gamma(SHAPES, size=(COUNT, 2)))
    end_points = run_chains(kernel, starts, 15, rng, burn_in=14).points
    assert np.corrcoef(starts[:, 0], end_points[:, 0])[0, 1] < 0.1
    for column, shape in zip(end_points.T, SHAPES, strict=True):
        assert stats.kstest(np.exp(column), stats.gamma(shape).cdf).pvalue > 0.001


def test_annealing_is_unbiased_and_reduces_weight_variance(kernel):
    rng, weight_sds = np.random.default_rng(2), []
    for temperatures in (0, 25):
        state, log_weights = anneal_particles(
            kernel, kernel.mixture.draw_points(COUNT, rng)[0], temperatures, rng
        )
        weights = np.exp(log_weights) / special.gamma(SHAPES).prod()
        terms = weights[:, None] * np.column_stack([np.ones(COUNT), state.points])
        errors = terms.mean(axis=0) - [1, *special.digamma(SHAPES)]
        assert (np.abs(errors) < 4 * terms.std(axis=0) / COUNT**0.5).all()
        weight_sds.append(weights.std())
    assert weight_sds[1] < weight_sds[0] / 2
