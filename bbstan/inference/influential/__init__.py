"""The fewest observations whose removal changes a conclusion (Broderick, Giordano and Meager, 2020).

Read `run` first. `units` says what can be removed, and `goals` what counts as a change. `search` removes units
greedily under one of the `surrogates` of the posterior, and `refit` samples the posterior without them.
"""

from bbstan.inference.influential.result import InfluentialObservations
from bbstan.inference.influential.run import find_influential_observations

__all__ = ["InfluentialObservations", "find_influential_observations"]
