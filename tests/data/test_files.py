"""R dumps, workbooks, long CSV files and totals."""

import contextlib
import random

import numpy as np
import pandas as pd
import pytest
from known_cases import CASES

from bbstan.data import prepare_data, read_column
from bbstan.errors import DataError
from bbstan.frontend import Source, get_data_variables, parse

LINE = "int N; vector[N] x; vector[N] y;"
DUMP = """# written by R
"n" <- 3L; M <-
structure(c(1, 2, 3, 4, 5, 6), .Dim = 2:3)
A = structure(1:8, dim = c(2L, 2L, 2L), dimnames = list(NULL, c("a", "b"), NULL))
v <- c(-1.5e-3, Inf, -Inf, 2:0, TRUE)
e <- integer(0)
unused.name <- c(NA, 1)
g <- structure(c(2L, 1L), levels = c("a", "b"), class = "factor")
"""
DUMP_BLOCK = "int n; matrix[2, 3] M; array[2, 2, 2] int A; vector[7] v; array[0] int e; array[2] int g;"


@pytest.fixture
def read_values(tmp_path):
    def read_values(block, content, name="data.csv"):
        if content is not None:
            (tmp_path / name).write_text(content)
        values = prepare_data(
            tmp_path / name, get_data_variables(parse(Source.from_text(f"data {{ {block} }}")))
        )
        return {key: np.asarray(value).tolist() for key, value in values.items()}

    return read_values


@pytest.mark.parametrize("name", ["model.data.R", "data.txt"])
def test_r_dump_is_column_major(read_values, name):
    assert read_values(DUMP_BLOCK, DUMP, name) == {
        "n": 3,
        "M": [[1, 3, 5], [2, 4, 6]],
        "A": [[[1, 5], [3, 7]], [[2, 6], [4, 8]]],
        "v": [-0.0015, np.inf, -np.inf, 2, 1, 0, 1],
        "e": [],
        "g": [2, 1],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x <- c(1, NA)", r"x\[2\]: the value is missing"),
        ("n <- 1\nx <- rnorm(2)", "line 2: 'rnorm' is not allowed here.*runs no R code"),
        ("x <- c(1, 2) * 2", r"'\*' is not allowed here"),
        ("x <- c(1, 2", "ends too early"),
        ("x <- c(1 2, 3)", "'2' is not allowed here"),
        ("x <- structure(c(1, 2, 3), .Dim = c(2, 2))", "do not fill its dimensions"),
        ("x <- 1:1e12", "must have 0 to"),
        ("x <- 1:2\nx <- 2:3", "appears twice"),
    ],
)
def test_invalid_r_dumps(read_values, content, message):
    with pytest.raises(DataError, match=message):
        read_values("vector[2] x;", content, "data.R")


def test_mutated_dump_parses_or_raises_data_error(read_values):
    generator, results = random.Random(1), 0
    for _ in range(300):
        offset = generator.randrange(len(DUMP))
        text = (
            DUMP[:offset]
            + generator.choice([*'(),:="-1 \n', "list(", "NA"])
            + DUMP[offset + generator.choice([0, 1, 9]) :]
        )
        with contextlib.suppress(DataError):
            results += bool(read_values(DUMP_BLOCK, text, "data.R"))
    assert 20 < results < 280


def test_a_workbook_with_a_title_totals_and_other_sheets(read_values, tmp_path):
    rows = [
        ["Trial 7", None, None],
        [None] * 3,
        ["who", "x", "y"],
        ["a", 0.1, True],
        ["b", 1 / 3, "2.5"],
        ["Total", 0.43, 3.5],
    ]
    with pd.ExcelWriter(tmp_path / "data.xlsx") as book:
        pd.DataFrame([["Read me"]]).to_excel(book, sheet_name="About", header=False, index=False)
        pd.DataFrame(rows).to_excel(book, sheet_name="Values", header=False, index=False)
    assert read_values(LINE, None, "data.xlsx") == {"N": 2, "x": [0.1, 1 / 3], "y": [1, 2.5]}
    assert read_column(tmp_path / "data.xlsx", "who").tolist() == ["a", "b"]
    with pytest.raises(DataError, match="sheet 'Values', row 4, column 'who': 'a' is not a number"):
        read_values("vector[2] who;", None, "data.xlsx")
    with pytest.raises(DataError, match=r"Cannot read .* as a workbook"):
        read_values(LINE, "x,y\n1,2\n", "data.xlsx")


def test_bare_infinities_in_json(read_values):
    text = '{"note": "a \\" Inf", "b": [Inf, -Inf, "Inf", -Infinity]}'
    assert read_values("vector[4] b;", text, "data.json") == {"b": [np.inf, -np.inf, np.inf, -np.inf]}


@pytest.mark.parametrize(
    "rows", ["[[1, 2], [3], [4, 5, 6]]", "[[1, 2], 3, [4, 5, 6]]", "[1, [2, 3], [4, 5, 6]]"]
)
def test_ragged_json_is_not_reshaped(read_values, rows):
    with pytest.raises(DataError, match="same length"):
        read_values("matrix[3, 2] X;", f'{{"X": {rows}}}', "data.json")


def test_long_ids_in_json_stay_distinct(tmp_path):
    (tmp_path / "data.json").write_text(f'{{"id": [{2**60}, {2**60 + 1}], "x": [1, 2.5]}}')
    assert read_column(tmp_path / "data.json", "id").tolist() == [2**60, 2**60 + 1]
    assert read_column(tmp_path / "data.json", "x").tolist() == [1, 2.5]


