"""The nonsmooth optimiser, against linear programming."""

import numpy as np
import pytest
from scipy.optimize import linprog

import bbstan

CODE = """data { int N; int K; matrix[N, K] X; vector[N] y; } parameters { vector[K] b; }
          model { y ~ double_exponential(X * b, 1); }"""


def solve_least_absolute_deviations(x, y, weights):
    rows, columns = x.shape
    costs, system = (
        np.concatenate([np.zeros(columns), weights, weights]),
        np.hstack([x, np.eye(rows), -np.eye(rows)]),
    )
    return linprog(costs, A_eq=system, b_eq=y, bounds=[(None, None)] * columns + [(0, None)] * 2 * rows).fun


@pytest.mark.parametrize("weights", ["multinomial", "dirichlet"])
def test_optimum_at_the_end_of_a_nearly_flat_edge_is_reached(weights):
    """BFGS stops on such an edge in about one draw in 300, including draws 13 and 529 here."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(60, 6))
    y = x[:, 0] + rng.normal(size=60)
    fit = bbstan.bootstrap(bbstan.Model(CODE, {"X": x, "y": y}), 600, seed=1, weights=weights)
    assert not fit.failed.any()
    for draw in (13, 425, 529, 530):
        draw_weights = fit.weights()[draw]
        loss = draw_weights @ np.abs(y - x @ fit.values[draw])
        assert loss == pytest.approx(solve_least_absolute_deviations(x, y, draw_weights), abs=1e-5)


def test_nearly_flat_edge_of_the_full_data_is_not_reported_as_a_ridge():
    rng = np.random.default_rng(9)
    x = rng.normal(size=(100, 15))
    x[:, 0] = 1
    y = x[:, 1] + rng.standard_t(3, size=100)
    fit = bbstan.bootstrap(bbstan.Model(CODE, {"X": x, "y": y}), weights=np.ones((1, 100)), seed=1)
    loss = np.abs(y - x @ fit.values[0]).sum()
    assert loss == pytest.approx(solve_least_absolute_deviations(x, y, np.ones(100)), abs=1e-5)
