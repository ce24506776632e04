"""Weight schemes: the weights of each draw. Random weights are generated on demand, and never all stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bbstan.errors import ArgumentError
from bbstan.model.weighted.design import Design, Units, create_sampling_design
from bbstan.numerics.arrays import Floats, Ints
from bbstan.runtime.console import log_message
from bbstan.runtime.seeds import create_random_stream
from bbstan.runtime.validation import validate_choice

DEFAULT_DRAWS = 1000

OBSERVATIONS, PRIOR, STARTS = range(3)
"""Separate streams, so that one option does not change the random numbers of another."""


def get_stream_group_size(count: int) -> int:
    """Return how many consecutive draws share a random stream, whose creation costs as much as 4,000 weights."""
    return min(32, max(4, 2**17 // count))


def find_stream_groups(start: int, stop: int, size: int) -> range:
    """Return the indices of the groups that hold the draws from `start` up to `stop`."""
    return range(start // size, -(-stop // size))


@dataclass(frozen=True)
class RandomWeights:
    """Rubin's (1981) Dirichlet weights, or Efron's (1979) resampling counts.

    The weight of a count is the mean of its observations' weights, drawn in one step. With blocks, multinomial
    weights are the circular block bootstrap of Politis and Romano (1992), and Dirichlet weights its smooth analogue.
    """

    kind: str
    design: Design
    seed: int

    @property
    def has_zeros(self) -> bool:
        return self.kind == "multinomial"

    def get_rows(self, start: int, stop: int) -> Floats:
        """Return the weights of the draws from `start` up to `stop`, one row a draw."""
        design = self.design
        if self.kind == "dirichlet" and design.block == 1 and (design.counts == 1).all():
            rows = _draw_exponentials(self.seed, start, stop, len(design.counts))
        else:
            rows = self._draw_by_group(start, stop)
        strata, counts = design.strata, design.counts
        if design.block > 1:
            rows = np.maximum(design.sum_blocks(rows), 0)  # A difference of running sums can round below 0.
        if design.clusters is not None:
            rows = rows.take(design.clusters, axis=1)
            strata, counts = strata[design.clusters], counts[design.clusters]
        if self.kind == "dirichlet" or design.block > 1:
            _normalize_strata(rows, strata, counts)
        if (counts != 1).any():
            rows = np.divide(rows, counts, out=np.ones_like(rows), where=counts > 0)
        return rows if design.expanded is None else design.expanded.average_observations(rows)

    def _draw_by_group(self, start: int, stop: int) -> Floats:
        design, size = self.design, get_stream_group_size(self.design.count)
        groups = find_stream_groups(start, stop, size)
        drawn = np.empty((len(groups), size, len(design.counts)))
        draw = _draw_gamma if self.kind == "dirichlet" else _draw_resample
        for group, out in zip(groups, drawn, strict=True):
            draw(design, create_random_stream(self.seed, OBSERVATIONS, group), out)
        return drawn.reshape(-1, len(design.counts))[start % size :][: stop - start]


def _draw_exponentials(seed: int, start: int, stop: int, count: int) -> Floats:
    """Draw Exp(1) weights as minus the log of a uniform number, in single precision.

    That is twice as fast as numpy's sampler. Each takes exactly 32 random bits, so one stream serves all draws
    and can skip to any of them.
    """
    words = (count + 1) // 2
    generator = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(OBSERVATIONS,))).advance(
        start * words
    )
    uniform = generator.random_raw((stop - start, words)).view(np.uint32)[:, :count].astype(np.float32)
    # Strictly between 0 and 1, so that no weight is infinite or zero.
    uniform += np.float32(0.5)
    uniform *= np.float32(2.0**-32 - 2.0**-55)
    return np.negative(np.log(uniform, out=uniform), out=uniform).astype(float)


def _draw_gamma(design: Design, rng: np.random.Generator, out: Floats) -> None:
    """A count holds the sum of several Exp(1) weights, and a block a share of one."""
    rng.standard_gamma(design.counts / design.block, out=out)


def _draw_resample(design: Design, rng: np.random.Generator, out: Floats) -> None:
    """Draw how often each sampling unit is selected, or starts a block, when each stratum is resampled."""
    strata, sizes = design.strata, np.bincount(design.strata)
    if design.block > 1 or (design.counts != 1).any():
        for stratum in range(len(sizes)):
            counts = design.counts[strata == stratum]
            sample_size = -(-counts.sum() // design.block)
            out[:, strata == stratum] = rng.multinomial(
                sample_size, counts / max(counts.sum(), 1), size=len(out)
            )
    elif len(sizes) == 1:
        out[:] = _bincount_rows(rng.integers(len(strata), size=out.shape), len(strata))
    else:
        first_of_stratum = np.cumsum(sizes) - sizes
        positions = first_of_stratum[strata] + rng.integers(sizes[strata], size=out.shape)
        out[:] = _bincount_rows(np.argsort(strata, kind="stable")[positions], len(strata))


def _normalize_strata(rows: Floats, strata: Ints, counts: Ints) -> None:
    """Scale in place, so that each stratum's weights add up to its number of observations."""
    if not strata.any():
        rows *= counts.sum() / rows.sum(axis=1, keepdims=True)
        return
    totals = _bincount_rows(np.broadcast_to(strata, rows.shape), strata.max() + 1, rows)
    totals[totals == 0] = 1  # a stratum of empty counts
    rows *= (np.bincount(strata, counts) / totals)[:, strata]


