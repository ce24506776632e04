"""Every method refuses a result of too many draws times columns before it fits anything."""

from types import SimpleNamespace

import psutil
import pytest

import bbstan
from bbstan.errors import LimitExceededError

CODE = """
data { int N; vector[N] y; }
transformed data { int M = 1000 * N; }
parameters { real mu; }
model { y ~ normal(mu, 1); }
generated quantities { vector[M] wide = rep_vector(mu, M); }
"""
METHODS = ["sample", "bootstrap", "laplace", "variational", "multimodal", "jackknife", "bagged", "compare"]


@pytest.fixture(scope="module")
def model():
    return bbstan.Model(CODE, {"y": [0.1, 0.7, -0.4, 1.2, 0.3]})


@pytest.mark.parametrize("method", METHODS)
def test_oversized_result_is_refused(model, method):
    with pytest.raises(LimitExceededError, match="1,000,000 draws of 5,001 columns"):
        getattr(bbstan, method)(model, draws=1_000_000, seed=1)


def test_limit_follows_a_small_memory(model, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * 5001 * 3000))
    assert model.validate_draw_count(3000) == 3000
    with pytest.raises(LimitExceededError, match="At most 3,000 draws"):
        bbstan.sample(model, draws=3001, seed=1)
