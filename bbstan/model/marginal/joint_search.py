"""A point at which a nonlinear multilevel program fits its data.

The joint density is cheap enough for many dispersed starts, which a marginal density is not.
"""

from collections.abc import Collection
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np

from bbstan.analysis.effects.candidates import find_candidates, select_scale_names
from bbstan.errors import WeightingError
from bbstan.model.dispersed_search import draw_search_starts, find_highest_point, needs_dispersed_search
from bbstan.model.marginal.coordinates import count_parameter_elements, locate_parameters
from bbstan.model.stan import Model
from bbstan.model.weighted.loading import get_analyzer
from bbstan.numerics.arrays import Floats
from bbstan.numerics.target import fix_coordinates

_optima: WeakKeyDictionary[Model, dict[frozenset[str], Floats | None]] = WeakKeyDictionary()
"""By model, and then by effects."""


def find_nonlinear_start(model: Model, effects: Collection[str]) -> Floats | None:
    """Return the cached, read-only result of `find_joint_optimum`, or None unless the program is nonlinear."""
    optima, key = _optima.setdefault(model, {}), frozenset(effects)
    if key not in optima:
        optima[key] = find_joint_optimum(model, effects) if needs_dispersed_search(model.program) else None
    return optima[key]


def find_joint_optimum(model: Model, effects: Collection[str]) -> Floats | None:
    """Return the highest point that a multistart reaches, or None if the density is zero at every start.

    The scales of `effects` stay at 1, so that there is no funnel.
    """
    model, coordinates = model.select_fastest_engine(), locate_parameters(model)
    candidates = []
    with suppress(WeightingError):  # The program may need `outcome`. No scale is then fixed.
        candidates = find_candidates(get_analyzer(model).split_terms(()), count_parameter_elements(model))
    centred_names = {candidate.name for candidate in candidates if candidate.parents}
    starts, is_fixed = draw_search_starts(model), np.zeros(model.dims, dtype=bool)
    for name in effects:
        # Centred effects stand for their mean, so all groups take the first group's start.
        indices = coordinates[name]
        first_group = indices.take([0], axis=np.argmax(indices.shape))
        starts[:, indices] = starts[:, first_group] if name in centred_names else 0
    for name in select_scale_names(candidates, effects).difference(effects):
        is_fixed[coordinates[name]] = True
    starts[:, is_fixed] = np.where(model.bijector.nonlinear_mask[is_fixed], 0, 1)
    objective = fix_coordinates(model.target.evaluate_objective, is_fixed)
    point, log_density = find_highest_point(model, objective, starts)
    return point if np.isfinite(log_density) else None
