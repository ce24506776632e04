"""Simulation of outcomes whose elements each have one built-in density, perhaps after a transformation.

Which element an event belongs to, and how it was transformed, is found by substituting known values for the outcome.
So any indexing and any copying through transformed data is covered.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bbstan.model.prediction.families import compute_normal_quadrature
from bbstan.model.prediction.recorder import (
    EventBlock,
    Parameters,
    Recorder,
    Recording,
    RecordingError,
    count_positions,
    find_changed_values,
)
from bbstan.numerics.arrays import Floats, Ints

Targets = Mapping[str, Ints]
"""For each outcome, the row-major indices of the elements to predict, in the order of the result's columns."""

DEPENDENCE_ADVICE = "Simulate a series, or a Gaussian process, in the program's generated quantities."
_GRID_TOLERANCE = 1e-3
"""How far a recovered value may lie from the substituted one, in steps of the grid."""


class _Link(NamedTuple):
    """A variate is `slope * forward(outcome) + intercept`."""

    forward: Callable[[Any], Any]
    inverse: Callable[[Any], Any]


_IDENTITY = _Link(np.positive, np.positive)
_LINKS = (
    _IDENTITY,
    _Link(np.log, np.exp),
    _Link(np.log1p, np.expm1),
    _Link(np.sqrt, np.square),
    _Link(special.logit, special.expit),
)


@dataclass(frozen=True)
class _Transform:
    """The map from an outcome to a variate, given the variate at the outcome's `low` and `high` values."""

    link: _Link
    low: float
    high: float

    def invert(self, variates: Any, at_low: Floats, at_high: Floats) -> Floats:
        start, stop = self.link.forward(self.low), self.link.forward(self.high)
        return self.link.inverse(start + (variates - at_low) / (at_high - at_low) * (stop - start))


@dataclass(frozen=True, eq=False)
class _TargetBlock:
    events: EventBlock
    columns: Ints
    """The result's column for each element of each variate."""
    transform: _Transform | None


def substitute_elements(data: Mapping[str, Any], name: str, indices: Ints, values: Any) -> dict[str, Any]:
    array = np.array(data[name])
    array.reshape(-1)[indices] = values
    return {**data, name: array if array.ndim else array.item()}


