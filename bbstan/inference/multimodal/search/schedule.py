"""The start schedules: a short search if all evidence points to one mode, and otherwise a full search in rounds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bbstan.inference.inits import Inits, count_listed_inits, draw_init_points
from bbstan.inference.multimodal.search.peaks import (
    Peak,
    PeakSearch,
    Start,
    StartKind,
    compute_relevance_threshold,
    find_connected_modes,
    label_starts,
)
from bbstan.inference.multimodal.search.program_structure import (
    find_term_optima,
    has_multimodal_construct,
    has_solver_call,
)
from bbstan.inference.multimodal.search.starts import (
    draw_starts_from_peaks,
    find_bootstrap_optima,
)
from bbstan.model.base import BaseModel
from bbstan.model.dispersed_search import draw_dispersed_points
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats
from bbstan.numerics.optimization import Mode, ModeSearch, draw_random_starts, search_modes
from bbstan.numerics.optimization.maximize import maximize_target
from bbstan.numerics.optimization.multistart import draw_uniform_points
from bbstan.numerics.target import Target


class _FullSearchSettings(NamedTuple):
    start_count_range: tuple[int, int] = (24, 200)
    coordinate_budget: int = 3000
    data_budget: int = 30_000
    """The starts of each kind in a round, times the parameters or the data size, stay within these budgets. If that
    gives too few starts, there are more rounds."""
    candidate_count: int = 25
    """Density evaluations per screened dispersed start."""
    informed_repeats: int = 8
    """A start from `inits` or from a mixture term is not a chance hit, so it is run and counted this many times."""
    term_start_modes: int = 2
    """How many known modes are among the starts for each mixture term."""
    starts_per_bootstrap_draw: int = 8
    """A bootstrap optimum costs more than a start, so the first round has one for this many starts."""
    starts_per_peak: int = 4
    max_starts_from_peaks: int = 800
    """With many peaks, each round derives this many starts from each, up to the maximum."""
    max_rounds: int = 12
    max_rounds_without_mode: int = 2
    """In a funnel each start ends at a different point, so unconfirmed peaks alone never meet the stopping rule."""
    max_peaks: int = 750
    max_unseen_mass: float = 1e-3
    new_mode_probability_per_round: float = 0.005
    """The search stops when a round adds no peak with mass and both estimates are below these. The second threshold
    grows with each round, since some densities have countless modes without mass."""


class _ShortSearchSettings(NamedTuple):
    start_divisor: int = 3
    """It has a third of the starts of a full round, but no fewer than the minimum."""
    candidate_count: int = 10
    """Density evaluations per screened dispersed start."""
    tolerance: float = 0.01
    """In sds. A run only has to reveal its basin."""
    unpreconditioned_steps: int = 20
    preconditioned_steps: tuple[int, ...] = (30, 50, 100, 100, 100)
    """Between tests for a valley. In a hierarchy, the path from a distant start is long and curved."""
    mode_radius: float = 1.0
    """In sds. A run this close to the mode has reached it."""
    height_margin: float = 0.1
    """In log density. A run this far above the mode disproves that it is the only one."""
    followed_points: int = 4
    """How many of the unexplained end points a quick run tries to confirm."""


_FULL, _SHORT = _FullSearchSettings(), _ShortSearchSettings()


def find_peaks(model: BaseModel, inits: Inits | None, seed: int, rng: np.random.Generator) -> PeakSearch:
    """Find a model's peaks, by the short search if that suffices."""
    if inits is None and not has_multimodal_construct(model) and (search := _run_short_search(model, rng)[0]):
        return search
    return run_full_search(model, PeakSearch(model.get_hessian_target()), inits, seed, rng)


def find_peaks_if_promising(model: BaseModel, seed: int, rng: np.random.Generator) -> PeakSearch | None:
    """Find a model's peaks, or return None if the short search finds neither one clear mode nor a second mode.

    That is the case for most hierarchies. Their optimiser runs stall on a curved ridge or enter a funnel, and the full
    search would take many times as long as NUTS to distinguish those points from modes.
    """
    search, unexplained = _run_short_search(model, rng)
    has_construct = has_multimodal_construct(model)
    if search and not has_construct:
        return search
    multistart = model.mode_search.copy_state()
    if len(multistart.modes) < 2:
        term_optima = _find_term_starts(model, multistart.modes, multistart.end_points)
        if len(starts := np.concatenate([unexplained[: _SHORT.followed_points], term_optima])):
            search_modes(model.target, starts, multistart)
    # A nonsmooth maximum is never confirmed as a mode, so two of them look like one.
    may_hide_second = multistart.has_nonsmooth_failure and (bool(multistart.modes) or has_construct)
    if len(multistart.modes) > 1 or may_hide_second:
        return run_full_search(model, PeakSearch(model.get_hessian_target()), None, seed, rng)
    return search


def run_full_search(
    model: BaseModel, search: PeakSearch, inits: Inits | None, seed: int, rng: np.random.Generator
) -> PeakSearch:
    """Continue `search` in place with the full schedule, and return it."""
    search.is_full = True
    search.run_batches(_generate_full_schedule(model, search, inits, seed, rng))
    return search


