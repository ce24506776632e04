"""The loop that runs every variational algorithm, and its stopping rule."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bbstan.inference.variational.algorithms import Algorithm
from bbstan.model.base import BaseModel
from bbstan.numerics.arrays import Bools, Floats
from bbstan.numerics.gaussian import Gaussian


class LoopSettings(NamedTuple):
    max_rounds: int = 10
    """Of doubling length. Their total is the default limit on steps."""
    max_gaussian_misfit: float = 0.5
    """The sd of the log importance ratios below which the posterior counts as nearly Gaussian."""
    tolerance_per_misfit: float = 0.1
    tolerance_range: tuple[float, float] = (0.02, 0.1)
    """In sds. The tolerance grows with the misfit, since precision is wasted on a poor approximation."""
    max_extrapolated_change: float = 1.0
    """In sds. A round that moves further gets no momentum, which would overshoot."""
    max_score: float = 1e50
    """Of a whitened gradient's norm. A larger one would overflow when a step squares it."""
    max_rejected_steps: int = 60
    """Consecutive steps without a usable point, before the loop raises an error."""
    min_batch_size: int = 64
    min_balanced_pairs: int = 8
    """With fewer antithetic pairs, matching the moments would distort the noise."""
    polynomial_decay: float = 8.0
    """The averaging parameter that Shamir and Zhang (2013) call eta, for a run that starts far from the optimum."""


LOOP = LoopSettings()
StoppingRule = Callable[[Gaussian, float], bool]
"""Given a fit that is still changing, and its last round's change in sds, it returns True to end the run."""


class DivergedSignal(Exception):
    """The fit grows or shrinks without limit. `translate_failures` converts this to an error for the user."""

    def __init__(self, last_gaussian: Gaussian) -> None:
        self.last_gaussian = last_gaussian


class OutsideSupportSignal(Exception):
    """The posterior has no finite density and gradient near the fit. `translate_failures` converts this too."""

    def __init__(self, point: Floats) -> None:
        self.point = point


