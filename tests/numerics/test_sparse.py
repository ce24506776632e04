"""Sparse Hessians, their factors and conditional modes, against dense algebra on Poisson models."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

from bbstan.errors import LimitExceededError
from bbstan.numerics.sparse import build_sparse_hessian, find_conditional_modes
from bbstan.numerics.target import Target


def build_factor_columns(levels, values=1.0):
    rows = np.arange(len(levels))
    return sparse.csr_array((np.broadcast_to(values, len(rows)), (rows, levels)))


def build_design(kind, size, rng):
    groups = np.repeat(np.arange(size), 3)
    count = len(groups)
    intercepts = build_factor_columns(groups)
    columns = {
        "intercepts": lambda: [intercepts],
        # Some groups have no slope, so the blocks differ in size.
        "slopes": lambda: [
            intercepts,
            build_factor_columns(groups, rng.normal(size=count) * (groups % 3 > 0)),
        ],
        "nested": lambda: [intercepts, build_factor_columns(groups // 4)],
        "crossed": lambda: [intercepts, build_factor_columns(rng.integers(size // 3, size=count))],
        "dense": lambda: [sparse.csr_array(rng.normal(size=(count, size)) / size)],
    }[kind]()
    return sparse.hstack([sparse.csr_array(rng.normal(size=(count, 2))), *columns]).tocsr()


class PoissonModel:
    """Coordinate 0 is the log precision of a normal prior on the others."""

    def __init__(self, kind, size):
        rng = np.random.default_rng(1)
        self.design = build_design(kind, size, rng)
        self.counts, self.gradient_count = rng.poisson(2, self.design.shape[0]), 0
        self.dims = self.design.shape[1] + 1
        self.target = Target(self.compute_log_density, SimpleNamespace(dims=self.dims))

    def compute_log_density(self, points):
        self.gradient_count += len(points)
        precisions, effects = np.exp(points[:, :1]), points[:, 1:]
        predictors = (self.design @ effects.T).T
        penalties = precisions * (effects**2).sum(axis=1, keepdims=True) / 2
        values = predictors @ self.counts - np.exp(predictors).sum(axis=1) - penalties[:, 0]
        gradients = (self.counts - np.exp(predictors)) @ self.design - precisions * effects
        return values, np.hstack([-penalties, gradients])

    def compute_precision(self, point):
        information = self.design.T @ self.design.multiply(np.exp(self.design @ point[1:])[:, None])
        return information.toarray() + np.exp(point[0]) * np.eye(self.dims - 1)

    def build_hessian(self):
        return build_sparse_hessian(self.target, np.arange(1, self.dims))


@pytest.mark.parametrize(
    ("kind", "size"),
    [("intercepts", 5), ("slopes", 300), ("nested", 400), ("crossed", 30), ("crossed", 600), ("dense", 20)],
)
def test_factors_match_dense_algebra(kind, size):
    model, rng = PoissonModel(kind, size), np.random.default_rng(2)
    points, vectors = 0.3 * rng.normal(size=(2, model.dims)), rng.normal(size=(2, model.dims - 1))
    factors = model.build_hessian().evaluate_points(points).precisions.factorize()
    expected = np.stack([model.compute_precision(point) for point in points])
    solutions = np.linalg.solve(expected, vectors[..., None])[..., 0]
    np.testing.assert_allclose(factors.solve(vectors), solutions, atol=1e-4)
    np.testing.assert_allclose(2 * factors.compute_log_determinants(), np.linalg.slogdet(expected)[1], 1e-5)
    root = factors[1:].transform_noise(np.eye(model.dims - 1))
    np.testing.assert_allclose(root.T @ root, np.linalg.inv(expected[1]), atol=1e-4)


def test_gradient_count_grows_with_the_logarithm_of_the_groups():
    model = PoissonModel("slopes", 5000)
    hessian = model.build_hessian()
    assert model.gradient_count < 600
    assert (hessian.gradient_count, len(hessian.layout.border)) == (5, 2)


def test_sparse_crossed_columns_share_colors():
    hessian = PoissonModel("crossed", 600).build_hessian()
    assert hessian.layout.pairs is not None
    assert hessian.gradient_count < len(hessian.layout.border) / 4


def test_conditional_modes_have_zero_gradient_and_keep_the_other_coordinates():
    model = PoissonModel("crossed", 30)
    starts = np.random.default_rng(3).uniform(-2, 2, (3, model.dims))
    modes = find_conditional_modes(model.build_hessian(), starts)
    values, gradients = model.compute_log_density(modes.points)
    assert modes.converged.all()
    np.testing.assert_array_equal(modes.points[:, 0], starts[:, 0])
    np.testing.assert_allclose(gradients[:, 1:], 0, atol=1e-4)
    log_determinants = [np.linalg.slogdet(model.compute_precision(point))[1] for point in modes.points]
    np.testing.assert_allclose(
        modes.compute_log_marginals(), values - np.divide(log_determinants, 2), atol=5e-3
    )


def test_newton_method_leaves_a_convex_region():
    def compute_cauchy_density(points):
        return -np.log1p(points**2).sum(axis=1), -2 * points / (1 + points**2)

    hessian = build_sparse_hessian(Target(compute_cauchy_density, SimpleNamespace(dims=3)))
    starts = np.array([[5.0, -3.0, 0.2]])
    assert np.isnan(hessian.evaluate_points(starts).precisions.factorize().compute_log_determinants()).all()
    np.testing.assert_allclose(find_conditional_modes(hessian, starts).points, 0, atol=1e-5)


def test_large_dense_pattern_is_refused_before_every_column_is_probed():
    size, counts = 4000, []

    def evaluate_sum_constraint(points):
        counts.append(len(points))
        sums = points.sum(axis=1, keepdims=True)
        return -(sums[:, 0] ** 2) / 2, np.broadcast_to(-sums, points.shape)

    with pytest.raises(LimitExceededError, match="more than 2,000,000 entries"):
        build_sparse_hessian(Target(evaluate_sum_constraint, SimpleNamespace(dims=size)))
    assert sum(counts) < size
