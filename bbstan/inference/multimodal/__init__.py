"""Posterior draws and mode masses, by importance sampling from a mixture over the modes.

run          the public functions
estimation   the algorithm from top to bottom: start reading here
search/      finds the peaks of the density, by multistart optimisation
importance/  fits a proposal to the peaks, weights its draws and checks the weights
multilevel   decides whether to integrate group effects out first
assembly     turns the final state into the table of modes and the draws
result       the result class, and `records` its saved form
"""

from bbstan.inference.multimodal.estimation import SearchStoppedError, has_competing_modes
from bbstan.inference.multimodal.multilevel import choose_marginal_posterior
from bbstan.inference.multimodal.result import MarginalMultimodalDraws, MultimodalDraws
from bbstan.inference.multimodal.run import MAX_MULTIMODAL_DIMS, multimodal, run_quick_multimodal

__all__ = [
    "MAX_MULTIMODAL_DIMS",
    "MarginalMultimodalDraws",
    "MultimodalDraws",
    "SearchStoppedError",
    "choose_marginal_posterior",
    "has_competing_modes",
    "multimodal",
    "run_quick_multimodal",
]