class DirectSimulator:
    """Predicts the `targets` of `base.data`. `parameters` are the few draws at which `base` was recorded."""

    def __init__(self, recorder: Recorder, base: Recording, parameters: Parameters, targets: Targets) -> None:
        self.recorder, self._base, self._parameters = recorder, base, parameters
        self.column_count = sum(map(len, targets.values()))
        self._columns = np.full(base.values.shape[1], -1)
        """For each recorded value that is a variate of a target, the target's column."""
        self._transforms: dict[EventBlock, _Transform] = {}
        self._end_data = [dict(base.data), dict(base.data)]
        changed_arguments = [np.zeros(len(block), dtype=bool) for block in base.blocks]
        offset = 0
        for name, indices in targets.items():
            for values in self._locate_targets(name, indices, offset):
                for block, mask in zip(base.blocks, changed_arguments, strict=True):
                    mask |= block.find_changed_arguments(base.values, values)
            offset += len(indices)
        self.blocks = self._select_blocks(changed_arguments, " and ".join(targets))
        events = [block.events for block in self.blocks]
        self.value_count = count_positions(events)
        # A transformed outcome is recorded at both ends of its grid, since the map may depend on the parameters.
        recordings = [replace(base, data=data) for data in self._end_data] if self._transforms else [base]
        bound = [recorder.bind_blocks(recording, events) for recording in recordings]
        self._evaluators = [evaluate for evaluate, _ in bound]
        self.blocks = [
            replace(block, events=item) for block, item in zip(self.blocks, bound[0][1], strict=True)
        ]

    def _locate_targets(self, name: str, indices: Ints, offset: int) -> list[Floats]:
        """Set the columns and transforms of one outcome's variates. Return the recordings of substituted values."""
        observed = np.asarray(self._base.data[name])
        low, high = observed[np.isfinite(observed)].min(), observed[np.isfinite(observed)].max()
        if observed.dtype.kind == "i":
            grid = low + np.arange(len(indices) + 2)
        else:
            grid = np.linspace(low, high if high > low else low + abs(low) / 1000 + 1e-3, len(indices) + 2)
        at_low, at_high, at_grid = (
            self._record_values(name, indices, item) for item in (grid[0], grid[-1], grid[1:-1])
        )
        is_target = find_changed_values(at_low, at_high) | find_changed_values(at_low, at_grid)
        for block in self._base.blocks:
            positions = block.positions[0][is_target[block.positions[0]]]
            if not positions.size:
                continue
            for link in _LINKS:
                transform = _Transform(link, float(grid[0]), float(grid[-1]))
                recovered = transform.invert(
                    at_grid[:, positions], at_low[:, positions], at_high[:, positions]
                )
                steps = (recovered - grid[0]) / (grid[1] - grid[0])
                numbers = np.nan_to_num(steps[0]).round().clip(1, len(indices)).astype(int)
                if (np.abs(steps - numbers) < _GRID_TOLERANCE).all():
                    break
            else:
                cause = (
                    "has a variate that is not a linear, log, square-root or logit function of one "
                    f"element of {name}"
                )
                raise self.recorder.create_error(block.site, cause)
            if (self._columns[positions] >= 0).any() or block in self._transforms:
                raise self.recorder.create_error(block.site, "has a variate that transforms several outcomes")
            self._columns[positions] = offset + numbers - 1
            if (at_grid[:, positions] != grid[numbers]).any():
                self._transforms[block] = transform
        ends = zip(self._end_data, (grid[0], grid[-1]), strict=True)
        self._end_data = [substitute_elements(data, name, indices, end) for data, end in ends]
        return [at_low, at_high, at_grid]

    def _record_values(self, name: str, indices: Ints, values: Any) -> Floats:
        try:
            recording = self.recorder.record_events(
                substitute_elements(self._base.data, name, indices, values), self._parameters
            )
            if np.array_equal(recording.layout, self._base.layout):
                return recording.values
        except RecordingError:
            pass
        raise self.recorder.create_error(
            self._base.blocks[0].site, f"selects its rows or its arguments by the value of {name}"
        )

    def _select_blocks(self, changed_arguments: list[Any], name: str) -> list[_TargetBlock]:
        blocks, counts = [], np.zeros(self.column_count, dtype=int)
        for block, is_dependent in zip(self._base.blocks, changed_arguments, strict=True):
            columns = self._columns[block.positions[0]]
            is_target = (columns >= 0).reshape(len(block), -1)
            if is_dependent.any():
                cause = f"has arguments that depend on {name} itself"
                raise self.recorder.create_error(block.site, cause, DEPENDENCE_ADVICE)
            if (is_target.any(axis=1) != is_target.all(axis=1)).any():
                raise self.recorder.create_error(block.site, "is a joint density of new and fitted values")
            columns = columns[is_target[:, 0]]
            np.add.at(counts, columns, 1)
            if counts.max() > 1:
                raise self.recorder.create_error(block.site, f"gives an element of {name} a second density")
            if columns.size:
                blocks.append(
                    _TargetBlock(block.select_events(is_target[:, 0]), columns, self._transforms.get(block))
                )
        if not blocks:
            raise self.recorder.create_error(
                self.recorder.recording.sites[0], f"does not run for these elements of {name}"
            )
        return blocks

    def simulate(self, parameters: Parameters, generator: np.random.Generator | None) -> Floats:
        """Return draws of the targets, or with no `generator` their expected values. NaN marks one with no density."""
        recordings = [evaluate(parameters) for evaluate in self._evaluators]
        result = np.full((len(recordings[0]), self.column_count), np.nan)
        for block in self.blocks:
            events, distribution = block.events, block.events.create_distribution(recordings[0])
            ends = [events.get_variates(values) for values in recordings]
            if generator:
                draws = self.recorder.draw_events(events, distribution, len(result), generator)
                result[:, block.columns] = block.transform.invert(draws, *ends) if block.transform else draws
            else:
                result[:, block.columns] = self.recorder.check_means(
                    events, self._compute_means(block, distribution, ends)
                )
        return result

    def _compute_means(self, block: _TargetBlock, distribution: Any, ends: list[Floats]) -> Any:
        site, transform, means = block.events.site, block.transform, distribution.mean()
        if transform is None or transform.link is _IDENTITY:
            return transform.invert(means, *ends) if transform else means
        if site.family not in ("normal", "std_normal") or site.has_lower or site.has_upper:
            cause = "is a density of a nonlinear function of the outcome, whose own expected value may be infinite"
            raise self.recorder.create_error(site, cause, "Draw outcomes instead, and summarise those.")
        sds = distribution.std()
        nodes, weights = compute_normal_quadrature()
        return sum(
            weight * transform.invert(means + sds * node, *ends)
            for node, weight in zip(nodes, weights, strict=True)
        )
