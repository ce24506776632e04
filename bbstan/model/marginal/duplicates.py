"""The marginal density with one integral for each class of duplicate groups.

The engine loads the grouped program with each duplicate's effects and weight tied to its representative's. Their
operations are then the same, so the compact form of that program computes them once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bbstan.engines.protocol import LoadedProgram
from bbstan.model.marginal.joint import GroupedProgramDensity, StanJointDensity
from bbstan.model.marginal.rough_search import RoughFit, has_flat_direction
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.quadrature.duplicates import DuplicateGroups
from bbstan.numerics.quadrature.nesting import NO_INDEX
from bbstan.numerics.quadrature.state import unpack_state


@dataclass(frozen=True)
class MergingSettings:
    """Loading the tied program takes about 0.1 s, which few duplicates do not repay."""

    min_duplicates: int = 20
    max_distinct_share: float = 0.6
    point_count: int = 4
    point_spread: float = 3.0
    """In posterior sds, of the random points at which the groups are compared."""
    verification_tolerance: float = 1e-8
    """Between the tied program and the original, relative to 1 plus the largest value."""


MERGING = MergingSettings()


def _evaluate_scaled(loaded: LoadedProgram, factors: Floats, points: Floats) -> tuple[Floats, Floats]:
    """Evaluate `loaded` as a function of points that are first multiplied by `factors`."""
    values, gradients = loaded.log_density(points * factors, False)
    return values, gradients * factors


def merge_duplicate_groups(
    fit: RoughFit, program: GroupedProgramDensity, elements: Mapping[str, Ints]
) -> RoughFit:
    """Return `fit` with an integrator over the distinct groups, or unchanged if that would not be faster.

    `program` is the integrator's joint density. `elements` has the coordinate of each element of each effect.
    """
    (density, points), tree = fit, program.tree
    integrator, scale = density.integrator, density.scale
    if integrator.is_exact or len(tree.levels) > 1 or scale is None or has_flat_direction(density, scale):
        return fit
    if tree.group_count <= MERGING.min_duplicates or not program.loaded.engine.capabilities.in_process:
        return fit
    noise = np.random.default_rng(0).standard_normal((MERGING.point_count, len(scale)))
    # The spread falls to 0, so that one point is the mode.
    population = points[0] + np.linspace(0, MERGING.point_spread, len(noise))[:, None] * noise @ scale.T
    # An effect can be tied only to an element of the same parameter.
    parameter_of_coordinate = np.zeros(program.dims + 1, dtype=np.intp)
    for number, coordinates in enumerate(elements.values(), 1):
        parameter_of_coordinate[coordinates] = number
    labels = parameter_of_coordinate[program.effect_coordinates]
    if (labels[program.effect_coordinates != NO_INDEX] == 0).any():
        return fit
    duplicates = DuplicateGroups.from_terms(program, population, integrator.initial_state, labels)
    max_count = min(MERGING.max_distinct_share * tree.group_count, tree.group_count - MERGING.min_duplicates)
    if len(duplicates.representatives) > max_count or not (
        joint := _tie_groups(program, duplicates, elements)
    ):
        return fit
    integrator = integrator.merge_groups(joint, duplicates)
    if not _matches_original(joint, duplicates, population, unpack_state(integrator.initial_state)[0]):
        return fit
    return RoughFit(replace(density, integrator=integrator), points)


def _tie_groups(
    program: GroupedProgramDensity, duplicates: DuplicateGroups, elements: Mapping[str, Ints]
) -> StanJointDensity | None:
    """Return the joint density of the representatives, or None if the engine has no compact form of it."""
    effect_coordinates = duplicates.select_representatives(program.effect_coordinates)
    source_of_coordinate = np.arange(program.dims + 1)  # The last entry absorbs the padding's NO_INDEX.
    source_of_coordinate[program.effect_coordinates] = duplicates.expand_effects(effect_coordinates)
    ties = {
        name: np.unique(source_of_coordinate[coordinates], return_inverse=True)[1]
        for name, coordinates in elements.items()
    }
    ties[program.weight_name] = np.append(
        duplicates.class_of_group, duplicates.tree.group_count + np.arange(2)
    )
    if (loaded := program.loaded.tie_parameters(ties)) is None:
        return None

    kept = np.unique(source_of_coordinate[:-1])
    coordinates = np.where(
        effect_coordinates == NO_INDEX, NO_INDEX, np.searchsorted(kept, effect_coordinates)
    )
    effect_group_count = int((duplicates.representatives < program.effect_group_count).sum())
    # A tied weight multiplies the term of each duplicate, and the shared terms are divided among all the groups.
    weight_factors = np.append(
        1 / duplicates.class_sizes, [1, effect_group_count / program.effect_group_count]
    )
    scaled = partial(_evaluate_scaled, loaded, np.append(np.ones(len(kept)), weight_factors))
    return StanJointDensity(scaled, program.limits[:, kept], duplicates.tree, coordinates, effect_group_count)


def _matches_original(
    joint: StanJointDensity, duplicates: DuplicateGroups, population: Floats, modes: Floats
) -> bool:
    """Return whether every group's term, and the gradient under random weights, equal those of the untied program."""
    effects = np.tile(modes, (len(population), 1, 1))
    weights = np.random.default_rng(0).exponential(size=(len(population), len(duplicates.class_of_group) + 1))
    terms, gradients, _ = joint.evaluate_weighted(
        population, effects, duplicates.merge_weights(weights)[:, None]
    )
    expected = duplicates.joint.evaluate_weighted(
        population, duplicates.expand_effects(effects), weights[:, None]
    )
    return all(
        (
            np.abs(actual - values[:, 0]) <= MERGING.verification_tolerance * (1 + np.abs(values).max(axis=2))
        ).all()
        for actual, values in zip(
            (duplicates.expand_terms(terms[:, 0]), gradients[:, 0]), expected, strict=False
        )
    )
