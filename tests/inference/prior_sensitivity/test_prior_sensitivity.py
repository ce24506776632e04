"""Power-scaling against closed forms, and against ArviZ on a hand-written `lprior`."""

import pickle
import tracemalloc

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import stats

import bbstan
from bbstan.errors import ArgumentError, WeightingError
from bbstan.numerics.power_scaling import compute_sensitivities
from bbstan.report.figures import render_plot

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

NORMAL_MEAN = """data { int N; vector[N] y; real m; real s; }
parameters { real mu; }
model {
  mu ~ normal(m, s);
  y ~ normal(mu, 1);
}"""
REGRESSION = """data { int N; vector[N] x; vector[N] y; }
parameters { real a; real b; real<lower=0> sigma; }
model {
  a ~ student_t(3, 0, 2);
  b ~ normal(0, 0.2);
  sigma ~ lognormal(1, 0.3);
  y ~ normal(a + b * x, sigma);
}
generated quantities {
  real lprior = student_t_lpdf(a | 3, 0, 2) + normal_lpdf(b | 0, 0.2) + lognormal_lpdf(sigma | 1, 0.3);
  real lprior_b = normal_lpdf(b | 0, 0.2);
  real total_log_lik = normal_lpdf(y | a + b * x, sigma);
  real constant = 2;
}"""
Y = np.random.default_rng(0).normal(1, 1, 16)


def fit_normal_mean(m, s, y=Y):
    return bbstan.sample(bbstan.Model(NORMAL_MEAN, {"y": y, "m": m, "s": s}), 8000, seed=1)


def compute_exact_moments(m, s, prior_power=1.0, likelihood_power=1.0):
    precision = prior_power / s**2 + likelihood_power * len(Y)
    return (prior_power * m / s**2 + likelihood_power * Y.sum()) / precision, precision**-0.5


def compute_exact_sensitivity(base, scaled, limits, power):
    """The cumulative Jensen-Shannon distance between two normal distributions, by quadrature."""
    grid = np.linspace(*limits, 4001)
    distances = []
    for function in (stats.norm.cdf, stats.norm.sf):
        p, q = function(grid, *base), function(grid, *scaled)
        divergence = p * np.log2(2 * p / (p + q)) + q * np.log2(2 * q / (p + q))
        distances.append(np.sqrt(divergence.sum() / (p + q).sum()))
    return max(distances) / np.log2(power)


@pytest.fixture(scope="module")
def regression_fit():
    rng = np.random.default_rng(1)
    x = rng.normal(size=30)
    return bbstan.sample(bbstan.Model(REGRESSION, {"x": x, "y": x + rng.normal(size=30)}), seed=1)


@pytest.mark.parametrize(
    "m, s, diagnosis",
    [
        (0, 10, "-"),
        (-1, 0.3, "potential prior-data conflict"),
        (Y.mean(), 0.05, "potential strong prior / weak likelihood"),
    ],
)
def test_normal_mean_matches_closed_form(m, s, diagnosis):
    fit = fit_normal_mean(m, s)
    row = bbstan.check_prior_sensitivity(fit).table.loc["mu"]
    limits, base = (fit.values.min(), fit.values.max()), compute_exact_moments(m, s)
    for component, powers in (("prior", (1.001, 1)), ("likelihood", (1, 1.001))):
        expected = compute_exact_sensitivity(base, compute_exact_moments(m, s, *powers), limits, 1.001)
        assert row[component] == pytest.approx(expected, rel=0.12)
    assert row["diagnosis"] == diagnosis


def test_scaled_posteriors_match_closed_form():
    table = bbstan.check_prior_sensitivity(fit_normal_mean(-1, 0.3)).summarize_powers(powers=[0.5, 1.1, 2])
    assert len(table) == 6
    for row in table.to_dict("records"):
        mean, sd = compute_exact_moments(-1, 0.3, **{f"{row['component']}_power": row["power"]})
        expected = [mean, sd, mean - 1.96 * sd, mean + 1.96 * sd]
        assert [row[name] for name in ("mean", "sd", "2.5%", "97.5%")] == pytest.approx(
            expected, abs=0.25 * sd
        )


def test_jacobian_of_a_constraint_is_not_scaled():
    code = """data { int n; int k; } parameters { real<lower=0, upper=1> p; }
              model { p ~ beta(3, 1); k ~ binomial(n, p); }"""
    result = bbstan.check_prior_sensitivity(bbstan.sample(bbstan.Model(code, {"n": 6, "k": 1}), seed=1))
    means = result.summarize_powers(powers=[2]).set_index("component")["mean"]
    assert means["prior"] == pytest.approx(stats.beta(1 + 4 + 1, 1 + 5).mean(), abs=0.012)
    assert means["likelihood"] == pytest.approx(stats.beta(3 + 2, 1 + 10).mean(), abs=0.012)


def test_matches_arviz_on_hand_written_lprior(regression_fit):
    names, fit = ["a", "b", "sigma"], regression_fit

    def compute_psense(name, log_factor):
        """The array functions behind `psense`, which itself needs the rest of ArviZ 1."""
        powers, draws = (1 / 1.01, 1.01), fit.stan_variable(name).reshape(4, -1)
        log_factors = fit.stan_variable(log_factor).reshape(4, -1)
        weights = [np.exp(array_stats.power_scale_lw(log_factors, power, axis=(0, 1))) for power in powers]
        return float(array_stats.power_scale_sense(draws, *weights, *powers, chain_axis=0, draw_axis=1))

    result = bbstan.check_prior_sensitivity(fit, names)
    for actual, variable in (
        (result.table["prior"], "lprior"),
        (result.table["likelihood"], "total_log_lik"),
        (result.statement_table["line 5: b ~ normal(0, 0.2)"], "lprior_b"),
    ):
        assert actual.tolist() == pytest.approx([compute_psense(name, variable) for name in names], rel=0.01)


