"""Effects with heavy tails on the unconstrained scale, against the closed forms of conjugate models."""

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import minimize
from scipy.special import betaln, gammaln, softmax

import bbstan
from bbstan.model.marginal import calibration
from bbstan.model.marginal.coordinates import locate_elements
from bbstan.model.marginal.effects import build_marginal_model
from bbstan.model.saturation import SATURATION, find_saturation_limits
from bbstan.numerics.quadrature.grid_sampling import compute_grid_quantiles

TRIALS, GROUP_COUNT, DRAWS = 8, 80, 40
BETA_BINOMIAL = """
data { int J; array[J] int y; }
parameters { real<lower=0> a; real<lower=0> b; vector<lower=0, upper=1>[J] p; }
model { a ~ exponential(0.1); b ~ exponential(0.1); p ~ beta(a, b); y ~ binomial(8, p); }
"""
GAMMA_POISSON = """
data { int J; array[J] int y; }
parameters { real<lower=0> a; real<lower=0> b; vector<lower=0>[J] rate; }
model { a ~ exponential(0.1); b ~ exponential(0.1); rate ~ gamma(a, b); y ~ poisson(rate); }
"""
STUDENT_EFFECTS = """
data { int J; vector[J] y; }
parameters { real mu; real<lower=0> tau; vector[J] u; }
model { mu ~ normal(0, 5); tau ~ gamma(2, 1); u ~ student_t(%s, mu, tau); y ~ %s; }
"""


def assert_optima_match(fit, compute_log_likelihoods):
    def compute_loss(shapes, weights):
        return 0.1 * shapes.sum() - weights @ compute_log_likelihoods(*shapes)

    actual = fit.to_pandas()[["a", "b"]].to_numpy()
    expected = np.array(
        [
            minimize(compute_loss, start, (weights,), "Nelder-Mead", tol=1e-7).x
            for start, weights in zip(actual, fit.weights(), strict=True)
        ]
    )
    assert (np.abs(actual - expected) / expected.std(axis=0)).max() < 0.02


def assert_uniform(probabilities, levels):
    errors = [(probabilities < level).mean() - level for level in levels]
    assert np.abs(errors).max() < 4 * 0.5 / np.sqrt(probabilities.size)


@pytest.mark.parametrize("shapes", [(1, 0.2), (0.3, 0.06)])
def test_beta_effects_keep_the_mass_that_rounds_to_one(shapes):
    rng = np.random.default_rng(1)
    y = rng.binomial(TRIALS, rng.beta(*shapes, GROUP_COUNT))
    fit = bbstan.bootstrap(bbstan.Model(BETA_BINOMIAL, {"y": y}), DRAWS, seed=1, workers=1)
    assert_optima_match(fit, lambda a, b: betaln(a + y, b + TRIALS - y) - betaln(a, b))
    a, b, p = map(fit.stan_variable, ("a", "b", "p"))
    assert_uniform(stats.beta.cdf(p[:, y == TRIALS], a[:, None] + TRIALS, b[:, None]), [0.1, 0.3, 0.5])


@pytest.mark.parametrize("shape", [0.2, 0.7, 2])
def test_gamma_effects_of_zero_counts_reach_their_lower_tail(shape):
    rng = np.random.default_rng(1)
    y = rng.poisson(rng.gamma(shape, 2 / shape, GROUP_COUNT))
    fit = bbstan.bootstrap(bbstan.Model(GAMMA_POISSON, {"y": y}), 2 * DRAWS, seed=1, workers=1)
    assert_optima_match(fit, lambda a, b: gammaln(a + y) - gammaln(a) + a * np.log(b) - (a + y) * np.log1p(b))
    a, b, rate = map(fit.stan_variable, ("a", "b", "rate"))
    assert_uniform(stats.gamma.cdf(rate[:, y == 0] * (b[:, None] + 1), a[:, None]), [0.1, 0.3, 0.5, 0.9])


def test_nested_gamma_effects_reach_their_lower_tails_together():
    rng, group = np.random.default_rng(1), np.repeat(np.arange(12), 2)
    y = rng.poisson(rng.gamma(1, rng.gamma(0.4, 8, 12)[group]))
    code = """
        data { int N; array[N] int group; array[N] int y; }
        parameters { real<lower=0> a; vector<lower=0>[12] u; vector<lower=0>[N] v; }
        model { a ~ exponential(1); u ~ gamma(a, 0.1); v ~ exponential(1 ./ u[group]); y ~ poisson(v); }"""
    fit = bbstan.laplace(bbstan.Model(code, {"group": group + 1, "y": y}), 300, seed=1)
    a, u, v = map(fit.stan_variable, ("a", "u", "v"))
    logs, is_zero = np.linspace(-80, 6, 4301), np.bincount(group, y) == 0
    cdfs = softmax(a[:, None] * logs - 0.1 * np.exp(logs) - 2 * np.logaddexp(0, logs), axis=1).cumsum(axis=1)
    probabilities = np.take_along_axis(cdfs, np.searchsorted(logs, np.log(u[:, is_zero])), axis=1)
    assert_uniform(probabilities, [0.1, 0.3, 0.5, 0.9])
    assert_uniform(stats.gamma.cdf(v * (1 + 1 / u[:, group]), 1 + y), [0.1, 0.5, 0.9])
    assert v.min() > 0


def test_laplace_finds_a_mode_that_is_far_from_the_rough_rules():
    rng = np.random.default_rng(1)
    y = rng.poisson(rng.gamma(0.05, 60, GROUP_COUNT))

    def compute_loss(logs):
        a, b = np.exp(logs)
        terms = gammaln(a + y) - gammaln(a) + a * np.log(b) - (a + y) * np.log1p(b)
        return 0.1 * (a + b) - logs.sum() - terms.sum()

    fit = bbstan.laplace(bbstan.Model(GAMMA_POISSON, {"y": y}), 100, seed=1)
    errors = (fit.gaussian.location - minimize(compute_loss, [-3, -3]).x) / fit.gaussian.sds
    assert np.abs(errors).max() < 0.02
    assert not fit.rejection


