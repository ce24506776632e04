"""The Bayesian bootstrap (Rubin, 1981; Newton and Raftery, 1994): each draw maximises a reweighted posterior."""

from bbstan.inference.bootstrap.result import BootstrapDraws
from bbstan.inference.bootstrap.run import bootstrap
from bbstan.inference.bootstrap.statistic import StatisticDraws, bootstrap_statistic
from bbstan.model.weighted.model import weighted_program

__all__ = [
    "BootstrapDraws",
    "StatisticDraws",
    "bootstrap",
    "bootstrap_statistic",
    "weighted_program",
]
