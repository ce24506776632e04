"""The jackknife for crossed factors, and for effects that cannot be integrated out.

Each factor's levels are deleted in turn, and so are the cells that they form. The variances combine as
max(V_A + V_B - V_AB, V_A, V_B) (MacKinnon, Nielsen and Webb). The part of a posterior variance that no deletion can
show, such as a spline's smoothing error, is added as the posterior has it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bbstan.errors import ConvergenceError, LimitExceededError
from bbstan.inference.calibration.adjustment import (
    find_unidentified_columns,
    report_withheld,
)
from bbstan.inference.calibration.deletions import count_degrees_of_freedom, count_units
from bbstan.inference.calibration.intervals import Calibration
from bbstan.inference.calibration.support import find_support, flag_scale_columns
from bbstan.inference.jackknife.derived import flag_variable_columns
from bbstan.inference.jackknife.factors import MultiwayDesign
from bbstan.inference.jackknife.levels import FactorVariance, LevelDeleter
from bbstan.inference.jackknife.thresholds import THRESHOLDS
from bbstan.inference.jackknife.variance import compute_sd_errors
from bbstan.inference.nuts import NutsDraws
from bbstan.model.weighted.outputs import create_weighted_outputs
from bbstan.numerics.arrays import Bools, Floats
from bbstan.results.diagnostics import Diagnostic, Severity
from bbstan.runtime.console import show_progress


class _ColumnErrors(NamedTuple):
    """Each array has an entry for each column on its last axis."""

    robust_sd: Floats
    monte_carlo_error: Floats
    sampling_error: Floats
    standard_error: Floats
    degrees_of_freedom: Floats
    bias: Floats
    bounds: Floats


@show_progress("deleting levels", None)
def estimate_multiway_errors(run: NutsDraws, design: MultiwayDesign, seed: int) -> dict[str, Any]:
    """Return the fields of `JackknifeDraws` that hold the robust errors."""
    outputs, smallest = create_weighted_outputs(design.weighted), design.smallest_factor
    unit_count, max_degrees = count_units(smallest.design), count_degrees_of_freedom(smallest.design)
    unit_name = smallest.name if smallest.labels is None else "cluster"
    description = [design.weighted.description, *outputs.notes]
    try:
        with np.errstate(all="ignore"):
            errors, flags = _estimate_errors(run, design, LevelDeleter.from_run(run, design, outputs, seed))
        description.insert(1, design.describe_deletions())
    except (ConvergenceError, LimitExceededError) as error:
        missing, ones = np.full(len(run.columns), np.nan), np.ones(len(run.columns))
        errors = _ColumnErrors(
            missing, missing, missing, missing, ones, 0 * ones, np.array([missing, missing])
        )
        template = "No robust_sd and no interval, since the deletions failed: {reason}. Use sd, or sample."
        details = {"reason": str(error).rstrip("."), "columns": list(run.columns)}
        withheld = [Diagnostic("interval.deletion_failed", Severity.ERROR, template, details=details)]
    else:
        withheld = report_withheld(run.columns, unit_name, **flags)
    return {
        "robust_sd": errors.robust_sd,
        "robust_sd_mcse": errors.monte_carlo_error,
        "robust_sd_sampling_error": errors.sampling_error,
        "unit_count": unit_count,
        "degrees_of_freedom": max_degrees,
        "calibration": Calibration(
            standard_error=errors.standard_error,
            linear_sd=errors.robust_sd,
            degrees_of_freedom=errors.degrees_of_freedom,
            bias=errors.bias,
            bounds=errors.bounds,
            unit_count=unit_count,
            unit_name=unit_name,
            withheld=withheld,
        ),
        "effective_unit_counts": np.full(run.parameter_count, np.nan),
        "description": description,
        "immobile": np.empty(0, dtype=np.intp),
        "limitations": _check_shared_effects(design),
    }


def _estimate_errors(
    run: NutsDraws, design: MultiwayDesign, deleter: LevelDeleter
) -> tuple[_ColumnErrors, dict[str, Bools]]:
    """Return the errors, and for each cause in `report_withheld` the columns that it applies to."""
    profile, gradients, is_conditional = deleter.profile, deleter.gradients, deleter.is_conditional
    bounds = find_support(
        design.weighted,
        deleter.outputs,
        design.factors[0].design,
        run.values,
        profile.point,
        profile.directions,
    )
    is_scale = flag_scale_columns(design.weighted, bounds) & ~is_conditional
    factors = [deleter.measure_factor(factor.design, is_scale) for factor in design.factors]
    cells = deleter.measure_factor(design.cells, is_scale) if len(factors) > 1 else factors[0]

    def combine_factors(get_variances: Callable[[FactorVariance], Floats]) -> Floats:
        """Add the factors' variances. Each includes the cells' variance, which counts once."""
        parts = list(map(get_variances, factors))
        return np.asarray(np.max([sum(parts) - (len(parts) - 1) * get_variances(cells), *parts], axis=0))

    explained = np.square(gradients).sum(axis=0)
    if design.shared_effects:
        deleted = combine_factors(lambda factor: (gradients * (factor.information @ gradients)).sum(axis=0))
        explained = np.minimum(explained, deleted)
    has_remainder = is_conditional | bool(design.shared_effects)
    remainders = np.where(has_remainder, np.maximum(run.values.var(axis=0, ddof=1) - explained, 0), 0)
    linear = combine_factors(lambda factor: factor.linear) + remainders
    adjusted = combine_factors(lambda factor: factor.adjusted) + remainders
    # The harmonic mean of the factors' degrees of freedom, weighted by their variances. The remainder has no error.
    degrees = np.sum([factor.adjusted for factor in factors], axis=0) / np.square(1 - remainders / adjusted)
    degrees /= sum(factor.adjusted / factor.degrees_of_freedom for factor in factors)

    information = np.sum([factor.information for factor in (*factors, cells)], axis=0)
    information[: profile.scale_count, : profile.scale_count] = np.eye(profile.scale_count)
    flags = {
        "large_variable": deleter.is_unmeasured,
        "unidentified": ~has_remainder & find_unidentified_columns(information, gradients),
        "single_unit": ~is_conditional & np.any([factor.has_single_unit for factor in factors], axis=0),
    }
    is_withheld = np.any([flag_variable_columns(run, deleter.outputs.unweightable), *flags.values()], axis=0)
    linear[is_withheld] = adjusted[is_withheld] = np.nan

    # The draws enter through the posterior variances, once in a remainder and squared in the scales' part, and through
    # the scales' means, which change an sd at most in proportion.
    batches, variances = np.array_split(run.values, THRESHOLDS.batch_count), run.values.var(axis=0)
    mean_errors, variance_errors = (
        np.std([statistic(batch, axis=0) for batch in batches], axis=0, ddof=1) / np.sqrt(len(batches))
        for statistic in (np.mean, np.var)
    )
    scale_shares = np.square(gradients[: profile.scale_count]).sum(axis=0) / variances
    variance_errors *= has_remainder + 2 * np.nan_to_num(scale_shares * linear / variances)
    scale_error = (mean_errors / run.values.mean(axis=0))[is_scale].max(initial=0)
    errors = _ColumnErrors(
        robust_sd=np.sqrt(linear),
        monte_carlo_error=compute_sd_errors(linear, np.hypot(variance_errors, 2 * scale_error * linear)),
        sampling_error=compute_sd_errors(linear, np.sqrt(sum(factor.squared_error for factor in factors))),
        standard_error=np.sqrt(adjusted),
        degrees_of_freedom=np.fmin(
            degrees, sum(count_degrees_of_freedom(factor.design) for factor in design.factors)
        ),
        bias=np.where((bounds[0] == 0) & ~is_conditional, _estimate_mean_excess(run.values), 0),
        bounds=bounds,
    )
    return errors, flags


def _estimate_mean_excess(draws: Floats) -> Floats:
    """Return each column's mean minus its mode, by Pearson's rule. A skewed mean is biased by about this much."""
    return np.asarray(3 * (draws.mean(axis=0) - np.median(draws, axis=0)))


def _check_shared_effects(design: MultiwayDesign) -> list[Diagnostic]:
    template = (
        "the effects {effects} do not split the rows into {threshold} or more independent groups, so their share of "
        "the variance is the posterior's and is not checked"
    )
    diagnostic = Diagnostic(
        "jackknife.shared_effects",
        Severity.WARNING,
        template,
        threshold=THRESHOLDS.min_factor_levels,
        details={"effects": list(design.shared_effects)},
    )
    return [diagnostic] if design.shared_effects else []
