"""The mass of each peak, with a standard error that allows for bias."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bbstan.inference.multimodal.importance.loop import SamplingState
from bbstan.inference.multimodal.search.peaks import PeakSearch, StartKind, estimate_unseen_mass
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.mixture import log_sum_exp
from bbstan.numerics.resampling import resample_systematic


class MassSettings(NamedTuple):
    min_mass: float = 1e-4
    """A peak with less is reported as having no mass. The table of modes prints four decimals."""
    min_merged_mass: float = 1e-5
    """A lighter unconfirmed peak is not tested for overlap."""
    overlap_points: int = 200
    min_overlap: float = 0.05
    """An unconfirmed peak merges with a peak that has this mean responsibility for a resample of its points."""
    bias_sds: float = 3.0
    max_bias_fraction: float = 0.5
    """Misplaced mass changes a probability p by this multiple of sqrt(p (1 - p)), up to the maximum, times its share.
    A rare event is therefore less exposed to it."""


MASSES = MassSettings()


@dataclass(frozen=True)
class PeakMasses:
    """One entry per peak. A peak that was merged into another has zeros."""

    merged_into: Ints
    estimates: Floats
    errors: Floats
    start_shares: Floats
    unseen_mass: float


def estimate_peak_masses(search: PeakSearch, state: SamplingState) -> PeakMasses:
    merged_into, sample, count = _merge_overlapping_peaks(state), state.sample, len(state.peaks)
    merged = replace(
        sample, modes=merged_into[sample.modes], dominant_modes=merged_into[sample.dominant_modes]
    )
    estimates, errors = merged.estimate_masses(count)
    hits = np.bincount(merged_into, search.count_informative_hits(state.peaks), count).astype(float)
    default_hits = np.bincount(merged_into, [peak.hits[StartKind.DEFAULT] for peak in state.peaks], count)
    unseen_mass = estimate_unseen_mass(hits, estimates)
    errors = add_bias_allowance(estimates, errors, state.bias_bound + unseen_mass)
    return PeakMasses(
        merged_into, estimates, errors, default_hits / search.start_counts[StartKind.DEFAULT], unseen_mass
    )


def add_bias_allowance(probability: Any, error: Any, bias_bound: float) -> Any:
    """Widen the standard error of `probability`, given that a share `bias_bound` of the mass may be misplaced."""
    sd = np.sqrt(np.clip(probability * (1 - probability), 0, None))
    return np.hypot(error, bias_bound * np.minimum(MASSES.max_bias_fraction, MASSES.bias_sds * sd))


def _merge_overlapping_peaks(state: SamplingState) -> Ints:
    """Return the peak that each peak counts as. Unconfirmed peaks along one ridge or funnel are not separate modes."""
    peaks, sample = state.peaks, state.sample
    merged_into, masses = np.arange(len(peaks)), sample.sum_weights(sample.modes, len(peaks))
    for index, peak in enumerate(peaks):
        if peak.confirmed or masses[index] < MASSES.min_merged_mass:
            continue
        weights = sample.weights * (sample.modes == index)
        rows = resample_systematic(weights, MASSES.overlap_points, np.random.default_rng(0))
        log_terms = state.sampler.proposal.compute_log_terms(sample.basin_points[rows])
        overlaps = np.exp(log_terms - log_sum_exp(log_terms)).mean(axis=1)
        for other in np.flatnonzero(overlaps > MASSES.min_overlap):
            pair = merged_into[index], merged_into[other]
            source, destination = sorted(pair, key=lambda member: (peaks[member].confirmed, masses[member]))
            if not peaks[source].confirmed:
                merged_into[merged_into == source] = destination
    return merged_into
