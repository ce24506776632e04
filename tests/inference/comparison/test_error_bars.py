"""`compare` certifies the error bars only where the jackknife could have contradicted them."""

from dataclasses import replace

import numpy as np
import pytest
from known_cases import CASES
from scipy.stats import norm

import bbstan
from bbstan.inference.comparison.error_bars import check_error_bars

REGRESSION = """data { int N; int K; matrix[N, K] X; vector[N] y; } parameters { vector[K] b; real<lower=0> sigma; }
                model { y ~ normal(X * b, sigma); }"""
GROUPS = """data { int N; int J; array[N] int g; vector[N] y; } parameters { real mu; real<lower=0> tau; vector[J] u; }
            model { tau ~ normal(0, 2); u ~ normal(mu, tau); y ~ normal(u[g], 1); }"""


def load_case(name):
    case = CASES / "intervals" / f"compare_trusts_{name}"
    return bbstan.Model(case / "model.stan", next(case.glob("data.*")))


def check_model(model, **options):
    return check_error_bars(bbstan.jackknife(model, seed=1, draws=2000, **options), None).diagnostic


def get_codes(diagnostic):
    return [diagnostic.code, *(cause.code for cause in diagnostic.causes)]


def simulate_groups():
    rng, groups = np.random.default_rng(1), np.repeat(np.arange(60), 8)
    return bbstan.Model(GROUPS, {"J": 60, "g": groups + 1, "y": rng.normal(rng.normal(size=60)[groups])})


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("overdispersed", "jackknife.split_counts"),
        ("leverage", "error_bars.high_leverage"),
    ],
)
def test_check_without_power_does_not_certify(name, cause):
    assert get_codes(check_model(load_case(name))) == ["error_bars.unchecked", cause]


def test_headline_names_the_parameter_of_high_leverage(tmp_path):
    comparison = bbstan.compare(load_case("leverage"), seed=1)
    assert comparison.find_diagnostic("error_bars.high_leverage").details["columns"] == ["b"]
    assert "could not be checked" in comparison.headline[1]
    page = (comparison.save(tmp_path) / "README.md").read_text("utf-8")
    assert "b" in [line.split("|")[1].strip() for line in page.splitlines() if "unknown |" in line]
    assert page.index(comparison.headline[1]) < page.index(comparison.headline[0])
    assert repr(comparison).startswith("Error bars: inconclusive.")


def test_sum_to_zero_effects_are_checked_by_group():
    diagnostic = check_model(load_case("sum_to_zero"))
    # The cluster-robust standard error of b is 0.079, and its posterior sd is 0.048.
    assert diagnostic.code == "error_bars.overconfident"
    assert diagnostic.value == pytest.approx(0.079 / 0.048, rel=0.15)


def test_ratio_is_corrected_for_leverage():
    row = check_error_bars(bbstan.jackknife(load_case("leverage"), seed=1), None).table.loc["b"]
    assert row["ratio"] * row["sd"] > 1.5 * row["robust_sd"] and row["ratio_upper"] > 1.5


def test_rows_of_counts_show_overdispersion():
    model = load_case("overdispersed")
    for options in ({"unit": "row"}, {"cluster": np.arange(10)}):
        diagnostic = check_model(model, **options)
        assert diagnostic.code == "error_bars.overconfident" and diagnostic.value > 5


def test_compare_checks_binomial_rows_as_rows(tmp_path):
    comparison = bbstan.compare(load_case("overdispersed"), seed=1)
    assert bbstan.load(comparison.save(tmp_path / "result.bbstan")).error_bar_verdict == "overconfident"
    assert 'unit="row"' in comparison.headline[1]
    # The quasi-binomial standard error is 0.445.
    assert 0.35 < comparison.error_bars.loc["b", "robust_sd"] < 0.8


