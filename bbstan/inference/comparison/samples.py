"""From a method's result to the draws that are graded, with their effective size and their modes."""

from dataclasses import replace

import numpy as np

from bbstan.inference.comparison.distances import Sample
from bbstan.inference.comparison.thresholds import THRESHOLDS
from bbstan.inference.multimodal import MultimodalDraws
from bbstan.inference.nuts import NutsDraws
from bbstan.model.stan import Model
from bbstan.results.draws import Draws


def build_sample(fit: Draws) -> Sample:
    values = fit.values[:, : fit.parameter_count]
    values = values[np.isfinite(values).all(axis=1)]
    if isinstance(fit, NutsDraws | MultimodalDraws):
        ess = fit.diagnostics["ess"]
    else:
        ess = count_distinct_draws(fit) if fit.method == "pathfinder" else len(values)
    return Sample(fit.columns[: fit.parameter_count], values, float(np.fmax(ess, 1)))


def assign_modes(model: Model, sample: Sample, multimodal: MultimodalDraws) -> Sample:
    """Return `sample` with its `modes`. Without reliable masses one visit to a mode matters, so no draw is skipped."""
    count = len(sample.values)
    if len(multimodal.modes) == 1:
        return replace(sample, modes=np.ones(count, dtype=np.intp))
    points, stride = (
        model.bijector.unconstrain_rounded(sample.values),
        count // THRESHOLDS.mode_screening_draws,
    )
    if multimodal.reliable and stride > 1:
        screened_modes = np.unique(multimodal.mode_of(points[::stride]))
        if len(screened_modes) == 1:
            return replace(sample, modes=np.full(count, screened_modes[0] + 1))
    return replace(sample, modes=multimodal.mode_of(points) + 1)


def count_distinct_draws(fit: Draws) -> int:
    """Pathfinder resamples its draws, and may repeat a few many times."""
    return len(np.unique(fit.values[:, : fit.parameter_count], axis=0))
