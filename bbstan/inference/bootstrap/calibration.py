"""The calibration of a bootstrap's percentile intervals, by deleting units from the full data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bbstan.inference.bootstrap.analysis import FullDataAnalysis
from bbstan.inference.bootstrap.optima.job import Job, Task
from bbstan.inference.bootstrap.optima.workers import fit_task
from bbstan.inference.bootstrap.thresholds import THRESHOLDS
from bbstan.inference.calibration.adjustment import (
    Adjustment,
    adjust_variances,
    find_unidentified_columns,
    report_withheld,
)
from bbstan.inference.calibration.deletions import (
    Deletions,
    count_degrees_of_freedom,
    count_units,
    get_unit_name,
)
from bbstan.inference.calibration.duplicates import find_distinct_columns
from bbstan.inference.calibration.intervals import Calibration
from bbstan.inference.calibration.local_model import DeletionEffects, LocalModel
from bbstan.inference.calibration.support import (
    ConcentratedWeights,
    find_support,
    flag_scale_columns,
    infer_bounds,
)
from bbstan.model.marginal.weighted import GroupedModel, GroupedOutputs
from bbstan.model.weighted.density import MAX_BATCH_ELEMENTS
from bbstan.model.weighted.design import Design
from bbstan.model.weighted.model import WeightedModel
from bbstan.model.weighted.outputs import OutputsUnderWeights, WeightRows, compute_draw_outputs
from bbstan.model.weighted.weights import GivenWeights
from bbstan.numerics.arrays import Bools, Floats
from bbstan.results.diagnostics import Diagnostic
from bbstan.runtime.console import show_progress

_LINEAR_STEP = 1e-3
"""The share of a deletion over which its first-order effect is measured."""
_CONCENTRATED_COUNT = 32
_CONCAVE_SHARE = 0.9
"""Of the deletions. Rounding can reverse the sign of a small second-order term."""
_MAX_LINEAR_CURVATURE = 1e-3
"""The second-order part of the changes on deletion over the first-order part, up to which it is rounding."""
_MAX_DISPERSION = 5.0


@dataclass(frozen=True)
class _PartialDeletions:
    """Weights that go `_LINEAR_STEP` of the way from unit weights to each deletion's."""

    deletions: Deletions

    def get_rows(self, start: int, stop: int) -> Floats:
        return 1 + _LINEAR_STEP / self.deletions.min_inflation * (self.deletions.get_rows(start, stop) - 1)


def _compute_finite_variances(draws: Floats) -> Floats:
    """Return the variance of each column's finite values, or 0 if it has none. Masked arrays are slow."""
    distinct, indices = find_distinct_columns(draws)
    draws = draws[:, distinct]
    variances = draws.var(axis=0)
    if (is_incomplete := ~np.isfinite(variances)).any():
        variances[is_incomplete] = np.ma.masked_invalid(draws[:, is_incomplete]).var(axis=0).filled(0)
    return np.asarray(variances[indices])


def _combine_spreads(
    design: Design, draws: Floats, adjustment: Adjustment | None
) -> tuple[Floats, Floats, Floats]:
    """Return each column's standard error, linear sd and degrees of freedom.

    A column that is not smooth in the weights, such as a median, has no consistent delete-one jackknife. Its spread
    is that of the draws, corrected for the number of units alone.
    """
    unit_count, max_degrees = count_units(design), count_degrees_of_freedom(design)
    with np.errstate(all="ignore"):
        variances = _compute_finite_variances(draws)
        # Dirichlet weights have a variance of (n - 1) / (n + 1).
        corrected = variances * (unit_count + 1) / max_degrees
        degrees = np.full(len(variances), float(max_degrees))
        if adjustment is not None:
            linear, ratio = adjustment.linear_variance, adjustment.variance / adjustment.linear_variance
            is_smooth = (ratio > 1 / THRESHOLDS.max_linear_ratio) & (ratio < THRESHOLDS.max_deletion_ratio)
            adjusted = np.max([adjustment.variance, adjustment.min_variance, linear], axis=0)
            corrected = np.where(is_smooth, adjusted, corrected)
            # Within small strata, Dirichlet weights also vary less than the infinitesimal jackknife assumes.
            stratum_factor = (unit_count + 1) / (2 * unit_count - max_degrees)
            variances = np.where(is_smooth, stratum_factor * linear, variances)
            degrees = np.where(is_smooth, adjustment.degrees_of_freedom, degrees)
    return np.sqrt(corrected), np.sqrt(variances), degrees