@pytest.mark.parametrize("text_column", [{}, {"who": 'a, "b"'}, {"who": "a\nb"}, {"who": "a"}])
@pytest.mark.parametrize("style", [{}, {"quoting": 1}, {"sep": "\t"}, {"sep": ";", "decimal": ","}])
def test_long_files_round_trip_exactly(read_values, text_column, style):
    x, y = np.random.default_rng(1).standard_cauchy((2, 150)) ** 5
    text = pd.DataFrame({"x": x, **text_column, "y": y}).to_csv(lineterminator="\n", **style)
    assert read_values(LINE, text) == {"N": 150, "x": x.tolist(), "y": y.tolist()}


@pytest.mark.parametrize("who", ["", "a,"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1.5,NA", "line 122, column 'y': the value is missing"),
        ("1.5,2,3", "line 122: . cells"),
        ("1.5", "line 122"),
    ],
)
def test_invalid_row_in_long_file_is_located(read_values, who, row, message):
    lines = [*[f"{who}0.5,{i}" for i in range(120)], who + row, f"{who}2,3"]
    with pytest.raises(DataError, match=message):
        read_values(LINE, f"{who}x,y\n" + "\n".join(lines))


def test_a_long_file_with_totals_and_numbers_as_labels(read_values, tmp_path):
    text = "who,code,x,y\n" + "a,1.10,1,2\nb,1.1,2,3\n" * 60
    assert read_values(LINE, text + "Total,0,180,300\n")["N"] == read_values(LINE, text)["N"] == 120
    assert read_column(tmp_path / "data.csv", "code")[:2].tolist() == ["1.10", "1.1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((CASES / "faults/total_row_first/data.csv").read_text(), "line 2: the row 'Total' sums up"),
        ("x,y\n7.5,9.25\n1.5,2\n2,3.25\n4,4\n", "line 2: the first row is the sum"),
        ("g,x,y\nMean,2,3\na,1,2\nb,2,3\nc,3,4\n", "line 2: the row 'Mean'"),
        ("g,x,y\nAll schools,6,9\na,1,2\nb,2,3\nc,3,4\n", "line 2: the row 'All schools'"),
        ("x,y,g\n1,2,a\n2,3,a\n3,5,a Total\n5,1,b\n2,2,b\n7,3,b Total\n10,8,Grand Total\n", "line 4"),
        ("g,h,x,y\na,1,1,2\na,2,2,3\na,Total,3,5\nb,1,5,1\nb,2,2,2\nb,Total,7,3\n", "line 4"),
    ],
)
def test_embedded_totals_are_rejected(read_values, content, message):
    with pytest.raises(DataError, match=message):
        read_values(LINE, content)


def test_label_total_is_kept_if_sums_differ(read_values):
    assert read_values(LINE, "firm,x,y\nShell,1,2\nBP,2,3\nTotal,9,1\nEni,4,4\nAll Oil,1,1\n")["N"] == 5


def test_matrix_columns_match_case_insensitively(read_values):
    assert read_values("int K; matrix[1, K] X;", "X1,X2,x3\n1,2,3\n")["X"] == [[1, 2, 3]]
    assert read_values("int K; matrix[1, K] X;", "X1,X2,x1,x2,x3\n1,2,3,4,5\n")["X"] == [[1, 2]]


@pytest.mark.parametrize(
    ("declared", "good", "bad", "rule"),
    [
        ("array[2] simplex[2]", [[0, 1], [0.3, 0.7]], [[0, 1], [0.3, 0.6]], r"\(number 2\).*sum to 1"),
        ("ordered[2]", [-1, 1], [1, 1], "above the one before"),
        ("positive_ordered[2]", [0, 1], [-1, 1], "negative"),
        ("unit_vector[2]", [0.6, -0.8], [0.6, 0.7], "squares"),
        ("sum_to_zero_vector[2]", [1, -1], [1, 1], "sum to 0"),
        ("sum_to_zero_matrix[2, 2]", [[1, -1], [-1, 1]], [[1, -1], [1, -1]], "each column"),
        ("row_stochastic_matrix[2, 2]", [[0.2, 0.8], [0.5, 0.5]], [[0.2, 0.5], [0.8, 0.5]], "each row"),
        ("column_stochastic_matrix[2, 2]", [[0.2, 0.5], [0.8, 0.5]], [[0.2, 0.8], [0.5, 0.5]], "each column"),
        ("cov_matrix[2]", [[1e-12, 0], [0, 1e12]], [[1, 2], [2, 1]], "positive definite"),
        ("cov_matrix[2]", [[2, 1], [1, 2]], [[2, 1], [0, 2]], "symmetric"),
        ("corr_matrix[2]", [[1, 0.5], [0.5, 1]], [[2, 0.5], [0.5, 1]], "diagonal must be 1"),
        ("cholesky_factor_cov[2, 1]", [[1], [-2]], [[0], [2]], "must be positive"),
        ("cholesky_factor_corr[2]", [[1, 0], [0.6, 0.8]], [[0.6, 0.8], [0, 1]], "above the diagonal"),
    ],
)
def test_constrained_data(read_values, declared, good, bad, rule):
    assert read_values(f"{declared} p;", f'{{"p": {good}}}', "data.json") == {"p": good}
    with pytest.raises(DataError, match=rf"data\.json, p.*{rule}"):
        read_values(f"{declared} p;", f'{{"p": {bad}}}', "data.json")
