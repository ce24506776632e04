"""A model with draws of its parameters, and the recording of its densities under any data."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from bbstan.analysis.density_sites import DensitySite, RowLoop, SiteFinder
from bbstan.analysis.observations.outcomes import ObservationSpec
from bbstan.data.new_rows import ExtendedData
from bbstan.errors import ArgumentError, WeightingError
from bbstan.frontend import Program, get_data_variables
from bbstan.frontend.printer import format_expression
from bbstan.model.prediction.mixtures import add_row_loop_data
from bbstan.model.prediction.recorder import Parameters, Recorder, Recording
from bbstan.model.stan import Model
from bbstan.model.weighted.loading import get_analyzer
from bbstan.numerics.arrays import Floats, Ints, split_into_variables
from bbstan.transforms.prediction.recording import build_recording_program

_CHECK_DRAW_COUNT = 3


@dataclass(frozen=True, eq=False)
class Density:
    """The sites that one recording program covers: those of a likelihood, or of all new effects."""

    sites: Sequence[DensitySite]
    outcomes: tuple[str, ...] = ()
    row_loop: RowLoop | None = None


class FittedModel:
    """`program` is equivalent to the model's. The columns of `values` are the parameters: NaN in a failed draw."""

    def __init__(self, model: Model, program: Program, values: Floats) -> None:
        self.values, self.usable_rows = values, np.flatnonzero(np.isfinite(values).all(axis=1))
        if not self.usable_rows.size:
            raise ArgumentError("Every draw of this fit has failed, so there is nothing to predict from.")
        indices = split_into_variables(model.bijector.columns, np.arange(values.shape[1], dtype=float))
        self._indices = {name: array.astype(int) for name, array in indices.items() if array.dtype == float}
        spaced = np.linspace(0, len(self.usable_rows) - 1, _CHECK_DRAW_COUNT).astype(int)
        self.check_rows = self.usable_rows[spaced]
        self.check_parameters = self.get_parameters(self.check_rows)
        """The few draws at which the program's structure is probed and checked."""
        if program is not model.program:
            model = model.copy_without_caches()
            model.program = program
        self.model, self.program, analyzer = model, program, get_analyzer(model)
        try:
            analysis = analyzer.find_observations(ObservationSpec(unit="row", refuses_ambiguity=False))
        except WeightingError:  # A likelihood need not be a sum over rows to be simulated.
            analysis = analyzer.split_terms()
        self.finder = SiteFinder(analysis)
        self.variables = {variable.name: variable for variable in get_data_variables(program)}
        self.originals: dict[Density, Recording] = {}
        """The recordings of the fitted data so far."""
        self._engines: dict[Density, str | None] = {}

    def get_parameters(self, rows: Ints) -> Parameters:
        values = self.values[rows]
        return {"": values[:, :0]} | {name: values[:, indices] for name, indices in self._indices.items()}

    def list_sizes(self, outcomes: Collection[str]) -> list[str]:
        """Return the data variables that are sizes of these outcomes."""
        sizes = (size.text for name in outcomes for size in self.variables[name].shape)
        return [size for size in dict.fromkeys(sizes) if size in self.variables]

    def find_axes(self, size: str) -> dict[str, list[int]]:
        """Return the axes of length `size` of each data variable and parameter."""
        return {
            item.name: [
                axis for axis, length in enumerate(item.type_spec.shape) if format_expression(length) == size
            ]
            for item in self.program.get_declarations("data", "parameters")
        }

    def create_recorder(self, density: Density, extended: ExtendedData | None = None) -> Recorder:
        sizes = {}
        if extended:
            sizes = {name: (size, extended.values[name]) for name, size in extended.fitted_sizes.items()}
        recording = build_recording_program(self.program, density.sites, density.row_loop, sizes)
        return Recorder(self.program, recording, self.model.seed, self._engines.get(density))

    def record_density(
        self, density: Density, extended: ExtendedData | None, parameters: Parameters
    ) -> tuple[Recorder, Recording]:
        """Record the extended data, or with None the fitted data under the program's unmodified summaries."""
        recorder = self.create_recorder(density, extended)
        data = extended.values if extended else self.model.data
        if density.row_loop:
            data = add_row_loop_data(recorder, data, density.outcomes[0])
        recording = recorder.record_events(data, parameters)
        self._engines[density] = recorder.engine
        if extended is None:
            self.originals[density] = recording
        return recorder, recording
