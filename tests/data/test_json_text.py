import json

import numpy as np
import pytest
import stanli

from bbstan.data import parse_settings, serialize_stan_json
from bbstan.errors import ArgumentError, DataError


def test_floats_reach_stan_exactly():
    bits = np.random.default_rng(1).integers(0, 2**64, 2000, dtype=np.uint64).view(np.float64)
    edges = [np.inf, -np.inf, 5e-324, 1.7976931348623157e308, 0.1, 1e22, 2.0**63, 3.0]
    for values in (bits[np.isfinite(bits)], np.array(edges)):
        n = len(values)
        code = f"data {{ vector[{n}] a; }} parameters {{ vector[{n}] b; }} model {{ target += a' * b; }}"
        _, gradient = stanli.Model(
            stan_code=code, data=serialize_stan_json({"a": values}).decode()
        ).log_prob_grad(np.ones(n))
        np.testing.assert_array_equal(gradient, values)


def test_stan_reads_layouts_integers_and_empty_arrays():
    code = """
    data { int n; real r; matrix[2, 3] X; matrix[0, 3] A; matrix[2, 0] B; array[2, 0, 3] int C; }
    parameters { real b; }
    model { target += b * (n %/% 2 + r / 2 + 10 * X[1, 3] + 100 * cols(A) + 1000 * rows(B)); }
    """
    values = {"n": 3, "r": 3.0, "X": np.arange(6.0).reshape(3, 2).T}
    values |= {"A": np.zeros((0, 3)), "B": np.zeros((2, 0)), "C": np.zeros((2, 0, 3), dtype=int)}
    assert (
        stanli.Model(stan_code=code, data=serialize_stan_json(values).decode()).log_prob_grad(np.ones(1))[0]
        == 2342.5
    )


def test_tuples_and_numpy_scalars():
    text = serialize_stan_json({"t": [{"1": np.int32(1), "2": np.array([np.inf])}], "s": np.float32(0.1)})
    assert json.loads(text) == {"t": [{"1": 1, "2": ["Inf"]}], "s": float(np.float32(0.1))}


def test_settings():
    values = parse_settings(["N=3", "s=.5", "a=[1, 2]", "on=TRUE", "top=Inf", "e=1e-3"])
    assert values == {"N": 3, "s": 0.5, "a": [1, 2], "on": 1, "top": np.inf, "e": 0.001}
    assert type(values["N"]) is int


@pytest.mark.parametrize("settings", [["N"], ["=3"], ["N="], ["s=1,234"], ["a=[1,"], ["s=x"], ["N=1", "N=2"]])
def test_bad_settings(settings):
    with pytest.raises((ArgumentError, DataError), match="--set"):
        parse_settings(settings)
