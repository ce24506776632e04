"""Given its weights, each bag has a posterior that is known here in closed form or on a grid."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hierarchies import CROSSED, simulate_crossed
from known_cases import load_case_model

import bbstan
from bbstan import bagged
from bbstan.inference.bagged.bias import BiasedBagsError

MEAN = """
data { int N; vector[N] y; }
parameters { real mu; }
model { y ~ normal(mu, 1); }
generated quantities { real average = mean(y); }
"""
GROUPS = """
data { int N; int J; array[N] int g; vector[N] y; }
parameters { real mu; real<lower=0> tau; vector[J] u; }
model { tau ~ normal(0, 2); %s }
"""
CENTRED = GROUPS % "u ~ normal(mu, tau); y ~ normal(u[g], 1);"
NON_CENTRED = GROUPS % "u ~ std_normal(); y ~ normal(mu + tau * u[g], 1);"
Y = np.random.default_rng(0).normal(2, 3, 100)


def build_mean_model(program=MEAN, **more):
    return bbstan.Model(program, {"N": len(Y), "y": Y, **more})


def split_by_bag(fit, name):
    return fit.stan_variable(name).reshape(fit.settings["bags"], -1)


def assert_standard_normal(scores, effective_draws):
    assert abs(scores.mean()) < 4 / np.sqrt(effective_draws)
    assert abs(scores.std() - 1) < 4 / np.sqrt(2 * effective_draws)


@pytest.fixture(scope="module")
def fit():
    return bagged(build_mean_model(), seed=1, bags=200, draws=8000)


def test_each_bag_is_the_posterior_under_its_weights(fit):
    centres = fit.weights() @ Y / len(Y)
    assert_standard_normal((split_by_bag(fit, "mu") - centres[:, None]) * np.sqrt(len(Y)), 4000)
    assert fit.problems == []


def test_the_variance_is_the_posteriors_plus_the_robust_one(fit):
    posterior, robust = 1 / len(Y), Y.var() / (len(Y) + 1)
    row = fit.summary().loc["mu"]
    assert row["sd"] == pytest.approx(np.sqrt(posterior + robust), rel=0.15)  # 200 bags give 5%
    assert row["within_sd"] == pytest.approx(np.sqrt(posterior), rel=0.06)
    assert row["mcse"] == pytest.approx(np.sqrt(robust / 200), rel=0.15)


def test_generated_quantities_follow_the_weights_of_their_bag(fit):
    assert fit.stan_variable("average") == pytest.approx((fit.weights() @ Y / len(Y))[fit.bag])


def test_saved_result_round_trips(fit, tmp_path):
    again = bbstan.load(fit.save(tmp_path / "fit.bbstan"))
    assert repr(again) == repr(fit)
    assert np.array_equal(again.weights(3), fit.weights()[3])


def test_overdispersed_counts_add_the_sandwich_variance():
    rng = np.random.default_rng(1)
    x = rng.normal(size=300)
    y = rng.poisson(np.exp(2 + 0.5 * x) * rng.gamma(2, 0.5, 300))
    program = """data { int N; vector[N] x; array[N] int y; } parameters { vector[2] b; }
        model { y ~ poisson_log(b[1] + b[2] * x); }"""
    fit = bagged(bbstan.Model(program, {"N": 300, "x": x, "y": y}), seed=1, bags=150)
    design, draws = np.column_stack([np.ones(300), x]), fit.stan_variable("b")
    rates = np.exp(design @ draws.mean(axis=0))
    bread = np.linalg.inv(design.T * rates @ design)
    sandwich = bread @ (design.T * (y - rates) ** 2 @ design) @ bread
    assert draws.std(axis=0) == pytest.approx(
        np.sqrt(np.diag(bread + sandwich)), rel=0.18
    )  # 150 bags give 6%
    assert fit.problems == []


def test_the_rows_of_a_cluster_share_a_weight():
    fit = bagged(build_mean_model(), draws=1600, seed=1, bags=20, cluster=np.arange(100) // 10)
    assert not np.ptp(fit.weights().reshape(20, 10, 10), axis=2).any()
    assert_standard_normal((split_by_bag(fit, "mu") - (fit.weights() @ Y / 100)[:, None]) * 10, 600)


def test_survey_weights_multiply_the_random_ones():
    survey = np.where(Y > 2, 2.5, 0.5)
    program = """data { int N; vector[N] y; vector[N] w; } parameters { real mu; }
        model { for (n in 1:N) target += w[n] * normal_lpdf(y[n] | mu, 1); }"""
    fit = bagged(build_mean_model(program, w=survey), draws=1600, seed=1, bags=20, weight_variable="w")
    weights = fit.weights() * survey
    totals = weights.sum(axis=1, keepdims=True)
    assert_standard_normal((split_by_bag(fit, "mu") - weights @ Y[:, None] / totals) * np.sqrt(totals), 600)


def simulate_grouped_data():
    rng = np.random.default_rng(2)
    groups = np.repeat(np.arange(30), 3)
    return {"N": 90, "J": 30, "g": groups + 1, "y": 0.8 * rng.normal(size=30)[groups] + rng.normal(size=90)}


@pytest.mark.parametrize("program", [CENTRED, NON_CENTRED], ids=["centred", "non-centred"])
def test_a_groups_weight_is_a_power_of_its_marginal_likelihood(program):
    data = simulate_grouped_data()
    fit = bagged(bbstan.Model(program, data), seed=1)
    mu, tau = np.meshgrid(np.linspace(-2, 2, 161), np.linspace(0.005, 3, 300))
    variances = tau[..., None] ** 2 + 1 / 3
    means = data["y"].reshape(30, 3).mean(axis=1)
    marginals = -((means - mu[..., None]) ** 2 / variances + np.log(variances)) / 2
    log_densities = marginals @ fit.weights().T - tau[..., None] ** 2 / 8
    masses = np.exp(log_densities - log_densities.max(axis=(0, 1)))
    masses /= masses.sum(axis=(0, 1))
    for name, grid in (("mu", mu), ("tau", tau)):
        centres, squares = (np.einsum("ij,ijb->b", grid**power, masses)[:, None] for power in (1, 2))
        assert_standard_normal((split_by_bag(fit, name) - centres) / np.sqrt(squares - centres**2), 1500)
    assert fit.problems == []


def test_group_effects_are_drawn_given_their_own_unweighted_rows():
    data = simulate_grouped_data()
    fit = bagged(bbstan.Model(CENTRED, data), draws=400, seed=1, bags=10)
    mu, tau = fit.stan_variable("mu")[:, None], fit.stan_variable("tau")[:, None]
    precisions = 3 + tau**-2
    centres = (data["y"].reshape(30, 3).sum(axis=1) + mu / tau**2) / precisions
    assert_standard_normal((fit.stan_variable("u") - centres) * np.sqrt(precisions), 12_000)


def test_crossed_effects_are_bagged_by_row():
    program = """
    data { int N; array[N] int i; array[N] int j; vector[N] y; }
    parameters { real mu; real<lower=0> s; real<lower=0> t; vector[8] a; vector[8] b; }
    model {
      s ~ lognormal(0, 0.3); t ~ lognormal(0, 0.3); a ~ normal(0, s); b ~ normal(0, t);
      y ~ normal(mu + a[i] + b[j], 1);
    }
    generated quantities { real gap = a[1] - a[2]; }"""
    rng = np.random.default_rng(3)
    i, j = np.divmod(np.arange(256) % 64, 8)
    noise = 3 * rng.normal(size=256)
    y = rng.normal(size=8)[i] + rng.normal(size=8)[j] + noise
    fit = bagged(bbstan.Model(program, {"N": 256, "i": i + 1, "j": j + 1, "y": y}), seed=1)
    # Each level has 32 rows, whose noise has a variance of 9 where the model says 1.
    assert fit.stan_variable("gap").std() == pytest.approx(np.sqrt(2 * (1 + 9) / 32), rel=0.3)
    assert fit.find_diagnostic("bagged.row_fallback")
    assert fit.problems == []


def test_bags_converge_in_a_funnel_where_nuts_diverges():
    model = bbstan.Model(
        CROSSED, simulate_crossed(24, (4, 3), np.random.default_rng(1), scales=(0.5, 1, 1))[0]
    )
    assert bbstan.sample(model, 1000, seed=1, warmup=200).diagnostics["divergences"]
    fit = bagged(model, draws=800, seed=1, bags=8)
    assert fit.problems == [] and not fit.divergences.any()


@pytest.mark.parametrize("options", [{}, {"cluster": "g"}], ids=["rows", "clusters"])
def test_biased_scale_is_refused(options):
    """Each of 100 effects has 3 rows, so weights double their apparent sd."""
    with pytest.raises(BiasedBagsError, match="`jackknife`") as error:
        bagged(load_case_model("intervals/bagged_crossed_sd"), draws=400, seed=1, bags=10, **options)
    assert error.value.column in ("s", "tg")


def test_method_that_the_refusal_names_covers_the_simulated_scales():
    summary = bbstan.jackknife(load_case_model("intervals/bagged_crossed_sd"), seed=1, draws=2000).summary()
    for name, expected in (("s", 1), ("tg", 0.3)):
        assert summary.loc[name, "robust_2.5%"] < expected < summary.loc[name, "robust_97.5%"]


def test_effects_that_the_user_leaves_unintegrated_are_checked():
    data = {"N": 240, "J": 80, "g": np.arange(240) // 3 + 1, "y": np.random.default_rng(1).normal(size=240)}
    with pytest.raises(BiasedBagsError) as error:
        bagged(bbstan.Model(NON_CENTRED, data), draws=400, seed=1, bags=10, effects=[])
    assert error.value.column == "tau"


@pytest.mark.parametrize("grouped", [False, True], ids=["rows", "groups"])
def test_the_draws_do_not_depend_on_the_workers(grouped):
    model = bbstan.Model(CENTRED, simulate_grouped_data()) if grouped else build_mean_model()
    serial_fit = bagged(model, draws=101, seed=5, bags=15, workers=1)
    assert len(serial_fit) == 101
    assert np.array_equal(
        bagged(model, seed=serial_fit.seed, workers=3, **serial_fit.settings).values, serial_fit.values
    )
    with PicklingExecutor(2) as executor:
        assert np.array_equal(
            bagged(model, seed=5, executor=executor, **serial_fit.settings).values, serial_fit.values
        )


class PicklingExecutor(ThreadPoolExecutor):
    """Sends each task as another process would get it."""

    def submit(self, *call):
        return super().submit(*pickle.loads(pickle.dumps(call)))


@pytest.mark.cmdstan
def test_the_engines_agree():
    fits = [
        bagged(load_case_model("bootstrap/badly_scaled", engine), draws=400, seed=1, bags=4)
        for engine in ("embedded", "cmdstan")
    ]
    first, second = (fit.values[:, : fit.parameter_count].reshape(4, 100, -1) for fit in fits)
    # One seed gives both the same weights. Each mean has an error of about 0.12 sd.
    assert (np.abs(first.mean(axis=1) - second.mean(axis=1)) < 0.7 * first.std(axis=1)).all()
    assert fits[1].engine == "cmdstan" and fits[1].problems == []


def test_bag_is_retried_when_the_full_data_tuning_fails():
    # One row holds nearly all the information on b, so a bag's sd goes with that row's weight.
    x = np.where(np.arange(100) == 0, 1.0, 0.01)
    program = (
        "data { int N; vector[N] x; vector[N] y; } parameters { real b; } model { y ~ normal(b * x, 1); }"
    )
    fit = bagged(build_mean_model(program, x=x), seed=1)
    precisions = (fit.weights() @ x**2)[:, None]
    centres = (fit.weights() @ (x * Y))[:, None] / precisions
    assert_standard_normal((split_by_bag(fit, "b") - centres) * np.sqrt(precisions), 1000)
    assert fit.diagnostics["retried"] > 0
    assert fit.problems == []


def test_bags_that_do_not_converge_are_counted_and_kept(capsys):
    program = "data { int N; vector[N] y; } parameters { real r; } model { y ~ normal(r ^ 2, 1); }"
    fit = bagged(build_mean_model(program), draws=200, seed=1, bags=10)
    assert fit.diagnostics["unconverged"] > 0
    assert np.isfinite(fit.values).all() and len(fit) == 200
    assert (diagnostic := fit.find_diagnostic("bagged.unconverged")).value == (~fit.converged).sum()
    assert str(diagnostic) in fit.problems and str(diagnostic) in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [{"bags": 1}, {"draws": 0}, {"workers": 0}, {"executor": 4}, {"cluster": [1, 2]}], ids=str
)
def test_invalid_settings_are_named(options):
    with pytest.raises(bbstan.BBStanError, match=next(iter(options))):
        bagged(build_mean_model(), **options)
