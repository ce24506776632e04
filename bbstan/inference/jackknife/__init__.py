"""The infinitesimal jackknife (Giordano and Broderick, 2023): robust standard errors from one MCMC run."""

from bbstan.inference.jackknife.result import JackknifeDraws
from bbstan.inference.jackknife.run import jackknife

__all__ = ["JackknifeDraws", "jackknife"]
