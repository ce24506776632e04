"""Printed tables, pages and axes have the digits that the sd calls for."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from known_cases import CASES

import bbstan
from bbstan.results.plots import format_breaks
from bbstan.results.printing import PrintedTable, format_number


@pytest.fixture(scope="module")
def model():
    case = CASES / "faults/summary_loses_digits"
    return bbstan.Model(case / "model.stan", case / "data.csv")


@settings(derandomize=True, database=None, max_examples=300)
@given(st.floats(-1e12, 1e12, allow_subnormal=False), st.floats(-12, 3))
def test_rounding_error_is_a_small_part_of_the_scale(value, log_relative_scale):
    scale = abs(value) * 10**log_relative_scale
    assert abs(float(format_number(value, scale)) - value) <= min(0.051 * scale, 5.1e-4 * abs(value))


@pytest.mark.parametrize(
    ("value", "scale", "expected"),
    [
        (199999.42, 50_000, "199999"),
        (9999.7, np.nan, "10000"),
        (0.9999871, 2e-6, "0.9999871"),
        (200000.5, 0.0, "200000.5"),
        (1 + 2e-16, 1e-16, "1"),
        (1.23456e200, np.inf, "1.235e+200"),
    ],
)
def test_format_number(value, scale, expected):
    assert format_number(value, scale) == expected


@pytest.mark.parametrize("method", ["sample", "bootstrap", "laplace", "variational", "jackknife", "bagged"])
def test_printed_locations_resolve_the_sd(model, method):
    fit = getattr(bbstan, method)(model, draws=400, seed=1)
    expected = fit.summary().loc["mu"]
    for text in (repr(fit), repr(fit.summary())):
        cells = next(line.split()[1:] for line in text.splitlines() if line.startswith("mu "))
        np.testing.assert_allclose(np.array(cells[:5], dtype=float), expected.iloc[:5], atol=0.02, rtol=0)
    assert f"<td>{cells[0]}</td>" in fit._repr_html_()


def test_quantiles_set_the_digits_under_heavy_tails():
    columns = {"mean": [1000.0], "sd": [500.0], "2.5%": [1000.011], "97.5%": [1000.033]}
    assert repr(PrintedTable(["x"], columns)).split()[-2:] == ["1000.011", "1000.033"]


def test_mode_locations_on_the_page_resolve_the_sd(tmp_path):
    code = """parameters { real<offset=1, multiplier=1e-4> x; }
              model { target += log_mix(0.4, normal_lpdf(x | 0.99985, 2e-5), normal_lpdf(x | 1.00015, 2e-5)); }"""
    page = (bbstan.compare(bbstan.Model(code), seed=1, draws=400).save(tmp_path) / "README.md").read_text(
        "utf-8"
    )
    assert "| 0.99985 |" in page and "| 1.00015 |" in page


def test_axis_labels_are_distinct_and_short():
    assert format_breaks([199999.0, 199999.5, 200000.0]) == ["199999", "199999.5", "200000"]
    assert format_breaks([-0.1, 1e-17, 0.1]) == ["-0.1", "0", "0.1"]
    assert format_breaks([0.0, 1e200]) == ["0", "1e+200"]
