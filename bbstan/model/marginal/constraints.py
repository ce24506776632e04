"""The correspondence between a program whose effects sum to zero and its relaxed program.

In the relaxed program, subtracting t from a vector of effects and adding a multiple of t to other parameters, the
absorbers, leaves the likelihood unchanged. An intercept is the usual absorber. The original's point is the one on that
line that satisfies the constraint, and the original's density is the relaxed density integrated along the line, times
a function of the scale. `ConstraintMap` measures all of this on the two programs, and assumes none of it.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

import numpy as np

from bbstan.analysis.refusals import format_names
from bbstan.errors import UnsupportedModelError
from bbstan.model.marginal.coordinates import locate_parameters
from bbstan.model.marginal.grouping import Grouping
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.transforms.relaxation import ConstraintKind, RelaxedProgram


@dataclass(frozen=True)
class RelaxationSettings:
    """The tests that a relaxed program must pass. An sd is that of the effects' mean, tau / sqrt(J)."""

    gradient_tolerance: float = 1e-7
    """Relative. It applies to the residual of the absorbers' linear system, and to each coefficient in it."""
    extra_equation_count: int = 4
    """Beyond the number of unknowns in that system."""
    check_point_count: int = 4
    check_radius: float = 0.3
    """Of the check points around the mode, in the log of each scale."""
    check_shift: float = 3.0
    """In sds: how far the absorbers must be able to move."""
    max_shift_error: float = 0.01
    """In log likelihood, after that shift. The path of a bounded absorber is curved, and is integrated numerically."""
    path_step_count: int = 2
    """Of the Runge-Kutta method along that path."""
    absolute_tolerance: float = 1e-5
    relative_tolerance: float = 1e-10
    """These two apply to log densities that must be equal."""
    max_prior_curvature: float = 0.3
    """Of the absorbers' log prior, per squared sd. The relaxed program evaluates that prior before the shift."""
    max_prior_bias: float = 0.1
    """In posterior sds: the resulting error in an absorber or in the effects' scale, to leading order."""


RELAXATION = RelaxationSettings()


class Obstacle(Enum):
    """Why a constraint cannot be removed. Of those from several `RelaxedProgram`s, the last listed is reported."""

    NO_ABSORBER = "no parameter, such as an intercept, absorbs the mean of {effects}"
    DENSITY_MISMATCH = "the program without it has a different posterior"
    NOT_NORMAL = "the density of {effects} is not normal with mean 0"
    LIMITED_ABSORBER = "{absorbers} cannot absorb the mean of {effects} over its whole range"
    NARROW_PRIOR = "the prior of {absorbers} varies too much to absorb the mean of {effects}"


class NotRelaxableError(UnsupportedModelError):
    """Removing the constraint would change the model. The message is a clause that gives the cause."""

    def __init__(self, obstacle: Obstacle, effects: Collection[str], absorbers: Collection[str] = ()) -> None:
        absorber_list = format_names(absorbers) if absorbers else ""
        super().__init__(obstacle.value.format(effects=format_names(effects), absorbers=absorber_list))
        self.rank = list(Obstacle).index(obstacle)


