import contextlib
import gzip
import random

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bbstan.data import read_column, read_observations
from bbstan.errors import DataError, LimitExceededError

X = [0.5, -1.25, 1234.5]
FILE_VARIANTS = [
    "x\n0.5\n-1.25\n1234.5",
    "0.5\n-1.25\n1234.5\n",
    "0,5\n-1,25\n1.234,5\n",
    "x\n0,5\n-1,25\n1234,5\n",
    'body mass\n"0,5"\n"-1,25"\n"1 234,5"\n',
    "body mass\n,5\n\u22121,25\n1\u00a0234,5\n",
    "\ufeffX\r\n+.5\r\n\r\n -1.25 \r\n1.2345E+03\r\n\r\n",
    "x\r0.5\r-1.25\r1,234.5\r",
    '"","x"\n"1",0.5\n"2",-1.25\n"3",1234.5\n',
    '"";"height"\n"4";0,5\n"9";-1,25\n"2";1234,5\n',
    '"x"\n"1" 0.5\n"2" -1.25\n"3" 1234.5\n',
    '"x"\n"1",0.5\n"5",-1.25\n"7",1234.5\n',
    "height\na\t0.5\nb\t-1.25\nc\t1234.5\n",
    '"","X","height"\n"1",1,0.5\n"2",2,-1.25\n"3",3,1234.5\n',
    ",0\n0,0.5\n1,-1.25\n2,1234.5\n",
    "id   height\n 1     0.5\n 2   -1.25\n 3  1234.5\n",
    "1,0.5\n2,-1.25\n3,1234.5\n",
    "x1,0.5\nx2,-1.25\nx3,1234.5\n",
    "sep=;\nid;height;;\n1;0,5;;\n;;;\n2;-1,25;;\n3;1234,5;;\n;;;\n",
    "Heights, 2020;\n;\nname;x\nAnn;0,5\nBo;-1,25\nCy;1234,5\nTotal;1233,75\n",
    'A report\n""\nx\n0.5\n-1.25\n1234.5\n\nMeasured by hand\n',
    "A report\nSecond line\n\nheight\n0.5\n-1.25\n1234.5\n",
    "# a comment, with a comma\n0.5\n-1.25\n1234.5\n",
    "Details,,Values\nid,ok,height\n,,(cm)\n1,TRUE,0.5\n2,FALSE,-1.25\n3,TRUE,1234.5\nNote: a, b\n",
    '"","who","x"\n"1","a",0.5\n"2","b",-1.25\n"3","c",1234.5\n"4","Total",1233.75\n',
    'tags,x\na;b,0.5\nc;d,-1.25\n"e,f","1,234.50"\n',
    "x,\n0.5,\n-1.25,a remark\n1234.5,\n",
    "name;x\nJosé;0,5\nZoë;-1,25\nBo;1234,5\n".encode("cp1252"),
]


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.mark.parametrize("content", FILE_VARIANTS)
def test_reads_csv_variants(write_file, content):
    observations, others = read_observations(write_file(content), "x")
    assert (observations.tolist(), others) == (X, {})


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("7\n", [7]),
        ("1\n2\n3\n6\n", [1, 2, 3, 6]),
        ('"","n"\n"1",1\n"2",2\n', [1, 2]),
        ("x,y\n1,5\n2,25\n", [1, 2]),
        ("x\n1,5\n2,25\n", [1.5, 2.25]),
        ("x\n1.234\n2.345\n", [1.234, 2.345]),
        ('"";"x"\n"1";1,234\n"2";2,345\n', [1.234, 2.345]),
        ('x,z\n"1,234",0.5\n980,1\n', [1234, 980]),
        ("x;z\n1.234;0,5\n980;1\n", [1234, 980]),
        ("x;z\n1.234e+00;0,5\n2.500e+00;1\n", [1.234, 2.5]),
        ("x;z\n1.234;0.5\n980;1\n", [1.234, 980]),
    ],
)
def test_other_cells_resolve_ambiguous_numbers(write_file, content, expected):
    assert read_observations(write_file(content), "x")[0].tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (",,\n,,\n", "is empty"),
        ("x\n", "no rows"),
        ("x\n1\nNA\n2\n", "line 3, column 'x': the value is missing"),
        ('x\n1\n""\n2\n', "line 3, column 'x': the value is missing"),
        ("NA\n1\n2\n", "line 1, column 1: the value is missing"),
        ("name,height\na,1.5\nb,\n", "line 3, column 'height': the value is missing"),
        ("name,height\na,1.5\nc,2.5\n\nb,NA\n", "line 5, column 'height': the value is missing"),
        ("height\nabc\n1.5\n", "line 2, column 'height': 'abc' is not a number"),
        ("x\n1.5\n2.5\nnot measured\n", "line 4.*is not a number"),
        ("about 1.5\n2.5\n", "line 1.*is not a number"),
        ("1.5x\n2.5\n", "line 1.*is not a number"),
        ("1.5\n2.5\nx\n3.5\n", "line 3.*is not a number"),
        ("x\n1_000\n", "line 2.*is not a number"),
        ("x\n1\nInf\n", "line 3.*not finite"),
        ("a,b\n1.5,2\n3,oops\n", r"several columns of numbers \('a', 'b'\)"),
        ("X,height\n1,1.5\n3,2.5\n", "several columns"),
        ("id,name\n1,a\n2,b\n", "no column of observations"),
        ("x,x\n1,2\n", "both named"),
        ("x\n1.5\n2,5\n", "line 3.*another decimal mark"),
        ("x\n1,234\n980\n", "line 2.*could be 1234 or 1.234"),
        ("x;z\n1.234;1\n980;2\n", "line 2.*could be 1.234 or 1234"),
        ("1,5\n2,7\n", "decimal comma, or two columns"),
        ("x, cm\n1,5\n2,7\n", "decimal comma, or two columns"),
        ("0\n1.5\n2.5\n", "pandas's name"),
        ("x\n1.5\n2.25\n4.1\n7.85\n", "line 5: the last row is the sum"),
        ("g,x\na,1\nSubtotal,1\nb,2\n", "line 3: a subtotal"),
        ('g,x\n"a,1\nb,2\n', "line 2: a quotation mark"),
        ('g,x\n"a,1\n"b",2\n', "line 2: a quotation mark"),
        (b"PK\x03\x04\x14\x00\x06\x00", "workbook"),
        (gzip.compress(b"X\n", mtime=0), "R data file"),
        ("x\n1\n".encode("utf-16"), "CSV UTF-8"),
        ('{"N": 3, "x": [1, 2]}', "N: it is 3, but x has 2 values"),
        ('{"x": [1, null]}', r"x\[2\]: the value is missing"),
        ('{"x": []}', "no observations"),
        ('{"x": [[1, 2], [3, 4]]}', "2 x 2 values"),
        ('{"y": [1]}', "has no x; it has 'y'"),
        ('{"x": [1], "prob": 0.1, "prob": 0.2}', "prob: the key appears twice"),
    ],
)
def test_invalid_data_errors_give_the_location(write_file, content, message):
    with pytest.raises(DataError, match=message) as error:
        read_observations(write_file(content), "x")
    assert "data.csv" in str(error.value)
    assert "\n" not in str(error.value)


