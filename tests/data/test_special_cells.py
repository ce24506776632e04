"""Cells that need a decision: NA as a label, Unicode forms, infinities, thousands, formulas and merged cells."""

import os
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from known_cases import CASES

import bbstan
from bbstan.data import prepare_data, read_column
from bbstan.errors import DataError
from bbstan.frontend import Source, get_data_variables, parse

GROUPS = "int N; int J; array[N] int<lower=1, upper=J> g;"
POINTS = "int N; vector[N] x; vector[N] y;"


def load_case(name, file_name="data.csv", **options):
    return bbstan.Model(
        CASES / "faults" / name / "model.stan", CASES / "faults" / name / file_name, **options
    )


@pytest.fixture
def read_values(tmp_path):
    def read_values(block, data, name="data.csv"):
        if isinstance(data, str):
            (tmp_path / name).write_text(data, encoding="utf-8")
            data = tmp_path / name
        values = prepare_data(data, get_data_variables(parse(Source.from_text(f"data {{ {block} }}"))))
        return {key: np.asarray(value).tolist() for key, value in values.items()}

    return read_values


@pytest.fixture
def write_workbook(tmp_path):
    def write_workbook(rows, merged_range=None, replacement=(b"", b"")):
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        if merged_range:
            workbook.active.merge_cells(merged_range)
        workbook.save(tmp_path / "raw.xlsx")
        with (
            zipfile.ZipFile(tmp_path / "raw.xlsx") as raw,
            zipfile.ZipFile(tmp_path / "data.xlsx", "w") as edited,
        ):
            for name in raw.namelist():
                edited.writestr(
                    name,
                    raw.read(name)
                    .replace(b"<v></v>", b"<v />")
                    .replace(b"<v/>", b"<v />")
                    .replace(*replacement),
                )
        return tmp_path / "data.xlsx"

    return write_workbook


@pytest.mark.parametrize("drop_missing", [False, True])
def test_quoted_na_is_a_label(drop_missing):
    model = load_case("label_na_is_missing", drop_missing=drop_missing)
    assert model.to_record().labels["a"] == [["AS", "EU", "NA"]]
    assert read_column(model.original_data, "region")[:3].tolist() == ["EU", "NA", "AS"]


@pytest.mark.parametrize("repeats", [1, 60])
def test_unquoted_na_is_missing(read_values, repeats):
    assert read_values(GROUPS, "g,y\n" + '"NA",1\n"EU",2\n' * repeats)["g"] == [2, 1] * repeats
    assert read_values(GROUPS, {"g": ["NA", "EU"]})["g"] == [2, 1]
    for rows in ('"NA",1\nNA,2\n"EU",3\n', '"EU","1"\n"NA","2"\n', "EU,1\nNA,2\n"):
        with pytest.raises(DataError, match=r"line 3, column 'g'.*If 'NA' is a label"):
            read_values(GROUPS, "g,y\n" + rows * repeats)


def test_unicode_forms_are_one_label(read_values):
    labels = ["Z\u00fcrich", "Zu\u0308rich", "Bern"]
    for data in ({"g": labels}, pd.DataFrame({"g": pd.Categorical(labels)}), "g\n" + "\n".join(labels)):
        assert read_values(GROUPS, data) == {"N": 3, "J": 2, "g": [2, 2, 1]}
    assert len(set(read_column({"g": labels}, "g"))) == 2


def test_quantities_are_not_coded_as_counts(read_values):
    with pytest.raises(DataError, match=r"'\$10' is not a number"):
        read_values("int N; array[N] int<lower=1> g;", "g\n$10\n$20\n")
    with pytest.raises(DataError, match="'1-Mar' is not a number"):
        read_values(GROUPS, "g\n1\n2\n1-Mar\n")
    assert read_values(GROUPS, "g\n$10\n$20\n")["g"] == [1, 2]