def calibrate_statistic(
    evaluate: Callable[[WeightRows, int], Floats], estimate: Floats, design: Design, draws: Floats
) -> Calibration:
    """Calibrate a function of the weights. `evaluate(weights, count)` returns its values under that many rows."""
    deletions = Deletions.from_design(design)
    with np.errstate(all="ignore"):
        deleted = evaluate(deletions, len(deletions))
        linear_changes = (evaluate(_PartialDeletions(deletions), len(deletions)) - estimate) / _LINEAR_STEP
        curvatures = deleted - estimate - deletions.min_inflation * linear_changes
        is_linear = np.abs(curvatures).sum(axis=0) < _MAX_LINEAR_CURVATURE * np.abs(linear_changes).sum(
            axis=0
        )
        # A statistic declares no scale parameters. A spread is positive, and concave along every deletion.
        is_concave = ~is_linear & ((curvatures < 0).mean(axis=0) >= _CONCAVE_SHARE)
        is_scale = is_concave & (np.fmin.reduce(draws) > 0)
        adjustment = adjust_variances(deletions, deleted - estimate, linear_changes, is_scale=is_scale)
        extremes = np.vstack([draws, evaluate(ConcentratedWeights(design), _CONCENTRATED_COUNT)])
    standard_error, linear_sd, degrees = _combine_spreads(design, draws, adjustment)
    # A statistic declares no support, so a bound counts only if some weights nearly attain it.
    bounds = infer_bounds(extremes)
    gaps = np.abs(bounds - [np.fmin.reduce(extremes), np.fmax.reduce(extremes)])
    is_attained = gaps <= THRESHOLDS.attained_bound_gap * linear_sd
    calibration = Calibration(
        standard_error=standard_error,
        linear_sd=linear_sd,
        degrees_of_freedom=degrees,
        bias=adjustment.bias,
        bounds=np.where(is_attained, bounds, [[-np.inf], [np.inf]]),
        unit_count=count_units(design),
        unit_name=get_unit_name(design, is_grouped=False),
    )
    # A nonlinear statistic that stays positive may be a ratio, which needs the log scale's upper limit.
    columns = np.flatnonzero((bounds[0] == 0) & ~is_attained[0] & ~is_linear).tolist()
    plain, linked = (
        item.compute_interval(columns, 0.95, estimate[columns])[1]
        for item in (calibration, replace(calibration, bounds=bounds))
    )
    calibration.bias[columns] -= np.nan_to_num(linked - plain).clip(min=0)
    return calibration


