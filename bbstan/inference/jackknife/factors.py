"""The factors of a multiway jackknife: those that `cluster` names, and those that index the program's effects."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bbstan.errors import OPTIONAL_STEP_ERRORS, ArgumentError
from bbstan.inference.calibration.deletions import count_units, get_unit_name
from bbstan.inference.jackknife.thresholds import THRESHOLDS
from bbstan.model.marginal.grouping import GroupFinder
from bbstan.model.stan import Model
from bbstan.model.weighted.design import Design, create_sampling_design, read_labels, split_cluster_factors
from bbstan.model.weighted.model import WeightedModel
from bbstan.model.weighted.options import ObservationOptions
from bbstan.numerics.arrays import Ints
from bbstan.runtime.console import suppress_messages
from bbstan.transforms.relaxation import iter_relaxed_programs


@dataclass(frozen=True)
class Factor:
    """A partition of the observations into levels, each of which is deleted whole."""

    name: str
    design: Design
    labels: np.ndarray | None = None
    """A label for each row or weight. None if the levels are single observations or blocks."""

    def is_nested_in(self, other: "Factor") -> bool:
        inner, outer = self.design.clusters, other.design.clusters
        if inner is None or outer is None:
            return inner is None and self.design.block == 1
        return len(np.unique(inner * len(other.design.counts) + outer)) == len(self.design.counts)


@dataclass(frozen=True)
class MultiwayDesign:
    weighted: WeightedModel
    """With one weight for each row, and with the Jacobian."""
    factors: Sequence[Factor]
    """None is nested in another."""
    level_effects: Sequence[str]
    """The effects whose independent groups each lie within one level of a factor."""
    shared_effects: Sequence[str]
    """The other effects, such as a spline's coefficients. No deletion removes one together with all its data."""

    @property
    def cells(self) -> Design:
        """The design whose units are the combinations of levels."""
        codes = [factor.design.clusters for factor in self.factors]
        if any(code is None for code in codes):
            return create_sampling_design(self.weighted.units)
        labels = np.unique(np.array(codes), axis=1, return_inverse=True)[1]
        return create_sampling_design(self.weighted.units, labels.ravel())

    @property
    def smallest_factor(self) -> Factor:
        return min(self.factors, key=lambda factor: count_units(factor.design))

    @property
    def has_labels(self) -> bool:
        """Whether every factor's levels are labelled sets of rows."""
        return all(factor.labels is not None and not factor.design.expanded for factor in self.factors)

    def describe_deletions(self) -> str:
        parts = [
            f"{count_units(factor.design):,} "
            + (f"{factor.name}s" if factor.labels is None else f"levels of {factor.name}")
            for factor in self.factors
        ]
        refit = " The effects were estimated again each time." if self.level_effects else ""
        return f"Deleted each of the {' and of the '.join(parts)}.{refit}"


def create_multiway_design(
    weighted: WeightedModel,
    options: ObservationOptions,
    effects: Sequence[str],
    cluster: Any,
    strata: Any,
    block: int | None,
) -> MultiwayDesign:
    """Combine the factors in `cluster` with those of `effects`. Of two nested factors, only the outer is kept."""
    model, factors, level_effects = weighted.model, [], []
    for index, value in enumerate(split_cluster_factors(cluster)):
        name = value if isinstance(value, str) else f"cluster {index + 1}"
        labels = read_labels("cluster", value, [model.original_data, model.data])
        factors.append(Factor(name, weighted.create_design(value, block=block), labels))
    if not factors:
        design = weighted.create_design(block=block)
        factors.append(Factor(get_unit_name(design, is_grouped=False), design))
    for effect in effects:
        groups = _find_row_groups(model, options, effect)
        if groups is not None and weighted.units.expand_to_weights(groups) is not None:
            factors.append(_create_effect_factor(weighted, effect, groups))
            level_effects.append(effect)
    if len(factors) > 1 and any(factor.design.expanded for factor in factors):
        raise ArgumentError(
            "cluster has a label for each counted observation, but crossed factors need one label for each row."
        )
    outermost: list[Factor] = []
    for factor in factors:
        if not any(map(factor.is_nested_in, outermost)):
            outermost = [*(other for other in outermost if not other.is_nested_in(factor)), factor]
    if strata is not None:
        outermost = _stratify_factors(weighted, outermost, strata)
    return MultiwayDesign(
        weighted, outermost, level_effects, [name for name in effects if name not in level_effects]
    )


def _stratify_factors(weighted: WeightedModel, factors: list[Factor], strata: Any) -> list[Factor]:
    """Apply `strata` to each factor whose levels lie within them."""
    weighted.create_design(strata=strata)  # Raises if the labels are invalid.
    stratified = list(factors)
    for index, factor in enumerate(factors):
        block = factor.design.block if factor.design.block > 1 else None
        with suppress(ArgumentError):
            stratified[index] = replace(factor, design=weighted.create_design(factor.labels, strata, block))
    return stratified


def _find_row_groups(model: Model, options: ObservationOptions, effect: str) -> Ints | None:
    """Return each row's group, if `effect` has enough independent groups when all other parameters are fixed."""
    with suppress(*OPTIONAL_STEP_ERRORS):
        for finder in _iter_finders(model, options, effect):
            grouping = finder.find_grouping([effect])
            if grouping and (groups := grouping.map_rows_to_groups()) is not None:
                level_count = np.count_nonzero(np.unique(groups) < grouping.nesting.effect_group_count)
                return groups if level_count >= THRESHOLDS.min_factor_levels else None
    return None


def _iter_finders(model: Model, options: ObservationOptions, effect: str) -> Iterator[GroupFinder]:
    """Yield a finder for the program, and then for its forms without a sum-to-zero constraint on `effect`."""
    yield (finder := GroupFinder(model, options))
    for program in iter_relaxed_programs(finder.unclassified_analysis.flow, [effect]):
        with suppress_messages():
            relaxed = Model(program.source, model.data, model.requested_engine, seed=model.seed)
        yield GroupFinder(relaxed, options)


def _create_effect_factor(weighted: WeightedModel, effect: str, groups: Ints) -> Factor:
    """Name the factor after the integer data that define the same groups, or else after `effect`."""
    model, design = weighted.model, weighted.create_design(groups)
    for name, value in model.data.items():
        if np.shape(value) != groups.shape or np.asarray(value).dtype.kind != "i":
            continue
        if len(np.unique(value)) == len(design.counts) == np.unique([value, groups], axis=1).shape[1]:
            return Factor(name, design, read_labels("cluster", name, [model.original_data, model.data]))
    return Factor(effect, design, groups + 1)
