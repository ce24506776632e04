"""The sampling design: what each weight stands for, which weights are shared, and which keep their total."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from bbstan.data import read_column
from bbstan.errors import ArgumentError
from bbstan.numerics.arrays import Floats, Ints
from bbstan.runtime.validation import validate_integer

_MAX_FACTORS = 4
"""In `cluster`. A longer list of strings holds a label for each row."""


@dataclass(frozen=True)
class Units:
    """What the weights of a model stand for. Each array has an entry for each weight."""

    counts: Ints
    """How many identical observations share the weight: 1 for an ordinary row, k for k successes."""
    samples: Ints
    """The independent sample that it belongs to, from 0. The size of a sample is fixed by design."""
    rows: Ints
    """The row of the data that it comes from, from 0. A row of counts has several weights."""

    @classmethod
    def from_row_count(cls, count: int) -> "Units":
        """Return one sample of `count` rows, each a single observation."""
        return cls(np.ones(count, dtype=np.intp), np.zeros(count, dtype=np.intp), np.arange(count))

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def observation_count(self) -> int:
        return int(self.counts.sum())

    def expand_to_weights(self, values: np.ndarray) -> np.ndarray | None:
        """Expand a last axis of rows to one of weights. Return None if its length is that of neither."""
        if values.shape[-1] == len(self):
            return values
        return values[..., self.rows] if values.shape[-1] == self.rows.max() + 1 else None

    def average_observations(self, values: Floats) -> Floats:
        """Average a last axis of single observations within each weight."""
        means = np.ones((*values.shape[:-1], len(self)))
        is_nonempty = self.counts > 0
        starts = np.cumsum(self.counts) - self.counts
        means[..., is_nonempty] = (
            np.add.reduceat(values, starts[is_nonempty], axis=-1) / self.counts[is_nonempty]
        )
        return means


@dataclass(frozen=True)
class Design:
    """How random weights are drawn. They are drawn for sampling units: clusters, or else the weights themselves."""

    counts: Ints
    """How many independent observations each sampling unit stands for. A cluster is one."""
    strata: Ints
    """The stratum of each sampling unit."""
    clusters: Ints | None = None
    """The cluster of each weight."""
    block: int = 1
    """How many neighbouring rows are resampled together."""
    expanded: Units | None = None
    """Set if the labels separate the observations of a count. The design then has one unit for each observation."""

    @property
    def count(self) -> int:
        """The number of weights in a draw."""
        if self.expanded is not None:
            return len(self.expanded)
        return len(self.counts if self.clusters is None else self.clusters)

    def sum_by_sampling_unit(self, values: Floats) -> Floats:
        """Sum the rows of `values`, one for each weight, within each sampling unit."""
        if self.expanded is not None:
            counts = self.expanded.counts
            values = np.repeat(values / np.maximum(counts, 1)[:, None], counts, axis=0)
        return values if self.clusters is None else _sum_rows(self.clusters, values)

    def split_independent_parts(self, effects: Floats) -> Floats:
        """Split a statistic's first-order error into parts whose squares sum to its variance under this design.

        `effects` has a row for each weight: the derivatives of some statistics in that weight. The result has
        a row for each sampling unit. Its sum of squares is the infinitesimal jackknife's variance.
        """
        effects = self.sum_by_sampling_unit(effects)
        stratum_sizes = np.maximum(np.bincount(self.strata, self.counts), 1)
        means = _sum_rows(self.strata, effects) / stratum_sizes[:, None]
        if len(means) > 1:
            means = means[self.strata]
        if (self.counts != 1).any():
            counts = self.counts[:, None]
            return (effects - counts * means) / np.sqrt(np.maximum(counts, 1))
        parts = effects - means
        return parts if self.block == 1 else self.sum_blocks(parts.T).T / np.sqrt(self.block)

    def sum_blocks(self, values: Floats) -> Floats:
        """Return the moving sums of `block` values along the last axis, circular within each stratum."""
        if self.block == 1:
            return values
        sums = np.empty(values.shape)
        for stratum in range(self.strata.max() + 1):
            members = np.flatnonzero(self.strata == stratum)
            running = np.cumsum(values[..., np.concatenate([members[-self.block :], members])], axis=-1)
            sums[..., members] = running[..., self.block :] - running[..., : -self.block]
        return sums


def _sum_rows(groups: Ints, values: Floats) -> Floats:
    """Return the sum of each group's rows. The groups are numbered from 0, and none is empty."""
    if not groups.any():
        return values.sum(axis=0, keepdims=True)
    sizes = np.bincount(groups)
    return np.add.reduceat(values[np.argsort(groups, kind="stable")], np.cumsum(sizes) - sizes)


