"""Which coordinates each term of a sum reads, found by perturbing sets of coordinates and observing the terms."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Bools, Ints

ChangeDetector = Callable[[list[Ints]], Bools]
"""For each of several sets of coordinates, which terms change when that set is perturbed: (sets, terms)."""

MAX_PATH_LENGTH = 60
"""The most effects on one path, and so the most that one term may read. Time grows with the cube of this number."""

MAX_SPLIT_DEPTH = 7
"""Enough for terms that read 64 evenly spaced elements of one variable. The cost doubles with each split."""


class Incidence(NamedTuple):
    """The pairs (terms[i], coordinates[i]) of a term and a coordinate that it reads."""

    terms: Ints
    coordinates: Ints

    def add_pairs(self, terms: Ints, coordinates: Ints) -> "Incidence":
        return Incidence(np.append(self.terms, terms), np.append(self.coordinates, coordinates))


def find_incidence(detect_changes: ChangeDetector, coordinates: Ints) -> Incidence | None:
    """Find the terms that read each coordinate. Return None if some term reads too many to identify them.

    This is group testing. Each bit of an index splits the coordinates in two. A term that reads a single coordinate
    changes with exactly one half for every bit, which encodes that coordinate's index. If terms read several, the
    coordinates are split by the bit that separates the most terms, and each half is tested recursively.

    Parameters
    ----------
    detect_changes : callable
    coordinates : array of int
        One variable's coordinates, in the variable's shape, so that each axis has separate bits.
    """
    indices = np.indices(coordinates.shape).reshape(coordinates.ndim, -1)
    bits = [
        (index >> shift) & 1 == 1
        for index, size in zip(indices, coordinates.shape, strict=True)
        for shift in range(int(size - 1).bit_length())
    ]
    bit_matrix = np.reshape(bits, (-1, coordinates.size)).astype(bool)
    return _decode_incidence(detect_changes, coordinates.ravel(), bit_matrix, 0)


def _decode_incidence(
    detect_changes: ChangeDetector, coordinates: Ints, bits: Bools, depth: int
) -> Incidence | None:
    """`bits` has a row for each bit and a column for each coordinate."""
    bits = bits[bits.any(axis=1) & ~bits.all(axis=1)]
    if not len(bits):
        terms = np.flatnonzero(detect_changes([coordinates])[0])
        return Incidence(terms, np.full(len(terms), coordinates[0]))
    reads_set, reads_clear = np.split(detect_changes([coordinates[half] for half in (*bits, *~bits)]), 2)
    separated_counts = (reads_set & reads_clear).sum(axis=1)
    if not separated_counts.any():
        # A term whose change is lost to rounding for some bit is treated as reading no coordinate.
        terms = np.flatnonzero((reads_set | reads_clear).all(axis=0))
        powers = 1 << np.arange(len(bits))
        coordinate_codes, term_codes = powers @ bits, powers @ reads_set[:, terms]
        order = np.argsort(coordinate_codes)
        matches = order[np.searchsorted(coordinate_codes[order], term_codes).clip(max=len(order) - 1)]
        return Incidence(terms, coordinates[matches])
    if depth == MAX_SPLIT_DEPTH or (
        depth == 0 and _has_wide_term(detect_changes, coordinates, separated_counts)
    ):
        return None
    mask = bits[separated_counts.argmax()]
    first = _decode_incidence(detect_changes, coordinates[mask], bits[:, mask], depth + 1)
    if first is None:
        return None
    second = _decode_incidence(detect_changes, coordinates[~mask], bits[:, ~mask], depth + 1)
    return None if second is None else first.add_pairs(*second)


def _has_wide_term(detect_changes: ChangeDetector, coordinates: Ints, separated_counts: Ints) -> bool:
    """Return True if a term changes with each of more than `MAX_PATH_LENGTH` interleaved sets of the coordinates.

    That shows a dense dependence, as in a Gaussian process, at a small part of the cost of identifying it.
    """
    set_count = MAX_PATH_LENGTH + 1
    if len(coordinates) < set_count or 2 ** np.count_nonzero(separated_counts) < set_count:
        return False
    return bool(
        detect_changes([coordinates[start::set_count] for start in range(set_count)]).all(axis=0).any()
    )