def draw_balanced_noise(rng: np.random.Generator, count: int, q: Gaussian) -> Floats:
    """Draw normal noise in antithetic pairs, with exactly unit covariance if `count` is large enough.

    A step on a Gaussian posterior then has no Monte Carlo error, and a step on most other posteriors has little.
    """
    half = rng.standard_normal((-(-count // 2), len(q.location)))
    if q.mean_field and len(half) >= LOOP.min_balanced_pairs:
        half /= np.sqrt((half**2).mean(axis=0))
    elif len(half) >= max(half.shape[1], LOOP.min_balanced_pairs):
        half = np.linalg.qr(half)[0] * np.sqrt(len(half)) * rng.choice([-1, 1], half.shape[1])
    return np.concatenate([half, -half])


def choose_batch_size(q: Gaussian) -> int:
    """Return a batch size at which `draw_balanced_noise` has exact moments."""
    pair_count = 0 if q.mean_field else len(q.location) + LOOP.min_balanced_pairs
    return max(LOOP.min_batch_size, 2 * pair_count)


@dataclass
class Loop:
    """Runs an algorithm on a model, and records the trace."""

    model: BaseModel
    algorithm: Algorithm
    rng: np.random.Generator
    batch_size: int
    is_balanced: bool = True
    """Whether to use `draw_balanced_noise`. The published algorithms use independent noise."""
    report_progress: Callable[[float], None] = lambda _steps: None
    elbos: list[float] = field(default_factory=list)
    misfits: list[float] = field(default_factory=list)
    """The sd of the log importance ratios at each step, which is 0 for an exact fit."""
    rejections: list[int] = field(default_factory=list)
    _rejected_steps: int = 0

    @np.errstate(all="ignore")
    def run_steps(self, basis: Gaussian, q: Gaussian, steps: int, refining: bool, decay: float) -> Gaussian:
        """Take steps from `q`, which is in the noise coordinates of `basis`, and return the fit in point coordinates.

        Step t enters the running average with weight (decay + 1) / (t + decay), so a `decay` of 0 weights all steps
        equally. This is the polynomial-decay averaging of Shamir and Zhang (2013).
        """
        state, average, last_valid = self.algorithm.create_state(q, refining), q, q.location
        for step in range(1, steps + 1):
            if self.is_balanced:
                noise = draw_balanced_noise(self.rng, self.batch_size, q)
            else:
                noise = self.rng.standard_normal((self.batch_size, len(q.location)))
            gradients, is_valid = self._evaluate_batch(basis, q, noise)
            if is_valid.any():
                last_valid = q.transform_noise(noise[is_valid].mean(axis=0))
            if 2 * is_valid.sum() >= len(noise) or len(noise) == 1:
                state = self.algorithm.update_state(state, noise, gradients, len(self.elbos))
            else:
                # Most points are outside the support. Restart from the last valid ones, with half the scale.
                state = self.algorithm.create_state(Gaussian(last_valid, q.scale / 2), refining)
            if not state.gaussian.is_representable:
                raise DivergedSignal(basis.compose_with(q))
            q, weight = state.gaussian, (decay + 1) / (step + decay)
            average = Gaussian(
                (1 - weight) * average.location + weight * q.location,
                (1 - weight) * average.scale + weight * q.scale,
            )
            self.report_progress(1)
        result = basis.compose_with(self.algorithm.select_output(state, average))
        if not result.is_representable:
            raise DivergedSignal(basis)
        return result

    def _evaluate_batch(self, basis: Gaussian, q: Gaussian, noise: Floats) -> tuple[Floats, Bools]:
        """Return the gradients in the noise coordinates of `basis`, and a mask of the points that are valid."""
        points = basis.transform_noise(q.transform_noise(noise))
        log_densities, gradients = self.model.log_density_gradient(points)
        gradients = basis.whiten_gradients(gradients)
        log_ratios = log_densities - q.compute_log_density(noise) + np.log(basis.diagonal).sum()
        is_valid = np.isfinite(log_ratios) & (np.einsum("ij,ij->i", gradients, gradients) < LOOP.max_score**2)
        if not is_valid.all():
            # Substitute the score of q, which contributes no update.
            invalid = noise[~is_valid]
            gradients[~is_valid] = (
                -invalid / q.scale if q.mean_field else -np.linalg.solve(q.scale.T, invalid.T).T
            )
            log_ratios = log_ratios[is_valid]
        valid_count = len(log_ratios)
        self._rejected_steps = 0 if valid_count else self._rejected_steps + 1
        if self._rejected_steps >= LOOP.max_rejected_steps:
            raise OutsideSupportSignal(points[0])
        elbo = log_ratios.sum() / valid_count if valid_count else -np.inf
        self.elbos.append(float(elbo))
        self.misfits.append(float(np.sqrt(np.mean((log_ratios - elbo) ** 2))) if valid_count else np.inf)
        self.rejections.append(len(noise) - valid_count)
        return gradients, is_valid

    def run_round(self, q: Gaussian, steps: int, decay: float = 0) -> Gaussian:
        """Take steps from `q` in the coordinates that whiten it."""
        return self.run_steps(q, Gaussian.create_standard(len(q.location), q.mean_field), steps, True, decay)

    def run_to_convergence(
        self, q: Gaussian, max_steps: int | None = None, should_stop: StoppingRule | None = None
    ) -> tuple[Gaussian, bool, float]:
        """Run rounds of doubling length until one leaves the fit nearly unchanged.

        A fit that drifts, as it does down a funnel, gets momentum instead of longer rounds: each round then starts
        ahead by the last one's movement, until a round turns back.

        Returns the fit, whether it converged, and its change in the last round, in sds.
        """
        steps, change = self.algorithm.first_round_steps, np.inf
        remaining = max_steps or steps * (2**LOOP.max_rounds - 1)
        start = q = self.run_round(q, min(steps, remaining))
        steps, remaining, last_movements = 2 * steps, remaining - steps, None
        while remaining > 0:
            previous, q = q, self.run_round(start, min(steps, remaining))
            movements, has_momentum = q.compute_movements(previous), start is not previous
            index, misfit = np.abs(movements).argmax(), np.median(self.misfits[-steps:])
            change, direction = float(abs(movements[index])), np.sign(movements[index])
            is_steady, is_drifting = misfit < LOOP.max_gaussian_misfit, False
            if last_movements is not None:
                is_drifting = (
                    min(direction * last_movements[index], direction * q.compute_movements(start)[index]) > 0
                )
                # Far from a Gaussian, a small change may be a slow drift, which grows with the length of a round.
                is_steady |= not is_drifting or change < np.abs(last_movements).max()
            tolerance = np.clip(LOOP.tolerance_per_misfit * misfit, *LOOP.tolerance_range)
            if is_steady and not has_momentum and change < tolerance and 2 * remaining >= steps:
                return q, True, change
            if should_stop and change > tolerance and should_stop(q, change):
                break
            remaining -= steps
            if is_drifting and tolerance < change < LOOP.max_extrapolated_change:
                start, last_movements = q.extrapolate_from(previous), movements
            elif has_momentum:
                start, last_movements = q, None
            else:
                start, last_movements, steps = q, movements, 2 * steps
        return q, False, change
