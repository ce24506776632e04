"""Draws from a Gaussian that is truncated to the posterior's support."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bbstan.errors import ConvergenceError, EngineError
from bbstan.model.base import BaseModel
from bbstan.model.hierarchy.model import LaplaceMarginalModel
from bbstan.numerics.arrays import Floats
from bbstan.numerics.gaussian import Gaussian
from bbstan.numerics.optimization import Mode
from bbstan.results.draws import build_draws_fields
from bbstan.runtime.seeds import create_random_stream


class _DrawingSettings(NamedTuple):
    min_evaluated_draws: int = 1000
    """Pareto k needs the posterior density at this many draws, however few are requested."""
    max_rejected_share: float = 0.9
    """With more, the Gaussian does not describe the posterior, and rejection sampling is slow."""
    min_batch_size: int = 100
    max_batch_elements: int = 2**22
    """Points times parameters in one call of Stan."""
    probe_count: int = 100
    probe_spread: float = 3.0
    """The support is tested on this many draws, with the sds multiplied by probe_spread. A limit within 4 sds is
    missed once in 10,000 runs."""


_SETTINGS = _DrawingSettings()
_DRAW_STREAM, _PROBE_STREAM = 0, 3


class OutsideSupportError(ConvergenceError):
    """Most of a Gaussian fit lies where the posterior density is zero."""


def explain_rejection(model: BaseModel, point: Floats) -> str:
    """Return Stan's reason for rejecting `point`, in parentheses, followed by advice."""
    reason, bijector = (
        model.explain_rejection(point).rstrip(".!") or "the log density is not finite",
        model.bijector,
    )
    values = bijector.forward(point)
    if not np.isfinite(values).all() or not np.isfinite(bijector.unconstrain(values[None])).all():
        advice = "The fit is so wide that a parameter rounds to its bound or to infinity. Use sample."
    elif bijector.nonlinear_mask.all():
        advice = "The program rejects values inside the declared bounds. Narrow those, or use sample."
    else:
        advice = "If a parameter has a limit that its declaration lacks, declare it. Otherwise use sample."
    return f"({reason}). {advice}"


@dataclass
class _RejectionSampler:
    """Draws from the Gaussian, and rejects the points where the posterior density is zero."""

    model: BaseModel
    gaussian: Gaussian
    rng: np.random.Generator
    log_ratios: list[Floats] = field(default_factory=list)
    rejection: str = ""
    """`explain_rejection` for the first rejected point."""

    def draw_points(self, count: int) -> Floats:
        """Return at least `count` accepted points."""
        model, batches, accepted_count, total_count = self.model, [], 0, 0
        while accepted_count < count:
            size = max(count - accepted_count, _SETTINGS.min_batch_size)
            size = min(size, 1 + _SETTINGS.max_batch_elements // model.dims)
            noise = self.rng.standard_normal((size, model.dims))
            points = self.gaussian.transform_noise(noise)
            log_densities = model.log_density(points)
            accepted = np.isfinite(log_densities)
            batches.append(points[accepted])
            log_ratios = log_densities - self.gaussian.compute_log_density(noise)
            self.log_ratios.append(np.where(accepted, log_ratios, -np.inf))
            accepted_count, total_count = accepted_count + int(accepted.sum()), total_count + size
            if not self.rejection and not accepted.all():
                self.rejection = explain_rejection(model, points[accepted.argmin()])
            if (rejected_share := 1 - accepted_count / total_count) > _SETTINGS.max_rejected_share:
                raise OutsideSupportError(
                    f"The density of {model.name} is zero at {rejected_share:.0%} of the fit's draws {self.rejection}"
                )
        return np.concatenate(batches)


def _is_far_from_limits(model: BaseModel, gaussian: Gaussian, rng: np.random.Generator) -> bool:
    noise = _SETTINGS.probe_spread * rng.standard_normal((_SETTINGS.probe_count, model.dims))
    return bool(np.isfinite(model.log_density(gaussian.transform_noise(noise))).all())


def build_draw_fields(
    method: str, model: BaseModel, gaussian: Gaussian, draws: int, seed: int, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Draw `draws` accepted points, and return the fields of `GaussianDraws` that depend on the seed."""
    rng = create_random_stream(seed, _DRAW_STREAM)
    sampler = _RejectionSampler(model, gaussian, rng)
    points = sampler.draw_points(_SETTINGS.min_evaluated_draws)
    if (missing_count := draws - len(points)) > 0:
        # The density at every draw would cost more than the fit, so it is evaluated only if it may be zero.
        if not sampler.rejection and _is_far_from_limits(
            model, gaussian, create_random_stream(seed, _PROBE_STREAM)
        ):
            extra_points = gaussian.transform_noise(rng.standard_normal((missing_count, model.dims)))
        else:
            extra_points = sampler.draw_points(missing_count)
        points = np.concatenate([points, extra_points])
    points = points[:draws]
    outputs, joint = (
        model.compute_outputs(points, seed),
        model.joint if isinstance(model, LaplaceMarginalModel) else model,
    )
    return {
        **build_draws_fields(method, joint, outputs, seed, {**settings, "draws": draws}),
        "points": points,
        "log_ratios": np.concatenate(sampler.log_ratios),
        "rejection": sampler.rejection,
    }


def build_result_fields(
    method: str,
    model: BaseModel,
    gaussian: Gaussian,
    draws: int,
    seed: int,
    settings: Mapping[str, Any],
    modes: Sequence[Mode] | None,
) -> dict[str, Any]:
    """Return all the fields of `GaussianDraws` for a new fit. `modes` is None if there was no search."""
    return {
        **build_draw_fields(method, model, gaussian, draws, seed, settings),
        "gaussian": gaussian,
        "mode_log_masses": None if modes is None else _compute_mode_log_masses(gaussian, modes),
    }


def get_known_modes(model: BaseModel, start_mode: Mode | None) -> list[Mode]:
    """Return the modes of the shared search, and the mode that a fit started from. The search may fail."""
    try:
        modes = list(model.mode_search.modes)
    except (ConvergenceError, EngineError):
        modes = []
    return [*modes, start_mode] if start_mode is not None and start_mode.is_new(modes) else modes


def _compute_mode_log_masses(gaussian: Gaussian, modes: Sequence[Mode]) -> Floats:
    """Return Laplace's estimate of each mode's log mass, the mode nearest to the Gaussian first."""
    modes = sorted(modes, key=lambda mode: mode.compute_distances(gaussian.location[None])[0])
    return np.array([mode.log_mass for mode in modes])
