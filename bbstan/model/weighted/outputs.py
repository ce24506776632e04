"""A program's outputs under given weights: its parameters, transformed parameters and generated quantities."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from bbstan.data.sources import FilteredData, open_data
from bbstan.data.table import DataTable
from bbstan.engines.protocol import InvalidProgramError, LoadedProgram, Outputs
from bbstan.model.stan import Model
from bbstan.model.weighted.density import MAX_BATCH_ELEMENTS
from bbstan.model.weighted.model import WeightedModel
from bbstan.numerics.arrays import Floats, Ints, get_column_variable
from bbstan.runtime.seeds import create_random_stream
from bbstan.transforms.outputs.layout import WeightLayout
from bbstan.transforms.outputs.program import DataRoles, OutputsProgram, weight_outputs

_VARIANT_NAME = "the weighted outputs"


class WeightRows(Protocol):
    """Numbered sets of weights that are generated on request, as by a weight scheme."""

    def get_rows(self, start: int, stop: int) -> Floats: ...


class OutputsUnderWeights(Protocol):
    follows_weights: bool
    """False if `at` ignores its weights."""
    notes: Sequence[str]
    """What a summary should say about the outputs."""
    unweightable: Mapping[str, str]
    """The variables that are NaN because they cannot be weighted, each with a sentence that gives the reason."""

    def compute_outputs(self, points: Floats, weights: Floats, seed: int) -> Outputs:
        """Return every column at each unconstrained point, under the same row of `weights`. NaN rows stay NaN."""


def compute_draw_outputs(
    outputs: OutputsUnderWeights, points: Floats, weights: WeightRows, seed: int
) -> Outputs:
    """Return the outputs at point b under the weights of draw b, generating the weights in batches."""
    if not outputs.follows_weights:
        return outputs.compute_outputs(points, np.empty((len(points), 0)), seed)
    batch_size = max(1, MAX_BATCH_ELEMENTS // weights.get_rows(0, 1).size)
    starts = range(0, len(points), batch_size)
    batches = []
    for start, batch_seed in zip(starts, _derive_seeds(seed, len(starts)), strict=True):
        stop = min(start + batch_size, len(points))
        batches.append(outputs.compute_outputs(points[start:stop], weights.get_rows(start, stop), batch_seed))
    return _stack_outputs(batches)


def _derive_seeds(seed: int, count: int) -> list[int]:
    return create_random_stream(seed).integers(2**31, size=count).tolist()


def _stack_outputs(batches: Sequence[Outputs]) -> Outputs:
    if len(batches) == 1:
        return batches[0]
    return Outputs(batches[0].columns, np.vstack([batch.values for batch in batches]))


class WeightedOutputs:
    """The outputs of a Stan program, with each reduction over the observations weighted.

    Parameters
    ----------
    model : Model
    layout : WeightLayout
        Which weight belongs to each observation.
    weight_variable : str, optional
        The program's declared vector of weights, which then holds its data times each draw's weights.
    """

    def __init__(self, model: Model, layout: WeightLayout, weight_variable: str | None = None) -> None:
        self.model = model
        self.follows_weights = False
        self.notes: Sequence[str] = []
        self.unweightable: Mapping[str, str] = {}
        self._loaded: LoadedProgram | None = None
        self._column_map: tuple[tuple[str, ...], Ints] | None = None
        if not model.program.has_derived_outputs:
            return
        self._program = program = weight_outputs(
            model.program, model.data, layout, weight_variable, partial(_select_table_columns, model)
        )
        failures = dict(program.failures)
        if program.source and (failure := self._load_and_validate(layout.width)):
            failures |= dict.fromkeys(program.weighted, failure)
        self.follows_weights = self._loaded is not None or program.inputs.requires_reload
        self.unweightable = {
            name: f"{name} is NaN, since it cannot be weighted: {cause}." for name, cause in failures.items()
        }
        self.notes = [*_format_notes(program, failures), *self.unweightable.values()]

    def _load_program(self, model: Model) -> LoadedProgram:
        assert self._program.source
        return model.load_variant(
            self._program.source.text, self._program.inputs.extra_data, name=_VARIANT_NAME
        )

    def _load_and_validate(self, weight_count: int) -> str | None:
        """Load the rewritten program if it matches the original at unit weights. Otherwise return the reason."""
        try:
            loaded = self._load_program(self.model)
        except InvalidProgramError:
            return "bbstan could not write its weighted form in Stan"
        point = np.random.default_rng(0).uniform(-0.5, 0.5, (1, self.model.dims))
        original = self.model.compute_outputs(point, 1)
        expected, actual = (
            original.values[0],
            self._run_program(loaded, point, np.ones((1, weight_count)), 1).values[0],
        )
        is_compared = _select_columns(original, self._program.deterministic) & np.isfinite(expected)
        if not np.allclose(actual[is_compared], expected[is_compared], rtol=1e-6, atol=1e-6):
            return "its weighted form does not match the original at unit weights"
        self._loaded = loaded
        return None

    def compute_outputs(self, points: Floats, weights: Floats, seed: int) -> Outputs:
        """Return every column at each unconstrained point, under the same row of `weights`. NaN rows stay NaN."""
        if self.follows_weights and self._program.inputs.requires_reload:
            draws = zip(points, weights, _derive_seeds(seed, len(points)), strict=True)
            table = _stack_outputs([self._reload_and_run(*draw) for draw in draws])
        elif self._loaded is not None:
            table = self._run_program(self._loaded, points, weights, seed)
        else:
            table = self.model.compute_outputs(points, seed)
        if self.unweightable:
            table.values[:, _select_columns(table, self.unweightable)] = np.nan
        return table

    def _reload_and_run(self, point: Floats, weights: Floats, seed: int) -> Outputs:
        """Compute one draw of a program whose fixed values read its declared weight variable."""
        name = self._program.inputs.weight_variable
        assert name
        values = weights * self.model.data[name]
        if np.asarray(self.model.data[name]).dtype.kind == "i":
            values = values.round()
        model = self.model.with_data(**{name: values})
        if self._loaded is None:
            return model.compute_outputs(point[None], seed)
        return self._run_program(self._load_program(model), point[None], weights[None], seed)

    def _run_program(self, loaded: LoadedProgram, points: Floats, weights: Floats, seed: int) -> Outputs:
        is_finite, extended = (
            np.isfinite(points).all(axis=1),
            self._program.inputs.extend_points(points, weights),
        )
        table = loaded.compute_outputs(extended if is_finite.all() else extended[is_finite], seed)
        columns, indices = self._column_map = self._column_map or _map_columns(self._program, table.columns)
        values = table.values.take(indices, axis=1)
        if not is_finite.all():
            values, finite_values = np.full((len(points), len(columns)), np.nan), values
            values[is_finite] = finite_values
        # Where Stan fails in a generated quantity the whole row is NaN, so restore the parameters.
        parameters = values[:, : len(self.model.bijector.columns)]
        if (has_failed := is_finite & np.isnan(parameters).any(axis=1)).any():
            parameters[has_failed] = self.model.bijector.forward(points[has_failed])
        return Outputs(columns, values)


def _select_table_columns(model: Model, names: Collection[str]) -> list[str]:
    """Return those of these data variables that came from a table. A matrix is built from several of its columns."""
    data = model.original_data.data if isinstance(model.original_data, FilteredData) else model.original_data
    source = open_data(data, list(model.data))
    if not isinstance(source, DataTable):
        return []
    return [name for name in names if np.ndim(model.data[name]) > 1 or source.find_column(name) is not None]


def _select_columns(table: Outputs, variable_names: Collection[str]) -> np.ndarray:
    """Return a mask of the columns that belong to these variables."""
    return np.isin([get_column_variable(column) for column in table.columns], list(variable_names))


def _map_columns(program: OutputsProgram, all_columns: Sequence[str]) -> tuple[tuple[str, ...], Ints]:
    """Return the user's columns, and the index of each one's value among the rewritten program's `all_columns`."""
    columns = tuple(column for column in all_columns if not column.startswith(program.inputs.prefix))
    indices = {column: index for index, column in enumerate(all_columns)}
    return columns, np.array(
        [
            indices[program.weighted_counts.get(name, name) + column.removeprefix(name)]
            for name, column in zip(map(get_column_variable, columns), columns, strict=True)
        ],
        dtype=np.intp,
    )


