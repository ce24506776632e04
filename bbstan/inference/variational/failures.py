"""Diagnosis of a failed variational fit, and the test for an improper posterior."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from bbstan.errors import ConvergenceError
from bbstan.inference.gaussian_draws.drawing import OutsideSupportError, explain_rejection
from bbstan.inference.variational.loop import DivergedSignal, OutsideSupportSignal
from bbstan.model.base import BaseModel
from bbstan.numerics.arrays import Floats
from bbstan.numerics.gaussian import Gaussian
from bbstan.numerics.optimization.diagnosis import UnboundedDensityError
from bbstan.numerics.optimization.divergence import DIVERGENCE, compute_limits, format_limit
from bbstan.numerics.optimization.mode import MODE


class _ProprietySettings(NamedTuple):
    axis_count: int = 8
    """How many of the widest coordinates are tested."""
    distances: tuple[float, ...] = (1e3, 1e12, 1e40)
    """In sds. A proper density has decreased by the last of these, however wide its prior."""
    min_decrease: float = 1.0
    """In log density."""
    at_bound: float = 50.0
    """A log or logit of this magnitude is within 2e-22 of its bound."""


_SETTINGS = _ProprietySettings()


class ImproperPosteriorError(ConvergenceError):
    """The posterior density does not decrease in some direction, so the fit grows without limit."""


@contextmanager
def translate_failures(model: BaseModel) -> Iterator[None]:
    """Convert the loop's signals to errors that name the cause and the parameters."""
    try:
        yield
    except DivergedSignal as signal:
        q = signal.last_gaussian
        _require_off_bounds(model, q.location)
        magnitudes = np.abs(q.scale).reshape(model.dims, -1).max(axis=1) + np.abs(q.location)
        raise ConvergenceError(
            f"The fit diverged to infinity in {model.bijector.describe_direction(magnitudes)}. "
            "If you set a start or a step "
            "size, try the defaults. Otherwise the posterior is improper there, or its tails are too heavy for a "
            "Gaussian: check the prior, or use sample."
        ) from None
    except OutsideSupportSignal as signal:
        _require_off_bounds(model, signal.point)
        raise OutsideSupportError(
            f"The density of {model.name} is zero, or has no gradient, at every draw of the fit "
            f"{explain_rejection(model, signal.point)}"
        ) from None


def _require_off_bounds(model: BaseModel, point: Floats, max_magnitude: float = _SETTINGS.at_bound) -> None:
    """Raise if a constrained coordinate of `point` exceeds `max_magnitude` in the direction of a finite bound."""
    bijector = model.bijector
    for coordinate in np.flatnonzero(bijector.nonlinear_mask & (np.abs(point) > max_magnitude)):
        name = bijector.get_coordinate_name(int(coordinate))
        direction = np.where(np.arange(model.dims) == coordinate, np.sign(point), 0)[None]
        # Start from the origin, since the values at the point itself may have overflowed.
        limit = compute_limits(bijector, np.zeros_like(direction), direction)[0, bijector.names.index(name)]
        if np.isfinite(limit):
            raise UnboundedDensityError(
                f"The fit collapses: the density grows without bound as {name} goes to {format_limit(limit)}. "
                f"Check whether the model fits the data exactly, or give {name} a prior that keeps it from there."
            ) from None


def _create_improper_error(model: BaseModel, direction: Floats) -> ImproperPosteriorError:
    return ImproperPosteriorError(
        f"The posterior looks improper: its density does not decrease along "
        f"{model.bijector.describe_direction(direction)}, "
        "so the fit grows without limit. The prior there is flat or extremely wide. Narrow it, or remove a redundant "
        "parameter."
    )


@np.errstate(all="ignore")
def require_proper(model: BaseModel, q: Gaussian, rng: np.random.Generator) -> None:
    """Raise if the fit has collapsed, lies along a flat ridge, or has a direction in which the density stays high.

    A fit can converge on an improper posterior, so this test is needed whenever there is no confirmed mode.
    """
    conditional_sds = q.to_mean_field().scale
    # Rounding can halt a collapse early, as when every observation is 1,000,000.
    is_halted = (conditional_sds < MODE.min_relative_sd * np.abs(q.location)).any()
    _require_off_bounds(model, q.location, DIVERGENCE.near_bound if is_halted else _SETTINGS.at_bound)
    sd_ratios = q.sds / conditional_sds
    if not sd_ratios.max() < MODE.max_sd_ratio:
        raise _create_improper_error(model, sd_ratios)
    axes = (np.arange(model.dims) == np.argsort(-q.sds)[: _SETTINGS.axis_count, None]) * q.sds
    rays = np.concatenate([axes, -axes, q.location[None]])
    # Start from a draw and not from the mean, since a proper funnel is unbounded along its centre line.
    origin = q.transform_noise(rng.standard_normal(model.dims))
    at_origin = model.log_density(origin)
    along_rays = model.log_density(
        np.concatenate([origin + distance * rays for distance in _SETTINGS.distances])
    )
    stays_high = (along_rays > at_origin - _SETTINGS.min_decrease).reshape(-1, len(rays)).all(axis=0)
    stays_high &= np.abs(rays).max(axis=1) > q.sds.min() / 2
    if stays_high.any() and np.isfinite(at_origin):
        raise _create_improper_error(model, rays[stays_high.argmax()])
