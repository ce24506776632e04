"""The state of a search: the peaks so far, and the number of starts of each kind that reached them.

A peak is a confirmed mode, or else a local maximum without a Hessian: at a gradient jump, on a boundary of the support,
on a ridge or in a funnel. An unconfirmed peak can hold mass too.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.optimization import Mode, ModeSearch, run_multistart
from bbstan.numerics.optimization.multistart import MULTISTART
from bbstan.numerics.target import Target


class PeakSettings(NamedTuple):
    max_modes: int = 300
    """The most modes with mass that can be sampled. Each point costs one density evaluation per mode."""
    min_relative_mass: float = 1e-5
    """A peak has mass if its Laplace mass exceeds this fraction of the heaviest peak's."""
    relevant_depth: float = 60.0
    relevant_depth_per_dim: float = 10.0
    """In log density below the highest mode. No plausible width gives a lower peak any mass."""
    max_new_mode_probability: float = 0.02
    """If independent starts find new modes more often, reaching a peak from a neighbour is no sign of coverage."""
    max_hits: int = 100
    """More hits change no estimate, and their exponential could overflow."""
    max_new_unconfirmed: int = 6
    """Per batch of starts. On a ridge or in a funnel, every start ends at a different point."""
    valley_probes: tuple[float, ...] = (0.002, 0.02, 0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9, 0.98)
    """The fractions of a line segment at which to look for a valley. They are dense at the ends, for narrow peaks."""
    min_valley_depth: float = 0.3
    """In log density. A shallower valley does not separate two peaks."""
    width_depth: float = 0.7
    """In log density. The width of an unconfirmed peak is measured where the density has halved."""
    log_width_range: tuple[float, float] = (-40.0, 24.0)
    bisection_steps: int = 8
    """These find the log width to within 0.25."""
    singularity_limits: tuple[float, ...] = (18, 10)
    """The magnitudes to which a log scale is clipped in turn, when a peak is too narrow to measure."""
    min_outward_slope: float = 0.1
    min_log_scale_width: float = 1e-3
    """An unbounded coordinate is treated as a log scale if its outward slope and its width exceed these."""


PEAKS = PeakSettings()


class StartKind(Enum):
    DEFAULT = auto()
    """Stan's default starts, or the user's `inits`."""
    DISPERSED = auto()
    """Independent starts on a wide range of scales."""
    DERIVED = auto()
    """From the program's structure: a symmetry of a known mode, or one term of a mixture."""
    PERTURBED = auto()
    """Near a known mode."""


_INDEPENDENT_KINDS = (StartKind.DEFAULT, StartKind.DISPERSED)


@dataclass(eq=False)
class Peak:
    mode: Mode
    confirmed: bool
    """Whether its Hessian shows a strict maximum. Otherwise `mode` has only a measured width in each coordinate."""
    hits: Counter[StartKind] = field(default_factory=Counter)
    """The number of starts of each kind that reached it."""


@dataclass(frozen=True)
class Start:
    point: Floats
    kind: StartKind
    parent: Peak | None = None
    """The peak that the start was derived from. Returning to it is not a hit."""


def label_starts(points: Floats, kind: StartKind) -> list[Start]:
    return [Start(point, kind) for point in points]


def estimate_unseen_mass(hits: Floats, masses: Floats) -> float:
    """Estimate the share of mass in modes that no start reached, from how rarely the known modes were reached.

    A mode that h starts reach on average is missed with probability exp(-h). So each mode that was found represents
    1 / (exp(h) - 1) that were not (Horvitz and Thompson, 1952).
    """
    missed = masses @ (1 / np.expm1(hits.clip(1, PEAKS.max_hits)))
    return float(missed / (missed + masses.sum()))


def compute_relevance_threshold(modes: Sequence[Mode], dims: int) -> float:
    """Return the log density below which a peak can have no mass relative to `modes`."""
    highest = max((mode.log_density for mode in modes), default=-np.inf)
    return highest - PEAKS.relevant_depth - PEAKS.relevant_depth_per_dim * dims


