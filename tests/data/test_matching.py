import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bbstan.data import parse_settings, prepare_data
from bbstan.errors import ArgumentError, DataError
from bbstan.frontend import Source, get_data_variables, parse

CASES = Path(__file__).parents[1] / "cases"
REGRESSION = "int<lower=1> N; int K; matrix[N, K] X; array[N] int<lower=0, upper=1> y;"
CLEAN = {"N": 3, "K": 2, "X": [[1.5, 2], [3, 4], [5, 6]], "y": [1, 0, 1]}
GROUPS = "int N; int J; array[N] int<lower=1, upper=J> g;"


def parse_declarations(block):
    return get_data_variables(parse(Source.from_text(f"data {{ {block} }}")))


@pytest.fixture
def prepare_lists(tmp_path):
    """Return the prepared values as lists. A string argument is written to a file first."""

    def prepare_lists(block, data, **extra):
        if isinstance(data, str):
            path = tmp_path / ("data.json" if data[0] in "{[" else "data.csv")
            path.write_text(data, encoding="utf-8")
            data = path
        values = prepare_data(data, parse_declarations(block), extra)
        return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in values.items()}

    return prepare_lists


@pytest.mark.parametrize(
    "data", sorted(CASES.glob("bootstrap/*/data.json")), ids=lambda path: path.parent.name
)
def test_cmdstan_json_round_trips(data):
    model = data.with_name("model.stan")
    variables = get_data_variables(parse(Source.from_text(model.read_text())))
    values = prepare_data(data, variables)
    expected = json.loads(data.read_text())
    assert list(values) == [variable.name for variable in variables]
    for name, value in values.items():
        np.testing.assert_array_equal(value, expected[name])


@pytest.mark.parametrize(
    "data",
    [
        {"X": np.asfortranarray(CLEAN["X"], dtype=np.float32), "y": (True, False, True), "unused": object()},
        {"N": np.float64(3), "X": pd.DataFrame(CLEAN["X"]), "y": pd.Series([1, 0, 1], dtype="Int64")},
        {"X": [np.array([1.5, 2]), range(3, 5), (5, 6)], "y": pd.Categorical([1, 0, 1])},
        {"X": CLEAN["X"], "y": np.array([[1.0], [0.0], [1.0]])},
        pd.DataFrame({"X_2": [2, 4, 6], "X_1": [1.5, 3, 5], "y": pd.array([True, False, True]), "s": "a"}),
        '{"N": [3], "K": [2], "X": [[1.5, 2], [3, 4], [5, 6]], "y": [1, 0, 1], "//": "a", "//": "b"}',
        '{"X": [{"a": 1.5, "b": 2, "_row": "p"}, {"a": 3, "b": 4}, {"a": 5, "b": 6}], "y": [1, 0, 1]}',
        '[{"X.1": 1.5, "X.2": 2, "y": true}, {"X.1": 3, "X.2": 4, "y": 0}, {"X.1": 5, "X.2": 6, "y": 1}]',
        '{"X": [["1.5", 2], [3, 4], [5, 6]], "y": {"0": 1, "1": 0, "2": 1}}',
        '"","X.1","X.2","y"\n"1",1.5,2,TRUE\n"2",3,4,FALSE\n"3",5,6,TRUE\n',
        '"X.1" "X.2" "y"\n"1" 1,5 2 1\n"2" 3 4 0\n"3" 5 6 1\n',
        "X[1];X[2];y;N\n1,5;2;1;3\n3;4;0;\n5;6;1,0;\n",
        "Trial 7,,,\nYear,2020,,\n,,,\n Y ,x1,x2,k\n1,1.5,2,9\n0,3,4,8\n1,5,6,7\nSource: a register,,,\n",
        "y\tX0\tX1\tnote\tnote\n1\t1.5\t2\ta, b\t\n0\t3\t4\n1\t5\t6\n",
        "who,X1,X2,y\na,1.5,2,1\nb,3,4,0\nc,5,6,1\nMean,3.17,4,0.67\nSD,1.76,2,0.58\n",
        "state,X1,X2,y\nND,1.5,2,1\nOH,3,4,0\nSD,5,6,1\n",
        "part,X1,X2,y\ntotal,1.5,2,1\ny,3,4,0\ntotal,5,6,1\n",
    ],
)
def test_input_formats_give_equal_values(prepare_lists, data):
    assert prepare_lists(REGRESSION, data) == CLEAN


