"""Hierarchies whose scales have several modes, against quadrature and symmetry."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from gaussian_targets import make_density_model
from hierarchies import LOG_TAUS, build_two_mode_variance, simulate_crossed
from scipy import special, stats

import bbstan
from bbstan.numerics.optimization.axis_scan import scan_axes

CASES = {
    "few groups": (8, 27, 3, (1, 0.01), 2),
    "distant modes": (20, 400, 1.5, (0.5, 0.0005), 4),
    "many groups": (50, 19, 1.1, (1, 5e-5), 4),
}
OUTCOMES = "[2.1, -0.3, 1.4, 3.0, -1.9, 0.6, 2.5, -2.2]'"


def assert_probability(is_in_event, expected):
    """`is_in_event` has the shape (chains, draws)."""
    ess = array_stats.ess(is_in_event.astype(float), method="mean")
    assert is_in_event.mean() == pytest.approx(expected, abs=4 * np.sqrt(expected * (1 - expected) / ess))


def get_chains(fit, column):
    return fit.by_chain()[..., fit.columns.index(column)]


@pytest.mark.parametrize("form", ["centred", "noncentred"])
@pytest.mark.parametrize("case", CASES)
def test_both_modes_of_a_variance_have_their_mass(case, form):
    model, cdf = build_two_mode_variance(form, *CASES[case])
    fit = bbstan.sample(model, seed=1)
    assert (fit.sampler, fit.problems, fit.mode_visits.shape) == ("transport", [], (4, 2))
    log_taus = np.log(get_chains(fit, "tau") / CASES[case][1])
    for probability in (0.02, 0.2, 0.5, 0.9, 0.98):
        assert_probability(log_taus < np.interp(probability, cdf, LOG_TAUS), probability)
    assert "The posterior has 2 modes" in repr(fit)


@pytest.mark.parametrize("form", ["centred", "noncentred"])
@pytest.mark.parametrize("case", CASES)
def test_laplace_reports_the_other_mode(case, form):
    model, cdf = build_two_mode_variance(form, *CASES[case])
    assert 0.1 < np.interp(-2, LOG_TAUS, cdf) < 0.9
    assert "no other mode" not in repr(bbstan.laplace(model, 100, seed=1))


def test_laplace_finds_a_distant_mode_with_nearly_all_the_mass():
    model, cdf = build_two_mode_variance("noncentred", 20, 100, 2, (1, 0.01), 0)
    median = np.median(np.log(bbstan.laplace(model, 400, seed=1).stan_variable("tau") / 100))
    assert 0.1 < np.interp(median, LOG_TAUS, cdf) < 0.9


def test_laplace_passes_a_shoulder_at_which_every_start_ends():
    code = """
        data { int J; array[J] int y; }
        parameters { real mu; real<lower=0> precision; vector[J] z; }
        model {
          mu ~ normal(0, 2); precision ~ gamma(0.5, 0.0005); z ~ std_normal();
          y ~ binomial_logit(3, mu + z / sqrt(precision));
        }"""
    fit = bbstan.laplace(bbstan.Model(code, {"y": np.repeat([0, 1, 2, 3], [10, 14, 11, 5])}), seed=1)
    # The likelihood is nearly flat at so high a precision, so the mode is that of the prior on the log scale.
    assert fit.gaussian.location[1] == pytest.approx(np.log(0.5 / 0.0005), abs=0.05)


def test_bootstrap_follows_the_mode_with_most_of_the_mass():
    model, cdf = build_two_mode_variance("noncentred", *CASES["few groups"])
    assert np.interp(-2, LOG_TAUS, cdf) < 0.35
    fit = bbstan.bootstrap(model, 50, seed=1)
    assert np.median(fit.stan_variable("tau")) > 27 and fit.diagnostics["modes"] == 2


def test_multimodal_weighs_a_mode_near_zero():
    model, cdf = build_two_mode_variance("centred", *CASES["many groups"])
    estimate, error = bbstan.multimodal(model, seed=1).probability("tau", high=19 * np.exp(-2))
    assert abs(estimate - np.interp(-2, LOG_TAUS, cdf)) < 4 * error < 0.04


def test_skewed_effects_move_between_the_modes():
    rng, trials = np.random.default_rng(29), 3
    y = rng.binomial(trials, special.expit(1.1 * rng.normal(size=120) - 0.5))
    code = f"""data {{ array[120] int y; }} parameters {{ real<lower=0> precision; vector[120] z; }}
               model {{ precision ~ gamma(1, 5e-5); z ~ std_normal();
                        y ~ binomial_logit({trials}, z / sqrt(precision) - 0.5); }}"""
    precisions, (nodes, weights) = np.exp(np.arange(-4, 14, 0.01)), np.polynomial.hermite_e.hermegauss(40)
    chances = special.expit(nodes / np.sqrt(precisions)[:, None] - 0.5)
    log_densities = stats.gamma.logpdf(precisions, 1, scale=2e4) + np.log(precisions)
    for successes, count in enumerate(np.bincount(y)):
        log_densities += count * np.log(stats.binom.pmf(successes, trials, chances) @ weights)
    expected = special.softmax(log_densities)[precisions < 20].sum()
    fit = bbstan.sample(bbstan.Model(code, {"y": y}), seed=1)
    assert (fit.sampler, fit.problems) == ("transport", []) and 0.03 < expected < 0.97
    assert_probability(get_chains(fit, "precision") < 20, expected)


def test_signs_of_two_unconstrained_scales_follow_their_prior():
    """The likelihood is symmetric, so given its magnitude m a scale is positive with odds of exp(0.6 m)."""
    code = """data { int N; int J; int K; array[N] int g; array[N] int h; vector[N] y; }
              parameters { real mu; real s; real t; real<lower=0> sigma; vector[J] a; vector[K] b; }
              model { s ~ normal(0.3, 1); t ~ normal(0.3, 1); a ~ std_normal(); b ~ std_normal();
                      y ~ normal(mu + s * a[g] + t * b[h], sigma); }"""
    data, _ = simulate_crossed(150, (10, 10), np.random.default_rng(1), scales=(1, 1, 0.5))
    fit = bbstan.sample(bbstan.Model(code, data), seed=1)
    assert (fit.sampler, fit.problems, fit.mode_visits.shape) == ("transport", [], (4, 4))
    for scales in (get_chains(fit, "s"), get_chains(fit, "t")):
        assert_probability(scales > 0, special.expit(0.6 * np.abs(scales)).mean())


def test_second_mode_of_a_coefficient_fails_the_checks():
    statements = (
        f"tau ~ lognormal(0, 1); z ~ normal(0, tau); {OUTCOMES} ~ normal(z, 1); 4 ~ normal(s^2, 0.1);"
    )
    fit = bbstan.sample(
        make_density_model("real s; real<lower=0> tau; vector[8] z;", statements), 400, seed=1
    )
    assert 0.2 < (fit.stan_variable("s") > 0).mean() < 0.8
    assert fit.sampler == "nuts" and any("disagree" in problem for problem in fit.problems)


def test_compare_uses_the_sampler_as_its_reference_and_reports_the_modes():
    comparison = bbstan.compare(build_two_mode_variance("noncentred", *CASES["few groups"])[0], seed=1)
    assert comparison.reference == "nuts" and comparison.table.loc["laplace", "verdict"] == "bad"
    assert any("has 2 modes" in note for note in comparison.notes)


@pytest.mark.parametrize(
    ("log_density", "expected_count"),
    [
        (lambda x: -(x**2) / 2, 0),
        (lambda x: x - 5 * np.logaddexp(0, 2 * x), 0),
        (lambda x: 20 * np.exp(-(x**2)) - np.logaddexp(x, -x), 0),
        (lambda x: np.logaddexp(-np.abs(x), -((x - 12) ** 2) / 2 - 2), 1),
    ],
    ids=["concave", "exponential tails", "funnel", "second mode"],
)
def test_scan_starts_only_near_another_mode(log_density, expected_count):
    starts = scan_axes(lambda points: log_density(points[:, 0]), np.zeros(1), np.eye(1))
    assert len(starts) == expected_count and (np.abs(starts - 12) <= 3).all()
