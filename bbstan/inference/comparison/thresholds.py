"""The thresholds by which `compare` runs the methods, chooses a reference, grades and checks the error bars."""

import math
from typing import NamedTuple


class GradeLimits(NamedTuple):
    """The largest error in one measure that still earns each grade."""

    good: float
    rough: float


GRADE_LIMITS = {
    "mode_mass_error": GradeLimits(0.05, 0.15),  # share of the draws
    "sd_ratio": GradeLimits(math.log(1.2), math.log(1.6)),  # absolute log ratio
    "mean_shift": GradeLimits(0.25, 0.75),  # reference sds
    "cdf_gap": GradeLimits(0.12, 0.3),  # probability
    "correlation_gap": GradeLimits(0.2, 0.45),  # rank correlation
}
"""If several measures give the worst grade, the first is reported as the reason."""


class ComparisonThresholds(NamedTuple):
    default_draws: int = 4000
    """With more `draws`, the limits on draws below grow in proportion."""
    max_bootstrap_draws: int = 1000
    """Draws. They put sds within 2% and means within 0.03 sd, which is far inside `GRADE_LIMITS`."""
    max_multilevel_draws: int = 400
    """Bootstrap draws where each needs an integral over group effects. They put sds within 4%."""
    pilot_bootstrap_draws: int = 100
    max_pilot_groups: int = 64
    """With so few groups the bootstrap is usually bad, which a pilot of that many draws can show."""
    max_multilevel_laplace_draws: int = 1000
    """Draws, each of which needs its own fit of the effects. They are as precise as `max_bootstrap_draws`."""
    max_multilevel_variational_parameters: int = 500
    """Parameters. A step of the fit is cubic in them, and here the fit takes several times as long as the transport
    sampler."""
    stopping_draws: int = 2000
    stopping_margin: float = 0.75
    """A variational fit is stopped once that many draws show it to be bad by this share of its last round's change."""
    ample_ess: float = 800
    """Effective draws: twice the least that passes, so that a second NUTS run that aims for it should pass."""
    max_retry_factor: int = 3
    """That run has at most this many times the draws of the first."""
    max_retry_r_hat: float = 1.3
    """Above this R-hat, a longer NUTS run with smaller steps will not pass either."""
    max_tempered_parameters: int = 64
    """Parameters. With more, `multimodal` spends minutes on a funnel and then returns no draws."""
    negligible_mass: float = 0.005
    """Posterior probability that the reference may miss."""
    mode_screening_draws: int = 500
    """If this many of a method's draws, evenly spaced, are in one mode, the rest are not assigned by an ascent."""
    bulk_margin: float = 2.0
    """In sds, beyond a Gaussian draw's typical distance from its mode. About 0.3% of draws lie further out."""
    grade_false_alarm: float = 0.01
    """The probability that Monte Carlo error alone takes some parameter past its allowance."""
    max_correlated_parameters: int = 500
    """Parameters whose correlations are compared, since the number of pairs grows with the square."""
    tail_fraction: float = 0.0025
    """The share of the draws, farthest from the mean, that counts as the tail."""
    heavy_tail_variance_share: float = 0.25
    """The tail's share of the variance, above which means and sds are too unstable to compare."""
    max_sd_ratio: float = 1.2
    """Robust sd over posterior sd. At this ratio a 95% interval still covers 90%."""
    max_adequate_ratio: float = 1.3
    """The upper confidence bound on that ratio, up to which the error bars are adequate. Coverage is then 87%."""
    adequate_confidence: float = 0.95
    """The one-sided level of that bound."""
    min_influence_kurtosis: float = 15
    """That of the influences on a normal distribution's sd. The bound assumes at least this much, because a sample
    that happens to lack its population's outliers understates both the robust sd and the error in it."""
    min_units: int = 10
    """Independent observations. With fewer, a robust sd is too noisy to certify the error bars."""
    bootstrap_agreement_factor: float = 1.5
    """The factor by which the bootstrap's sd may differ from the jackknife's and still confirm it."""
    error_bar_false_alarm: float = 0.05
    """Two-sided, over all parameters. Only the upper side raises an alarm, so the rate is half of this."""


THRESHOLDS = ComparisonThresholds()
