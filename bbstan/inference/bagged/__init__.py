"""The bagged posterior, or BayesBag (Bühlmann, 2014; Huggins and Miller, 2019)."""

from bbstan.inference.bagged.result import BaggedDraws
from bbstan.inference.bagged.run import bagged

__all__ = ["BaggedDraws", "bagged"]
