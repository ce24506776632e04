"""Distances between two sets of draws, each with an allowance for Monte Carlo error."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pandas as pd

from bbstan.inference.comparison.thresholds import THRESHOLDS
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.ranks import assign_by_rank, compute_normal_scores
from bbstan.results.diagnostics import Diagnostic, Severity


class _Moments(NamedTuple):
    """One of each for each parameter."""

    means: Floats
    sds: Floats
    kurtoses: Floats

    @classmethod
    @np.errstate(all="ignore")
    def from_rows(cls, rows: Floats) -> "_Moments":
        means = rows.mean(axis=1)
        squares = np.square(rows - means[:, None])
        variances = squares.mean(axis=1)
        return cls(means, np.sqrt(variances), np.vecdot(squares, squares) / rows.shape[1] / variances**2)


@dataclass(frozen=True)
class Sample:
    """One method's draws of the parameters."""

    names: Sequence[str]
    values: Floats
    ess: float
    modes: Ints | None = None
    """The mode that each draw belongs to, from 1. 0 stands for none of the known modes."""

    @cached_property
    def sorted_values(self) -> Floats:
        """One row a parameter, in ascending order."""
        rows = self.values.T.copy()
        rows.sort()
        return rows

    @cached_property
    def moments(self) -> _Moments:
        return _Moments.from_rows(self.sorted_values)

    @cached_property
    def is_varying(self) -> Bools:
        """False for a constant, such as the diagonal of a correlation matrix."""
        return np.asarray(self.moments.sds > 1e-12 * np.abs(self.moments.means))

    @cached_property
    def is_heavy_tailed(self) -> Bools:
        """True where a few draws determine the sd, so that even two exact samples would disagree on it."""
        rows, (means, sds, _) = self.sorted_values, self.moments
        tail_count = max(1, round(THRESHOLDS.tail_fraction * len(self.values)))
        extremes = np.hstack([rows[:, :tail_count], rows[:, -tail_count:]])
        tail_sums = np.sort(np.square(extremes - means[:, None]))[:, -tail_count:].sum(axis=1)
        return self.is_varying & (tail_sums > THRESHOLDS.heavy_tail_variance_share * rows.shape[1] * sds**2)

    @cached_property
    def rank_correlations(self) -> Floats:
        """Spearman's, which need no moments and are invariant to monotone transformations."""
        centred_ranks = np.arange(len(self.values), dtype=np.float64) - (len(self.values) - 1) / 2
        ranks = assign_by_rank(self.values.T[: THRESHOLDS.max_correlated_parameters], centred_ranks)
        return ranks @ ranks.T / (centred_ranks @ centred_ranks)


@dataclass(frozen=True)
class Discrepancy:
    """A method's error in one measure."""

    size: float
    noise: float
    """The allowance for Monte Carlo error."""
    diagnostic: Diagnostic
    """The description to report if this measure decides the grade."""


def compute_critical_value(test_count: int, false_alarm: float = THRESHOLDS.grade_false_alarm) -> float:
    """Return the critical z for `test_count` two-sided tests, by Bonferroni's bound."""
    return -NormalDist().inv_cdf(false_alarm / (2 * max(test_count, 1)))


def _compute_cdf_gap(first: Floats, second: Floats) -> float:
    """Return Kolmogorov's distance between two sorted samples. It detects shape, and needs no moments."""
    shares = np.arange(len(first) + 1) / len(first)
    counts = second.searchsorted(first, "right")
    excesses = shares[1:] - counts / len(second)
    if (second[counts - 1] == first).any():
        counts = second.searchsorted(first, "left")
    deficits = counts / len(second) - shares[:-1]
    return float(max(excesses.max(), deficits.max()))


