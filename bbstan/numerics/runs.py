"""MCMC in many short runs that advance as one batch, since a batch of gradients has a fixed overhead.

Each chain consists of several runs, end to end. Runs that mix slowly are extended and thinned.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.chain_diagnostics import MAX_R_HAT, MIN_ESS_PER_CHAIN, compute_chain_diagnostics

CALL_COST = 150.0
"""In microseconds: the overhead of one batch of gradients, with the array operations around it."""
DIVERGENCES = "divergent__"
"""This statistic counts all transitions since the previous draw. The others are those of the last transition."""


class _RunSettings(NamedTuple):
    max_thinning: int = 16
    min_autocorrelation_time: float = 2.5
    """In draws. Chains that mix faster fail their checks only if they are short, which thinning does not mend."""
    min_ess_growth: float = 1.25
    """If two doublings of the thinning in a row each raise the effective sample size by less, some runs are stuck."""
    ess_margin: float = 1.25
    r_hat_margin: float = 0.0005
    """The checks are repeated on constrained values, which can give slightly different results."""
    screening_batches: tuple[int, ...] = (2, 10)
    """For each chain. Its halves predict R-hat, and shorter batches the effective sample size."""
    screened_count: int = 4
    """The coordinates that each screening statistic selects for the checks."""
    screening_elements: int = 250_000
    """At a time, so that they stay in the processor's cache."""


RUNS = _RunSettings()


class Trace(NamedTuple):
    """The leading axes of each array are (runs, draws), or (runs,) for a single transition."""

    points: Floats
    statistics: Mapping[str, Floats]
    """By Stan's names, such as `lp__`."""

    @property
    def arrays(self) -> list[Floats]:
        return [self.points, *self.statistics.values()]

    def map_arrays(self, function: Callable[[Floats], Floats]) -> "Trace":
        statistics = {name: function(values) for name, values in self.statistics.items()}
        return Trace(function(self.points), statistics)


def _compare_batches(values: Floats) -> list[Floats]:
    """Return each coordinate's variance between batches, relative to its sum of squares, for each size of batch."""
    length, squares = values.shape[1], np.einsum("ijk,ijk->k", values, values)
    sums = (
        np.add.reduceat(values, np.arange(count) * length // count, axis=1)
        for count in RUNS.screening_batches
    )
    return [batch_sums.var(axis=(0, 1)) / squares for batch_sums in sums]


def _screen_coordinates(points: Floats) -> Ints:
    """Return the coordinates of (chains, draws, dims) whose location or spread varies most between batches."""
    chain_count, length, dims = points.shape
    width, shares = math.ceil(RUNS.screening_elements / (chain_count * length)), []
    for start in range(0, dims, width):
        columns = points[..., start : start + width]
        deviations = columns - columns.mean(axis=(0, 1))
        distances = np.abs(deviations)
        distances -= distances.mean(axis=(0, 1))
        shares.append(_compare_batches(deviations) + _compare_batches(distances))
    return np.unique(np.hstack(shares).argsort(axis=1)[:, -RUNS.screened_count :])


def estimate_ess_if_failing(points: Floats) -> float | None:
    """Return the least effective sample size of (chains, draws, dims), or None if the chains pass their checks."""
    diagnostics = compute_chain_diagnostics(points[..., _screen_coordinates(points)], with_mcse=False)
    ess = float(np.fmin.reduce([*diagnostics["ess_bulk"], *diagnostics["ess_tail"]]))
    has_failed = ess < RUNS.ess_margin * MIN_ESS_PER_CHAIN * len(points)
    has_failed |= bool((diagnostics["r_hat"] > MAX_R_HAT - RUNS.r_hat_margin).any())
    return ess if has_failed else None


class RunSampler(ABC):
    """Records `chains` chains of `draws` draws from a subclass's transitions."""

    chains: int
    draws: int
    runs_per_chain: int
    thinning = 1
    autocorrelation_time = 1.0
    """In transitions."""

    @abstractmethod
    def iter_states(self, count: int) -> Iterator[Trace]:
        """Yield the state of every run after each of `count` transitions."""

    def record_draws(self, trace: Trace | None = None, first: int = 0) -> Trace:
        """Fill `trace` from the draw `first` on, or else a new trace."""
        length, divergences = math.ceil(self.draws / self.runs_per_chain), 0
        for index, state in enumerate(self.iter_states((length - first) * self.thinning), 1):
            trace = trace or state.map_arrays(lambda array: np.empty((len(array), length, *array.shape[1:])))
            divergences = divergences + state.statistics.get(DIVERGENCES, 0)  # type: ignore[assignment]
            if index % self.thinning == 0:
                draw = first + index // self.thinning - 1
                for array, values in zip(trace.arrays, state.arrays, strict=True):
                    array[:, draw] = values
                if DIVERGENCES in trace.statistics:
                    trace.statistics[DIVERGENCES][:, draw], divergences = divergences, 0
        assert trace is not None
        return trace

    def extend_runs(self, trace: Trace, require_affordable: Callable[[], None] = lambda: None) -> Trace:
        """Double and thin the runs of `trace` while they mix too slowly to pass their checks. Return the chains."""
        history = []
        while 2 * self.thinning <= RUNS.max_thinning:
            ess = estimate_ess_if_failing(self._join_runs(trace.points))
            if ess is None or ess * RUNS.min_autocorrelation_time > self.chains * self.draws:
                break
            history.append(ess)
            if len(history) > 2 and max(ess / history[-2], history[-2] / history[-3]) < RUNS.min_ess_growth:
                break
            self.autocorrelation_time = self.thinning * self.chains * self.draws / ess
            require_affordable()
            attainable_ess = ess * RUNS.max_thinning / self.thinning
            if attainable_ess < self.chains * min(MIN_ESS_PER_CHAIN, self.draws / 10):
                break  # No permitted thinning would suffice.
            self.thinning *= 2
            self.record_draws(trace, _halve_draws(trace))
        return trace.map_arrays(self._join_runs)

    def _join_runs(self, array: Floats) -> Floats:
        return array.reshape(self.chains, -1, *array.shape[2:])[:, : self.draws]


def _halve_draws(trace: Trace) -> int:
    """Move every second draw, counted from the last, to the start of its run. Return their number."""
    length = trace.points.shape[1]
    kept = slice(length % 2 + 1, None, 2)
    if (divergences := trace.statistics.get(DIVERGENCES)) is not None:
        divergences[:, kept] = np.diff(divergences.cumsum(axis=1)[:, kept], prepend=0)
    for array in trace.arrays:
        array[:, : length // 2] = array[:, kept]
    return length // 2