def create_sampling_design(
    units: Units, cluster: Any = None, strata: Any = None, block: int | None = None, data: Sequence[Any] = ()
) -> Design:
    """Return the design that the user's options describe.

    `cluster` and `strata` are labels, or the name of a variable or column that is looked up in each of `data` in turn.
    """
    if cluster is not None and block is not None:
        raise ArgumentError(
            "Give cluster or block, not both: a cluster already keeps its dependent rows together. "
            "For several series, give block and name the series with strata."
        )
    labels = {
        option: read_labels(option, value, data)
        for option, value in (("cluster", cluster), ("strata", strata))
        if value is not None
    }
    expanded = None
    if any(
        len(values) == units.observation_count and units.expand_to_weights(values) is None
        for values in labels.values()
    ):
        expanded, units = units, Units.from_row_count(units.observation_count)
    codes = {option: _encode_labels(option, values, units) for option, values in labels.items()}
    stratum = codes.get("strata", np.zeros(len(units), dtype=np.intp))

    if cluster is not None:
        stratum = _find_cluster_strata(codes["cluster"], stratum)
        design = Design(np.ones_like(stratum), stratum, codes["cluster"], expanded=expanded)
    else:
        stratum = _number_by_appearance(stratum * (units.samples.max() + 1) + units.samples)
        design = Design(units.counts, stratum, None, _validate_block_length(block, units, stratum), expanded)
    if np.bincount(design.strata, design.counts).max() < 2:
        unit = "observation" if cluster is None else "cluster"
        raise ArgumentError(
            f"There is only one {unit}{'' if strata is None else ' in each stratum'}, so every weight would be 1 "
            "and the spread zero. Reweighting needs several."
        )
    return design


def split_cluster_factors(cluster: Any) -> list[Any]:
    """Return the name or the labels of each factor in the `cluster` argument.

    Several factors are a list of names, a list of label arrays, or the columns of a DataFrame.
    """
    if hasattr(cluster, "columns"):
        return [cluster[name] for name in cluster.columns]
    if isinstance(cluster, list | tuple) and 0 < len(cluster) <= _MAX_FACTORS:
        names = [factor for factor in cluster if isinstance(factor, str)]
        if len(set(names)) == len(names) and all(isinstance(factor, Sized) for factor in cluster):
            return list(cluster)
    return [] if cluster is None else [cluster]


def read_labels(option: str, value: Any, data: Sequence[Any]) -> np.ndarray:
    """Return the labels of one factor. A name is looked up in each of `data` in turn."""
    if option == "cluster":
        value, *other_factors = split_cluster_factors(value)
        if other_factors:
            raise ArgumentError(
                f"cluster has {len(other_factors) + 1} factors, but random weights can follow only one. Use "
                "jackknife or compare for multiway clustering. If the factors are nested, give only the outermost."
            )
    if not isinstance(value, str):
        return np.asarray(read_column({option: value}, option))
    for source in data:
        if source is not None and (values := read_column(source, value)) is not None:
            return values
    raise ArgumentError(f"{option} is {value!r}, but the data have no variable or column of that name.")


def _encode_labels(option: str, labels: np.ndarray, units: Units) -> Ints:
    values = units.expand_to_weights(labels) if labels.ndim == 1 else None
    if values is None:
        rows = units.rows.max() + 1
        raise ArgumentError(
            f"{option} has shape {labels.shape}. It needs one label for each of the {rows:,} "
            f"{'observations' if rows == units.observation_count else 'rows'}."
        )
    return _number_by_appearance(values)


def _number_by_appearance(labels: np.ndarray) -> Ints:
    """Number the labels from 0, so that their spelling does not change the draws."""
    _, first, codes = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[codes]


def _find_cluster_strata(clusters: Ints, strata: Ints) -> Ints:
    cluster_strata = strata[np.unique(clusters, return_index=True)[1]]
    if (is_split := cluster_strata[clusters] != strata).any():
        raise ArgumentError(
            f"Observation {is_split.argmax() + 1} is in another stratum than the rest of its cluster. Each cluster "
            "must lie within one stratum: if cluster labels start again in each, make them unique."
        )
    return cluster_strata


def _validate_block_length(block: int | None, units: Units, strata: Ints) -> int:
    if block is None:
        return 1
    block = validate_integer("block", block, 1, 10**9)
    if (units.counts != 1).any():
        raise ArgumentError(
            "block needs a series of rows, but the observations here are counted, and a count keeps no order. "
            'If each row is a point in time, give unit="row".'
        )
    shortest = np.bincount(strata).min()
    if block > max(1, shortest // 2):
        raise ArgumentError(
            f"block is {block:,}, but {'the shortest' if strata.any() else 'the'} series has {shortest:,} rows, "
            f"which leaves too few blocks to show the spread. Try about {round(shortest ** (1 / 3)) + 1}."
        )
    return block
