"""The deletions of a delete-one jackknife, as weight vectors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bbstan.inference.calibration.thresholds import THRESHOLDS
from bbstan.model.weighted.design import Design
from bbstan.numerics.arrays import Floats, Ints


def count_units(design: Design) -> int:
    """Return the number of independent observations, groups, clusters or blocks."""
    return int(design.counts.sum()) // design.block


def count_degrees_of_freedom(design: Design) -> int:
    """Return the degrees of freedom of a variance to which all the units contribute equally."""
    return max(1, count_units(design) - int(design.strata.max()) - 1)


def get_unit_name(design: Design, is_grouped: bool) -> str:
    """Return the name of what one random weight belongs to."""
    if design.block > 1:
        return "block"
    return "cluster" if design.clusters is not None else "group" if is_grouped else "observation"


def expand_unit_weights(design: Design, weights: Floats) -> Floats:
    """Convert rows with a weight for each sampling unit to rows with one for each of the model's weights."""
    if design.clusters is not None:
        weights = weights.take(design.clusters, axis=1)
    return weights if design.expanded is None else design.expanded.average_observations(weights)


@dataclass(frozen=True)
class Deletions:
    """A partition of the independent observations into a bounded number of sets, which are deleted in turn.

    Entry i says that deletion `indices[i]` removes `sizes[i]` observations of the sampling unit `units[i]`.
    The entries are sorted by deletion.
    """

    design: Design
    indices: Ints
    units: Ints
    sizes: Ints

    @classmethod
    def from_design(
        cls, design: Design, leverages: Floats | None = None, max_count: int = THRESHOLDS.max_deletions
    ) -> "Deletions":
        """Partition the design's units. Given their `leverages`, the highest go to different deletions."""
        counts, rng = design.counts, np.random.default_rng(0)
        deletion_count = min(max_count, count_units(design))
        if design.block > 1:
            units = np.argsort(design.strata, kind="stable")
            return cls(design, np.arange(len(units)) * deletion_count // len(units), units, counts[units])
        order = rng.permutation(len(counts))
        if leverages is not None:
            # Only the highest are sorted: a full sort would balance the deletions and cancel their variation.
            highest = np.argsort(-leverages / np.maximum(counts, 1))[:deletion_count]
            order = np.concatenate([highest, order[~np.isin(order, highest)]])
        is_large = counts[order] > deletion_count
        units = np.repeat(order[~is_large], counts[order[~is_large]])
        indices, sizes = np.arange(len(units)) % deletion_count, np.ones_like(units)
        if len(large := order[is_large]):
            splits = rng.multinomial(counts[large], np.full(deletion_count, 1 / deletion_count))
            indices = np.concatenate([indices, np.tile(np.arange(deletion_count), len(large))])
            units = np.concatenate([units, large.repeat(deletion_count)])
            sizes = np.concatenate([sizes, splits.ravel()])
        by_deletion = np.argsort(indices, kind="stable")
        return cls(design, indices[by_deletion], units[by_deletion], sizes[by_deletion])

    def __len__(self) -> int:
        return int(self.indices[-1]) + 1

    @cached_property
    def _stratum_sizes(self) -> Floats:
        return np.maximum(np.bincount(self.design.strata, self.design.counts), 1)

    @cached_property
    def _fractions(self) -> Floats:
        return self.sizes / np.maximum(self.design.counts[self.units], 1)

    @property
    def min_inflation(self) -> float:
        """The factor by which squared deletion changes overstate the variance of a mean of balanced units."""
        return max(
            len(self) / max(len(self) - 1, 1),
            count_units(self.design) / count_degrees_of_freedom(self.design),
        )

    def get_rows(self, start: int, stop: int, keeps_totals: bool = True) -> Floats:
        """Return the weights of the deletions from `start` up to `stop`. By default each stratum keeps its total."""
        design, entries = self.design, slice(*np.searchsorted(self.indices, [start, stop]))
        rows, units = self.indices[entries] - start, self.units[entries]
        weights = np.ones((stop - start, len(design.counts)))
        np.subtract.at(weights, (rows, units), self._fractions[entries])
        if keeps_totals:
            remaining = np.tile(self._stratum_sizes, (stop - start, 1))
            np.subtract.at(remaining, (rows, design.strata[units]), self.sizes[entries])
            weights *= (self._stratum_sizes / np.maximum(remaining, 1))[:, design.strata]
            weights[(remaining == 0)[:, design.strata]] = 1  # A stratum cannot be deleted whole.
        return expand_unit_weights(design, np.maximum(weights, THRESHOLDS.residual_weight))

    @cached_property
    def _centring_basis(self) -> Floats:
        """An orthonormal basis for the number of observations that each deletion takes from each stratum.

        Strata too numerous for the deletions to resolve are pooled, which is conservative.
        """
        strata = self.design.strata[self.units] * (2 * len(self._stratum_sizes) <= len(self))
        sizes = np.zeros((len(self), strata.max() + 1))
        np.add.at(sizes, (self.indices, strata), self.sizes)
        return np.asarray(np.linalg.qr(sizes)[0])

    @property
    def centring_rank(self) -> int:
        """The degrees of freedom that `centre_rows` removes."""
        return int(self._centring_basis.shape[1])

    def centre_rows(self, changes: Floats) -> Floats:
        """Subtract from each deletion's row of `changes` the mean for its number of observations and their strata."""
        return np.asarray(changes - self._centring_basis @ (self._centring_basis.T @ changes))

    def select_rows(self, indices: Ints) -> Floats:
        """Return the weights of the deletions at `indices`."""
        return np.vstack([self.get_rows(index, index + 1) for index in indices.tolist()])

    def sum_deleted(self, values: Floats) -> tuple[Floats, Floats]:
        """Sum the rows of `values`, one for each weight, over each deletion.

        Returns
        -------
        totals, losses : ndarray
            What the deleted observations hold, and what the weighted sum loses when the others are scaled up.
        """
        design, values = self.design, self.design.sum_by_sampling_unit(values)
        starts = np.searchsorted(self.indices, np.arange(len(self)))
        deleted = values[self.units] * self._fractions[:, None]
        totals, sizes = np.add.reduceat(deleted, starts), self._stratum_sizes
        if len(sizes) == 1:
            shares = np.add.reduceat(self.sizes, starts)[:, None] / sizes[0]
            return totals, (totals - shares * values.sum(axis=0)) / (1 - shares)
        means = np.column_stack([np.bincount(design.strata, column) for column in values.T]) / sizes[:, None]
        strata = design.strata[self.units]
        factors = np.maximum(sizes / np.maximum(sizes - 1, 1), len(self) / (len(self) - 1))[strata, None]
        return totals, np.add.reduceat(factors * (deleted - self.sizes[:, None] * means[strata]), starts)
