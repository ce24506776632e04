import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bbstan.numerics.resampling import resample_systematic


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=30).filter(any), st.integers(1, 500))
def test_counts_are_within_one_of_their_expectation(weights, count):
    weights = np.array(weights, dtype=float)
    indices = resample_systematic(weights, count, np.random.default_rng(count))
    assert (np.abs(np.bincount(indices, minlength=len(weights)) - count * weights / weights.sum()) < 1).all()
