"""The bootstrap's spread, held to that of the true observations."""

import numpy as np
import pytest
from known_cases import load_case_model, read_case_json
from scipy import stats

import bbstan

DRAWS = 2000
# Four standard errors of an sd from so many draws, and 2% for that of the expected value.
SD_TOLERANCE = 4 / np.sqrt(2 * DRAWS) + 0.02
CASES = [
    "before_and_after",
    "censored_by_difference",
    "censored_times_summed",
    "few_long_rows",
    "frequency_table",
    "two_arms",
    "two_samples",
]


@pytest.mark.parametrize("name", CASES)
def test_the_spread_is_that_of_the_true_observations(name):
    model, expected = load_case_model(f"observations/{name}"), read_case_json(f"observations/{name}")
    draws = bbstan.bootstrap(model, DRAWS, seed=1, **expected["options"]).to_pandas()
    assert draws[list(expected["sd"])].std().to_dict() == pytest.approx(expected["sd"], rel=SD_TOLERANCE)
    for option in expected["options"]:
        with pytest.raises(bbstan.BBStanError, match=f"{option}="):
            bbstan.bootstrap(model, 10, seed=1)


def test_one_count_gives_a_beta_distribution():
    draws = bbstan.bootstrap(load_case_model("edges/one_count"), DRAWS, seed=1).stan_variable("p")
    assert stats.kstest(draws, stats.beta(11, 29).cdf).pvalue > 0.001


def test_a_billion_trials_have_two_weights():
    model = load_case_model("edges/one_count").with_data(trials=10**9, successes=25 * 10**7)
    for weights in ("dirichlet", "multinomial"):
        draws = bbstan.bootstrap(model, DRAWS, seed=1, weights=weights).stan_variable("p")
        assert draws.std() == pytest.approx(np.sqrt(0.25 * 0.75 / 1e9), rel=SD_TOLERANCE)


def test_an_array_of_vectors_may_be_added_to_the_target():
    model = load_case_model("faults/nested_total")
    rows = model.data["V"]
    weights = np.random.default_rng(1).exponential(size=(3, len(rows)))
    expected = [np.average(rows, axis=0, weights=each) for each in weights]
    fit = bbstan.bootstrap(model, weights=weights, unit="row")
    np.testing.assert_allclose(fit.stan_variable("b"), expected, atol=1e-5)


def test_given_weights_may_be_one_for_each_censored_unit():
    model = load_case_model("observations/censored_by_difference")
    repeats = np.random.default_rng(1).integers(0, 4, 150)
    seen = np.repeat(model.data["y"], repeats[:118])
    repeated = model.with_data(N=repeats.sum(), N_seen=len(seen), y=seen)
    expected = bbstan.bootstrap(repeated, weights=np.ones((1, repeats.sum()))).to_pandas()
    np.testing.assert_allclose(bbstan.bootstrap(model, weights=[repeats]).to_pandas(), expected, atol=1e-5)


SURVEY = """data { int N; vector[N] y; vector[N] w; } %s parameters { real m; }
model { for (n in 1:N) target += w[n] * normal_lpdf(y[n] | m, 1); }"""


@pytest.mark.parametrize("options", [{}, {"weight_variable": "w"}])
@pytest.mark.parametrize("block", ["", "transformed data { real total = sum(w); }"])
def test_survey_weights_are_multiplied_by_the_bootstraps(options, block):
    y, w, *weights = np.random.default_rng(2).exponential(size=(5, 12))
    fit = bbstan.bootstrap(bbstan.Model(SURVEY % block, {"y": y, "w": w}), weights=weights, **options)
    expected = [np.average(y, weights=w * each) for each in weights]
    np.testing.assert_allclose(fit.stan_variable("m"), expected, atol=1e-5)


def test_a_weight_variable_of_whole_numbers_may_hold_frequencies():
    y, times = np.arange(5.0), np.array([30, 80, 120, 50, 20])
    model = bbstan.Model(SURVEY % "", {"y": y, "w": times})
    with pytest.raises(bbstan.BBStanError, match="unit="):
        bbstan.bootstrap(model, weight_variable="w")
    draws = bbstan.bootstrap(model, DRAWS, seed=1, weight_variable="w", unit="count").stan_variable("m")
    assert draws.std() == pytest.approx(np.repeat(y, times).std() / np.sqrt(301), rel=SD_TOLERANCE)


def test_a_count_that_only_stan_can_work_out():
    code = """data { int N; vector[N] y; array[3] int lost; }
    transformed data { int late = 0; for (site in lost) late += site; }
    parameters { real m; } model { y ~ normal(m, 1); target += late * normal_lccdf(2 | m, 1); }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"y": np.linspace(-1, 1, 20), "lost": [3, 4, 5]}), 10, seed=1)
    assert "Weighted 32 observations" in str(fit)
