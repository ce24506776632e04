"""A variational fit from a model: choose a start, and run the loop."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bbstan.inference.gaussian_draws.drawing import get_known_modes
from bbstan.inference.inits import INITS_STREAM, Inits, draw_init_points, search_from_inits
from bbstan.inference.variational.algorithms import Algorithm
from bbstan.inference.variational.failures import require_proper, translate_failures
from bbstan.inference.variational.loop import LOOP, DivergedSignal, Loop, StoppingRule, choose_batch_size
from bbstan.inference.variational.start import find_full_rank_start, find_mean_field_start
from bbstan.model.base import BaseModel
from bbstan.model.hierarchy.modes import find_hierarchy_modes
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.gaussian import Gaussian
from bbstan.numerics.optimization import Mode
from bbstan.runtime.console import show_progress
from bbstan.runtime.seeds import create_random_stream


class _FitSettings(NamedTuple):
    max_searched_dims: int = 300
    """A mean-field fit with more parameters computes no Hessian, and so does not search for modes."""
    continuation_length: int = 15
    """In first rounds: four rounds of doubling length. They test the convergence of a run of fixed length."""
    max_continuation_change: float = 0.25
    """In sds, between a run of fixed length and its continuation."""


_SETTINGS = _FitSettings()
_FIT_STREAM = 2


@dataclass(frozen=True, eq=False)
class GaussianFit:
    gaussian: Gaussian
    converged: bool
    change: float
    """The change of the fit in its last convergence test, in sds."""
    modes: list[Mode] | None
    """The known modes. None if the model is too large to search for them."""
    batch_size: int
    elbos: Floats
    rejections: Ints


def fit_gaussian(
    model: BaseModel,
    seed: int,
    algorithm: Algorithm,
    *,
    mean_field: bool = False,
    inits: Inits | None = None,
    start: Gaussian | None = None,
    steps: int | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    should_stop: StoppingRule | None = None,
) -> GaussianFit:
    """Fit the Gaussian. The arguments are those of `variational`, already validated."""
    rng, can_search = (
        create_random_stream(seed, _FIT_STREAM),
        not mean_field or model.dims <= _SETTINGS.max_searched_dims,
    )
    has_default_start = can_search and start is None and inits is None
    hierarchy_modes = find_hierarchy_modes(model) if has_default_start and isinstance(model, Model) else []
    with translate_failures(model):
        q, mode = (
            (start, None)
            if start
            else _find_start(model, inits, seed, mean_field, can_search, hierarchy_modes)
        )
        batch_size = batch_size or (algorithm.default_batch_size if steps else choose_batch_size(q))
        with show_progress("Fitting", steps) as advance:
            loop = Loop(model, algorithm, rng, batch_size, is_balanced=not steps, report_progress=advance)
            if steps:
                q, converged, change = _run_fixed_length(loop, q, start is not None, steps)
            else:
                q, converged, change = loop.run_to_convergence(q, max_steps, should_stop)
    modes = (hierarchy_modes or get_known_modes(model, mode)) if can_search else None
    if not modes:
        require_proper(model, q, rng)
    elbos, rejections = np.array(loop.elbos), np.array(loop.rejections)
    return GaussianFit(q, converged, change, modes, batch_size, elbos, rejections)


def _find_start(
    model: BaseModel,
    inits: Inits | None,
    seed: int,
    mean_field: bool,
    can_search: bool,
    hierarchy_modes: list[Mode],
) -> tuple[Gaussian, Mode | None]:
    rng = create_random_stream(seed, INITS_STREAM)
    point = None if inits is None else draw_init_points(model, inits, 1, rng)[0]
    if not can_search:
        return find_mean_field_start(model, point, rng), None
    # The divergence is smallest at the mode with the most mass, which need not be the highest.
    modes = hierarchy_modes or search_from_inits(model, inits, seed).modes
    mode = max(modes, key=lambda mode: mode.log_mass, default=None)
    start = find_full_rank_start(model, mode, point, rng, is_hierarchy=bool(hierarchy_modes))
    if mode is None:
        require_proper(model, start, rng)
    return start.to_mean_field() if mean_field else start, mode


def _run_fixed_length(
    loop: Loop, start: Gaussian, is_user_start: bool, steps: int
) -> tuple[Gaussian, bool, float]:
    """Run the algorithm as published. That has no convergence test, so measure how far a continuation moves."""
    standard = Gaussian.create_standard(len(start.location), start.mean_field)
    # The papers do not rescale by the start, so only an automatic start also serves as the basis.
    basis, q = (standard, start) if is_user_start else (start, standard)
    q = loop.run_steps(basis, q, steps, refining=False, decay=LOOP.polynomial_decay)
    continuation = Loop(loop.model, loop.algorithm, loop.rng, choose_batch_size(q))
    try:
        max_steps = _SETTINGS.continuation_length * loop.algorithm.first_round_steps
        limit, converged, _ = continuation.run_to_convergence(q, max_steps)
    except DivergedSignal:
        return q, False, np.inf
    change = q.measure_change(limit)
    return q, converged and change < _SETTINGS.max_continuation_change, change
