"""The handler of the lesson "Your own model", without a browser."""

import tempfile
from pathlib import Path

import pytest

import bbstan
from bbstan.demos.verdict_form import render_verdict
from bbstan.errors import ArgumentError

EXAMPLES = Path(__file__).parents[2] / "examples"
CLINICS_CODE = (EXAMPLES / "clinics.stan").read_text()
CLINICS_UPLOAD = ("clinics.csv", (EXAMPLES / "clinics.csv").read_bytes())


@pytest.mark.parametrize(
    ("code", "upload", "options", "expected"),
    [
        (" \n", None, {}, "empty"),
        (str(EXAMPLES / "clinics.stan"), None, {}, "line 1"),
        (CLINICS_CODE, ("broken.json", b"{"), {}, "broken.json"),
        (CLINICS_CODE, CLINICS_UPLOAD, {}, "--design"),
        (CLINICS_CODE, CLINICS_UPLOAD, {"design": "X=age"}, "--drop-missing"),
    ],
    ids=["empty program", "path as program", "invalid file", "no design", "missing values"],
)
def test_error_is_shown_without_temporary_path(code, upload, options, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    html = render_verdict(code, upload, {}, options).text
    assert "danger" in html and expected in html
    assert "internal error" not in html and tmp_path.name not in html


def test_fields_are_passed_to_model_and_compare(monkeypatch):
    calls = []

    def record_call(model, **options):
        calls.append((model, options))
        raise ArgumentError("The test does not need a verdict.")

    monkeypatch.setattr(bbstan, "compare", record_call)
    fields = {"design": "X=age + treatment\n", "drop_missing": True, "set": "K=2", "cluster": " site "}
    fields |= {"outcome": "y, X", "effects": "none", "paired": False, "unit": "row", "weight_variable": ""}
    render_verdict(CLINICS_CODE, CLINICS_UPLOAD, {}, fields)
    [(model, options)] = calls
    assert model.data["X"].shape == (58, 2)
    assert options == {
        "seed": 1,
        "cluster": "site",
        "outcome": ["y", "X"],
        "effects": [],
        "paired": False,
        "unit": "row",
        "weight_variable": None,
    }


def test_unexpected_exception_is_shown_and_logged(monkeypatch, caplog):
    monkeypatch.setattr(bbstan, "compare", lambda model, **options: 1 / 0)
    assert "ZeroDivisionError" in render_verdict("parameters { real mu; }", None, {}, {}).text
    assert caplog.records[-1].exc_info[0] is ZeroDivisionError
