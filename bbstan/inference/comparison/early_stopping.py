"""The rule that stops a variational fit early, once it is clearly bad."""

from bbstan.inference.comparison.distances import Sample, compute_parameter_distances
from bbstan.inference.comparison.thresholds import THRESHOLDS
from bbstan.inference.comparison.verdict import is_certainly_bad
from bbstan.inference.variational.loop import StoppingRule
from bbstan.model.stan import Model
from bbstan.numerics.gaussian import Gaussian
from bbstan.runtime.seeds import create_random_stream

_STREAM = 8


def create_stopping_rule(model: Model, reference: Sample, seed: int) -> StoppingRule:
    """Return a rule that stops a variational fit which is bad by more than it is still moving.

    In a funnel the fit is too narrow after a few steps, and then drifts for hundreds more.
    """
    rng = create_random_stream(seed, _STREAM)

    def is_fit_bad(gaussian: Gaussian, change: float) -> bool:
        noise = rng.standard_normal((THRESHOLDS.stopping_draws, model.dims))
        values = model.bijector.forward(gaussian.transform_noise(noise))
        distances = compute_parameter_distances(Sample(reference.names, values, len(values)), reference)
        return is_certainly_bad(distances, THRESHOLDS.stopping_margin * change)

    return is_fit_bad
