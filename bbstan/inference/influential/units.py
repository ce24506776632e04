"""The units that a search can remove, with their names in the user's data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.analysis.refusals import format_names
from bbstan.analysis.terms.term import WeightGroup
from bbstan.errors import LimitExceededError, UnsupportedModelError
from bbstan.inference.influential.thresholds import THRESHOLDS
from bbstan.inference.jackknife.observations import Observations
from bbstan.model.marginal.model import MarginalModel
from bbstan.model.record import ModelRecord
from bbstan.model.weighted.design import Units
from bbstan.model.weighted.loading import get_analyzer
from bbstan.model.weighted.model import WeightedModel
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.results.diagnostics import Diagnostic, Severity
from bbstan.runtime.console import select_option_text


@dataclass(frozen=True, eq=False)
class RemovableUnits:
    """A partition of a model's observations into single ones, rows, groups or clusters."""

    noun: str
    unit_of_weight: Ints
    """For each weight, or for each observation if there are `counts`."""
    get_label: Callable[[int], Any]
    """From a unit's index to its row number from 1, or its label."""
    counts: Units | None = None
    """Set if a weight stands for several observations, which are removed one at a time."""

    def __len__(self) -> int:
        return int(self.unit_of_weight.max()) + 1

    def to_weights(self, removed: Bools) -> Floats:
        weights = np.where(removed[self.unit_of_weight], 0.0, 1.0)
        return weights if self.counts is None else self.counts.average_observations(weights)

    def sum_by_unit(self, values: Floats) -> Floats:
        if self.counts is not None:
            values = np.repeat(values / np.maximum(self.counts.counts, 1), self.counts.counts)
        return np.asarray(np.bincount(self.unit_of_weight, values), dtype=float)


def find_removable_units(
    observations: Observations, record: ModelRecord, cluster: Any, cluster_labels: list[Any] | None
) -> RemovableUnits:
    """Return the clusters if there are any, else the groups of a multilevel program, else the rows."""
    weighted = observations.weighted
    if isinstance(cluster, str) and (levels := record.encoding.levels.get(cluster)):
        cluster, cluster_labels = np.array(levels)[record.data[cluster] - 1], None
    if cluster is not None:
        design = weighted.create_design(cluster)
        labels = cluster_labels or observations.read_cluster_labels(design, cluster)
        if labels is None or design.clusters is None:
            raise UnsupportedModelError(
                "cluster separates the counts of one row. Give one label for each row."
            )
        return RemovableUnits("cluster", design.clusters, labels.__getitem__)
    if observations.marginal:
        return _find_groups(observations.marginal, record)
    return _find_rows(weighted, record)


def _list_row_numbers(record: ModelRecord, row_count: int) -> list[int]:
    """Return each row's number in the user's data, where the rows that `drop_missing` dropped are counted."""
    is_complete = record.complete_rows
    if is_complete is None or is_complete.sum() != row_count:
        return list(range(1, row_count + 1))
    return (np.flatnonzero(is_complete) + 1).tolist()


def _find_rows(weighted: WeightedModel, record: ModelRecord) -> RemovableUnits:
    analysis, units = weighted.analysis, weighted.units
    noun, labels = "row", list[Any]()
    if not isinstance(analysis, ProgramAnalysis):
        labels += _list_row_numbers(record, len(units))
    else:
        is_only_table = sum(not group.same_rows_as for group in analysis.groups) == 1
        for group in analysis.groups:
            if analysis.unit_maps.data:
                noun, group_labels = _label_traced_units(
                    analysis, record, len(analysis.weight_indices[group])
                )
            else:
                group_labels = _label_weights(analysis, record, group, is_only_table)
            trial_groups = next((term.groups for term in analysis.terms if group in term.groups), ())
            if len(trial_groups) == 2:
                result = "success" if group is trial_groups[0] else "failure"
                prefix = "row " if isinstance(group_labels[0], int) else ""
                group_labels = [f"{prefix}{label} ({result})" for label in group_labels]
            labels += group_labels
            noun = "observation" if group.shape else noun
    if (units.counts == 1).all():
        return RemovableUnits(noun, np.arange(len(units)), labels.__getitem__)
    if units.observation_count > THRESHOLDS.max_counted_observations:
        raise LimitExceededError(
            f"The counts of {record.name} stand for {units.observation_count:,} observations, and the search takes at "
            f'most {THRESHOLDS.max_counted_observations:,}. Give unit="row" (--unit row) to remove whole rows.'
        )
    weight_of_unit = np.repeat(np.arange(len(units)), units.counts)
    return RemovableUnits(
        "observation", np.arange(len(weight_of_unit)), lambda unit: labels[weight_of_unit[unit]], units
    )


