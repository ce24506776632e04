"""`compare_models`: cross-validation of several fitted models, from their posterior draws.

In the order in which they run:

    run           is the entry point
    posterior     checks that a fit is of a posterior, and finds the density of each observation
    alignment     refuses fits of different observations
    units         partitions the observations into what is left out at once: rows, groups or clusters
    likelihoods   gives each unit's likelihood, from which `integration` removes the unit's effects
    estimation    estimates every unit by importance sampling, and the unreliable ones by moment matching or a refit
    refits        samples the posterior without a unit
    result        holds the tables, which `plots` draws
"""

from bbstan.inference.model_comparison.result import ModelComparison
from bbstan.inference.model_comparison.run import compare_models

__all__ = ["ModelComparison", "compare_models"]
