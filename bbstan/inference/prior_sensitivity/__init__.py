"""Sensitivity to the priors and the likelihood, by power-scaling (Kallioinen, Paananen, Bürkner and Vehtari, 2024).

Read `run`, then `result`. `powers` estimates the posterior at powers away from 1, and `plots` draws both.
"""

from bbstan.inference.prior_sensitivity.result import PriorSensitivity
from bbstan.inference.prior_sensitivity.run import check_prior_sensitivity

__all__ = ["PriorSensitivity", "check_prior_sensitivity"]
