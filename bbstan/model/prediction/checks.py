"""The self-check of a prediction: appended rows must have the densities that they would have had in the fit."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from bbstan.analysis.density_sites import SimulationError
from bbstan.data.new_rows import ExtendedData
from bbstan.errors import OPTIONAL_STEP_ERRORS
from bbstan.model.pointwise import create_pointwise_density
from bbstan.model.prediction.fitted import Density, FittedModel
from bbstan.model.prediction.outcomes import DEPENDENCE_ADVICE
from bbstan.model.prediction.recorder import EventBlock, Parameters, Recorder, Recording, RecordingError
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats, Ints
from bbstan.runtime.console import suppress_messages

_TOLERANCE = 1e-7
"""The largest difference between two log densities, relative to 1 plus their magnitude."""
_TOTAL_TOLERANCE = 1e-3
"""For the sum of all rows' log densities by Stan and by SciPy, whose special functions round differently."""
_LOG_DENSITY_LIMIT = 1e100
"""It stands for an infinite or undefined log density, which a censored row may have."""


def record_and_check(
    fitted: FittedModel, density: Density, extended: ExtendedData | None, parameters: Parameters
) -> tuple[Recorder, Recording]:
    """Record `density` for the `extended` data, or for the fitted data if that is None. Raise if a check fails."""
    recorder, original = fitted.record_density(density, None, fitted.check_parameters)
    if extended is None:
        return recorder, original
    if original.blocks:
        _check_copies(fitted, density, original, extended)
    recorder, recording = fitted.record_density(density, extended, parameters)
    if not _contains_events(original, recording):
        cause = (
            "changes for the fitted rows when new ones are appended: it reads a summary of all rows or groups"
        )
        advice = "Compute that summary outside the program, and pass it as data."
        raise recorder.create_error(original.blocks[0].site, cause, advice)
    return recorder, recording


def check_total_likelihood(model: Model, fitted: FittedModel, densities: Sequence[Density]) -> None:
    """Raise unless the recorded densities vary among the check draws as the likelihood of `model` does.

    `pointwise` derives that likelihood by another route. It may differ by a constant, such as a Jacobian.
    """
    points = model.bijector.unconstrain(fitted.values[fitted.check_rows])
    model = model.select_fastest_engine()
    if not (model.capabilities.in_process and np.isfinite(points).all() and np.ptp(points, axis=0).any()):
        return
    try:
        with suppress_messages():
            expected = create_pointwise_density(model.on(model.engine), points).evaluate(points).sum(axis=1)
    except OPTIONAL_STEP_ERRORS:
        return
    actual = np.zeros_like(expected)
    for density in filter(fitted.originals.__contains__, densities):
        recording = fitted.originals[density]
        for block in recording.blocks:
            actual += block.compute_log_densities(recording.values).sum(axis=1)
            if block.site.has_lower or block.site.has_upper:
                actual -= np.log(block.create_distribution(recording.values).compute_mass()).sum(axis=1)
    if (
        np.isfinite(actual).all()
        and np.ptp(actual - expected) > _TOTAL_TOLERANCE + _TOLERANCE * np.abs(expected).max()
    ):
        cause = "does not account for the whole likelihood that was fitted"
        raise SimulationError.from_node(
            fitted.program, fitted.finder.likelihood_terms[0].site.statement, cause
        )


def _check_copies(fitted: FittedModel, density: Density, original: Recording, extended: ExtendedData) -> None:
    """Raise unless shuffled copies of the fitted rows, appended as new data, have the fitted rows' densities.

    The copies lack the variables that the new rows lack, so those are required exactly if they matter.
    """
    rows = np.random.default_rng(0).permutation(extended.fitted_sizes[extended.row_size])
    data = replace(extended, values=dict(fitted.model.data))

    def is_reproduced(constant_names: Collection[str]) -> bool:
        copies = append_copies(fitted, data, fitted.check_parameters, rows, constant_names)
        try:
            return _repeats_events(original, fitted.record_density(density, *copies)[1], not density.outcomes)
        except RecordingError:
            return False

    if is_reproduced(extended.absent):
        return
    if extended.absent and is_reproduced(()):
        required = (name for name in extended.absent if not is_reproduced([name]))
        raise extended.absent[next(required, next(iter(extended.absent)))]
    cause = (
        "depends on a row's position or on other rows: it gives the fitted rows another density when they are "
        "appended as new data"
    )
    raise SimulationError.from_node(
        fitted.program, original.blocks[0].site.statement, cause, DEPENDENCE_ADVICE
    )


def append_copies(
    fitted: FittedModel,
    data: ExtendedData,
    parameters: Parameters,
    rows: Ints | None = None,
    constant_names: Collection[str] = (),
) -> tuple[ExtendedData, Parameters]:
    """Append copies of `rows`, by default all, with their own effects. Those of `constant_names` repeat row 1."""
    all_rows = np.arange(data.values[data.row_size])
    rows = all_rows if rows is None else rows
    values, copied = {**data.values, data.row_size: len(all_rows) + len(rows)}, dict(parameters)
    for name, axes in fitted.find_axes(data.row_size).items():
        indices = np.append(all_rows, rows * (name not in constant_names))
        for axis in axes:
            if name in parameters:
                copied[name] = copied[name].take(indices, axis + 1)
            elif name in values:
                values[name] = np.take(values[name], indices, axis)
    return ExtendedData(values, data.row_size, data.fitted_sizes), copied


def _sort_log_densities(recording: Recording, blocks: Sequence[EventBlock]) -> Floats:
    columns = [block.compute_log_densities(recording.values) for block in blocks]
    log_densities = np.hstack([np.empty((len(recording.values), 0)), *columns])
    return np.sort(
        np.nan_to_num(log_densities, nan=_LOG_DENSITY_LIMIT).clip(-_LOG_DENSITY_LIMIT, _LOG_DENSITY_LIMIT)
    )


def _repeats_events(fitted: Recording, extended: Recording, is_by_site: bool) -> bool:
    """Return True if `extended` has each log density of `fitted` twice, or with `is_by_site` once for some sites."""

    def select_blocks(recording: Recording, statement: object) -> list[EventBlock]:
        return [block for block in recording.blocks if statement in (None, block.site.statement)]

    for statement in {block.site.statement for block in extended.blocks} if is_by_site else [None]:
        expected, actual = (
            _sort_log_densities(item, select_blocks(item, statement)) for item in (fitted, extended)
        )
        if not (is_by_site and expected.shape == actual.shape):
            expected = np.repeat(expected, 2, axis=1)
        if expected.shape != actual.shape or not np.allclose(actual, expected, _TOLERANCE, _TOLERANCE):
            return False
    return True


def _contains_events(fitted: Recording, extended: Recording) -> bool:
    """Return True if every log density of `fitted` is among those of `extended`."""
    for expected, actual in zip(
        *(_sort_log_densities(item, item.blocks) for item in (fitted, extended)), strict=True
    ):
        margins = _TOLERANCE * (1 + np.abs(expected))
        if (
            np.searchsorted(actual, expected - margins)
            == np.searchsorted(actual, expected + margins, "right")
        ).any():
            return False
    return True
