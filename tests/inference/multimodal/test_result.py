"""The table of modes, and the result of a declined run."""

import pickle

import numpy as np
import pytest
from known_cases import CASES, load_case_model

import bbstan
from bbstan.errors import ArgumentError, ConvergenceError, LimitExceededError
from bbstan.numerics.optimization.multistart import InitializationError


@pytest.fixture(scope="module")
def model():
    return load_case_model("multimodal/narrow_and_wide")


@pytest.fixture(scope="module")
def bimodal_fit(model):
    return bbstan.multimodal(model, seed=1)


def test_mode_table_columns(model, bimodal_fit):
    modes = bimodal_fit.modes
    assert list(modes) == ["mass", "mass_se", "height", "start_share", "bootstrap_share", "theta"]
    assert modes["mass"].tolist() == pytest.approx([0.8668, 0.1332], abs=0.003)
    heights = model.log_density(modes[["theta"]].to_numpy())
    assert modes["height"].tolist() == pytest.approx(heights - heights[1])
    assert modes["start_share"].sum() == pytest.approx(1)
    assert modes["bootstrap_share"].tolist() == [0, 1]


def test_points_are_the_draws_in_random_order(model, bimodal_fit):
    assert np.array_equal(model.bijector.forward(bimodal_fit.points), bimodal_fit.values)
    assert np.array_equal(bimodal_fit.mode_of(bimodal_fit.points), bimodal_fit.values[:, 0] > 0)
    assert np.mean(bimodal_fit.values[:1000] > 0) == pytest.approx(0.133, abs=0.04)
    assert bimodal_fit.mode_of([[np.nan], [-5], [0.3]]).tolist() == [-1, 0, 1]


def test_reprs_show_the_modes_and_the_evidence(bimodal_fit):
    for text in (repr(bimodal_fit), bimodal_fit._repr_html_()):
        assert "bootstrap_share" in text
        assert "Evidence: 2 modes" in text


def test_pickled_result_prints_without_a_model(bimodal_fit):
    copy = pickle.loads(pickle.dumps(bimodal_fit))
    assert repr(copy) == repr(bimodal_fit)
    assert "model" not in vars(copy)
    assert copy.probability("theta", 0) == bimodal_fit.probability("theta", 0)
    assert copy.mode_of([[-5], [0.3]]).tolist() == [0, 1]


def test_unimodal_result_warns_that_a_search_can_miss_modes():
    fit = bbstan.multimodal(load_case_model("bootstrap/logistic_glm"), seed=1)
    assert "a search can miss a narrow or distant mode" in repr(fit)
    assert fit.modes[["mass", "start_share", "bootstrap_share"]].to_numpy() == pytest.approx(1)


def test_seed_determines_the_run(model, bimodal_fit):
    assert np.array_equal(bbstan.multimodal(model, seed=1).values, bimodal_fit.values)
    assert not np.array_equal(bbstan.multimodal(model, seed=2).values, bimodal_fit.values)
    assert len(bbstan.multimodal(model, 1, seed=1)) == 1


def test_column_name_collisions_and_generated_quantities():
    code = """parameters { real mass; } model { mass ~ normal(5, 1); }
    generated quantities { array[2] real more = {mass + 1, normal_rng(mass, 1)}; }"""
    fit = bbstan.multimodal(bbstan.Model(code), seed=1)
    assert fit.modes.loc[0, ["mass", "mass (parameter)"]].tolist() == pytest.approx([1, 5])
    assert fit.probability("more[1]", 6)[0] == pytest.approx(0.5, abs=0.015)
    assert fit.probability("more[2]", high=5 + 2**0.5)[0] == pytest.approx(0.8413, abs=0.015)
    with pytest.raises(ArgumentError, match=r"such as more\[1\]"):
        fit.probability("more", 0)
    with pytest.raises(ArgumentError, match="low at most high"):
        fit.probability("mass", 1, 0)


def test_constrained_parameter_types():
    code = """parameters { simplex[3] s; ordered[2] o; cholesky_factor_corr[2] L; vector[0] none; }
    model { s ~ dirichlet([2, 3, 5]); o ~ normal([-3, 3], 1); L ~ lkj_corr_cholesky(2); }"""
    fit = bbstan.multimodal(bbstan.Model(code), seed=1)
    assert fit.stan_variable("s").mean(axis=0) == pytest.approx([0.2, 0.3, 0.5], abs=0.01)
    assert len(fit.modes) == 1


@pytest.mark.parametrize(
    ("case", "names"),
    [("separation", "slope"), ("unidentified", "left and right")],
)
def test_posterior_without_a_mode_is_declined(case, names, tmp_path):
    fit = bbstan.multimodal(load_case_model(f"refused/{case}"), seed=1)
    assert not fit.reliable
    assert names in fit.find_diagnostic("multimodal.unreliable_weights").details["advice"]
    loaded = bbstan.load(fit.save(tmp_path / "fit.bbstan"))
    assert (loaded.failure.code, loaded.reason) == (fit.failure.code, fit.reason)
    assert fit.modes["mass"].isna().all()
    assert np.isnan(fit.values).all()
    assert np.isnan(fit.points).all()
    assert np.isnan(fit.probability(fit.columns[0], 0)).all()
    assert fit.summary()["mean"].isna().all()
    for text in (repr(fit), fit._repr_html_(), repr(fit.summary())):
        assert "Declined" in text
    with pytest.raises(ConvergenceError):
        fit.plot()


def test_too_many_modes_are_declined():
    code = "parameters { vector[12] x; } model { square(x) ~ normal(4, 0.5); }"
    fit = bbstan.multimodal(bbstan.Model(code), seed=1)
    assert fit.failure.code == "multimodal.too_many_modes"
    assert fit.modes[["mass", "mass_se"]].isna().all(axis=None)


def test_narrow_mode_among_thousands_is_found_or_declined():
    rng = np.random.default_rng(1)
    t = rng.uniform(0, 30_000, 20)
    data = {"N": 20, "t": t, "y": 3 * np.cos(2 * np.pi * 1.37 * t) + 0.7 * rng.normal(size=20)}
    fit = bbstan.multimodal(bbstan.Model(CASES / "multimodal/aliased_frequency/model.stan", data), seed=1)
    assert (
        fit.find_diagnostic("multimodal.unseen_modes") or fit.probability("frequency", 1.369, 1.371)[0] > 0.99
    )
    assert fit.diagnostics["new_mode_chance"] > 0.1


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("model { }", bbstan.BBStanError, "no parameters"),
        ("parameters { vector[1001] x; } model { x ~ std_normal(); }", LimitExceededError, "1,001"),
        ('parameters { real x; } model { reject("never"); }', InitializationError, "never"),
    ],
)
def test_unsupported_models_raise(code, error, message):
    with pytest.raises(error, match=message):
        bbstan.multimodal(bbstan.Model(code))
