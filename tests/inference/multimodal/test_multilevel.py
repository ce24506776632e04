"""Programs with Gaussian group effects, whose modes are estimated with the effects integrated out."""

import numpy as np
import pytest
from scipy import stats

import bbstan
from bbstan.inference.multimodal import SearchStoppedError, run_quick_multimodal
from bbstan.inference.multimodal.search import schedule
from bbstan.model.marginal import exact

GROUPS = 90
MEANS = np.random.default_rng(1).normal(2, 1.05, GROUPS)
FORMS = {
    "centred": f"vector[{GROUPS}] u; }} model {{",
    "offset": f"vector<offset=mu, multiplier=tau>[{GROUPS}] u; }} model {{",
}


def make_hierarchy(form="centred", likelihood="y ~ normal(u, 1);"):
    code = f"""data {{ vector[{GROUPS}] y; }} parameters {{ real mu; real<lower=0> tau; {FORMS[form]}
    tau ~ normal(0, 1); u ~ normal(mu, tau); {likelihood} }}"""
    return bbstan.Model(code, {"y": MEANS})


def compute_tau_posterior():
    """Return the posterior on a grid, with the effects and their flat-prior mean integrated out analytically."""
    tau = np.linspace(0, 3, 30_001)[1:]
    variance = 1 + tau**2
    log_density = (
        stats.halfnorm.logpdf(tau) - (GROUPS - 1) / 2 * np.log(variance) - GROUPS * MEANS.var() / 2 / variance
    )
    mass = np.exp(log_density - log_density.max())
    return tau, mass / mass.sum()


@pytest.fixture(scope="module")
def centred_fit():
    return bbstan.multimodal(make_hierarchy(), seed=1)


@pytest.mark.parametrize("form", FORMS)
def test_funnel_of_many_groups_matches_the_exact_posterior(form):
    fit, (tau, mass) = bbstan.multimodal(make_hierarchy(form), seed=2), compute_tau_posterior()
    for threshold in (0.02, 0.1, 0.4):
        estimate, se = fit.probability("tau", high=threshold)
        assert abs(estimate - mass[tau <= threshold].sum()) < 4 * se < 0.04
    expected = MEANS.mean() + (MEANS - MEANS.mean()) * (mass @ (tau**2 / (1 + tau**2)))
    effects = fit.stan_variable("u")
    assert (np.abs(effects.mean(axis=0) - expected) < 4.5 * effects.std(axis=0) / np.sqrt(3000)).all()
    assert " u " in fit.find_diagnostic("integrated_effects").details["description"]


def test_result_includes_the_effects_before_and_after_saving(centred_fit, tmp_path):
    model = make_hierarchy()
    for fit in (centred_fit, bbstan.load(centred_fit.save(tmp_path / "fit.bbstan"))):
        np.testing.assert_allclose(model.bijector.forward(fit.points), fit.values)
        assert (fit.mode_of(fit.points[:20]) == 0).all()
        assert fit.modes.loc[0, ["mass", "start_share"]].tolist() == pytest.approx([1, 1])
        mu, tau, first = fit.modes.loc[0, ["mu", "tau", "u[1]"]]
        assert first == pytest.approx(mu + (MEANS[0] - mu) * tau**2 / (1 + tau**2))
        estimate, se = fit.probability("u[1]", low=2)
        assert estimate == pytest.approx(np.mean(fit.stan_variable("u")[:, 0] > 2), abs=6 * se)


def test_inits_may_include_the_effects():
    fit = bbstan.multimodal(make_hierarchy(), seed=1, inits={"mu": 5, "tau": 2, "u": MEANS})
    assert fit.reliable and fit.find_diagnostic("integrated_effects")


def test_draws_with_rounding_error_are_not_exact(monkeypatch):
    marginal, accurate, inaccurate = (
        exact.build_exact_marginal(make_hierarchy("offset")),
        [[2.0, -1.0]],
        [[2.0, -64.0]],
    )
    assert marginal.log_density(inaccurate[0]) == -np.inf
    monkeypatch.setattr(exact, "MAX_DRAW_DISTANCE", np.inf)
    assert marginal.is_exact_for(np.array(accurate))
    assert not marginal.is_exact_for(np.array(accurate + inaccurate))


def test_compare_uses_multimodal_where_nuts_fails():
    model = make_hierarchy()
    funnel_run = bbstan.sample(model, seed=1, warmup=1000)
    assert funnel_run.sampler == "nuts" and funnel_run.problems
    comparison = bbstan.compare(model, seed=1, reference=funnel_run)
    assert comparison.reference == "multimodal"


def test_compare_skips_the_full_search_of_a_large_hierarchy(monkeypatch):
    monkeypatch.setattr(schedule, "run_full_search", lambda *_: pytest.fail("The full search ran."))
    model = make_hierarchy("offset", likelihood="y ~ logistic(u, 0.3);")
    comparison = bbstan.compare(model, seed=1)
    assert comparison.reference == "nuts"
    assert comparison.table.loc["multimodal", "reason"]


def test_quick_run_stops_in_a_large_funnel():
    code = "parameters { real<lower=0> tau; vector[20] x; } model { tau ~ std_normal(); x ~ normal(0, tau); }"
    with pytest.raises(SearchStoppedError):
        run_quick_multimodal(bbstan.Model(code), 4000, seed=1)


def test_compare_finds_both_signs_among_many_parameters():
    code = """data { vector[40] y; } parameters { real a; vector[40] x; }
    model { a ~ normal(0.2, 1); x ~ std_normal(); y ~ normal(x, 1); 4 ~ normal(a * a, 0.3); }"""
    comparison = bbstan.compare(bbstan.Model(code, {"y": MEANS[:40]}), seed=1)
    assert comparison.modes["mass"].tolist() == pytest.approx([0.69, 0.31], abs=0.01)


@pytest.mark.parametrize(
    ("near", "far", "share"),
    [
        ("normal", "normal", 1e-4),
        ("normal", "double_exponential", 1e-4),
        ("normal", "double_exponential", 1e-9),
        ("double_exponential", "double_exponential", 1e-9),
    ],
)
def test_compare_finds_a_distant_mode_with_all_the_mass(near, far, share):
    """Stan's own starts all lead to the light mode, so NUTS passes its checks there."""
    code = f"""parameters {{ real a; vector[20] x; }}
    model {{ x ~ std_normal(); target += log_mix({share}, {near}_lpdf(a | 0, 1), {far}_lpdf(a | 40, 1)); }}"""
    comparison = bbstan.compare(bbstan.Model(code), seed=1)
    assert comparison.reference == "multimodal"
    assert comparison.fits["multimodal"].stan_variable("a").mean() == pytest.approx(40, abs=0.1)
