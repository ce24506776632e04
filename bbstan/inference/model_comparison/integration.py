"""The units' likelihoods with their effects integrated out.

Leaving out a group turns the posterior of its effects back into their prior, which is too wide for the posterior's
draws to cover. So, in part, does leaving out one row of a small group. With the effects integrated out, only the other
parameters move, and they move little. This changes the estimator and not what it estimates, so any parameter whose
elements divide the rows into independent groups may serve as an effect.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from bbstan.errors import OPTIONAL_STEP_ERRORS
from bbstan.inference.model_comparison.likelihoods import UnitLikelihoods
from bbstan.inference.model_comparison.posterior import Posterior
from bbstan.inference.model_comparison.thresholds import THRESHOLDS
from bbstan.inference.model_comparison.units import CrossValidationUnits, Partition
from bbstan.model.group_density import GroupDensity, GroupDensityBuilder
from bbstan.model.marginal.coordinates import count_parameter_elements
from bbstan.model.marginal.grouping import GroupFinder, Grouping
from bbstan.numerics.arrays import Bools, Floats, Ints


class _Membership:
    """The pairs of a group and a unit that have an observation in common."""

    def __init__(self, grouping: Grouping, posterior: Posterior, units: CrossValidationUnits) -> None:
        self.grouping = grouping
        observed_groups = np.asarray(grouping.map_rows_to_groups())[posterior.density.weight_indices]
        self.units, self.groups = np.unique([units.unit_of_item, observed_groups], axis=1)
        self.has_effects = np.bincount(self.units, self.groups < grouping.nesting.effect_group_count) > 0
        is_shared = np.bincount(self.groups)[self.groups] > 1
        self.has_whole_groups: Bools = self.has_effects & (np.bincount(self.units, is_shared) == 0)

    def generate_batches(self, unreliable_units: Sequence[int]) -> Iterator[Ints]:
        """Yield sets of units that share no group: those of whole groups first, and then the unreliable ones."""
        pending = [
            unit for unit in unreliable_units if self.has_effects[unit] and not self.has_whole_groups[unit]
        ]
        if not self.grouping.probe.program.row_count:
            pending = []  # The terms are elements of rows, and can be held out only by the whole group.
        batch = np.flatnonzero(self.has_whole_groups).tolist()
        while batch or pending:
            used_groups: set[int] = set()
            postponed = []
            for unit in pending:
                groups = self.groups[slice(*np.searchsorted(self.units, [unit, unit + 1]))].tolist()
                if used_groups.isdisjoint(groups):
                    used_groups.update(groups)
                    batch.append(unit)
                else:
                    postponed.append(unit)
            yield np.sort(batch)
            batch, pending = [], postponed


def generate_integrated_likelihoods(
    posterior: Posterior, units: CrossValidationUnits, unreliable_units: Sequence[int]
) -> Iterator[UnitLikelihoods]:
    """Yield likelihoods for disjoint sets of units, for as long as the integrals are accurate and affordable.

    A set of whole groups is included even if its Pareto k was low, since that estimate of k is often too low.
    """
    if not posterior.analysis or (units.kind == "row" and not unreliable_units):
        return
    with suppress(*OPTIONAL_STEP_ERRORS):
        membership = _select_effects(posterior, units)
        if membership is None:
            return
        builder = GroupDensityBuilder(membership.grouping, posterior.density, posterior.points)
        for batch in membership.generate_batches(unreliable_units):
            density = builder.build_density(np.isin(units.unit_of_item, batch))
            if density.gradient_count > THRESHOLDS.max_gradients_per_unit * len(batch):
                return
            yield _create_likelihoods(posterior, membership, builder, density, batch)


def _select_effects(posterior: Posterior, units: CrossValidationUnits) -> _Membership | None:
    """Choose the parameters whose groups lie within the most units. Among equals, choose the most parameters."""
    min_count = np.clip(len(units) / 2, 2, THRESHOLDS.min_effect_count)
    element_counts = count_parameter_elements(posterior.model)
    names = [name for name, count in element_counts.items() if count >= min_count]
    if not names:
        return None
    finder = GroupFinder(posterior.model, posterior.options)
    if not posterior.analysis or finder.row_count != posterior.analysis.weight_count:
        return None

    def try_effects(effects: Sequence[str]) -> list[_Membership]:
        # With no other parameter, there would be nothing to reweight.
        if len(effects) < len(element_counts):
            with suppress(*OPTIONAL_STEP_ERRORS):
                grouping = finder.find_grouping(effects)
                if grouping and grouping.map_rows_to_groups() is not None:
                    return [_Membership(grouping, posterior, units)]
        return []

    def compute_rank(membership: _Membership) -> tuple[int, int]:
        effect_count = sum(element_counts[name] for name in membership.grouping.effects)
        return int(membership.has_whole_groups.sum()), effect_count

    candidates = try_effects(names)
    if len(names) > 1 and not (candidates and candidates[0].has_whole_groups.all()):
        singles = [membership for name in names for membership in try_effects([name])]
        best_count = max((compute_rank(single)[0] for single in singles), default=0)
        best_names = [
            single.grouping.effects[0] for single in singles if compute_rank(single)[0] == best_count
        ]
        candidates += singles + (try_effects(best_names) if 1 < len(best_names) < len(names) else [])
    return max(candidates, key=compute_rank, default=None)


def _create_likelihoods(
    posterior: Posterior,
    membership: _Membership,
    builder: GroupDensityBuilder,
    density: GroupDensity,
    batch: Ints,
) -> UnitLikelihoods:
    is_in_batch = np.isin(membership.units, batch)
    groups, partition = (
        membership.groups[is_in_batch],
        Partition(np.searchsorted(batch, membership.units[is_in_batch])),
    )

    def evaluate_with_posterior(population: Floats) -> tuple[Floats, Floats]:
        group_densities, log_posteriors = density.evaluate(population)
        return partition.sum_by_unit(group_densities[:, groups]), log_posteriors

    return UnitLikelihoods(
        batch,
        builder.population_coordinates,
        membership.grouping.effects,
        posterior.batch_size,
        lambda population: evaluate_with_posterior(population)[0],
        evaluate_with_posterior,
    )
