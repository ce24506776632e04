"""The thresholds and budgets of the search for influential observations."""

from typing import NamedTuple


class SearchThresholds(NamedTuple):
    confirmation_z: float = 2.0
    """Monte Carlo errors by which a refit must pass zero to confirm a change."""
    target_z: float = 3.0
    """Monte Carlo errors by which the search aims past zero, so that most refits confirm it."""
    last_overshoot: float = 0.5
    """The share of the remaining distance by which the search aims further before the last refit."""
    max_refits: int = 3
    max_counted_observations: int = 5_000_000
    """The search holds a few numbers for each observation that a count stands for."""
    min_saving: float = 0.05
    """The share of a confirmed set that a smaller one must save to be worth a refit."""

    batch_leverage: float = 0.05
    """Units are removed in one step only while their leverages sum to less. The ranking then barely changes."""
    batch_growth: float = 0.1
    """A step may also remove this share of the units that are already removed, which bounds the number of steps."""
    high_leverage: float = 0.2
    """Above this, one Newton step mispredicts a unit's effect. So it is removed alone, and compared with others."""
    max_leverage: float = 0.999
    """A unit's leverage is clipped to this in the Newton step, which divides by 1 minus it."""
    extreme_leverage: float = 0.9
    """Above this, a unit's residual is too small to give the direction of its effect, so it is always tried."""
    outlier_leverage_ratio: float = 3.0
    """Units with this multiple of the mean leverage are also removed together, in case they mask each other."""
    min_masked_effect: float = 1.0
    """In posterior sds: the excess of their joint effect over the sum of their single effects that shows masking."""
    trial_count: int = 3
    """The units of each ranking that are compared by optimising, if the first has high leverage."""
    max_failures: int = 50
    """Removals that may leave the posterior without a mode before the search ends."""

    max_laplace_dims: int = 100
    """Parameters. Each step of `LaplaceSurrogate` costs four gradients for each."""
    max_sd_mismatch: float = 1.5
    """The factor by which Laplace's sd of the quantity may differ from that of the draws."""
    mode_tolerance: float = 0.01
    difference_step: float = 0.01
    """Both in posterior sds."""
    min_curvature: float = 0.02
    """Relative to that before a step. With less, the optimiser's old scale hides the distance to the new mode."""
    min_precision: float = 1e-3
    """Relative to that of the draws: the least that `QuadraticSurrogate` leaves of the quantity's precision."""
    min_explained_variance: float = 0.5
    """The share of a quantity's variance that the population parameters must explain for a search over groups."""

    draws: int = 4000
    costly_draws: int = 2000
    """Of a refit: from a known mode on selected rows, and otherwise."""
    max_r_hat: float = 1.05
    """Of the quantity, in a refit that confirms anything."""
    max_divergent_share: float = 0.01
    """Of a refit's transitions. More give a warning."""
    gradient_tolerance: float = 1e-6
    """Relative: how closely the program on the remaining rows must match the weighted one to replace it."""


THRESHOLDS = SearchThresholds()
