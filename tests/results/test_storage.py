"""Every result round-trips through a file and through a pickle."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bbstan
from bbstan.results.diagnostics import Diagnostic, Severity
from bbstan.results.storage import DamagedFileError, NewerFormatError, read_result, write_record

SAVED = Path(__file__).with_name("saved")
CODE = """data { int N; int J; array[N] int<lower=1, upper=J> site; vector[N] y; } parameters { vector[J] a; }
          model { a ~ normal(0, 5); y ~ normal(a[site], 1); } generated quantities { real gap = a[2] - a[1]; }"""
DATA = pd.DataFrame({"site": ["north", "south"] * 15, "y": np.arange(30) % 2 + np.cos(np.arange(30))})
METHODS = {
    "sample": lambda model: bbstan.sample(model, 400, 1),
    "bootstrap": lambda model: bbstan.bootstrap(model, 100, 1, strata=DATA["site"]),
    "statistic": lambda model: bbstan.bootstrap_statistic(
        lambda y, w: y @ w / w.sum(), DATA["y"].to_numpy(), 100, 1
    ),
    "variational": lambda model: bbstan.variational(model, draws=100, seed=1),
    "laplace": lambda model: bbstan.laplace(model, 100, 1, inits=lambda rng: {"a": rng.normal(size=2)}),
    "multimodal": lambda model: bbstan.multimodal(model, 100, 1),
    "jackknife": lambda model: bbstan.jackknife(model, 1, draws=400),
    "bagged": lambda model: bbstan.bagged(model, 200, 1, bags=5),
    "compare": lambda model: bbstan.compare(model, 1, draws=800),
}


@pytest.fixture(scope="module")
def results():
    model = bbstan.Model(CODE, DATA)
    return {name: run(model) for name, run in METHODS.items()}


@pytest.mark.parametrize("method", METHODS)
def test_result_round_trips_without_stan(results, method, tmp_path, monkeypatch):
    fit = results[method]
    path = fit.save(tmp_path / "fit.bbstan")
    monkeypatch.setattr(bbstan.Model, "__init__", None)
    for copy in (bbstan.load(path), pickle.loads(pickle.dumps(fit))):
        assert type(copy) is type(fit) and repr(copy) == repr(fit)
        assert copy.save(tmp_path / "again.bbstan").read_bytes() == path.read_bytes()
        if method == "compare":
            pd.testing.assert_frame_equal(copy.table, fit.table)
            pd.testing.assert_frame_equal(copy.parameters, fit.parameters)
        else:
            pd.testing.assert_frame_equal(copy.summary(), fit.summary())


def test_loaded_result_evaluates_its_model(results, tmp_path):
    copy = {name: bbstan.load(fit.save(tmp_path / f"{name}.bbstan")) for name, fit in results.items()}
    np.testing.assert_array_equal(copy["bootstrap"].weights(3), results["bootstrap"].weights(3))
    np.testing.assert_array_equal(copy["laplace"].sample(5, 2).values, results["laplace"].sample(5, 2).values)
    np.testing.assert_array_equal(copy["jackknife"].influence("gap"), results["jackknife"].influence("gap"))
    assert copy["multimodal"].probability("gap", 1) == results["multimodal"].probability("gap", 1)
    assert "a[2] south" in repr(copy["sample"])


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_corrupt_file_raises_or_loads_unchanged(tmp_path_factory, where, cut):
    original = SAVED / "version-1" / "laplace.bbstan"
    content = bytearray(original.read_bytes())
    at = int(where * len(content))
    content[at] ^= 0xFF
    path = tmp_path_factory.mktemp("damaged") / "fit.bbstan"
    path.write_bytes(content[:at] if cut else content)
    try:
        np.testing.assert_array_equal(bbstan.load(path).values, bbstan.load(original).values)
    except DamagedFileError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(
    ("index", "error_type"),
    [
        ({"version": 3, "result": {}}, NewerFormatError),
        (
            {"version": 1, "result": {"class": "Popen", "fields": {"args": "true"}}},
            DamagedFileError,
        ),
        ({"version": 2, "result": {"kind": "Popen"}}, DamagedFileError),
    ],
)
def test_a_newer_or_foreign_file_is_refused(tmp_path, index, error_type):
    with zipfile.ZipFile(tmp_path / "fit.bbstan", "w") as archive:
        archive.writestr("result.json", json.dumps({"format": "bbstan", **index}))
    with pytest.raises(error_type):
        bbstan.load(tmp_path / "fit.bbstan")


def test_function_model_is_saved_without_its_function(tmp_path):
    fit = bbstan.laplace(bbstan.FunctionModel(lambda x: (-x @ x / 2, -x), "real x;"), 50, 1)
    for copy in (pickle.loads(pickle.dumps(fit)), bbstan.load(fit.save(tmp_path / "fit.bbstan"))):
        assert repr(copy) == repr(fit)
        with pytest.raises(bbstan.BBStanError, match="which is Python"):
            copy.sample()


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
KEYS = st.sampled_from(["$array", "$tuple", "index", "a/b", "a%2Fb", "", "0", 0])
VALUES = st.recursive(
    SCALARS | st.lists(st.floats(), max_size=3).map(np.array),
    lambda items: st.lists(items) | st.tuples(items, items) | st.dictionaries(KEYS, items),
    max_leaves=10,
)


@settings(derandomize=True, database=None, max_examples=100, deadline=None)
@given(VALUES)
def test_nested_values_round_trip(tmp_path_factory, value):
    path = write_record({"value": value}, tmp_path_factory.getbasetemp() / "nested.bbstan")
    assert repr(read_result(path, dict)["value"]) == repr(value)


def test_arrays_are_named_after_their_keys(results, tmp_path):
    with zipfile.ZipFile(results["sample"].save(tmp_path / "fit.bbstan")) as archive:
        np.testing.assert_array_equal(np.load(archive.open("draws.npy")), results["sample"].values)
        np.testing.assert_array_equal(np.load(archive.open("model/data/y.npy")), DATA["y"])


def test_diagnostic_round_trips_with_its_message(tmp_path):
    template = "{names} in {file}: {value:.1f} > {threshold}"
    details = {"names": ["a", "b"], "file": "{0}.stan"}
    cause = Diagnostic("inner", Severity.WARNING, template, np.inf, 1.5, details)
    diagnostic = Diagnostic("outer", Severity.ERROR, "Failed: {causes}.", causes=(cause, cause))
    loaded = read_result(write_record(diagnostic.to_record(), tmp_path / "d.bbstan"), Diagnostic.from_record)
    assert loaded == diagnostic
    assert str(loaded) == "Failed: a and b in {0}.stan: inf > 1.5; a and b in {0}.stan: inf > 1.5."