def _format_notes(program: OutputsProgram, failures: Collection[str]) -> list[str]:
    notes = []
    if weighted := [name for name in program.weighted if name not in failures]:
        notes.append(f"Computed under each draw's weights: {', '.join(weighted)}.")
    names_by_roles: dict[DataRoles, list[str]] = {}
    for name, roles in program.data_roles.items():
        if name not in failures and any(roles):
            names_by_roles.setdefault(roles, []).append(name)
    for (resampled, fixed), names in names_by_roles.items():
        notes.append(
            f"Data in {', '.join(names)}: resampled {', '.join(resampled) or 'none'}; "
            f"fixed {', '.join(fixed) or 'none'}."
        )
    notes += [
        f"{name} is taken for {meaning}, so it follows the weights as a divisor. A constant must be declared real."
        for name, meaning in program.assumed_counts.items()
    ]
    if program.normalised_shares:
        notes.append(
            f"These shares sum to 1, and are rescaled to do so in every draw: {', '.join(program.normalised_shares)}."
        )
    if simulated := [name for name in program.simulated if name not in failures]:
        notes.append(
            f"The spread of {', '.join(simulated)} is approximate: each simulated row has one random value, "
            "whatever its weight. For such predictive checks, prefer sample or laplace."
        )
    if program.fixed_summaries:
        notes.append(
            f"These summaries of the rows stay fixed at their full-data values: "
            f"{', '.join(program.fixed_summaries)}. To let one vary, compute it again in generated quantities."
        )
    if program.back_transforms:
        notes.append(
            f"Where they undo the model's centring or scaling, these keep their full-data values: "
            f"{', '.join(program.back_transforms)}."
        )
    return notes


def create_weighted_outputs(weighted: WeightedModel) -> WeightedOutputs:
    """Return the outputs of a model that has one weight per observation."""
    return WeightedOutputs(weighted.model, weighted.layout, weighted.weight_variable)
