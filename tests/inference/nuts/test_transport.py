"""`sample` and `laplace` on hierarchies, against quadrature and closed forms."""

from dataclasses import replace

import numpy as np
import pytest
from arviz_stats.base import array_stats
from gaussian_targets import make_density_model
from hierarchies import CROSSED, LOG_TAUS, build_binary_groups, build_funnel, simulate_crossed
from scipy import optimize, stats

import bbstan
from bbstan.inference.nuts import budget
from bbstan.model.hierarchy import search
from bbstan.model.hierarchy.hyperparameters import build_laplace_marginal
from bbstan.model.marginal.errors import NoIndependentGroupsError
from bbstan.numerics import runs
from bbstan.numerics.transport import proposal, sampler
from bbstan.numerics.transport.search import search_marginal
from bbstan.numerics.transport.skewed_t import SkewedT

OUTCOMES = "[2.1, -0.3, 1.4, 3.0, -1.9, 0.6, 2.5, -2.2]'"


def assert_log_tau_distribution(fit, cdf):
    assert (fit.sampler, fit.problems) == ("transport", [])
    log_taus = np.log(fit.by_chain()[..., fit.columns.index("tau")])
    for probability in (0.01, 0.1, 0.5, 0.9, 0.99):
        is_below = (log_taus < np.interp(probability, cdf, LOG_TAUS)).astype(float)
        error = np.sqrt(probability * (1 - probability) / array_stats.ess(is_below, method="mean"))
        assert abs(is_below.mean() - probability) < 4 * error


@pytest.mark.parametrize("form", ["centred", "noncentred"])
@pytest.mark.parametrize("group_count", [5, 30])
def test_funnel_matches_quadrature(form, group_count):
    model, cdf = build_funnel(form, group_count)
    assert_log_tau_distribution(bbstan.sample(model, 8000, seed=1), cdf)


@pytest.mark.parametrize(("form", "group_count"), [("noncentred", 10), ("centred", 150)])
def test_binary_groups_match_quadrature(form, group_count):
    model, cdf = build_binary_groups(form, group_count)
    assert_log_tau_distribution(bbstan.sample(model, seed=1), cdf)


@pytest.mark.parametrize(("retry_factor", "expected"), [(1, "flow"), (1000, "transport")])
def test_funnel_that_stops_the_flow_sampler_raises_the_budget(monkeypatch, retry_factor, expected):
    limits = {"setup_transitions": 20, "slow_setup_transitions": 20, "retry_factor": retry_factor}
    monkeypatch.setattr(budget, "_SETTINGS", budget._SETTINGS._replace(**limits))
    fit = bbstan.sample(build_funnel("centred", 5)[0], seed=1)
    assert (fit.sampler, fit.has_funnel) == (expected, expected == "flow")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", [0.24, 0.4])
def test_deep_centred_funnel_is_right_or_fails_its_check(shape, seed):
    """With no data, tau follows its prior, which puts 4% and 0.3% of the mass below the reach of rounding."""
    statements = (
        f"mu ~ normal(0, 5); tau ~ gamma({shape}, 1); u ~ normal(mu, tau); {OUTCOMES} ~ normal(u, 1e3);"
    )
    model = make_density_model("real mu; real<lower=0> tau; vector[8] u;", statements)
    fit = bbstan.sample(model, seed=seed)
    assert fit.sampler == "transport"
    assert bool(fit.find_diagnostic("transport.light_tails")) == (shape < 0.3)
    if shape > 0.3:
        share = (fit.stan_variable("tau") < stats.gamma.ppf(0.025, shape)).mean()
        assert share == pytest.approx(0.025, abs=4 * np.sqrt(0.025 / fit.diagnostics["ess"]))


def test_result_repeats_and_survives_saving(tmp_path):
    model, _ = build_funnel("centred", 5)
    fit = bbstan.sample(model, 1003, seed=2, chains=3)
    np.testing.assert_array_equal(fit.values, bbstan.sample(model, 1003, seed=2, chains=3).values)
    np.testing.assert_allclose(fit.statistics["lp__"][:, :334].ravel(), model.log_density(fit.points[:1002]))
    loaded = bbstan.load(fit.save(tmp_path / "fit.bbstan"))
    assert (len(loaded), loaded.sampler, loaded.tail_mass) == (1003, "transport", fit.tail_mass)
    assert "transport sampler" in repr(loaded).lower()
    assert fit.to_arviz().sample_stats["lp"].shape == (3, 334)


@pytest.mark.parametrize("draws", [1, 7])
def test_few_draws(draws):
    fit = bbstan.sample(build_funnel("centred", 5)[0], draws, seed=1)
    assert len(fit) == draws and np.isfinite(fit.values).all()


