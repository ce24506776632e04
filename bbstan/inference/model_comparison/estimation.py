"""One model's predictive density of every unit, each by the cheapest method that is reliable for it."""

from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from bbstan.analysis.refusals import format_names
from bbstan.errors import ConvergenceError, LimitExceededError, UnsupportedModelError
from bbstan.inference.model_comparison.integration import generate_integrated_likelihoods
from bbstan.inference.model_comparison.likelihoods import (
    UnitLikelihoods,
    create_conditional_likelihoods,
)
from bbstan.inference.model_comparison.posterior import Posterior
from bbstan.inference.model_comparison.refits import Refitter
from bbstan.inference.model_comparison.thresholds import THRESHOLDS
from bbstan.inference.model_comparison.units import CrossValidationUnits
from bbstan.numerics.arrays import Bools
from bbstan.numerics.moment_matching import match_moments
from bbstan.numerics.predictive_density import (
    SEGMENT_COUNT,
    Estimate,
    LeaveOneOutEstimates,
    compute_monte_carlo_error,
    estimate_from_ratios,
    estimate_leave_one_out,
)
from bbstan.numerics.psis import PARETO, compute_k_threshold
from bbstan.results.diagnostics import Diagnostic, Severity
from bbstan.runtime.console import select_option_text, show_progress


class Method(StrEnum):
    PSIS = "psis"
    MOMENT_MATCHING = "moment matching"
    REFIT = "refit"
    UNRELIABLE = "unreliable"
    """Importance sampling failed its check, and nothing replaced it."""


def _check_importance_sampling(estimates: LeaveOneOutEstimates, draw_count: int) -> Bools:
    """Return which units' estimates are reliable."""
    variances = estimates.log_likelihood_variances
    has_low_leverage = estimates.log_ratio_third_moments <= THRESHOLDS.max_third_moment_ratio * variances
    has_light_tail = np.where(
        variances > THRESHOLDS.influential_variance,
        has_low_leverage & (estimates.pareto_k <= PARETO.finite_variance_k),
        estimates.pareto_k <= compute_k_threshold(draw_count),
    )
    return has_light_tail | (estimates.largest_ratios <= THRESHOLDS.harmless_ratio)


