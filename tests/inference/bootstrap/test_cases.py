"""Optima that were found separately, by Newton's method in JAX."""

import numpy as np
import pytest
from known_cases import list_case_names, load_case_model, read_case_json

import bbstan

CAUSES = {
    "centred_hierarchy": "no optimum.*without bound as tau goes to 0",
    "joint_gaussian_process": "one joint term",
    "separation": "no optimum: slope runs off to infinity",
    "unidentified": "flat ridge along left and right",
}
# Each costs two compiles. These are the ones on which CmdStan's own optimiser goes wrong.
ON_CMDSTAN = [
    pytest.param(name, "cmdstan", marks=pytest.mark.cmdstan) for name in ("badly_scaled", "wide_bounds")
]


@pytest.mark.parametrize(
    ("name", "engine"), [(name, "embedded") for name in list_case_names("bootstrap")] + ON_CMDSTAN
)
@pytest.mark.parametrize("restarts", [0, 2])
def test_known_optima(name, engine, restarts):
    expected = read_case_json(f"bootstrap/{name}")
    model = load_case_model(f"bootstrap/{name}", engine)
    fit = bbstan.bootstrap(model, seed=1, weights=expected["weights"], restarts=restarts)
    errors = (fit.to_pandas()[expected["columns"]].to_numpy() - expected["optimum"]) / expected["scale"]
    assert np.abs(errors).max() < 1e-3


@pytest.mark.parametrize("name", list_case_names("bootstrap"))
@pytest.mark.parametrize("kind", ["dirichlet", "multinomial"])
def test_random_draws_are_the_optima_of_their_weights(name, kind):
    expected, model = read_case_json(f"bootstrap/{name}"), load_case_model(f"bootstrap/{name}")
    fit = bbstan.bootstrap(model, 300, seed=2, weights=kind)
    exact = bbstan.bootstrap(model, weights=fit.weights())
    errors = (fit.to_pandas() - exact.to_pandas())[expected["columns"]].to_numpy() / expected["scale"]
    assert np.abs(errors).max() < 3e-3


@pytest.mark.parametrize("name", list_case_names("refused"))
def test_programs_without_an_optimum_raise(name):
    with pytest.raises(bbstan.BBStanError, match=CAUSES[name]):
        bbstan.bootstrap(load_case_model(f"refused/{name}"), 10, seed=1, effects=[])
