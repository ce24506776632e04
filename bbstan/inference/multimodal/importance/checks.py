"""Checks of an importance sample.

Pareto k describes only the points that were drawn, so short Markov chains also start from the weighted points. If those
follow the posterior, the chains stay among them. Otherwise the chains move into the regions that the proposal missed.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bbstan.inference.multimodal.importance.sample import ImportanceSample, ImportanceSampler
from bbstan.numerics.arrays import Floats
from bbstan.numerics.hmc import Trace, run_chains
from bbstan.numerics.psis import compute_k_threshold
from bbstan.numerics.resampling import resample_systematic
from bbstan.results.diagnostics import Diagnostic, Severity


class CheckSettings(NamedTuple):
    min_ess: int = 2000
    """With fewer effective draws, a probability has a standard error above 0.01."""
    max_top_share: float = 0.01
    """See `ImportanceSample.top_share`. More makes a mass depend on a few points."""
    max_mass_se: float = 0.007
    overflow_magnitude: float = 200.0
    max_overflow_mass: float = 1e-3
    """A proper posterior has next to no mass at a log or logit this large."""
    chain_count: int = 800
    """Enough to detect a leak of `max_leak`."""
    max_leak: float = 0.0025
    leak_margin: float = 0.1
    """In log importance ratio, above the sample's maximum."""
    min_relative_weight: float = 0.2
    """Relative to the mean weight. A lighter annealed particle can end anywhere, so it does not set that maximum."""
    max_drift: float = 0.02
    drift_tail: float = 0.005
    drift_resample_size: int = 10_000
    """Drift is measured against the quantiles drift_tail and 1 - drift_tail of a resample of this size."""
    neck_chain_count: int = 200
    neck_mass: float = 0.003
    inner_neck_fractions: tuple[float, ...] = (0.1, 0.2, 1 / 3)
    """Chains from the densest neck_mass should be in the densest fraction of it at most that fraction of the time.
    One level is not enough: an isolated component deep in the neck can fill it, and hide the missing mass before it."""
    max_descent: float = 0.15
    """The limit at the first fraction: 2.4 binomial sds above it. The other fractions are allowed as many sds."""
    max_stuck_share: float = 0.5
    """Of the chains that end exactly at their start, in any one coordinate."""
    edge_chain_count: int = 30
    edge_transitions: int = 6
    edge_margin: float = 0.5
    max_edge_leak: float = 0.02
    """For the quick check. Its chains start at the largest ratios, so its margin and limit are wider than a leak's."""


CHECKS = CheckSettings()


@dataclass(frozen=True)
class ChainChecks:
    """The results of Markov chains from a sample. The defaults apply if the chains were skipped."""

    escaped_points: Floats
    """The points that chains visited outside the sample's range."""
    leak: float = 0.0
    """The share of the chains' points whose importance ratio is above any in the sample."""
    drift: float = 0.0
    """The largest excess, over 1%, of the chains' share outside the sample's central 99% of a coordinate."""
    descent: float = 0.0
    """How often chains from the densest 0.3% of the sample are in its densest 0.03%, or a worse level rescaled."""
    is_stuck: bool = False
    """Whether the chains could not move, so that they show nothing."""


def _create_failure(
    name: str, template: str, value: float | None = None, threshold: float | None = None, **details: float
) -> Diagnostic:
    return Diagnostic(f"multimodal.{name}", Severity.ERROR, template, value, threshold, details)


def check_weights(sample: ImportanceSample) -> Diagnostic | None:
    """Return the first failure that the weights alone show, if there is one."""
    k, threshold = sample.pareto_k, compute_k_threshold(len(sample))
    if not k <= threshold or sample.top_share > CHECKS.max_top_share:
        return _create_failure(
            "pareto_k", "a few points carry too much of the weight (Pareto k {value:.2f})", k, threshold
        )
    if sample.ess < CHECKS.min_ess:
        template = "{points:,} weighted points have an effective sample size of only {value:,.0f}"
        return _create_failure("ess", template, sample.ess, CHECKS.min_ess, points=len(sample))
    return None


