"""A distant group that is explained either by a large effect or as noise, against a grid."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import special, stats

import bbstan
from bbstan.errors import ConvergenceError
from bbstan.inference.nuts import run
from bbstan.model.hierarchy.hyperparameters import build_laplace_marginal
from bbstan.numerics.flow.jumps import find_jumps, make_jumps

CODE = """data {{ int J; int N; array[N] int g; vector[N] y; real nu; }}
          parameters {{ real<lower=0> tau; vector[J] u; }}
          model {{ tau ~ gamma(2, 0.5); u ~ student_t(nu, 0, {}); y ~ student_t(3, {}u[g], 0.5); }}"""
FORMS = {"centred": CODE.format("tau", ""), "noncentred": CODE.format("1", "tau * ")}


def build_outlying_group(form, rows_per_group, distance=40, effect_degrees=3):
    """Return the model, the exact mean and sd of log tau, and the probability that the first effect is large."""
    rng, group_count = np.random.default_rng(3), 25
    y = rng.normal(size=(group_count, 1)) + 0.5 * rng.standard_t(4, (group_count, rows_per_group))
    y[0] += distance
    effects, log_taus = np.arange(-15, distance + 20, 0.1), np.arange(-3, 5, 0.05)
    likelihoods = stats.t.pdf(y[..., None], 3, effects, 0.5).prod(axis=1)
    priors = stats.t.pdf(effects[:, None], effect_degrees, 0, np.exp(log_taus))
    integrals = likelihoods @ priors
    masses = special.softmax(np.log(integrals).sum(axis=0) + 2 * log_taus - 0.5 * np.exp(log_taus))
    probability = masses @ ((likelihoods[0] * (effects > distance / 2)) @ priors / integrals[0])
    data = {"y": y.ravel(), "g": np.repeat(np.arange(group_count), rows_per_group) + 1, "nu": effect_degrees}
    mean = masses @ log_taus
    return (
        bbstan.Model(FORMS[form], data | {"J": group_count}),
        mean,
        np.sqrt(masses @ (log_taus - mean) ** 2),
        probability,
    )


def assert_share_of_large_effects(draws, form, distance, probability, effective_count):
    """The last axis of `draws` has tau, and then the first effect."""
    is_large = draws[..., 1] * (draws[..., 0] if form == "noncentred" else 1) > distance / 2
    assert abs(is_large.mean() - probability) < 4 * np.sqrt(
        max(probability * (1 - probability), 1e-3) / effective_count
    )


@pytest.mark.parametrize(
    ("form", "rows_per_group", "distance", "effect_degrees"),
    [("centred", 1, 40, 3), ("noncentred", 2, 25, 3), ("noncentred", 8, 200, 1000)],
)
def test_sample_gives_each_mode_its_mass(form, rows_per_group, distance, effect_degrees):
    model, mean, _, probability = build_outlying_group(form, rows_per_group, distance, effect_degrees)
    draws = bbstan.sample(model, seed=1).by_chain()
    log_taus = np.log(draws[..., 0])
    assert abs(log_taus.mean() - mean) < 4 * array_stats.mcse(log_taus)
    assert_share_of_large_effects(draws, form, distance, probability, 1000)


@pytest.mark.parametrize(
    ("form", "rows_per_group", "distance", "effect_degrees"),
    [
        ("centred", 1, 15, 3),
        ("noncentred", 2, 40, 3),
        ("noncentred", 6, 40, 3),
        ("centred", 6, 40, 1000),
        ("noncentred", 8, 200, 1000),
    ],
)
def test_integral_has_the_modes_with_mass(form, rows_per_group, distance, effect_degrees):
    model, mean, sd, probability = build_outlying_group(form, rows_per_group, distance, effect_degrees)
    draws = bbstan.laplace(model, draws=300, seed=1).values
    # Skewness separates the mode from the mean by under 0.2 sd, and 4 Monte Carlo errors are 0.23 sd.
    assert abs(np.log(draws[:, 0]).mean() - mean) < 0.43 * sd
    assert_share_of_large_effects(draws, form, distance, probability, len(draws))


ERROR_FAMILIES = {
    "student_t(4, ": stats.t(4),
    "double_exponential(": stats.laplace(),
}


def build_distant_groups(family, is_centred, distance, seed, unit=1):
    """Return a model with an unknown residual scale, and a row of outcomes for each group. Two groups are distant."""
    rng, group_count, rows_per_group = np.random.default_rng(seed), 30, 4
    effects = rng.normal(size=group_count) + np.pad([distance, -distance / 2], (0, group_count - 2))
    y = unit * (effects[:, None] + 0.5 * rng.standard_t(4, (group_count, rows_per_group)))
    prior, mean = ("mu, tau", "u[g]") if is_centred else ("0, 1", "mu + tau * u[g]")
    code = f"""data {{ int J; int N; array[N] int g; vector[N] y; }}
        parameters {{ real<lower=0> tau; real<lower=0> sigma; real mu; vector[J] u; }}
        model {{ tau ~ cauchy(0, {2 * unit}); sigma ~ cauchy(0, {2 * unit});
                 u ~ normal({prior}); y ~ {family}{mean}, sigma); }}"""
    data = {"J": group_count, "y": y.ravel(), "g": np.repeat(np.arange(group_count), rows_per_group) + 1}
    return bbstan.Model(code, data), y / unit


def compute_log_masses_of_tau(effects, taus):
    """The data fix the effects, so log tau has the posterior of a normal sample's log sd."""
    log_likelihoods = stats.norm.logpdf(effects[:, None], effects.mean(), taus).sum(axis=0) + np.log(taus)
    return log_likelihoods + stats.halfcauchy.logpdf(taus, 0, 2) + np.log(taus)


