"""Duplicate output columns, which are calibrated once."""

import numpy as np

import bbstan
from bbstan.inference.calibration.duplicates import find_distinct_columns


def test_columns_are_duplicates_only_if_finite_and_equal_in_every_table():
    first = np.array([[1, 2, 1, 1, np.nan, np.nan, np.inf, np.inf], [2, 1, 2, 2, 0, 1, 0, 1]])
    distinct, indices = find_distinct_columns(first, np.array([[0, 0, 0, 1, 0, 0, 0, 0]]))
    assert distinct[indices].tolist() == [0, 1, 0, 3, 4, 5, 6, 7]


def test_duplicate_columns_have_the_intervals_of_their_originals():
    code = """data { int N; vector[N] y; } parameters { real mu; real<lower=0> s; } model { y ~ normal(mu, s); }
    generated quantities { %s }"""
    data = {"y": np.random.default_rng(0).exponential(size=30)}
    single, repeated = (
        bbstan.bootstrap(bbstan.Model(code % quantities, data), 100, seed=1).calibration
        for quantities in ("vector[2] v = [mu / s, s]';", "vector[5] v = [s, mu / s, mu, s, mu / s]';")
    )
    for name in ("standard_error", "degrees_of_freedom", "bias"):
        np.testing.assert_allclose(getattr(repeated, name), getattr(single, name)[[0, 1, 3, 2, 0, 3, 2]])
