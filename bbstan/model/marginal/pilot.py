"""The pilot: a few fixed points and weights like those of the draws, at which approximations are compared."""

from dataclasses import replace

import numpy as np

from bbstan.model.marginal.density import MarginalDensity
from bbstan.numerics.arrays import Floats

_POINT_COUNT = 6


def draw_pilot(density: MarginalDensity, centre: Floats, scale: Floats) -> tuple[Floats, Floats]:
    """Return fixed points and weights like those of the draws."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((_POINT_COUNT // 2, len(centre)))
    points = centre + np.vstack([noise, -noise]) @ scale.T
    return points, rng.exponential(size=(len(points), density.weight_count))


def attach_predictor(density: MarginalDensity, centre: Floats, scale: Floats) -> MarginalDensity:
    """Return the density with a `NodePredictor` whose errors the pilot has measured, if the effects allow one."""
    integrator = density.integrator
    if (predictor := integrator.build_predictor()) is None:
        return density
    points, weights = draw_pilot(density, centre, scale)
    weights = density.append_prior_weight(weights)
    predictor = predictor.calibrate_errors(integrator.joint, points, integrator.merge_weights(weights))
    return replace(density, integrator=replace(integrator, predictor=predictor, trend=predictor.trend))
