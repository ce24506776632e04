"""The independent groups of a given set of effects."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.errors import OPTIONAL_STEP_ERRORS, WeightingError
from bbstan.model.marginal.coordinates import count_parameter_elements, locate_parameters
from bbstan.model.marginal.probe import TermProbe
from bbstan.model.stan import Model
from bbstan.model.weighted.layout import create_weight_layout
from bbstan.model.weighted.loading import analyze_model, get_analyzer
from bbstan.model.weighted.options import ObservationOptions
from bbstan.numerics.arrays import Ints
from bbstan.numerics.quadrature.nesting import NO_INDEX, Nesting
from bbstan.transforms.grouping.program import Granularity, build_grouped_program
from bbstan.transforms.outputs.layout import RowGroup, WeightLayout


@dataclass(frozen=True)
class Grouping:
    """A set of effects and their groups, with the analysis and the probe that the groups were found by."""

    effects: tuple[str, ...]
    analysis: ProgramAnalysis
    probe: TermProbe
    nesting: Nesting
    unobserved: tuple[str, ...]
    """Those of `effects` that are missing values or predictions."""
    row_grouping: "Grouping | None" = None
    """The same groups in terms of rows, if this grouping splits the rows into elements."""
    integrals: dict[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)
    """The `EffectsIntegral` over these groups, by the name of each engine that it has been built on."""

    @property
    def assigns_every_term(self) -> bool:
        """Without rows, a term that reads no effect might belong to an observation that does, so it has no group."""
        return (
            bool(self.probe.program.row_count)
            or self.nesting.effect_group_count == self.nesting.tree.group_count
        )

    def map_coordinates_to_groups(self) -> Ints:
        """Return the group of each of the model's coordinates, or NO_INDEX for a population parameter."""
        groups, coordinates = np.full(self.probe.model.dims, NO_INDEX), self.nesting.coordinates
        groups[coordinates[coordinates != NO_INDEX]] = self.nesting.tree.group_of_effect[
            coordinates != NO_INDEX
        ]
        return groups

    def map_rows_to_groups(self) -> Ints | None:
        """Return the group of each row weight, or None if the groups do not consist of rows."""
        if self.row_grouping:
            return self.row_grouping.map_rows_to_groups()
        row_count = self.probe.program.row_count
        return self.nesting.tree.group_of_block[self.nesting.block_of_term[:row_count]] if row_count else None

    def build_weight_layout(self) -> WeightLayout:
        """Locate each group's weight: on its rows, and on every axis of an effect whose index determines the group."""
        analysis, group_of_row = (self.row_grouping or self).analysis, self.map_rows_to_groups()
        if group_of_row is None:
            outcomes = {ref.name for term in analysis.terms for ref in term.value.variates}
            layout = WeightLayout(untraced_variables=frozenset(outcomes))
        else:
            layout = _reindex_layout(create_weight_layout(analysis), group_of_row)
        row_groups, group_of_coordinate = list(layout.groups), self.map_coordinates_to_groups()
        for declaration in self.probe.model.program.get_declarations("parameters"):
            if declaration.name not in self.effects:
                continue
            group_of_element = group_of_coordinate[self.probe.coordinates[declaration.name]]
            if declaration.type_spec.kind == "matrix":
                group_of_element = group_of_element.swapaxes(-1, -2)
            for axis, size in enumerate(declaration.type_spec.shape):
                key, group_of_index = (
                    analysis.flow.sizes.get_key(size),
                    _map_axis_to_groups(group_of_element, axis),
                )
                if group_of_index is not None and not any(key in row_group.sizes for row_group in row_groups):
                    row_groups.append(RowGroup((key,), group_of_index))
        return replace(layout, groups=tuple(row_groups))


def _map_axis_to_groups(group_of_element: Ints, axis: int) -> Ints | None:
    """Return the group of each index of `axis`, or None if that index does not determine the group."""
    groups = np.moveaxis(group_of_element, axis, 0).reshape(group_of_element.shape[axis], -1)
    return groups[:, 0] if len(groups) > 1 and (groups == groups[:, :1]).all() else None


def _reindex_layout(layout: WeightLayout, new_indices: Ints) -> WeightLayout:
    """Replace each weight index i in `layout` by `new_indices[i]`."""
    return replace(
        layout,
        groups=tuple(replace(group, columns=new_indices[group.columns]) for group in layout.groups),
        count_variables={
            name: replace(tally, columns=new_indices[tally.columns])
            for name, tally in layout.count_variables.items()
        },
        elements={name: new_indices[indices] for name, indices in layout.elements.items()},
    )