@pytest.mark.parametrize(
    "option", [{"warmup": 50}, {"inits": {"mu": 3}}, {"adapt_delta": 0.9}, {"max_treedepth": 6}]
)
def test_options_of_nuts_select_it(option):
    assert bbstan.sample(build_funnel("noncentred", 5)[0], 20, seed=1, **option).sampler == "nuts"


def test_proposal_with_light_tails_fails_its_check(monkeypatch):
    def fit_narrowly(points, weights):
        fit = fit_points(points, weights)
        return replace(fit, sds=fit.sds / 40)

    fit_points = SkewedT.fit_points
    monkeypatch.setattr(SkewedT, "fit_points", fit_narrowly)
    monkeypatch.setattr(proposal, "TRANSPORT", proposal.TRANSPORT._replace(max_round_change=np.inf))
    limits = {"max_tail_mass": 1, "min_acceptance": 0, "target_autocorrelation_time": 1e3}
    monkeypatch.setattr(runs, "RUNS", runs.RUNS._replace(max_thinning=1))
    monkeypatch.setattr(sampler, "TRANSPORT", sampler.TRANSPORT._replace(**limits))
    fit = bbstan.sample(build_funnel("centred", 5)[0], seed=1)
    assert "transport.light_tails" in [check.code for check in fit.failed_checks]


@pytest.mark.parametrize("weights", ["exp(-square(4 * k / rho))", "exp(-square(rho * k / 2))"])
def test_links_that_vanish_at_some_length_scales_are_found(weights):
    code = f"""data {{ matrix[30, 6] x; vector[30] y; }} transformed data {{ vector[6] k = linspaced_vector(6, 1, 6); }}
               parameters {{ real<lower=0> rho; vector[6] z; }}
               model {{ rho ~ lognormal(0, 1); z ~ std_normal(); y ~ normal(x * (z .* {weights}), 0.1); }}"""
    x = np.random.default_rng(0).normal(size=(30, 6))
    marginal = build_laplace_marginal(bbstan.Model(code, {"x": x, "y": x.sum(axis=1)}))
    assert marginal.hessian.gradient_count >= 5


def test_undeclared_limit_is_respected():
    statements = f"""if (b < -1) reject("too small"); b ~ std_normal();
                     tau ~ lognormal(0, 1); z ~ normal(0, tau); {OUTCOMES} ~ normal(z, 1);"""
    fit = bbstan.sample(make_density_model("real b; real<lower=0> tau; vector[8] z;", statements), seed=1)
    draws, expected = fit.by_chain()[..., 0], stats.truncnorm(-1, np.inf)
    assert fit.sampler == "transport" and draws.min() >= -1
    assert abs(draws.mean() - expected.mean()) < 4 * array_stats.mcse(draws)


def test_improper_posterior_does_not_pass():
    statements = f"target += -log(tau); z ~ std_normal(); {OUTCOMES} ~ normal(tau * z, 3);"
    assert bbstan.sample(
        make_density_model("real<lower=0> tau; vector[8] z;", statements), 1000, seed=1
    ).problems


def test_redundant_intercepts_are_one_mode():
    """Only the priors separate mu from the mean of u, so Newton's method ends anywhere along that direction."""
    code = """data { vector[8] y; } parameters { real mu; real center; real<lower=0> tau; vector[8] u; }
              model { mu ~ normal(0, 100); center ~ normal(0, 100); tau ~ lognormal(-5, 1);
                      u ~ normal(center, tau); y ~ normal(mu + u, 0.003); }"""
    model = bbstan.Model(code, {"y": 0.01 * np.random.default_rng(0).normal(size=8)})
    marginal = build_laplace_marginal(model)
    assert [len(search_marginal(marginal, np.random.default_rng(seed))[1]) for seed in range(6)] == [1] * 6
    fit = bbstan.sample(model, seed=1)
    assert (fit.sampler, fit.problems) == ("transport", [])
    assert fit.stan_variable("mu").std() == pytest.approx(100 / np.sqrt(2), rel=0.1)


def test_methods_share_one_search_and_their_order_does_not_matter(monkeypatch):
    data, _ = simulate_crossed(60, (8, 6), np.random.default_rng(1))
    expected, searches = bbstan.sample(bbstan.Model(CROSSED, data), 400, seed=1), []
    monkeypatch.setattr(search, "search_marginal", lambda *args: searches.append(1) or search_marginal(*args))
    model = bbstan.Model(CROSSED, data)
    bbstan.laplace(model, 10, seed=1)
    bbstan.variational(model, draws=10, seed=1, max_steps=3)
    np.testing.assert_array_equal(bbstan.sample(model, 400, seed=1).values, expected.values)
    assert len(searches) == 1


