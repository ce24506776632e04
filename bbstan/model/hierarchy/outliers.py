"""A point at which the effects fit every group, for a likelihood that could treat a distant one as noise.

It needs only gradients, so it serves where a kink defeats Newton's method.
"""

from functools import partial

import numpy as np

from bbstan.model.hierarchy.hyperparameters import find_global_hyperparameters, find_outlier_free_scale
from bbstan.model.marginal.effects import find_group_effects
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.optimization.maximize import maximize

_TOLERANCE, _MAX_STEPS = 0.01, 60
"""At each point of the path. A sampler refines the result."""


def _evaluate_latents(
    model: Model, hyperparameters: Ints, points: Floats, _rows: Ints
) -> tuple[Floats, Floats]:
    log_densities, gradients = model.log_density_gradient(points)
    gradients[:, hyperparameters] = 0
    return log_densities, gradients


def fit_every_group(model: Model, point: Floats) -> Floats | None:
    """Return a point with large scales for the effects, and the other hyperparameters of `point`."""
    indices = find_global_hyperparameters(model)
    if (scale := find_outlier_free_scale(model, indices, find_group_effects(model))) is None:
        return None
    objective, is_bounded = partial(_evaluate_latents, model, indices), model.bijector.nonlinear_mask
    start, fitted_point = np.zeros(model.dims), None
    for location in scale.build_path(point[indices]):
        start[indices] = location
        # Stan's gradient of the logistic density overflows far in the tail.
        if not np.isfinite(model.log_density_gradient(start)[1]).all():
            break
        result = maximize(objective, start[None], is_bounded, _TOLERANCE, max_steps=_MAX_STEPS)
        fitted_point = result.points[0]
        start = fitted_point.copy()
    return fitted_point
