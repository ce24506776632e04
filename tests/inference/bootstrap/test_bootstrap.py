import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from known_cases import load_case_model, read_case_json

import bbstan
from bbstan import BBStanError

Y = np.random.default_rng(5).exponential(size=30)


def build_mean_model(prior="", y=Y, declared="real mu;", **columns):
    code = (
        f"data {{ int N; vector[N] y; }} parameters {{ {declared} }} model {{ {prior} y ~ normal(mu, 1); }}"
    )
    return bbstan.Model(code, pd.DataFrame({"y": y, **columns}))


def compute_weighted_means(fit, y=Y):
    return fit.weights() @ y / fit.weights().sum(axis=1)


@pytest.mark.parametrize(("kind", "divisor"), [("dirichlet", 31), ("multinomial", 30)])
def test_a_mean_has_rubins_and_efrons_variance(kind, divisor):
    mu = bbstan.bootstrap(build_mean_model(), 40_000, seed=1, weights=kind).stan_variable("mu")
    squares = np.square(mu - Y.mean())
    assert abs(mu.mean() - Y.mean()) < 4 * mu.std() / 200
    assert abs(squares.mean() - Y.var() / divisor) < 4 * squares.std() / 200


def test_a_heteroscedastic_regression_has_the_sandwich_sd():
    rng = np.random.default_rng(2)
    x = np.column_stack([np.ones(3000), rng.normal(size=3000)])
    y = x @ [1, 2] + np.abs(x[:, 1]) * rng.normal(size=3000)
    code = """data { int N; matrix[N, 2] X; vector[N] y; } parameters { vector[2] b; real<lower=0> s; }
              model { y ~ normal(X * b, s); }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"X": x, "y": y}), 3000, seed=1)
    influence = np.linalg.pinv(x) * (y - x @ np.linalg.pinv(x) @ y)
    np.testing.assert_allclose(
        fit.stan_variable("b").std(axis=0), np.linalg.norm(influence, axis=1), rtol=4 / 6000**0.5
    )
    assert (
        fit.find_diagnostic("bootstrap.spread.overdispersed") and fit.find_diagnostic("evidence").is_problem
    )


@settings(derandomize=True, database=None, max_examples=10, deadline=None)
@given(st.integers(0, 10**6))
def test_an_integer_weight_is_a_duplicated_row(seed):
    model, data = load_case_model("bootstrap/censored"), read_case_json("bootstrap/censored", "data")
    counts = np.random.default_rng(seed).integers(0, 4, data["N"])
    repeated = model.with_data(
        N=counts.sum(), **{name: np.repeat(data[name], counts) for name in ("t", "censored")}
    )
    expected = bbstan.bootstrap(repeated, weights=[np.ones(counts.sum())]).values
    np.testing.assert_allclose(bbstan.bootstrap(model, weights=[counts]).values, expected, rtol=1e-6)


@pytest.mark.parametrize("prior_weight", [0, 0.3, 1, 7, "random"])
def test_prior_weight_scales_the_prior(prior_weight):
    fit = bbstan.bootstrap(build_mean_model("mu ~ normal(5, 0.5);"), 600, seed=1, prior_weight=prior_weight)
    precision = 4 * fit.prior_weights
    np.testing.assert_allclose(
        fit.stan_variable("mu"), (fit.weights() @ Y + 5 * precision) / (30 + precision), atol=2e-4
    )
    if prior_weight == "random":
        assert (
            fit.prior_weights.mean() == pytest.approx(1, abs=4 / 600**0.5) and fit.prior_weights.std() > 0.7
        )


@pytest.mark.parametrize(("jacobian", "prior_weight"), [(False, 1), (True, 1), (True, 0), (False, 2.5)])
def test_jacobian_changes_the_optimum(jacobian, prior_weight):
    code = "data { int N; vector[N] y; } parameters { real<lower=0> r; } model { r ~ gamma(3, 2); y ~ exponential(r); }"
    fit = bbstan.bootstrap(
        bbstan.Model(code, {"y": Y}), 50, seed=1, jacobian=jacobian, prior_weight=prior_weight
    )
    expected = (30 + 2 * prior_weight + jacobian) / (fit.weights() @ Y + 2 * prior_weight)
    np.testing.assert_allclose(fit.stan_variable("r"), expected, rtol=2e-4)


def test_failed_draws_are_counted_and_stay_as_nan_rows(capsys):
    x, y = np.array([-3, -2, -1, -0.5, 0.5, 1, 2, 3]), np.array([0, 0, 0, 1, 0, 1, 1, 1])
    code = """data { int N; vector[N] x; array[N] int y; } parameters { real a; real b; }
              model { a ~ std_normal(); y ~ bernoulli_logit(a + b * x); }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"x": x, "y": y}), 200, seed=1, weights="multinomial")
    separated = (fit.weights()[:, 3:5] == 0).all(axis=1)
    np.testing.assert_array_equal(np.isnan(fit.stan_variable("b")), separated)
    assert fit.diagnostics["failed"] == separated.sum() > 0
    assert (failure := fit.find_diagnostic("bootstrap.no_optimum")).value == separated.sum()
    assert str(failure) in capsys.readouterr().err


