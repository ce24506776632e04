"""Intervals that are suppressed, and the cause that the evidence names."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bbstan
from bbstan.inference.bootstrap.analysis import ImmobileParametersError

NOISE = np.random.default_rng(2).normal(size=600)
NOISE = (NOISE - NOISE.mean()) / NOISE.std()


def build_group_means_model(groups, prior="", sigma="1", y=None):
    code = f"""data {{ int N; int K; array[N] int g; vector[N] y; }} parameters {{ vector[K] m; }}
        model {{ {prior} y ~ normal(m[g], {sigma}); }}
        generated quantities {{ real gap = m[2] - m[1]; real twice = 2 * m[1]; real r = normal_rng(m[1], 1); }}"""
    return bbstan.Model(code, {"K": max(groups), "g": groups, "y": NOISE[: len(groups)] if y is None else y})


@pytest.mark.parametrize("prior", ["", "m ~ normal(0, 5);"])
def test_singleton_group_has_no_interval(prior, capsys):
    fit = bbstan.bootstrap(build_group_means_model([1] * 40 + [2], prior), 200, seed=1)
    assert fit.immobile == ["m[2]", "gap"]
    for interval in ("percentile", "hdi", "bca"):
        assert list(fit.summary(interval=interval).iloc[:, 2].isna()) == [False, True, True, False, False]
    assert str(fit.find_diagnostic("bootstrap.immobile")) in capsys.readouterr().err


def test_every_singleton_group_is_detected_among_many_parameters():
    groups = np.concatenate([np.repeat(np.arange(1, 171), 3), np.arange(171, 211)])
    fit = bbstan.bootstrap(build_group_means_model(groups), 30, seed=1)
    assert [name for name in fit.immobile if name[0] == "m"] == [f"m[{k}]" for k in range(171, 211)]


def test_coefficients_near_bounds_are_not_classified_as_immobile():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(100, 30))
    y = x @ np.repeat([0, 0.5, 1], 10) + rng.normal(size=100)
    code = (
        "data { matrix[100, 30] X; vector[100] y; } parameters { positive_ordered[30] b; real<lower=0> s; }"
    )
    fit = bbstan.bootstrap(
        bbstan.Model(code + "model { y ~ normal(X * b, s); }", {"X": x, "y": y}), 30, seed=1
    )
    assert fit.on_bound.all() and not fit.find_diagnostic("bootstrap.immobile")
    at_zero = np.quantile(fit.stan_variable("b"), 0.9, axis=0) < 1e-3
    assert set(fit.immobile) <= {f"b[{index + 1}]" for index in np.flatnonzero(at_zero)}


def test_immobile_parameters_are_refused_before_any_draw_is_fitted():
    executor = ThreadPoolExecutor()
    executor.shutdown()  # Any attempt to fit a draw raises RuntimeError.
    with pytest.raises(ImmobileParametersError, match="cluster"):
        bbstan.bootstrap(build_group_means_model([1, 2, 3] * 20), 20, seed=1, cluster="g", executor=executor)
    code = "data { vector[3] x; vector[3] y; } parameters { vector[3] b; }"
    code += "model { b ~ normal(0, 100); y ~ normal(b[1] + b[2] * x + b[3] * square(x), 1); }"
    with pytest.raises(ImmobileParametersError):
        bbstan.bootstrap(bbstan.Model(code, {"x": [0, 1, 2], "y": NOISE[:3]}), 20, seed=1)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"prior": "m ~ normal(0, 0.05);"}, "prior"),
        ({"sigma": "20"}, "underdispersed"),
        ({"sigma": "0.3"}, "overdispersed"),
        (
            {"groups": [1] * 200 + [2] * 2, "y": [*NOISE[:200], 0.2, 0.9]},
            "few_units",
        ),
    ],
)
def test_the_evidence_names_the_cause(model, cause):
    fit = bbstan.bootstrap(build_group_means_model(**{"groups": [1, 2] * 100, **model}), 400, seed=1)
    (diagnostic,) = fit.find_diagnostic("bootstrap.spread").causes
    assert (
        diagnostic.code == f"bootstrap.spread.{cause}"
        and str(diagnostic) in fit.notes[-1]
        and not fit.immobile
    )
    # The prior's precision is 400 and the likelihood's 100.
    if expected := {"prior": 0.8, "few_units": 2}.get(cause):
        assert diagnostic.value == pytest.approx(expected, rel=0.01)


def test_an_arm_whose_trials_all_failed_gets_no_interval():
    code = """data { array[2] int k; } parameters { vector<lower=0, upper=1>[2] p; }
        model { p ~ beta(2, 2); k ~ binomial(50, p); }"""
    assert bbstan.bootstrap(bbstan.Model(code, {"k": [0, 12]}), 100, seed=1).immobile == ["p[1]"]


ARMS = """
data { array[2] int k; } parameters { vector<lower=0, upper=1>[2] p; } model { k ~ binomial(30, p); }
generated quantities { real log_ratio = log(p[1] / p[2]); real difference = p[2] - p[1]; real one = 1; }
"""


@pytest.mark.parametrize("interval", ["percentile", "hdi", "bca"])
def test_columns_held_by_a_bound_have_no_interval(interval):
    fit = bbstan.bootstrap(bbstan.Model(ARMS, {"k": [0, 9]}), 200, seed=1)
    assert fit.immobile == ["p[1]", "log_ratio"]
    missing = fit.summary(interval=interval).isna().sum(axis=1)
    assert missing.to_dict() == {"p[1]": 2, "p[2]": 0, "log_ratio": 2, "difference": 0, "one": 0}
    assert fit.find_diagnostic("bootstrap.held_by_bound").details["columns"] == fit.immobile


def test_a_parameter_that_often_leaves_its_bound_keeps_its_interval():
    code = "data { vector[100] y; } parameters { real<lower=0> m; } model { y ~ normal(m, 1); }"
    y = np.random.default_rng(0).normal(size=100)
    fit = bbstan.bootstrap(bbstan.Model(code, {"y": (y - y.mean()) / y.std() - 0.1}), 4000, seed=1)
    assert fit.summary().loc["m", "97.5%"] == pytest.approx(1.96 * 0.1 - 0.1, abs=0.015)
