"""Draws from a fitted Gaussian, which is what `laplace` and `variational` return."""

from bbstan.inference.gaussian_draws.drawing import build_result_fields
from bbstan.inference.gaussian_draws.result import GaussianDraws

__all__ = ["GaussianDraws", "build_result_fields"]
