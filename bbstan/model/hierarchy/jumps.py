"""The effects of a hierarchical program that have several modes, given all other parameters."""

import numpy as np

from bbstan.analysis.multimodality import find_solver_calls, has_multimodal_syntax
from bbstan.model.hierarchy.hyperparameters import find_global_hyperparameters
from bbstan.model.marginal.coordinates import locate_parameters
from bbstan.model.marginal.effects import find_group_effects
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.flow.jumps import Jump, find_jumps


def _list_coordinate_sets(model: Model) -> list[Ints]:
    """Return each vector of effects. The longest axis of a container is taken to index the groups."""
    coordinates = locate_parameters(model)
    containers = [coordinates[name] for name in find_group_effects(model)]
    return [
        row
        for indices in containers
        if indices.size
        for row in np.moveaxis(indices, np.argmax(indices.shape), -1).reshape(-1, max(indices.shape))
    ]


def find_effect_jumps(model: Model, points: Floats) -> list[Jump]:
    """Return `find_jumps` for the effects. `points` are posterior draws, with the coordinates on the last axis."""
    # At a distant point a solver can take minutes.
    if not has_multimodal_syntax(model.program) or find_solver_calls(model.program):
        return []
    points = points.reshape(-1, model.dims)
    # In this order the scan includes the largest scales, at which a distant mode has the most mass.
    points = points[points[:, find_global_hyperparameters(model)].sum(axis=1).argsort()]
    return find_jumps(model.target.log_density, points, _list_coordinate_sets(model))
