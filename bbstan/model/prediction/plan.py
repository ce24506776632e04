"""What a prediction simulates: which outcomes, on which data, and with which new effects."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bbstan.analysis.density_sites import (
    GENERATED_QUANTITIES_ADVICE,
    OutcomeLikelihood,
    SimulationError,
    find_index_sizes,
)
from bbstan.analysis.outcome_density import UnknownDensityError
from bbstan.data.messages import format_names
from bbstan.data.new_rows import ExtendedData, NewDataReader
from bbstan.data.values import describe_declaration
from bbstan.errors import ArgumentError, DataError
from bbstan.frontend import ast, parse
from bbstan.frontend.builder import ProgramBuilder
from bbstan.model.prediction.effects import Shapes, find_grown_shapes
from bbstan.model.prediction.fitted import Density, FittedModel
from bbstan.runtime.console import select_option_text


@dataclass(frozen=True, eq=False)
class Plan:
    fitted: FittedModel
    densities: Sequence[Density]
    notes: Sequence[str]
    is_whole_likelihood: bool
    """True if the densities are all of the likelihood, with no weights and no censoring."""
    extended: ExtendedData | None = None
    """None for replicates that are simulated in place."""
    copies_rows: bool = False
    """True for replicates that are simulated in copies of the rows of `extended`, which are the fitted rows."""
    effects: Density | None = None
    shapes: Shapes = field(default_factory=dict)
    """The shapes of the parameters that gain elements."""

    @property
    def outcomes(self) -> list[str]:
        return [name for density in self.densities for name in density.outcomes]


def _select_likelihoods(fitted: FittedModel, outcomes: Sequence[str] | None) -> list[OutcomeLikelihood]:
    finder = fitted.finder
    if not finder.likelihood_terms:
        raise SimulationError(
            f"{fitted.model.name} has no outcome to predict: with these data it has no likelihood. Fit it to data "
            "that switch the likelihood on, or simulate the outcome in generated quantities."
        )
    if not finder.outcomes:
        cause = "is not a density of a variable of the data block, or of a function of one of its rows"
        raise SimulationError.from_node(fitted.program, finder.likelihood_terms[0].site.statement, cause)
    if unknown := [name for name in outcomes or () if name not in finder.outcomes]:
        raise ArgumentError(
            f"outcome: {format_names(unknown)} is not an outcome. Choose among {format_names(finder.outcomes)}."
        )
    selected = set(outcomes or finder.outcomes)
    return [item for item in finder.group_likelihood_terms() if not selected.isdisjoint(item.outcomes)]


def _plan_likelihoods(fitted: FittedModel, likelihoods: Sequence[OutcomeLikelihood]) -> Plan:
    try:
        likelihoods = list(map(fitted.finder.find_outcome_sites, likelihoods))
    except UnknownDensityError as error:
        raise SimulationError(f"{error} {GENERATED_QUANTITIES_ADVICE}") from None
    densities = [Density(item.sites, item.outcomes, item.row_loop) for item in likelihoods]
    notes = [note for item in likelihoods for note in item.notes]
    has_all_outcomes = sum(len(item.outcomes) for item in likelihoods) == len(fitted.finder.outcomes)
    plan = Plan(fitted, densities, notes, has_all_outcomes and not notes)
    for density in densities:
        names = fitted.create_recorder(density).recording.data_names
        if others := [name for name in plan.outcomes if name in names and name not in density.outcomes]:
            name = density.outcomes[0]
            option = select_option_text(f'outcome="{name}"', f"--outcome {name}")
            raise SimulationError(
                f"The distribution of {name} depends on {others[0]}, which is an outcome too. "
                f"To predict {name} given the values of {others[0]}, use {option}."
            )
    return plan


def plan_replicates(fitted: FittedModel, outcomes: Sequence[str] | None) -> Plan:
    return _plan_likelihoods(fitted, _select_likelihoods(fitted, outcomes))


def plan_copied_rows(plan: Plan) -> Plan | None:
    """Return a plan of replicates whose substituted outcomes leave a summary such as `sd(y)` unchanged, if any."""
    fitted, data = plan.fitted, plan.fitted.model.data
    for size in fitted.list_sizes(plan.outcomes)[:1]:
        if all(size in fitted.list_sizes([name]) for name in plan.outcomes):
            return replace(
                plan, extended=ExtendedData(dict(data), size, {size: data[size]}), copies_rows=True
            )
    return None


def plan_new_rows(fitted: FittedModel, new_data: Any, outcomes: Sequence[str] | None) -> Plan:
    """By default the outcomes are those that `new_data` lacks, or all if it lacks none."""
    fitted = _merge_row_counts(fitted)
    likelihoods, model = _select_likelihoods(fitted, outcomes), fitted.model
    reader = NewDataReader(
        new_data, fitted.variables, model.data, model.encoding, find_index_sizes(fitted.program)
    )
    if not (sizes := fitted.list_sizes([name for item in likelihoods for name in item.outcomes])):
        raise SimulationError(
            f"{describe_declaration(fitted.variables[likelihoods[0].outcomes[0]])}, and no variable of the data block "
            "counts its rows, so it cannot have new ones. Leave out the new data to get replicates."
        )
    row_size = reader.find_row_size(sizes)
    likelihoods = [item for item in likelihoods if row_size in fitted.list_sizes(item.outcomes)]
    if outcomes is None:
        absent = [item for item in likelihoods if not all(map(reader.has_variable, item.outcomes))]
        likelihoods = absent or likelihoods
    plan = _append_new_rows(_plan_likelihoods(fitted, likelihoods), reader, row_size)
    for likelihood in fitted.finder.group_likelihood_terms():
        shared = plan.shapes.keys() & {name for term in likelihood.terms for name in term.parameters}
        given = [
            name for name in likelihood.outcomes if name not in plan.outcomes and reader.has_variable(name)
        ]
        if shared and given:
            raise SimulationError(
                f"The new values of {given[0]} are evidence on new elements of {min(shared)}, which only a refit can "
                "use. Leave them out of the new data, or predict in the program itself."
            )
    notes = [*plan.notes, *_describe_new_rows(plan)]
    if len(plan.outcomes) > 1 and (given := list(filter(reader.has_variable, plan.outcomes))):
        notes.append(
            f"The outcomes are predicted together, so the new data's {', '.join(given)} is not used."
        )
    return replace(plan, notes=notes)


def _merge_row_counts(fitted: FittedModel) -> FittedModel:
    """Give one name to the equal row counts of a multivariate density's outcomes, which brms declares separately."""
    data, declared_sizes = fitted.model.data, fitted.list_sizes(fitted.variables)
    for likelihood in fitted.finder.group_likelihood_terms():
        sizes = {size for name in likelihood.outcomes for size in fitted.list_sizes([name])[:1]}
        if len(sizes) > 1 and len(counts := {data[size] for size in sizes}) == 1:
            unused = (name for name in data if name not in declared_sizes and isinstance(data[name], int))
            sizes.update(name for name in unused if data[name] in counts)
            return _rename_sizes(fitted, sizes)
    return fitted


