"""The analysis at the full-data optimum, which runs before any draw is fitted.

It refuses a bootstrap whose weights can move no parameter, and evaluates the outputs that the intervals need.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bbstan.errors import UnsupportedModelError
from bbstan.inference.bootstrap.bca import Probes, get_design
from bbstan.inference.bootstrap.influence import Scores
from bbstan.inference.bootstrap.optima.full_data import FullDataOptimum
from bbstan.inference.bootstrap.optima.job import Job
from bbstan.inference.bootstrap.thresholds import THRESHOLDS
from bbstan.inference.calibration.duplicates import find_distinct_columns
from bbstan.model.marginal.weighted import GroupedModel
from bbstan.model.weighted.density import MAX_BATCH_ELEMENTS, WeightsAsData
from bbstan.model.weighted.model import WeightedModel
from bbstan.model.weighted.outputs import OutputsUnderWeights, compute_draw_outputs
from bbstan.model.weighted.weights import RandomWeights, WeightScheme
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.runtime.console import show_progress

_MAX_IMMOBILE_DIRECTIONS, _RANDOM_DIRECTIONS = 200, 20
"""With more immobile parameters than the first, their effect on the outputs is measured in random directions."""


class ImmobileParametersError(UnsupportedModelError):
    """The fit passes through every observation, so reweighting moves no parameter."""


@dataclass(frozen=True)
class FullDataAnalysis:
    """Except for `immobile_parameters`, each array has an entry for each column of the outputs on its last axis."""

    unit_name: str
    """What one random weight belongs to: "observation", "group" or "cluster"."""
    immobility_reason: str
    """The sentence that explains an immobile parameter in this model."""
    scores: Scores | None
    """None where the scores would cost more than the draws."""
    on_bound: bool
    has_l1_penalty: bool
    estimate: Floats
    is_random: Bools
    """Which columns hold random numbers."""
    probes: Probes
    probe_outputs: Floats | None
    """One row a probe. None if the optimum is on a bound, or the program takes only whole-number weights."""
    mode_outputs: Floats
    """At the mode of the Laplace approximation, which differs from the optimum near a bound."""
    immobile_parameters: Ints
    """The unconstrained parameters that, by the scores at that mode, the weights can hardly move."""
    evaluate_outputs: Callable[[Floats], Floats]
    """From one point to one row of outputs at unit weights, always with the same random numbers."""

    def compute_bca_constants(self, draws: Floats) -> tuple[Floats, Floats]:
        """Return each column's estimate and acceleration. A column of random numbers has its median, and NaN."""
        if self.probe_outputs is not None:
            acceleration = self.probes.estimate_acceleration(self.probe_outputs, draws)
        else:
            # BCa assumes that the estimate can move both ways.
            acceleration = np.full(len(self.estimate), np.nan if self.on_bound else 0.0)
        estimate = self.estimate.copy()
        if self.is_random.any():
            estimate[self.is_random] = np.median(draws[~np.isnan(draws[:, 0])][:, self.is_random], axis=0)
            acceleration[self.is_random] = np.nan
        return estimate, acceleration

    def find_immobile_columns(self, draws: Floats, fitted_points: Floats) -> Bools:
        """Flag the columns that owe most of their uncertainty to parameters which the weights cannot move."""
        parameters, no_columns = self.immobile_parameters, np.zeros(draws.shape[1], dtype=bool)
        if self.scores is None or not len(parameters):
            return no_columns
        # Draws that reach a bound move far on the unconstrained scale, which the scores at the mode cannot show.
        mode = self.scores.mode
        offsets = ((fitted_points - mode.point) / mode.sds)[:, parameters]
        is_narrow = offsets.std(axis=0) < THRESHOLDS.confirming_sd_ratio + 1 / np.sqrt(len(offsets))
        is_near_mode = np.abs(offsets.mean(axis=0)) < THRESHOLDS.max_mode_offset
        directions = self.scores.compute_directions(parameters[is_narrow & is_near_mode])
        if not len(directions):
            return no_columns
        if len(directions) > _MAX_IMMOBILE_DIRECTIONS:
            directions = (
                np.random.default_rng(0).normal(size=(_RANDOM_DIRECTIONS, len(directions))) @ directions
            )
        changes = [
            np.abs(self.evaluate_outputs(mode.point + step)[0] - self.mode_outputs) for step in directions
        ]
        sds = np.ma.masked_invalid(draws).std(axis=0).filled(np.inf)
        rounding = 1e-6 * np.abs(self.mode_outputs) + 1e-9
        return np.asarray(np.max(changes, axis=0) > THRESHOLDS.immobile_change_ratio * sds + rounding)

    def find_bound_columns(self, fitted_draws: Floats) -> Bools:
        """Flag the columns that a bound holds far from their value at the posterior's mode, in nearly every draw.

        Examples are the rate of an arm with no successes, its ratio to another rate, and the log of that ratio.
        """
        if not self.on_bound or len(fitted_draws) < THRESHOLDS.min_quantile_draws:
            return np.zeros(fitted_draws.shape[1], dtype=bool)
        with np.errstate(invalid="ignore"):
            distinct, indices = find_distinct_columns(fitted_draws)
            low, median, high = np.quantile(fitted_draws[:, distinct], [0.025, 0.5, 0.975], axis=0)[
                :, indices
            ]
            limit = THRESHOLDS.bound_offset_ratio * (high - low) + 1e-9 * np.abs(median)
            return np.asarray(np.abs(self.mode_outputs - median) > limit)


