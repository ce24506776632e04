"""The thresholds of the bootstrap's diagnostics and intervals. Those of its optimiser are in `optima`."""

from typing import NamedTuple


class BootstrapThresholds(NamedTuple):
    max_start_values: int = 200_000_000
    """Draws times restarts times parameters. The starting points are held in memory together."""
    min_quantile_draws: int = 20
    """Draws, below which no diagnostic uses their quantiles."""

    probe_step: float = 0.5
    """The share of its weight that a probe takes from an observation. Taking it all can leave a fit undefined."""
    min_probes: int = 32
    max_probes: int = 256
    """Probes, within an eighth of the draws. The acceleration's error is about 0.4 / probes."""
    tie_tolerance: float = 1e-5
    """In widths of the draws' 90% interval. A draw this close to the estimate is tied with it."""
    output_repeats: int = 8
    """Evaluations of the outputs at one point, which show the columns that hold random numbers."""

    max_linear_ratio: float = 4.0
    max_deletion_ratio: float = 1e4
    """A column is not smooth if its linear variance over its deletion variance, or the inverse, exceeds these."""
    attained_bound_gap: float = 0.1
    """In sds. A statistic that comes this close to -1, 0 or 1 and never crosses it has that bound."""
    zero_tolerance: float = 1e-3
    """In sds of the Laplace approximation. A draw this close to zero counts as zero."""

    score_step: float = 0.02
    """In sds. Second differences need a longer step than first differences."""
    max_reloaded_observations: int = 200
    """Observations that are scored at the cost of a program load each, even if there are fewer draws."""
    candidate_sd_ratio: float = 0.8
    """The probes' estimate of sandwich sd over curvature sd, below which a parameter is tested for immobility."""
    confirming_sd_ratio: float = 0.6
    """The draws' sd over the curvature sd, below which they confirm it. Monte Carlo error is added to this."""
    max_mode_offset: float = 1.5
    """In sds. An optimum further from the posterior's mode is near a bound, where the mode's scores do not apply."""
    immobile_sd_ratio: float = 0.5
    """An immobile parameter's sandwich sd is under this share of the sd that the likelihood implies."""
    min_likelihood_share: float = 0.5
    """The likelihood's share of a parameter's information, below which a small spread is due to the prior."""
    high_leverage: float = 0.75
    """The mean hat value of the observations behind an immobile parameter."""
    single_unit_share: float = 0.999
    """The share of the information above which one unit holds all of it, but for rounding error."""
    immobile_change_ratio: float = 1.5
    """A column's change under one sd of an immobile parameter, over its bootstrap sd, that suppresses its interval."""
    bound_offset_ratio: float = 3.0
    """In widths of the 95% interval. A column whose median is further from its value at the mode is held by a bound."""

    max_spread_ratio: float = 1.3
    """Bootstrap spread over curvature sd, or the inverse, beyond which the evidence is poor."""
    max_on_bound_share: float = 0.02
    """The share of the draws that may lie on a bound before the evidence is poor."""
    negligible_likelihood_share: float = 0.05
    """Below this share of the information, a narrow spread is attributed to the prior alone."""
    min_misspecification_units: float = 10
    """Effective observations. Fewer cannot distinguish a wrong model from chance."""


THRESHOLDS = BootstrapThresholds()
