"""The thresholds of `compare_models`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelComparisonThresholds:
    max_batch_elements: int = 2**20
    """Draws times observations in one evaluation (8 MB)."""
    outcome_tolerance: float = 1e-5
    """The relative difference up to which two outcomes are equal, as after a round trip through a text file."""

    influential_variance: float = 0.25
    """Of a unit's log likelihood over the posterior. In a Gaussian model the true k is the unit's leverage h, and this
    variance is at least h^2 / 2. So above it the true k may exceed 0.7, and the estimate of k must be at most 0.5."""
    max_third_moment_ratio: float = 1.2
    """The log ratios' third central moment over their variance, which is between 2 h and 3 h. Above it, importance
    sampling of an influential unit is biased upwards even where the estimate of k is low."""
    harmless_ratio: float = 2.0
    """The largest importance ratio over their mean. Up to this, a high k describes the shape of a negligible tail."""
    min_efficiency: float = 0.2
    """Of the weights after moment matching. A target that is much wider than the moved draws can give a low k with a
    biased estimate, but it also gives a low efficiency."""
    max_matching_error: float = 0.07
    """The Monte Carlo error of one unit's elpd, which a refit about attains. It is larger if the halves disagree."""
    high_efficiency: float = 0.7
    """Below this efficiency, k after moment matching must be at most 0.5."""
    min_effect_count: int = 8
    """A parameter may be integrated out if it has this many elements, or else one for every second unit."""
    max_gradients_per_unit: int = 100
    """For each draw, in an integral over effects. A refit of the unit costs about as much."""

    max_default_refits: int = 100
    """For each model. A longer computation needs an explicit `max_refits`."""
    refit_draws: int = 2000
    max_refit_r_hat: float = 1.05
    """Of the unit's log likelihood. A run that exceeds it is repeated once, longer and with smaller steps."""
    max_divergent_share: float = 0.02
    retry_adapt_delta: float = 0.95
    min_overlap: float = 0.2
    """Of two distributions that bridge sampling joins. At 2,000 independent draws its standard error is then 0.06."""
    max_runs_per_refit: int = 12
    """The posterior without the unit, and those with a fraction of its likelihood that connect it to the fit."""
    max_flatness_dims: int = 500
    """The test for a flat direction takes a singular value decomposition."""
    flat_singular_value: float = 1e-10
    """Of the gradients in units of posterior sd. A prior that is 100,000 times as wide as the posterior has this."""
    flat_distance: float = 1e6
    """In posterior sds: how far along a direction the log density must stay constant."""

    min_reliable_units: int = 100
    """With fewer, `se_diff` tends to be too small (Sivula, Magnusson, Matamoros and Vehtari, 2020)."""
    small_difference: float = 4.0
    """In elpd. Models this close predict alike, whatever `se_diff` is (the same paper)."""
    clear_difference: float = 2.0
    """In units of `se_diff`."""


THRESHOLDS = ModelComparisonThresholds()