def _bincount_rows(bins: Ints, width: int, amounts: Floats | None = None) -> Any:
    """Apply `np.bincount` to each row."""
    flat = (bins + width * np.arange(len(bins))[:, None]).ravel()
    sums = np.bincount(flat, None if amounts is None else amounts.ravel(), width * len(bins))
    return sums.reshape(-1, width)


@dataclass(frozen=True)
class GivenWeights:
    """Weights that the user supplied. `values` begins at draw `first`."""

    values: Floats
    first: int = 0

    @property
    def has_zeros(self) -> bool:
        return not self.values.all()

    def get_rows(self, start: int, stop: int) -> Floats:
        return self.values[start - self.first : stop - self.first]


WeightScheme = RandomWeights | GivenWeights


def create_weight_scheme(
    weights: Any,
    units: Units,
    seed: int,
    *,
    cluster: Any = None,
    strata: Any = None,
    block: int | None = None,
    data: Sequence[Any] = (),
) -> WeightScheme:
    """Check the user's options about weights, and return the scheme that they describe.

    Parameters
    ----------
    weights : "dirichlet", "multinomial" or array
        An array has one row a draw, and is used as it is.
    units : Units
        What the weights stand for: `WeightedModel.units`, or `Units.plain(n)` for n rows.
    seed : int
    cluster, strata : array or str, optional
        A label for each row, or the name of the variable or column that holds them. The rows of a cluster
        share a weight. The weights of a stratum keep their total.
    block : int, optional
        How many neighbouring rows are resampled together, for a series of dependent rows.
    data : sequence
        The data sets in which to look up a name, in turn.
    """
    if isinstance(weights, str):
        validate_choice("weights", weights, ("dirichlet", "multinomial"))
        return RandomWeights(weights, create_sampling_design(units, cluster, strata, block, data), seed)
    if cluster is not None or strata is not None or block is not None:
        raise ArgumentError(
            "block, cluster and strata shape random weights. Leave them out when you give your own."
        )
    return _validate_given_weights(weights, units)


def resolve_draw_count(scheme: WeightScheme, draws: int | None, default: int = DEFAULT_DRAWS) -> int:
    """Return the number of draws, which given weights determine."""
    if isinstance(scheme, RandomWeights):
        return draws or default
    if draws not in (None, len(scheme.values)):
        raise ArgumentError(
            f"draws is {draws:,}, but weights has {len(scheme.values):,} rows. Leave draws out."
        )
    return len(scheme.values)


def draw_prior_weights(setting: float | str, seed: int, start: int, stop: int) -> Floats:
    """Return the prior's weight in each draw. "random" is the common Exp(1) weight of Newton, Polson and Xu (2021)."""
    if not isinstance(setting, str):
        return np.full(stop - start, setting)
    groups = find_stream_groups(start, stop, 256)
    drawn = np.concatenate(
        [create_random_stream(seed, PRIOR, group).standard_exponential(256) for group in groups]
    )
    return drawn[start % 256 :][: stop - start]


def _validate_given_weights(weights: Any, units: Units) -> GivenWeights:
    try:
        values = np.array(weights, dtype=float, order="C")
    except (TypeError, ValueError):
        raise ArgumentError("weights must be 'dirichlet', 'multinomial' or an array of numbers.") from None
    if values.ndim == 1 or (len(units) > 1 and values.shape == (len(units), 1)):
        raise ArgumentError(
            "weights is a single vector, which would give one draw and no spread. If these are survey weights, "
            "multiply each row's term by them in the program or the statistic, and leave weights out: the random "
            "weights then multiply them. For one fit at just these weights, give weights=[vector]."
        )
    if values.ndim != 2 or not len(values):
        raise _create_shape_error(values, units)
    is_invalid = ~(np.isfinite(values) & (values >= 0))
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        raise ArgumentError(
            f"weights[{row}, {column}] is {values[row, column]:g}. Weights must be finite and at least 0."
        )
    if not values.any(axis=1).all():
        raise ArgumentError(
            f"weights[{values.any(axis=1).argmin()}] is all zero, which leaves that draw no data."
        )
    per_weight = units.expand_to_weights(values)
    if per_weight is None and values.shape[1] != units.observation_count:
        raise _create_shape_error(values, units)
    if values.shape[1] > 2 and np.allclose(values.sum(axis=1), 1):
        log_message(
            "These weights sum to 1, so the data count as one observation. Multiply them by their number for mean 1."
        )
    return GivenWeights(
        units.average_observations(values) if per_weight is None else np.ascontiguousarray(per_weight)
    )


def _create_shape_error(values: Floats, units: Units) -> ArgumentError:
    unit = "an observation" if len(units) == units.observation_count else "for each row or count"
    return ArgumentError(
        f"weights has shape {values.shape}. It needs one row a draw, each of {len(units):,} weights: one {unit}."
    )
