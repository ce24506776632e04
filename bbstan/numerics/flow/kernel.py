"""Hamiltonian Monte Carlo on a flow's noise. An unstable trajectory is repeated with shorter steps.

A repeated trajectory is accepted only if its reverse would have been repeated too, so the transition leaves the target
invariant (a form of delayed rejection: Turok, Modi and Carpenter, 2024). A run can then enter and leave a narrow
region.
"""

from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.flow.layers import Flow, FlowState
from bbstan.numerics.rowwise import compute_row_dots
from bbstan.numerics.runs import DIVERGENCES
from bbstan.numerics.target import Target


class _Level(NamedTuple):
    subdivisions: int
    """Of each step."""
    max_energy_range: float
    """A trajectory whose energy varies by more is unstable."""


_COARSE, _FINE = _Level(1, 6.0), _Level(3, 1000.0)
"""A trajectory that is unstable at the fine level is a divergence, by Stan's threshold."""


class _Trajectories(NamedTuple):
    """One row for each trajectory, at its start or its end."""

    runs: Ints
    state: FlowState
    momenta: Floats
    step_sizes: Floats

    @property
    def energies(self) -> Floats:
        return compute_row_dots(self.momenta, self.momenta) / 2 - self.state.noise_log_densities

    def select_rows(self, rows: Bools) -> "_Trajectories":
        return _Trajectories(
            self.runs[rows], self.state.select_rows(rows), self.momenta[rows], self.step_sizes[rows]
        )


class FlowKernel:
    """The state of each run, which `advance_runs` changes in place."""

    def __init__(self, target: Target, flow: Flow, points: Floats) -> None:
        self.target, self.flow = target, flow
        self.state = flow.evaluate_noise(target, flow.to_noise(points))

    def _integrate(self, start: _Trajectories, step_count: int, level: _Level) -> _Trajectories:
        """Return the ends of the stable trajectories. The others stop as soon as they are unstable."""
        current, lowest = start, start.energies
        highest, half_steps = lowest, start.step_sizes[:, None] / (2 * level.subdivisions)
        for _ in range(step_count * level.subdivisions):
            if not len(current.runs):
                break
            momenta = current.momenta + half_steps * current.state.noise_gradients
            state = self.flow.evaluate_noise(self.target, current.state.noise + 2 * half_steps * momenta)
            momenta += half_steps * state.noise_gradients
            current = _Trajectories(current.runs, state, momenta, current.step_sizes)
            energies = current.energies
            lowest, highest = np.minimum(lowest, energies), np.maximum(highest, energies)
            if not (is_stable := highest - lowest < level.max_energy_range).all():
                current, half_steps = current.select_rows(is_stable), half_steps[is_stable]
                lowest, highest = lowest[is_stable], highest[is_stable]
        return current

    def _move_runs(self, ends: _Trajectories) -> None:
        for array, values in zip(self.state, ends.state, strict=True):
            array[ends.runs] = values

    def set_points(self, points: Floats) -> None:
        state = self.flow.evaluate_noise(self.target, self.flow.to_noise(points))
        for array, values in zip(self.state, state, strict=True):
            array[:] = values

    def advance_runs(
        self, step_sizes: Floats, step_count: int, rng: np.random.Generator
    ) -> dict[str, Floats]:
        """Make one transition of each run, and return its statistics. `accept_stat__` is that of the coarse level."""
        runs = np.arange(len(step_sizes))
        starts = _Trajectories(runs, self.state, rng.standard_normal(self.state.noise.shape), step_sizes)
        energies, acceptances, divergences = starts.energies, np.zeros(len(runs)), np.zeros(len(runs))
        max_energies = energies + rng.exponential(size=len(runs))

        ends = self._integrate(starts, step_count, _COARSE)
        acceptances[ends.runs] = np.exp(np.minimum(energies[ends.runs] - ends.energies, 0))
        self._move_runs(ends.select_rows(ends.energies < max_energies[ends.runs]))
        if len(ends.runs) < len(runs):
            retries = starts.select_rows(~np.isin(runs, ends.runs))
            ends = self._integrate(retries, step_count, _FINE)
            divergences[np.setdiff1d(retries.runs, ends.runs)] = 1
            ends = ends.select_rows(ends.energies < max_energies[ends.runs])
            reverses = self._integrate(ends._replace(momenta=-ends.momenta), step_count, _COARSE)
            self._move_runs(ends.select_rows(~np.isin(ends.runs, reverses.runs)))
        return {
            "lp__": self.state.log_densities,
            "accept_stat__": acceptances,
            "energy__": energies,
            DIVERGENCES: divergences,
        }
