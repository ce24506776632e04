"""The posterior with one factor raised to a power, by importance sampling with moment matching."""

from dataclasses import dataclass

import numpy as np

from bbstan.inference.prior_sensitivity.thresholds import THRESHOLDS
from bbstan.model.priors import PriorDensity
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats
from bbstan.numerics.moment_matching import ImportanceSample, match_moments

PRIOR, LIKELIHOOD, FIRST_STATEMENT = range(3)
"""The indices of the factors: all priors together, the likelihood, and then each prior statement."""


@dataclass(frozen=True, eq=False)
class PowerScaling:
    """Posterior draws, with the value of each factor that can be scaled."""

    model: Model
    density: PriorDensity
    points: Floats
    log_densities: Floats
    log_factors: Floats
    """Of shape (draws, factors), each up to a constant."""

    def sample_scaled_posterior(self, factor: int, power: float) -> ImportanceSample:
        """Return weighted draws from the posterior in which the factor with index `factor` is raised to `power`."""

        def compute_log_target(points: Floats) -> Floats:
            log_densities = self.model.log_density(points)
            log_factors = stack_log_factors(self.density, points, log_densities)
            with np.errstate(invalid="ignore"):
                log_targets = log_densities + (power - 1) * log_factors[:, factor]
            return np.where(np.isfinite(log_targets), log_targets, -np.inf)

        log_ratios = (power - 1) * self.log_factors[:, factor]
        return match_moments(
            self.points, self.log_densities, compute_log_target, log_ratios, THRESHOLDS.max_pareto_k
        )


@np.errstate(invalid="ignore")
def stack_log_factors(density: PriorDensity, points: Floats, log_densities: Floats) -> Floats:
    """Return the factors at `points`, where the model's log density is `log_densities`."""
    log_priors, log_remainders = density.evaluate(points)
    log_likelihoods = log_densities - log_remainders if density.likelihood else np.zeros(len(points))
    return np.column_stack([log_priors.sum(axis=1), log_likelihoods, log_priors])


def summarize_weighted_draws(values: Floats, weights: Floats, level: float) -> Floats:
    """Return each column's mean, sd and central interval, as an array (columns, 4)."""
    values, weights = values[weights > 0], weights[weights > 0]
    means = weights @ values
    limits = np.quantile(
        values, [(1 - level) / 2, (1 + level) / 2], axis=0, weights=weights, method="inverted_cdf"
    )
    return np.column_stack([means, np.sqrt(weights @ np.square(values - means)), *limits])
