"""The bias-corrected and accelerated interval of Efron (1987)."""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from bbstan.inference.bootstrap.thresholds import THRESHOLDS
from bbstan.inference.calibration.deletions import expand_unit_weights
from bbstan.model.weighted.design import Design, Units, create_sampling_design
from bbstan.model.weighted.weights import RandomWeights, WeightScheme
from bbstan.numerics.arrays import Floats, Ints


def get_design(scheme: WeightScheme, units: Units) -> Design:
    """Return the design of random weights. Given weights are assumed to treat the observations as independent."""
    if isinstance(scheme, RandomWeights):
        return scheme.design
    if np.bincount(units.samples, units.counts).max() < 2:
        return Design(units.counts, units.samples)
    return create_sampling_design(units)


@dataclass(frozen=True)
class Probes:
    """Weight vectors that each reduce the weight of one sampling unit, to measure its influence.

    With many units, each probe reduces the weights of several (Efron and Narasimhan, 2020). The cost then stays a
    small part of that of the draws, and the error in the acceleration stays below their Monte Carlo error.
    """

    design: Design
    probe_of_unit: Ints
    """For each sampling unit, the probe that reduces its weight."""

    @classmethod
    def from_design(cls, design: Design, draw_count: int) -> "Probes":
        unit_count = len(design.counts)
        probe_count = min(THRESHOLDS.max_probes, max(draw_count // 8, THRESHOLDS.min_probes), unit_count)
        if design.block > 1:
            probe_of_unit = np.arange(unit_count) // max(design.block, -(-unit_count // probe_count))
        else:
            probe_of_unit = np.random.default_rng(0).permutation(unit_count) % probe_count
        return cls(replace(design, block=1), probe_of_unit)

    def __len__(self) -> int:
        return int(self.probe_of_unit.max()) + 1

    def get_rows(self, start: int, stop: int) -> Floats:
        """Return the weights of the probes from `start` up to `stop`. Each stratum keeps its total."""
        design = self.design
        units = np.flatnonzero((start <= self.probe_of_unit) & (self.probe_of_unit < stop))
        probes, counts = self.probe_of_unit[units] - start, design.counts[units]
        reductions = THRESHOLDS.probe_step / np.sqrt(np.maximum(counts, 1))
        stratum_sizes = np.maximum(np.bincount(design.strata, design.counts), 1)
        stratum_reductions = np.zeros((stop - start, len(stratum_sizes)))
        np.add.at(stratum_reductions, (probes, design.strata[units]), reductions * counts)
        stratum_weights = 1 + stratum_reductions / stratum_sizes
        if len(stratum_sizes) == 1:
            weights = stratum_weights.repeat(len(design.strata), axis=1)  # Several times faster than `take`.
        else:
            weights = stratum_weights.take(design.strata, axis=1)
        weights[probes, units] -= reductions
        return expand_unit_weights(design, weights)

    def estimate_acceleration(self, values: Floats, draws: Floats) -> Floats:
        """Return a sixth of the skewness of each column's linear part, given its `values` under the probes.

        It is NaN for a column that a limit clips under some probe, since that column has no linear part. Such a
        limit is also the smallest or largest of `draws`.
        """
        # The cube of a count's influence is divided among the observations that it stands for.
        counts = np.maximum(
            np.bincount(self.probe_of_unit, self.design.counts) / np.bincount(self.probe_of_unit), 1
        )
        with np.errstate(all="ignore"):
            influences = np.average(values, axis=0, weights=np.sqrt(counts)) - values
            squares = np.square(influences)
            cubes = (squares * influences).T @ (1 / np.sqrt(counts))
            acceleration = cubes / (6 * squares.sum(axis=0) ** 1.5)
        is_clipped = ((values == np.fmin.reduce(draws)) | (values == np.fmax.reduce(draws))).any(axis=0)
        return np.where(is_clipped, np.nan, np.where(np.isfinite(acceleration), acceleration, 0.0))


def compute_bca_interval(
    draws: Floats, estimate: float, acceleration: float, level: float, weight_skewness: float
) -> Floats:
    """Return the two limits for one column. They are NaN if all the draws lie on one side of the estimate.

    Efron's formula is for resampling counts, whose skewness is 1. Dirichlet weights have skewness 2, so their draws
    already show twice the statistic's skewness. The Cornish-Fisher term of the excess is subtracted, which gives
    the same interval for both kinds of weights.
    """
    normal, draws = NormalDist(), draws[~np.isnan(draws)]
    if not len(draws) or np.isnan(estimate):
        return np.full(2, np.nan)
    if np.isnan(acceleration):
        return np.quantile(draws, [(1 - level) / 2, (1 + level) / 2])
    # Draws tied with the estimate, as where both are clipped, could have fallen on either side of it. They show no
    # bias, so they are split to bring the share below the estimate as near to a half as they can.
    tolerance = THRESHOLDS.tie_tolerance * np.nan_to_num(np.ptp(np.quantile(draws, [0.05, 0.95])), posinf=0)
    share_below = float(
        np.clip(0.5, np.mean(draws < estimate - tolerance), np.mean(draws <= estimate + tolerance))
    )
    if share_below in (0, 1):
        return np.full(2, np.nan)
    excess = (weight_skewness - 1) * acceleration
    bias, z = normal.inv_cdf(share_below) - excess, normal.inv_cdf((1 - level) / 2) * np.array([1, -1])
    adjusted = bias + (bias + z) / np.maximum(1 - acceleration * (bias + z), 1e-9)
    adjusted -= excess * (np.square(z) - 1)
    return np.quantile(draws, [normal.cdf(limit) for limit in adjusted])
