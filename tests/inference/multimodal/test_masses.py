"""Masses and draws against known answers."""

import numpy as np
import pytest
from known_cases import list_case_names, load_case_model, read_case_json
from scipy import stats

import bbstan
from bbstan.studies.study import get_program_path

KNOWN_CASES = [f"{kind}/{name}" for kind in ("multimodal", "more_modes") for name in list_case_names(kind)]


def make_bimodal_model(first, second, declarations="real x;"):
    """The first component has mass 0.3."""
    return bbstan.Model(
        f"parameters {{ {declarations} }} model {{ target += log_mix(0.3, {first}, {second}); }}"
    )


def make_signed_model(prob, mean=0.36, count=50):
    x = np.random.default_rng(0).normal(mean, 1, count)
    data = {"N": count, "x": x, "x_sd": 1, "prob": prob, "tau_prior_shape": 1, "tau_prior_rate": 1}
    return bbstan.Model(get_program_path("free_lunch_signed"), data)


@pytest.mark.parametrize("case", KNOWN_CASES)
def test_known_cases(case):
    fit = bbstan.multimodal(load_case_model(case), seed=1)
    draws = fit.to_pandas()
    for event in read_case_json(case)["events"]:
        share = draws[event["column"]].between(event["low"], event["high"]).mean()
        estimate, se = fit.probability(event["column"], event["low"], event["high"])
        assert share == pytest.approx(event["probability"], abs=0.01)
        assert abs(estimate - event["probability"]) < 4 * se < 0.015
    assert len(draws.drop_duplicates()) > 0.9 * len(draws)


@pytest.mark.parametrize(
    ("prob", "mean", "count"),
    [(0.8, 0.36, 50), (0.05, 0.36, 50), (0.5, 0, 50), (0.95, -3, 50), (0.2, 900, 200), (0.7, 1, 1)],
)
def test_signed_model_mass_equals_prob(prob, mean, count):
    fit = bbstan.multimodal(make_signed_model(prob, mean, count), seed=1)
    assert np.mean(fit.stan_variable("theta") > 0) == pytest.approx(prob, abs=0.005)
    assert fit.modes.query("theta > 0")["mass"].tolist() == pytest.approx([prob], abs=0.005)


def test_standard_errors_are_calibrated():
    model = make_bimodal_model("normal_lpdf(x | -9, 1)", "gumbel_lpdf(x | 5, 1)")
    tables = [bbstan.multimodal(model, 500, seed).modes for seed in range(20)]
    scores = [(table["mass"][1] - 0.3) / table["mass_se"][1] for table in tables]
    assert 0.5 < np.sqrt(np.mean(np.square(scores))) < 1.5


@pytest.mark.parametrize(
    ("first", "second", "declarations"),
    [
        ("normal_lpdf(x | 0, 1)", "normal_lpdf(x | 60, 2)", "real x;"),
        ("normal_lpdf(x | 990, 1)", "normal_lpdf(x | 1030, 0.5)", "real x;"),
        ("normal_lpdf(x | -1e-4, 1e-5)", "normal_lpdf(x | 2e-4, 3e-5)", "real x;"),
        ("normal_lpdf(x | -1.3, 0.001)", "normal_lpdf(x | 0, 1)", "real x;"),
        ("cauchy_lpdf(x | -30, 0.5)", "cauchy_lpdf(x | 30, 0.5)", "real x;"),
        ("double_exponential_lpdf(x | -4, 0.4)", "normal_lpdf(x | 3, 0.5)", "vector[3] x;"),
        ("x < -3 ? negative_infinity() : exponential_lpdf(x + 3 | 4)", "normal_lpdf(x | 3, 0.5)", "real x;"),
        (
            "normal_lpdf(x | -8, 1.5) + normal_lpdf(y | square(x + 8), 0.3)",
            "normal_lpdf(x | 3, 0.5) + normal_lpdf(y | 0, 1)",
            "real x; real y;",
        ),
        ("normal_lpdf(x | -2, 0.3)", "normal_lpdf(x | 2, 0.4)", "vector[50] x;"),
    ],
    ids=["far", "near 1000", "tiny", "spike", "Cauchy", "nonsmooth", "truncated", "curved", "50 parameters"],
)
def test_masses_of_difficult_modes(first, second, declarations):
    fit = bbstan.multimodal(make_bimodal_model(first, second, declarations), seed=4)
    assert fit.modes["mass"].tolist() == pytest.approx([0.7, 0.3], abs=0.008)
    assert np.bincount(fit.mode_of(fit.points)) / 4000 == pytest.approx(fit.modes["mass"], abs=0.005)