class GroupFinder:
    """Finds the groups of successive sets of effects in one model, and caches the probes that it loads.

    The likelihood is first split into the rows that the weighting finds. If it finds none, or a row spans several
    groups, as an item that every person answers does, it is split by loop iteration and then by element.

    Attributes
    ----------
    unobserved : list of str
        The missing values and predictions, which `find_grouping` adds to every set of effects.
    rows_are_observations : bool
        Whether the likelihood has rows, none of which holds a series or a count of several observations.
    """

    def __init__(self, model: Model, options: ObservationOptions) -> None:
        # The probes make many small calls, and their results do not depend on the engine.
        self.model = model.select_fastest_engine()
        self.element_counts, self.coordinates = count_parameter_elements(model), locate_parameters(model)
        self.granularities = list(Granularity)
        self.unobserved: list[str] = []
        self.row_count, self.rows_are_observations = 0, False
        self._analyzer, self._outcomes = get_analyzer(model), options.outcome or ()
        self._weighting_error: WeightingError | None = None
        self._probes: dict[tuple[frozenset[str], Granularity], TermProbe] = {}
        try:
            row_options = ObservationOptions(options.outcome, paired=options.paired, unit="row")
            self._row_analysis = analysis = analyze_model(model, row_options, refuses_ambiguity=False)
        except WeightingError as error:
            if options.outcome:
                raise
            self._weighting_error = error
            self.granularities.remove(Granularity.ROW)
        else:
            self.row_count = analysis.weight_count
            if all(analysis.flow.sizes.symbols[name].type.rank == 1 for name in analysis.outcomes):
                self.granularities, self.rows_are_observations = [Granularity.ROW], options.unit != "count"

    @cached_property
    def unclassified_analysis(self) -> ProgramAnalysis:
        return self._analyzer.split_terms(self._outcomes)

    def load_finest_probe(self, effects: Sequence[str]) -> TermProbe:
        """Return the probe in which the likelihood is split into the most terms."""
        return self._load_probe(effects, self.granularities[-1])

    def find_grouping(self, names: Sequence[str]) -> Grouping | None:
        """Return the groups of the parameters in `names`, or None if they form none."""
        effects = tuple(name for name in self.coordinates if name in names or name in self.unobserved)
        needs_rows = False
        for granularity in self.granularities:
            grouping = self._try_grouping(effects, granularity)
            if grouping and grouping.assigns_every_term:
                return grouping if granularity is self.granularities[-1] else self._refine_grouping(grouping)
            needs_rows |= grouping is not None
        if needs_rows and self._weighting_error:
            raise self._weighting_error
        return None

    def _get_analysis(self, granularity: Granularity) -> ProgramAnalysis:
        return self._row_analysis if granularity is Granularity.ROW else self.unclassified_analysis

    def _load_probe(self, effects: Sequence[str], granularity: Granularity) -> TermProbe:
        key = (frozenset(effects), granularity)
        if key not in self._probes:
            effect_sizes = {name: self.element_counts[name] for name in effects}
            program = build_grouped_program(self._get_analysis(granularity), effect_sizes, granularity)
            self._probes[key] = TermProbe(self.model, program, self.coordinates)
        return self._probes[key]

    def _try_grouping(self, effects: tuple[str, ...], granularity: Granularity) -> Grouping | None:
        probe = self._load_probe(effects, granularity)
        nesting = probe.find_nesting(effects, self.unobserved)
        if nesting is None:
            return None
        return Grouping(effects, self._get_analysis(granularity), probe, nesting, tuple(self.unobserved))

    def _refine_grouping(self, coarse: Grouping) -> Grouping:
        """Split by element if that shortens the paths, as when every cell of a table has a separate effect."""
        coarse_tree = coarse.nesting.tree
        if coarse_tree.depth == 1 or set(coarse.effects) <= set(self.unobserved):
            return coarse
        try:
            fine = self._try_grouping(coarse.effects, Granularity.ELEMENT)
        except OPTIONAL_STEP_ERRORS:
            return coarse
        if not (fine and fine.assigns_every_term and fine.nesting.tree.depth < coarse_tree.depth):
            return coarse
        has_same_groups = fine.nesting.tree.group_count == coarse_tree.group_count and np.array_equal(
            fine.map_coordinates_to_groups(), coarse.map_coordinates_to_groups()
        )
        return replace(fine, row_grouping=coarse) if has_same_groups else fine
