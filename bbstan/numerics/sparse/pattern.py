"""The sparsity pattern of a Hessian, found by perturbing sets of coordinates and observing which gradients change."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bbstan.errors import ConvergenceError, LimitExceededError
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.numerics.target import Target


class _PatternSettings(NamedTuple):
    step: float = 0.01
    """In unconstrained units. It need not be small, since only whether a gradient changes is used."""
    rounding_tolerance: float = 1e-12
    """A smaller relative change in a gradient is rounding."""
    min_bucket_count: int = 16
    max_fill: float = 0.3
    """The share of buckets that may change one row. Under a half, false candidates die out as their ranges halve."""
    max_entries: int = 20_000_000
    """Their indices take 320 MB."""
    max_mean_degree: int = 400
    min_entry_limit: int = 2_000_000
    """A pattern may have this many entries at any degree. One that exceeds both takes seconds for each factor."""
    batch_elements: int = 2_000_000


_SETTINGS = _PatternSettings()


@dataclass(frozen=True, eq=False)
class Pattern:
    """The off-diagonal entries of a symmetric matrix, in both triangles, sorted by row and then by column."""

    size: int
    rows: Ints
    columns: Ints

    @classmethod
    def from_entries(cls, size: int, rows: Ints, columns: Ints) -> "Pattern":
        keys = np.concatenate([rows * size + columns, columns * size + rows])[np.tile(rows != columns, 2)]
        keys.sort()
        return cls(size, *np.divmod(keys[np.diff(keys, prepend=-1) > 0], size))

    @cached_property
    def degrees(self) -> Ints:
        return np.bincount(self.rows, minlength=self.size)

    @cached_property
    def _row_starts(self) -> list[int]:
        return [0, *np.cumsum(self.degrees).tolist()]

    def get_neighbors(self, row: int) -> Ints:
        return self.columns[self._row_starts[row] : self._row_starts[row + 1]]

    def select_coordinates(self, mask: Bools) -> "Pattern":
        """Return the entries whose row and column are both in `mask`, with unchanged indices."""
        is_kept = mask[self.rows] & mask[self.columns]
        return Pattern(self.size, self.rows[is_kept], self.columns[is_kept])


class _Prober:
    """Perturbs buckets of `coordinates` at one point. Indices are positions in `coordinates`."""

    def __init__(self, target: Target, point: Floats, coordinates: Ints, scale: float) -> None:
        self.target, self.point, self.coordinates = target, point, coordinates
        self.rng = np.random.default_rng(0)
        self.steps = scale * _SETTINGS.step * self.rng.uniform(0.5, 1, len(coordinates))

    def iter_changes(self, indices: Ints, buckets: Ints, bucket_count: int) -> Iterator[tuple[int, Bools]]:
        """Yield the first bucket of each batch, and which gradients each of its buckets changes."""
        batch_size = max(1, _SETTINGS.batch_elements // len(self.point))
        for first in range(0, bucket_count, batch_size):
            count = min(batch_size, bucket_count - first)
            in_batch = (buckets >= first) & (buckets < first + count)
            points, moved = np.tile(self.point, (count + 1, 1)), indices[in_batch]
            points[buckets[in_batch] - first + 1, self.coordinates[moved]] += self.steps[moved]
            gradients = self.target.log_density(points)[1][:, self.coordinates]
            if not np.isfinite(gradients).all():
                raise ConvergenceError("The gradient is not finite near the point that sets the sparsity.")
            changes = np.abs(gradients[1:] - gradients[0])
            yield first, changes > _SETTINGS.rounding_tolerance * np.abs(gradients[0])

    def probe_buckets(self, indices: Ints, buckets: Ints, bucket_count: int) -> Bools:
        """Return an array of shape (buckets, indices) that says which bucket changes which index's gradient."""
        batches = self.iter_changes(indices, buckets, bucket_count)
        return np.concatenate([changes[:, indices] for _, changes in batches])

    def probe_columns(self, indices: Ints, known_entries: Ints) -> Ints:
        """Append the rows and columns of the entries in the columns `indices`, at one gradient each."""
        entries, entry_count = [known_entries], known_entries.shape[1]
        limits = _SETTINGS.min_entry_limit, _SETTINGS.max_entries
        max_entries = np.clip(_SETTINGS.max_mean_degree * len(self.coordinates), *limits)
        for first, changes in self.iter_changes(indices, np.arange(len(indices)), len(indices)):
            columns, rows = np.nonzero(changes)
            entries.append(np.stack([rows, indices[first + columns]]))
            entry_count += len(rows)
            if entry_count > max_entries:
                raise LimitExceededError(f"The Hessian has more than {max_entries:,} entries.")
        return np.hstack(entries)

    def decode_entries(self, indices: Ints, bucket_count: int) -> Ints:
        """Return the entries among `indices`, each of whose rows has far fewer than `bucket_count`.

        Every row keeps the ranges of columns that may hold an entry. Each level halves the ranges, hashes them into
        buckets, and drops a row's range if that bucket leaves the row's gradient unchanged.
        """
        count = len(indices)
        positions = np.arange(count)
        rows, ranges = positions, np.zeros(count, dtype=np.intp)

        def filter_ranges(shift: int) -> Bools:
            hashes = self.rng.integers(bucket_count, size=((count - 1) >> shift) + 2)
            return self.probe_buckets(indices, hashes[positions >> shift], bucket_count)[hashes[ranges], rows]

        for shift in reversed(range((count - 1).bit_length())):
            rows, ranges = np.repeat(rows, 2), np.add.outer(2 * ranges, np.arange(2)).ravel()
            is_kept = filter_ranges(shift) & (ranges << shift < count)
            rows, ranges = rows[is_kept], ranges[is_kept]
        while not (is_kept := filter_ranges(0)).all():
            rows, ranges = rows[is_kept], ranges[is_kept]
        return indices[np.stack([rows, ranges])]


def find_pattern(target: Target, point: Floats, coordinates: Ints, scale: float = 1.0) -> Pattern:
    """Return the pattern of the Hessian among `coordinates`, as positions in that array.

    It takes one gradient for each dense column. The rest take a number that is proportional to their largest degree
    and to the logarithm of their count, and never much more than one each. `scale` multiplies the perturbations.

    Raises
    ------
    ConvergenceError
        If the gradient is not finite near `point`.
    LimitExceededError
        If the pattern is too large to store.
    """
    prober, remaining = _Prober(target, point, coordinates, scale), np.arange(len(coordinates))
    entries, bucket_count = np.empty((2, 0), dtype=np.intp), _SETTINGS.min_bucket_count
    while len(remaining) > (decoding_cost := bucket_count * (len(remaining).bit_length() + 4)):
        buckets = prober.rng.integers(bucket_count, size=len(remaining))
        is_dense = prober.probe_buckets(remaining, buckets, bucket_count).mean(axis=0) > _SETTINGS.max_fill
        if not is_dense.any():
            entries = np.hstack([entries, prober.decode_entries(remaining, bucket_count)])
            return Pattern.from_entries(len(coordinates), *entries)
        if is_dense.sum() > decoding_cost:
            bucket_count *= 2
            continue
        entries, remaining = prober.probe_columns(remaining[is_dense], entries), remaining[~is_dense]
        bucket_count = _SETTINGS.min_bucket_count
    return Pattern.from_entries(len(coordinates), *prober.probe_columns(remaining, entries))
