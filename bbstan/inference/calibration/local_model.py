"""The weighted density near one point: its curvature, and the effect of deleting units on its optimum."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from bbstan.inference.calibration.deletions import Deletions
from bbstan.inference.calibration.thresholds import THRESHOLDS
from bbstan.model.marginal.density import MarginalDensity
from bbstan.model.weighted.density import WeightsAsData
from bbstan.model.weighted.design import Design
from bbstan.model.weighted.model import WeightedModel
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.optimization.mode import uses_central_differences
from bbstan.numerics.target import Objective


@dataclass(frozen=True)
class DeletionEffects:
    """Each array has a row for each deletion, in the whitened coordinates of a `LocalModel`."""

    deletions: Deletions
    linear_shifts: Floats
    """The change in the optimum to first order, as the infinitesimal jackknife has it."""
    newton_shifts: Floats
    """The change after one Newton step."""
    needs_refit: Bools
    information: Floats | None
    """The negative Hessian of the deleted log likelihood. None above `max_information_dims` parameters."""
    remaining_scores: Floats
    """The gradient of the log likelihood that the deletion leaves."""


@dataclass(frozen=True)
class LocalModel:
    """Coordinates x, with `point + scale @ x` unconstrained, in which the density's curvature is the identity."""

    weighted: WeightedModel
    point: Floats
    scale: Floats
    prior_weight: float
    gradient: Floats
    """At `point`. A refit tilts the objective to cancel it, so that `point` need not be an optimum."""
    penalty: Floats
    """The curvature that was added to directions flatter than `min_curvature`."""
    likelihood_information: Floats

    @classmethod
    def from_point(
        cls, weighted: WeightedModel, point: Floats, scale: Floats, prior_weight: float = 1.0
    ) -> "LocalModel | None":
        """Measure the curvature at `point`, where `scale @ scale.T` approximates the posterior's covariance.

        It returns None if there are too many parameters, each weight vector needs a program load, or the
        curvature is not finite.
        """
        dims, step = len(point), THRESHOLDS.difference_step
        if dims > THRESHOLDS.max_refit_dims or isinstance(weighted.density, WeightsAsData):
            return None
        is_central = uses_central_differences(dims, weighted.density.noise)
        offsets = np.vstack([scale.T, -scale.T, np.zeros(dims)] if is_central else [scale.T, np.zeros(dims)])
        points, curvatures = point + step * offsets, []
        # A second multiple of the likelihood separates it from the prior. At 0, the groups need no integral.
        other_multiplier = 0.0 if isinstance(weighted.density, MarginalDensity) else 2.0
        for multiplier in (other_multiplier, 1.0):
            weights = _append_prior_weight(weighted, np.full((1, weighted.count), multiplier), prior_weight)
            gradients = weighted.density.evaluate(points, weights[0])[1] @ scale
            backward, span = (gradients[dims:-1], 2) if is_central else (gradients[-1], 1)
            differences = (backward - gradients[:dims]) / (span * step)
            curvatures.append((differences + differences.T) / 2)
        if not np.isfinite(curvatures).all():
            return None
        eigenvalues, vectors = np.linalg.eigh(curvatures[1])
        raised = np.maximum(eigenvalues, THRESHOLDS.min_curvature)
        whitener = (vectors / np.sqrt(raised)) @ vectors.T
        return cls(
            weighted,
            point,
            scale @ whitener,
            prior_weight,
            gradients[-1] @ whitener,
            (vectors * (1 - eigenvalues / raised)) @ vectors.T,
            whitener @ (curvatures[0] - curvatures[1]) @ whitener / (other_multiplier - 1),
        )

    def _split_directions(self, directions: Floats) -> list[Floats]:
        size = max(4, THRESHOLDS.max_batch_values // (2 * self.weighted.count))
        return [directions[start : start + size] for start in range(0, len(directions), size)]

    def _evaluate_differences(self, directions: Floats) -> Floats:
        """Return the change in each weight's log likelihood over one step along each row of `directions`."""
        points = self.point + THRESHOLDS.difference_step * directions @ self.scale.T
        multiplier = (
            1.0 if self.weighted.density.weight_count > self.weighted.count else 1 / self.prior_weight
        )
        values = self.weighted.compute_log_likelihood(np.vstack([self.point, points]))
        with np.errstate(invalid="ignore"):
            differences = multiplier * (values[1:] - values[0]).T
        differences[~np.isfinite(differences)] = 0  # A step that leaves the support counts as no change.
        return differences

    def differentiate_weights(self, directions: Floats) -> Iterator[Floats]:
        """Yield each weight's score and information along `directions`, in batches (2, weights, directions)."""
        step = THRESHOLDS.difference_step
        for batch in self._split_directions(directions):
            forward, backward = np.hsplit(self._evaluate_differences(np.vstack([batch, -batch])), 2)
            yield np.array([(forward - backward) / (2 * step), -(forward + backward) / step**2])

    def measure_deletions(self, design: Design) -> DeletionEffects:
        """Partition the units into deletions, and take one Newton step for each."""
        dims, step = len(self.point), THRESHOLDS.difference_step
        axes = np.eye(dims)
        # Derivatives that do not fit in one batch are evaluated twice, which bounds the memory.
        cached = list(self.differentiate_weights(axes)) if len(self._split_directions(axes)) == 1 else None
        traces = reduce(
            np.add, (batch[1].sum(axis=1) for batch in cached or self.differentiate_weights(axes))
        )
        deletions = Deletions.from_design(design, design.sum_by_sampling_unit(traces[:, None])[:, 0])
        sums = [
            list(map(deletions.sum_deleted, batch)) for batch in cached or self.differentiate_weights(axes)
        ]
        score_sums, diagonal_sums = np.concatenate(sums, axis=-1)
        shifts = -score_sums[1]
        linear_shifts = shifts / deletions.min_inflation
        remaining_scores = score_sums[0].sum(axis=0) - score_sums[0]
        if dims > THRESHOLDS.max_information_dims:
            return DeletionEffects(
                deletions, linear_shifts, shifts, np.ones(len(deletions), dtype=bool), None, remaining_scores
            )

        # Index 0 of the first axis is for the deleted totals, and 1 for the losses.
        matrices = diagonal_sums[..., None] * axes
        rows, columns = np.triu_indices(dims, 1)
        if len(rows):
            batches = map(self._evaluate_differences, self._split_directions(axes[rows] + axes[columns]))
            pairs = np.concatenate([deletions.sum_deleted(batch) for batch in batches], axis=-1)
            singles = step * score_sums - step**2 / 2 * diagonal_sums
            mixed = (singles[..., rows] + singles[..., columns] - pairs) / step**2
            matrices[..., rows, columns] = matrices[..., columns, rows] = mixed
        # One-sided differences have an error of the order of the step, which the exact total mostly removes.
        matrices[0] += (self.likelihood_information - matrices[0].sum(axis=0)) / len(deletions)
        needs_refit = np.linalg.norm(matrices[0], axis=(1, 2)) > THRESHOLDS.refit_leverage
        stepped = ~needs_refit
        shifts[stepped] = np.linalg.solve(axes - matrices[1, stepped], shifts[stepped, :, None])[..., 0]
        return DeletionEffects(deletions, linear_shifts, shifts, needs_refit, matrices[0], remaining_scores)

    def _compute_tilts(self, objective: Objective, count: int) -> Floats:
        """Return `gradient` for each of `count` problems, less its part in directions that the deletion leaves flat.

        A tilt along such a direction would leave no optimum. Powers of the deleted information isolate that part,
        since its eigenvalue is 1 there and smaller elsewhere.
        """
        rows, step = np.arange(count), THRESHOLDS.difference_step
        flat_parts, length = np.tile(self.gradient, (count, 1)), np.linalg.norm(self.gradient)
        for _ in range(THRESHOLDS.flat_direction_power):
            offsets = step * flat_parts @ self.scale.T
            before, after = (objective(self.point + sign * offsets, rows)[1] for sign in (-1, 1))
            flat_parts -= (
                np.nan_to_num((before - after) @ self.scale) / (2 * step) + flat_parts @ self.penalty
            )
        # An observed information can have eigenvalues above 1, whose powers grow.
        is_projection = np.linalg.norm(flat_parts, axis=1, keepdims=True) <= length
        return np.asarray(self.gradient - flat_parts * is_projection)

    def refit(self, weights: Floats) -> Floats:
        """Return the shift of the optimum under each row of `weights`, by BFGS steps that all rows take together.

        The objective is tilted so that its optimum at unit weights is `point`. If that is a posterior mean, the shift
        approximates the change in that mean.
        """
        weighted, count, dims = self.weighted, len(weights), len(self.point)
        objective = weighted.density.bind_weights(_append_prior_weight(weighted, weights, self.prior_weight))

        rows, tilts = np.arange(count), self._compute_tilts(objective, count)

        def evaluate_tilted(shifts: Floats, rows: Ints) -> tuple[Floats, Floats]:
            values, gradients = objective(self.point + shifts @ self.scale.T, rows)
            penalties = shifts @ self.penalty
            return (
                values - (shifts * (tilts[rows] + penalties / 2)).sum(axis=1),
                gradients @ self.scale - tilts[rows] - penalties,
            )

        shifts, lengths = np.zeros((count, dims)), np.ones(count)
        inverses = np.tile(np.eye(dims), (count, 1, 1))
        with np.errstate(all="ignore"):
            values, gradients = evaluate_tilted(shifts, rows)
            first_order_shifts = gradients.copy()
            for _ in range(THRESHOLDS.refit_iterations):
                steps = lengths[rows, None] * np.einsum("rij,rj->ri", inverses[rows], gradients[rows])
                is_active = np.linalg.norm(steps, axis=1) > THRESHOLDS.refit_tolerance
                if not len(rows := rows[is_active]):
                    break
                steps = steps[is_active]
                new_values, new_gradients = evaluate_tilted(shifts[rows] + steps, rows)
                is_higher = (new_values > values[rows]) & np.isfinite(new_gradients).all(axis=1)
                lengths[rows] = np.where(is_higher, 1, lengths[rows] / 4)
                moved, steps = rows[is_higher], steps[is_higher]
                inverses[moved] = _update_inverses(
                    inverses[moved], steps, gradients[moved] - new_gradients[is_higher]
                )
                shifts[moved] += steps
                values[moved], gradients[moved] = new_values[is_higher], new_gradients[is_higher]
        # The density flattens towards a bound, where a tilt can leave it without an optimum.
        bounded_offsets = np.abs(shifts @ self.scale.T)[:, weighted.density.bijector.nonlinear_mask]
        has_diverged = (bounded_offsets > THRESHOLDS.max_bounded_shift).any(axis=1, keepdims=True)
        return np.where(has_diverged, first_order_shifts, shifts)


def _append_prior_weight(weighted: WeightedModel, weights: Floats, prior_weight: float) -> Floats:
    if weighted.density.weight_count > weighted.count:
        return np.column_stack([weights, np.full(len(weights), prior_weight)])
    return weights / prior_weight


def _update_inverses(inverses: Floats, steps: Floats, changes: Floats) -> Floats:
    """Apply the BFGS update to each inverse Hessian whose step met positive curvature."""
    curvatures = (steps * changes).sum(axis=1)
    rates = np.where(curvatures > 0, 1 / curvatures, 0)[:, None, None]
    images = np.einsum("rij,rj->ri", inverses, changes)
    cross = steps[:, :, None] * images[:, None, :]
    factors = rates + rates**2 * (changes * images).sum(axis=1)[:, None, None]
    return (
        inverses
        - rates * (cross + cross.transpose(0, 2, 1))
        + factors * steps[:, :, None] * steps[:, None, :]
    )
