"""Checks that external draws come from a model's posterior, and were stored with enough digits."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bbstan.errors import ArgumentError
from bbstan.model.hierarchy.hyperparameters import find_effect_limits
from bbstan.model.record import ModelRecord
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Bools, Floats, Ints


class MismatchedRunError(ArgumentError):
    """The draws do not come from the posterior of this program and data."""


class RoundedDrawsError(ArgumentError):
    """The draws were rounded too coarsely for the width of the posterior."""


class ProvenanceThresholds(NamedTuple):
    min_chain_draws: int = 20
    """Draws in each chain, below which no test has power."""
    checked_draws: int = 200
    """Draws at which `lp__` and the rounding are tested."""
    log_density_tolerance: float = 1e-3
    """The difference from `lp__` that is allowed beyond rounding."""
    min_matching_share: float = 0.8
    """The share of the checked draws that must match `lp__`. Rounding near a bound spoils a few."""
    score_batches: int = 20
    """Batches of draws whose means give the standard error of Stein's identities."""
    score_false_alarm: float = 1e-6
    """The nominal probability of refusing a correct run that has no `lp__`."""
    max_detected_figures: int = 12
    """Significant figures. With more, rounding cannot be told from floating-point error."""
    max_rounding_variance: float = 0.02
    """The variance that rounding adds, over the posterior's in any direction. A robust sd grows by about this share."""


THRESHOLDS = ProvenanceThresholds()


def is_same_model(first: ModelRecord, second: ModelRecord) -> bool:
    """Return True if two records have identical text and data, in which case the draws need no test."""
    if (first.text, first.seed, first.data.keys()) != (second.text, second.seed, second.data.keys()):
        return False
    # Tuples are not numeric arrays, and are left to the test of the draws.
    return all(
        isinstance(value, np.ndarray | int | float)
        and np.asarray(value).dtype != object
        and np.array_equal(value, second.data[name])
        for name, value in first.data.items()
    )


def require_same_posterior(
    model: Model, parameters: Floats, log_densities: Floats | None, option: str
) -> Floats:
    """Refuse draws of another posterior, or with too few digits. Return them as rows of unconstrained points.

    `parameters` has the shape (chains, draws, parameters). `log_densities` is the run's `lp__`, which gives an exact
    test. Without it the test is statistical.
    """
    values = parameters.reshape(-1, parameters.shape[-1])
    if parameters.shape[1] < THRESHOLDS.min_chain_draws:
        raise ArgumentError(
            f"{option} has {parameters.shape[1]} draws a chain. It needs at least {THRESHOLDS.min_chain_draws}."
        )
    points = model.bijector.unconstrain_rounded(values)
    points, subset = _clip_saturated_effects(model, points, option)
    subset = subset[np.linspace(0, len(subset) - 1, min(len(subset), THRESHOLDS.checked_draws)).astype(int)]
    mismatch = None
    if not np.isfinite(points).all():
        mismatch = "some of its draws are missing, or break the declared constraints"
    elif model.bijector.is_invertible:  # A unit_vector's draws do not determine their unconstrained points.
        _require_precision(model, values[subset], points[subset], option)
        if log_densities is not None and np.isfinite(log_densities).all():
            mismatch = _check_log_density(model, points[subset], log_densities.ravel()[subset])
        else:
            mismatch = _check_scores(model, points)
    if mismatch:
        raise MismatchedRunError(
            f"{option} is not a run of {model.name} with these data: {mismatch}. Give a run of this program and "
            f"data, or leave out {option}."
        )
    return points


def _clip_saturated_effects(model: Model, points: Floats, option: str) -> tuple[Floats, Ints]:
    """Move the effects that have rounded to a bound just inside it. Also return the rows that have no such effect."""
    if np.isfinite(points).all():
        return points, np.arange(len(points))
    clipped = points.clip(*find_effect_limits(model))
    is_saturated = np.isinf(points) & np.isfinite(clipped)
    rows = np.flatnonzero(~is_saturated.any(axis=1))
    if len(rows) < THRESHOLDS.min_chain_draws:
        name = model.bijector.get_coordinate_name(int(is_saturated.sum(axis=0).argmax()))
        raise RoundedDrawsError(
            f"In nearly every draw of {option}, an effect such as {name} has rounded to its bound, so the run cannot "
            f"be checked against {model.name}. Give a result of sample, or leave out {option}."
        )
    return np.where(is_saturated, clipped, points), rows


@np.errstate(all="ignore")
def _compute_rounding_steps(values: Floats, figures: int) -> Floats:
    """Return the value of one unit in the last of `figures` significant figures. It is 0 for 0."""
    return 10.0 ** (np.floor(np.log10(np.abs(values))) + 1 - figures)