@pytest.mark.parametrize(
    ("family", "is_centred", "distance", "seed", "unit"),
    [
        ("student_t(4, ", False, 500, 0, 1),
        ("student_t(4, ", False, 500, 3, 1),
        ("student_t(4, ", True, 100_000, 1, 1),
        ("double_exponential(", True, 250, 0, 100),
        ("double_exponential(", True, 500, 2, 1),
    ],
)
def test_sample_fits_distant_groups_when_the_residual_scale_is_unknown(
    family, is_centred, distance, seed, unit
):
    model, y = build_distant_groups(family, is_centred, distance, seed, unit=unit)
    taus, effects, sigmas = np.geomspace(0.1, 1e6, 2000), np.median(y, axis=1), np.geomspace(0.1, 1e4, 50)

    def estimate_log_mass(first_fitted):
        residuals = y - (effects * (np.arange(len(y)) >= first_fitted))[:, None]
        log_likelihoods = ERROR_FAMILIES[family].logpdf(residuals.reshape(-1, 1) / sigmas) - np.log(sigmas)
        # Each effect's integral contributes about sigma.
        profile = log_likelihoods.sum(axis=0) + len(y) * np.log(sigmas)
        return profile.max() + special.logsumexp(compute_log_masses_of_tau(effects[first_fitted:], taus))

    assert estimate_log_mass(0) > estimate_log_mass(2) + 20
    log_taus = np.log(bbstan.sample(model, seed=1).by_chain()[..., 0] / unit)
    expected = special.softmax(compute_log_masses_of_tau(effects, taus)) @ np.log(taus)
    assert abs(log_taus.mean() - expected) < 4 * array_stats.mcse(log_taus)


def test_hessian_of_logistic_errors_is_complete_on_data_far_from_the_origin():
    model, y = build_distant_groups("logistic(", False, 0, 0, unit=1000)
    marginal = build_laplace_marginal(model.with_data(y=1000 * y.ravel() + 10_000))
    point = np.append(np.log([1000, 1000]), np.append(10_000, np.median(y, axis=1)))
    evaluation, direction = marginal.hessian.evaluate_points(point[None]), np.ones(model.dims - 2)
    gradients = model.log_density_gradient([point, point + 1e-4 * np.append([0, 0], direction)])[1][:, 2:]
    product = np.subtract(*gradients) / 1e-4
    assert evaluation.precisions.factorize().solve(product[None])[0, 1:] == pytest.approx(
        direction[1:], abs=0.01
    )


def test_sample_refuses_noncentred_groups_that_are_too_distant_for_newtons_method():
    with pytest.raises(ConvergenceError, match="centred form"):
        bbstan.sample(build_distant_groups("student_t(4, ", False, 100_000, 1)[0], seed=1)


def test_nuts_as_the_last_resort_starts_in_both_modes_and_fails_its_checks(monkeypatch):
    monkeypatch.setattr(run, "try_flow_sampler", lambda *_: None)
    fit = bbstan.sample(build_outlying_group("centred", 1)[0], draws=800, seed=1)
    assert fit.sampler == "nuts"
    assert fit.diagnostics["r_hat"] > 1.2


def create_mixtures(distances, shares):
    """Return the log density of independent coordinates, each a mixture of Student t at 0 and at a distance."""

    def evaluate(points):
        offsets = np.stack([points, points - distances])
        terms = np.stack([1 - shares, shares])[:, None] / (1 + offsets**2) ** 3
        gradients = (terms * -6 * offsets / (1 + offsets**2)).sum(axis=0) / terms.sum(axis=0)
        return np.log(terms.sum(axis=0)).sum(axis=1), gradients

    return evaluate


@pytest.mark.parametrize("seed", range(3))
def test_scan_finds_the_distant_modes_with_mass_and_jumps_reach_their_shares(seed):
    rng = np.random.default_rng(seed)
    distances = rng.choice([-1, 1], 6) * np.append(np.exp(rng.uniform(2.5, 6, 5)), 1)
    shares = np.append(rng.uniform(0.1, 0.9, 4), [1e-7, 0.5])
    evaluate, points = create_mixtures(distances, shares), rng.standard_t(5, (2000, 6)) / np.sqrt(5)
    jumps = find_jumps(evaluate, points, [np.arange(6)])
    assert sorted(jump.coordinate for jump in jumps) == [0, 1, 2, 3]
    is_distant = make_jumps(evaluate, points, evaluate(points)[0], 40 * jumps, rng) / distances > 0.5
    assert np.abs(is_distant.mean(axis=0) - shares)[:4].max() < 4 * np.sqrt(0.25 / len(points))


def test_density_of_a_held_out_group_includes_both_modes():
    model = build_outlying_group("centred", 1, 15)[0]
    fit = bbstan.sample(model, draws=400, seed=1)
    comparison = bbstan.compare_models({"a": fit, "b": fit}, seed=1, leave_out="groups")
    effects, log_taus = np.arange(-15, 35, 0.1), np.arange(-3, 3, 0.05)
    integrals = 0.1 * stats.t.pdf(model.data["y"][:, None], 3, effects, 0.5)
    integrals = integrals @ stats.t.pdf(effects[:, None], 3, 0, np.exp(log_taus))
    masses = special.softmax(np.log(integrals[1:]).sum(axis=0) + 2 * log_taus - 0.5 * np.exp(log_taus))
    # One mode alone gives 0.27 less. The log density has an sd of 0.8 over about 200 effective draws.
    assert abs(comparison.pointwise["elpd"].iloc[0] - np.log(masses @ integrals[0])) < 3 * 0.8 / np.sqrt(200)
