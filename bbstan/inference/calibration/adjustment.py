"""The adjusted delete-one jackknife: a variance with its bias removed, and its Satterthwaite degrees of freedom.

If the model's own variances held, the changes on deletion would have a covariance matrix D. Their sum of squares is
divided by tr(D) over the estimate's variance, and has (tr D)^2 / tr(D^2) degrees of freedom.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from bbstan.inference.calibration.deletions import Deletions, count_degrees_of_freedom
from bbstan.inference.calibration.duplicates import find_distinct_columns
from bbstan.inference.calibration.thresholds import THRESHOLDS
from bbstan.numerics.arrays import Bools, Floats
from bbstan.results.diagnostics import Diagnostic, Severity

_TINY = 1e-300
_MAX_INFERRED_LEVERAGE = 0.9
"""The limit where a leverage is not measured. It leaves about one degree of freedom."""
_LEVERAGE_RIDGE = 0.01
"""In mean squared changes. It keeps a change that is near 0 by chance from implying a high leverage."""


@dataclass(frozen=True)
class Adjustment:
    """Each array has an entry for each column."""

    variance: Floats
    linear_variance: Floats
    """The infinitesimal jackknife's, from the same deletions."""
    min_variance: Floats
    """A part of the variance that the model implies, which vanishes with a weak prior or many degrees of freedom.

    Under a strong prior with an unknown scale, the changes on deletion are smallest where the estimate is extreme.
    """
    degrees_of_freedom: Floats
    bias: Floats
    """Quenouille's estimate for a scale parameter. Elsewhere that is mostly noise, and this is 0."""
    has_single_unit: Bools
    """Whether deleting one unit leaves the column undetermined."""


