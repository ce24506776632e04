"""Running a recording program, and splitting its flat output into the operands of each event.

An event is one value of a univariate density's variate, or one vector of a multivariate density's.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bbstan.analysis.density_sites import SimulationError
from bbstan.engines.loading import DEFAULT_ENGINE, load_or_fall_back
from bbstan.engines.protocol import LoadedProgram
from bbstan.errors import DataError, EngineError
from bbstan.frontend import Program
from bbstan.frontend.signatures import get_argument_ranks
from bbstan.model.bijector import Bijector
from bbstan.model.prediction.families import FAMILIES, Truncated, compute_log_density
from bbstan.numerics.arrays import Floats, Ints
from bbstan.transforms.prediction.recording import LAYOUT_WIDTH, ROW_TOTAL, RecordedSite, RecordingProgram

Parameters = Mapping[str, Floats]
"""Each parameter's values, in the shape (draws, *declared shape). The key "" has no values, but counts the draws."""

_OPERAND_RANKS = {
    "multinomial": (1, 1),
    "multinomial_logit": (1, 1),
    "categorical_logit_glm": (0, 1, 1),
    ROW_TOTAL: (0, 0),
}
"""Where the operands of one event differ from those of `get_argument_ranks`."""
_UNWRITTEN = -1.2345e300
"""The initial value of the buffers. No output may keep it."""


class RecordingError(DataError):
    """Stan cannot run a recording program with these data and parameters."""


@dataclass(frozen=True, eq=False)
class EventBlock:
    """Events of one site whose operands have the same shapes."""

    site: RecordedSite
    positions: Sequence[Ints]
    """For each operand, the indices of its elements in the recorded values. The first axis is the events."""

    def __len__(self) -> int:
        return len(self.positions[0])

    def select_events(self, selection: Any) -> "EventBlock":
        return replace(self, positions=[indices[selection] for indices in self.positions])

    def get_variates(self, values: Floats) -> Floats:
        return values[:, self.positions[0]]

    def find_changed_arguments(self, values: Floats, other_values: Floats) -> Any:
        """Return a mask of the events whose arguments or bounds differ between two recordings with this layout."""
        is_changed = find_changed_values(values, other_values)
        masks = [is_changed[indices].reshape(len(self), -1).any(axis=1) for indices in self.positions[1:]]
        return np.any([np.zeros(len(self), dtype=bool), *masks], axis=0)

    def create_distribution(self, values: Floats, lower: Any = None, upper: Any = None) -> Any:
        """Return the events' distribution for each draw, truncated by the site's bounds and by any given here."""
        arguments = [values[:, indices] for indices in self.positions[1:]]
        if self.site.has_upper:
            upper = np.minimum(arguments.pop(), np.inf if upper is None else upper)
        if self.site.has_lower:
            lower = np.maximum(arguments.pop(), -np.inf if lower is None else lower)
        if self.site.family.startswith("multinomial"):
            arguments.append(self.get_variates(values).sum(axis=-1))
        distribution = FAMILIES[self.site.family](*arguments)
        if (lower is None and upper is None) or not hasattr(distribution, "cdf"):
            return distribution
        return Truncated(
            distribution, -np.inf if lower is None else lower, np.inf if upper is None else upper
        )

    def compute_log_densities(self, values: Floats) -> Floats:
        """Return the log density of each event's variate, before any truncation. For a row's total, the total."""
        if self.site.family == ROW_TOTAL:
            return values[:, self.positions[1]]
        distribution = self.create_distribution(values)
        return compute_log_density(getattr(distribution, "base", distribution), self.get_variates(values))


def find_changed_values(values: Floats, other_values: Floats) -> Any:
    """Return a mask of the columns that differ, in any draw, by more than rounding error."""
    return ~np.isclose(values, other_values, rtol=1e-12, atol=0, equal_nan=True).all(axis=0)


@dataclass(frozen=True, eq=False)
class Recording:
    """All that a recording program outputs for a few draws."""

    data: Mapping[str, Any]
    layout: Ints
    values: Floats
    blocks: Sequence[EventBlock]


