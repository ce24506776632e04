"""Simulation of an outcome whose rows have hand-written densities: mixtures, hurdles, inflated and ordinal models.

A row's distribution is taken to be point masses plus a weighted sum of built-in densities. Stan evaluates the row
with a value substituted for the outcome, which gives that value's mass, and with one density set to 1 and the others
to 0, which gives that density's weight. The masses must sum to 1 in every draw, and reproduce the observed rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bbstan.analysis.density_sites import RowLoop, SimulationError
from bbstan.model.prediction.families import Truncated
from bbstan.model.prediction.outcomes import Targets, substitute_elements
from bbstan.model.prediction.recorder import (
    EventBlock,
    Parameters,
    Recorder,
    Recording,
    RecordingError,
    count_positions,
)
from bbstan.numerics.arrays import Floats, Ints
from bbstan.transforms.prediction.recording import ROW_TOTAL

MASS_TOLERANCE = 1e-6
"""The largest error in a row's total probability, or in its log density."""
MAX_POINT_MASS_COUNT = 200
"""The most values of an integer outcome that are enumerated. Each costs one run of the program for every draw."""


@dataclass(frozen=True, eq=False)
class _Part:
    """A point mass at `value`, or else the densities in `blocks`, for some of the result's columns."""

    recording: Recording
    totals: EventBlock
    columns: Ints
    value: int | None = None
    events: EventBlock | None = None


_BoundPart = tuple[_Part, Callable[[Parameters], Floats], list[EventBlock]]
"""A part whose columns are the result's, a function that records it, and its totals and any density."""


def add_row_loop_data(recorder: Recorder, data: Any, name: str, component: int = 0) -> dict[str, Any]:
    """Return `data` with the variables that the recording of a `RowLoop` adds."""
    prefix, outcome = recorder.recording.prefix, np.asarray(data[name])
    numbers = np.arange(outcome.size, dtype=outcome.dtype).reshape(outcome.shape)
    return {**data, f"{prefix}component": component, f"{prefix}numbers": numbers}


