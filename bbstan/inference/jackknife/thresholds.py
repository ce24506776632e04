"""The jackknife's thresholds and sample sizes."""

from typing import NamedTuple


class JackknifeThresholds(NamedTuple):
    min_draws: int = 200
    """Draws. Each of the batches then has 25."""
    batch_count: int = 8
    """Batches of consecutive draws. They are nearly independent, which gives the Monte Carlo error."""
    max_batch_values: int = 2**20
    """Log likelihoods or weights in memory at a time."""
    max_unthinned_rows: int = 100
    """Rows. Up to this the log likelihood is cheap and may be far from linear, so every draw is used."""
    thinned_batch_draws: int = 125
    """Draws of each batch at which the log likelihood is evaluated, past `max_unthinned_rows` or with group effects."""
    thinned_draws_per_parameter: int = 5
    """The same for each parameter, so that the calibration has more draws than constraints."""
    max_influence_values: int = 1_000_000
    """Observations times columns. Beyond it the influences are sketched, which keeps memory linear."""
    min_sketch_buckets: int = 1000
    """Buckets. The sketch then adds about 2% of error to an sd."""
    direct_probe_count: int = 1000
    """Weight vectors that simulate the variance of a quantity which sums over the rows."""
    conditional_pair_count: int = 400
    """Pairs of output draws that estimate a simulated quantity's variance given the parameters."""
    min_reliable_units: int = 20
    """Independent observations. With fewer, the robust sd is noisy and biased low."""
    notable_sd_ratio: float = 1.3
    """robust_sd over sd, or the inverse, beyond which the summary comments on it."""
    immobile_sd_ratio: float = 0.5
    """robust_sd over sd, below which a column is tested for being determined by one or two observations."""
    immobile_information_share: float = 0.75
    """The share of a column's information in its two most informative observations, above which it gets NaN."""
    max_immobile_candidates: int = 500
    """Columns that are tested for that, which bounds the cost."""
    min_effective_units: float = 5
    """Observations that hold a parameter's information. With k of them, the robust variance is low by 1/k or more."""
    max_mean_leverage: float = 0.2
    """Parameters per observation. The robust variance is low by about this share."""
    min_factor_levels: int = 5
    """Independent groups that an effect needs for them to be deleted. Fewer would show little of its spread."""
    max_level_deletions: int = 512
    """A factor with more levels is deleted in this many sets, which adds about 3% of error to an sd."""
    effect_tolerance: float = 2e-5
    """In sds, for the effects after a deletion. It is far below the step of the finite differences."""
    max_coefficient_slope: float = 1.0
    """Of the joint log density at the posterior mean, per conditional sd. A steeper parameter acts as a scale."""
    max_prior_change: float = 0.01
    """The relative change in the effects' prior curvature over one sd of a parameter, above which it is a scale."""
    centre_draw_count: int = 1000
    """Draws that are transformed to find the posterior mean on the declared scale."""


THRESHOLDS = JackknifeThresholds()
