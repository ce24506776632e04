"""The coordinates of a hierarchical program on which the curvature of the others depends."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bbstan.analysis.effects.candidates import Candidate, find_candidates, select_scale_names
from bbstan.frontend import ast
from bbstan.model.dispersed_search import find_outlier_free_log_scale
from bbstan.model.marginal.coordinates import count_parameter_elements, locate_elements, locate_parameters
from bbstan.model.marginal.effects import find_group_effects
from bbstan.model.marginal.joint_search import find_nonlinear_start
from bbstan.model.saturation import extrapolate_density, find_saturation_limits
from bbstan.model.stan import Model
from bbstan.model.weighted.loading import get_analyzer
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.target import Target
from bbstan.numerics.transport.marginal import LaplaceMarginal, OutlierFreeScale

MAX_HYPERPARAMETERS = 16
"""With more, an independence proposal is seldom accepted, and finite differences of the marginal are slow."""
_MAX_COUNT_WITH_CONTAINERS = 8
"""A constrained container that is no scale of an effect is a hyperparameter only within this total."""
_MAX_GLOBAL_COUNT = 32
"""Every coordinate is regressed on these, with a few hundred draws."""


class _GradientCost(NamedTuple):
    """In microseconds, on the embedded engine. A typical program is within a factor of 3."""

    per_call: float = 1.0
    per_parameter: float = 0.01
    per_data_element: float = 0.003


def estimate_gradient_cost(model: Model) -> float:
    cost = _GradientCost()
    return cost.per_call + cost.per_parameter * model.dims + cost.per_data_element * model.data_size


def _is_location(type_spec: ast.TypeSpec) -> bool:
    """Return True for cutpoints, and for a coefficient whose bounds only stand for a wide prior."""
    return type_spec.kind == "ordered" or isinstance(type_spec.lower, ast.Unary)


def _list_candidates(model: Model) -> list[Candidate]:
    return find_candidates(get_analyzer(model).split_terms(()), count_parameter_elements(model))


def find_scale_names(model: Model, effects: Collection[str]) -> set[str]:
    """Return the parameters that multiply `effects`, or that their densities read except as a location."""
    return select_scale_names(_list_candidates(model), effects)


def find_local_scale_names(model: Model, effects: Collection[str]) -> set[str]:
    """Return the bounded `effects` that multiply others, as a horseshoe's local scales do."""
    coordinates = locate_parameters(model)
    names = {name for item in _list_candidates(model) if item.name in effects for name in item.multipliers}
    return {
        name for name in names.intersection(effects) if model.bijector.nonlinear_mask[coordinates[name]].any()
    }


def find_hyperparameters(model: Model, effects: Collection[str] | None = None) -> Ints:
    """Return the coordinates of the effects' scales, and of other constrained parameters such as a residual sd.

    `effects` defaults to those that static analysis finds. The result is empty if there are none.
    """
    effects = find_group_effects(model) if effects is None else effects
    if not effects:
        return np.empty(0, dtype=np.intp)
    coordinates = {name: indices.ravel() for name, indices in locate_parameters(model).items()}
    is_chosen = np.zeros(model.dims, dtype=bool)
    for name in find_scale_names(model, effects):
        # Effects that multiply others, as an item's discrimination does, are too many to propose at once.
        is_chosen[coordinates[name]] = (
            name not in effects or len(coordinates[name]) <= _MAX_COUNT_WITH_CONTAINERS
        )
    declarations = model.program.get_declarations("parameters")
    for declaration in sorted(declarations, key=lambda item: len(coordinates[item.name])):
        indices = coordinates[declaration.name]
        if declaration.name in effects or _is_location(declaration.type_spec):
            continue
        has_room = len(indices) == 1 or is_chosen.sum() + len(indices) <= _MAX_COUNT_WITH_CONTAINERS
        is_chosen[indices] |= has_room and model.bijector.nonlinear_mask[indices].any()
    return np.flatnonzero(is_chosen)


def find_global_hyperparameters(model: Model) -> Ints:
    """Return `find_hyperparameters` without its largest containers, such as local scales, if there are many."""
    indices = find_hyperparameters(model)
    for container in sorted(locate_parameters(model).values(), key=np.size, reverse=True):
        if len(indices) > _MAX_GLOBAL_COUNT:
            indices = np.setdiff1d(indices, container)
    return indices


def has_product_of_effects(model: Model) -> bool:
    """Return True if some effects scale others, as item discriminations do, and are not among the hyperparameters."""
    coordinates, effects = locate_parameters(model), find_group_effects(model)
    scale_names = find_scale_names(model, effects).intersection(effects)
    return any(coordinates[name].size > _MAX_COUNT_WITH_CONTAINERS for name in scale_names)


def find_hierarchy_start(model: Model) -> Floats | None:
    """Return a point at which a nonlinear hierarchy fits its data, or None for any other program."""
    return find_nonlinear_start(model, find_group_effects(model))


def find_effect_limits(model: Model) -> Floats:
    """Return `find_saturation_limits` for the effects that static analysis finds."""
    return find_saturation_limits(model.bijector, locate_elements(model, find_group_effects(model)))


def build_hierarchy_target(model: Model) -> Target:
    """Return the posterior, with the tails in which a bounded effect rounds to its bound."""
    target = model.target
    return replace(target, log_density=extrapolate_density(target.log_density, find_effect_limits(model)))


def build_laplace_marginal(model: Model, effects: Collection[str] | None = None) -> LaplaceMarginal | None:
    """Return None unless the program has between 1 and MAX_HYPERPARAMETERS hyperparameters, and other parameters."""
    hyperparameters = find_hyperparameters(model, effects)
    if not 0 < len(hyperparameters) <= min(MAX_HYPERPARAMETERS, model.dims - 1):
        return None
    return LaplaceMarginal.from_target(
        build_hierarchy_target(model),
        hyperparameters,
        estimate_gradient_cost(model),
        find_hierarchy_start(model),
        find_outlier_free_scale(model, hyperparameters, effects or find_group_effects(model)),
    )


def find_outlier_free_scale(
    model: Model, hyperparameters: Ints, effects: Collection[str]
) -> OutlierFreeScale | None:
    """Return None unless the likelihood can treat a distant group as noise."""
    if not len(hyperparameters) or (log_scale := find_outlier_free_log_scale(model, model.program)) is None:
        return None
    coordinates, is_scale = locate_parameters(model), np.zeros(model.dims, dtype=bool)
    for name in find_scale_names(model, effects):
        is_scale[coordinates[name]] = True
    return OutlierFreeScale(
        log_scale, model.bijector.nonlinear_mask[hyperparameters], is_scale[hyperparameters]
    )