@dataclass
class PeakSearch:
    target: Target
    multistart: ModeSearch = field(default_factory=ModeSearch)
    """The driver's state, with the confirmed modes and the errors of failed confirmations."""
    peaks: list[Peak] = field(default_factory=list)
    start_counts: Counter[StartKind] = field(default_factory=Counter)
    is_full: bool = True
    """False if a short search found one mode and nothing else, and stopped there."""

    @property
    def relative_log_masses(self) -> Floats:
        """Laplace's estimate for each peak, relative to the heaviest."""
        log_masses = np.array([peak.mode.log_mass for peak in self.peaks])
        return log_masses - log_masses.max(initial=-np.inf)

    @property
    def peaks_with_mass(self) -> list[Peak]:
        has_mass = self.relative_log_masses > np.log(PEAKS.min_relative_mass)
        return [self.peaks[index] for index in np.flatnonzero(has_mass)]

    @property
    def has_too_many_modes(self) -> bool:
        return len(self.peaks_with_mass) > PEAKS.max_modes

    @property
    def has_competing_peaks(self) -> bool:
        """Whether a Markov chain might stay at one peak while another holds mass.

        Unconfirmed peaks with no mode or gradient jump among them are assumed to be points in one funnel.
        """
        with_mass = self.peaks_with_mass
        if len(self.peaks) <= 1 or (len(with_mass) == 1 and with_mass[0].confirmed):
            return False
        return bool(self.multistart.modes) or self.multistart.has_nonsmooth_failure

    @property
    def new_mode_probability(self) -> float:
        """The Good-Turing estimate of the probability that another independent start finds a new mode, of any mass."""
        singletons = [peak for peak in self.peaks if peak.confirmed and peak.hits.total() == 1]
        hit_count = sum(peak.hits[kind] for peak in singletons for kind in _INDEPENDENT_KINDS)
        return hit_count / sum(self.start_counts[kind] for kind in _INDEPENDENT_KINDS)

    @property
    def unseen_mass(self) -> float:
        """`estimate_unseen_mass` with the Laplace masses."""
        return estimate_unseen_mass(self.count_informative_hits(self.peaks), np.exp(self.relative_log_masses))

    def count_informative_hits(self, peaks: Sequence[Peak]) -> Floats:
        """Count for each peak the hits that are evidence that the search finds such peaks."""
        kinds = set(StartKind)
        if self.new_mode_probability > PEAKS.max_new_mode_probability:
            kinds.remove(StartKind.PERTURBED)
        return np.array([sum(peak.hits[kind] for kind in kinds) for peak in peaks], dtype=float)

    def run_batches(self, batches: Iterable[Sequence[Start]]) -> None:
        """Run the multistart driver. The peaks and hits are updated before the next batch is requested."""

        def generate_points(multistart: ModeSearch) -> Iterator[Floats]:
            for starts in batches:
                known_count = len(multistart.modes)
                yield np.array([start.point for start in starts])
                self._record_batch(starts, multistart.end_points, multistart.modes[known_count:])

        run_multistart(self.target, generate_points, self.multistart)

    def _record_batch(self, starts: Sequence[Start], end_points: Floats, new_modes: Sequence[Mode]) -> None:
        new_peaks = [Peak(mode, confirmed=True) for mode in new_modes]
        self._merge_unconfirmed_peaks(new_peaks)
        self.peaks += new_peaks
        indices = self._match_confirmed_peaks(end_points)
        # If the driver reached its limit, the unmatched end points are lower modes that it did not try to confirm.
        if (indices < 0).any() and len(new_peaks) < MULTISTART.max_new_modes:
            indices[indices < 0] = self._assign_unmatched_points(end_points[indices < 0])
        for start, index in zip(starts, indices, strict=True):
            self.start_counts[start.kind] += 1
            if index >= 0 and self.peaks[index] is not start.parent:
                self.peaks[index].hits[start.kind] += 1

    def _match_confirmed_peaks(self, points: Floats) -> Ints:
        """Return the index of the highest confirmed peak that each point duplicates, or -1."""
        indices = np.full(len(points), -1)
        for index in np.argsort([peak.mode.log_density for peak in self.peaks]):
            if self.peaks[index].confirmed:
                indices[self.peaks[index].mode.match_points(points)] = index
        return indices

    def _merge_unconfirmed_peaks(self, new_peaks: list[Peak]) -> None:
        """Merge into `new_peaks` the unconfirmed peaks that no valley separates from them."""
        unconfirmed = [peak for peak in self.peaks if not peak.confirmed]
        points = np.array([peak.mode.point for peak in unconfirmed])
        log_densities = np.array([peak.mode.log_density for peak in unconfirmed])
        indices = find_connected_modes(self.target, points, log_densities, [peak.mode for peak in new_peaks])
        for peak, index in zip(unconfirmed, indices, strict=True):
            if index >= 0:
                new_peaks[index].hits.update(peak.hits)
                self.peaks.remove(peak)

    def _assign_unmatched_points(self, points: Floats) -> Ints:
        """Return the peak that each point is connected to, or -1. The highest isolated points become new peaks."""
        log_densities, indices = self.target.log_density(points)[0], np.full(len(points), -1)
        is_relevant = log_densities > compute_relevance_threshold(self.multistart.modes, points.shape[1])
        pending = np.argsort(-log_densities, kind="stable")[: is_relevant.sum()]
        first_untested = 0
        for added_count in range(PEAKS.max_new_unconfirmed + 1):
            modes = [peak.mode for peak in self.peaks[first_untested:]]
            connected = find_connected_modes(self.target, points[pending], log_densities[pending], modes)
            indices[pending[connected >= 0]] = first_untested + connected[connected >= 0]
            pending = pending[connected < 0]
            if not len(pending) or added_count == PEAKS.max_new_unconfirmed:
                break
            first_untested, highest, pending = len(self.peaks), pending[0], pending[1:]
            self.peaks.append(Peak(_measure_unconfirmed_peak(self.target, points[highest]), confirmed=False))
            indices[highest] = first_untested
        return indices