@dataclass
class CrossValidation:
    """The estimates for one model. Each array's last axis runs over the units."""

    posterior: Posterior
    units: CrossValidationUnits
    failures: dict[str, list[int]] = field(default_factory=dict)
    """The units that stay unreliable, by a clause with the cause."""

    def __post_init__(self) -> None:
        count = len(self.units)
        self.log_densities, self.in_sample_log_densities, self.pareto_k = np.full((3, count), np.nan)
        self.segment_errors = np.zeros((SEGMENT_COUNT, count))
        self.methods = np.full(count, Method.UNRELIABLE, dtype=object)
        self._conditional = create_conditional_likelihoods(self.posterior, self.units)
        self._integrated: dict[int, UnitLikelihoods] = {}

    def estimate_units(self, max_refits: int | None, seed: int) -> None:
        self._sample_by_importance(self._conditional)
        if not (is_finite := np.isfinite(self.log_densities)).all():
            raise UnsupportedModelError(
                f"The log density of {self.units.format_units(np.flatnonzero(~is_finite).tolist())} is not finite "
                "at some of the draws. Write it with Stan's functions on the log scale, such as bernoulli_logit."
            )
        for likelihoods in generate_integrated_likelihoods(
            self.posterior, self.units, self._list_unreliable_units()
        ):
            self._sample_by_importance(likelihoods)
        self._match_moments(max_refits)
        self._refit_units(max_refits, seed)

    def _get_likelihoods(self, unit: int) -> UnitLikelihoods:
        return self._integrated.get(unit, self._conditional)

    def _list_unreliable_units(self) -> list[int]:
        """Return the units in order of decreasing Pareto k."""
        units = np.flatnonzero(self.methods == Method.UNRELIABLE)
        return [int(unit) for unit in units[np.argsort(-self.pareto_k[units], kind="stable")]]

    def _sample_by_importance(self, likelihoods: UnitLikelihoods) -> None:
        points = self.posterior.points[:, likelihoods.coordinates]
        estimates = estimate_leave_one_out(likelihoods.evaluate, points, likelihoods.batch_size)
        is_reliable = _check_importance_sampling(estimates, len(points))
        is_finite = np.isfinite(estimates.log_densities)
        units = likelihoods.unit_indices[is_finite]
        self.log_densities[units] = estimates.log_densities[is_finite]
        self.segment_errors[:, units] = estimates.segment_errors[:, is_finite]
        self.pareto_k[units] = estimates.pareto_k[is_finite]
        self.methods[units] = Method.UNRELIABLE
        self.methods[units[is_reliable[is_finite]]] = Method.PSIS
        if likelihoods.integrated_names:
            self._integrated |= dict.fromkeys(units.tolist(), likelihoods)
        # For rows, p_loo counts the effects, whether or not they were integrated out for accuracy.
        if self.units.kind != "row" or not likelihoods.integrated_names:
            self.in_sample_log_densities[units] = estimates.in_sample_log_densities[is_finite]

    def _set_estimate(self, unit: int, estimate: Estimate, method: Method) -> None:
        self.log_densities[unit], self.segment_errors[:, unit] = estimate
        self.methods[unit] = method

    def _match_moments(self, max_refits: int | None) -> None:
        units, failure_count = self._list_unreliable_units(), 0
        with show_progress(f"{self.posterior.name}: moment matching", len(units)) as advance:
            for unit in units:
                failure_count += not self._match_unit(unit)
                if max_refits is None and failure_count > THRESHOLDS.max_default_refits:
                    raise self._build_limit_error(len(self._list_unreliable_units()))
                advance(1)

    def _match_unit(self, unit: int) -> bool:
        likelihoods = self._get_likelihoods(unit)
        points = self.posterior.points[:, likelihoods.coordinates]
        with_unit, without_unit = likelihoods.evaluate_posteriors(points, unit)
        matched = match_moments(
            points,
            with_unit,
            lambda moved: likelihoods.evaluate_posteriors(moved, unit)[1],
            without_unit - with_unit,
        )
        # Unmoved draws have failed already. A point of zero density may be one where only the unit's own
        # density is zero, which the target lacks.
        if matched.points is points or not np.isfinite(matched.log_ratios).all():
            return False
        estimate = estimate_from_ratios(matched.log_ratios)
        is_efficient = matched.efficiency >= THRESHOLDS.high_efficiency
        is_reliable = bool(
            matched.pareto_k
            <= (compute_k_threshold(len(points)) if is_efficient else PARETO.finite_variance_k)
            and matched.efficiency >= THRESHOLDS.min_efficiency
            and compute_monte_carlo_error(estimate.segment_errors) <= THRESHOLDS.max_matching_error
        )
        if is_reliable:
            self._set_estimate(unit, estimate, Method.MOMENT_MATCHING)
        return is_reliable

    def _build_limit_error(self, unit_count: int) -> LimitExceededError:
        option, cluster = (
            select_option_text("max_refits=", "--max-refits "),
            select_option_text("cluster=", "--cluster"),
        )
        return LimitExceededError(
            f"Up to {unit_count:,} {self.units.kind}s need an exact refit, and by default at most "
            f"{THRESHOLDS.max_default_refits} get one. Allow them with {option}{unit_count}, or leave out "
            f"fewer and larger sets of rows with {cluster}."
        )

    def _refit_units(self, max_refits: int | None, seed: int) -> None:
        units = self._list_unreliable_units()
        if not self.posterior.analysis:
            max_refits, cause = 0, "a refit cannot leave out an element of `log_lik`"
        else:
            cause = f"{select_option_text('max_refits', '--max-refits')} is {max_refits}"
        refitted = units[:max_refits]
        if skipped := units[len(refitted) :]:
            self.failures[cause] = skipped
        refitter = Refitter(self.posterior, self.units, self._conditional, seed)
        with show_progress(f"{self.posterior.name}: exact refits", len(refitted)) as advance:
            for unit in refitted:
                try:
                    self._set_estimate(
                        unit, refitter.estimate_unit(unit, self._get_likelihoods(unit)), Method.REFIT
                    )
                except ConvergenceError as error:
                    self.failures.setdefault(str(error), []).append(unit)
                advance(1)

    def list_diagnostics(self) -> list[Diagnostic]:
        """Return the checks of the fit, the units that are unreliable, and what was done for the others."""
        name, diagnostics = self.posterior.name, list(self.posterior.diagnostics)

        def add_diagnostic(
            code: str, severity: Severity, template: str, units: list[int], **details: str
        ) -> None:
            details |= {"model": name, "units": self.units.format_units(sorted(units))}
            diagnostics.append(Diagnostic(code, severity, template, len(units), details=details))

        for cause, units in self.failures.items():
            template = "{model}: elpd is probably too high: importance sampling is unreliable for {units}, and {cause}."
            add_diagnostic("loo.unreliable", Severity.WARNING, template, units, cause=cause)
        if units := list(self._integrated):
            template = "{model}: {effects} integrated out" + (
                "." if len(units) == len(self.units) else " for {units}."
            )
            effects = format_names(self._integrated[units[0]].integrated_names)
            add_diagnostic("loo.integrated", Severity.INFO, template, units, effects=effects)
        for method, code, template in (
            (
                Method.MOMENT_MATCHING,
                "loo.moment_matching",
                "{model}: moment matching for the influential {units}.",
            ),
            (Method.REFIT, "loo.refits", "{model}: exact refit for the influential {units}."),
        ):
            if units := np.flatnonzero(self.methods == method).tolist():
                add_diagnostic(code, Severity.INFO, template, units)
        return diagnostics
