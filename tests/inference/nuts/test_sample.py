"""`sample` against closed forms, with each kind of initialisation."""

import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from arviz_stats.base import array_stats
from gaussian_targets import make_density_model, make_gaussian_model
from known_cases import list_case_names, load_case_model, read_case_json
from scipy import stats

import bbstan
from bbstan.engines.sampling import ChainInitializationError
from bbstan.inference.nuts import NutsSampler, find_initialization
from bbstan.numerics.gaussian import Gaussian

SCHOOLS = "[28, 8, -3, 7, -1, 1, 18, 12]' ~ normal({}, [15, 10, 16, 11, 9, 11, 10, 18]');"
PRIORS = "mu ~ normal(0, 5); tau ~ cauchy(0, 5);"


def assert_mean(series, expected):
    """`series` has shape (chains, draws)."""
    series = np.asarray(series, dtype=float)
    assert abs(series.mean() - expected) < 4 * array_stats.mcse(series)


def assert_distribution(series, distribution):
    for probability in (0.02, 0.25, 0.5, 0.75, 0.98):
        below = (series < distribution.ppf(probability)).astype(float)
        error = np.sqrt(probability * (1 - probability) / array_stats.ess(below, method="mean"))
        assert abs(below.mean() - probability) < 4 * error


def make_regression(rows):
    rng = np.random.default_rng(rows)
    x = np.column_stack([np.ones(rows), 5000 + rng.normal(size=rows)])
    y = x @ [1, 0.01] + 0.1 * rng.normal(size=rows)
    code = """data { int N; matrix[N, 2] x; vector[N] y; } parameters { vector[2] b; real<lower=0> s; }
              model { target += -log(s); y ~ normal(x * b, s); }"""
    return bbstan.Model(code, {"N": rows, "x": x, "y": y}), x, y


@pytest.mark.parametrize("rows", [15, 40, 400])
def test_badly_scaled_regression_is_exact_with_few_leapfrog_steps(rows):
    model, x, y = make_regression(rows)
    fit = bbstan.sample(model, 20_000, seed=1)
    (_, slope), (squares,) = np.linalg.lstsq(x, y)[:2]
    error = np.sqrt(squares / (rows - 2) / (rows * x[:, 1].var()))
    assert_distribution(fit.by_chain()[..., 1], stats.t(rows - 2, slope, error))
    assert_distribution(squares / fit.by_chain()[..., 2] ** 2, stats.chi2(rows - 2))
    assert fit.adaptation == "fit"
    assert not fit.problems
    assert fit.statistics["n_leapfrog__"].mean() < 8


@pytest.mark.parametrize(("dims", "correlation"), [(1, 0), (12, 0.99), (40, 0), (40, 0.9)])
def test_gaussian_of_any_covariance(dims, correlation):
    sds = np.geomspace(1e-3, 1e3, dims)
    covariance = np.outer(sds, sds) * (correlation + (1 - correlation) * np.eye(dims))
    fit = bbstan.sample(make_gaussian_model(sds, covariance), seed=1)
    noise = np.linalg.solve(np.linalg.cholesky(covariance), (fit.values - sds).T).T
    assert_distribution((noise**2).sum(axis=1).reshape(4, -1), stats.chi2(dims))
    assert fit.adaptation == "fit"
    assert fit.diagnostics["ess"] > 1000


def test_large_model_uses_stan_defaults():
    model = make_density_model("vector[150] x;", "x ~ std_normal();")
    np.testing.assert_array_equal(
        bbstan.sample(model, 40, seed=1).values, bbstan.sample(model, 40, seed=1, warmup=1000).values
    )


def test_nuts_on_a_noncentred_hierarchy_uses_stan_adaptation():
    model = make_density_model(
        "real mu; real<lower=0> tau; vector[8] z;",
        PRIORS + "z ~ std_normal();" + SCHOOLS.format("mu + tau * z"),
    )
    fit = bbstan.sample(model, 20_000, seed=1, adapt_delta=0.85)
    y, errors = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18])
    taus = np.arange(0.025, 60, 0.05)
    density = stats.cauchy.pdf(taus, 0, 5) * [
        stats.multivariate_normal.pdf(y, cov=25 + np.diag(errors**2 + tau**2)) for tau in taus
    ]
    for limit in (0.2, 3, 12):
        assert_mean(fit.by_chain()[..., 1] < limit, density[taus < limit].sum() / density.sum())
    assert fit.adaptation == "stan"