def test_overlapping_modes_are_split_at_the_density_minimum():
    fit = bbstan.multimodal(make_bimodal_model("normal_lpdf(x | -1.7, 1)", "normal_lpdf(x | 1.7, 1)"), seed=1)
    grid = np.linspace(-1.2, 1.2, 2401)
    valley = grid[np.argmin(0.3 * stats.norm.pdf(grid, -1.7) + 0.7 * stats.norm.pdf(grid, 1.7))]
    below = 0.3 * stats.norm.cdf(valley, -1.7) + 0.7 * stats.norm.cdf(valley, 1.7)
    assert fit.modes["mass"][1] == pytest.approx(below, abs=0.006)
    assert fit.mode_of([[valley - 0.05], [valley + 0.05]]).tolist() == [1, 0]


def test_slab_under_a_spike_is_sampled():
    model = make_bimodal_model("normal_lpdf(x | 0, 0.001)", "normal_lpdf(x | 0, 1)", "vector[10] x;")
    estimate, _ = bbstan.multimodal(model, seed=1).probability("x[1]", 0.1)
    assert estimate == pytest.approx(0.7 * stats.norm.sf(0.1), abs=0.015)


def test_inits_reveal_a_narrow_distant_mode():
    model = make_bimodal_model("normal_lpdf(x | 37.5, 1e-4)", "normal_lpdf(x | 0, 20)", "vector[3] x;")
    fit = bbstan.multimodal(model, seed=1, inits=[{"x": [37.5] * 3}])
    assert fit.modes["mass"].tolist() == pytest.approx([0.7, 0.3], abs=0.008)


def test_ring_is_one_mode():
    model = bbstan.Model(
        "parameters { real x; real y; } model { target += normal_lpdf(hypot(x, y) | 3, 0.1); }"
    )
    fit = bbstan.multimodal(model, seed=1)
    assert len(fit.modes) == 1
    assert fit.probability("x", 1.5)[0] == pytest.approx(1 / 3, abs=0.01)


SCHOOLS = """
data { vector[8] y; vector[8] se; }
parameters { real mu; real<lower=0> tau; vector[8] z; }
model { mu ~ normal(0, 5); tau ~ cauchy(0, 5); z ~ std_normal(); y ~ normal(mu + tau * z, se); }
"""


@pytest.mark.parametrize("case", ["bootstrap/logistic_glm", "bootstrap/badly_scaled", "schools"])
def test_unimodal_posterior_matches_nuts(case):
    schools = {"y": [28, 8, -3, 7, -1, 1, 18, 12], "se": [15, 10, 16, 11, 9, 11, 10, 18]}
    model = bbstan.Model(SCHOOLS, schools) if case == "schools" else load_case_model(case)
    fit = bbstan.multimodal(model, seed=1)
    actual, expected = fit.summary(), bbstan.sample(model, 4000, 1, warmup=500).summary()
    assert fit.modes["mass"].tolist() == pytest.approx([1])
    assert (abs(actual["mean"] - expected["mean"]) < 4 * np.hypot(actual["mcse"], expected["mcse"])).all()
    assert np.allclose(actual["sd"] / expected["sd"], 1, atol=0.12)


def test_function_model_masses():
    def compute_density(x):
        terms = np.log([0.3, 0.7]) - (x[0] - np.array([8, 20])) ** 2 / 2
        total = np.logaddexp(*terms)
        return total, [np.exp(terms - total) @ (np.array([8, 20]) - x[0])]

    modes = bbstan.multimodal(bbstan.FunctionModel(compute_density, "real<lower=0> x;"), 500, seed=1).modes
    assert modes["mass"].tolist() == pytest.approx([0.7, 0.3], abs=0.006)
    assert modes["bootstrap_share"].isna().all()