def _detect_figures(values: Floats) -> int | None:
    """Return the number of significant figures that `values` were rounded to, or None if they were not."""
    numbers = values[(np.abs(values) > 1e-290) & (np.abs(values) < 1e290)]
    for figures in range(1, THRESHOLDS.max_detected_figures + 1):
        multiples = numbers / _compute_rounding_steps(numbers, figures)
        if (np.abs(multiples - multiples.round()) < 1e-14 * np.abs(multiples)).all():
            return figures
    with np.errstate(over="ignore"):
        return 7 if (numbers == numbers.astype(np.float32)).all() else None


def _require_precision(model: Model, values: Floats, points: Floats, option: str) -> None:
    """Refuse rounding that is coarse beside the posterior's narrowest direction, which no marginal sd need show."""
    if (figures := _detect_figures(values)) is None:
        return
    # A uniform rounding error has an sd of step / sqrt(12).
    signs = np.random.default_rng(0).choice([-1.0, 1.0], values.shape)
    perturbed = model.bijector.unconstrain_rounded(
        values + signs * _compute_rounding_steps(values, figures) / 12**0.5
    )
    is_finite = np.isfinite(perturbed).all(axis=1)
    if not is_finite.any():
        return
    # The gradient's covariance is the posterior's precision matrix, so this is the rounding error in its metric.
    errors = model.log_density_gradient(perturbed[is_finite])[1] * np.abs(perturbed - points)[is_finite]
    errors = np.where(np.isfinite(errors), errors, 0)
    added_variance = np.linalg.norm(errors, 2) ** 2 / len(errors)
    if added_variance > THRESHOLDS.max_rounding_variance:
        name = model.bijector.get_coordinate_name(int(np.square(errors).sum(axis=0).argmax()))
        raise RoundedDrawsError(
            f"The draws in {option} are rounded to {figures} significant figures, which is too coarse for the "
            f"posterior of {name} and would distort its sd and robust_sd. Sample again with sig_figs=18, or leave "
            f"out {option}."
        )


def find_coarse_columns(values: Floats, parameter_count: int) -> Bools:
    """Flag the derived columns of a run whose rounding adds notably to their variance."""
    step = max(1, len(values) // THRESHOLDS.checked_draws)
    if (figures := _detect_figures(values[::step])) is None:
        return np.zeros(values.shape[1], dtype=bool)
    with np.errstate(all="ignore"):
        rounding_variances = np.square(_compute_rounding_steps(values[::step], figures)).mean(axis=0) / 12
        is_coarse = rounding_variances > THRESHOLDS.max_rounding_variance * values.var(axis=0)
    return is_coarse & (np.arange(values.shape[1]) >= parameter_count)


def _check_log_density(model: Model, points: Floats, stored: Floats) -> str | None:
    """Describe the mismatch, unless the model's log density differs from `stored` by a constant."""
    log_densities, gradients = model.log_density_gradient(points)
    differences = log_densities - stored
    # Stan's files may hold only six figures, of lp__ and of the parameters.
    rounding = 1e-5 * (np.abs(stored) + (np.abs(gradients) * (1 + np.abs(points))).max(axis=1))
    errors = np.abs(differences - np.median(differences))
    if np.mean(errors <= THRESHOLDS.log_density_tolerance + rounding) < THRESHOLDS.min_matching_share:
        return f"its lp__ does not follow the program's log density (they differ by up to {errors.max():.2g})"
    return None


def _check_scores(model: Model, points: Floats) -> str | None:
    """Describe any violation of Stein's identities: the gradient has mean 0, and covariance -1 with its coordinate."""
    log_densities, gradients = model.log_density_gradient(points)
    if not np.isfinite(log_densities).all():
        return "the program's density is zero at some of its draws"
    terms = np.hstack([gradients * points.std(axis=0), gradients * (points - points.mean(axis=0)) + 1])
    # Means of long batches are nearly independent. Their sd is itself an estimate, hence the factor of 1.5.
    means = np.array([batch.mean(axis=0) for batch in np.array_split(terms, THRESHOLDS.score_batches)])
    critical_value = -1.5 * NormalDist().inv_cdf(THRESHOLDS.score_false_alarm / terms.shape[1])
    excess = np.abs(means.mean(axis=0)) - critical_value * means.std(axis=0, ddof=1) / np.sqrt(len(means))
    if excess.max() > 0:
        name = model.bijector.get_coordinate_name(int(excess.argmax()) % model.dims)
        return f"its draws of {name} do not follow the program's posterior"
    return None