class ConstraintMap:
    """Converts points between the original and the relaxed program. Call `verify_equivalence` before using it.

    It holds no reference to `model`, as `EffectsIntegral` does not.

    Parameters
    ----------
    model : Model
        The original.
    grouping : Grouping
        Of the relaxed program.
    relaxed : RelaxedProgram

    Raises
    ------
    NotRelaxableError
        If no parameter absorbs the effects' mean.
    """

    def __init__(self, model: Model, grouping: Grouping, relaxed: RelaxedProgram) -> None:
        self.kinds, self._added_indices, self._probe = relaxed.kinds, relaxed.added_indices, grouping.probe
        self._original, self._original_dims = model.select_fastest_engine().loaded, model.dims
        self._original_coordinates = locate_parameters(model)

        group_of_coordinate = grouping.map_coordinates_to_groups()
        vectors = [
            (kind, vector)
            for name, kind in self.kinds.items()
            for vector in _split_into_vectors(self._probe.coordinates[name], group_of_coordinate)
        ]
        self._directions = np.zeros((len(vectors), self._probe.model.dims))
        for direction, (_, vector) in zip(self._directions, vectors, strict=True):
            direction[vector] = 1
        self._lengths, self._is_relaxed = self._directions.sum(axis=1), self._directions.any(axis=0)
        self._is_centring = np.array([kind is ConstraintKind.CENTRING for kind, _ in vectors])
        self._is_soft = np.array([kind is ConstraintKind.SOFT for kind, _ in vectors])
        self._is_hard = ~(self._is_centring | self._is_soft)
        self._has_free_density = np.array([kind is ConstraintKind.FREE_ELEMENTS for kind, _ in vectors])
        self._effect_sds = np.ones(len(vectors))

        # The terms are the relaxed effects' density, the prior, and the rest, which a shift must not change.
        program = self._probe.program
        self._is_prior = np.arange(program.term_count) == program.prior_index
        self._is_density = np.zeros(program.term_count, dtype=bool)
        for slots, term_range in program.iter_slot_ranges():
            self._is_density[term_range] = not slots.variate_parameters.isdisjoint(self.kinds)
        self._is_invariant = ~(self._is_prior | self._is_density)

        self._absorbers = self._find_absorbers(np.flatnonzero(group_of_coordinate < 0))
        self._constant_rates: Floats | None = None
        self.has_correction = False

    @property
    def absorber_names(self) -> list[str]:
        coordinates = self._probe.coordinates
        return [name for name in coordinates if np.isin(coordinates[name], self._absorbers).any()]

    # Conversion of points.

    def constrain_points(self, points: Floats) -> Floats:
        """Return the original's points for rows of the relaxed program's. NaN rows stay NaN."""
        is_finite = np.isfinite(points).all(axis=1)
        result = np.full((len(points), self._original_dims), np.nan)
        if not is_finite.any():
            return result
        points = points[is_finite]
        shifts = self._compute_means(points)
        if self._is_soft.any():
            shifts *= 1 - self._is_soft * self._compute_sd_ratios(points)
        shifted = self._shift_points(points, shifts)
        shifted += (
            shifts * self._is_centring
        ) @ self._directions  # The original centres these effects itself.
        result[is_finite] = self._convert_to_original(shifted)
        return result

    def relax_points(self, original_points: Floats, rng: np.random.Generator) -> Floats:
        """Return the relaxed program's points for rows of the original's, drawing any mean that a constraint fixes."""
        points = self._convert_from_original(original_points)
        means = self._compute_means(points)
        points -= (means * self._is_centring) @ self._directions
        shifts = means
        if self._is_soft.any():
            shifts = means * np.where(self._is_soft, 1 / self._compute_sd_ratios(points) - 1, 1)
        if self._is_hard.any():
            precisions = np.where(self._is_hard, self._compute_precisions(points)[0], 1)
            slopes = self._evaluate_terms(points, self._is_density)[1] @ self._directions.T
            draws = slopes / precisions + rng.standard_normal(means.shape) / np.sqrt(precisions)
            shifts = np.where(self._is_hard, draws, shifts)
        return self._shift_points(points, -shifts)

    def _compute_means(self, points: Floats) -> Floats:
        return np.asarray(points @ self._directions.T / self._lengths)

    def _convert_to_original(self, points: Floats) -> Floats:
        """Change coordinates only. Effects under a hard constraint must already sum to zero."""
        result = np.empty((len(points), self._original_dims))
        for name, target in self._original_coordinates.items():
            values, kind = points[:, self._probe.coordinates[name]], self.kinds.get(name)
            if kind is ConstraintKind.DECLARED:
                values = _unconstrain_sum_to_zero(values)
            elif name in self._added_indices:
                values = np.delete(values, self._added_indices[name], axis=1)
            result[:, target] = values
        return result

    def _convert_from_original(self, original_points: Floats) -> Floats:
        result = np.empty((len(original_points), self._probe.model.dims))
        for name, source in self._original_coordinates.items():
            values, kind = original_points[:, source], self.kinds.get(name)
            if kind is ConstraintKind.DECLARED:
                values = _constrain_sum_to_zero(values)
            elif name in self._added_indices:
                index = self._added_indices[name] % (values.shape[1] + 1)
                values = np.insert(values, index, -values.sum(axis=1), axis=1)
            result[:, self._probe.coordinates[name]] = values
        return result

    # The absorbers.

    def _evaluate_terms(self, points: Floats, weights: Floats | Bools) -> tuple[Floats, Floats]:
        return self._probe.evaluate_weighted(points, weights.astype(float))

    def _sample_gradients(self, points: Floats, coordinates: Ints) -> tuple[Floats, Floats]:
        """Differentiate random combinations of the invariant terms, in `coordinates` and along each direction.

        Both results have the shape (points, combinations, ...).
        """
        rng, in_coordinates, in_directions = np.random.default_rng(0), [], []
        for _ in range(len(coordinates) + RELAXATION.extra_equation_count):
            weights = self._is_invariant * rng.standard_normal(len(self._is_invariant))
            gradients = np.nan_to_num(self._evaluate_terms(points, weights)[1])
            in_coordinates.append(gradients[:, coordinates])
            in_directions.append(gradients @ self._directions.T)
        return np.stack(in_coordinates, axis=1), np.stack(in_directions, axis=1)

    def _find_absorbers(self, population: Ints) -> Ints:
        """Return the population coordinates whose gradients reproduce the gradient along every direction."""
        gradients = self._sample_gradients(self._probe.points[1:], population)
        predictors, responses = (_normalize_columns(matrices[0])[0] for matrices in gradients)
        tolerance = RELAXATION.gradient_tolerance
        coefficients = np.linalg.lstsq(predictors, responses, rcond=None)[0]
        absorbers = population[(np.abs(coefficients) > tolerance).any(axis=1)]
        if not len(absorbers) or np.abs(predictors @ coefficients - responses).max() > tolerance:
            raise NotRelaxableError(Obstacle.NO_ABSORBER, self.kinds)
        return absorbers

    def _compute_rates(self, points: Floats) -> Floats:
        """Return the absorbers' change per unit of shift, of shape (points, absorbers, directions)."""
        if self._constant_rates is not None:
            return self._constant_rates
        predictors, responses = self._sample_gradients(points, self._absorbers)
        predictors, norms = _normalize_columns(predictors)
        return np.asarray(np.linalg.pinv(predictors) @ responses / norms.swapaxes(-1, -2))

    def _shift_points(self, points: Floats, shifts: Floats) -> Floats:
        """Subtract `shifts`, of shape (points, directions), from the effects, and let the absorbers compensate."""

        def compute_velocities(positions: Floats) -> Floats:
            velocities = -shifts @ self._directions
            velocities[:, self._absorbers] = (self._compute_rates(positions) @ shifts[..., None])[..., 0]
            return velocities

        if not self._probe.model.bijector.nonlinear_mask[self._absorbers].any():
            return points + compute_velocities(points)
        step = 1 / RELAXATION.path_step_count
        for _ in range(RELAXATION.path_step_count):
            stages = [compute_velocities(points)]
            for fraction in (0.5, 0.5, 1):
                stages.append(compute_velocities(points + fraction * step * stages[-1]))
            points = points + step * np.average(stages, axis=0, weights=[1, 2, 2, 1])
        return points

    # The density of the effects' mean.

    def _list_curvature_points(self, points: Floats) -> list[Floats]:
        """Return `points` with the relaxed effects at 0, and then with each vector at its effects' sd."""
        origins = np.where(self._is_relaxed, 0, points)
        return [origins, *(origins + step for step in self._effect_sds[:, None] * self._directions)]

    def _compute_precisions(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the precision of each vector's mean under the relaxed density, and its gradient in `points`."""
        gradients = np.stack(
            [self._evaluate_terms(rows, self._is_density)[1] for rows in self._list_curvature_points(points)],
            axis=1,
        )
        precisions = -(gradients[:, 1:] * self._directions).sum(axis=2) / self._effect_sds
        return precisions, -2 * (gradients[:, 1:] - gradients[:, :1]) / self._effect_sds[:, None] ** 2

    def _compute_soft_precisions(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the precision that a soft constraint adds to each mean, or else 0, and its gradient in `points`."""
        precisions = np.zeros((len(points), len(self._directions)))
        gradients = np.zeros((*precisions.shape, points.shape[1]))
        if not self._is_soft.any():
            return precisions, gradients
        origins, *displaced = self._list_curvature_points(points)
        origin_gradients = self._compare_gradients(origins)
        for index in np.flatnonzero(self._is_soft):
            changes, step = (
                self._compare_gradients(displaced[index]) - origin_gradients,
                self._effect_sds[index],
            )
            precisions[:, index], gradients[:, index] = (
                -changes @ self._directions[index] / step,
                -2 * changes / step**2,
            )
        return precisions, gradients

    def _compute_sd_ratios(self, points: Floats) -> Floats:
        """Return the factor by which a soft constraint narrows the normal distribution of each mean, or else 1."""
        precisions = np.where(self._is_soft, self._compute_precisions(points)[0], 1)
        return np.asarray(np.sqrt(precisions / (precisions + self._compute_soft_precisions(points)[0])))

    def _compare_gradients(self, points: Floats) -> Floats:
        """Return the original's gradient minus the relaxed one, in the parameters that the two declare alike."""
        original = self._original.log_density(self._convert_to_original(points), True)[1]
        differences = -self._probe.model.log_density_gradient(points)[1]
        for name, source in self._original_coordinates.items():
            if source.shape == (target := self._probe.coordinates[name]).shape:
                differences[:, target] += original[:, source]
        return differences

    @np.errstate(all="ignore")
    def compute_correction(self, population: Floats, coordinates: Ints) -> tuple[Floats, Floats]:
        """Return the log of the original's marginal density over the relaxed one, and its gradient.

        `population` holds rows of the relaxed program's `coordinates`. The ratio is 1 / tau for a hard constraint on
        effects of sd tau, and 1 / sqrt(tau^2 / J + s^2) for a soft one that gives their mean the sd s. It is
        constant where the original's density is normalised: under centring, and on the J - 1 free elements.
        """
        points = np.zeros((len(population), self._probe.model.dims))
        points[:, coordinates] = population
        precisions, gradients = self._compute_precisions(points)
        soft_precisions, soft_gradients = self._compute_soft_precisions(points)
        log_ratios, log_gradients = np.log(precisions), gradients / precisions[..., None]
        totals, is_soft = precisions + soft_precisions, self._is_soft
        log_ratios[:, is_soft] -= np.log(totals[:, is_soft])
        log_gradients[:, is_soft] -= ((gradients + soft_gradients) / totals[..., None])[:, is_soft]
        is_counted = ~(self._is_centring | self._has_free_density)
        return log_ratios[:, is_counted].sum(axis=1) / 2, log_gradients[:, is_counted].sum(axis=1)[
            :, coordinates
        ] / 2

    # Verification.

    @np.errstate(all="ignore")
    def verify_equivalence(self, mode: Floats, effect_sds: Floats) -> None:
        """Raise `NotRelaxableError` unless the two programs describe the same model, and finish the set-up.

        `mode` and `effect_sds` are from `estimate_effect_moments`, on the relaxed program.
        """
        self._effect_sds = np.sqrt(self._compute_means(np.square(mode) + np.square(effect_sds)))
        mean_sds, rng = self._effect_sds / np.sqrt(self._lengths), np.random.default_rng(0)
        noise = rng.uniform(-1, 1, (RELAXATION.check_point_count, len(mode)))
        is_scale = self._probe.model.bijector.nonlinear_mask.copy()
        is_scale[self._absorbers] = False
        points = mode + noise * np.where(self._is_relaxed, effect_sds, RELAXATION.check_radius * is_scale)
        all_points = np.vstack([points, self._probe.points])
        self._verify_log_densities(
            all_points, rng.standard_normal((len(all_points), len(mean_sds))) * mean_sds
        )

        rates = self._compute_rates(all_points)
        if np.allclose(rates, rates[0], rtol=1e-9, atol=1e-12):
            self._constant_rates = rates[0]
        self._verify_absorbers(points[:1], mean_sds)

        population = np.flatnonzero(~self._is_relaxed)
        corrections = self.compute_correction(all_points[:, population], population)[0]
        self.has_correction = bool(np.ptp(corrections) > RELAXATION.absolute_tolerance)

    def _verify_log_densities(self, points: Floats, means: Floats) -> None:
        """Require the original's log density to be the one that the relaxed program implies, up to a constant.

        Each vector of effects is given the mean in `means`, unless its constraint is hard.
        """
        points = points - self._compute_means(points) @ self._directions
        means = means * ~self._is_hard
        soft_points = points + (means * self._is_soft) @ self._directions
        points = points + means @ self._directions

        def compute_density(rows: Floats) -> Floats:
            return self._evaluate_terms(rows, self._is_density)[0]

        densities, gradients = self._evaluate_terms(points, self._is_density)
        actual = self._original.log_density(self._convert_to_original(points), True)[0]
        expected = self._probe.model.log_density(soft_points) - compute_density(soft_points) + densities
        expected -= (self._compute_soft_precisions(points)[0] * means**2).sum(axis=1) / 2
        # A density with a location would confound that with the absorbers.
        errors = [compute_density(np.where(self._is_relaxed, -points, points)) - densities]
        if not self._is_centring.all():
            precisions, slopes = self._compute_precisions(points)[0], gradients @ self._directions.T
            expected += (slopes**2 / precisions)[:, self._is_hard].sum(axis=1) / 2
            expected -= np.log(precisions[:, self._has_free_density]).sum(axis=1) / 2
            # Each mean must be normal, and independent of the others.
            shifts = -0.7 * self._effect_sds * ~self._is_centring
            quadratic = slopes @ shifts - precisions @ shifts**2 / 2
            errors.append(compute_density(points + shifts @ self._directions) - densities - quadratic)
        tolerances = RELAXATION.absolute_tolerance + RELAXATION.relative_tolerance * (
            np.abs(actual) + abs(actual[0])
        )
        if not (np.abs(errors) <= tolerances).all():
            raise NotRelaxableError(Obstacle.NOT_NORMAL, self.kinds)
        if not (np.abs((actual - expected) - (actual - expected)[0]) <= tolerances).all():
            raise NotRelaxableError(Obstacle.DENSITY_MISMATCH, self.kinds)

    def _verify_absorbers(self, point: Floats, mean_sds: Floats) -> None:
        """Require that shifting each mean leaves the likelihood unchanged, and the prior nearly so."""
        shifts = np.vstack([np.diag(mean_sds), -np.diag(mean_sds)])
        points, names = np.repeat(point, len(shifts), axis=0), self.absorber_names
        weights = self._is_invariant * np.random.default_rng(0).exponential(size=len(self._is_invariant))
        shifted = self._shift_points(points, RELAXATION.check_shift * shifts)
        log_likelihoods = self._evaluate_terms(np.vstack([point, shifted]), weights)[0]
        if not (np.abs(log_likelihoods - log_likelihoods[0]) <= RELAXATION.max_shift_error).all():
            raise NotRelaxableError(Obstacle.LIMITED_ABSORBER, self.kinds, names)
        log_priors = self._evaluate_terms(
            np.vstack([point, self._shift_points(points, shifts)]), self._is_prior
        )[0]
        forward, backward = np.split(log_priors[1:] - log_priors[0], 2)
        slopes, curvatures = np.abs(forward - backward) / 2, np.abs(forward + backward)
        # The log of the scale of J effects has an sd of about 1 / sqrt(2 J).
        biases = np.maximum(slopes * curvatures, (slopes**2 + curvatures) / np.sqrt(2 * self._lengths))
        if not ((curvatures <= RELAXATION.max_prior_curvature) & (biases <= RELAXATION.max_prior_bias)).all():
            raise NotRelaxableError(Obstacle.NARROW_PRIOR, self.kinds, names)


def _split_into_vectors(coordinates: Ints, group_of_coordinate: Ints) -> Ints:
    """Return rows of a parameter's coordinates, each of which runs along the axis that spans the most groups."""
    groups = group_of_coordinate[coordinates]
    axis = np.argmax([np.diff(groups, axis=axis).astype(bool).sum() for axis in range(groups.ndim)])
    return np.moveaxis(coordinates, int(axis), -1).reshape(-1, coordinates.shape[axis])


def _normalize_columns(matrices: Floats) -> tuple[Floats, Floats]:
    """Return the matrices with columns of length 1 or 0, and the divisors."""
    norms = np.linalg.norm(matrices, axis=-2, keepdims=True)
    norms[norms == 0] = 1
    return matrices / norms, norms


def _constrain_sum_to_zero(coordinates: Floats) -> Floats:
    """Apply Stan's transform for `sum_to_zero_vector`, a Helmert basis, along the last axis."""
    indices = np.arange(1, coordinates.shape[-1] + 1)
    scaled, zeros = coordinates / np.sqrt(indices * (indices + 1)), np.zeros((*coordinates.shape[:-1], 1))
    tail_sums = np.cumsum(scaled[..., ::-1], axis=-1)[..., ::-1]
    return np.concatenate([tail_sums, zeros], axis=-1) - np.concatenate([zeros, indices * scaled], axis=-1)


def _unconstrain_sum_to_zero(values: Floats) -> Floats:
    indices = np.arange(1, values.shape[-1])
    head_sums = np.cumsum(values[..., :-1], axis=-1)
    return np.asarray((head_sums - indices * values[..., 1:]) / np.sqrt(indices * (indices + 1)))
