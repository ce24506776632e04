"""The units of cross-validation: the sets of observations that are left out at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bbstan.analysis.outcome_density import find_group_outcomes
from bbstan.analysis.refusals import format_names
from bbstan.data import read_column
from bbstan.errors import ArgumentError
from bbstan.inference.model_comparison.posterior import Posterior
from bbstan.model.marginal.effects import build_marginal_model
from bbstan.model.marginal.errors import NotIntegrableError
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats, Ints
from bbstan.runtime.console import select_option_text
from bbstan.runtime.formatting import join_with_and


@dataclass(frozen=True)
class Partition:
    """Assigns each item, such as an observation, to a unit. No unit is empty."""

    unit_of_item: Ints

    @cached_property
    def sizes(self) -> Ints:
        return np.bincount(self.unit_of_item)

    @cached_property
    def _order(self) -> Ints:
        return np.argsort(self.unit_of_item, kind="stable")

    def sum_by_unit(self, values: Floats) -> Floats:
        """Reduce the last axis of `values` from items to units."""
        ordered = values[..., self._order]
        if len(self.sizes) == len(self.unit_of_item):
            return ordered
        return np.add.reduceat(ordered, np.cumsum(self.sizes) - self.sizes, axis=-1)


@dataclass(frozen=True)
class CrossValidationUnits(Partition):
    kind: str
    """row, group or cluster."""
    labels: Sequence[Any]
    variable: str | None = None
    """The variable or column that defines groups or clusters, if it is known."""

    def __len__(self) -> int:
        return len(self.labels)

    def format_units(self, indices: Sequence[int]) -> str:
        """Return a phrase such as "rows 3 and 7"."""
        labels = [str(self.labels[index]) for index in indices]
        return f"{self.kind}{'s' * (len(labels) > 1)} {join_with_and(labels)}"


def is_nested(inner: Ints, outer: Ints) -> bool:
    """Return True if items with the same label in `inner` also have the same label in `outer`."""
    return len(np.unique(np.column_stack([inner, outer]), axis=0)) == len(np.unique(inner))


def create_row_units(posterior: Posterior) -> CrossValidationUnits:
    """Label rows by their number in the user's data, from 1, or as `y[3]` if there are several samples."""
    analysis, indices = posterior.analysis, posterior.density.weight_indices
    labels: list[Any]
    if analysis and (len(analysis.groups) > 1 or analysis.groups[0].shape):
        labels = [""] * analysis.weight_count
        for group, names in find_group_outcomes(analysis).items():
            name, weights = "+".join(sorted(names or group.count_variables)), analysis.weight_indices[group]
            for weight, position in zip(weights, np.ndindex(group.shape or len(weights)), strict=True):
                labels[weight] = f"{name}[{','.join(str(index + 1) for index in position)}]"
    else:
        row_count, mask = _count_rows(posterior), posterior.fit.record.complete_rows
        is_filtered = mask is not None and mask.sum() == row_count
        labels = (1 + (np.flatnonzero(np.asarray(mask)) if is_filtered else np.arange(row_count))).tolist()
    return CrossValidationUnits(np.arange(len(indices)), "row", [labels[index] for index in indices])


def create_cluster_units(posteriors: Sequence[Posterior], cluster: Any) -> CrossValidationUnits:
    """Return the clusters for labels, or for the name of a variable or column in the data of any model."""
    if not isinstance(cluster, str):
        labels = np.asarray(read_column({"cluster": cluster}, "cluster"))
        return _create_labelled_units("cluster", _select_observations(posteriors[0], labels))
    found = [
        _create_labelled_units("cluster", _select_observations(posterior, column), posterior.model, cluster)
        for posterior in posteriors
        if (column := _find_column(posterior.model, cluster)) is not None
    ]
    if not found:
        advice = select_option_text(
            f"Pass the labels themselves, as in cluster=table[{cluster!r}].", "Name the table with --data."
        )
        raise ArgumentError(
            f"cluster is {cluster!r}, but no model's data have a variable or column of that name. A fit keeps only "
            f"the variables of its data block. {advice}"
        )
    first = found[0].unit_of_item
    if not all(is_nested(first, other.unit_of_item) and len(other) == len(found[0]) for other in found):
        raise ArgumentError(
            f"cluster is {cluster!r}, which divides the rows differently in different models' data. Pass the labels "
            "themselves."
        )
    return found[0]


