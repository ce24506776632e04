"""The algorithm: find the peaks, then run the cheapest stages of importance sampling that pass the checks."""

from typing import NamedTuple

import numpy as np

from bbstan.errors import ConvergenceError
from bbstan.inference.inits import Inits
from bbstan.inference.multimodal.importance.bulk import (
    add_bulk,
    find_bulk,
    is_bulk_covered,
    move_peak_to_bulk,
)
from bbstan.inference.multimodal.importance.loop import SamplingState, create_sampler, create_state
from bbstan.inference.multimodal.importance.stages import run_adaptive_stages, run_tempering_stages
from bbstan.inference.multimodal.multilevel import is_small_marginal
from bbstan.inference.multimodal.search.peaks import PEAKS, Peak, PeakSearch, Start, StartKind
from bbstan.inference.multimodal.search.schedule import find_peaks, find_peaks_if_promising, run_full_search
from bbstan.model.base import BaseModel
from bbstan.runtime.console import show_progress
from bbstan.runtime.seeds import create_random_stream


class _EstimationSettings(NamedTuple):
    max_quick_search_dims: int = 12
    """With more parameters, a quick run does the full search only if there is evidence of a second mode."""
    small_marginal_draws: int = 40_000
    """With a few small groups the integral is cheap, and the long tails of the group sd need many points."""
    light_log_mass: float = -20.0
    light_peak_count: int = 30
    """Peaks below this Laplace log mass, relative to the heaviest, are light. This many are sampled regardless."""
    min_unconfirmed_log_mass: float = -40.0
    """A lighter peak is sampled only if it is confirmed as a mode."""
    placeholder_points: int = 1000
    """The size of the unchecked sample when there are too many modes. It only orders the table."""
    retry_start_count: int = 20
    """Starts from the largest importance ratios, and as many again from the points that chains escaped to."""


_SETTINGS = _EstimationSettings()
_SEARCH_STREAM, _SAMPLE_STREAM = 0, 1


class SearchStoppedError(ConvergenceError):
    """A quick run found neither one clear mode nor a second mode, and skipped the full search."""


def estimate_posterior(
    model: BaseModel, draws: int, seed: int, inits: Inits | None, quick: bool
) -> tuple[PeakSearch, SamplingState]:
    """Return the search and a checked importance sample that is large enough for `draws` draws.

    A `quick` run may raise `SearchStoppedError`, and tempers only if several peaks compete for the mass.
    """
    search_rng, rng = create_random_stream(seed, _SEARCH_STREAM), create_random_stream(seed, _SAMPLE_STREAM)
    with show_progress("finding modes", None):
        if quick and model.dims > _SETTINGS.max_quick_search_dims:
            search = find_peaks_if_promising(model, seed, search_rng)
        else:
            search = find_peaks(model, inits, seed, search_rng)
    if search is None:
        raise SearchStoppedError(
            f"The quick search found neither one clear mode of {model.name} nor a second mode."
        )
    if not search.peaks:
        raise search.multistart.failures[0]
    if is_small_marginal(model) and not quick:
        draws = max(draws, _SETTINGS.small_marginal_draws)
    with show_progress("estimating masses", None):
        state = _sample_around_peaks(search, draws, rng, quick)
        if _search_undercovered_points(search, state, rng):
            if not search.is_full:
                run_full_search(model, search, None, seed, search_rng)
            state = _sample_around_peaks(search, draws, rng, quick)
        if not quick or search.has_competing_peaks:
            state = _temper_if_needed(search, state, draws, rng)
    return search, state


@np.errstate(all="ignore")
def has_competing_modes(model: BaseModel, seed: int) -> bool:
    """Return True if a quick run's search finds several peaks that compete for the mass."""
    with show_progress("finding modes", None):
        search = find_peaks_if_promising(model, seed, create_random_stream(seed, _SEARCH_STREAM))
    return search is not None and bool(search.peaks) and search.has_competing_peaks


def _select_peaks(search: PeakSearch) -> list[Peak]:
    """Return the peaks that get a proposal, in order of decreasing Laplace mass."""
    log_masses = search.relative_log_masses
    peaks = [
        search.peaks[index]
        for index in np.argsort(-log_masses, kind="stable")
        if search.peaks[index].confirmed or log_masses[index] > _SETTINGS.min_unconfirmed_log_mass
    ]
    heavy_count = min((log_masses > _SETTINGS.light_log_mass).sum(), PEAKS.max_modes)
    return peaks[: heavy_count + _SETTINGS.light_peak_count]


def _sample_around_peaks(
    search: PeakSearch, draws: int, rng: np.random.Generator, quick: bool
) -> SamplingState:
    peaks = _select_peaks(search)
    sampler = create_sampler(search.target, peaks, rng)
    if search.has_too_many_modes:
        return create_state(peaks, sampler, _SETTINGS.placeholder_points, rng)
    return run_adaptive_stages(peaks, sampler, draws, rng, quick)


def _search_undercovered_points(search: PeakSearch, state: SamplingState, rng: np.random.Generator) -> bool:
    """Optimise from the points that the proposal covers worst. Return True if that finds a new mode with mass."""
    sample, escaped, count = state.sample, state.checks.escaped_points, _SETTINGS.retry_start_count
    if search.has_too_many_modes or (state.is_conclusive and sample.is_unimodal and not len(escaped)):
        return False
    known = set(search.peaks_with_mass)
    points = np.concatenate(
        [sample.points[np.argsort(-sample.log_ratios)[:count]], rng.permutation(escaped)[:count]]
    )
    parents = [state.peaks[index] for index in state.sampler.proposal.find_dominant_modes(points)]
    search.run_batches(
        [[Start(point, StartKind.PERTURBED, peak) for point, peak in zip(points, parents, strict=True)]]
    )
    return any(peak.confirmed and peak not in known for peak in search.peaks_with_mass)


def _temper_if_needed(
    search: PeakSearch, state: SamplingState, draws: int, rng: np.random.Generator
) -> SamplingState:
    """Run the tempering stages, unless the sample is conclusive and its proposal covers the bulk of the mass."""
    if search.has_too_many_modes or (state.is_conclusive and state.peaks[0].confirmed):
        return state
    bulk = find_bulk(search.target, rng)
    if not is_bulk_covered(bulk, state):
        state = add_bulk(bulk, search, state)
    elif state.is_conclusive:
        return state
    else:
        state = move_peak_to_bulk(bulk, search, state)
    return move_peak_to_bulk(bulk, search, run_tempering_stages(state, draws, rng))