class Recorder:
    """Runs `recording`, a variant of `program`. As with a bijector, the embedded engine runs it wherever it can."""

    def __init__(
        self, program: Program, recording: RecordingProgram, seed: int | None, engine: str | None = None
    ) -> None:
        self.program, self.recording, self._seed = program, recording, seed
        self.engine = engine
        self._capacities = (0, 0)
        for site in recording.sites:
            if site.family not in (*FAMILIES, ROW_TOTAL):
                raise self.create_error(
                    site, f"has the distribution {site.family}, for which there is no sampler"
                )

    def create_error(self, site: RecordedSite, cause: str, *advice: str) -> SimulationError:
        return SimulationError.from_node(self.program, site.statement, cause, *advice)

    def _load_program(
        self, data: Mapping[str, Any], capacities: tuple[int, int], selection: Ints
    ) -> LoadedProgram:
        source, prefix = self.recording.source, self.recording.prefix
        added: dict[str, Any] = dict(zip(("capacity", "layout_capacity"), capacities, strict=True))
        added |= {"selection_size": len(selection), "selection": selection + 1}
        data = {**data, **self.recording.size_data, **{prefix + name: value for name, value in added.items()}}
        try:
            # Once an engine has run the program, an error is due to substituted data, and a compile would not help.
            loaded = load_or_fall_back(
                source,
                data,
                self.engine or DEFAULT_ENGINE,
                requested=self.engine,
                transform=Bijector(source, data, seed=self._seed),
                seed=self._seed,
            )
        except DataError as error:
            raise RecordingError(str(error)) from None
        except EngineError as error:
            raise RecordingError(f"Stan stopped: {error.__context__ or error}.") from None
        return loaded

    def _compute_outputs(self, loaded: LoadedProgram, parameters: Parameters) -> Floats:
        draw_count = len(parameters[""])
        columns = []
        for declaration in self.recording.parameters:
            if (values := parameters.get(declaration.name)) is not None:
                # A point has the elements of an array in row-major order, and those of a matrix in column-major.
                values = values.swapaxes(-1, -2) if declaration.type_spec.type.base == "matrix" else values
                columns.append(values.reshape(draw_count, -1))
        points = np.hstack([*columns, np.full((draw_count, 1), _UNWRITTEN)])
        if points.shape[1] != loaded.dims:
            raise RecordingError("The new rows change the size of a parameter through transformed data.")
        outputs = loaded.compute_outputs(points, 1)
        if outputs.failure:
            raise RecordingError(f"Stan cannot compute the arguments of the densities: {outputs.failure}.")
        return outputs.values[:, loaded.dims :]

    def record_events(self, data: Mapping[str, Any], parameters: Parameters) -> Recording:
        """Record every event."""
        for _ in range(2):  # The first run may only count.
            loaded = self._load_program(data, self._capacities, np.empty(0, dtype=int))
            outputs = self._compute_outputs(loaded, parameters)
            capacities, self._capacities = self._capacities, (int(outputs[0, 0]), int(outputs[0, 1]))
            if capacities == self._capacities:
                break
        self.engine = loaded.engine.name
        self._check_written(outputs)
        headers, values = np.split(outputs, [2 + capacities[1]], axis=1)
        if (headers != headers[0]).any():
            raise self.create_error(self.recording.sites[0], "runs under a condition on the parameters")
        layout = headers[0, 2:].astype(int).reshape(-1, LAYOUT_WIDTH)
        return Recording(data, layout, values, self._split_blocks(layout))

    def _split_blocks(self, layout: Ints) -> list[EventBlock]:
        lengths = layout[:, 2:]
        starts = (np.cumsum(lengths) - lengths.ravel()).reshape(lengths.shape)
        blocks = []
        kinds, kind_indices = np.unique(layout, axis=0, return_inverse=True)
        for kind_index, (site_index, event_count, *operand_lengths) in enumerate(kinds.tolist()):
            site = self.recording.sites[site_index]
            bound_count = site.has_lower + site.has_upper
            ranks = _OPERAND_RANKS.get(site.family) or get_argument_ranks(
                site.family, len(site.operands) - bound_count
            )
            assert ranks
            if not operand_lengths[0]:
                continue
            event_count = event_count if ranks[0] else operand_lengths[0]
            positions = []
            for index, (operand, rank) in enumerate(
                zip(site.operands, (*ranks, *[0] * bound_count), strict=True)
            ):
                is_vectorized = operand.type.rank > rank
                width, remainder = divmod(operand_lengths[index], event_count if is_vectorized else 1)
                if remainder or (not rank and width != 1):
                    raise self.create_error(site, "gives one value several densities")
                offsets = np.arange(event_count)[:, None] * width * is_vectorized + np.arange(width)
                indices = starts[kind_indices.ravel() == kind_index, index, None, None] + offsets
                positions.append(indices.reshape(-1, *[math.isqrt(width) if rank == 2 else width] * rank))
            blocks.append(EventBlock(site, positions))
        return blocks

    def bind_blocks(
        self, recording: Recording, blocks: Sequence[EventBlock]
    ) -> tuple[Callable[[Parameters], Floats], list[EventBlock]]:
        """Return a function that outputs only the values of `blocks`, and the blocks with indices into those."""
        selection = np.unique(
            np.concatenate([indices.ravel() for block in blocks for indices in block.positions])
        )
        loaded = self._load_program(recording.data, (recording.values.shape[1], 0), selection)
        blocks = [
            replace(block, positions=[np.searchsorted(selection, indices) for indices in block.positions])
            for block in blocks
        ]
        return lambda parameters: self._check_written(self._compute_outputs(loaded, parameters))[
            :, 2:
        ], blocks

    def _check_written(self, outputs: Floats) -> Floats:
        if (outputs[0] == _UNWRITTEN).any():
            raise self.create_error(self.recording.sites[0], "has arguments that the engine failed to output")
        return outputs

    def draw_events(
        self, block: EventBlock, distribution: Any, draw_count: int, generator: np.random.Generator
    ) -> Floats:
        """Draw each event once for each draw of the parameters."""
        try:
            draws = distribution.rvs(size=(draw_count, *block.positions[0].shape), random_state=generator)
        except ValueError:  # SciPy's and NumPy's error for an argument outside its domain
            draws = np.array(np.nan)
        if np.isnan(draws).any():
            raise self.create_domain_error(block)
        return np.asarray(draws, dtype=float)

    def create_domain_error(self, block: EventBlock) -> SimulationError:
        cause = "has an argument outside its domain in some draws, such as a negative scale or a probability above 1"
        return self.create_error(
            block.site, cause, "Check the new rows for values far outside the fitted range."
        )

    def check_means(self, block: EventBlock, means: Any) -> Floats:
        if not np.isfinite(means).all():
            cause = "has no finite expected value in some draws, or an argument outside its domain"
            raise self.create_error(
                block.site, cause, "Draw outcomes instead, and summarise them by their median."
            )
        return np.asarray(means, dtype=float)


def count_positions(blocks: Sequence[EventBlock]) -> int:
    """Return the number of values that the operands of `blocks` take for one draw."""
    return sum(indices.size for block in blocks for indices in block.positions)
