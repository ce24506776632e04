"""A Gaussian approximation to each group's effects, at their mode given the population parameters.

This is Newton's method on all groups at once. Blocks of one level share no term, so perturbing the same effect of
every block gives a column of every block's Hessian in one difference of gradients (Curtis, Powell and Reid, 1974).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.quadrature.tree import EffectTree, JointDensity


@dataclass(frozen=True)
class NewtonSettings:
    """The search for the effects' modes. The result only positions quadrature nodes, so the tolerances are loose."""

    max_iterations: int = 60
    step_tolerance: float = 0.4
    """In sds. After a Newton step this short, a further step would not improve the quadrature."""
    log_sd_tolerance: float = 0.2
    """The same for the change in an effect's log sd."""
    multivariate_factor: float = 0.5
    """Multiplies both for several effects on a path, where a step costs little beside the nodes that it saves."""
    strict_iterations: int = 10
    relaxation_factor: int = 5
    """Multiplies both tolerances after `strict_iterations`. Near kinks the iterates oscillate, and nodes within a few
    sds of the mode suffice."""
    max_final_step: float = 3.0
    """In sds. A point whose last step is longer has not converged, and gets NaN."""
    undamped_iterations: int = 2
    """After these, each sd is the geometric mean of its old and new values. The secant curvature depends on the sd,
    so the undamped update can oscillate."""
    min_curvature: float = 1e-8
    """In units of 1 / sd². It bounds the growth of an sd where the density is flat or convex."""
    min_relative_pivot: float = 1e-15
    """Relative to the diagonal. A smaller pivot is rounding error."""
    max_secant_attempts: int = 4
    secant_shrink_factor: int = 20
    """Divides the sds after each attempt in which the density cannot be computed one sd from the centre."""
    max_backtracks: int = 12
    absolute_decrease_tolerance: float = 1e-3
    relative_decrease_tolerance: float = 1e-12
    """A step may lower a group's log density by the sum of these two, so that rounding does not reject it."""
    stall_backtrack: int = 3
    stall_slope: float = 4.0
    """In log density per full step. A group that rejects the step at `stall_backtrack` although its directional
    derivative is below this is at a kink."""


NEWTON = NewtonSettings()


@dataclass(frozen=True)
class ConditionalGaussian:
    """effects = mean + factor @ (standard normals along the block's path), for each of several points."""

    mean: Floats
    """(points, effects). NaN at a point where the search failed."""
    sds: Floats
    """Each effect's sd with all others held fixed. It is also the step of the finite differences."""
    factors: list[Floats]
    """For each level, (points, width, depth, blocks)."""
    log_determinants: Floats
    """Of each block's diagonal part of the factor: (points, blocks)."""

    @classmethod
    def from_single_effects(cls, mean: Floats, sds: Floats) -> Self:
        """Return the distribution for a tree that has one effect in each group."""
        return cls(mean, sds, [sds[:, None, None]], np.log(sds))

    def _list_arrays(self) -> list[Floats]:
        return [self.mean, self.sds, self.log_determinants, *self.factors]

    def select_rows(self, rows: Ints) -> "ConditionalGaussian":
        """Return the points at `rows`."""
        factors = [factor[rows] for factor in self.factors]
        return ConditionalGaussian(self.mean[rows], self.sds[rows], factors, self.log_determinants[rows])

    def set_rows(self, rows: Ints, source: Self) -> None:
        """Overwrite the points at `rows` with those of `source`."""
        for destination, values in zip(self._list_arrays(), source._list_arrays(), strict=True):
            destination[rows] = values

    def transform_nodes(self, tree: EffectTree, nodes: Floats) -> Floats:
        """Return the effects, (points, nodes, effects), when every path takes each row of `nodes` in turn."""
        point_count = len(self.mean)
        effects = np.empty((point_count, len(nodes), tree.effect_count))
        for level, factor in zip(tree.levels, self.factors, strict=True):
            offsets = (nodes[:, : level.depth] @ factor).swapaxes(1, 2).reshape(point_count, len(nodes), -1)
            np.add(self.mean[:, None, level.effects], offsets, out=effects[:, :, level.effects])
        return effects

    def transform_noise(self, tree: EffectTree, noise: Floats) -> Floats:
        """Return the effects that correspond to standard normal `noise`. Both are (points, effects)."""
        offsets = [
            (factor * noise[:, None, level.path]).sum(axis=2).reshape(len(noise), -1)
            for level, factor in zip(tree.levels, self.factors, strict=True)
        ]
        return self.mean + np.hstack(offsets)


@np.errstate(all="ignore")
def fit_exact_conditional(
    joint: JointDensity, population: Floats, start: Floats, sds: Floats
) -> ConditionalGaussian:
    """Return the effects' conditional distribution if the log density is quadratic in them, by one Newton step."""
    effects = np.concatenate([start[:, None], start[:, None] + _build_perturbations(joint.tree, sds)], axis=1)
    gradients = joint.evaluate_terms(population, effects)[1]
    return _solve_newton_step(joint.tree, start, gradients[:, 0], gradients[:, :1] - gradients[:, 1:], sds)[0]