def test_sample_keeps_the_mass_that_rounds_to_one():
    rng = np.random.default_rng(1)
    y = rng.binomial(TRIALS, rng.beta(1, 0.15, 20))
    logs = np.stack(np.meshgrid(*[np.linspace(-7, 5, 200)] * 2), axis=-1).reshape(-1, 2)
    a, b = np.exp(logs.T[..., None])
    log_likelihoods = betaln(a + y, b + TRIALS - y) - betaln(a, b)
    masses = softmax(log_likelihoods.sum(axis=1) + (logs - 0.1 * np.exp(logs)).sum(axis=1))
    fit = bbstan.sample(bbstan.Model(BETA_BINOMIAL, {"y": y}), seed=1)
    draws, row = fit.stan_variable("b"), fit.summary().loc["b"]
    for limit in np.exp(logs[np.searchsorted(masses.cumsum(), [0.1, 0.5]), 1] + 0.03):
        expected = masses[b[:, 0] < limit].sum()
        error = np.sqrt(expected * (1 - expected) / row["ess_bulk"])
        assert (draws < limit).mean() == pytest.approx(expected, abs=4 * error)
    assert (fit.stan_variable("p") == 1).any()
    assert np.isfinite(fit.model.log_density(fit.points)).all()
    assert np.isfinite(fit.model.log_density(bbstan.read_fit(fit.model, fit.to_arviz()).points)).all()


def test_quadrature_errors_at_a_tiny_scale_start_no_search(monkeypatch):
    searches = []
    monkeypatch.setattr(calibration, "search_modes", lambda *arguments: searches.append(arguments))
    rng = np.random.default_rng(1)
    y = 1.5 * rng.standard_t(3, 50) + rng.normal(size=50)
    model = build_marginal_model(bbstan.Model(STUDENT_EFFECTS % (5, "normal(u, 1)"), {"y": y}))
    assert len(model.mode_search.modes) == 1
    assert not searches


def test_the_effect_of_an_outlier_visits_both_of_its_modes():
    rng = np.random.default_rng(1)
    y = np.append(12, rng.standard_t(3, 29))
    fit = bbstan.laplace(bbstan.Model(STUDENT_EFFECTS % (3, "student_t(3, u, 0.7)"), {"y": y}), 500, seed=1)
    grid, mu, tau = np.linspace(-30, 40, 1401), *map(fit.stan_variable, ("mu", "tau"))
    log_densities = stats.t.logpdf(grid, 3, mu[:, None], tau[:, None]) + stats.t.logpdf(12, 3, grid, 0.7)
    expected = softmax(log_densities, axis=1)[:, grid > 6].sum(axis=1).mean()
    assert 0.15 < expected < 0.85
    assert (fit.stan_variable("u")[:, 0] > 6).mean() == pytest.approx(expected, abs=4 * 0.5 / np.sqrt(500))


def test_the_hessian_of_effects_with_a_kink_matches_a_grid():
    rng = np.random.default_rng(1)
    y, grid = rng.laplace(size=50) + rng.normal(size=50), np.linspace(-15, 15, 6001)
    code = STUDENT_EFFECTS.replace("student_t(%s, ", "double_exponential(") % "normal(u, 1)"
    gaussian = bbstan.laplace(bbstan.Model(code, {"y": y}), 10, seed=1).gaussian
    likelihoods = stats.norm.pdf(y[:, None], grid)

    def compute_log_density(offset):
        mu, log_tau = gaussian.location + gaussian.scale @ offset
        integrals = likelihoods @ stats.laplace.pdf(grid, mu, np.exp(log_tau))
        return np.log(integrals).sum() - mu**2 / 50 + 2 * log_tau - np.exp(log_tau)

    for step in 0.2 * np.eye(2):
        behind, centre, ahead = map(compute_log_density, (-step, 0 * step, step))
        assert (2 * centre - behind - ahead) / 0.2**2 == pytest.approx(1, abs=0.06)


def test_only_a_nonzero_bound_has_the_rounding_limit():
    model = bbstan.Model("""
        parameters {
          real c; vector<lower=0>[2] u; vector<lower=0, upper=1>[2] v; vector<lower=c>[2] w;
          real<lower=-c, upper=0> d;
          matrix<lower=[[0, 3], [0, 0]]>[2, 2] x;
        }
        model { }""")
    lower, upper = find_saturation_limits(model.bijector, locate_elements(model, ["c", "u", "v", "w", "x"]))
    columns = np.array(model.bijector.columns)
    assert list(columns[lower == -SATURATION.rounding_limit]) == ["w.1", "w.2", "x.1.2"]
    assert list(columns[upper == SATURATION.rounding_limit]) == ["v.1", "v.2"]
    for name, expected in ("u", ["u.1", "u.2"]), ("c", []):
        limits = find_saturation_limits(model.bijector, locate_elements(model, [name]))
        assert list(columns[np.isfinite(limits).all(axis=0)]) == expected


def test_grid_quantiles_are_exact_for_a_piecewise_exponential_density():
    rng = np.random.default_rng(1)
    nodes = np.sort(np.append(rng.normal(size=9), [-300, 0, 200]))
    scales, probabilities = rng.uniform(1, 5, 50), rng.random(50)
    actual = compute_grid_quantiles(nodes, -np.abs(nodes)[:, None] / scales, probabilities)
    np.testing.assert_allclose(actual, stats.laplace.ppf(probabilities, scale=scales), atol=1e-9)