def test_unreadable_paths(tmp_path):
    with pytest.raises(DataError, match="is a directory"):
        read_observations(tmp_path, "x")
    with pytest.raises(DataError, match=r"Cannot read .*absent\.csv"):
        read_observations(str(tmp_path / "absent.csv"), "x")
    with (tmp_path / "huge.csv").open("wb") as huge:
        huge.truncate(500_000_001)
    with pytest.raises(LimitExceededError, match="limit of 500 MB"):
        read_observations(tmp_path / "huge.csv", "x")


def test_skipped_rows_are_reported(write_file, capsys):
    read_observations(write_file("name,height\na,1.5\nb,2\nTotal,3.5\n"), "x")
    read_observations(write_file("x\n1\n\n2\n"), "x")
    messages = capsys.readouterr().err
    assert all(words in messages for words in ("from line 4 on", "column 'height'", "first line 3"))


def test_json_and_python_objects(write_file):
    stan = write_file('{"N": [3], "x": [0.5, -1.25, 1234.5], "prob": [0.8], "x_sd": "2"}', "data.json")
    observations, others = read_observations(stan, "x")
    assert (observations.tolist(), others) == (X, {"prob": 0.8, "x_sd": 2})
    frame = pd.DataFrame({"id": [1, 2, 3], "who": list("abc"), "height": X})
    for data in (
        write_file(str(X), "list.json"),
        X,
        tuple(X),
        np.array([X]).T,
        pd.Series(X),
        frame,
        {"X": X},
    ):
        assert read_observations(data, "x")[0].tolist() == X


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    values=st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=3),
    style=st.sampled_from([(",", "."), (";", ","), ("\t", "."), (" ", ".")]),
    index=st.booleans(),
    quoting=st.sampled_from([0, 1]),
)
def test_pandas_csv_round_trips_exactly(tmp_path_factory, values, style, index, quoting):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    frame = pd.DataFrame({"who": 'a, "b"; c', "x": [repr(value).replace(".", style[1]) for value in values]})
    frame.to_csv(path, sep=style[0], index=index, index_label="i", quoting=quoting)
    assert read_observations(path, "x")[0].tolist() == values


def test_mutated_csv_parses_or_raises_data_error(write_file):
    generator = random.Random(1)
    pieces = [*',;\t "\n.-#[{0e', "Total", "NA", "x", "1e999", ""]
    results = 0
    for _ in range(1500):
        text = generator.choice(FILE_VARIANTS[:-1])
        for _ in range(generator.randint(1, 4)):
            offset = generator.randrange(len(text) + 1)
            text = text[:offset] + generator.choice(pieces) + text[offset + generator.choice([0, 1, 9]) :]
        with contextlib.suppress(DataError):
            assert np.isfinite(read_observations(write_file(text), "x")[0]).all()
            results += 1
    assert 100 < results < 1400


def test_labels(write_file):
    path = write_file("school,code,id,gap\nEast ,1.1,10,a\nNone,1.10,2,\nEast,1.1,10,b\n")
    assert read_column(path, "School").tolist() == ["East", "None", "East"]
    assert read_column(path, "code").tolist() == ["1.1", "1.10", "1.1"]
    assert read_column(path, "id").tolist() == [10, 2, 10]
    assert read_column(path, "absent") is None
    assert read_column(None, "g") is None
    assert read_column({"g": ("a", 1)}, "g").tolist() == ["a", "1"]
    assert read_column(pd.DataFrame({"g": pd.Categorical(["b", "a"])}), "g").tolist() == ["b", "a"]
    with pytest.raises(DataError, match="line 3, column 'gap': the value is missing"):
        read_column(path, "gap")
    for labels in (["a", None], [1, np.nan], pd.array(["a", None]), pd.to_datetime(["2020-01-01", None])):
        with pytest.raises(DataError, match=r"g\[2\]: the value is missing"):
            read_column({"g": labels}, "g")
    with pytest.raises(DataError, match="not a flat list"):
        read_column({"g": [[1], [2, 3]]}, "g")