def test_skewed_t_draws_follow_its_density():
    rng = np.random.default_rng(0)
    points = np.log(rng.gamma(1, size=(500, 2))) @ [[1, 0.5], [0, 3]]
    fit = SkewedT.fit_points(points, np.full(500, 1 / 500))
    grid = np.stack(np.meshgrid(np.arange(-59.95, 30, 0.1), np.arange(-119.9, 60, 0.2)), axis=-1).reshape(
        -1, 2
    )
    masses, draws = np.exp(fit.compute_log_density(grid)), fit.draw_points(100_000, rng)
    for limits in ([-8, 60], [30, -20], [0, 0], [-2, -4]):
        expected = masses[(grid < limits).all(axis=1)].sum() / masses.sum()
        assert (draws < limits).all(axis=1).mean() == pytest.approx(
            expected, abs=4 * np.sqrt(expected / 100_000)
        )


def compute_crossed_posterior(data, log_scales):
    """Return the log marginal density of CROSSED's log scales, and the conditional mean and variance of mu."""
    tau_a, tau_b, sigma = np.exp(log_scales)
    g, h, y = data["g"], data["h"], data["y"]
    covariance = 4 + tau_a**2 * (g == g[:, None]) + tau_b**2 * (h == h[:, None]) + sigma**2 * np.eye(len(y))
    solutions = np.linalg.solve(covariance, np.column_stack([y, np.ones(len(y))]))
    log_prior = -(tau_a**2 + tau_b**2) / 2 + log_scales[:2].sum() + stats.norm.logpdf(log_scales[2], 0, 0.5)
    log_density = log_prior - (np.linalg.slogdet(covariance)[1] + y @ solutions[:, 0]) / 2
    return log_density, 4 * solutions[:, 0].sum(), 4 - 16 * solutions[:, 1].sum()


def test_laplace_of_crossed_effects_matches_the_closed_form(tmp_path):
    data, _ = simulate_crossed(120, (15, 10), np.random.default_rng(1))
    fit = bbstan.laplace(bbstan.Model(CROSSED, data), 1500, seed=1)
    mode = optimize.minimize(lambda point: -compute_crossed_posterior(data, point)[0], np.zeros(3)).x
    sds = np.sqrt(fit.covariance.diagonal())
    np.testing.assert_allclose((fit.location - mode) / sds, 0, atol=0.06)
    for axis in np.linalg.cholesky(fit.covariance).T / 10:
        values = [compute_crossed_posterior(data, mode + sign * axis)[0] for sign in (-1, 0, 1)]
        assert -100 * np.diff(values, 2)[0] == pytest.approx(1, abs=0.1)
    _, means, variances = np.transpose([compute_crossed_posterior(data, point) for point in fit.points[:300]])
    assert stats.kstest((fit.stan_variable("mu")[:300] - means) / np.sqrt(variances), "norm").pvalue > 0.01
    redrawn = bbstan.load(fit.save(tmp_path / "fit.bbstan")).sample(5, seed=1)
    np.testing.assert_allclose(redrawn.values, fit.values[:5])


@pytest.mark.parametrize("seed", range(3))
def test_laplace_refuses_local_scales(seed):
    code = """data { matrix[30, 12] x; vector[30] y; }
              parameters { real<lower=0> tau; vector<lower=0>[12] lambda; vector[12] z; }
              model { tau ~ normal(0, 1); lambda ~ cauchy(0, 1); z ~ std_normal();
                      y ~ normal(x * (z .* lambda * tau), 1); }"""
    rng = np.random.default_rng(seed)
    model = bbstan.Model(code, {"x": rng.normal(size=(30, 12)), "y": rng.normal(size=30)})
    with pytest.raises(NoIndependentGroupsError, match=r"Laplace's method cannot.*multiplied by.*lambda"):
        bbstan.laplace(model, seed=1)


@pytest.mark.parametrize("family", ["bernoulli_logit", "poisson_log"])
def test_posterior_does_not_depend_on_the_units_of_a_covariate(family):
    rng, groups = np.random.default_rng(1), np.repeat(np.arange(30), 6)
    x = rng.uniform(1, 5, len(groups))
    predictor = 0.4 * (x - 3) + rng.normal(size=30)[groups]
    y = (
        rng.poisson(np.exp(predictor))
        if family == "poisson_log"
        else (predictor > rng.logistic(size=len(x))) * 1
    )
    code = f"""data {{ int N; array[N] int g; vector[N] x; array[N] int y; }}
               parameters {{ real a; real b; real<lower=0> tau; vector[30] z; }}
               model {{ tau ~ normal(0, 2); z ~ std_normal(); y ~ {family}(a + b * x + tau * z[g]); }}"""
    slopes = []
    for unit in (1, 1e6):
        fit = bbstan.sample(bbstan.Model(code, {"g": groups + 1, "x": unit * x, "y": y}), seed=1)
        assert (fit.sampler, fit.problems) == ("transport", [])
        slopes.append(unit * fit.stan_variable("b"))
    # Each mean has an effective sample size of over 1,000.
    assert abs(slopes[0].mean() - slopes[1].mean()) < 4 * slopes[0].std() * np.sqrt(2 / 1000)
