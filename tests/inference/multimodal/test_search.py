"""Modes that random starts miss, and the cost of a single mode."""

import numpy as np
import pytest
from known_cases import load_case_model

import bbstan
from bbstan.inference.multimodal import run_quick_multimodal

WIDE, NARROW = "normal_lpdf(t | 0, 1)", "normal_lpdf(t | 1.5, 0.02)"
OTHER = "normal_lpdf(t | -1, 0.005)"


@pytest.mark.parametrize(
    ("statements", "masses"),
    [
        (f"target += log_mix(0.5, {WIDE}, {NARROW});", [0.5, 0.5]),
        (f"target += log_sum_exp(log(0.3) + {WIDE}, log(0.7) + {NARROW});", [0.7, 0.3]),
        (f"target += log(0.3 * exp({WIDE}) + 0.7 * exp({NARROW}));", [0.7, 0.3]),
        (f"target += log_sum_exp(log([0.2, 0.3, 0.5]) + [{WIDE}, {NARROW}, {OTHER}]);", [0.5, 0.3, 0.2]),
        (f"real a = log_mix(0.5, {NARROW}, {WIDE}); target += log_mix(0.2, {WIDE}, a);", [0.6, 0.4]),
        ("target += log_mix(0.3, normal_lpdf(t | 0, 20), normal_lpdf(t | 0.5, 0.01));", [0.7, 0.3]),
        (
            "for (i in 1:2) target += log_mix(0.3, normal_lpdf(t[i] | 0, 1), normal_lpdf(t[i] | 1.5, 0.0001));"
            "t[3:5] ~ std_normal();",
            [0.49, 0.21, 0.21, 0.09],
        ),
    ],
    ids=[
        "log_mix",
        "log_sum_exp",
        "log of a sum",
        "vector",
        "through a local",
        "inside the wide one",
        "in a loop",
    ],
)
def test_narrow_mixture_term_is_found(statements, masses):
    fit = bbstan.multimodal(bbstan.Model(f"parameters {{ vector[5] t; }} model {{ {statements} }}"), seed=1)
    assert fit.modes["mass"].tolist() == pytest.approx(masses, abs=0.008)


@pytest.mark.parametrize(
    ("statements", "above_zero"),
    [("square(t) ~ normal(900, 20);", 0.5), ("{-400, 400} ~ student_t(8, t, 1);", 0.5)],
)
def test_modes_without_a_multimodal_construct_are_found(statements, above_zero):
    fit = bbstan.multimodal(bbstan.Model(f"parameters {{ real t; }} model {{ {statements} }}"), seed=1)
    assert len(fit.modes) == 2
    assert fit.probability("t", 0)[0] == pytest.approx(above_zero, abs=0.01)


@pytest.mark.parametrize("seed", range(4))
def test_distant_root_of_a_quadratic_is_found(seed):
    """The likelihood is the same at t = 0 and t = 80, so the prior sets the masses."""
    code = """data { vector[40] y; } parameters { real t; real<lower=0> s; }
    model { t ~ normal(0, 100); s ~ lognormal(0, 1); y ~ normal(square(t - 40) / 100, s); }"""
    fit = bbstan.multimodal(bbstan.Model(code, {"y": np.linspace(15.8, 16.2, 40)}), 500, seed)
    assert fit.probability("t", 40)[0] == pytest.approx(1 / (1 + np.exp(0.32)), abs=0.01)


def test_one_mode_takes_few_gradients(monkeypatch):
    model, counts = load_case_model("bootstrap/logistic_glm"), []
    evaluate = model.log_density_gradient

    def evaluate_and_count(points, *options):
        counts.append(len(np.atleast_2d(points)))
        return evaluate(points, *options)

    monkeypatch.setattr(model, "log_density_gradient", evaluate_and_count)
    fit = bbstan.multimodal(model, seed=1)
    assert fit.diagnostics["ess"] > 3500
    assert 4000 < sum(counts) < 12_000


def test_quick_run_declines_without_tempering():
    code = "parameters { vector<lower=0>[40] x; } model { x ~ exponential(1); }"
    fit = run_quick_multimodal(bbstan.Model(code), 4000, seed=1)
    assert not fit.reliable
    assert len(fit.modes) == 1
