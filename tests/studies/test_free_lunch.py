"""The post's functions against the output of its R code, and the study against closed forms."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from known_cases import read_case_json

import bbstan
from bbstan.errors import ArgumentError
from bbstan.studies import free_lunch
from bbstan.studies.free_lunch import post
from bbstan.studies.free_lunch.data import build_stan_data

ENGINES = ["embedded", pytest.param("cmdstan", marks=pytest.mark.cmdstan)]
# This part of the study depends only on the seed.
fit_narrow_and_wide_once = cache(free_lunch.reweighting.fit_narrow_and_wide)


def compute_actual_and_expected(case, engine):
    counts = [
        np.bincount(np.array(row["index"]) - 1, minlength=case["stan_data"]["N"]) for row in case["bootstrap"]
    ]
    model = post.weighted_model(case["stan_data"], engine)
    return post.bootstrap_table(model, post.bootstrap_fits(model, counts, None, 1)), pd.DataFrame(
        case["bootstrap"]
    )


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["case_a", "case_b", "case_c"])
def test_post_functions_match_r(name, engine):
    case = read_case_json("free_lunch", name)
    model = post.post_model(case["stan_data"] | {"tau_true": case["tau_true"]}, engine)
    points, grid = case["eval_log_post"], case["theta_grid"]
    np.testing.assert_allclose(post.log_posterior(model, points["theta"]), points["lp"], rtol=1e-8)
    actual = post.theta_grid(model, grid["theta_max"]).iloc[np.array(grid["index_1_based"]) - 1]
    np.testing.assert_allclose(actual["lp"], grid["lp"], rtol=1e-8)

    actual, expected = compute_actual_and_expected(case, engine)
    np.testing.assert_allclose(actual["theta_opt"], expected["theta_opt"], atol=1e-5)
    for columns, tolerance in ((["lp_pos", "lp_neg"], 1e-8), (["lp_hess_pos", "lp_hess_neg"], 1e-4)):
        np.testing.assert_allclose(actual[columns], expected[columns], rtol=tolerance)


@pytest.mark.parametrize("engine", ENGINES)
def test_optima_are_not_clipped_to_r_bracket(engine):
    actual, expected = compute_actual_and_expected(read_case_json("free_lunch", "clipping"), engine)
    assert expected["at_bracket_edge"].any()
    np.testing.assert_allclose(actual["theta_opt"], expected["unclipped_closed_form"], atol=1e-6)


def assert_map_matches_closed_form(study):
    data, optimum = study.results["data"], study.results["map"]
    a = data["N"] / data["x_sd"] ** 2
    c = a * data["mean"] - data["tau_prior_rate"]
    shape = data["tau_prior_shape"]
    tau = 2 * shape / (np.sqrt(c**2 + 4 * a * shape) - c)
    assert optimum["theta"] ** 2 == pytest.approx(tau, rel=1e-6)
    assert optimum["hessian"] == pytest.approx(-2 * shape / tau + 2 * c - 6 * a * tau, rel=1e-4)


@pytest.fixture(scope="module", params=ENGINES)
def study(request):
    return free_lunch.run(engine=request.param)


def test_default_estimates(study):
    estimates = study.results["p_positive"]
    assert estimates["mcmc"] == pytest.approx(0.8, abs=3 * np.sqrt(0.16 / 4000))
    assert estimates["bootstrap_local"] == pytest.approx(0.5, abs=3 * np.sqrt(0.25 / 800))
    assert estimates["bootstrap_global"] == estimates["bootstrap_global_dirichlet"] == 1
    assert estimates["reweighted"] == pytest.approx(0.8, abs=0.01)
    assert study.results["data"]["mean"] == pytest.approx(0.36, abs=0.01)
    assert_map_matches_closed_form(study)
    np.testing.assert_allclose(
        study.tables["bootstrap_curves"].groupby("b")["probability"].sum(), np.ones(10)
    )


def test_only_reweighting_recovers_true_probability(study):
    sweep, shares = study.tables["sweep"], study.results["narrow_and_wide"]
    np.testing.assert_allclose(sweep["reweighted"], sweep["prob"], atol=0.01)
    np.testing.assert_allclose(sweep["bootstrap_local"], 0.5, atol=0.1)
    np.testing.assert_array_equal(sweep["bootstrap_global"], sweep["prob"] > 0.5)
    assert shares["bootstrap_global"] == 1
    assert [shares["exact"], shares["reweighted"]] == pytest.approx([0.133, 0.133], abs=0.005)


def test_report_is_reproducible(tmp_path, monkeypatch):
    monkeypatch.setattr(free_lunch.reweighting, "SWEEP_PROBS", (0.25, 0.75))
    directories = [free_lunch.run(engine="embedded", n=5, seed=3).save(tmp_path / name) for name in "ab"]
    first, second = (
        {path.name: path.read_bytes() for path in directory.iterdir()} for directory in directories
    )
    assert first == second and {"README.md", "report.html", "posterior.png", "bootstrap.csv"} <= first.keys()
    assert json.loads(first["results.json"])["data"]["N"] == 5


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ({"prob": 0.3}, 0, 0),
        ({"prob": 0.5}, 0.25, 0.75),
        ({"prob": 1}, 1, 1),
        ({"n": 1}, 1, 1),
        ({"n": 20_000, "mcmc_draws": 400, "starts": 20, "draws": 10}, 1, 1),
        ({"data": -np.arange(1.0, 30)}, 1, 1),
        ({"data": 1e4 + np.arange(5.0)}, 1, 1),
        ({"tau_prior_shape": 0.3, "tau_true": 0, "n": 10}, 1, 1),
    ],
)
def test_non_default_settings(options, low, high, monkeypatch):
    monkeypatch.setattr(free_lunch.reweighting, "SWEEP_PROBS", (0.25,))
    monkeypatch.setattr(free_lunch.reweighting, "fit_narrow_and_wide", fit_narrow_and_wide_once)
    study = free_lunch.run(engine="embedded", **options)
    assert low <= study.results["p_positive"]["bootstrap_global"] <= high
    assert np.isfinite(study.tables["bootstrap_curves"]["probability"]).all()
    assert np.isfinite(study.tables["posterior"][["plotted_density", "true_density"]]).all(axis=None)
    if "tau_prior_shape" not in options:
        assert study.results["p_positive"]["reweighted"] == pytest.approx(options.get("prob", 0.8), abs=0.01)
    assert_map_matches_closed_form(study)


def test_options_override_file_and_file_overrides_defaults(tmp_path):
    (tmp_path / "data.json").write_text('{"N": 2, "x": [1, 2], "prob": 0.3, "x_sd": 2}')
    data = build_stan_data(1, tmp_path / "data.json", x_sd=5)
    assert (data["prob"], data["x_sd"], data["tau_prior_rate"]) == (0.3, 5, 1)
    (tmp_path / "data.json").write_text('{"x": [1, 2], "prob": 1.3}')
    with pytest.raises(bbstan.BBStanError, match=r"prob in .*data\.json"):
        build_stan_data(1, tmp_path / "data.json")


@pytest.mark.parametrize("options", [{"n": 3}, {"tau_true": 0}])
def test_simulation_options_conflict_with_user_data(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        free_lunch.run([1.0, 2.0], engine="embedded", **options)


@pytest.mark.parametrize("name", ["draws", "mcmc_draws", "starts"])
def test_invalid_count_error_names_the_argument(name):
    with pytest.raises(bbstan.BBStanError, match=f"^{name} "):
        free_lunch.run(engine="embedded", **{name: 0})


@pytest.mark.parametrize("z_prob", [0.5, 0.07])
def test_z_prob_replaces_only_the_sign_prior(z_prob):
    case = read_case_json("free_lunch", "case_a")
    model, points = post.post_model(case["stan_data"]), case["eval_log_post"]
    prob, is_positive = case["stan_data"]["prob"], np.array(points["theta"]) > 0
    expected = points["lp"] + np.log(np.where(is_positive, z_prob / prob, (1 - z_prob) / (1 - prob)))
    np.testing.assert_allclose(post.log_posterior(model, points["theta"], z_prob), expected, rtol=1e-8)
    lp = post.theta_grid(model, 1, z_prob=z_prob)["lp"].to_numpy()
    np.testing.assert_allclose(lp[500:] - lp[499::-1], np.log(z_prob / (1 - z_prob)), atol=1e-9)


def test_log_posterior_is_minus_infinity_at_zero():
    model = post.post_model(read_case_json("free_lunch", "case_a")["stan_data"])
    assert post.log_posterior(model, 0).tolist() == [-np.inf]
    assert np.isfinite(post.log_posterior(model, [-1, 0, 1])).tolist() == [True, False, True]


@pytest.mark.parametrize("load_model", [post.post_model, post.weighted_model])
def test_theta_max_defaults_to_range_of_draws(load_model):
    model = load_model(read_case_json("free_lunch", "case_a")["stan_data"])
    other_fit = bbstan.sample(model, 200, seed=5)
    for argument, fit in ((model, bbstan.sample(model, seed=1)), (other_fit, other_fit)):
        expected = post.theta_grid(model, 1.3 * np.sqrt(fit.stan_variable("tau")).max())
        pd.testing.assert_frame_equal(post.theta_grid(argument), expected)


def test_post_functions_reject_invalid_arguments():
    data = read_case_json("free_lunch", "case_a")["stan_data"]
    with pytest.raises(ArgumentError, match="tau"):
        post.log_posterior(post.signed_model(data), 1)
    with pytest.raises(bbstan.BBStanError, match="z_prob"):
        post.log_posterior(post.post_model(data), 1, z_prob=1.5)
    with pytest.raises(bbstan.BBStanError, match="theta_max"):
        post.theta_grid(post.post_model(data), np.nan)