@show_progress("calibrating the intervals", None)
def calibrate_bootstrap(
    weighted: WeightedModel,
    outputs: OutputsUnderWeights,
    design: Design,
    job: Job,
    analysis: FullDataAnalysis,
    columns: Sequence[str],
    draws: Floats,
    suppressed: Sequence[Diagnostic],
) -> Calibration:
    """Calibrate the columns of `draws`, except those that `suppressed` lists and those of random numbers."""
    prior_weight = 1.0 if isinstance(job.prior_weight, str) else job.prior_weight
    job, start = replace(job, prior_weight=prior_weight), job.warm_starts[0]
    optimum, mode = start.full_data.optimum, start.full_data.laplace
    unit_name = get_unit_name(design, isinstance(weighted, GroupedModel))
    if isinstance(outputs, GroupedOutputs):
        outputs = outputs.approximate_effects()  # The columns that depend on them are random.

    def differentiate_outputs(point: Floats, scale: Floats) -> Floats:
        points = point + _LINEAR_STEP * np.vstack([np.zeros(len(point)), scale.T])
        weights = np.ones((len(points), weighted.count if outputs.follows_weights else 0))
        values = outputs.compute_outputs(points, weights, job.seed).values
        return np.where(analysis.is_random, 0, np.nan_to_num(values[1:] - values[0]) / _LINEAR_STEP)

    adjustment, local = None, None
    with np.errstate(all="ignore"):
        sds = np.linalg.norm(differentiate_outputs(mode.point, mode.scale), axis=0)
        # Distant points must also be distant for data that vary more than the model assumes.
        dispersion = (np.sqrt(_compute_finite_variances(draws)) / sds)[sds > 0].max(initial=1)
        bounds = find_support(
            weighted, outputs, design, draws, mode.point, min(dispersion, _MAX_DISPERSION) * mode.scale
        )
        zero_shares, is_signed = np.zeros(len(sds)), (bounds[0] < 0) & (bounds[1] > 0)
        if len(draws) >= THRESHOLDS.min_quantile_draws:
            zero_shares[is_signed] = (
                np.abs(draws[:, is_signed]) < THRESHOLDS.zero_tolerance * sds[is_signed]
            ).mean(axis=0)
        is_zero, is_penalized = zero_shares > 0.5, np.full(len(sds), not start.is_smooth)
        if is_zero.any() and len(l1_columns := start.preconditioners[0].l1_columns):
            is_penalized |= differentiate_outputs(mode.point, np.diag(mode.sds)[:, l1_columns]).any(axis=0)
        flags: dict[str, Bools] = {"held_by_penalty": is_zero & is_penalized}
        if start.is_smooth and not flags["held_by_penalty"].any():
            point = mode.point if analysis.on_bound else optimum
            local = LocalModel.from_point(weighted, point, mode.scale, prior_weight)
        if local is not None:
            effects, gradients = (
                local.measure_deletions(design),
                differentiate_outputs(local.point, local.scale),
            )
            deletions, points = effects.deletions, _fit_deletions(job, local, effects, analysis.on_bound)
            changes = compute_draw_outputs(outputs, points, deletions, job.seed).values - analysis.estimate
            linear_changes = effects.linear_shifts @ gradients
            if outputs.follows_weights:
                fixed = np.tile(optimum, (len(deletions), 1))
                direct = compute_draw_outputs(outputs, fixed, _PartialDeletions(deletions), job.seed).values
                linear_changes += (direct - analysis.estimate) / _LINEAR_STEP
            adjustment = adjust_variances(
                deletions,
                changes,
                linear_changes,
                effects.information,
                gradients,
                flag_scale_columns(weighted, bounds),
                effects.remaining_scores,
            )
            flags["unidentified"] = find_unidentified_columns(local.likelihood_information, gradients)
            flags["single_unit"] = adjustment.has_single_unit
        flags["mostly_zero"] = is_zero

    standard_error, linear_sd, degrees = _combine_spreads(design, draws, adjustment)
    bias = np.where(analysis.is_random, 0, adjustment.bias if adjustment else 0.0)
    standard_error[analysis.is_random] = linear_sd[analysis.is_random] = 0
    is_suppressed = np.isin(
        columns, [name for diagnostic in suppressed for name in diagnostic.details["columns"]]
    )
    flags = {cause: is_withheld & ~is_suppressed for cause, is_withheld in flags.items()}
    for is_withheld in (is_suppressed, *flags.values()):
        standard_error[is_withheld] = np.nan
    return Calibration(
        standard_error=standard_error,
        linear_sd=linear_sd,
        degrees_of_freedom=degrees,
        bias=bias,
        bounds=bounds,
        unit_count=count_units(design),
        unit_name=unit_name,
        withheld=report_withheld(columns, unit_name, **flags),
    )


def _fit_deletions(job: Job, local: LocalModel, effects: DeletionEffects, is_on_bound: bool) -> Floats:
    """Return the optimum after each deletion: a refit where the leverage is high, and otherwise a Newton step.

    The estimate of bias sums the changes, which multiplies any error that they share by their number. So the refits
    keep the full-data optimum's quadrature rule, and are measured from a refit with no deletion.
    """
    points = local.point + effects.newton_shifts @ local.scale.T
    refitted, job = np.flatnonzero(effects.needs_refit | is_on_bound), replace(job, refines_optima=False)
    size = max(1, min(job.density.max_batch, MAX_BATCH_ELEMENTS // job.density.weight_count))
    for start in range(0, len(refitted), size):
        batch = refitted[start : start + size]
        weights = effects.deletions.select_rows(batch)
        scheme = GivenWeights(np.vstack([weights, np.ones(weights.shape[1])]))
        optima = fit_task(job, Task(0, len(batch) + 1, scheme, None)).points
        points[batch] = optima[:-1] - (0 if is_on_bound else optima[-1] - local.point)
        if (has_failed := np.isnan(points[batch, 0])).any():
            points[batch[has_failed]] = local.point + local.refit(weights[has_failed]) @ local.scale.T
    return points
