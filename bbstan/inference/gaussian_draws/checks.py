"""The checks of a Gaussian fit, which make up the evidence line of its summary."""

from typing import NamedTuple

from bbstan.numerics.arrays import Floats
from bbstan.numerics.psis import compute_k_threshold
from bbstan.results.diagnostics import Diagnostic, Severity, check_other_modes


class _CheckSettings(NamedTuple):
    min_efficiency: float = 0.7
    """Effective sample size over draws. Below this the weights are poor, whatever Pareto k is."""
    sufficient_efficiency: float = 0.85
    """Above this they are good. k is scale-free, so a few weights of 2 among thousands of 1 also give a large k."""
    max_rejected_share: float = 0.02
    """Of the Gaussian's mass. With more outside the support, the truncation changes its shape."""


_SETTINGS = _CheckSettings()


def check_modes(log_masses: Floats | None) -> Diagnostic:
    """Report on the modes other than the first. `log_masses` is None if there was no search."""
    if log_masses is None:
        return Diagnostic("gaussian.no_search", Severity.INFO, "too large to look for other modes")
    if not len(log_masses):
        return Diagnostic("gaussian.no_mode", Severity.INFO, "the posterior has no smooth peak")
    return check_other_modes(log_masses.tolist())


def check_importance_weights(pareto_k: float, efficiency: float, count: int) -> Diagnostic:
    """Judge `count` draws as an importance sample of the posterior."""
    threshold, severity, template = compute_k_threshold(count), Severity.INFO, "Pareto k is {value:.2f}"
    if pareto_k <= threshold:
        if efficiency < _SETTINGS.min_efficiency:
            severity = Severity.WARNING
            template += ", but the weights are uneven (efficiency {efficiency:.0%})"
    elif efficiency > _SETTINGS.sufficient_efficiency:
        template += ", but the weights are nearly even (efficiency {efficiency:.0%})"
    else:
        severity = Severity.WARNING
        template += ", above {threshold:.2f}"
    return Diagnostic("gaussian.weights", severity, template, pareto_k, threshold, {"efficiency": efficiency})


def check_truncation(rejected_share: float) -> Diagnostic:
    threshold = _SETTINGS.max_rejected_share
    severity = Severity.WARNING if rejected_share > threshold else Severity.INFO
    template, details = "{percentage:.2g}% of the fit is cut off", {"percentage": 100 * rejected_share}
    return Diagnostic("gaussian.truncation", severity, template, rejected_share, threshold, details)
