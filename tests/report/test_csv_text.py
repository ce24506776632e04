import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from bbstan.report.files import format_table_csv

seeded = settings(derandomize=True, database=None, deadline=None)


def parse_rows(frame, delimiter=","):
    return list(csv.reader(io.StringIO(format_table_csv(frame), newline=""), delimiter=delimiter))


@seeded
@given(arrays(float, array_shapes(min_dims=2, max_dims=2)))
def test_floats_round_trip_exactly(values):
    parsed = [[float(cell or "nan") for cell in row] for row in parse_rows(pd.DataFrame(values))[1:]]
    np.testing.assert_array_equal(parsed, values)


def test_mixed_columns_match_pandas():
    frame = pd.DataFrame(
        {
            "x[1,2]": [-0.5, np.nan],
            "y": [np.inf, -np.inf],
            "count": pd.array([-3, None], dtype="Int64"),
            "single": np.float32([0.1, -2]),
            "ok": [True, False],
            "text": ['a "b",\nc', None],
            "kind": pd.Categorical(["é", "-1.5"]),
            "z": [1.0, 2.0],
        }
    )
    assert format_table_csv(frame) == frame.to_csv(index=False, lineterminator="\n")
    assert format_table_csv(frame[:0]) == frame[:0].to_csv(index=False, lineterminator="\n")


def test_row_labels_are_written_and_row_numbers_are_not():
    frame = pd.DataFrame({"mean": [1.0, 2.0]}, index=pd.Index(["a", "b"], name="variable"))
    assert format_table_csv(frame) == "variable,mean\na,1.0\nb,2.0\n"
    assert format_table_csv(frame.rename_axis(None)) == ",mean\na,1.0\nb,2.0\n"
    assert format_table_csv(frame.set_axis([7, 3])) == "mean\n1.0\n2.0\n"


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1"])
def test_formulas_are_escaped_in_cells_headers_and_row_labels(text):
    assert parse_rows(pd.DataFrame({text: [text]}, index=[text])) == [
        ["", f"'{text}"],
        [f"'{text}", f"'{text}"],
    ]


@seeded
@given(st.text('=+-@;,"\t\r\n a'), st.sampled_from(",;\t"))
def test_no_cell_is_a_formula_whatever_the_list_separator(text, delimiter):
    cells = [cell for row in parse_rows(pd.DataFrame({"n": [1], "t": [text]}), delimiter) for cell in row]
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