def test_binomial_rows_without_overdispersion_are_adequate():
    rng = np.random.default_rng(1)
    x = rng.normal(size=400)
    data = {"x": x, "n": np.full(400, 20), "k": rng.binomial(20, 1 / (1 + np.exp(-0.5 * x)))}
    model = bbstan.Model(CASES / "intervals/compare_trusts_overdispersed/model.stan", data)
    assert bbstan.compare(model, seed=1).error_bar_verdict == "adequate"


@pytest.mark.parametrize(("row_count", "expected"), [(20, "inconclusive"), (500, "adequate")])
def test_ratio_near_one_is_adequate_only_with_enough_rows(row_count, expected):
    y = norm.ppf((np.arange(row_count) + 0.5) / row_count)
    diagnostic = check_model(bbstan.Model(REGRESSION, {"X": np.ones((row_count, 1)), "y": y}))
    assert diagnostic.code == f"error_bars.{expected}" and diagnostic.details["ratio"] < 1.2


def test_parameter_without_a_robust_sd_prevents_adequate():
    y = np.random.default_rng(1).normal(size=500)
    fit = bbstan.jackknife(bbstan.Model(REGRESSION, {"X": np.ones((500, 1)), "y": y}), seed=1)
    diagnostic = check_error_bars(replace(fit, robust_sd=fit.robust_sd * [1, np.nan]), None).diagnostic
    assert get_codes(diagnostic) == ["error_bars.unchecked", "error_bars.no_robust_sd"]


def test_few_rows_can_show_gross_overconfidence():
    code = "data { int N; vector[N] y; } parameters { real mu; } model { y ~ normal(mu, 1); }"
    assert (
        check_model(bbstan.Model(code, {"y": 10 * np.cos(np.arange(7))})).code == "error_bars.overconfident"
    )


def test_comparison_saved_in_version_1_has_a_verdict_and_a_page(tmp_path):
    comparison = bbstan.load(CASES.parent / "results/saved/version-1/compare.bbstan")
    assert comparison.error_bar_verdict == "inconclusive"
    assert comparison.headline[1] in (comparison.save(tmp_path) / "README.md").read_text("utf-8")


def test_effects_must_be_integrated_out():
    model = simulate_groups()
    assert check_model(model).code in ("error_bars.adequate", "error_bars.inconclusive")
    assert get_codes(check_model(model, effects=[]))[:2] == [
        "error_bars.unchecked",
        "jackknife.fixed_effects",
    ]


@pytest.mark.parametrize("single_rows", [1, 3])
def test_rare_dummy_is_not_certified(single_rows):
    x = np.column_stack([np.ones(200), np.arange(200) < single_rows])
    diagnostic = check_model(
        bbstan.Model(REGRESSION, {"X": x, "y": np.random.default_rng(1).normal(size=200)})
    )
    assert diagnostic.code == "error_bars.unchecked" and diagnostic.causes[0].details["columns"] == ["b[2]"]


def test_many_parameters_for_few_rows_are_not_certified():
    x, noise = np.split(np.random.default_rng(1).normal(size=(60, 26)), [25], axis=1)
    diagnostic = check_model(bbstan.Model(REGRESSION, {"X": x, "y": noise[:, 0]}))
    assert get_codes(diagnostic)[:2] == ["error_bars.unchecked", "jackknife.mean_leverage"]


def test_effective_unit_count_matches_the_design_matrix():
    rng = np.random.default_rng(2)
    x = np.column_stack([np.ones(300), rng.normal(size=300), np.arange(300) < 8])
    code = REGRESSION.replace("real<lower=0> sigma;", "").replace("sigma", "1")
    fit = bbstan.jackknife(bbstan.Model(code, {"X": x, "y": rng.normal(size=300)}), seed=1, draws=16_000)
    shares = np.square(np.linalg.pinv(x))
    expected = shares.sum(axis=1) ** 2 / np.square(shares).sum(axis=1)
    # The shares come from about 1,000 draws, which gives their sum of squares an error of about 15%.
    np.testing.assert_allclose(np.log(fit.effective_unit_counts), np.log(expected), atol=0.5)