@np.errstate(all="ignore")
def fit_approximate_conditional(
    joint: JointDensity, population: Floats, start: Floats, sds: Floats
) -> ConditionalGaussian:
    """Return the Gaussian at each group's mode, by damped Newton steps from `start`.

    The curvature is a secant over one sd on each side, so that it is finite at a kink.
    """
    tree, active_rows = joint.tree, np.arange(len(population))
    effects, sds = start.copy(), sds.copy()
    log_densities, gradient = _evaluate_groups(joint, population, effects)
    result, strictness = None, NEWTON.multivariate_factor if tree.depth > 1 else 1
    for iteration in range(NEWTON.max_iterations):
        differences, sds = _compute_secants(joint, population[active_rows], effects, sds)
        gaussian, step_lengths = _solve_newton_step(tree, effects, gradient, differences, sds)
        log_sd_changes = np.abs(np.log(gaussian.sds / sds))
        relaxation = strictness if iteration < NEWTON.strict_iterations else NEWTON.relaxation_factor
        is_unconverged = (step_lengths > relaxation * NEWTON.step_tolerance) | (
            log_sd_changes > relaxation * NEWTON.log_sd_tolerance
        )
        is_active = is_unconverged.any(axis=1) & np.isfinite(step_lengths).all(axis=1)
        if iteration == NEWTON.max_iterations - 1:
            gaussian.mean[(step_lengths > NEWTON.max_final_step).any(axis=1)] = np.nan
        if result is None:
            result = gaussian
        else:
            result.set_rows(active_rows, gaussian)
        if not is_active.any():
            break
        active_rows, step = active_rows[is_active], (gaussian.mean - effects)[is_active]
        effects, log_densities, gradient, is_stalled = _run_line_search(
            joint,
            population[active_rows],
            effects[is_active],
            step,
            log_densities[is_active],
            gradient[is_active],
        )
        # A stalled group is at a kink, which is taken as its mode.
        gradient[is_stalled[:, tree.group_of_effect]] = 0
        is_damped = iteration >= NEWTON.undamped_iterations
        sds = (np.sqrt(gaussian.sds * sds) if is_damped else gaussian.sds)[is_active]
    assert result is not None
    return result


def _build_perturbations(tree: EffectTree, sds: Floats) -> Floats:
    """Return a step of one sd for each position of a path: (points, depth, effects)."""
    return sds[:, None] * (tree.position_of_effect == np.arange(tree.depth)[:, None])


def _evaluate_groups(joint: JointDensity, population: Floats, effects: Floats) -> tuple[Floats, Floats]:
    """Return each group's log density, and the gradient in the effects."""
    terms, gradients = joint.evaluate_terms(population, effects[:, None])
    return joint.tree.sum_subtrees(terms[:, 0]), gradients[:, 0]


def _compute_secants(
    joint: JointDensity, population: Floats, centre: Floats, sds: Floats
) -> tuple[Floats, Floats]:
    """Return the decrease of the gradient per sd, by central differences, and the sds that were used."""
    tree = joint.tree
    differences, sds = np.empty((len(centre), tree.depth, tree.effect_count)), sds.copy()
    rows = np.arange(len(centre))
    for _ in range(NEWTON.max_secant_attempts):
        steps = _build_perturbations(tree, sds[rows])
        gradients = joint.evaluate_terms(population[rows], centre[rows, None] + np.hstack([-steps, steps]))[1]
        differences[rows] = (gradients[:, : tree.depth] - gradients[:, tree.depth :]) / 2
        rows = rows[~np.isfinite(differences[rows].sum(axis=(1, 2)))]
        if not len(rows):
            break
        sds[rows] /= NEWTON.secant_shrink_factor
    return differences, sds


