"""The grouped Stan program as the joint density that quadrature integrates."""

from functools import partial

import numpy as np

from bbstan.model.marginal.coordinates import locate_elements
from bbstan.model.saturation import extrapolate_density, find_saturation_limits
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.quadrature.nesting import NO_INDEX, Nesting
from bbstan.numerics.quadrature.tree import EffectTree
from bbstan.numerics.target import LogDensity
from bbstan.runtime import processes
from bbstan.transforms.grouping.program import GroupedProgram


class StanJointDensity:
    """A `JointDensity` whose terms are the grouped program's gradient in its weights.

    The program has a weight for each block, then one for the prior, then one for the shared terms. Those belong to
    the groups but read no effect, as `- J * log(tau)` does beside a density written as arithmetic, and are divided
    equally among the groups. The effects that pad a narrow block are standard normal.
    """

    def __init__(
        self,
        log_density: LogDensity,
        limits: Floats,
        tree: EffectTree,
        coordinates: Ints,
        effect_group_count: int,
    ) -> None:
        """`limits` are those of `find_saturation_limits`, for the coordinates of `log_density` before its weights.

        The other arguments are as in `Nesting`.
        """
        self._log_density = extrapolate_density(log_density, limits)
        self.limits, self.dims = limits, limits.shape[1]
        self.tree, self.effect_group_count = tree, effect_group_count
        self.effect_coordinates, self.weight_count = coordinates, tree.block_count + 2
        self._padding, unpadded = (
            np.flatnonzero(coordinates == NO_INDEX),
            np.flatnonzero(coordinates != NO_INDEX),
        )
        effect_coordinates = coordinates[unpadded]
        self.population_coordinates = np.delete(np.arange(self.dims), effect_coordinates)
        self._unpadded, self._unpadded_coordinates = (
            _convert_to_slice(unpadded),
            _convert_to_slice(effect_coordinates),
        )

    def assemble_points(self, population: Floats, effects: Floats, extra_count: int = 0) -> Floats:
        """Return the original program's unconstrained points, followed by `extra_count` uninitialised coordinates."""
        points = np.empty((*effects.shape[:-1], self.dims + extra_count))
        points[..., self.population_coordinates] = population
        points[..., self._unpadded_coordinates] = effects[..., self._unpadded]
        return points

    def evaluate_terms(self, population: Floats, effects: Floats) -> tuple[Floats, Floats]:
        gradients = self._compute_gradients(population, effects, None)
        return self._extract_terms(gradients, effects), self._extract_effect_gradients(
            gradients, effects, None
        )

    def evaluate_weighted(
        self, population: Floats, effects: Floats, weights: Floats
    ) -> tuple[Floats, Floats, Floats]:
        gradients = self._compute_gradients(population, effects, weights)
        return (
            self._extract_terms(gradients, effects),
            gradients[..., self.population_coordinates],
            self._extract_effect_gradients(gradients, effects, weights),
        )

    def is_separable(self, population: Floats, modes: Floats, sds: Floats) -> bool:
        """Return whether moving a random half of the groups' effects by `sds` leaves all other terms unchanged.

        The groups were found at other points, where a term may have been too flat to show every effect that it reads.
        """
        tree = self.tree
        halves = np.random.default_rng(0).random((2, tree.group_count)) < 0.5
        is_moved = np.vstack([np.zeros(tree.group_count, dtype=bool), halves, ~halves])
        effects = modes + sds * is_moved[:, tree.group_of_effect]
        terms = self.evaluate_terms(population[None], effects[None])[0][0]
        is_fixed = np.column_stack([~is_moved[:, tree.group_of_block], np.ones(len(is_moved), dtype=bool)])
        rounding_error = 1e-6 + 1e-10 * np.abs(terms)
        return not (np.abs(terms - terms[0]) > rounding_error)[is_fixed].any()

    def _compute_gradients(self, population: Floats, effects: Floats, weights: Floats | None) -> Floats:
        """Return the gradient in the parameters and then in the weights. `weights=None` stands for unit weights."""
        processes.raise_if_stopping()
        points = self.assemble_points(population[:, None], effects, self.weight_count)
        if weights is None:
            points[..., self.dims :] = 1
        else:
            points[..., self.dims : -1] = weights
            points[..., -1] = weights[..., : self.effect_group_count].mean(axis=-1)
        gradients = self._log_density(points.reshape(-1, points.shape[-1]))[1]
        return gradients.reshape(points.shape)

    def _extract_effect_gradients(self, gradients: Floats, effects: Floats, weights: Floats | None) -> Floats:
        if not len(self._padding):
            return gradients[..., self._unpadded_coordinates]
        effect_gradients = -effects if weights is None else -effects * weights[..., self.tree.block_of_effect]
        effect_gradients[..., self._unpadded] = gradients[..., self._unpadded_coordinates]
        return effect_gradients

    def _extract_terms(self, gradients: Floats, effects: Floats) -> Floats:
        terms, shared_terms = gradients[..., self.dims : -1], gradients[..., -1:]
        if shared_terms.any():
            terms[..., : self.effect_group_count] += shared_terms / self.effect_group_count
        if len(self._padding):
            squares = np.zeros_like(effects)
            squares[..., self._padding] = np.square(effects[..., self._padding])
            terms[..., :-1] -= self.tree.sum_by_block(squares) / 2
        return terms


class GroupedProgramDensity(StanJointDensity):
    """Loads `program` with one weight for each block of `nesting`."""

    def __init__(self, model: Model, program: GroupedProgram, nesting: Nesting) -> None:
        prior_index, shared_index = nesting.tree.block_count, nesting.tree.block_count + 1
        weight_of_term = np.where(nesting.block_of_term == NO_INDEX, shared_index, nesting.block_of_term)
        weight_of_term[program.prior_index] = prior_index
        data = program.build_data(weight_of_term, shared_index + 1)
        self.loaded = model.load_variant(program.source.text, data, name="the grouped form", jacobian=False)
        self.weight_name = f"{program.prefix}weight"
        limits = find_saturation_limits(model.bijector, locate_elements(model, program.effects))
        log_density = partial(self.loaded.log_density, jacobian=False)
        super().__init__(log_density, limits, nesting.tree, nesting.coordinates, nesting.effect_group_count)


def _convert_to_slice(indices: Ints) -> Ints | slice:
    """Return consecutive indices as a slice, which numpy copies several times faster, and others unchanged."""
    return slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices
