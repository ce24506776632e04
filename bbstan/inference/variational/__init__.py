"""Gaussian variational inference: four algorithms, run by one loop."""

from bbstan.inference.variational.result import VariationalDraws
from bbstan.inference.variational.run import ALGORITHMS, FAMILIES, run_stoppable_variational, variational

__all__ = ["ALGORITHMS", "FAMILIES", "VariationalDraws", "run_stoppable_variational", "variational"]
