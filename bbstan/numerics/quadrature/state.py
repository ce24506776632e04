"""The state of a search for the effects' modes: one vector of the modes, followed by the logs of their sds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bbstan.numerics.arrays import Bools, Floats
from bbstan.numerics.gaussian import compute_whitener
from bbstan.numerics.rowwise import compute_row_norms, multiply_rows


@dataclass(frozen=True)
class TrendSettings:
    """The linear prediction of the state from the population parameters."""

    extrapolation_margin: float = 3.0
    """In sds beyond sqrt(parameters), the typical distance from the centre. The prediction is clamped there."""
    max_bounded_offset: float = 1.0
    """Of a log or logit from the centre, where it is clamped too. Near a bound an optimiser moves it far with no effect
    on the state, and a prediction that followed would make the gradient noisy."""
    max_elements: int = 10**7
    """Of a matrix of slopes (80 MB). A larger model is not predicted."""


TREND = TrendSettings()


def pack_state(modes: Floats, sds: Floats) -> Floats:
    return np.concatenate([modes, np.log(sds)], axis=-1)


def unpack_state(state: Floats) -> tuple[Floats, Floats]:
    """Return the modes and the sds."""
    modes, log_sds = np.split(state, 2, axis=-1)
    return modes, np.exp(log_sds)


@dataclass(frozen=True)
class StateTrend:
    """The change of the state, as a linear function of the population parameters."""

    centre: Floats
    scale: Floats
    """A square root of the population parameters' covariance."""
    slopes: Floats
    """(parameters, 2 * effects), along the columns of `scale`."""
    is_bounded: Bools | bool = False
    """A mask of the population parameters that are logs or logits."""

    @cached_property
    def whitener(self) -> Floats:
        return compute_whitener(self.scale)

    @property
    def max_distance(self) -> float:
        """The range of the prediction, in sds from `centre`."""
        return float(np.sqrt(len(self.centre)) + TREND.extrapolation_margin)

    def whiten_points(self, population: Floats) -> Floats:
        """Return the displacements from `centre` in sds, clamped to the range of the prediction."""
        limits = np.where(self.is_bounded, TREND.max_bounded_offset, np.inf)
        displacements = multiply_rows((population - self.centre).clip(-limits, limits), self.whitener.T)
        return displacements / np.maximum(compute_row_norms(displacements) / self.max_distance, 1)[:, None]

    def predict_change(self, population: Floats) -> Floats:
        return multiply_rows(self.whiten_points(population), self.slopes, 1)