def _solve_newton_step(
    tree: EffectTree, start: Floats, gradient: Floats, differences: Floats, sds: Floats
) -> tuple[ConditionalGaussian, Floats]:
    """Return the Gaussian with this gradient and curvature at `start`, and the step to its mean in its own sds.

    `differences[:, p]` is the decrease of the gradient when position p of every path increases by its sd. Effects are
    eliminated from the leaves upwards, which is a Cholesky factorisation with no fill-in.
    """
    point_count = len(start)
    new_sds, step_lengths = np.empty_like(start), np.empty_like(start)
    systems: list[Floats] = []
    for index, level in reversed(list(enumerate(tree.levels))):
        depth, local, block_count = level.depth, level.local_positions, level.block_count
        columns = differences[:, :depth, level.effects].reshape(point_count, depth, level.width, block_count)
        rows = (columns / sds[:, level.path][:, :, None]).swapaxes(1, 2)
        # The augmented matrix [precision | gradient] of each block's path.
        system = np.zeros((point_count, depth, depth + 1, block_count))
        system[:, local, :depth] = rows
        if level.width > 1:
            system[:, local, local] = (rows[:, :, local] + rows[:, :, local].swapaxes(1, 2)) / 2
        system[:, local, depth] = gradient[:, level.effects].reshape(point_count, level.width, block_count)
        diagonal = {p: np.abs(system[:, p, p]) for p in range(local.start, depth)}
        if systems:
            child_level = tree.levels[index + 1]
            schur_updates = systems[-1][:, :depth, [*range(depth), child_level.depth]]
            system += child_level.sum_by_parent(schur_updates, block_count)
        for p in reversed(range(local.start, depth)):
            curvature = np.maximum(diagonal[p], NEWTON.min_curvature / np.square(sds[:, level.path[p]]))
            new_sds[:, level.path[p]] = 1 / np.sqrt(curvature)
            pivot = np.maximum(np.abs(system[:, p, p]), NEWTON.min_relative_pivot * curvature)
            system[:, p, p] = pivot
            step_lengths[:, level.path[p]] = np.abs(system[:, p, depth]) / np.sqrt(pivot)
            multipliers = system[:, p, :p] / pivot[:, None]
            system[:, :p, :p] -= multipliers[:, :, None] * system[:, p, None, :p]
            system[:, :p, depth] -= multipliers * system[:, p, None, depth]
        systems.append(system)
    step, factors, log_determinants = _substitute_backward(tree, systems[::-1])
    return ConditionalGaussian(start + step, new_sds, factors, log_determinants), step_lengths


def _substitute_backward(tree: EffectTree, systems: list[Floats]) -> tuple[Floats, list[Floats], Floats]:
    """Solve the eliminated systems from the top level down. Return the step, the factors and their log determinants."""
    steps, factors, log_determinants = [], [], []
    parent_solution = None
    for level, system in zip(tree.levels, systems, strict=True):
        depth, local = level.depth, level.local_positions
        solution = np.zeros_like(system)
        if parent_solution is not None:
            solution[:, : local.start, [*range(local.start), depth]] = parent_solution[..., level.parents]
        log_determinant = np.zeros((len(system), level.block_count))
        for p in range(local.start, depth):
            pivot = system[:, p, p]
            if p:
                solution[:, p] = -(system[:, p, :p, None] * solution[:, :p]).sum(axis=1) / pivot[:, None]
            solution[:, p, depth] += system[:, p, depth] / pivot
            solution[:, p, p] = 1 / np.sqrt(pivot)
            log_determinant -= np.log(pivot) / 2
        steps.append(solution[:, local, depth].reshape(len(system), -1))
        factors.append(solution[:, local, :depth])
        log_determinants.append(log_determinant)
        parent_solution = solution
    return np.hstack(steps), factors, np.hstack(log_determinants)


def _run_line_search(
    joint: JointDensity,
    population: Floats,
    start: Floats,
    step: Floats,
    log_densities: Floats,
    gradient: Floats,
) -> tuple[Floats, Floats, Floats, Bools]:
    """Backtrack along each group's step until its log density does not decrease.

    Returns the new effects, log densities and gradient, and which groups stalled: (points, groups).
    """
    tree = joint.tree
    effects, log_densities, gradient = start.copy(), log_densities.copy(), gradient.copy()
    is_pending = np.ones(log_densities.shape, dtype=bool)
    is_stalled = np.zeros_like(is_pending)
    for backtrack in range(NEWTON.max_backtracks):
        rows = np.flatnonzero(is_pending.any(axis=1))
        if not len(rows):
            break
        # 1, 0.5, 0.18, 0.04, ...: faster than halving, since a step from a flat tail can be thousands of sds.
        fraction = 0.5 ** (backtrack * (backtrack + 3) / 4)
        trial = np.where(
            is_pending[rows][:, tree.group_of_effect], start[rows] + fraction * step[rows], effects[rows]
        )
        trial_log_densities, trial_gradient = _evaluate_groups(joint, population[rows], trial)
        tolerance = NEWTON.absolute_decrease_tolerance + NEWTON.relative_decrease_tolerance * np.abs(
            log_densities[rows]
        )
        is_accepted = is_pending[rows] & (trial_log_densities > log_densities[rows] - tolerance)
        effects[rows] = np.where(is_accepted[:, tree.group_of_effect], trial, effects[rows])
        gradient[rows] = np.where(is_accepted[:, tree.group_of_effect], trial_gradient, gradient[rows])
        log_densities[rows] = np.where(is_accepted, trial_log_densities, log_densities[rows])
        is_pending[rows] &= ~is_accepted
        if backtrack == NEWTON.stall_backtrack:
            is_stalled = is_pending & (
                tree.sum_subtrees(tree.sum_by_block(gradient * step)) < NEWTON.stall_slope
            )
            is_pending &= ~is_stalled
    return effects, log_densities, gradient, is_stalled