def test_values_are_copies_in_the_declared_types():
    data = {"X": np.ones((2, 1)), "y": np.array([0, 1]), "s": 2}
    values = prepare_data(data, parse_declarations(REGRESSION + "real s;"))
    data["X"][:] = data["y"][:] = 7
    assert (values["X"].tolist(), values["y"].tolist()) == ([[1], [1]], [0, 1])
    assert (values["X"].dtype, values["y"].dtype) == (np.float64, np.int64)
    assert (type(values["N"]), type(values["s"])) == (int, float)


@pytest.mark.parametrize(
    ("block", "data", "expected"),
    [
        ("", None, {}),
        ("int N; vector[N] y;", '{"y": 2.5}', {"N": 1, "y": [2.5]}),
        ("int K; vector[K - 1] c;", {"c": [1, 2]}, {"K": 3, "c": [1, 2]}),
        ("int N; int K; matrix[N, K] X;", {"N": 1, "X": [1, 2]}, {"N": 1, "K": 2, "X": [[1, 2]]}),
        ("int N; int K; matrix[N, K] X;", "X\n1\n2\n", {"N": 2, "K": 1, "X": [[1], [2]]}),
        ("int K; matrix[2, K] X;", {"X": []}, {"K": 0, "X": [[], []]}),
        ("int M; vector[M] z;", {"M": 0}, {"M": 0, "z": []}),
        ("vector[2] b;", '{"b": ["-Inf", Infinity]}', {"b": [-np.inf, np.inf]}),
        ("int N; array[N] int n;", "n\n20\n20\n", {"N": 2, "n": [20, 20]}),
        ("real s; vector[2] y;", "y,s\n1.5,0.5\n2.5\n", {"s": 0.5, "y": [1.5, 2.5]}),
        ("vector[3] y; vector[2] b;", "y,b\n1,7\n2,8\n4,\n", {"y": [1, 2, 4], "b": [7, 8]}),
        ("vector[1] X1; matrix[1, 1] X;", "X1,X_1\n1,2\n", {"X1": [1], "X": [[2]]}),
        (
            "int N; int K; array[K] vector[N] X; vector[N] y;",
            "X1,X2,y\n1,2,5\n3,4,6\n",
            {"N": 2, "K": 2, "X": [[1, 3], [2, 4]], "y": [5, 6]},
        ),
        (GROUPS, {"g": pd.Categorical(["b", "a"], ["b", "a", "c"])}, {"N": 2, "J": 3, "g": [1, 2]}),
        (GROUPS + "vector[J] u;", {"g": [1], "u": [5, 6]}, {"N": 1, "J": 2, "g": [1], "u": [5, 6]}),
        ("complex z; complex_vector[1] v;", {"z": 1 + 2j, "v": [[3, 4]]}, {"z": [1, 2], "v": [[3, 4]]}),
        ("int N; array[N] tuple(int, real) t;", {"t": [(1.0, 2.5)]}, {"N": 1, "t": [{"1": 1, "2": 2.5}]}),
    ],
)
def test_sizes_and_special_types(prepare_lists, block, data, expected):
    assert prepare_lists(block, data) == expected


def test_matrix_columns_sort_numerically(prepare_lists):
    frame = pd.DataFrame({f"X{k}": [k] for k in sorted(range(1, 12), key=str)})
    assert prepare_lists("int K; matrix[1, K] X;", frame)["X"] == [list(range(1, 12))]


def test_settings_override_the_data(prepare_lists):
    extra = parse_settings(["J=5", "s = 2.5", "a=[1, 2]"])
    values = prepare_lists(GROUPS + "real s; vector[2] a;", "g,s\n1,text\n2,\n", **extra)
    assert values == {"N": 2, "J": 5, "g": [1, 2], "s": 2.5, "a": [1, 2]}
    with pytest.raises(ArgumentError, match="Did you mean 'sigma'"):
        prepare_lists("real sigma;", None, sigm=1)