@show_progress("measuring influence", None)
def analyze_full_data(
    weighted: WeightedModel,
    outputs: OutputsUnderWeights,
    scheme: WeightScheme,
    job: Job,
    optimum: FullDataOptimum,
    draw_count: int,
) -> FullDataAnalysis:
    """Measure how the weights move the full-data optimum.

    Raises
    ------
    ImmobileParametersError
        If random weights can move no parameter.
    """
    design, mode, is_grouped = (
        get_design(scheme, weighted.units),
        optimum.laplace,
        isinstance(weighted, GroupedModel),
    )
    unit_name = "cluster" if design.clusters is not None else "group" if is_grouped else "observation"
    immobility_reason = _explain_immobility(unit_name, has_counts=bool((weighted.units.counts > 1).any()))
    probes = Probes.from_design(design, draw_count)
    shifts = _compute_probe_shifts(weighted, job, probes)

    scores, immobile = None, np.empty(0, dtype=np.intp)
    # With weights as data, the scores cost a program load for each observation, as much as a draw does.
    max_observations = max(draw_count, THRESHOLDS.max_reloaded_observations)
    if not isinstance(weighted.density, WeightsAsData) or weighted.count <= max_observations:
        scores = Scores(weighted, mode, design)
        immobile = scores.select_immobile(_list_immobile_candidates(optimum, shifts))
    if len(immobile) == weighted.model.dims and isinstance(scheme, RandomWeights):
        raise ImmobileParametersError(
            f"The weights can hardly move any parameter of {weighted.model.name}, so the draws would show almost no "
            f"spread. {immobility_reason} If a row stands for many observations, give them as separate rows, or give "
            'unit="count" (--unit count). Otherwise use sample or laplace.'
        )

    def evaluate_outputs(point: Floats, repeats: int = 1) -> Floats:
        """Evaluate the outputs at unit weights. Every call uses the same random numbers."""
        weights = np.ones((repeats, weighted.count if outputs.follows_weights else 0))
        return outputs.compute_outputs(np.tile(point, (repeats, 1)), weights, job.seed).values

    may_be_random = is_grouped or weighted.model.program.has_derived_outputs
    optimum_outputs = evaluate_outputs(optimum.optimum, THRESHOLDS.output_repeats if may_be_random else 1)
    estimate = optimum_outputs[0]
    mode_outputs = evaluate_outputs(mode.point)[0] if optimum.on_bound or len(immobile) else estimate
    probe_outputs = None
    if shifts is not None and not optimum.on_bound:
        probe_outputs = compute_draw_outputs(outputs, optimum.optimum + shifts, probes, job.seed).values
    return FullDataAnalysis(
        unit_name=unit_name,
        immobility_reason=immobility_reason,
        scores=scores,
        on_bound=optimum.on_bound,
        has_l1_penalty=bool(len(job.warm_starts[0].preconditioners[0].l1_columns)),
        estimate=estimate,
        is_random=(optimum_outputs != estimate).any(axis=0) & ~np.isnan(estimate),
        probes=probes,
        probe_outputs=probe_outputs,
        mode_outputs=mode_outputs,
        immobile_parameters=immobile,
        evaluate_outputs=evaluate_outputs,
    )


def _explain_immobility(unit_name: str, has_counts: bool) -> str:
    example = f"a level of a factor has one {unit_name}"
    if has_counts:
        example += ", or counted ones that are all identical"
    return (
        f"The fit passes through each {unit_name} that informs it (leverage near 1), as when {example}, so "
        "reweighting does not show the uncertainty."
    )


def _compute_probe_shifts(weighted: WeightedModel, job: Job, probes: Probes) -> Floats | None:
    """Return how far each probe moves the optimum, to first order: its scores times the inverse Hessian."""
    density, mode = job.density, job.laplace_modes[0]
    if isinstance(density, WeightsAsData) and weighted.model.data[density.variable].dtype.kind == "i":
        return None  # The program takes only whole-number weights.
    batch_size, batches = max(1, min(density.max_batch, MAX_BATCH_ELEMENTS // density.weight_count)), []
    for start in range(0, len(probes), batch_size):
        weights = probes.get_rows(start, min(start + batch_size, len(probes)))
        prior_weights = np.full(len(weights), 1.0 if isinstance(job.prior_weight, str) else job.prior_weight)
        objective = density.bind_weights(job.build_program_weights(weights, prior_weights))
        batches.append(objective(np.tile(mode.point, (len(weights), 1)), np.arange(len(weights)))[1])
    gradients = np.vstack(batches)
    # The probes' changes to the weights cancel, so their mean gradient is the one at unit weights.
    return np.nan_to_num((gradients - gradients.mean(axis=0)) @ mode.scale @ mode.scale.T)


def _list_immobile_candidates(optimum: FullDataOptimum, shifts: Floats | None) -> Ints:
    """Return the parameters that the probes hardly move, the least moved first. Only those need their scores."""
    mode = optimum.laplace
    sandwich_sds = (
        np.zeros(len(mode.point))
        if shifts is None
        else np.linalg.norm(shifts, axis=0) / THRESHOLDS.probe_step
    )
    sd_ratios = sandwich_sds / mode.sds
    is_near_mode = np.abs(optimum.optimum - mode.point) < THRESHOLDS.max_mode_offset * mode.sds
    candidates = np.flatnonzero((sd_ratios < THRESHOLDS.candidate_sd_ratio) & is_near_mode)
    return candidates[np.argsort(sd_ratios[candidates])]