def test_harmful_infinity_is_located():
    with pytest.raises(DataError, match="line 2, column 'x': the value is infinite"):
        load_case("infinite_cell_not_named")
    code = """data { vector[2] x; vector[2] limit; } parameters { real b; }
    model { for (n in 1:2) if (x[n] <= limit[n]) 1 ~ bernoulli(inv_logit(b * x[n])); }"""
    assert bbstan.Model(code, {"x": [1, 2], "limit": [np.inf, 3]}).data["limit"][0] == np.inf
    with pytest.raises(DataError, match=r"^The data, x\[2\]: the value is infinite"):
        bbstan.Model(code, {"x": [1, -np.inf], "limit": [np.inf, 3]})


def test_other_columns_settle_the_decimal_mark(read_values):
    assert load_case("thousands_beside_decimal_points", "data.dat").data["jobs"][:2].tolist() == [
        52000,
        52731,
    ]
    for separator in "\t;|":
        for row, last_row in (("52,000 5", "52,000 5.5"), ("52.000 5", "52.000 5,5")):
            text = "\n".join(["x y", *[row] * 1500, last_row]).replace(" ", separator)
            assert set(read_values(POINTS, text)["x"]) == {52000}
    with pytest.raises(DataError, match="could be 52000 or 52"):
        read_values(POINTS, "x\ty\tnote\n52,000\t1\t1.5\n53,000\t2\tsee above\n54,000\t4\tnew\n")


@pytest.mark.parametrize("rows", ["[[1, [2, 3]], [4, []]]", "[[1, [2]], [3, 4]]", "[[1, 2], [[3], [4]]]"])
def test_lists_in_place_of_numbers_are_rejected(read_values, rows):
    with pytest.raises(DataError, match="same length"):
        read_values("matrix[2, 2] X;", f'{{"note": "[a]", "X": {rows}}}', "data.json")


def test_r_dump_spellings():
    assert load_case("malformed_arrays", "named.data.R").data["X"].tolist() == [[1, 3, 5], [2, 4, 6]]
    text = (
        CASES / "faults/malformed_arrays/spellings.data.R",
        get_data_variables(parse(Source.from_text("data { matrix[2, 2] X; }"))),
    )
    assert prepare_data(*text)["X"].tolist() == [[1, np.inf], [2, -np.inf]]


def test_uncomputed_formulas(read_values, write_workbook):
    with pytest.raises(DataError, match="rows 3, 5: a formula has no saved value"):
        load_case("xlsx_uncached_formula", "data.xlsx", drop_missing=True)
    rows = [["x", "y", "unused"], [1, 2, "=A2"], [3, "=A3*2", "=A3"]]
    with pytest.raises(DataError, match="'y', row 3: a formula"):
        read_values(POINTS, write_workbook(rows, replacement=(b"<v />", b"<v>0</v>")))
    assert read_values("vector[2] x;", write_workbook(rows)) == {"x": [1, 3]}
    assert read_values(POINTS, write_workbook(rows, replacement=(b"<v />", b"<v>6</v>")))["y"] == [2, 6]


def test_merged_cells(read_values, write_workbook):
    assert load_case("xlsx_merged_labels", "data.xlsx").data["region"].tolist() == [1] * 6 + [2] * 6 + [3] * 6
    rows = [["Trial 7"], ["x", "y"], [1, 2], [3, None]]
    with pytest.raises(DataError, match="A4:B4 are merged"):
        read_values(POINTS, write_workbook(rows, "A4:B4"))
    assert read_values("vector[2] x;", write_workbook(rows, "A1:B1")) == {"x": [1, 3]}


def test_ascii_locale_escapes_labels():
    locale = {"LC_ALL": "C", "LANG": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    directory = CASES / "faults/ascii_locale_traceback"
    command = [sys.executable, "-m", "bbstan", "laplace", directory / "model.stan", directory / "data.csv"]
    result = subprocess.run(
        [*command, "--seed", "1"], env=os.environ | locale, capture_output=True, check=True
    )
    assert rb"Di\xeb S\xf4d\xfc" in result.stdout
