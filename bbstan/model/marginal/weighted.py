"""The weighted model of any program: one weight per group if it has group effects, and otherwise one per row."""

from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bbstan.analysis.refusals import format_names
from bbstan.engines.protocol import Outputs
from bbstan.errors import ArgumentError, UnsupportedModelError
from bbstan.model.marginal.effects import build_marginal_model
from bbstan.model.marginal.errors import NoIndependentGroupsError, NotIntegrableError
from bbstan.model.marginal.model import MIN_RELIABLE_GROUPS, MarginalModel
from bbstan.model.stan import Model, require_stan_model
from bbstan.model.weighted.design import Design, Units, read_labels
from bbstan.model.weighted.loading import analyze_model
from bbstan.model.weighted.model import WeightedModel, build_weighted_model
from bbstan.model.weighted.options import ObservationOptions
from bbstan.model.weighted.outputs import OutputsUnderWeights, WeightedOutputs, create_weighted_outputs
from bbstan.numerics.arrays import Floats


@dataclass(frozen=True)
class GroupedModel(WeightedModel):
    """A weighted model whose observations are the independent groups of a multilevel program."""

    model: MarginalModel  # type: ignore[assignment]

    def create_design(self, cluster: Any = None, strata: Any = None, block: int | None = None) -> Design:
        return super().create_design(
            self.convert_to_group_labels("cluster", cluster),
            self.convert_to_group_labels("strata", strata),
            block,
        )

    def convert_to_group_labels(self, option_name: str, value: Any) -> Any:
        """Convert `cluster` or `strata` to one label per group, from labels per group or per row, or a column name."""
        if value is None:
            return None
        labels = read_labels(option_name, value, [self.model.data, self.model.original_data])
        group_of_row = self.model.group_of_row
        row_count = 0 if group_of_row is None else len(group_of_row)
        if labels.shape == (self.count,) and row_count != self.count:
            return labels
        # With several outcomes, `row_count` may be a multiple of the table's number of rows.
        if group_of_row is None or labels.ndim != 1 or len(labels) < 2 or row_count % len(labels):
            alternative = f", or for each of the {row_count:,} rows" if row_count else ""
            raise ArgumentError(
                f"{option_name} has shape {labels.shape}. It needs a label for each of the {self.count:,} "
                f"groups{alternative}."
            )
        row_codes = np.resize(np.unique(labels, return_inverse=True)[1], row_count)
        # A group with no rows has a constant likelihood, so its label is arbitrary.
        group_codes = np.full(self.count, row_codes[0])
        group_codes[group_of_row[::-1]] = row_codes[::-1]
        if (is_conflicting := group_codes[group_of_row] != row_codes).any():
            row = int(is_conflicting.argmax())
            first_row = int(np.argmax(group_of_row == group_of_row[row]))
            raise ArgumentError(
                f"{option_name} splits a group: rows {first_row % len(labels) + 1} and {row % len(labels) + 1} are "
                f"both in group {group_of_row[row] + 1} of {format_names(self.model.effects)}, but have different "
                "labels. Groups are resampled whole, so give all rows of a group the same label."
            )
        return group_codes


class GroupedOutputs:
    """The program's outputs at population parameters: the effects are drawn, and each row has its group's weight."""

    def __init__(self, grouped: GroupedModel) -> None:
        self.model = grouped.model
        self.joint_outputs = WeightedOutputs(self.model.joint, grouped.layout)
        self.follows_weights, self.unweightable = (
            self.joint_outputs.follows_weights,
            self.joint_outputs.unweightable,
        )
        self.notes, self._is_approximate = self.joint_outputs.notes, False

    def approximate_effects(self) -> Self:
        """Return a copy that draws the effects from a Gaussian approximation, for callers that ignore their values."""
        other = copy(self)
        other._is_approximate = True
        return other

    def compute_outputs(self, points: Floats, weights: Floats, seed: int) -> Outputs:
        return self.joint_outputs.compute_outputs(self.sample_joint_points(points, seed), weights, seed)

    def sample_joint_points(self, points: Floats, seed: int) -> Floats:
        return self.model.sample_joint_points(points, seed, self._is_approximate)


def build_output_evaluator(weighted: WeightedModel) -> OutputsUnderWeights:
    """Return the evaluator of all of a program's columns, under weights on its groups or on its rows."""
    return (
        GroupedOutputs(weighted) if isinstance(weighted, GroupedModel) else create_weighted_outputs(weighted)
    )


def build_grouped_model(
    model: Model,
    options: ObservationOptions | None = None,
    jacobian: bool = False,
    weigh_prior: bool = False,
    *,
    for_optima: bool = False,
) -> WeightedModel:
    """Return a `GroupedModel` if the program has group effects, and otherwise the result of `build_weighted_model`.

    `for_optima` is as for `MarginalModel.density`.

    Raises
    ------
    NotIntegrableError
        If the program has effects that cannot be integrated out.
    """
    marginal = build_marginal_model(require_stan_model(model), options, jacobian)
    if marginal is None:
        return build_weighted_model(model, options, jacobian, weigh_prior)
    description = f"{marginal.description} Each has one weight."
    if not marginal.integral.has_groups:
        _require_one_observation_per_row(marginal, options or ObservationOptions())
    elif marginal.group_count < MIN_RELIABLE_GROUPS:
        description += (
            f"\n{marginal.group_count} groups are few, so the draws understate the uncertainty, above all in "
            "the spread between groups."
        )
    density, units = (
        marginal.build_marginal_density(jacobian, weigh_prior, for_optima),
        Units.from_row_count(marginal.group_count),
    )
    return GroupedModel(marginal, density, units, description, None, marginal.integral.layout)


def _require_one_observation_per_row(marginal: MarginalModel, options: ObservationOptions) -> None:
    """Without groups, `options` define the observations, and may be ambiguous or make a row a count of several."""
    analysis = analyze_model(marginal.joint, options)
    if any(group.counts is not None for group in analysis.groups):
        raise UnsupportedModelError(
            f"{marginal.name} has parameters for missing or future data, {format_names(marginal.effects)}, which "
            "bbstan can integrate out only where each row is one observation. Draw them in generated quantities, or "
            "use `sample`."
        )


def weight_groups_or_rows(
    model: Model, options: ObservationOptions | None = None, jacobian: bool = False
) -> tuple[WeightedModel, str]:
    """Return `build_grouped_model` and "", or else the model with one weight per row and a clause with the cause."""
    try:
        return build_grouped_model(model, options, jacobian), ""
    except NotIntegrableError as error:
        is_connected = isinstance(error, NoIndependentGroupsError)
        cause = "fall into no independent groups" if is_connected else "cannot be integrated out"
        return build_weighted_model(
            model, options, jacobian
        ), f"the effects {format_names(error.effects)} {cause}"
