"""Each parameter's sandwich sd, information and leverage, from the observations' scores.

Each observation's log likelihood is differentiated twice along the direction in which a parameter moves and the
others follow it: a column of the inverse Hessian. The first derivative is the observation's influence on the parameter
(Hampel, 1974), and the second is its share of the information on it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bbstan.inference.bootstrap.thresholds import THRESHOLDS
from bbstan.model.marginal.weighted import GroupedModel
from bbstan.model.weighted.design import Design
from bbstan.model.weighted.model import WeightedModel
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.optimization import Mode
from bbstan.numerics.optimization.mode import MAX_CHEAP_HESSIAN_DIMS

_MAX_BATCH_VALUES = 2**20
_DIRECTION_COUNT = 32
"""With many parameters: how many are measured at a time, and how many random directions estimate the leverages."""


@dataclass(frozen=True)
class ScoreSummary:
    """Each array has an entry for each of the parameters that were measured."""

    sandwich_ratio: Floats
    """The sandwich sd over the sd that the curvature implies."""
    likelihood_share: Floats
    """The likelihood's share of the information on the parameter. The prior has the rest."""
    effective_unit_count: Floats
    """How many observations, or clusters, hold that information."""
    is_immobile: Bools
    """Whether the weights can hardly move the parameter although the likelihood determines it."""


@dataclass(frozen=True)
class Scores:
    """Measures unconstrained parameters at the full-data optimum, at the cost of two gradients each."""

    weighted: WeightedModel
    mode: Mode
    design: Design

    def select_immobile(self, candidates: Ints) -> Ints:
        """Return the immobile parameters among `candidates`, which are sorted with the likeliest first."""
        batch_size = (
            MAX_CHEAP_HESSIAN_DIMS if len(self.mode.point) <= MAX_CHEAP_HESSIAN_DIMS else _DIRECTION_COUNT
        )
        immobile = [candidates[:0]]
        for start in range(0, len(candidates), batch_size):
            batch = candidates[start : start + batch_size]
            immobile.append(batch[self.summarize_parameters(batch).is_immobile])
            if not len(immobile[-1]):
                break
        return np.sort(np.concatenate(immobile))

    def summarize_parameters(self, parameters: Ints) -> ScoreSummary:
        batches = [self._summarize_batch(batch) for batch in self._split_batches(parameters)]
        return ScoreSummary(*(np.concatenate(parts) for parts in zip(*batches, strict=True)))

    def compute_directions(self, parameters: Ints) -> Floats:
        """Return a row for each parameter: the step in which it moves by one sd and the others follow it."""
        return (self.mode.scale[parameters] / self.mode.sds[parameters, None]) @ self.mode.scale.T

    def _summarize_batch(self, parameters: Ints) -> tuple[Floats, Floats, Floats, Bools]:
        scores, shares = self._differentiate_along(self.compute_directions(parameters))
        sandwich_ratio = np.linalg.norm(self.design.split_independent_parts(scores), axis=0)
        total_share = shares.sum(axis=0)
        concentration = np.square(shares).T @ (1 / np.maximum(self.design.counts, 1))
        effective_unit_count = np.square(total_share) / np.maximum(concentration, 1e-300)
        is_immobile = (total_share > THRESHOLDS.min_likelihood_share) & (
            np.square(sandwich_ratio) < total_share.clip(max=1) * THRESHOLDS.immobile_sd_ratio**2
        )
        if is_immobile.any():
            # Data that vary less than the model assumes give a small ratio too, which is correct: test the leverage.
            shares = shares[:, is_immobile].clip(min=0)
            # A unit's leverage is at least its share of the information on any one parameter.
            lower_bounds = shares / np.maximum(self.design.counts, 1)[:, None]
            # The trace of a cluster or group adds up many directions, and says nothing about this one.
            is_row = self.design.clusters is None and not isinstance(self.weighted, GroupedModel)
            leverages = np.maximum(self._leverages[:, None] if is_row else 0, lower_bounds).clip(max=1)
            has_high_leverage = (leverages * shares).sum(axis=0) > THRESHOLDS.high_leverage * shares.sum(
                axis=0
            )
            # Identical observations, such as an arm's trials that all failed, are fitted as a single one would be.
            has_single_unit = shares.max(axis=0) > THRESHOLDS.single_unit_share * shares.sum(axis=0)
            is_immobile[is_immobile] = has_high_leverage | has_single_unit
        return sandwich_ratio, total_share.clip(0, 1), effective_unit_count, is_immobile

    @cached_property
    def _leverages(self) -> Floats:
        """For each sampling unit, trace(inverse Hessian times the unit's Hessian): the hat value of a regression.

        At 1 the fit passes through the unit, whose score is then zero under any weights.
        """
        directions, multiplier = self.mode.scale.T, 1.0
        if len(directions) > MAX_CHEAP_HESSIAN_DIMS:
            # Hutchinson's (1989) estimate of a trace.
            signs = np.random.default_rng(0).choice([-1.0, 1.0], (_DIRECTION_COUNT, len(directions)))
            directions, multiplier = signs @ directions, 1 / _DIRECTION_COUNT
        batches = self._split_batches(np.arange(len(directions)))
        traces = np.sum(
            [self._differentiate_along(directions[batch])[1].sum(axis=1) for batch in batches], axis=0
        )
        return multiplier * traces / np.maximum(self.design.counts, 1)

    def _split_batches(self, parameters: Ints) -> list[Ints]:
        size = max(1, _MAX_BATCH_VALUES // (2 * self.weighted.count))
        return [parameters[start : start + size] for start in range(0, len(parameters), size)]

    def _differentiate_along(self, directions: Floats) -> tuple[Floats, Floats]:
        """Return each weight's score and each sampling unit's information, with a column for each direction."""
        step = THRESHOLDS.score_step
        offsets = step * np.concatenate([np.zeros_like(directions[:1]), directions, -directions])
        centre, forward, backward = np.split(
            self.weighted.compute_log_likelihood(self.mode.point + offsets), [1, 1 + len(directions)]
        )
        # A step that leaves the support gives no derivative, and counts as 0.
        with np.errstate(invalid="ignore"):
            derivatives = (forward - backward) / (2 * step), (2 * centre - forward - backward) / step**2
        scores, information = (
            np.where(np.isfinite(derivative), derivative, 0).T for derivative in derivatives
        )
        return scores, self.design.sum_by_sampling_unit(information)
