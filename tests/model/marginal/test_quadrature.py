"""`numerics.quadrature` on densities written in numpy, against answers from linear algebra and fine grids."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy import special

from bbstan.numerics.quadrature.incidence import find_incidence
from bbstan.numerics.quadrature.integrator import Integrator
from bbstan.numerics.quadrature.nesting import VariableCells, find_nesting
from bbstan.numerics.quadrature.rules import build_quadrature_rules
from bbstan.numerics.quadrature.state import StateTrend
from bbstan.numerics.quadrature.tree import EffectTree


def find_cells(reads, offset=0):
    """`reads[term, element]` says whether a term depends on an element of a vector that starts at `offset`."""
    coordinates = offset + np.arange(reads.shape[1])
    incidence = find_incidence(
        lambda sets: np.array([reads[:, subset - offset].any(axis=1) for subset in sets]), coordinates
    )
    return VariableCells.from_incidence(coordinates, incidence)


@pytest.mark.parametrize("seed", range(10))
def test_incidence_recovers_a_random_sparse_matrix(seed):
    rng = np.random.default_rng(seed)
    reads = rng.random((30, rng.integers(2, 60))) < 0.05
    cells = find_cells(reads, offset=3)
    recovered = np.zeros_like(reads)
    recovered[cells.terms, cells.cells] = True
    assert np.array_equal(recovered, reads)


def test_incidence_refuses_a_triangular_matrix_after_few_perturbations():
    reads, set_counts = np.tri(100, dtype=bool), []

    def detect_changes(sets):
        set_counts.append(len(sets))
        return np.array([reads[:, subset].any(axis=1) for subset in sets])

    assert find_incidence(detect_changes, np.arange(100)) is None
    assert sum(set_counts) < 100


@pytest.mark.parametrize("seed", range(5))
def test_nested_factors_form_two_levels_and_crossed_factors_form_none(seed):
    rng = np.random.default_rng(seed)
    school_of_room, room_of_row = rng.permutation(np.arange(20) % 6), rng.permutation(np.arange(80) % 20)
    rooms = find_cells(np.eye(20, dtype=bool)[room_of_row])
    schools = find_cells(np.eye(6, dtype=bool)[school_of_room[room_of_row]], offset=20)
    nesting = find_nesting([rooms, schools], np.ones(80, dtype=bool))
    assert nesting.tree.widths == (1, 1)
    assert np.array_equal(nesting.tree.group_of_block[nesting.block_of_term], school_of_room[room_of_row])
    crossed = find_cells(np.eye(6, dtype=bool)[rng.integers(6, size=80)], offset=20)
    assert find_nesting([rooms, crossed], np.ones(80, dtype=bool)) is None


@dataclass
class PoissonLognormal:
    """counts[j] ~ poisson_log(mu + u[j]) and u[j] ~ std_normal(), with a flat prior on mu."""

    counts: np.ndarray
    tree: EffectTree

    def evaluate_terms(self, population, effects):
        log_rates = population[:, None] + effects
        terms = self.counts * log_rates - np.exp(log_rates) - effects**2 / 2
        return np.dstack([terms, np.zeros(terms.shape[:2])]), self.counts - np.exp(log_rates) - effects

    def evaluate_weighted(self, population, effects, weights):
        terms, effect_gradients = self.evaluate_terms(population, effects)
        gradients = (weights[..., :-1] * (effect_gradients + effects)).sum(axis=2, keepdims=True)
        return terms, gradients, weights[..., :-1] * effect_gradients


@pytest.mark.parametrize("order", [16, 121])
def test_integrals_and_gradient_match_a_fine_grid(order):
    counts, weights = np.array([0, 1, 4, 30]), np.array([[0.5, 2.0, 1.0, 0.3, 1.0]])
    joint = PoissonLognormal(counts, EffectTree([np.arange(4)], [1]))
    rules = tuple(rule for rule in build_quadrature_rules((1,)) if rule.order == order)
    integrator, point = Integrator(joint, rules, np.zeros(8), 2**16), np.array([[0.4]])
    grid, step = np.linspace(-9, 9, 3601, retstep=True)
    terms = joint.evaluate_terms(point, np.tile(grid[None, :, None], 4))[0][0, :, :-1]
    scores = (special.softmax(terms, axis=0) * (counts - np.exp(0.4 + grid[:, None]))).sum(axis=0)
    integrals = integrator.integrate(point, weights)
    assert integrals.terms[0, :-1] == pytest.approx(special.logsumexp(terms, axis=0) + np.log(step), abs=1e-4)
    assert integrals.gradients[0, 0] == pytest.approx(weights[0, :-1] @ scores, abs=1e-3)
    assert not integrator.is_gaussian_at(point)


def test_predicted_nodes_match_a_fine_rule_near_the_centre_and_are_rejected_far_from_it():
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp(2 + rng.normal(size=200)))
    joint, weights = (
        PoissonLognormal(counts, EffectTree([np.arange(200)], [1])),
        rng.exponential(size=(3, 201)),
    )
    rules, points = build_quadrature_rules((1,)), np.array([[1.95], [2.1], [5.0]])
    integrator = Integrator(joint, rules[4:], np.zeros(400), 2**16).move_start(
        np.array([2.0]), np.array([[0.07]])
    )
    expected = replace(integrator, rules=rules[8:]).integrate(points, weights)
    predictor = replace(integrator.build_predictor(), error_ratio=0.1)
    assert predictor.integrate(joint, points, weights)[1].tolist() == [True, True, False]
    actual = replace(integrator, predictor=predictor).integrate(points, weights)
    assert actual.terms == pytest.approx(expected.terms, abs=1e-3)
    assert 0.07 * actual.gradients == pytest.approx(0.07 * expected.gradients, abs=0.005)


def test_predicted_state_does_not_follow_a_log_scale_towards_its_bound():
    trend = StateTrend(np.zeros(2), np.eye(2), np.eye(2), is_bounded=np.array([False, True]))
    points = np.array([[2, -0.5], [2, -5], [2, -12]])
    assert trend.predict_change(points) == pytest.approx(np.array([[2, -0.5], [2, -1], [2, -1]]))


def build_predicted_integrator():
    counts = np.random.default_rng(0).poisson(np.exp(np.random.default_rng(1).normal(size=200)))
    joint = PoissonLognormal(counts, EffectTree([np.arange(200)], [1]))
    integrator = Integrator(joint, build_quadrature_rules((1,))[6:], np.zeros(400), 2**16)
    integrator = integrator.move_start(np.zeros(1), np.array([[0.1]]))
    predictor = replace(integrator.build_predictor(), error_ratio=1.0)
    return replace(integrator, predictor=predictor, trend=predictor.trend)


def test_corrections_make_the_predicted_gradient_converge_to_that_of_a_fine_rule():
    integrator, point = build_predicted_integrator(), np.array([[0.35]])
    weights = np.random.default_rng(2).exponential(size=(1, 201))
    expected = replace(integrator.remove_predictors(), rules=integrator.rules[1:]).integrate(point, weights)
    corrections = np.zeros((1, integrator.correction_count))
    errors = [
        0.1 * abs(integrator.integrate(point, weights, corrections).gradients - expected.gradients).item()
        for _ in range(3)
    ]
    assert errors[-1] < min(1e-3, errors[0] / 10)


def test_predicted_gradient_is_continuous_where_the_second_evaluation_starts():
    integrator, points = build_predicted_integrator(), np.linspace(0, 0.35, 400)[:, None]
    gradients = 0.1 * integrator.integrate(points, np.ones((400, 201))).gradients[:, 0]
    assert np.abs(np.diff(gradients, 2)).max() < 2e-5


@dataclass
class NestedPoisson:
    """counts[i] ~ poisson_log(mu + tau * (u[i // 4] + v[i])), with standard normal u and v and a flat prior."""

    counts: np.ndarray
    tree: EffectTree

    def evaluate_terms(self, population, effects):
        terms, _, effect_gradients = self.evaluate_weighted(
            population, effects, np.ones(effects.shape[-1] + 1)
        )
        return terms, effect_gradients

    def evaluate_weighted(self, population, effects, weights):
        (mu, tau), (top, leaves) = population.T[..., None, None], self.tree.levels
        sums = effects[..., leaves.parents] + effects[..., leaves.effects]
        terms = np.dstack([-(effects**2) / 2, np.zeros(effects.shape[:2])])
        terms[..., leaves.blocks] += self.counts * (mu + tau * sums) - np.exp(mu + tau * sums)
        residuals = weights[..., leaves.blocks] * (self.counts - np.exp(mu + tau * sums))
        effect_gradients = tau * np.dstack([leaves.sum_by_parent(residuals, top.block_count), residuals])
        gradients = np.dstack([residuals.sum(axis=2), (residuals * sums).sum(axis=2)])
        return terms, gradients, effect_gradients - weights[..., :-1] * effects


@pytest.mark.parametrize("seed", range(3))
def test_nested_gradient_is_accurate_with_four_nodes_for_each_level(seed):
    """Fisher's identity alone has errors of 0.1 to 1 here."""
    rng, parents = np.random.default_rng(seed), np.arange(24) // 4
    counts = rng.poisson(np.exp(2 + rng.normal(size=6)[parents] + rng.normal(size=24)))
    joint = NestedPoisson(counts, EffectTree([np.arange(6), parents], [1, 1]))
    point, weights, grid = np.array([2.0, 1.0]), rng.exponential(size=(1, 7)), np.linspace(-7, 7, 351)

    def compute_objective(mu, tau):
        log_rates = mu + tau * (grid[:, None] + grid)
        leaves = special.logsumexp(
            counts[:, None, None] * log_rates - np.exp(log_rates) - grid**2 / 2, axis=2
        )
        return weights[0, :-1] @ special.logsumexp(leaves.reshape(6, 4, -1).sum(axis=1) - grid**2 / 2, axis=1)

    expected = [
        (compute_objective(*point + step) - compute_objective(*point - step)) / 2e-4
        for step in 1e-4 * np.eye(2)
    ]
    integrator = Integrator(joint, build_quadrature_rules((1, 1), (4, 4)), np.zeros(60), 2**16)
    assert integrator.integrate(point[None], weights).gradients[0] == pytest.approx(expected, abs=0.02)