def test_nuts_on_a_funnel_uses_stan_defaults_and_reports_divergences():
    model = make_density_model(
        "real mu; real<lower=0> tau; vector[8] theta;",
        PRIORS + "theta ~ normal(mu, tau);" + SCHOOLS.format("theta"),
    )
    fit = bbstan.sample(model, seed=1, adapt_delta=0.8)
    np.testing.assert_array_equal(fit.values, bbstan.sample(model, seed=1, warmup=1000).values)
    assert fit.find_diagnostic("nuts.divergences").value == fit.statistics["divergent__"].sum() > 0


@pytest.mark.parametrize(
    ("declaration", "statement", "distribution"),
    [
        ("real x;", "x ~ double_exponential(1, 2);", stats.laplace(1, 2)),
        ("real x;", "x ~ student_t(3, 0, 1);", stats.t(3)),
        ("real<lower=0> x;", "x ~ gamma(0.3, 1);", stats.gamma(0.3)),
        ("real x;", 'if (x < 0) reject("negative"); x ~ normal(1, 1);', stats.truncnorm(-1, np.inf, 1)),
    ],
)
def test_non_gaussian_posteriors(declaration, statement, distribution):
    fit = bbstan.sample(make_density_model(declaration, statement), 12_000, seed=1)
    assert_distribution(fit.by_chain()[..., 0], distribution)


@pytest.mark.parametrize(("shift", "stretch"), [(3, 1), (0, 0.1), (0, 10)])
def test_inaccurate_gaussian_does_not_bias_the_draws(shift, stretch):
    model = make_density_model("vector[3] x;", "x ~ std_normal();")
    inaccurate = Gaussian(np.full(3, float(shift)), np.diag([stretch, 1.0, 1.0]))
    chains = NutsSampler(model, 4, 2000, np.random.default_rng(1)).run_from_gaussian(inaccurate)
    assert_distribution(chains.points[..., 0], stats.norm())


@pytest.mark.parametrize("case", list_case_names("multimodal"))
@pytest.mark.parametrize("chains", [1, 4])
def test_mode_shares_are_correct_or_a_check_fails(case, chains):
    fit = bbstan.sample(load_case_model(f"multimodal/{case}"), 1000, seed=chains, chains=chains)
    assert fit.find_diagnostic("nuts.modes").value > 1
    draws = fit.to_pandas()
    for event in read_case_json(f"multimodal/{case}")["events"]:
        share = draws[event["column"]].between(event["low"], event["high"]).mean()
        assert fit.problems or abs(share - event["probability"]) < 0.1
        assert share > 0 or chains == 1


def test_chains_that_cross_between_modes_pass():
    model = make_density_model(
        "real x;", "target += log_mix(0.4, normal_lpdf(x | -1.4, 1), normal_lpdf(x | 1.4, 1));"
    )
    fit = bbstan.sample(model, 8000, seed=1)
    assert fit.mode_visits.shape == (4, 2)
    assert not fit.problems
    assert_mean(fit.by_chain()[..., 0], 0.28)


def test_negligible_mode_gets_no_chain():
    model = make_density_model(
        "real x;", "target += log_mix(1e-5, normal_lpdf(x | -1, 0.1), normal_lpdf(x | 1, 0.1));"
    )
    assert len(model.mode_search.modes) == 2
    assert len(find_initialization(model, 1).modes) == 1
    assert bbstan.sample(model, seed=1).values.min() > 0


@pytest.mark.parametrize("options", [{}, {"warmup": 200}, {"inits": {"s": 2.0}}, {"adapt_delta": 0.97}])
def test_settings_reproduce_the_run(options):
    model = make_regression(40)[0]
    fit = bbstan.sample(model, 42, max_treedepth=5, **options)
    assert len(fit) == 42
    np.testing.assert_array_equal(bbstan.sample(model, seed=fit.seed, **fit.settings).values, fit.values)
    assert repr(pickle.loads(pickle.dumps(fit))) == repr(fit)


