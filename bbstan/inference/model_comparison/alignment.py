"""The check that two fits score the same observations on the same scale. Values are compared, and names are not."""

import numpy as np

from bbstan.analysis.outcome_density import find_group_outcomes
from bbstan.analysis.refusals import format_names
from bbstan.errors import DataError
from bbstan.inference.model_comparison.posterior import Posterior
from bbstan.inference.model_comparison.thresholds import THRESHOLDS
from bbstan.numerics.arrays import Bools, Floats
from bbstan.runtime.console import select_option_text


class MisalignedFitsError(DataError):
    """Two fits have different observations, so the difference of their elpds has no meaning."""


def require_same_observations(first: Posterior, second: Posterior) -> None:
    """Raise `MisalignedFitsError`, with the way to align the fits, unless their observations correspond in order."""
    problem = (
        _compare_rows(first, second) or _compare_outcomes(first, second) or _compare_measures(first, second)
    )
    if problem:
        raise MisalignedFitsError(f"{first.name!r} and {second.name!r} cannot be compared. {problem}")


def _compare_rows(first: Posterior, second: Posterior) -> str | None:
    counts = len(first.density), len(second.density)
    first_mask, second_mask = first.fit.record.complete_rows, second.fit.record.complete_rows
    if first_mask is not None and second_mask is not None and len(first_mask) == len(second_mask):
        has_other_missing_rows = not np.array_equal(first_mask, second_mask)
    else:
        has_other_missing_rows = counts[0] != counts[1] and (
            first_mask is not None or second_mask is not None
        )
    if has_other_missing_rows:
        return (
            f"drop_missing left different rows ({counts[0]:,} and {counts[1]:,} of them). Remove each row that lacks a "
            "value which any model uses, as `table.dropna(subset=[...])` does, and fit all models to that table."
        )
    if counts[0] == counts[1]:
        return None
    first_values, second_values = _flatten_outcomes(first), _flatten_outcomes(second)
    if (
        first_values.shape == second_values.shape
        and _is_close(np.sort(first_values), np.sort(second_values)).all()
    ):
        advice = (
            "Their outcomes hold the same values, so the programs score different rows of them, or divide them "
            "differently. Give both programs the same layout of the data, and start a series at the same row."
        )
    else:
        advice = "Fit both to the same rows, and do not aggregate rows for one model only."
    if len(first.density.outcomes) != len(second.density.outcomes):
        advice = _advise_on_outcomes()
    return f"They have {counts[0]:,} and {counts[1]:,} observations. {advice}"


def _compare_outcomes(first: Posterior, second: Posterior) -> str | None:
    if first.analysis and second.analysis:
        first_values, second_values = _tabulate_outcomes(first), _tabulate_outcomes(second)
    else:
        first_values, second_values = _flatten_outcomes(first)[:, None], _flatten_outcomes(second)[:, None]
    names = " against ".join(
        format_names(posterior.density.outcomes or ["?"]) for posterior in (first, second)
    )
    if first_values.shape != second_values.shape:
        return f"Their outcomes, {names}, have different sizes. {_advise_on_outcomes()}"
    # A shift changes no density, as when categories are numbered from 0 in one program and from 1 in the other.
    shift = np.nan_to_num(first_values - second_values).flat[0] if first_values.size else 0
    is_equal = _is_close(first_values, second_values + shift).all(axis=1)
    if not is_equal.all():
        if _is_close(np.sort(first_values, axis=0), np.sort(second_values, axis=0)).all():
            return (
                "Their outcomes hold the same values in different orders, so their rows cannot be paired. Sort both "
                "data sets in the same way, declare and model several outcomes in the same order, and fit again."
            )
        index = int(_is_close(first_values, second_values).all(axis=1).argmin())
        column = int(_is_close(first_values[index], second_values[index]).argmin())
        return (
            f"Their outcomes, {names}, differ at observation {index + 1}: {first_values[index, column]:.7g} and "
            f"{second_values[index, column]:.7g}. Give both the same rows of the same outcome as data. To model a "
            "transformed outcome, transform it in the program, as in `log(y) ~ normal(mu, sigma)`: compare_models "
            "adds the Jacobian."
        )
    return None


def _compare_measures(first: Posterior, second: Posterior) -> str | None:
    """A density changes with the outcome's units and a probability does not, so their ratio has no meaning."""
    masks = [
        density.find_continuous_weights()[density.weight_indices]
        for density in (first.density, second.density)
        if density.find_continuous_weights
    ]
    if len(masks) < 2 or (masks[0] == masks[1]).all():
        return None
    index = int((masks[0] != masks[1]).argmax())
    continuous, discrete = (first, second) if masks[0][index] else (second, first)
    return (
        f"{discrete.name!r} gives observation {index + 1} a probability, and {continuous.name!r} gives it a density. "
        "Treat censored values and exact zeros in the same way in both. For whole numbers, use a discrete "
        "distribution in both, or round the continuous one, as in `target += log_diff_exp(normal_lcdf(y[n] + 0.5 | "
        "mu, sigma), normal_lcdf(y[n] - 0.5 | mu, sigma))`."
    )


def _advise_on_outcomes() -> str:
    option = select_option_text("outcome=", "--outcome")
    return f"Model the same variables in both, or name the one to predict with {option}."


def _is_close(first: Floats, second: Floats) -> Bools:
    """Compare relative to the values and to their spread, so that a large common offset hides no difference."""
    tolerance = THRESHOLDS.outcome_tolerance * np.abs(first)
    if spread := np.ptp(first[np.isfinite(first)]) if np.isfinite(first).any() else 0:
        tolerance = np.minimum(tolerance + THRESHOLDS.outcome_tolerance * spread, 1e-3 * spread)
    return np.asarray(np.isclose(first, second, 0, np.nan_to_num(tolerance), equal_nan=True))


def _flatten_outcomes(posterior: Posterior) -> Floats:
    arrays = [np.ravel(posterior.model.data[name]) for name in posterior.density.outcomes]
    return np.concatenate([np.empty(0), *sorted(arrays, key=np.sum)])


def _tabulate_outcomes(posterior: Posterior) -> Floats:
    """Return a row of values for each observation, padded with NaN. Variables are ordered by their sums."""
    analysis = posterior.analysis
    assert analysis
    blocks = []
    for group, names in find_group_outcomes(analysis).items():
        size = len(analysis.weight_indices[group])
        arrays = [np.asarray(posterior.model.data[name]) for name in names]
        arrays = [
            array.swapaxes(0, 1) if name in analysis.flow.sizes.by_column else array
            for name, array in zip(names, arrays, strict=True)
        ]
        columns = [array.reshape(size, -1) for array in arrays if size and array.size % size == 0]
        blocks.append((group, np.hstack([np.empty((size, 0)), *sorted(columns, key=np.sum)])))
    table = np.full((analysis.weight_count, max(block.shape[1] for _, block in blocks)), np.nan)
    for group, block in blocks:
        table[analysis.weight_indices[group], : block.shape[1]] = block
    return table[posterior.density.weight_indices]