def adjust_variances(
    deletions: Deletions,
    changes: Floats,
    linear_changes: Floats,
    information: Floats | None = None,
    gradients: Floats | None = None,
    is_scale: Bools | bool = False,
    remaining_scores: Floats | None = None,
) -> Adjustment:
    """Compute each column's adjusted variance and degrees of freedom.

    Parameters
    ----------
    changes, linear_changes : ndarray
        Of shape (deletions, columns): each column's change on deletion, and the same to first order.
    information, gradients : ndarray, optional
        Each deletion's information matrix, and the columns' gradients of shape (dims, columns), both whitened.
        Without them, and for a column with no gradient, the leverages are inferred from the changes.
    is_scale : ndarray of bool, optional
        The scale parameters. Their estimates are biased low and their scores are skewed, so that the variance is
        also low when the estimate is. They keep the unadjusted sum of squares, and get an estimate of the bias.
    remaining_scores : ndarray, optional
        The whitened score that each deletion leaves. It tells a flat direction from an inflection.
    """
    is_scale = np.broadcast_to(is_scale, changes.shape[1])
    tables = [changes, linear_changes, is_scale[None], *([] if gradients is None else [gradients])]
    distinct, indices = find_distinct_columns(*tables)
    changes, linear_changes, is_scale = changes[:, distinct], linear_changes[:, distinct], is_scale[distinct]
    inflation, degrees = _infer_moments(changes, linear_changes)
    single_share, shrunk_variance = np.zeros((2, changes.shape[1]))
    if information is not None and gradients is not None:
        gradients = gradients[:, distinct]
        norms = np.linalg.norm(gradients, axis=0)
        columns = np.flatnonzero(np.isfinite(norms) & (norms > 0))
        size = max(1, THRESHOLDS.max_batch_values // (len(gradients) * max(len(gradients), len(deletions))))
        for start in range(0, len(columns), size):
            batch = columns[start : start + size]
            moments = _compute_moments(information, gradients[:, batch] / norms[batch], remaining_scores)
            inflation[batch], degrees[batch], single_share[batch], data_share = moments
            shrunk_variance[batch] = np.square(norms[batch]) * data_share * (1 - data_share)
    inflation = np.maximum(inflation, deletions.min_inflation * np.maximum(1 - single_share, 0.5))
    retained_share = 1 - 1 / len(deletions)
    inflation = np.where(is_scale, deletions.min_inflation * retained_share, inflation)
    max_degrees, max_measured = count_degrees_of_freedom(deletions.design), max(len(deletions) - 1, 1)
    degrees = degrees.clip(1, max_measured)
    if max_degrees > max_measured:
        # Remove the part of 1 / degrees that comes from deleting the units in sets.
        degrees = 1 / (1 / degrees - 1 / max_measured + 1 / max_degrees)
    adjustment = Adjustment(
        variance=np.square(changes).sum(axis=0) / inflation,
        linear_variance=np.square(linear_changes).sum(axis=0),
        min_variance=shrunk_variance * np.minimum(1, THRESHOLDS.prior_floor_degrees / degrees),
        degrees_of_freedom=np.minimum(degrees, max_degrees),
        bias=np.where(is_scale, np.nan_to_num(changes.sum(axis=0)) * retained_share, 0),
        has_single_unit=single_share > THRESHOLDS.max_unmeasured_share,
    )
    return Adjustment(**{name: values[indices] for name, values in vars(adjustment).items()})


def _compute_moments(
    information: Floats, gradients: Floats, remaining_scores: Floats | None
) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the inflation, the degrees of freedom, and the undetermined and the data's share of the variance.

    The gradients c have length 1. With u_g = ((I - H_g)^-1 - I) c and the prior's information P = I - sum(H_g),
    D_gh = [g = h] (c + u_g)' u_g - u_g' (I + P) u_h.
    """
    leverages, vectors = np.linalg.eigh(information)
    # An undetermined direction has an eigenvalue of 1. A larger one comes from a large residual's term in a scale.
    is_saddle = leverages > THRESHOLDS.max_flat_leverage
    if remaining_scores is not None:
        # That term can also give 1 by chance. The remaining likelihood then has a slope along the direction.
        slopes = np.abs(np.einsum("gij,gi->gj", vectors, remaining_scores))
        lengths = np.linalg.norm(remaining_scores, axis=1, keepdims=True).clip(min=1)
        is_saddle |= (leverages > THRESHOLDS.max_leverage) & (slopes > THRESHOLDS.max_flat_slope * lengths)
    leverages = np.where(is_saddle, _MAX_INFERRED_LEVERAGE, leverages.clip(min=0))
    is_undetermined = leverages > THRESHOLDS.max_leverage
    projections = vectors.transpose(0, 2, 1) @ gradients
    single_share = (np.square(projections) * is_undetermined[..., None]).sum(axis=(0, 1))
    gains = np.where(is_undetermined, 0, leverages / np.maximum(1 - leverages, _TINY))
    responses = (vectors @ (gains[..., None] * projections)).transpose(2, 0, 1)

    shares, axes = np.linalg.eigh(information.sum(axis=0))
    shares = shares.clip(0, 1)
    scaled = responses @ (axes * np.sqrt(2 - shares))
    squared_norms = np.square(scaled).sum(axis=2)
    diagonal = ((gradients.T[:, None] + responses) * responses).sum(axis=2) - squared_norms
    diagonal = diagonal.clip(min=0)
    gram_norms = np.square(scaled.transpose(0, 2, 1) @ scaled).sum(axis=(1, 2))
    square_trace = np.square(diagonal).sum(axis=1) + gram_norms - np.square(squared_norms).sum(axis=1)
    # An observed information can be indefinite. The variance drops its negative part, as the trace does.
    variance = np.einsum("gi,gic->c", leverages, np.square(projections)).clip(max=1)
    trace = diagonal.sum(axis=1)
    degrees = np.where(square_trace > 0, trace**2 / np.maximum(square_trace, _TINY), np.inf)
    return trace / np.maximum(variance, THRESHOLDS.null_information), degrees, single_share, variance


def _infer_moments(changes: Floats, linear_changes: Floats) -> tuple[Floats, Floats]:
    """Approximate the inflation and degrees of freedom where there is no likelihood to give the information.

    A linear change is 1 - leverage times the change on deletion. A unit's share of the variance is taken to be
    proportional to its squared leverage, which is exact for a difference of means. The more the leverages vary, the
    less certain that is, and up to half of the share then comes from the unit's change.
    """

    def normalize_columns(values: Floats) -> Floats:
        return np.asarray(values / (values.sum(axis=0) + _TINY))

    squares = np.square(changes)
    ridge = _LEVERAGE_RIDGE * squares.mean(axis=0) + _TINY
    leverages = ((changes - linear_changes) * changes / (squares + ridge)).clip(
        1 / len(changes), _MAX_INFERRED_LEVERAGE
    )
    weights = normalize_columns(np.square(leverages) * (squares > 1e-12 * ridge))
    blend = np.minimum(leverages.std(axis=0) / leverages.mean(axis=0), 1) / 2
    diagonal = (1 - blend) * weights / (1 - leverages) + blend * normalize_columns(
        squares * (1 - leverages)
    ) / (1 - leverages)
    # A row of the hat matrix has h (1 - h) of squares off its diagonal. They are spread by the others' `weights`.
    gains = diagonal / (1 - leverages)
    linked_gains = ((gains * weights).sum(axis=0) - gains * weights) / (1 - weights + _TINY)
    square_trace = (np.square(diagonal) + diagonal * leverages * linked_gains).sum(axis=0)
    trace = diagonal.sum(axis=0)
    return trace, np.where(trace > 0, trace**2 / (square_trace + _TINY), np.inf)


def find_unidentified_columns(likelihood_information: Floats, gradients: Floats) -> Bools:
    """Flag the columns whose variance lies mostly in directions along which the likelihood is constant."""
    shares, axes = np.linalg.eigh(likelihood_information)
    squares = np.square(axes.T @ gradients)
    null_variance = squares[np.abs(shares) < THRESHOLDS.null_information].sum(axis=0)
    return np.asarray(null_variance > THRESHOLDS.max_unmeasured_share * squares.sum(axis=0))


_WITHHELD_TEMPLATES = {
    "unidentified": (
        "No interval for {columns}, which the data do not identify: the likelihood is constant along a combination "
        "of parameters, as with aliased predictors or an empty cell, so only the prior determines the value."
    ),
    "single_unit": (
        "No interval for {columns}: deleting one {unit} leaves the value undetermined, so the data cannot show how "
        "it would vary."
    ),
    "large_variable": (
        "No interval for {columns}: the value depends on a variable with more elements than the multiway jackknife "
        "can follow, and whose groups it does not delete. Use sd there."
    ),
    "held_by_penalty": (
        "No interval for {columns}, which a kink in the density, such as a lasso penalty, holds at zero in most "
        "draws, so that reweighting does not show the uncertainty. Use sample instead."
    ),
    "mostly_zero": (
        "No interval for {columns}: the value is zero in most draws, as when an sd that multiplies it is on its "
        "bound, so reweighting does not show the uncertainty. Use sample instead."
    ),
}


def report_withheld(columns: Sequence[str], unit_name: str, **flags: Bools) -> list[Diagnostic]:
    """Return a diagnostic for each cause in `flags` that withholds an interval. A column gets its first cause."""
    diagnostics, is_reported = [], np.zeros(len(columns), dtype=bool)
    for cause, is_withheld in flags.items():
        if names := list(compress(columns, is_withheld & ~is_reported)):
            details = {"columns": names, "unit": unit_name}
            template = _WITHHELD_TEMPLATES[cause]
            diagnostics.append(Diagnostic(f"interval.{cause}", Severity.ERROR, template, details=details))
        is_reported |= is_withheld
    return diagnostics
