"""What the transport sampler may cost: about what the flow sampler would, as predicted from the pilot of NUTS.

Costs are estimated from counts and sizes, and never from a clock, so that a seed repeats a run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bbstan.errors import LimitExceededError
from bbstan.inference.nuts.pilot import NutsPilot
from bbstan.inference.nuts.sampler import STAN_WARMUP


class _BudgetSettings(NamedTuple):
    min_nuts_steps: float = 15.0
    """Gradients for each transition on an easy hierarchy. Below what this implies, the choice needs no pilot."""
    flow_overhead: float = 4.0
    """In microseconds, beside each gradient."""
    min_autocorrelation_time: float = 2.0
    slow_autocorrelation_time: float = 16.0
    max_autocorrelation_time: float = 64.0
    """Of NUTS, in transitions: the least that is assumed, the least if its pilot diverges, and the most. A pilot that
    has not reached the posterior gives a far longer time. So a run must beat the slow time to start, and the most to
    be extended."""
    setup_transitions: float = 1600.0
    slow_setup_transitions: float = 3200.0
    """They bound the time that a failed set-up wastes, at about half that of the flow sampler."""
    retry_factor: float = 3.0
    """On all of the budget, once the flow sampler has met a funnel."""
    default_draws: int = 1000
    """For each chain. With more, those bounds grow in proportion."""


_SETTINGS = _BudgetSettings()


class _FlowCost(NamedTuple):
    """The gradients for each transition, and the transitions for each effective draw. The defaults are the least."""

    steps: float = _SETTINGS.min_nuts_steps
    autocorrelation_time: float = _SETTINGS.min_autocorrelation_time


@dataclass
class Budget:
    """Compares estimated microseconds with the flow sampler's. It runs the pilot only if the answer depends on it."""

    pilot: NutsPilot
    gradient_cost: float
    draws: int
    """For each chain."""
    is_retry: bool
    setup_cost: float = 0.0
    is_setting_up: bool = True
    has_refused_start: bool = False
    """Whether its cost kept the transport sampler from taking any draws."""

    @cached_property
    def _pilot_cost(self) -> _FlowCost:
        time = max(self.pilot.estimate_autocorrelation_time(), _SETTINGS.min_autocorrelation_time)
        if self.pilot.run_chains().diverged:
            time = max(time, _SETTINGS.slow_autocorrelation_time)
        # The flow removes most of what makes the trajectories of NUTS long.
        excess = max(self.pilot.estimate_steps() / _SETTINGS.min_nuts_steps, 1)
        return _FlowCost(_SETTINGS.min_nuts_steps * np.sqrt(excess), time)

    def _is_within(self, cost: float, count_transitions: Callable[[_FlowCost], float]) -> bool:
        factor = _SETTINGS.retry_factor if self.is_retry else 1
        steps = cost / (self.gradient_cost + _SETTINGS.flow_overhead) / factor
        if steps <= _FlowCost().steps * count_transitions(_FlowCost()):
            return True
        return steps <= self._pilot_cost.steps * count_transitions(self._pilot_cost)

    def is_cheaper_than_flow(self, cost: float, has_drawn: bool) -> bool:
        """`cost` is that of an effective draw. The flow sampler would need a warm-up."""
        max_time = _SETTINGS.max_autocorrelation_time if has_drawn else _SETTINGS.slow_autocorrelation_time
        sampling_cost = cost / (1 + STAN_WARMUP / self.draws)
        is_cheaper = self._is_within(sampling_cost, lambda flow: min(flow.autocorrelation_time, max_time))
        self.has_refused_start = not is_cheaper and not has_drawn
        return is_cheaper

    def require_setup_cost(self, cost: float) -> None:
        def count_transitions(flow: _FlowCost) -> float:
            is_slow = flow.autocorrelation_time >= _SETTINGS.slow_autocorrelation_time
            return _SETTINGS.slow_setup_transitions if is_slow else _SETTINGS.setup_transitions

        if not self._is_within(cost / max(self.draws / _SETTINGS.default_draws, 1), count_transitions):
            self.has_refused_start = True
            raise LimitExceededError("The set-up of the transport sampler costs more than it can save.")

    def charge_setup_cost(self, cost: float) -> None:
        if self.is_setting_up:
            self.setup_cost += cost
            self.require_setup_cost(self.setup_cost)