@pytest.mark.parametrize("options", [{"warmup": 200}, {"inits": {"x": 0.5}}])
def test_warmup_or_inits_selects_stan_adaptation(options):
    model = make_density_model("real x;", "x ~ std_normal();")
    fit = bbstan.sample(model, 400, seed=1, **options)
    assert len(set(fit.statistics["stepsize__"][:, 0])) == 4
    assert fit.adaptation == "stan"


def test_higher_adapt_delta_is_met():
    fit = bbstan.sample(make_regression(40)[0], seed=1, adapt_delta=0.98)
    assert fit.statistics["accept_stat__"].mean() > 0.97


def test_rejected_start_is_drawn_again(monkeypatch):
    model = make_density_model("real x;", "x ~ std_normal();")
    starts, run = [], model.loaded.sample

    def fail_first_call(settings):
        starts.append(settings.starts)
        if len(starts) == 1:
            raise ChainInitializationError("no")
        return run(settings)

    monkeypatch.setattr(model.loaded, "sample", fail_first_call)
    assert len(bbstan.sample(model, 40, seed=1, warmup=50)) == 40
    assert (starts[0] != starts[1]).all()


def test_rejected_inits_raise():
    model = make_density_model("real x;", 'if (x < 0) reject("negative"); x ~ normal(1, 1);')
    with pytest.raises(ChainInitializationError, match="inits"):
        bbstan.sample(model, inits={"x": -1})


def test_diagnostics_match_arviz():
    fit = bbstan.sample(make_regression(15)[0], seed=1)
    table, series, energy = fit.summary(), np.moveaxis(fit.by_chain(), -1, 0), fit.statistics["energy__"]
    np.testing.assert_allclose(table["r_hat"], array_stats.rhat(series), rtol=1e-3)
    np.testing.assert_allclose(table["ess_bulk"], array_stats.ess(series), rtol=0.01)
    tail = array_stats.ess(series, method="tail", prob=(0.05, 0.95))
    np.testing.assert_allclose(table["ess_tail"], tail, rtol=0.01)
    np.testing.assert_allclose(table["mcse"], array_stats.mcse(series), rtol=0.05)
    e_bfmi = np.mean(np.diff(energy) ** 2, axis=1) / energy.var(axis=1, ddof=1)
    assert fit.diagnostics["e_bfmi"] == pytest.approx(e_bfmi.min())


def test_constant_chain_fails_r_hat():
    fit = bbstan.sample(make_regression(40)[0], seed=1)
    values = fit.values.copy()
    values[:1000, 0] = values[0, 0]
    assert replace(fit, values=values).find_diagnostic("nuts.r_hat").value == np.inf


def test_constant_element_and_missing_statistics_pass():
    fit = bbstan.sample(make_density_model("corr_matrix[3] R;", "R ~ lkj_corr(20);"), seed=1)
    assert not fit.problems
    without_statistics = replace(fit, statistics={}, settings={"draws": 4000, "chains": 4})
    assert "divergences" not in str(without_statistics.find_diagnostic("nuts.passed"))


@pytest.mark.parametrize("draws", [1, 5, 20])
def test_very_few_draws_fail_the_checks(draws):
    fit = bbstan.sample(make_regression(40)[0], draws, seed=1)
    assert len(fit) == draws
    assert str(fit.find_diagnostic("nuts.failed")).split(":")[0] in repr(fit)
    assert fit.problems


def test_small_fit_imports_no_heavy_library():
    script = """
import sys, bbstan
model = bbstan.Model("parameters { real<lower=0> x; } model { x ~ gamma(9, 1); }")
repr(bbstan.sample(model)), repr(bbstan.laplace(model)), repr(bbstan.variational(model))
print(*{"arviz_stats", "scipy", "pandas"} & set(sys.modules))
"""
    assert not subprocess.check_output([sys.executable, "-c", script]).strip()