def _rename_sizes(fitted: FittedModel, sizes: Collection[str]) -> FittedModel:
    first = ast.Name(next(name for name in fitted.variables if name in sizes))

    def rename_size(_: ast.Node, node: ast.Node) -> ast.Node:
        is_size = isinstance(node, ast.Name) and node.name in sizes and node.symbol and node.symbol.is_data
        return first if is_size else node

    builder = ProgramBuilder(fitted.program)
    builder.rewrite_nodes(rename_size)
    return FittedModel(fitted.model, parse(builder.to_source()), fitted.values)


def _append_new_rows(plan: Plan, reader: NewDataReader, row_size: str) -> Plan:
    """Return the plan with its data and its new effects, whose densities may read further data and effects."""
    fitted, unread = plan.fitted, set(plan.outcomes)
    for density in plan.densities:
        if any("multinomial" in site.call.family for site in density.sites):
            name = density.outcomes[0]
            unread.remove(name)
            if not reader.has_variable(name):
                raise DataError(
                    f"{name} is multinomial, so the new data need {name} too, with any counts that "
                    "have each row's total."
                )
    while True:
        recordings = [
            fitted.create_recorder(item).recording for item in (*plan.densities, plan.effects) if item
        ]
        used = {
            name
            for item in recordings
            for name in (*item.data_names, *(node.name for node in item.parameters))
        }
        extended = reader.append_rows(row_size, [name for name in fitted.variables if name in used], unread)
        declarations = [item for item in fitted.program.get_declarations("parameters") if item.name in used]
        shapes = find_grown_shapes(fitted.program, declarations, fitted.check_parameters, extended.values)
        if shapes == plan.shapes:
            return replace(plan, extended=extended)
        sites = {site.call: site for name in shapes for site in fitted.finder.find_effect_sites(name)}
        plan = replace(plan, effects=Density(list(sites.values())), shapes=shapes)


def _describe_new_rows(plan: Plan) -> list[str]:
    extended = plan.extended
    assert extended
    notes = [
        f"New groups, beyond the {extended.fitted_sizes[size]} that {size} counts: {format_names(labels)}."
        for size, labels in extended.new_groups.items()
    ]
    levels = {
        level.casefold(): level for labels in plan.fitted.model.encoding.levels.values() for level in labels
    }
    for label in (label for labels in extended.new_groups.values() for label in labels):
        if (level := levels.get(label.casefold(), label)) != label:
            notes.append(f"The new group {label!r} differs from the fitted {level!r} only in letter case.")
    if plan.shapes:
        notes.append(f"New elements of {', '.join(plan.shapes)} are drawn from their density in the program.")
    axes = plan.fitted.find_axes(extended.row_size)
    for name in extended.absent:
        rows = np.moveaxis(plan.fitted.model.data[name], axes[name][0], 0)
        if (rows == rows[0]).all():
            notes.append(f"The new data have no {name}, so it has the value that it has in every fitted row.")
    return notes