def find_failure(
    sampler: ImportanceSampler, sample: ImportanceSample, checks: ChainChecks
) -> Diagnostic | None:
    """Return the first reason why the sample cannot be trusted, if there is one."""
    if failure := check_weights(sample):
        return failure
    magnitudes = np.abs(sample.points[:, sampler.target.bijector.nonlinear_mask])
    overflow_mass = float(sample.weights @ (magnitudes > CHECKS.overflow_magnitude).any(axis=1))
    if overflow_mass > CHECKS.max_overflow_mass:
        template = "the mass extends to the limits of floating-point numbers, as an improper posterior's does"
        return _create_failure("overflow", template, overflow_mass, CHECKS.max_overflow_mass)
    if checks.is_stuck:
        return _create_failure("stuck_chains", "the points lie in a spike where no Markov chain can move")
    if checks.leak > CHECKS.max_leak:
        template = "about {value:.1%} of the mass, or more, lies outside the proposal"
        return _create_failure("leak", template, checks.leak, CHECKS.max_leak)
    if checks.descent > CHECKS.max_descent:
        template = "the mass extends further into a funnel than the proposal does"
        return _create_failure("descent", template, checks.descent, CHECKS.max_descent)
    if checks.drift > CHECKS.max_drift:
        template = "Markov chains drift away from the weighted points"
        return _create_failure("drift", template, checks.drift, CHECKS.max_drift)
    if (error := float(sample.estimate_masses(sampler.mode_count)[1].max())) > CHECKS.max_mass_se:
        return _create_failure(
            "mass_se", "a mass has a standard error of {value:.3f}", error, CHECKS.max_mass_se
        )
    return None


def run_chain_checks(
    sampler: ImportanceSampler, sample: ImportanceSample, rng: np.random.Generator, transitions: int
) -> ChainChecks:
    """Run chains from a resample, and measure how far they leave the sample. A sample with bad weights is skipped."""
    if check_weights(sample):
        return ChainChecks(sample.points[:0])
    starts = sample.points[resample_systematic(sample.weights, CHECKS.chain_count, rng)]
    trace = run_chains(sampler.create_kernel(), starts, transitions, rng, burn_in=transitions // 2)
    has_escaped = trace.log_ratios > _find_max_log_ratio(sample) + CHECKS.leak_margin
    neck_points, descent = _measure_descent(sampler, sample, transitions, rng)
    escaped_points = trace.points[has_escaped]
    if descent > CHECKS.max_descent:
        escaped_points = np.concatenate([escaped_points, neck_points])
    drift = _measure_drift(sample, trace, rng)
    return ChainChecks(escaped_points, float(has_escaped.mean()), drift, descent, _is_stuck(starts, trace))


def is_edge_covered(sampler: ImportanceSampler, sample: ImportanceSample, rng: np.random.Generator) -> bool:
    """Return True if chains from the largest importance ratios find none much larger. This is a cheap first check."""
    starts = sample.points[np.argsort(-sample.log_ratios)[: CHECKS.edge_chain_count]]
    trace = run_chains(sampler.create_kernel(), starts, CHECKS.edge_transitions, rng)
    has_escaped = trace.log_ratios > _find_max_log_ratio(sample) + CHECKS.edge_margin
    return bool(has_escaped.mean() < CHECKS.max_edge_leak) and not _is_stuck(starts, trace)


def _measure_descent(
    sampler: ImportanceSampler, sample: ImportanceSample, transitions: int, rng: np.random.Generator
) -> tuple[Floats, float]:
    """Run chains from the densest points. Return their points beyond the worst level, and `ChainChecks.descent`.

    A funnel's neck can hold much mass in so little volume that hardly any chain from a typical draw reaches it.
    """
    order = np.argsort(-sample.log_densities)
    cumulative_mass = np.cumsum(sample.weights[order])
    densest = order[: np.searchsorted(cumulative_mass, CHECKS.neck_mass) + 1]
    fractions = np.array(CHECKS.inner_neck_fractions)
    thresholds = sample.log_densities[order[np.searchsorted(cumulative_mass, fractions * CHECKS.neck_mass)]]
    starts = sample.points[
        densest[resample_systematic(sample.weights[densest], CHECKS.neck_chain_count, rng)]
    ]
    trace = run_chains(sampler.create_kernel(), starts, transitions, rng, burn_in=transitions // 2)
    is_deeper = trace.log_densities > thresholds[:, None]
    sds = np.sqrt(fractions * (1 - fractions))
    descents = fractions[0] + (is_deeper.mean(axis=1) - fractions) * sds[0] / sds
    return trace.points[is_deeper[descents.argmax()]], float(descents.max())


def _find_max_log_ratio(sample: ImportanceSample) -> float:
    return float(sample.log_ratios[sample.weights > CHECKS.min_relative_weight / len(sample)].max())


def _is_stuck(starts: Floats, trace: Trace) -> bool:
    return bool((trace.points[-len(starts) :] == starts).mean(axis=0).max() > CHECKS.max_stuck_share)


def _measure_drift(sample: ImportanceSample, trace: Trace, rng: np.random.Generator) -> float:
    draws = sample.points[resample_systematic(sample.weights, CHECKS.drift_resample_size, rng)]
    low, high = np.quantile(draws, [CHECKS.drift_tail, 1 - CHECKS.drift_tail], axis=0)
    outside_shares = ((trace.points < low) | (trace.points > high)).mean(axis=0)
    return max(0.0, float(outside_shares.max()) - 2 * CHECKS.drift_tail)