def find_connected_modes(
    target: Target, points: Floats, log_densities: Floats, modes: Sequence[Mode]
) -> Ints:
    """Return the index of each point's nearest mode, or -1 if the line segment between them crosses a valley."""
    if not modes or not len(points):
        return np.full(len(points), -1)
    nearest = np.argmin([mode.compute_distances(points) for mode in modes], axis=0)
    offsets = np.array([mode.point for mode in modes])[nearest] - points
    probes = points + np.array(PEAKS.valley_probes)[:, None, None] * offsets
    interior = target.log_density(probes.reshape(-1, points.shape[1]))[0].reshape(len(probes), -1)
    profile = np.vstack([log_densities, interior, np.array([mode.log_density for mode in modes])[nearest]])
    # The envelope at a probe is the lower of the maxima on its two sides.
    envelope = np.minimum(np.maximum.accumulate(profile), np.maximum.accumulate(profile[::-1])[::-1])
    return np.where((profile > envelope - PEAKS.min_valley_depth).all(axis=0), nearest, -1)


def _measure_unconfirmed_peak(target: Target, point: Floats) -> Mode:
    """Return a substitute for the Laplace approximation at a point where the optimiser stopped.

    An optimiser can follow a singularity, such as a scale that goes to zero, until only rounding error is left. The
    height and width are then meaningless, so they are measured further from the singularity.
    """
    mode = _measure_widths(target, point)
    if mode.is_resolvable:
        return mode
    # The log of a scale may itself be the parameter, with no declared bound.
    outward_slopes = target.log_density(point[None])[1][0] * np.sign(point)
    is_log_scale = (outward_slopes > PEAKS.min_outward_slope) & (mode.sds > PEAKS.min_log_scale_width)
    for limit in PEAKS.singularity_limits:
        clipped = np.where(target.bijector.nonlinear_mask | is_log_scale, point.clip(-limit, limit), point)
        candidate = _measure_widths(target, clipped)
        if candidate.is_resolvable and np.isfinite(candidate.log_density):
            return candidate
    return mode


def _measure_widths(target: Target, point: Floats) -> Mode:
    """Bisect for the distance at which the density halves along each axis, and use that of the wider side."""
    log_density = float(target.log_density(point[None])[0][0])
    axes = np.concatenate([np.eye(len(point)), -np.eye(len(point))])
    low, high = (np.full(len(axes), limit) for limit in PEAKS.log_width_range)
    for _ in range(PEAKS.bisection_steps):
        middle = (low + high) / 2
        is_inside = (
            target.log_density(point + np.exp(middle)[:, None] * axes)[0] > log_density - PEAKS.width_depth
        )
        low, high = np.where(is_inside, middle, low), np.where(is_inside, high, middle)
    return Mode(point, log_density, np.diag(np.exp(high).reshape(2, -1).max(axis=0)))