def _label_weights(
    analysis: ProgramAnalysis, record: ModelRecord, group: WeightGroup, is_only_table: bool
) -> list[Any]:
    """Return row numbers for the only table of the data block, and otherwise the elements of the outcome."""
    name = _get_outcome_name(analysis, group)
    if group.shape:
        return [f"{name}[{row + 1}, {column + 1}]" for row, column in np.ndindex(group.shape)]
    numbers = _list_row_numbers(record, len(analysis.weight_indices[group]))
    if name in record.data and not np.ndim(record.data[name]):
        return [name] * len(numbers)
    if name in analysis.flow.sizes.by_column:
        return [f"{name}[, {number}]" for number in numbers]
    return numbers if is_only_table and name in record.data else [f"{name}[{number}]" for number in numbers]


def _get_outcome_name(analysis: ProgramAnalysis, group: WeightGroup) -> str:
    names = (name for term in analysis.terms if group in term.groups for name in term.outcomes)
    return next(names, min(group.count_variables | group.variables, default="row"))


def _label_traced_units(
    analysis: ProgramAnalysis, record: ModelRecord, unit_count: int
) -> tuple[str, list[Any]]:
    """Return the units' noun, and for each independent set of rows its rows in the longest table."""
    unit_of_row = max(analysis.unit_maps.row_units.values(), key=len, default=None)
    if unit_of_row is None:
        raise UnsupportedModelError(
            f"The independent units of {record.name} are not rows of its data, so a set of them cannot be named. "
            "Give the data in long format, with one row for each observation."
        )
    numbers = np.array(_list_row_numbers(record, len(unit_of_row)))
    order = np.argsort(unit_of_row, kind="stable")
    if np.array_equal(unit_of_row[order], np.arange(unit_count)):
        return "row", numbers[order].tolist()
    parts = np.split(numbers[order], np.searchsorted(unit_of_row[order], np.arange(unit_count)))
    return "group", list(map(_format_rows, parts[1:]))


def _format_rows(numbers: Ints) -> str:
    if len(numbers) > 2 and np.ptp(numbers) == len(numbers) - 1:
        return f"rows {numbers[0]}-{numbers[-1]}"
    return f"row{'s' if len(numbers) != 1 else ''} {' '.join(map(str, numbers))}"


def _find_groups(marginal: MarginalModel, record: ModelRecord) -> RemovableUnits:
    """Name each group by its index in the effects, or by the label of that index. One without effects has a row."""
    groups, group_of_row = np.arange(marginal.group_count), marginal.group_of_row
    labels = _label_effect_indices(marginal, record)
    if group_of_row is None:
        if not labels:
            raise UnsupportedModelError(
                f"The groups of {record.name} are neither rows nor indices of an effect, so a set of them cannot be "
                "named. Give effects=[] to search over rows."
            )
        return RemovableUnits("group", groups, lambda group: labels.get(group, "a group with no effect"))
    numbers = np.array(_list_row_numbers(record, len(group_of_row)))
    is_one_to_one = np.array_equal(np.sort(group_of_row), groups)
    if is_one_to_one and not any(isinstance(label, str) for label in labels.values()):
        return RemovableUnits("row", groups, numbers[np.argsort(group_of_row)].tolist().__getitem__)
    return RemovableUnits(
        "group", groups, lambda group: labels.get(group) or _format_rows(numbers[group_of_row == group])
    )


def _label_effect_indices(marginal: MarginalModel, record: ModelRecord) -> dict[int, Any]:
    """Return the groups' labels along the first axis of an effect that has one index for each of its groups."""
    sizes = get_analyzer(marginal.joint).split_terms().flow.sizes
    for declaration in marginal.joint.program.get_declarations("parameters"):
        if declaration.name not in marginal.effects or not marginal.integral.has_groups:
            continue
        for axis, size in enumerate(declaration.type_spec.shape):
            for row_group in marginal.integral.layout.groups:
                groups = row_group.columns.tolist()
                if sizes.get_key(size) in row_group.sizes and len(set(groups)) == len(groups):
                    names = dict(enumerate(record.labels.get(declaration.name, ()))).get(axis)
                    return dict(zip(groups, names or range(1, len(groups) + 1), strict=True))
    return {}


def describe_removal(weighted: WeightedModel, units: RemovableUnits) -> list[Diagnostic]:
    """Return a note for each way in which removing a unit differs from deleting a row of the data."""
    notes = {}
    if isinstance(weighted.model, MarginalModel) and units.noun == "group":
        notes["groups"] = (
            f"The units are the groups of {format_names(weighted.model.effects)}. "
            f"{select_option_text('effects=[]', '--effects none')} searches over rows."
        )
    if _has_lagged_outcome(weighted):
        notes["lagged_outcome"] = (
            "A removed row loses its own density, but its outcome still predicts other rows."
        )
    return [Diagnostic.from_text(f"influential.{code}", Severity.INFO, text) for code, text in notes.items()]


def _has_lagged_outcome(weighted: WeightedModel) -> bool:
    """Return True if a row's density reads the outcome of other rows, as in an autoregression."""
    analysis = weighted.analysis
    return isinstance(analysis, ProgramAnalysis) and any(
        ref.name in term.outcomes and (ref.axis, ref.path) != (term.rows.axis, term.rows.path)
        for term in analysis.terms
        if term.rows and term.rows.name and term.value.variates
        for ref in term.row_reads
    )
