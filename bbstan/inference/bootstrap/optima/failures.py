"""Diagnosis of the draws that have no optimum."""

import numpy as np

from bbstan.inference.bootstrap.optima.job import Fits, Job, Status
from bbstan.model.weighted.density import create_weighted_target
from bbstan.model.weighted.weights import GivenWeights, RandomWeights
from bbstan.numerics.optimization import NoModeError, refine_mode
from bbstan.numerics.optimization.maximize import get_step_budget, maximize_target
from bbstan.numerics.optimization.mode import MAX_CHEAP_HESSIAN_DIMS


def explain_failures(job: Job, scheme: RandomWeights | GivenWeights, fits: Fits) -> str:
    """Return a message on the cause of the first failed draw, or an empty string if no draw failed."""
    failed = np.flatnonzero(fits.status == Status.FAILED)
    if not len(failed):
        return ""
    draw, laplace = int(failed[0]), job.laplace_modes[0]
    weights = job.generate_weights(scheme, draw, draw + 1)[0]
    target, dims = create_weighted_target(job.density, weights), len(laplace.point)
    description = f"The first is draw {draw} (counted from 0)"
    if zero_count := int((weights[: job.observation_count] == 0).sum()):
        description += f", which gives weight 0 to {zero_count:,} of the {job.observation_count:,}"
    end_point = maximize_target(
        target,
        laplace.point[None],
        job.tolerance,
        scale=laplace.scale,
        origin=laplace.point,
        max_steps=get_step_budget(dims),
    ).points[0]
    if dims <= MAX_CHEAP_HESSIAN_DIMS:
        try:
            refine_mode(target, end_point, laplace.scale)
        except NoModeError as failure:
            return f"{description}. {failure}"
    names = target.bijector.describe_direction((end_point - laplace.point) / laplace.sds)
    return f"{description}. It moves furthest in {names}, and no optimum could be confirmed there."
