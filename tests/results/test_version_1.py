"""Files in version 1 of the format open with the values that the release which wrote them read."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
from saved_results import compute_model_values, read_public_values

import bbstan

DIRECTORY = Path(__file__).with_name("saved") / "version-1"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())


def assert_contains(actual, expected, key=""):
    """Assert equality, except that a mapping may have gained keys and diagnostics may differ by rounding."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_contains(actual[name], value, f"{key}/{name}")
    elif "/diagnostics/" in key:
        assert actual == pytest.approx(expected, rel=1e-9), key
    else:
        assert actual == expected, key


@pytest.fixture(params=EXPECTED)
def name(request):
    return request.param


@pytest.fixture(params=["version 1", "saved again"])
def result(request, name, tmp_path):
    loaded = bbstan.load(DIRECTORY / f"{name}.bbstan")
    return loaded if request.param == "version 1" else bbstan.load(loaded.save(tmp_path / "again.bbstan"))


def test_stored_values_and_sentences_are_exact(name, result):
    assert_contains(read_public_values(result), EXPECTED[name]["public"])
    printed = " ".join(repr(result).split())
    for sentence in EXPECTED[name]["sentences"]:
        assert " ".join(sentence.split()) in printed


@pytest.mark.parametrize("name", [name for name in EXPECTED if EXPECTED[name]["model"]])
def test_values_computed_from_the_model_are_unchanged(name):
    actual = compute_model_values(bbstan.load(DIRECTORY / f"{name}.bbstan"))
    for quantity, expected in EXPECTED[name]["model"].items():
        np.testing.assert_allclose(actual[quantity], expected, rtol=1e-7, atol=1e-10, err_msg=quantity)


def test_current_format_holds_no_class_name(name, tmp_path):
    with zipfile.ZipFile(DIRECTORY / f"{name}.bbstan") as archive:
        class_names = set(re.findall(r'"class": ("\w+")', archive.read("result.json").decode()))
    with zipfile.ZipFile(bbstan.load(DIRECTORY / f"{name}.bbstan").save(tmp_path / "fit.bbstan")) as archive:
        text = archive.read("result.json").decode()
    assert class_names and not any(class_name in text for class_name in class_names)
    assert json.loads(text)["version"] == 2
