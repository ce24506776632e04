"""A saved result's model, seed and settings repeat its run, after the data file is gone."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from known_cases import CASES

import bbstan

CASE = CASES / "faults/loaded_model_loses_cluster"
TABLE = pd.read_csv(CASE / "data.csv")
TABLE["region"] = np.where(TABLE["school"] < "s10", "north", "south")
TABLE["w"] = 1.25 + np.arange(len(TABLE)) % 2
TABLE.loc[[1, 7], "y"] = np.nan
SCHOOLS = TABLE.dropna()["school"]
INITS = [{"a": 1.0, "sigma": np.float64(2)}, {"b": np.array(0.5)}]
DESIGNS = [{"cluster": "school", "strata": "region"}, {"cluster": SCHOOLS.astype("category")}, {"block": 3}]
RUNS = [
    *[("bootstrap", {"draws": 20, **design}) for design in DESIGNS],
    *[("jackknife", {"draws": 200, **design}) for design in DESIGNS],
    ("bagged", {"draws": 20, "bags": 3, **DESIGNS[0]}),
    ("bootstrap", {"draws": 9, "strata": "region", "weights": "multinomial", "outcome": "y", "effects": []}),
    ("bootstrap", {"draws": 9, "restarts": 2, "inits": INITS, "jacobian": True, "prior_weight": "random"}),
    (
        "sample",
        {"draws": 41, "chains": 2, "inits": INITS, "warmup": 30, "adapt_delta": 0.9, "max_treedepth": 5},
    ),
    ("sample", {"draws": 40}),
    ("laplace", {"draws": 20, "inits": INITS, "effects": []}),
    ("variational", {"draws": 20}),
    (
        "variational",
        {"draws": 20, "algorithm": "advi", "family": "mean-field", "steps": 5, "scale": np.ones(3)},
    ),
    ("multimodal", {"draws": 20, "inits": INITS}),
]


def repeat_from_file(fit, tmp_path):
    loaded = bbstan.load(fit.save(tmp_path / "fit.bbstan"))
    return getattr(bbstan, loaded.method)(loaded.model, seed=loaded.seed, **loaded.settings)


def assert_same_result(actual, expected):
    np.testing.assert_array_equal(actual.values, expected.values)
    assert repr(actual) == repr(expected)


@pytest.mark.parametrize(("method", "options"), RUNS)
def test_saved_result_repeats_its_run(method, options, tmp_path):
    TABLE.to_csv(path := tmp_path / "data.csv", index=False)
    fit = getattr(bbstan, method)(
        bbstan.Model(CASE / "model.stan", path, drop_missing=True), seed=1, **options
    )
    path.unlink()
    assert_same_result(repeat_from_file(repeat_from_file(fit, tmp_path), tmp_path), fit)


def test_jackknife_of_an_external_run_repeats(tmp_path):
    model = bbstan.Model(CASE / "model.stan", TABLE, drop_missing=True)
    fit = bbstan.jackknife(model, seed=1, fit=bbstan.sample(model, 300, seed=9, chains=3), cluster="school")
    assert_same_result(repeat_from_file(fit, tmp_path), fit)


def test_weight_variable_and_design_repeat(tmp_path):
    code = """data { int N; int K; matrix[N, K] X; vector[N] y; vector[N] w; } parameters { vector[K] b; }
              model { for (n in 1:N) target += w[n] * normal_lpdf(y[n] | X[n] * b, 1); }"""
    model = bbstan.Model(code, TABLE, design={"X": "x + region"}, drop_missing=True)
    fit = bbstan.bootstrap(model, 9, seed=1, weight_variable="w", cluster="school")
    assert_same_result(repeat_from_file(fit, tmp_path), fit)


def test_cluster_of_groups_repeats(tmp_path):
    code = """data { int N; int J; array[N] int<lower=1, upper=J> school; vector[N] y; }
              parameters { real mu; real<lower=0> tau; vector[J] u; }
              model { tau ~ lognormal(0, 1); u ~ normal(mu, tau); y ~ normal(u[school], 1); }"""
    fit = bbstan.bootstrap(bbstan.Model(code, TABLE, drop_missing=True), 9, seed=1, strata="region")
    assert_same_result(repeat_from_file(fit, tmp_path), fit)


def test_version_1_cluster_column_is_recovered():
    fit = bbstan.load(Path(__file__).with_name("saved") / "version-1/bootstrap_cluster.bbstan")
    repeated = bbstan.bootstrap(fit.model, seed=fit.seed, **fit.settings)
    np.testing.assert_array_equal(repeated.weights(), fit.weights())
    np.testing.assert_allclose(repeated.values, fit.values, atol=1e-3)