def _generate_full_schedule(
    model: BaseModel, search: PeakSearch, inits: Inits | None, seed: int, rng: np.random.Generator
) -> Iterator[list[Start]]:
    """Yield the default starts, then rounds of dispersed and peak-derived starts until no new peak has mass."""
    count = _choose_start_count(model)
    if inits is None:
        default_points = draw_random_starts(search.target, count, rng)
    else:
        default_points = draw_init_points(
            model, inits, _FULL.informed_repeats * count_listed_inits(inits) or count, rng
        )
    yield label_starts(default_points, StartKind.DEFAULT)

    if inits is None:
        bootstrap_draws = count // _FULL.starts_per_bootstrap_draw
        extra_points = find_bootstrap_optima(model, search.multistart, bootstrap_draws, seed)
    else:
        extra_points = draw_uniform_points(count, model.dims, rng)
    term_optima = _find_term_starts(model, [peak.mode for peak in search.peaks_with_mass], default_points)
    extra_starts = label_starts(extra_points, StartKind.DISPERSED) + label_starts(
        term_optima, StartKind.DERIVED
    )
    for round_number in range(1, _FULL.max_rounds + 1):
        known = search.peaks_with_mass
        dispersed = label_starts(
            draw_dispersed_points(model, count, _FULL.candidate_count, rng), StartKind.DISPERSED
        )
        derived_count = max(count, min(_FULL.starts_per_peak * len(known), _FULL.max_starts_from_peaks))
        yield extra_starts + dispersed + draw_starts_from_peaks(model.bijector, known, derived_count, rng)
        extra_starts = []
        if _should_stop(search, known, round_number):
            return


def _should_stop(search: PeakSearch, previously_known: list[Peak], round_number: int) -> bool:
    if not search.peaks or search.has_too_many_modes or len(search.peaks) > _FULL.max_peaks:
        return True
    if round_number >= _FULL.max_rounds_without_mode and not search.multistart.modes:
        return True
    return (
        set(search.peaks_with_mass) <= set(previously_known)
        and search.unseen_mass < _FULL.max_unseen_mass
        and search.new_mode_probability < _FULL.new_mode_probability_per_round * round_number
    )


def _choose_start_count(model: BaseModel) -> int:
    """Return the number of starts of each kind in a round. It is smaller where an optimisation is costly."""
    if has_solver_call(model):
        return _FULL.start_count_range[0]
    affordable = min(_FULL.coordinate_budget / model.dims, _FULL.data_budget / (1 + model.data_size))
    return int(np.clip(affordable, *_FULL.start_count_range))


def _find_term_starts(model: BaseModel, modes: Sequence[Mode], other_starts: Floats) -> Floats:
    """Return the optima of each mixture term alone, from the first modes and a few of `other_starts`."""
    if not isinstance(model, Model):
        return np.empty((0, model.dims))
    points = [*(mode.point for mode in modes[: _FULL.term_start_modes]), *other_starts]
    return find_term_optima(model, np.array(points[: _FULL.informed_repeats]))


def _run_short_search(model: BaseModel, rng: np.random.Generator) -> tuple[PeakSearch | None, Floats]:
    """Test, from a few more starts, the shared search's result that there is exactly one mode.

    Returns the search, or None if the test fails, and the end points that the mode does not explain, the highest first.
    """
    shared, target = model.mode_search, model.target
    if len(shared.modes) != 1 or shared.failures:
        return None, np.empty((0, model.dims))
    peak = Peak(shared.modes[0], confirmed=True)
    count = max(_FULL.start_count_range[0], _choose_start_count(model) // _SHORT.start_divisor)
    starts = label_starts(
        draw_dispersed_points(model, count, _SHORT.candidate_count, rng), StartKind.DISPERSED
    )
    starts += draw_starts_from_peaks(model.bijector, [peak], count, rng)
    unexplained = _find_unexplained_points(target, peak.mode, np.array([start.point for start in starts]))
    if len(unexplained):
        return None, unexplained
    start_counts = Counter(start.kind for start in starts) + Counter({StartKind.DEFAULT: shared.start_count})
    peak.hits.update(start_counts)
    multistart = ModeSearch(modes=[peak.mode], start_count=start_counts.total())
    return PeakSearch(target, multistart, [peak], start_counts, is_full=False), unexplained


def _find_unexplained_points(target: Target, mode: Mode, starts: Floats) -> Floats:
    """Return the end points that are above `mode`, or that a valley separates from it and are high enough to matter.

    Each run stops as soon as it is connected to the mode, which costs far less than the driver's full convergence.
    """
    # Unpreconditioned steps stay in the start's basin. The mode's curvature then accelerates the slow runs.
    result = maximize_target(target, starts, _SHORT.tolerance, max_steps=_SHORT.unpreconditioned_steps)
    pending = np.isfinite(result.log_densities) & (mode.compute_distances(result.points) > _SHORT.mode_radius)
    threshold = compute_relevance_threshold([mode], target.bijector.dims)
    for steps in _SHORT.preconditioned_steps:
        if pending.any():
            result = maximize_target(
                target, result.points[pending], _SHORT.tolerance, scale=mode.scale, max_steps=steps
            )
        points, log_densities = result.points, result.log_densities
        pending = (log_densities > threshold) & (mode.compute_distances(points) > _SHORT.mode_radius)
        pending[pending] = find_connected_modes(target, points[pending], log_densities[pending], [mode]) < 0
        is_higher = log_densities > mode.log_density + _SHORT.height_margin
        if is_higher.any() or not pending.any():
            break
    return points[pending | is_higher][np.argsort(-log_densities[pending | is_higher])]
