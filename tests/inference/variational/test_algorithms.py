"""Single steps, against the papers' formulas in matrix form."""

import numpy as np
import pytest

from bbstan.inference.variational.algorithms import Advi, BatchMatch, NaturalGradient, Proximal
from bbstan.inference.variational.loop import draw_balanced_noise
from bbstan.numerics.gaussian import Gaussian

RNG = np.random.default_rng(0)
M, C = RNG.normal(size=3), np.tril(RNG.normal(size=(3, 3)), -1) + np.diag([0.5, 1, 2])
U, G = RNG.normal(size=(2, 8, 3))
Q, SIGMA = Gaussian(M, C), C @ C.T


def take_step(algorithm, batch=8, number=1):
    return algorithm.update_state(
        algorithm.create_state(Q, refining=False), U[:batch], G[:batch], number
    ).gaussian


def test_batch_match_solves_its_quadratic_equation():
    updated, weight = take_step(BatchMatch(), number=5), 3 * 8 / 5
    z, share, new = M + U @ C.T, weight / (1 + weight), updated.scale @ updated.scale.T
    u = weight * np.cov(G.T) + share * np.outer(G.mean(0), G.mean(0))
    v = SIGMA + weight * np.cov(z.T) + share * np.outer(M - z.mean(0), M - z.mean(0))
    np.testing.assert_allclose(new @ u @ new + new, v)
    np.testing.assert_allclose(updated.location, (1 - share) * M + share * (new @ G.mean(0) + z.mean(0)))


def test_natural_gradient_step():
    updated, precision, hessian = (
        take_step(NaturalGradient(0.1)),
        np.linalg.inv(SIGMA),
        np.linalg.solve(C.T, U.T @ G / 8),
    )
    excess = precision + (hessian + hessian.T) / 2
    new = np.linalg.inv(precision - 0.1 * excess + 0.005 * excess @ SIGMA @ excess)
    np.testing.assert_allclose(updated.scale @ updated.scale.T, new)
    np.testing.assert_allclose(updated.location, M + 0.1 * new @ G.mean(0))


@pytest.mark.parametrize("proximal", [False, True])
def test_first_descent_step(proximal):
    updated = take_step(Proximal() if proximal else Advi(), batch=1)
    slope = np.tril(np.outer(G[0], U[0])) + (0 if proximal else np.diag(1 / np.diag(C)))
    size = 1e-6 * (1 + np.linalg.norm([*M, *C.flat])) / np.linalg.norm([*G[0], *slope.flat])
    scale = C + size * slope
    if proximal:
        np.fill_diagonal(scale, (np.diag(scale) + np.sqrt(np.diag(scale) ** 2 + 4 * size)) / 2)
    np.testing.assert_allclose(updated.location - M, size * G[0], rtol=1e-6)
    np.testing.assert_allclose(updated.scale - C, scale - C, rtol=1e-6)


def test_balanced_noise_has_exact_moments():
    noise = draw_balanced_noise(np.random.default_rng(0), 64, Q)
    np.testing.assert_allclose(noise.mean(axis=0), 0, atol=1e-12)
    np.testing.assert_allclose(noise.T @ noise / 64, np.eye(3), atol=1e-12)