def _compute_stable_moments(sample: Sample, reference: Sample) -> _Moments:
    """Return the moments, taken of the normal scores of the ranks in the reference wherever that is heavy-tailed."""
    if not reference.is_heavy_tailed.any():
        return sample.moments
    rows, scores = sample.sorted_values.copy(), compute_normal_scores(len(reference.values) + 1)
    for index in np.flatnonzero(reference.is_heavy_tailed):
        rows[index] = scores[reference.sorted_values[index].searchsorted(rows[index])]
    return _Moments.from_rows(rows)


@np.errstate(all="ignore")
def compute_parameter_distances(sample: Sample, reference: Sample) -> pd.DataFrame:
    """Return one row a parameter. Each `*_noise` column is the allowance for Monte Carlo error in its measure."""
    indices = np.flatnonzero(reference.is_varying)
    actual, expected = (_compute_stable_moments(source, reference) for source in (sample, reference))
    sd_ratios, z = actual.sds / expected.sds, compute_critical_value(len(indices))
    log_sd_variances = sum(
        np.nan_to_num(moments.kurtoses - 1) / (4 * source.ess)
        for moments, source in ((actual, sample), (expected, reference))
    )
    cdf_gaps = np.zeros(len(sd_ratios))
    if sample is not reference:
        cdf_gaps[:] = list(map(_compute_cdf_gap, sample.sorted_values, reference.sorted_values))
    columns = {
        "mean": sample.moments.means,
        "sd": sample.moments.sds,
        "mean_shift": (actual.means - expected.means) / expected.sds,
        "sd_ratio": sd_ratios,
        "cdf_gap": cdf_gaps,
        "mean_shift_noise": z * np.sqrt(sd_ratios**2 / sample.ess + 1 / reference.ess),
        "sd_ratio_noise": z * np.sqrt(log_sd_variances),
        "cdf_gap_noise": np.full(len(sd_ratios), z / 2 * np.sqrt(1 / sample.ess + 1 / reference.ess)),
    }
    return pd.DataFrame(
        np.column_stack(list(columns.values()))[indices],
        index=pd.Index([reference.names[index] for index in indices.tolist()], name="parameter"),
        columns=list(columns),
    )


def compute_correlation_error(sample: Sample, reference: Sample) -> Discrepancy | None:
    """Return the largest error in the rank correlation of two parameters, if there are two."""
    indices = np.flatnonzero(
        (sample.is_varying & reference.is_varying)[: THRESHOLDS.max_correlated_parameters]
    )
    if len(indices) < 2:
        return None
    actual, expected = (source.rank_correlations[np.ix_(indices, indices)] for source in (sample, reference))
    pair = np.unravel_index(np.abs(actual - expected).argmax(), expected.shape)
    pair_count = len(indices) * (len(indices) - 1) // 2
    noise = compute_critical_value(pair_count) * np.sqrt(1 / sample.ess + 1 / reference.ess)
    diagnostic = Diagnostic(
        "compare.correlation_gap",
        Severity.WARNING,
        "the correlation of {columns} is {value:.2f}, and the reference's is {expected:.2f}",
        actual[pair],
        details={"columns": [reference.names[indices[index]] for index in pair], "expected": expected[pair]},
    )
    return Discrepancy(float(abs(actual[pair] - expected[pair])), float(noise), diagnostic)


def compute_mode_mass_error(sample: Sample, reference: Sample) -> Discrepancy | None:
    """Return the share of the draws that would have to move to another mode, if the modes are known."""
    if sample.modes is None or reference.modes is None:
        return None
    count = 1 + max(sample.modes.max(), reference.modes.max())
    actual, expected = (
        np.bincount(modes, minlength=count) / len(modes) for modes in (sample.modes, reference.modes)
    )
    errors = np.sqrt(expected * (1 - expected) * (1 / sample.ess + 1 / reference.ess))
    size = float(np.abs(actual - expected).sum() / 2)
    template = "{value:.0%} of its draws are in the wrong mode"
    diagnostic = Diagnostic("compare.mode_mass_error", Severity.WARNING, template, size)
    return Discrepancy(size, float(errors.sum() / 2 + 2 * errors.max()), diagnostic)
