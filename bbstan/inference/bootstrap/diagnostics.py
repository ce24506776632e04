"""The diagnostics of a finished bootstrap: columns without an interval, and the evidence for or against the draws."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from bbstan.inference.bootstrap.analysis import FullDataAnalysis
from bbstan.inference.bootstrap.influence import ScoreSummary
from bbstan.inference.bootstrap.optima.job import Fits, Job, Status
from bbstan.inference.bootstrap.thresholds import THRESHOLDS
from bbstan.numerics.arrays import Floats
from bbstan.results.diagnostics import Diagnostic, Severity

_NORMAL_INTERDECILE_RANGE = 2.5631
"""From the 10% to the 90% quantile of a standard normal."""


def describe_jacobian(jacobian: bool) -> Diagnostic:
    if jacobian:
        template = "The Jacobian was on: each draw is a mode on the unconstrained scale."
    else:
        template = "The Jacobian was off: each draw is a mode on the parameters' own scale."
    return Diagnostic("bootstrap.jacobian", Severity.INFO, template, jacobian)


def check_intervals(
    analysis: FullDataAnalysis, columns: Sequence[str], draws: Floats, fits: Fits
) -> list[Diagnostic]:
    """Report the columns whose interval would be too narrow. Each diagnostic lists them in `details["columns"]`."""
    is_fitted = fits.status != Status.FAILED
    is_immobile = analysis.find_immobile_columns(draws, fits.points[is_fitted])
    is_held = analysis.find_bound_columns(draws if is_fitted.all() else draws[is_fitted]) & ~is_immobile
    diagnostics = []
    if is_immobile.any():
        template = (
            "No interval for {columns}, which the weights can hardly move. {reason} "
            "Use sample or laplace instead."
        )
        details = {"columns": list(compress(columns, is_immobile)), "reason": analysis.immobility_reason}
        diagnostics.append(Diagnostic("bootstrap.immobile", Severity.ERROR, template, details=details))
    if is_held.any():
        template = (
            "No interval for {columns}, which {cause} holds in nearly every draw, so that reweighting does not show "
            "the uncertainty. Use sample or laplace instead."
        )
        cause = "a bound or a lasso penalty" if analysis.has_l1_penalty else "a bound"
        details = {"columns": list(compress(columns, is_held)), "cause": cause}
        diagnostics.append(Diagnostic("bootstrap.held_by_bound", Severity.ERROR, template, details=details))
    return diagnostics


def check_draw_status(fits: Fits) -> list[Diagnostic]:
    """Count the draws that lie on a bound, have an inexact integral, or failed."""
    checks = (
        (
            "on_bound",
            fits.status == Status.ON_BOUND,
            THRESHOLDS.max_on_bound_share,
            "a bound holds {value:,} of the draws",
        ),
        (
            "inexact",
            fits.inexact,
            0,
            "quadrature did not converge to 0.02 standard errors in {value:,} of the draws",
        ),
        ("failed", fits.status == Status.FAILED, 0, "{value:,} of the draws failed"),
    )
    diagnostics = []
    for name, flags, max_share, template in checks:
        if count := int(flags.sum()):
            severity = Severity.WARNING if flags.mean() > max_share else Severity.INFO
            diagnostics.append(
                Diagnostic(f"bootstrap.{name}", severity, template, count, max_share * len(flags))
            )
    return diagnostics


def check_spread(job: Job, fits: Fits, analysis: FullDataAnalysis) -> Diagnostic | None:
    """Report the ratio of spread to curvature sd that is furthest from 1, among draws in the main mode.

    It returns None with too few such draws. A poor ratio costs two gradients, to name its cause.
    """
    points = fits.points[fits.status == Status.INTERIOR]
    if len(job.laplace_modes) > 1 and len(points):
        points = points[
            np.argmin([laplace.compute_distances(points) for laplace in job.laplace_modes], axis=0) == 0
        ]
    if len(points) < THRESHOLDS.min_quantile_draws:
        return None
    # Quantiles, since on the unconstrained scale a few draws near a bound would dominate an sd.
    low, high = np.quantile(points, [0.1, 0.9], axis=0)
    ratios = np.maximum((high - low) / _NORMAL_INTERDECILE_RANGE / job.laplace_modes[0].sds, 1e-300)
    index = int(np.abs(np.log(ratios)).argmax())
    monte_carlo_error = 2.5 / np.sqrt(len(fits.points))
    ratio, limit = float(ratios[index]), float(THRESHOLDS.max_spread_ratio * np.exp(monte_carlo_error))
    diagnostic = Diagnostic(
        "bootstrap.spread",
        Severity.INFO if 1 / limit <= ratio <= limit else Severity.WARNING,
        "spread against curvature is {value:.2f} at worst, for {column}",
        ratio,
        limit,
        {"column": job.density.bijector.get_coordinate_name(index)},
    )
    if not diagnostic.is_problem or analysis.scores is None:
        return diagnostic
    cause = _attribute_spread(
        analysis.scores.summarize_parameters(np.array([index])), ratio, analysis.unit_name
    )
    return replace(diagnostic, template=diagnostic.template + " ({causes})", causes=(cause,))


def _attribute_spread(summary: ScoreSummary, ratio: float, unit_name: str) -> Diagnostic:
    """Split the log of `ratio` into a term for each cause, and return the cause with the largest.

    Under a correct model, the squared ratio is the likelihood's share of the information, less one unit's share.
    """

    def build_cause(name: str, template: str, value: float | None = None) -> Diagnostic:
        return Diagnostic(
            f"bootstrap.spread.{name}", Severity.WARNING, template, value, details={"unit": unit_name}
        )

    if summary.is_immobile[0]:
        return build_cause("leverage", "the fit passes through each {unit} that informs it")
    share, unit_count = summary.likelihood_share[0], max(summary.effective_unit_count[0], 1)
    prior = build_cause(
        "prior",
        "the prior holds {value:.0%} of the information on it, and the weights do not move the prior",
        1 - share,
    )
    if share < THRESHOLDS.negligible_likelihood_share and ratio < 1:
        return prior
    log_sandwich_ratio = np.log(max(summary.sandwich_ratio[0], 1e-6))
    prior_term = np.log(max(share, 1e-6)) / 2
    few_units_term = np.log(max(1 - 1 / unit_count, 0.1)) / 2
    misspecification_term = log_sandwich_ratio - prior_term - few_units_term
    if unit_count < THRESHOLDS.min_misspecification_units:
        few_units_term, misspecification_term = few_units_term + misspecification_term, 0.0
    if ratio > 1:
        dispersion = build_cause(
            "overdispersed", "the {unit}s vary more than the model assumes, so it is misspecified"
        )
    else:
        dispersion = build_cause(
            "underdispersed", "the {unit}s vary less than the model assumes, so it is misspecified"
        )
    few_units = build_cause("few_units", "it rests on about {value:.0f} of the {unit}s", unit_count)
    nonlinear = build_cause(
        "nonlinear", "the optimum is far from linear in the weights, so the curvature is a poor guide"
    )
    terms = np.array([prior_term, few_units_term, misspecification_term, np.log(ratio) - log_sandwich_ratio])
    return [prior, few_units, dispersion, nonlinear][int((terms * np.sign(np.log(ratio))).argmax())]
