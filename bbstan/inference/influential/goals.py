"""The changes that a search aims for. Each is a statistic of one quantity that must pass zero."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from bbstan.numerics.arrays import Floats
from bbstan.numerics.chain_diagnostics import compute_chain_diagnostics

CHANGES = ("sign", "interval")


@dataclass(frozen=True, eq=False)
class Posterior:
    """MCMC draws with some units removed, or with none."""

    removed: np.ndarray
    """A mask of the units."""
    points: Floats
    """Unconstrained draws of all parameters, chain after chain."""
    values: Floats
    """The quantity, of shape (chains, draws)."""
    divergent_share: float = 0.0

    @cached_property
    def diagnostics(self) -> dict[str, float]:
        return {
            name: float(column[0])
            for name, column in compute_chain_diagnostics(self.values[..., None]).items()
        }

    def compute_interval(self, level: float) -> Floats:
        return np.quantile(self.values, [(1 - level) / 2, (1 + level) / 2])


@dataclass(frozen=True)
class Goal:
    """The change is reached where `sign` times the statistic, which is called the margin, is negative."""

    sign: int
    probability: float | None = None
    """That of the quantile which is the statistic, or None for the mean."""

    def compute_statistic(self, posterior: Posterior) -> float:
        values = posterior.values
        return float(values.mean() if self.probability is None else np.quantile(values, self.probability))

    def compute_margin(self, posterior: Posterior) -> float:
        return self.sign * self.compute_statistic(posterior)

    def estimate_error(self, posterior: Posterior) -> float:
        """Return the Monte Carlo error of the margin."""
        if self.probability is None:
            return posterior.diagnostics["mcse"]
        effective_count = np.fmin(posterior.diagnostics["ess_tail"], posterior.values.size)
        error = math.sqrt(self.probability * (1 - self.probability) / effective_count)
        limits = np.quantile(posterior.values, np.clip(self.probability + np.array([-2, 2]) * error, 0, 1))
        return float(np.ptp(limits) / 4)

    def predict_relative_error(self, draw_count: int) -> float:
        """Return the margin's Monte Carlo error in sds, for independent draws from a normal distribution."""
        if (probability := self.probability) is None:
            return 1 / math.sqrt(draw_count)
        density = NormalDist().pdf(NormalDist().inv_cdf(probability))
        return math.sqrt(probability * (1 - probability) / draw_count) / density


def list_goals(change: str, level: float, posterior: Posterior) -> list[Goal]:
    """Return the goals of which any one is the change. An interval that holds zero can leave it on either side."""
    if change == "sign":
        return [Goal(1 if posterior.values.mean() > 0 else -1)]
    (lower, upper), tail = posterior.compute_interval(level), (1 - level) / 2
    if lower > 0:
        return [Goal(1, tail)]
    return [Goal(-1, 1 - tail)] if upper < 0 else [Goal(-1, tail), Goal(1, 1 - tail)]