def test_clusters_share_a_weight_and_strata_keep_their_total():
    school, region = np.repeat(list("abcdef"), [2, 8, 5, 5, 3, 7]), np.repeat(["north", "south"], 15)
    model = build_mean_model(school=school, region=region)
    fit = bbstan.bootstrap(model, 100, seed=1, cluster="school", strata=region)
    weights = pd.DataFrame(fit.weights().T)
    assert (weights.groupby(school).nunique() == 1).all(axis=None)
    np.testing.assert_allclose(weights.groupby(region).sum(), 15)
    np.testing.assert_allclose(fit.stan_variable("mu"), compute_weighted_means(fit), atol=1e-4)
    counts = bbstan.bootstrap(model, 4000, seed=1, weights="multinomial", strata=np.arange(30) % 3).weights()
    assert (counts[:, 1::3].sum(axis=1) == 10).all() and np.abs(counts.mean(axis=0) - 1).max() < 4 / 4000**0.5


def test_restarts_keep_the_best_and_inits_choose_the_mode():
    model = load_case_model("multimodal/narrow_and_wide")
    assert (bbstan.bootstrap(model, 50, seed=1, restarts=20).values > 0).all()
    assert 0.3 < (bbstan.bootstrap(model, 400, seed=1, restarts=1).values > 0).mean() < 0.7
    assert (bbstan.bootstrap(model, 50, seed=1, inits={"theta": -1}).values < 0).all()
    started = bbstan.bootstrap(
        model, 50, seed=1, restarts=1, inits=lambda rng: {"theta": rng.uniform(-3, -2)}
    )
    assert (started.starts < -2).all() and (started.values < 0).all()
    other_modes = bbstan.bootstrap(model, 50, seed=1).find_diagnostic("other_modes")
    assert other_modes.details["count"] == 1 and other_modes.value == pytest.approx(0.87, abs=0.005)


@pytest.mark.parametrize(
    ("declared", "used", "kind"),
    [
        ("vector[N] w; }", "w[n]", "dirichlet"),
        ("array[N] int w; }", "w[n]", "multinomial"),
        ("vector[N] w; } transformed data { vector[N] v = w; }", "v[n]", "dirichlet"),
        ("vector[N] w; }", "w[n] * 30 / sum(w)", "dirichlet"),
    ],
)
def test_weight_variable_gives_the_weighted_optimum(declared, used, kind):
    code = f"""data {{ int N; vector[N] y; {declared} parameters {{ real mu; }}
               model {{ mu ~ std_normal(); for (n in 1:N) target += {used} * normal_lpdf(y[n] | mu, 1); }}"""
    model = bbstan.Model(code, {"y": Y})
    fit = bbstan.bootstrap(model, 20, seed=1, weights=kind, weight_variable="w")
    np.testing.assert_allclose(fit.stan_variable("mu"), fit.weights() @ Y / 31, atol=1e-4)
    with pytest.raises(BBStanError, match=r"\bw\b"):
        bbstan.sample(model)


def test_generated_quantities_read_the_weight_variable():
    code = """data { int N; vector[N] y; vector[N] w; } parameters { real mu; }
              model { target += -dot_product(w, square(y - mu)); } generated quantities { real first = w[1]; }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"y": Y, "w": np.ones(30)}), 10, seed=1, weight_variable="w")
    np.testing.assert_array_equal(fit.stan_variable("first"), fit.weights()[:, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "poisson"}, "one of dirichlet, multinomial"),
        ({"weights": np.ones((3, 29))}, "each of 30 weights"),
        ({"weights": -np.ones((3, 30))}, r"weights\[0, 0\] is -1"),
        ({"weights": np.zeros((3, 30))}, "all zero"),
        ({"weights": np.ones((3, 30)), "draws": 5}, "has 3 rows"),
        ({"prior_weight": -1}, "at least 0"),
        ({"cluster": "school"}, "no variable or column"),
        ({"cluster": np.ones(30)}, "only one cluster"),
        ({"strata": np.arange(30)}, "only one observation in each stratum"),
        ({"cluster": np.arange(30) // 10, "strata": np.arange(30) % 2}, "within one stratum"),
        ({"weight_variable": "v"}, "`v` is not a vector"),
        ({"executor": "dask"}, "Executor"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(BBStanError, match=message):
        bbstan.bootstrap(build_mean_model(), **options)


def test_every_draw_tries_each_of_a_list_of_inits():
    inits = [{"theta": -1}, {"theta": -2}, {"theta": 1}]
    fit = bbstan.bootstrap(load_case_model("multimodal/narrow_and_wide"), 30, seed=1, restarts=1, inits=inits)
    assert (fit.values > 0).all()


@pytest.mark.parametrize(
    "options",
    [
        {"weights": np.random.default_rng(0).exponential(size=(4, 30)), "jacobian": True},
        {"draws": 9, "cluster": pd.Series(list("abcde") * 6), "prior_weight": "random"},
        {"draws": 9, "block": 3, "restarts": 2, "inits": [{"mu": 0}, {"mu": 2}]},
    ],
)
def test_a_stored_result_repeats_its_run(options, tmp_path):
    model = build_mean_model("mu ~ std_normal();")
    bbstan.bootstrap(model, **options).save(tmp_path / "fit.bbstan")
    fit = pickle.loads(pickle.dumps(bbstan.load(tmp_path / "fit.bbstan")))
    again = bbstan.bootstrap(model, seed=fit.seed, **fit.settings)
    np.testing.assert_array_equal(again.values, fit.values)
    np.testing.assert_array_equal(again.weights(), fit.weights())
    assert repr(again) == repr(fit) and fit.find_diagnostic("bootstrap.jacobian").value == (
        "jacobian" in options
    )
    assert fit.optimum["mu"] == pytest.approx(Y.sum() / 31, abs=1e-4)
    np.testing.assert_allclose(fit.log_density_gradient(fit.points)[1], 0, atol=0.01)
