"""Text columns, design formulas and missing values, from a raw table to a model."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bbstan
from bbstan.data import read_column
from bbstan.errors import DataError

EXAMPLES = Path(__file__).parents[2] / "examples"
GROUPS = "int N; int J; array[N] int<lower=1, upper=J> site;"
REGRESSION = "int N; int K; matrix[N, K] X; vector[N] y;"
TABLE = pd.DataFrame(
    {"age": [30, 40, 50, 20], "site": ["b", "a", "c", "b"], "y": [1.0, 2, 3, 5], "dose.mg": [1, 2, 2, 1]}
)


def make_model(block, data, parameters="real b;", statements="", **options):
    return bbstan.Model(
        f"data {{ {block} }} parameters {{ {parameters} }} model {{ {statements} }}", data, **options
    )


def test_the_example_agrees_with_least_squares():
    options = {"design": {"X": "age + treatment"}, "drop_missing": True}
    model = bbstan.Model(EXAMPLES / "clinics.stan", EXAMPLES / "clinics.csv", **options)
    table = pd.read_csv(EXAMPLES / "clinics.csv").dropna()
    columns = np.column_stack([pd.get_dummies(table.site), table.age, table.treatment == "drug"]).astype(
        float
    )
    slopes = np.linalg.lstsq(columns, table.y)[0][-2:]
    fit = bbstan.laplace(model, seed=1)
    np.testing.assert_allclose(fit.stan_variable("b").mean(axis=0), slopes, rtol=0.02)
    for record in (model.to_record(), bbstan.Model.from_record(model.to_record()).to_record()):
        assert record.labels["a"] == [["harbour", "hill", "market", "river"]]
        assert record.labels["b"] == [["age", "treatment=drug"]]
        assert "Dropped 2 of 60 rows for missing values in age." in record.notes
    assert (
        read_column(pickle.loads(pickle.dumps(model.original_data)), "site").tolist() == table.site.tolist()
    )


@pytest.mark.parametrize("data", [TABLE, TABLE.to_dict("list"), {"site": np.array(["b ", "a", "c", "b"])}])
def test_text_is_coded_in_sorted_order(data):
    model = make_model(GROUPS, data, "matrix[2, J] a;")
    assert (model.data["J"], model.data["site"].tolist()) == (3, [2, 1, 3, 2])
    assert model.to_record().labels == {"a": [None, ["a", "b", "c"]]}


def test_indexes_with_one_bound_share_their_codes():
    data = pd.DataFrame({"home": ["b", "c"], "away": pd.Categorical(["a", "b"])})
    model = make_model("int N; int J; array[N] int<lower=1, upper=J> home, away;", data)
    assert (model.data["J"], model.data["home"].tolist(), model.data["away"].tolist()) == (3, [2, 3], [1, 2])
    with pytest.raises(DataError, match="'b' would get another code"):
        make_model("int N; array[N] int<lower=1> home, away;", data.astype(str))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"site": ["1", "2", "3x"]}, r"site\[3\]: '3x' is not a number"),
        ({"site": ["a", None, "b"]}, r"site\[2\]: the value is missing.*drop_missing"),
        ({"site": ["a", "c"], "J": 3}, "2 labels.*that bound is 3"),
    ],
)
def test_invalid_index_labels(data, message):
    with pytest.raises(DataError, match=message):
        make_model(GROUPS, data)


def test_an_ordinal_outcome_is_not_sorted():
    grades = ["low", "high", "medium"]
    program = ("ordered[J - 1] c;", "for (n in 1:N) site[n] ~ ordered_logistic(0, c);")
    with pytest.raises(DataError, match="site is ordinal"):
        make_model(GROUPS, {"site": grades}, *program)
    ordered = pd.Categorical(grades, ["low", "medium", "high"])
    assert make_model(GROUPS, {"site": ordered}, *program).data["site"].tolist() == [1, 3, 2]


def test_levels_and_centring_use_complete_rows():
    data = TABLE.assign(y=[1, None, 3, 5], unused=np.nan, town=["p", None, "q", "r"])
    block = REGRESSION + GROUPS.removeprefix("int N;")
    model = make_model(block, data, design={"X": "center(age) + site"}, drop_missing=True)
    assert (model.data["N"], model.data["J"], model.data["site"].tolist()) == (3, 2, [1, 2, 1])
    np.testing.assert_allclose(model.data["X"], [[1, -10 / 3, 0], [1, 50 / 3, 1], [1, -40 / 3, 0]])
    assert read_column(model.original_data, "town").tolist() == ["p", "q", "r"]


def test_drop_missing_on_a_mapping():
    block = REGRESSION + "vector[K] prior;"
    data = {"N": 2, "X": [[1, 2, 3], [4, 5, 6]], "y": [None, 7], "prior": [0, 0, 0]}
    model = make_model(block, data, drop_missing=True)
    assert (model.data["N"], model.data["X"].tolist(), model.data["y"].tolist()) == (1, [[4, 5, 6]], [7])
    with pytest.raises(DataError, match=r"prior\[2\]: the value is missing"):
        make_model(block, data | {"y": [1, 2], "prior": [0, None, 0]}, drop_missing=True)
    with pytest.raises(DataError, match="lengths may count them"):
        make_model(block + "array[2] int lengths;", data | {"lengths": [1, 1]}, drop_missing=True)


def test_drop_missing_ignores_short_columns_and_preserves_line_numbers(tmp_path):
    path = tmp_path / "data.csv"
    block = "int N; vector<lower=0>[N] y; vector[2] prior; real s;"
    path.write_text("y,prior,s\nNA,7,0.5\n2,8,\n4,,\n9,,\n")
    data = make_model(block, path, drop_missing=True).data
    assert (data["y"].tolist(), data["prior"].tolist(), data["s"]) == ([2, 4, 9], [7, 8], 0.5)
    path.write_text("y,prior,s\nNA,7,0.5\n2,8,\n-4,,\n9,,\n")
    with pytest.raises(DataError, match="line 4, column 'y': -4 is below 0"):
        make_model(block, path, drop_missing=True)


def test_labels_that_are_not_utf8_or_differ_only_in_case(tmp_path):
    (tmp_path / "data.csv").write_bytes("site\nJosé\nJosè\nhill\nHill\n".encode("cp1252"))
    record = make_model(GROUPS, tmp_path / "data.csv", "vector[J] a;").to_record()
    assert record.labels["a"] == [["Hill", r"Jos\xe8", r"Jos\xe9", "hill"]]
    assert "'Hill', 'hill' differ only in letter case" in record.notes[0]
