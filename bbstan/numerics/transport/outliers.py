"""Further starts for the maxima of a marginal whose likelihood can treat a distant group as noise."""

from dataclasses import replace

import numpy as np

from bbstan.numerics.arrays import Floats
from bbstan.numerics.gaussian import Gaussian
from bbstan.numerics.optimization.ray_scan import find_heavier_modes
from bbstan.numerics.transport.marginal import LaplaceMarginal, Maximum


def find_outlier_free_start(marginal: LaplaceMarginal, maximum: Maximum) -> tuple[LaplaceMarginal, Maximum]:
    """Return the marginal with rescaled difference steps, and an unconverged maximum at which every group is fitted."""
    assert marginal.outlier_free_scale is not None
    gaussian, latents = maximum.gaussian, maximum.latents
    for location in marginal.outlier_free_scale.build_path(gaussian.location):
        modes, _ = marginal.find_modes(location[None], latents)
        marginal = replace(marginal, hessian=marginal.hessian.rescale_steps(modes.precisions))
        latents = marginal.get_latents(modes.points[0])
    # Along the ridge of non-centred effects and their mean, Newton's method may not converge. Its damped factor then
    # understates the mass.
    log_marginal = modes.log_densities[0] - modes.factors.compute_log_determinants()[0]
    log_mass = log_marginal + np.log(gaussian.scale.diagonal()).sum()
    return marginal, Maximum(
        Gaussian(location, gaussian.scale),
        latents,
        log_mass,
        is_converged=False,
        are_latents_converged=bool(modes.converged[0]),
    )


def find_heavier_latents(marginal: LaplaceMarginal, maximum: Maximum) -> Floats | None:
    """Return the latent coordinates with each effect in its heaviest mode, or None if all are in theirs already."""
    hessian, point = marginal.hessian, marginal.join_maximum(maximum)
    sds, colors = np.ones(point.shape[1]), hessian.coloring.colors
    sds[hessian.coordinates] = hessian.evaluate_points(point).precisions.get_diagonals()[0] ** -0.5
    # A colour with a single coordinate is that of a coefficient.
    sets = [hessian.coordinates[colors == color] for color in np.flatnonzero(np.bincount(colors) > 1)]
    modes = find_heavier_modes(hessian.target.log_density, point[0], sds, sets)
    for mode in modes:
        point[0, mode.coordinate] = mode.location
    return marginal.get_latents(point) if modes else None