@pytest.mark.parametrize(
    ("block", "data", "message"),
    [
        (REGRESSION, "X1,y\n1,1\n\n2,0.5\n", r"data.csv, line 4, column 'y': 0.5 is not an integer"),
        (REGRESSION, 'n,X1,y\n"a\nb",1,1\nc,2,2\n', r"line 4, column 'y': 2 is above 1"),
        (REGRESSION, "X1,X2,y\n1,2,1\n3,NA,0\n", r"line 3, column 'X2': the value is missing"),
        (REGRESSION, "X1,y\n1,1\n3,\n", r"line 3, column 'y': the value is missing"),
        (REGRESSION, "X1,X3,y\n1,2,1\n", "skip or repeat a number"),
        (REGRESSION, "X1,y,y\n1,1,0\n", "columns 2 and 3 are both named 'y'"),
        (REGRESSION, "X,age,y\n1,30,1\n2,41,0\n", "has no X"),
        (REGRESSION, "a,y\n1,1\n", r"has no X.*X\.1, X\.2"),
        (REGRESSION, "X1,y,z\n1,1,1\n0,1\n1,1,1\n", "line 3: 2 cells"),
        (REGRESSION, "X1,y,z\n1,1,\n0,1,1,\n1,1,\n", "line 3: 4 cells"),
        (REGRESSION, "X1,y\n1,5,1\n3,2,0\n", "line 2: 3 cells"),
        (REGRESSION, "X1,y,N\n1,1,5\n2,0,5\n", r"2 x 1 values.*N = 5 is from .*line 2"),
        (REGRESSION, CLEAN | {"X": np.ones((2, 3))}, "needs 3 x 2 values.*Transpose"),
        (REGRESSION, CLEAN | {"X": [[1, 2], [3], [5, 6]]}, r"X\[2\]: 1 value, but the first has 2"),
        (REGRESSION, CLEAN | {"X": [[1, 2], [3, None], [5, 6]]}, r"X\[2,2\]: the value is missing"),
        (REGRESSION, CLEAN | {"y": np.ma.masked_equal([1, 9, 0], 9)}, r"y\[2\]: the value is missing"),
        (REGRESSION, CLEAN | {"y": pd.array([True, None, False])}, r"y\[2\]: the value is missing"),
        (REGRESSION, CLEAN | {"y": [1, "NA", 0]}, r"y\[2\]: the value is missing"),
        (REGRESSION, CLEAN | {"y": pd.Categorical(["no", "yes", "no"])}, r"y\[1\]: 'no' is not a number"),
        (REGRESSION, CLEAN | {"y": {0, 1}}, "a set is not a number"),
        (REGRESSION, {"X": [], "y": []}, r"N \(from the size of y\): 0 is below 1"),
        (REGRESSION, {"X": [[1]], "Y": [1]}, "has no y.*Did you mean 'Y'"),
        (REGRESSION, [1, 2], "no variable names"),
        (REGRESSION, '[{"X1": 1, "y": 1}, {"X1": 2}]', "record 2, column 'y': the value is missing"),
        (REGRESSION, pd.DataFrame({"X1": [1, None], "y": 1}, index=[7, 9]), r"row 2 \(index '9'\)"),
        (GROUPS, "g\n1\n3\n2\n", 'has no J.*set={"J": 3}'),
        (GROUPS + "vector[J] u;", "g,u\n1,0.5\n2,0.7\n1,0.5\n", 'has no J.*set={"J": 2}'),
        ("int N; vector[N %/% 2] y;", {"y": [1, 2]}, "has no N"),
        ("int n;", {"n": 2**31}, "32-bit"),
        ("int n;", '{"n": "Inf"}', "32-bit"),
        ("real s;", {"s": 10**400}, "too large"),
        ("real s;", {"s": 1j}, "complex"),
        ("real s;", "s\n1\n1\n2\n", "line 4.*differs from the first row"),
        ("real s;", '{"s": 1, "s": 2}', "s: the key appears twice"),
        ("real s;", '{"s": 1,\n"t": 2,\n}', r"line [23], character \d+: not valid JSON"),
        pytest.param("real s;", '{"s": ' + "[" * 100 + "]" * 100 + "}", "nested", id="deep"),
        pytest.param("real s;", '{"s": ' + "[" * 200_000, "nested", id="very deep"),
        ("vector[1] t;", {"t": pd.to_datetime(["2020-01-01"])}, "dates"),
        ("vector[2] t; real<lower=max(t)> T;", {"t": [1, 4], "T": 3}, "T: 3 is below 4"),
        ("tuple(int, real) t;", {"t": 1}, "must be a tuple"),
    ],
)
def test_invalid_data_errors_give_the_location(prepare_lists, block, data, message):
    with pytest.raises(DataError, match=message) as error:
        prepare_lists(block, data)
    assert "\n" not in str(error.value)


def test_array_input_does_not_import_pandas():
    script = """
import sys, numpy as np
from bbstan.data.declared import DataVariable, Expression
from bbstan.data.json_text import serialize_stan_json
from bbstan.data.matching import prepare_data
size = Expression("2", frozenset(), lambda known: 2)
variable = DataVariable("y", "real", "vector", (size,), None, None, "", "")
print(serialize_stan_json(prepare_data({"y": np.ones(2)}, [variable])).decode())
print("pandas" in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert output.stdout.split() == ['{"y":[1.0,1.0]}', "False"]