def create_group_units(posteriors: Sequence[Posterior]) -> CrossValidationUnits:
    """Return the independent groups of the models' effects. Where the models differ, return the outermost."""
    advice = (
        f"Name what to leave out with {select_option_text('cluster=', '--cluster')}: an index variable of the "
        "data block, or a label for each row."
    )
    groupings = []
    for posterior in posteriors:
        try:
            marginal = build_marginal_model(posterior.model, posterior.options)
        except NotIntegrableError as error:
            raise ArgumentError(
                f"The groups of {posterior.name!r} are not known, since its effects {format_names(error.effects)} "
                f"cannot all be integrated out, as when they are crossed. {advice}"
            ) from None
        if marginal and marginal.integral.has_groups and posterior.analysis:
            if marginal.group_of_row is None:
                raise ArgumentError(
                    f"The groups of {posterior.name!r} do not consist of whole rows. {advice}"
                )
            groupings.append((marginal.group_of_row[posterior.density.weight_indices], posterior))
    if not groupings:
        raise ArgumentError(f"No model has group effects, so there are no groups to leave out. {advice}")
    groups, posterior = min(groupings, key=lambda grouping: len(np.unique(grouping[0])))
    if not all(is_nested(other_groups, groups) for other_groups, _ in groupings):
        raise ArgumentError(f"The models' effects divide the rows into different groups. {advice}")
    for name, values in posterior.model.data.items():
        if np.shape(values) == (_count_rows(posterior),) and values.dtype.kind == "i":
            labels = values[posterior.density.weight_indices]
            if (
                is_nested(labels, groups)
                and is_nested(groups, labels)
                and name not in posterior.density.outcomes
            ):
                return _create_labelled_units("group", labels, posterior.model, name)
    return _create_labelled_units("group", groups + 1)


def _count_rows(posterior: Posterior) -> int:
    """Return the number of rows, with those that have no density, such as the first of an autoregression."""
    return posterior.analysis.weight_count if posterior.analysis else len(posterior.density)


def _find_column(model: Model, name: str) -> np.ndarray | None:
    columns = (
        read_column(source, name) for source in (model.data, model.original_data) if source is not None
    )
    return next((column for column in columns if column is not None), None)


def _select_observations(posterior: Posterior, labels: np.ndarray) -> np.ndarray:
    """Return a label for each observation, from labels for the rows before or after missing values were dropped."""
    row_count, mask = _count_rows(posterior), posterior.fit.record.complete_rows
    if mask is not None and labels.shape == mask.shape:
        labels = labels[mask]
    if labels.shape == (row_count,):
        return np.asarray(labels[posterior.density.weight_indices])
    if labels.shape != (len(posterior.density),):
        raise ArgumentError(
            f"cluster has shape {labels.shape}. It needs one label for each of the {row_count:,} rows."
        )
    return labels


def _create_labelled_units(
    kind: str, labels: np.ndarray, model: Model | None = None, variable: str | None = None
) -> CrossValidationUnits:
    """`labels` are the values of `variable` in the data of `model`, if those are given."""
    distinct, codes = np.unique(labels, return_inverse=True)
    names = _find_level_names(model, variable) if model and variable else None
    unit_labels = [names[level - 1] for level in distinct] if names else distinct.tolist()
    return CrossValidationUnits(codes, kind, unit_labels, variable)


def _find_level_names(model: Model, variable: str) -> Sequence[str] | None:
    """Return the text that an index variable codes, from the labels of an axis whose size is its upper bound."""
    declarations = model.program.get_declarations("data", "parameters")
    bounds = [item.type_spec.upper for item in declarations if item.name == variable and item.type_spec.upper]
    for declaration in declarations if bounds else ():
        for size, names in zip(
            declaration.type_spec.shape, model.labels.get(declaration.name, ()), strict=False
        ):
            if names and size.variable_names == bounds[0].variable_names:
                return (
                    names
                    if 1 <= np.min(model.data[variable]) <= np.max(model.data[variable]) <= len(names)
                    else None
                )
    return None
