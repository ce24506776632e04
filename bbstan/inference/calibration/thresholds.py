"""The thresholds and step sizes of the calibration."""

from typing import NamedTuple


class CalibrationThresholds(NamedTuple):
    max_deletions: int = 64
    """With more sampling units, each deletion removes several, which keeps the cost linear in their number."""
    residual_weight: float = 1e-4
    """The weight that a deleted unit keeps, so that a parameter which only it informs still has an optimum."""
    max_information_dims: int = 40
    """Parameters, up to which each deletion's information is measured. That costs dims^2 / 2 gradients."""
    max_refit_dims: int = 200
    """Parameters, above which only the number of units is corrected for."""
    difference_step: float = 0.01
    """In sds, for finite differences."""
    max_batch_values: int = 2**20
    """Log likelihoods or weights in memory at a time."""
    refit_leverage: float = 0.1
    """The norm of a deletion's whitened information, above which one Newton step does not replace a refit."""
    max_leverage: float = 0.99
    """Above this, a deletion leaves a direction undetermined."""
    max_flat_leverage: float = 1.02
    """Above this, the deletion leaves a saddle and not a flat direction. The margin is for finite differences."""
    max_flat_slope: float = 0.1
    """The cosine between a direction and the remaining likelihood's score, above which that likelihood is not flat
    along it, but has an inflection. A score shorter than 1 in whitened coordinates counts as 1."""
    null_information: float = 1e-4
    """The likelihood's share of the information on a direction, below which the data do not identify it."""
    max_unmeasured_share: float = 0.5
    """The share of a column's variance in such directions, above which it gets no interval."""
    min_curvature: float = 0.25
    """Relative to the posterior's precision. A flatter direction is raised to this by a quadratic penalty."""
    flat_direction_power: int = 4
    """The power of a deletion's information that stands for the projection on its flat directions."""
    max_bounded_shift: float = 6.0
    """In a log or logit coordinate. A refit that moves further has diverged, and its first-order shift is used."""
    refit_iterations: int = 40
    refit_tolerance: float = 1e-3
    """In sds."""
    few_degrees: float = 20.0
    """Degrees of freedom, up to which an interval contains the whole t interval and the whole allowance for bias."""
    prior_floor_degrees: float = 3.0
    """The degrees of freedom that the model's own variance is worth, where the prior holds all the information."""
    max_link_step: float = 1.5
    """On the log scale. Beyond it an interval grows linearly away from a bound, and not exponentially."""
    support_distance: float = 10.0
    """In sds. A derived quantity that respects a bound this far from the estimate is taken to have that bound."""


THRESHOLDS = CalibrationThresholds()
