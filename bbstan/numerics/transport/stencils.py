"""Finite differences of the hyperparameters' marginal density."""

from dataclasses import replace

import numpy as np

from bbstan.numerics.arrays import Floats
from bbstan.numerics.sparse import ConditionalModes
from bbstan.numerics.transport.marginal import LaplaceMarginal
from bbstan.numerics.transport.settings import TRANSPORT

_STENCIL_ATTEMPTS = 3


def _build_stencil(dims: int) -> Floats:
    """Return the offsets that determine a quadratic: the centre, both ways on each axis, and each pair of axes."""
    axes, (first, second) = np.eye(dims), np.triu_indices(dims, 1)
    return np.concatenate([np.zeros((1, dims)), axes, -axes, axes[first] + axes[second]])


def fit_quadratics(values: Floats, steps: Floats) -> tuple[Floats, Floats]:
    """Return the gradients and negative Hessians from each row's values on the stencil."""
    dims = steps.shape[1]
    changes, (first, second) = values[:, 1:] - values[:, :1], np.triu_indices(dims, 1)
    forward, backward, diagonal = changes[:, :dims], changes[:, dims : 2 * dims], changes[:, 2 * dims :]
    curvatures = -(forward + backward)[:, None] * np.eye(dims)
    curvatures[:, first, second] = forward[:, first] + forward[:, second] - diagonal
    curvatures[:, second, first] = curvatures[:, first, second]
    return (forward - backward) / (2 * steps), curvatures / (steps[:, None] * steps[:, :, None])


def evaluate_around(
    marginal: LaplaceMarginal,
    locations: Floats,
    offsets: Floats,
    latents: Floats,
    elasticities: Floats,
    max_iterations: int = TRANSPORT.max_newton_iterations,
) -> tuple[Floats, Floats, ConditionalModes]:
    """Return the log marginal and the modes at `offsets` of shape (searches, trials, hyperparameters)."""
    trials, starts = locations[:, None] + offsets, latents[:, None] * np.exp(offsets @ elasticities)
    modes, values = marginal.find_modes(
        np.concatenate(trials), np.concatenate(starts), max_iterations=max_iterations
    )
    return values.reshape(offsets.shape[:2]), marginal.get_latents(modes.points).reshape(starts.shape), modes


def _estimate_elasticities(marginal: LaplaceMarginal, stencil_latents: Floats, steps: Floats) -> Floats:
    """Return the derivatives of the modes' logs in the log scales: (searches, hyperparameters, latents).

    That of a non-centred effect is -1 if the data determine it, and 1 if its prior does. A start that ignored this
    could be thousands of residual sds from the mode.
    """
    forward, backward = np.split(stencil_latents[:, 1 : 1 + 2 * steps.shape[1]], 2, axis=1)
    elasticities = np.nan_to_num(np.log(forward / backward) / (2 * steps[..., None]))
    return elasticities.clip(-1, 1) * marginal.is_constrained[:, None]


def evaluate_stencils(
    marginal: LaplaceMarginal, locations: Floats, steps: Floats, latents: Floats, elasticities: Floats
) -> tuple[LaplaceMarginal, Floats]:
    """Return the marginal with rescaled difference steps, and the values on each stencil.

    This updates `latents` and `elasticities` to those at `locations`, and shrinks the `steps` that reach a point with
    no mode.
    """
    stencil = _build_stencil(locations.shape[1])
    values, rows = np.empty((len(locations), len(stencil))), np.arange(len(locations))
    for _ in range(_STENCIL_ATTEMPTS):
        values[rows], stencil_latents, modes = evaluate_around(
            marginal, locations[rows], stencil * steps[rows, None], latents[rows], elasticities[rows]
        )
        latents[rows] = stencil_latents[:, 0]
        is_valid = np.isfinite(values[rows]).all(axis=1)
        elasticities[rows[is_valid]] = _estimate_elasticities(marginal, stencil_latents, steps[rows])[
            is_valid
        ]
        marginal = replace(
            marginal, hessian=marginal.hessian.rescale_steps(modes.precisions[:: len(stencil)])
        )
        rows = rows[np.isfinite(values[rows, 0]) & ~is_valid]
        steps[rows] /= 5
        if not len(rows):
            break
    return marginal, values
