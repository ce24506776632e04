"""Assembly of the result from the final sample: the decision to decline, the table of modes, and the draws."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bbstan.inference.multimodal.importance.loop import SamplingState
from bbstan.inference.multimodal.importance.masses import MASSES, PeakMasses, estimate_peak_masses
from bbstan.inference.multimodal.importance.sample import ImportanceSample
from bbstan.inference.multimodal.result import MarginalMultimodalDraws, MultimodalDraws
from bbstan.inference.multimodal.search.peaks import PEAKS, PeakSearch
from bbstan.inference.multimodal.search.starts import find_bootstrap_optima
from bbstan.model.base import BaseModel
from bbstan.model.bijector import Bijector
from bbstan.model.marginal.exact import ExactMarginal
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.optimization import Mode, ModeSearch
from bbstan.numerics.resampling import resample_systematic
from bbstan.results.diagnostics import Diagnostic, Severity
from bbstan.results.draws import build_draws_fields
from bbstan.runtime.seeds import create_random_stream

if TYPE_CHECKING:
    import pandas as pd


class _AssemblySettings(NamedTuple):
    max_unseen_mass: float = 0.01
    """The largest estimated mass of missed modes at which masses are still reported."""
    max_height_gap: float = 25.0
    """In log density. Reweighting the data is not expected to make a lower mode the highest."""
    max_bootstrap_modes: int = 120
    bootstrap_optimizations: int = 1200
    bootstrap_draw_range: tuple[int, int] = (20, 200)
    """`bootstrap_share` optimises each draw from each competing mode. These limit its cost."""


_SETTINGS = _AssemblySettings()
_RESAMPLE_STREAM = 2
_SYMMETRY_ADVICE = (
    "If the modes are relabellings of each other, remove the symmetry, as with an ordered vector."
)


def build_result(
    model: BaseModel, search: PeakSearch, state: SamplingState, seed: int, settings: dict[str, Any]
) -> MultimodalDraws:
    """Resample the draws and tabulate the modes. If a check failed, the draws and masses are NaN."""
    peaks, sample, basins = state.peaks, state.sample, state.sampler.basins
    masses = estimate_peak_masses(search, state)
    indices = _resample_indices(sample, settings["draws"], create_random_stream(seed, _RESAMPLE_STREAM))
    points, estimates, errors = sample.points[indices], masses.estimates, masses.errors
    failure = _find_failure(search, state, masses) or _check_marginal(model, points)
    if failure:
        points, estimates, errors = (np.full_like(array, np.nan) for array in (points, estimates, errors))

    # An unconfirmed peak without mass is only a point where the optimiser stopped, so it gets no row.
    order = np.argsort(-np.nan_to_num(estimates), kind="stable")
    listed = [index for index in order if peaks[index].confirmed or estimates[index] > MASSES.min_mass]
    rows = np.full(len(peaks), -1)
    rows[listed] = np.arange(len(listed))
    rows, modes = rows[masses.merged_into], [peaks[index].mode for index in listed]
    heights = np.array([mode.log_density for mode in modes])
    heights -= heights.max(initial=-np.inf)
    statistics = {
        "mass": estimates[listed],
        "mass_se": errors[listed],
        "height": heights,
        "start_share": masses.start_shares[listed],
        "bootstrap_share": _estimate_bootstrap_shares(
            model, modes, heights, lambda optima: rows[basins.assign_points(search.target, optima)], seed
        ),
    }

    # The weighted points are independent, so only duplicates reduce the effective size of the draws.
    ess = min(len(indices) ** 2 / np.sum(np.bincount(indices) ** 2), sample.ess)
    create_result: Callable[..., MultimodalDraws] = MultimodalDraws
    joint = model
    if isinstance(model, ExactMarginal):
        create_result = partial(MarginalMultimodalDraws, integrated=model.marginal.description)
        joint, points = model.marginal.joint, model.marginal.sample_joint_points(points, seed)
    return create_result(
        **build_draws_fields("multimodal", joint, joint.compute_outputs(points, seed), seed, settings),
        points=points,
        failure=failure,
        modes=_build_mode_table(model, modes, statistics),
        weighted_points=None if failure else sample.weighted_points,
        basins=basins,
        basin_rows=rows,
        basin_confirmed=np.array([peak.confirmed for peak in peaks]),
        metrics={
            "pareto_k": sample.pareto_k,
            "ess": 0.0 if failure else float(ess),
            "unseen": masses.unseen_mass,
            "new_mode_chance": search.new_mode_probability,
            "leak": state.checks.leak,
            "drift": state.checks.drift,
            "descent": state.checks.descent,
            "doubt": state.bias_bound + masses.unseen_mass,
            "starts": search.multistart.start_count,
            "modes_found": sum(not peaks[index].confirmed for index in listed) + len(search.multistart.modes),
            "temperatures": state.sampler.temperatures,
            "points": len(sample),
            "points_ess": sample.ess,
        },
    )


def _find_failure(search: PeakSearch, state: SamplingState, masses: PeakMasses) -> Diagnostic | None:
    """Return the reason why no masses can be reported, if there is one."""
    if search.has_too_many_modes:
        template = "More than {threshold} modes hold mass, which is too many to estimate. " + _SYMMETRY_ADVICE
        count = len(search.peaks_with_mass)
        return Diagnostic("multimodal.too_many_modes", Severity.ERROR, template, count, PEAKS.max_modes)
    cause = state.failure
    pairs = zip(state.peaks, masses.estimates, strict=True)
    if any(mass > MASSES.min_mass and not peak.mode.is_resolvable for peak, mass in pairs):
        template = "they fall on a spike that is too narrow for floating-point numbers"
        cause = Diagnostic("multimodal.unresolvable_peak", Severity.ERROR, template)
    if cause:
        template, details = (
            "The importance weights are unreliable: {causes}. {advice}",
            {"advice": _choose_advice(search)},
        )
        return Diagnostic(
            "multimodal.unreliable_weights", Severity.ERROR, template, details=details, causes=(cause,)
        )
    if masses.unseen_mass > _SETTINGS.max_unseen_mass:
        return Diagnostic(
            "multimodal.unseen_modes",
            Severity.ERROR,
            "Few of the {starts:,} starts reached the modes that hold the mass, so others were probably missed. "
            "Give inits near the plausible values, or narrow the priors. " + _SYMMETRY_ADVICE,
            masses.unseen_mass,
            _SETTINGS.max_unseen_mass,
            {"starts": search.multistart.start_count},
        )
    return None


def _check_marginal(model: BaseModel, points: Floats) -> Diagnostic | None:
    if isinstance(model, ExactMarginal) and not model.is_exact_for(points):
        template = "The integral over the group effects is not exact at all the draws."
        return Diagnostic("multimodal.inexact_marginal", Severity.ERROR, template)
    return None


def _choose_advice(search: PeakSearch) -> str:
    # An optimiser's failure is relevant only if it occurred at the highest peak, and not from some distant start.
    highest = max(search.peaks, key=lambda peak: peak.mode.log_density)
    if search.multistart.failures and not highest.confirmed:
        return str(search.multistart.failures[0])
    if sum(peak.confirmed for peak in search.peaks_with_mass) > 1:
        return (
            "NUTS would not move between these modes either. Narrow the priors, or remove any symmetry, "
            "as with an ordered vector."
        )
    return "Try NUTS (sample), or reparameterise the program."


def _resample_indices(sample: ImportanceSample, draws: int, rng: np.random.Generator) -> Ints:
    """Return row indices in random order. Sorting before systematic resampling stratifies the draws by mode."""
    order = np.lexsort((sample.points[:, 0], sample.dominant_modes))
    return rng.permutation(order[resample_systematic(sample.weights[order], draws, rng)])


def _estimate_bootstrap_shares(
    model: BaseModel, modes: Sequence[Mode], heights: Floats, assign_rows: Callable[[Floats], Ints], seed: int
) -> Floats:
    """Return how often each mode is the highest under reweighted data, or NaN if that cannot be computed."""
    is_competitor = heights > -_SETTINGS.max_height_gap
    competitors = [modes[index] for index in np.flatnonzero(is_competitor).tolist()]
    if len(competitors) < 2:
        return is_competitor.astype(float)
    if len(competitors) <= _SETTINGS.max_bootstrap_modes:
        inits = [model.bijector.variables(model.bijector.forward(mode.point)) for mode in competitors]
        draws = int(np.clip(_SETTINGS.bootstrap_optimizations // len(inits), *_SETTINGS.bootstrap_draw_range))
        rows = assign_rows(find_bootstrap_optima(model, ModeSearch(competitors), draws, seed, inits))
        if len(rows):
            return np.bincount(rows[rows >= 0], minlength=len(modes)) / len(rows)
    return np.full(len(modes), np.nan)


def _build_mode_table(model: BaseModel, modes: Sequence[Mode], statistics: dict[str, Floats]) -> pd.DataFrame:
    """Return one row per mode, with its `statistics` and then its location."""
    import pandas as pd

    points = np.reshape([mode.point for mode in modes], (-1, model.dims))
    locations = _compute_named_values(model.bijector, points)
    if isinstance(model, ExactMarginal) and len(points):
        locations |= _compute_named_values(model.marginal.joint.bijector, model.insert_mean_effects(points))
    columns = {
        f"{name} (parameter)" if name in statistics else name: values for name, values in locations.items()
    }
    return pd.DataFrame(statistics | columns).rename_axis("mode")


def _compute_named_values(bijector: Bijector, points: Floats) -> dict[str, Floats]:
    return dict(zip(bijector.names, bijector.forward(points).T, strict=True))
