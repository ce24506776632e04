"""Columns of other names, and data that are replaced after a model is built."""

import numpy as np
import pandas as pd
import pytest

import bbstan
from bbstan.errors import DataError

CODE = """data { int N, J; array[N] int<lower=1, upper=J> g; vector[N] y; }
    parameters { vector[J] a; } model { y ~ normal(a[g], 1); }"""
TABLE = pd.DataFrame({"county": ["b", "a", "b"], "test score": [1.0, np.nan, 3.0], "y": [7.0, 8.0, 9.0]})
COLUMNS = {"g": "county", "y": "test score"}


def test_a_vector_is_read_from_a_column_of_another_name():
    model = bbstan.Model(CODE, TABLE, design=COLUMNS, drop_missing=True)
    assert model.data["y"].tolist() == [1, 3] and model.labels["a"] == [["b"]]
    with pytest.raises(DataError, match="no column 'scores'"):
        bbstan.Model(CODE, TABLE, design={"g": "county", "y": "scores"})
    with pytest.raises(DataError, match='"g": "COLUMN"'):
        bbstan.Model(CODE, TABLE)


def test_with_data_infers_sizes_and_labels_again():
    model = bbstan.Model(CODE, {"g": ["b", "a", "b"], "y": [1.0, 2.0, 3.0]})
    larger = model.with_data(g=["c", "a", "d", "d"], y=[1.0, 2.0, 3.0, 5.0])
    assert (larger.data["N"], larger.dims, larger.labels["a"]) == (4, 3, [["a", "c", "d"]])
    assert larger.log_density([2.0, 1.0, 4.0]) == -1
    smaller = model.with_data(g=[1], y=[4.0])
    assert (smaller.data["N"], smaller.dims, smaller.log_density([2.0, 0.0])) == (1, 2, -2)
    assert model.with_data(y=[0.0, 0.0, 0.0]).labels == smaller.labels == model.labels
    with pytest.raises(DataError, match=r"3 values|2 values"):
        model.with_data(y=[1.0, 2.0])