def test_to_arviz_has_normalized_log_priors(regression_fit):
    log_prior = regression_fit.to_arviz().log_prior
    assert list(log_prior.data_vars) == ["a", "b", "sigma"]
    total = sum(log_prior[name] for name in log_prior.data_vars)
    assert total.values.ravel() == pytest.approx(regression_fit.stan_variable("lprior"))


def test_summary_has_warnings_first_and_no_constant_rows(regression_fit):
    result = bbstan.check_prior_sensitivity(regression_fit)
    lines = repr(result).splitlines()
    assert lines[1].startswith("Warning: The prior and the data may conflict for")
    assert list(result.table.index) == regression_fit.columns
    assert not any(line.startswith("constant") for line in lines)
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)
    assert "line 5: b ~ normal(0, 0.2)" in result._repr_html_()
    assert render_plot(result.plot()) and render_plot(result.plot_powers("b", [0.8, 1], line=5))
    with pytest.raises(ArgumentError, match="line 4, line 5, line 6"):
        result.summarize_powers(line=7)


def test_saved_and_external_runs_give_the_same_table(regression_fit, tmp_path):
    expected = bbstan.check_prior_sensitivity(regression_fit, "b").table
    saved = bbstan.check_prior_sensitivity(regression_fit.save(tmp_path / "fit.bbstan"), "b")
    assert saved.table.equals(expected)
    run = regression_fit.to_arviz()
    run.sample_stats["lp"].values[:] = run.sample_stats["lp"].values.round(3)
    external = bbstan.check_prior_sensitivity(run, "b", model=regression_fit.model)
    assert external.table["likelihood"].item() == pytest.approx(expected["likelihood"].item(), rel=1e-7)


@pytest.mark.parametrize("method", ["laplace", "variational", "bootstrap"])
def test_draws_that_are_not_the_posterior_are_refused(method):
    fit = getattr(bbstan, method)(bbstan.Model(NORMAL_MEAN, {"y": Y, "m": 0, "s": 1}), draws=200, seed=1)
    with pytest.raises(ArgumentError, match=f"cannot use a result of {method}: its draws"):
        bbstan.check_prior_sensitivity(fit)


def test_offsetting_priors_are_reported():
    code = "data { int N; vector[N] y; } parameters { real mu; } model {\nmu ~ normal(-4, 1);\nmu ~ normal(6, 1);\n"
    result = bbstan.check_prior_sensitivity(
        bbstan.sample(bbstan.Model(code + "y ~ normal(mu, 1); }", {"y": Y - Y.mean() + 1}), seed=1)
    )
    assert result.table["diagnosis"].item() == "-"
    assert result.find_diagnostic("prior_sensitivity.offsetting")


def test_monte_carlo_noise_is_not_diagnosed_as_sensitivity():
    """The second parameter is independent of 300 others, whose priors vary enough to make its estimate noisy."""
    code = """data { int N; vector[N] y; } parameters { vector[300] other; real mu; }
              model { other ~ normal(0, 1); y ~ normal(mu, 1); }"""
    result = bbstan.check_prior_sensitivity(bbstan.sample(bbstan.Model(code, {"y": Y}), 400, seed=1), "mu")
    assert result.table["prior"].item() > 0.05
    assert result.table["diagnosis"].item() == "inconclusive"


def test_noise_estimate_matches_independent_columns():
    rng = np.random.default_rng(2)
    distances, noise = compute_sensitivities(
        rng.normal(size=(2000, 400)), rng.normal(0, 3, (2000, 5)), [*range(400)]
    )
    assert np.sqrt(np.mean(np.square(distances / noise))) == pytest.approx(1, abs=0.15)
    assert np.mean(distances > 2.5 * noise) < 0.02


def test_sensitivity_is_invariant_to_affine_maps():
    rng = np.random.default_rng(3)
    x = rng.gamma(2, size=1000)
    values = np.column_stack([x, 5 - 1e6 * x, np.ones(1000), np.where(x > 3, np.nan, x)])
    distances = compute_sensitivities(values, 7 - x[:, None], [0, 1, 2, 3]).distances[:, 0]
    assert distances[0] > 0 and distances[1] == pytest.approx(distances[0], rel=0.005)
    assert distances[2] == 0 and np.isnan(distances[3])


def test_ambiguous_term_is_refused_until_the_outcome_is_named():
    code = """data { int N; vector[N] y; real c; } parameters { real<lower=0> rate; }
              model { y ~ exponential(rate); target += -c * rate; }"""
    fit = bbstan.sample(bbstan.Model(code, {"y": np.abs(Y), "c": 4.5}), 400, seed=1)
    with pytest.raises(WeightingError, match="line 2: cannot tell whether this term is prior or likelihood"):
        bbstan.check_prior_sensitivity(fit)
    assert bbstan.check_prior_sensitivity(fit, outcome="y").statements == ["line 2: target += -c * rate"]


def test_memory_is_far_below_draws_times_rows():
    y = np.random.default_rng(4).normal(size=20_000)
    fit = bbstan.sample(bbstan.Model(NORMAL_MEAN, {"y": y, "m": 0, "s": 1}), 1000, seed=1)
    tracemalloc.start()
    bbstan.check_prior_sensitivity(fit)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.1 * 8 * len(fit) * len(y)
