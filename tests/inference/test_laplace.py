import pickle

import numpy as np
import pytest
from gaussian_targets import make_density_model, make_gaussian_model
from known_cases import load_case_model
from scipy import stats

import bbstan
from bbstan.numerics.optimization.diagnosis import FlatRidgeError

GAMMA = ("real<lower=0> x;", "x ~ gamma(9, 2);")


def test_badly_scaled_gaussian_is_exact():
    sds, mean = np.array([1e-4, 1, 1e4]), np.array([1.0, -20, 3e4])
    covariance = (0.99 + 0.01 * np.eye(3)) * sds * sds[:, None]
    fit = bbstan.laplace(make_gaussian_model(mean, covariance), seed=1)
    np.testing.assert_allclose((fit.location - mean) / sds, 0, atol=1e-5)
    np.testing.assert_allclose(fit.covariance, covariance, rtol=1e-5)
    np.testing.assert_allclose(fit.values.std(axis=0), sds, rtol=0.04)
    assert fit.notes == ["Evidence: no other mode seen; Pareto k is 0.00."]


def test_fit_is_a_distribution_of_the_constrained_values():
    # With the Jacobian, log x peaks at log(9 / 2) with curvature 9.
    fit, expected = bbstan.laplace(make_density_model(*GAMMA), seed=1), stats.lognorm(1 / 3, scale=4.5)
    x = np.array([[-1], [0], [0.5], [4], [20]])
    np.testing.assert_allclose(fit.log_density(x), expected.logpdf(x[:, 0]), rtol=1e-5)
    assert fit.log_density({"x": 4}) == fit.log_density([4]) == fit.log_density(x)[3]
    redrawn = fit.sample(3000, seed=2)
    assert (len(redrawn), redrawn.seed, redrawn.settings["fit_seed"]) == (3000, 2, 1)
    assert stats.kstest(redrawn.stan_variable("x"), expected.cdf).pvalue > 0.01


def test_draw_depends_only_on_the_seed_and_its_index():
    model = make_density_model(*GAMMA)
    few, many = bbstan.laplace(model, 3, seed=5), bbstan.laplace(model, 2000, seed=5)
    np.testing.assert_array_equal(few.values, many.values[:3])
    assert np.isfinite(few.diagnostics["pareto_k"])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(few)).sample(3, 5).values, few.values)


def test_undeclared_limit_truncates_the_fit():
    fit = bbstan.laplace(
        make_density_model("real x;", 'if (x < 0) reject("negative"); x ~ normal(1, 1);'), seed=1
    )
    expected = stats.truncnorm(-1, np.inf, 1)
    assert stats.kstest(fit.stan_variable("x"), expected.cdf).pvalue > 0.01
    np.testing.assert_allclose(fit.log_density([[-0.1], [2]]), expected.logpdf([-0.1, 2]), atol=0.02)
    assert "negative" in fit.find_diagnostic("gaussian.rejections").details["explanation"]
    assert fit.find_diagnostic("gaussian.truncation").value == pytest.approx(stats.norm.cdf(-1), abs=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_limit_far_in_the_tail_is_respected(seed):
    model = make_density_model("vector[2] x;", 'if (sum(x) > 5) reject("too large"); x ~ std_normal();')
    assert bbstan.laplace(model, 20_000, seed).values.sum(axis=1).max() <= 5


def test_inits_select_the_mode_and_the_other_is_reported():
    model = make_density_model(
        "real x;", "target += log_mix(0.8, normal_lpdf(x | 1, 0.1), normal_lpdf(x | -1, 0.1));"
    )
    for inits, peak, other_mass in ((None, 1, 0.2), ({"x": -0.9}, -1, 0.8)):
        fit = bbstan.laplace(model, seed=1, inits=inits)
        assert fit.location == pytest.approx([peak])
        assert fit.find_diagnostic("other_modes").value == pytest.approx(other_mass)
        assert fit.find_diagnostic("evidence").is_problem


def test_heavy_tails_are_flagged():
    fit = bbstan.laplace(make_density_model("vector[10] x;", "x ~ cauchy(0, 1);"), seed=1)
    assert fit.diagnostics["pareto_k"] > 0.7
    assert fit.find_diagnostic("evidence").is_problem


def test_singular_hessian_names_the_flat_direction():
    with pytest.raises(FlatRidgeError, match="left and right"):
        bbstan.laplace(load_case_model("refused/unidentified"))
