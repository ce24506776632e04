"""Fits the flow and the step size in windows of warm-up, and then runs with fixed settings."""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from bbstan.errors import ConvergenceError
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.flow.fitting import fit_flow
from bbstan.numerics.flow.jumps import BURN_IN_ATTEMPTS, Jump, make_jumps
from bbstan.numerics.flow.kernel import FlowKernel
from bbstan.numerics.runs import DIVERGENCES, RunSampler, Trace
from bbstan.numerics.target import Target


class _FlowSettings(NamedTuple):
    warmup_run_count: int = 16
    runs_per_warmup_run: int = 3
    """Warm-up needs long runs. The draws come from more, which start from its states at different times."""
    window_lengths: tuple[int, ...] = (16, 32, 64, 128, 256)
    """In transitions of each run. After the first, the first window in which the runs agree is the last."""
    max_between_share: float = 0.25
    max_final_between_share: float = 0.7
    """The share of a coordinate's variance that is between runs: to end the warm-up early, and to sample at all."""
    max_window_rows: int = 1500
    min_window_rows: int = 100
    max_window_elements: int = 5_000_000
    """The draws of a window are thinned to these sizes."""
    tuning_transitions: int = 16
    """Of the step size, under the final flow."""
    target_acceptance: float = 0.82
    adaptation_rate: float = 1.5
    """The first change in the log step size, for each unit of error in the acceptance rate."""
    min_duration: float = 1.2
    max_duration_per_sd: float = 2.2
    """Of a trajectory. A quarter turn takes 1.57 sds, and gives an independent draw. Durations are log-uniform, from
    less than that for a typical coordinate of the noise to more than that for the widest."""
    step_range: tuple[float, float] = (0.75, 1.2)
    """Random factors on the step size."""
    max_step_count: int = 128
    attempts_per_jump: int = 3
    """In each transition, and at most as many in all as it has steps."""


FLOW = _FlowSettings()


class FlowSampler(RunSampler):
    """Construction runs the warm-up.

    `pilot_points` are draws of shape (chains, draws, dims) from independent chains. The runs of one output chain start
    from the same pilot chain if there are as many, so R-hat compares independent starts. `jumps` move the coordinates
    that have several modes.

    Raises
    ------
    ConvergenceError or numpy.linalg.LinAlgError
        If the runs do not come to agree, as in separate modes, or if the flow fits so poorly that most trajectories
        would be cut short.
    """

    kernel: FlowKernel

    @np.errstate(all="ignore")
    def __init__(
        self,
        target: Target,
        hyperparameters: Ints,
        pilot_points: Floats,
        chains: int,
        draws: int,
        rng: np.random.Generator,
        jumps: Sequence[Jump] = (),
    ) -> None:
        self.target, self.hyperparameters = target, hyperparameters
        self.jumps, self._jump_cycle = jumps, cycle(jumps)
        self._multimodal_coordinates = np.array([jump.coordinate for jump in jumps], dtype=np.intp)
        self.chains, self.draws, self.rng = chains, draws, rng
        points, dims = np.concatenate(pilot_points), pilot_points.shape[2]
        run_count, self.step_size = chains * math.ceil(FLOW.warmup_run_count / chains), dims**-0.25
        starts = points[np.arange(1, run_count + 1) * len(points) // run_count - 1]
        self._refit_flow(points, target.log_density(points)[1], starts)
        self._make_jumps(BURN_IN_ATTEMPTS * len(jumps))
        for index, length in enumerate(FLOW.window_lengths):
            window = self._run_window(length)
            between_share = 1 - (window.var(axis=0, ddof=1).mean(axis=0) / window.var(axis=(0, 1))).min()
            if index and between_share < FLOW.max_between_share:
                break
            typical_step_count = math.sqrt(FLOW.min_duration * self.max_duration) / self.step_size
            if index and typical_step_count > FLOW.max_step_count:
                raise ConvergenceError(f"A typical trajectory would need {typical_step_count:.0f} steps.")
        if not between_share < FLOW.max_final_between_share:
            raise ConvergenceError(f"After the warm-up, {between_share:.0%} of a variance is between runs.")
        for _ in self._iter_warmup(FLOW.tuning_transitions):
            pass
        times = np.linspace(len(window) // 3, len(window) - 1, FLOW.runs_per_warmup_run - 1).astype(int)
        starts = np.stack([*window[times], self.kernel.state.points], axis=1).reshape(-1, dims)
        self.kernel, self.runs_per_chain = FlowKernel(target, self.kernel.flow, starts), len(starts) // chains

    def _refit_flow(self, points: Floats, gradients: Floats, starts: Floats) -> None:
        flow, max_sd = fit_flow(points, gradients, self.hyperparameters, self._multimodal_coordinates)
        self.max_duration = FLOW.max_duration_per_sd * max_sd
        self.kernel = FlowKernel(self.target, flow, starts)

    def _make_jumps(self, count: int) -> None:
        if count:
            state, jumps = self.kernel.state, islice(self._jump_cycle, count)
            self.kernel.set_points(
                make_jumps(self.target.log_density, state.points, state.log_densities, jumps, self.rng)
            )

    def _iter_warmup(self, count: int) -> Iterator[int]:
        """Adapt the step size by stochastic approximation. Yield the index of each transition."""
        for index, state in enumerate(self.iter_states(count)):
            acceptances, is_stable = state.statistics["accept_stat__"], state.statistics[DIVERGENCES] == 0
            # A few divergences are at a limit of the support or in a funnel, which no step size would avoid.
            error = acceptances[is_stable | (is_stable.mean() < 0.5)].mean() - FLOW.target_acceptance
            self.step_size *= math.exp(FLOW.adaptation_rate * error / math.sqrt(1 + index / 2))
            yield index

    def _run_window(self, length: int) -> Floats:
        """Refit the flow to a new window. Return its points, of shape (draws, runs, dims)."""
        state = self.kernel.state
        row_count = np.clip(
            FLOW.max_window_elements // state.points.shape[1], FLOW.min_window_rows, FLOW.max_window_rows
        )
        stride = min(math.ceil(length * len(state.points) / row_count), length // 4)
        history = [
            (state.points.copy(), state.gradients.copy())
            for index in self._iter_warmup(length)
            if (index + 1) % stride == 0
        ]
        points, gradients = map(np.array, zip(*history, strict=True))
        self._refit_flow(np.concatenate(points), np.concatenate(gradients), state.points)
        return points

    def iter_states(self, count: int) -> Iterator[Trace]:
        for _ in range(count):
            duration = FLOW.min_duration * (self.max_duration / FLOW.min_duration) ** self.rng.random()
            step_count = min(math.ceil(duration / self.step_size), FLOW.max_step_count)
            step_sizes = self.step_size * self.rng.uniform(*FLOW.step_range, len(self.kernel.state.points))
            self._make_jumps(min(FLOW.attempts_per_jump * len(self.jumps), step_count))
            statistics = self.kernel.advance_runs(step_sizes, step_count, self.rng)
            yield Trace(self.kernel.state.points, statistics)

    @np.errstate(all="ignore")
    def run_chains(self) -> Trace:
        """Return arrays whose leading axes are (chains, draws)."""
        return self.extend_runs(self.record_draws())
