"""The modes of a hierarchy's marginal posterior, as Gaussians on all its parameters.

The joint mode of a hierarchy lies in a funnel's neck or far from the mass, and a search for it is slow.
"""

from contextlib import suppress

import numpy as np

from bbstan.errors import OPTIONAL_STEP_ERRORS
from bbstan.model.hierarchy.hyperparameters import build_laplace_marginal
from bbstan.model.hierarchy.search import search_hierarchy
from bbstan.model.marginal.effects import find_group_effects
from bbstan.model.stan import Model
from bbstan.numerics.optimization import Mode
from bbstan.numerics.transport.marginal import LaplaceMarginal, Maximum

_DIFFERENCE_STEP = 0.1
"""In marginal sds."""
_HYPERPARAMETER_SD_SHARE = 0.3
"""Of the marginal sds. One conditional precision fits only a narrow slice of a funnel."""


def _linearize_conditional(marginal: LaplaceMarginal, maximum: Maximum) -> Mode:
    """Return the Gaussian in which the conditional mode is linear in the hyperparameters, and its precision fixed."""
    gaussian, latent_count = maximum.gaussian, len(maximum.latents)
    offsets = np.vstack([np.zeros(len(gaussian.location)), _DIFFERENCE_STEP * gaussian.scale.T])
    modes, _ = marginal.find_modes(gaussian.location + offsets, maximum.latents)
    latent_roots = modes.factors[:1].transform_noise(np.eye(latent_count))
    roots = [
        (modes.points[1:] - modes.points[0]) * (_HYPERPARAMETER_SD_SHARE / _DIFFERENCE_STEP),
        marginal.join_points(np.zeros((latent_count, len(gaussian.location))), latent_roots),
    ]
    return Mode(modes.points[0], modes.log_densities[0], np.vstack(roots).T)


def find_hierarchy_modes(model: Model) -> list[Mode]:
    """Return the modes with mass. There are none if the program is no hierarchy, or if the search fails."""
    with suppress(*OPTIONAL_STEP_ERRORS), np.errstate(all="ignore"):
        fast_model = model.select_fastest_engine() if find_group_effects(model) else model
        if fast_model.capabilities.in_process and (marginal := build_laplace_marginal(fast_model)):
            marginal, maxima = search_hierarchy(fast_model, marginal)
            modes = [_linearize_conditional(marginal, maximum) for maximum in maxima]
            return [mode for mode in modes if np.isfinite(mode.scale).all()]
    return []
