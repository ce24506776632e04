"""Ranks of draws, and their normal scores."""

from functools import lru_cache
from statistics import NormalDist

import numpy as np

from bbstan.numerics.arrays import Floats, Ints


@lru_cache(maxsize=8)
def compute_normal_scores(count: int, offset: float = 0.5, step: float = 1.0) -> Floats:
    """Return the normal quantiles at (rank - offset) / (count + 1 - 2 offset), for ranks 1 to `count` by `step`."""
    probabilities = (np.arange(1, count + step / 2, step) - offset) / (count + 1 - 2 * offset)
    scores = np.array(list(map(NormalDist().inv_cdf, probabilities.tolist())))
    scores.flags.writeable = False
    return scores


def assign_by_rank(rows: Floats, scores: Floats) -> Floats:
    """Give each element the score of its rank within its row. Ties are broken arbitrarily."""
    assigned = np.empty(rows.shape)
    for row, output in zip(rows, assigned, strict=True):
        output[row.argsort()] = scores
    return assigned


def normalize_ranks(values: Floats, order: Ints) -> Floats:
    """Return Blom's normal scores of the ranks of `values`, whose argsort is `order`. Ties share their mean rank."""
    sorted_values, half_rank_scores = values[order], compute_normal_scores(len(values), 3 / 8, 0.5)
    bounds = np.concatenate([[True], sorted_values[1:] != sorted_values[:-1], [True]]).nonzero()[0]
    scores = np.empty(len(values))
    scores[order] = half_rank_scores[bounds[:-1] + bounds[1:] - 1].repeat(bounds[1:] - bounds[:-1])
    return scores