class MixtureSimulator:
    """Predicts the `targets` of `base.data`. `parameters` are the few draws at which `base` was recorded."""

    def __init__(
        self, recorder: Recorder, base: Recording, parameters: Parameters, targets: Targets, row_loop: RowLoop
    ) -> None:
        self.recorder, self._base, self._parameters = recorder, base, parameters
        ((self._name, indices),) = targets.items()
        self._observed = np.ravel(base.data[self._name])
        self.column_count = len(indices)
        self._columns = np.full(self._observed.size, -1)
        self._columns[indices] = np.arange(len(indices))
        self._row_site = recorder.recording.sites[-1]
        self._further_parts: Iterator[_Part] = iter(())
        # Every element is decomposed, so that the fitted rows' observed values test the decomposition.
        if len(recorder.recording.sites) > 1:
            self._point_masses = list(row_loop.compared_values)
            parts = [*map(self._record_point_mass, self._point_masses), *self._record_components()]
        else:
            self._point_masses = []
            parts = self._enumerate_values()
        self._check_observed_rows(parts)
        self._parts = [bound for part in parts if (bound := self._bind_part(part))]
        self.value_count = sum(count_positions(blocks) for _, _, blocks in self._parts)

    def _create_error(self, cause: str) -> SimulationError:
        location = self.recorder.program.locate_node(self._row_site.statement)
        return SimulationError(
            f"{location}: the likelihood of {self._name} in this loop cannot be simulated, since {cause}. "
            "Simulate it in the program's generated quantities instead."
        )

    def _record_rows(self, value: Any, component: int) -> tuple[Recording, EventBlock, Ints]:
        """Return a recording with `value` for every element, its row totals, and their elements' indices."""
        data = substitute_elements(self._base.data, self._name, np.arange(self._observed.size), value)
        recording = self.recorder.record_events(
            add_row_loop_data(self.recorder, data, self._name, component), self._parameters
        )
        return recording, *self._get_totals(recording)

    def _get_totals(self, recording: Recording) -> tuple[EventBlock, Ints]:
        totals = next(block for block in recording.blocks if block.site.family == ROW_TOTAL)
        elements = totals.get_variates(recording.values)[0].astype(int)
        if len(np.unique(elements)) < len(elements):
            raise self._create_error("several iterations read the same element")
        return totals, elements

    def _record_point_mass(self, value: int) -> _Part:
        return _Part(*self._record_rows(value, 0), value=value)

    def _record_components(self) -> Iterator[_Part]:
        """Yield a part for each block of the densities that come first in their rows, then second, and so on."""
        regular_values = self._observed[~np.isin(self._observed, self._point_masses)]
        if not regular_values.size:
            raise self._create_error(f"every fitted value is one of {self._point_masses}")
        for component in range(1, MAX_POINT_MASS_COUNT):
            recording, totals, elements = self._record_rows(regular_values.min(), component)
            blocks = [block for block in recording.blocks if block is not totals]
            starts = np.sort(np.concatenate([[], *(block.positions[0].ravel() for block in blocks)]))
            row_ends = totals.positions[0]
            is_found = False
            for block in blocks:
                if block.positions[0].ndim > 1:
                    raise self._create_error("a component is multivariate")
                rows = np.searchsorted(row_ends, block.positions[0])
                row_starts = np.append(-1, row_ends)[rows]
                ordinals = (
                    1 + np.searchsorted(starts, block.positions[0]) - np.searchsorted(starts, row_starts)
                )
                if (mask := ordinals == component).any():
                    is_found = True
                    yield _Part(
                        recording,
                        totals.select_events(rows[mask]),
                        elements[rows[mask]],
                        events=block.select_events(mask),
                    )
            if not is_found:
                return

    def _enumerate_values(self) -> list[_Part]:
        """Return a point mass for each integer in the observed range."""
        if self._observed.dtype.kind != "i":
            raise self._create_error("it is not built from Stan's distributions")
        low, high = int(self._observed.min()), int(self._observed.max())
        if high - low >= MAX_POINT_MASS_COUNT:
            raise self._create_error(f"it is hand-written and has more than {MAX_POINT_MASS_COUNT} values")
        try:
            parts = [self._record_point_mass(value) for value in range(low, high + 1)]
        except RecordingError:
            raise self._create_error(f"Stan rejects a value from {low} to {high} in some row") from None
        self._further_parts = self._iter_further_values(low, high, parts)
        return parts

    def _iter_further_values(self, low: int, high: int, parts: Sequence[_Part]) -> Iterator[_Part]:
        """Yield the point masses below the observed range, down to 0, and then those above it."""
        total = sum(np.exp(part.totals.compute_log_densities(part.recording.values)) for part in parts)
        for values in (range(low - 1, -1, -1), range(high + 1, low + MAX_POINT_MASS_COUNT)):
            for value in values:
                try:
                    part = self._record_point_mass(value)
                except RecordingError:
                    break
                masses = np.exp(part.totals.compute_log_densities(part.recording.values))
                if not (total + masses < 1 + MASS_TOLERANCE).all():
                    break  # The program does not reject this value, but it is outside the support.
                total = total + masses
                yield part

    def _create_distribution(self, events: EventBlock, values: Floats) -> Any:
        """Return a component's distribution without the point masses, which must lie at the ends of its support."""
        lower = upper = None
        if 0 in self._point_masses and self._observed.min() >= 0:
            lower = 0
        if 1 in self._point_masses and self._observed.max() <= 1:
            upper = 1
        elif 1 in self._point_masses and self._observed.dtype.kind == "i":
            lower = 1
        return events.create_distribution(values, lower, upper)

    def _check_observed_rows(self, parts: Sequence[_Part]) -> None:
        totals, elements = self._get_totals(self._base)
        log_densities = np.full((len(self._base.values), self._observed.size), -np.inf)
        for part in parts:
            values, observed = part.recording.values, self._observed[part.columns]
            terms = part.totals.compute_log_densities(values)
            if part.events:
                values = values.copy()
                values[:, part.events.positions[0]] = observed
                terms = terms + part.events.compute_log_densities(values)
            is_covered = ~np.isin(observed, self._point_masses) if part.events else observed == part.value
            terms = np.where(is_covered, terms, -np.inf)
            log_densities[:, part.columns] = np.logaddexp(log_densities[:, part.columns], terms)
        expected = totals.compute_log_densities(self._base.values)
        if not np.allclose(log_densities[:, elements], expected, rtol=MASS_TOLERANCE, atol=MASS_TOLERANCE):
            raise self._create_error(
                "a row's density depends on other rows, or is not a weighted sum of point masses and "
                "Stan's distributions"
            )

    def _bind_part(self, part: _Part) -> _BoundPart | None:
        is_target = self._columns[part.columns] >= 0
        if not is_target.any():
            return None
        blocks = [block.select_events(is_target) for block in (part.totals, part.events) if block]
        evaluate, blocks = self.recorder.bind_blocks(part.recording, blocks)
        return (
            _Part(self._base, blocks[0], self._columns[part.columns[is_target]], part.value),
            evaluate,
            blocks,
        )

    def simulate(self, parameters: Parameters, generator: np.random.Generator | None) -> Floats:
        """Return draws of the targets, or with no `generator` their expected values. NaN marks one with no density."""
        shape = (len(parameters[""]), self.column_count)
        result, total, is_covered = np.zeros(shape), np.zeros(shape), np.zeros(self.column_count, dtype=bool)

        def iter_parts() -> Iterator[_BoundPart]:
            yield from self._parts
            while (total[:, is_covered] < 1 - MASS_TOLERANCE).any() and (
                part := next(self._further_parts, None)
            ):
                if bound := self._bind_part(part):
                    self._parts.append(bound)
                    yield bound

        for part, evaluate, (totals, *components) in iter_parts():
            values = evaluate(parameters)
            masses = np.exp(totals.compute_log_densities(values))
            outcomes: Any = part.value
            for events in components:
                distribution = self._create_distribution(events, values)
                masses = masses * (distribution.compute_mass() if isinstance(distribution, Truncated) else 1)
                if generator:
                    outcomes = self.recorder.draw_events(events, distribution, shape[0], generator)
                else:
                    outcomes = self.recorder.check_means(events, np.where(masses > 0, distribution.mean(), 0))
            total[:, part.columns] += masses
            is_covered[part.columns] = True
            if (
                generator
            ):  # Reservoir sampling: each part replaces the draw with its share of the mass so far.
                is_selected = generator.random(masses.shape) * total[:, part.columns] < masses
                result[:, part.columns] = np.where(is_selected, outcomes, result[:, part.columns])
            else:
                result[:, part.columns] += masses * outcomes
        if not (is_unit := np.abs(total[:, is_covered] - 1) < MASS_TOLERANCE).all():
            raise self._create_error(
                f"a row's probabilities sum to {total[:, is_covered][~is_unit][0]:.7g} and not to 1"
            )
        return np.where(is_covered, result, np.nan)
