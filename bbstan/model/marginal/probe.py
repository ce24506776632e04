"""Numerical experiments on a grouped program in which every term has a separate weight.

The gradient in a weight is that term's value, so perturbing parameters shows which terms depend on them.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from bbstan.analysis.effects.unobserved import is_censored
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.optimization import draw_random_starts
from bbstan.numerics.quadrature.incidence import Incidence, find_incidence
from bbstan.numerics.quadrature.nesting import NO_INDEX, Nesting, VariableCells, find_nesting
from bbstan.runtime import processes
from bbstan.transforms.grouping.program import GroupedProgram


@dataclass(frozen=True)
class ProbeSettings:
    """Distances are on the unconstrained scale."""

    max_batch_elements: int = 2**22
    """Points times weights, in one call of the program (32 MB)."""
    point_radii: tuple[float, float] = (0.3, 0.002)
    """Of the two base points. With covariates of large magnitude a term may be saturated at the first."""
    perturbation_range: tuple[float, float] = (0.02, 0.04)
    """Each coordinate has a different perturbation, so that two cannot cancel in a difference."""
    distant_shifts: tuple[float, ...] = (-7.0, -2.5, 2.5, 7.0)
    """Of all effects, for a second attempt. Near 0, a term such as `exp(-exp(u) * days)` underflows to a constant."""
    curvature_step: float = 1e-3


@dataclass(frozen=True)
class ScaleTestSettings:
    """The test of whether rescaling a parameter is equivalent to changing other parameters, as in `tau * z`."""

    tolerance: float = 0.3
    """On the relative residual. It allows for kinks, and for the jitter in a Gaussian process."""
    strict_tolerance: float = 5e-4
    """For likelihoods written as arithmetic, which may hide a mixture. Mixing proportions pass `tolerance`."""
    rescaling_step: float = 1e-3
    """Relative."""
    min_response: float = 2e-11
    """Of the terms to that step, relative to their size. With less, rounding error can exceed `strict_tolerance`."""
    scale_step: float = 1e-4
    """On the unconstrained scale."""
    peer_radius: float = 1.5
    """Of the random displacement that moves lower-level effects off the centre of their density."""
    rank_tolerance: float = 1e-6
    """On relative singular values. Smaller ones are finite-difference error."""
    max_terms: int = 5000
    max_scale_coordinates: int = 300
    """These two limit the size of the least-squares problem."""


PROBE = ProbeSettings()
SCALE_TEST = ScaleTestSettings()


class TermProbe:
    """Evaluates each term at chosen points, and infers the program's structure from the values.

    Parameters
    ----------
    model : Model
    program : GroupedProgram
    coordinates : mapping
        From `locate_parameters`.
    """

    def __init__(self, model: Model, program: GroupedProgram, coordinates: Mapping[str, Ints]) -> None:
        self.model, self.program, self.coordinates = model, program, coordinates
        data = program.build_data(np.arange(program.term_count), program.term_count)
        self._loaded = model.load_variant(program.source.text, data, name="the grouped form", jacobian=False)
        self._cells_by_name: dict[str, VariableCells | None] = {}

    @cached_property
    def points(self) -> Floats:
        """Two base points with a finite density, one for each of `PROBE.point_radii`."""
        rng, target = np.random.default_rng(0), self.model.target
        return np.vstack([draw_random_starts(target, 1, rng, radius) for radius in PROBE.point_radii])

    @cached_property
    def _base_terms(self) -> Floats:
        return np.vstack(list(self._iterate_terms(self.points)))

    @cached_property
    def is_observation(self) -> Bools:
        """Which terms belong to the likelihood."""
        is_observation = np.arange(self.program.term_count) < self.program.row_count
        if any(slots.is_likelihood for slots, _ in self.program.iter_slot_ranges()):
            for slots, term_range in self.program.iter_slot_ranges():
                is_observation[term_range] = slots.is_likelihood
            # A slot vector may be longer than its statement needs, and the unused terms are zero.
            is_observation &= (self._base_terms != 0).any(axis=0)
        return is_observation

    def _iterate_gradients(self, points: Floats, weights: Floats) -> Iterator[Floats]:
        """Yield the gradients in the parameters and then in the weights, for one batch of points at a time."""
        batch_count = 1 + len(points) * len(weights) // PROBE.max_batch_elements
        for batch in np.array_split(points, min(batch_count, len(points))):
            processes.raise_if_stopping()
            rows = np.hstack([batch, np.broadcast_to(weights, (len(batch), len(weights)))])
            yield self._loaded.log_density(rows, False)[1]

    def _iterate_terms(self, points: Floats) -> Iterator[Floats]:
        for gradients in self._iterate_gradients(points, np.ones(self.program.term_count)):
            yield gradients[:, self.model.dims :]

    def evaluate_weighted(self, points: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Return the weighted sum of the terms at each point, and its gradient in the parameters."""
        dims, is_used, sums, gradients = self.model.dims, weights != 0, [], []
        for batch in self._iterate_gradients(points, weights):
            sums.append(batch[:, dims:][:, is_used] @ weights[is_used])
            gradients.append(batch[:, :dims].copy())
        return np.concatenate(sums), np.vstack(gradients)

    # Which terms read which effects.

    def find_nesting(self, effects: Sequence[str], unobserved: Collection[str]) -> Nesting | None:
        """Return the groups of `effects`, or None if there are none. Those in `unobserved` define no groups."""
        variables, is_observation = [], self.is_observation.copy()
        for name in effects:
            cells = self._find_cells(name)
            if cells is None or (cells.terms == self.program.prior_index).any():
                return None
            variables.append(replace(cells, defines_groups=name not in unobserved))
            if name in unobserved and is_censored(self.model.program, name):
                is_observation[cells.terms] = True
        return find_nesting(self._attach_effect_free_rows(variables), is_observation)

    def count_max_observations(self, name: str) -> int | None:
        """Return the most observations that read one cell of a parameter, or None if a term reads too many cells."""
        cells = self._find_cells(name)
        if cells is None:
            return None
        return int(np.bincount(cells.cells[self.is_observation[cells.terms]]).max(initial=0))

    def _find_cells(self, name: str) -> VariableCells | None:
        if name not in self._cells_by_name:
            coordinates = self.coordinates[name]
            incidence = self._find_incidence(coordinates)
            for slots, term_range in self.program.iter_slot_ranges():
                # The Jacobian of `multiplier=tau` is constant in its element, but belongs to that element's group.
                if incidence and slots.jacobian_parameter == name:
                    incidence = incidence.add_pairs(np.arange(term_range.start, term_range.stop), coordinates)
            self._cells_by_name[name] = (
                VariableCells.from_incidence(coordinates, incidence) if incidence else None
            )
        return self._cells_by_name[name]

    def _find_incidence(self, coordinates: Ints) -> Incidence | None:
        incidence = find_incidence(partial(self._detect_changes, self.points, self._base_terms), coordinates)
        if incidence is None:
            return None
        observed_coordinates = np.unique(incidence.coordinates[self.is_observation[incidence.terms]])
        if len(observed_coordinates) == coordinates.size:
            return incidence
        return find_incidence(partial(self._detect_changes, *self._extended_points_and_terms), coordinates)

    @cached_property
    def _extended_points_and_terms(self) -> tuple[Floats, Floats]:
        """The base points and those of `PROBE.distant_shifts`, with the terms at each."""
        distant_points = np.tile(self.points[0], (len(PROBE.distant_shifts), 1))
        for name in self.program.effects:
            distant_points[:, self.coordinates[name].ravel()] += np.array(PROBE.distant_shifts)[:, None]
        terms = np.vstack(list(self._iterate_terms(distant_points)))
        is_finite = np.isfinite(terms).all(axis=1)
        return np.vstack([self.points, distant_points[is_finite]]), np.vstack(
            [self._base_terms, terms[is_finite]]
        )

    def _detect_changes(self, points: Floats, terms_at_points: Floats, coordinate_sets: list[Ints]) -> Bools:
        """A `ChangeDetector`, given its first two arguments. A change at any of `points` counts."""
        is_changed = np.zeros((len(coordinate_sets), self.program.term_count), dtype=bool)
        perturbations = np.random.default_rng(1).uniform(*PROBE.perturbation_range, self.model.dims)
        for point, base_terms in zip(points, terms_at_points, strict=True):
            perturbed_points = np.tile(point, (len(coordinate_sets), 1))
            for row, coordinates in zip(perturbed_points, coordinate_sets, strict=True):
                row[coordinates] += perturbations[coordinates]
            batches = self._iterate_terms(perturbed_points)
            is_changed |= np.vstack([(terms != base_terms) & ~np.isnan(terms) for terms in batches])
        return is_changed

    def _attach_effect_free_rows(self, variables: list[VariableCells]) -> list[VariableCells]:
        """Assign each row that reads no effect to its group, using an index array that agrees on all other rows.

        Examples are the rows with x = 0 under a varying slope, and the zeros of a hurdle model.
        """
        row_count = self.program.row_count
        is_effect_free = self.is_observation[:row_count].copy()
        for variable in variables:
            if variable.defines_groups:
                is_effect_free[variable.terms[variable.terms < row_count]] = False
        for position, variable in enumerate(variables):
            if not is_effect_free.any() or not (variable.is_factor and variable.defines_groups):
                continue
            cell_of_row = variable.map_terms_to_cells(self.program.term_count)[:row_count]
            has_cell = cell_of_row != NO_INDEX
            for index_array in self._iterate_index_arrays(len(variable)):
                if has_cell.any() and (index_array == cell_of_row)[has_cell].all():
                    extended = variable.add_pairs(np.flatnonzero(is_effect_free), index_array[is_effect_free])
                    return [*variables[:position], extended, *variables[position + 1 :]]
        return variables

    def _iterate_index_arrays(self, cell_count: int) -> Iterator[Ints]:
        """Yield the data that could map rows to `cell_count` cells, zero-based and repeated for each outcome."""
        row_count = self.program.row_count
        for values in (*map(np.asarray, self.model.data.values()), np.arange(1, cell_count + 1)):
            is_integer_array = values.ndim == 1 and values.size and values.dtype.kind in "iu"
            if (
                is_integer_array
                and row_count % len(values) == 0
                and values.min() >= 1
                and values.max() <= cell_count
            ):
                yield np.tile(values - 1, row_count // len(values))

    # Whether a parameter is an effect.

    def has_measurable_effect(self, name: str, point: Floats) -> bool:
        """Return whether the likelihood's response to rescaling `name` at `point` is well above rounding error."""
        points = np.tile(point, (2, 1))
        points[1, self.coordinates[name]] *= 1 + SCALE_TEST.rescaling_step
        terms, rescaled_terms = np.vstack(list(self._iterate_terms(points)))[:, self.is_observation]
        return bool(np.linalg.norm(rescaled_terms - terms) > SCALE_TEST.min_response * np.linalg.norm(terms))

    def is_scaled_by(
        self, name: str, scales: Sequence[str], peers: Sequence[str], is_strict: bool, base_point: Floats
    ) -> bool:
        """Return whether rescaling `name` is equivalent to changing `scales`, in all terms but its own density.

        `peers` may be rescaled with it, since they may share its scale. `name` must be near 0 at `base_point`.
        """
        # An upper level may affect the data only through the density of a lower level.
        is_relevant = self.is_observation.copy()
        for slots, term_range in self.program.iter_slot_ranges():
            is_relevant[term_range] |= (
                bool(slots.variate_parameters)
                and name not in slots.variate_parameters
                and not slots.jacobian_parameter
            )
        terms = np.flatnonzero(is_relevant & (self._base_terms != 0).any(axis=0))
        terms = terms[:: 1 + len(terms) // SCALE_TEST.max_terms]
        # The same change of `scales` must serve for both signs. In `rate * exp(x * beta)` it would serve for one.
        negated_point = base_point.copy()
        negated_point[self.coordinates[name]] *= -1
        differentiate = partial(
            self._differentiate_terms, rescaled=[name, *peers], scales=scales, terms=terms
        )
        derivatives = [differentiate(base_point), differentiate(negated_point)]
        tolerance = SCALE_TEST.strict_tolerance if is_strict else SCALE_TEST.tolerance
        if _is_first_column_spanned(
            [matrix[self.is_observation[terms]] for matrix in derivatives], tolerance
        ):
            return True
        if not _is_first_column_spanned(derivatives, tolerance):
            return False
        # At the centre of a lower level's density only its normaliser varies, so a correlation can mimic a scale.
        displaced_point, radius = base_point.copy(), SCALE_TEST.peer_radius
        for peer in peers:
            coordinates = self.coordinates[peer]
            displaced_point[coordinates] += np.random.default_rng(0).uniform(
                -radius, radius, coordinates.shape
            )
        displaced_derivatives = differentiate(displaced_point)
        return not displaced_derivatives[:, 0].any() or _is_first_column_spanned(
            [displaced_derivatives], tolerance
        )

    def _differentiate_terms(
        self, point: Floats, rescaled: Sequence[str], scales: Sequence[str], terms: Ints
    ) -> Floats:
        """Return central differences of `terms`: a column for each of `rescaled`, then for each scale coordinate."""
        scale_coordinates = np.concatenate([self.coordinates[name].ravel() for name in scales])
        scale_coordinates = scale_coordinates[: SCALE_TEST.max_scale_coordinates]
        steps = np.zeros((len(rescaled) + len(scale_coordinates), len(point)))
        for step, name in zip(steps, rescaled, strict=False):
            coordinates = self.coordinates[name]
            is_log_scale = self.model.bijector.nonlinear_mask[coordinates]
            step[coordinates] = SCALE_TEST.rescaling_step * np.where(is_log_scale, 1, point[coordinates])
        steps[len(rescaled) + np.arange(len(scale_coordinates)), scale_coordinates] = SCALE_TEST.scale_step
        forward, backward = (
            np.vstack([batch[:, terms] for batch in self._iterate_terms(point + sign * steps)])
            for sign in (1, -1)
        )
        return np.nan_to_num(forward - backward).T

    def estimate_prior_precisions(self, point: Floats, coordinates: Ints) -> Floats:
        """Return the curvature, in each of `coordinates`, of the terms that are not observations."""
        points, step = np.tile(point, (2, 1)), PROBE.curvature_step
        points[:, coordinates] += [[-step], [step]]
        gradients = np.vstack(list(self._iterate_gradients(points, (~self.is_observation).astype(float))))
        backward, forward = gradients[:, coordinates]
        return np.asarray((backward - forward) / (2 * step))


def _is_first_column_spanned(matrices: Sequence[Floats], tolerance: float) -> bool:
    """Return whether one linear combination of the other columns gives the first column in all of `matrices`."""
    if not all(matrix[:, 0].any() for matrix in matrices):
        return False
    columns = np.vstack([matrix / np.linalg.norm(matrix[:, 0]) for matrix in matrices])
    columns /= np.maximum(np.linalg.norm(columns, axis=0), 1e-300)
    response, predictors = columns[:, 0], columns[:, 1:]
    residual = (
        response - predictors @ np.linalg.lstsq(predictors, response, rcond=SCALE_TEST.rank_tolerance)[0]
    )
    return bool(np.linalg.norm(residual) < tolerance)
