import pickle

import numpy as np
import pandas as pd
import pytest
from known_cases import CASES
from scipy import stats

import bbstan
from bbstan import BBStanError, bootstrap_statistic

Y = np.random.default_rng(4).lognormal(size=40)
TABLE = pd.DataFrame({"y": Y, "x.1": np.log(Y), "school": np.repeat(list("abcde"), 8)})
MEAN = "data { int N; vector[N] y; } parameters { real mu; } model { y ~ normal(mu, 1); }"


def mean(y, w):
    return w @ y / w.sum(axis=-1)


@pytest.mark.parametrize(
    "options", [{}, {"weights": "multinomial"}, {"cluster": "school"}, {"strata": "school"}, {"block": 4}]
)
def test_weights_equal_those_of_a_stan_bootstrap(options):
    fit = bootstrap_statistic(lambda table, w: mean(table["y"].to_numpy(), w), TABLE, 50, seed=3, **options)
    stan = bbstan.bootstrap(bbstan.Model(MEAN, TABLE), 50, seed=3, **options)
    np.testing.assert_array_equal(fit.weights(), stan.weights())
    np.testing.assert_allclose(fit.values, stan.values, atol=1e-3)


@pytest.mark.parametrize(
    ("data", "statistic", "columns"),
    [
        (list(Y), mean, ["statistic"]),
        ((Y, Y), lambda d, w: [mean(d[0], w), 1 + mean(d[1], w)], ["statistic[1]", "statistic[2]"]),
        ({"N": 40, "y": Y}, lambda d, w: {"m": mean(d["y"], w), "s": [w[0]]}, ["m", "s[1]"]),
        (TABLE, lambda d, w: d[["y", "x.1"]].mul(w, axis=0).mean(), ["y", "x.1"]),
    ],
)
def test_data_and_return_types_set_the_columns(data, statistic, columns):
    fit = pickle.loads(pickle.dumps(bootstrap_statistic(statistic, data, 20, seed=1)))
    assert list(fit.to_pandas()) == list(fit.summary().index) == columns and columns[-1] in repr(fit)
    np.testing.assert_allclose(fit.stan_variable(columns[0]), mean(Y, fit.weights()))


def test_a_vectorized_statistic_gives_the_same_draws():
    x = np.column_stack([Y, Y**2, np.sqrt(Y)])
    looped = bootstrap_statistic(lambda x, w: (x[:, :2].T * w) @ x, x, 5000, seed=1)
    many = bootstrap_statistic(lambda x, w: (x[:, :2].T * w[:, None]) @ x, x, 5000, seed=1, vectorized=True)
    np.testing.assert_allclose(many.values, looped.values)
    np.testing.assert_allclose(looped.stan_variable("statistic")[7], (x[:, :2].T * looped.weights(7)) @ x)
    np.testing.assert_allclose(looped.stan_variable("statistic[1,3]"), looped.weights() @ Y**1.5)


@pytest.mark.parametrize(
    ("statistic", "columns"),
    [
        (lambda y, w: y.mean(), ["statistic"]),
        (lambda y, w: y.sum() / w.sum(), ["statistic"]),
        (lambda y, w: {"m": mean(y, w), "s": y.std()}, ["s"]),
    ],
)
def test_ignored_weights_are_reported(statistic, columns, capsys):
    fit = bootstrap_statistic(statistic, Y, 20, seed=1)
    diagnostic = fit.find_diagnostic("statistic.ignores_weights")
    assert diagnostic.details["columns"] == columns
    assert str(diagnostic) in capsys.readouterr().err and str(diagnostic) in repr(fit)


@pytest.mark.parametrize(
    ("statistic", "data", "options", "message"),
    [
        (Y, mean, {}, "first argument must be a function"),
        (lambda y: 1, Y, {}, "two arguments"),
        (np.mean, Y, {}, "two arguments"),
        (mean, "data.csv", {}, "must have rows"),
        (mean, (Y, Y[:5]), {}, r"data\[1\] has 5"),
        (lambda y, w: None, Y, {}, "real numbers"),
        (lambda y, w: y[w >= 1], Y, {}, "same names and shapes"),
        (lambda y, w: (w * y).sum(), Y, {"vectorized": True}, "first axis"),
        (mean, Y, {"cluster": "school"}, "no variable or column"),
        (mean, Y, {"weights": Y}, "single vector"),
    ],
)
def test_invalid_arguments_raise(statistic, data, options, message):
    with pytest.raises(BBStanError, match=message):
        bootstrap_statistic(statistic, data, **options)


def compute_acceleration(influences):
    centred = influences - influences.mean()
    return (centred**3).sum() / (6 * (centred**2).sum() ** 1.5)


@pytest.mark.parametrize("kind", ["dirichlet", "multinomial"])
def test_bca_matches_scipys(kind):
    y = np.random.default_rng(1).exponential(size=60)
    fit = bootstrap_statistic(mean, y, 200_000, seed=1, weights=kind, vectorized=True)
    expected = stats.bootstrap((y,), np.mean, n_resamples=200_000, batch=5000, random_state=1)
    actual, plain = (
        fit.summary(interval=interval).iloc[0][["2.5%", "97.5%"]] for interval in ("bca", "percentile")
    )
    assert fit.acceleration[0] == pytest.approx(compute_acceleration(y))
    np.testing.assert_allclose(actual, expected.confidence_interval, atol=0.1 * expected.standard_error)
    assert np.abs(plain - np.array(expected.confidence_interval)).max() > 0.2 * expected.standard_error


def test_the_acceleration_of_parameters_and_of_derived_columns():
    block = "generated quantities { real minus = -2 * mu; real square = dot_self(y) / N; real r = normal_rng(mu, 1); }"
    fit = bbstan.bootstrap(bbstan.Model(MEAN + block, {"y": Y}), 400, seed=1)
    expected = [compute_acceleration(Y), -compute_acceleration(Y), compute_acceleration(Y**2), np.nan]
    np.testing.assert_allclose(fit.acceleration, expected, rtol=1e-4)
    pd.testing.assert_frame_equal(fit.summary("r", interval="bca"), fit.summary("r"))


def test_the_acceleration_follows_the_design():
    clustered = bootstrap_statistic(lambda d, w: mean(d["y"], w), TABLE, 20, seed=1, cluster="school")
    assert clustered.acceleration[0] == pytest.approx(compute_acceleration(Y.reshape(5, 8).mean(axis=1)))
    code = "data { int k; int n; } parameters { real<lower=0, upper=1> p; } model { k ~ binomial(n, p); }"
    counted = bbstan.bootstrap(bbstan.Model(code, {"k": 40, "n": 400}), 20, seed=1)
    assert counted.acceleration[0] == pytest.approx(
        compute_acceleration(1.0 * (np.arange(400) < 40)), abs=0.002
    )
    many = np.random.default_rng(2).lognormal(size=3000)
    bundled = bootstrap_statistic(mean, many, 2048, seed=1, vectorized=True)
    assert bundled.acceleration[0] == pytest.approx(compute_acceleration(many), abs=4 * 0.4 / 256)


def test_bca_of_a_clipped_quantity_follows_the_unclipped_one():
    case = CASES / "faults/bca_clipped_quantity"
    fit = bbstan.bootstrap(bbstan.Model(case / "model.stan", case / "data.csv"), 4000, seed=1)
    # scipy's BCa limit for mu is 0.155.
    assert fit.summary(interval="bca").loc["gain", ["2.5%", "97.5%"]].tolist() == pytest.approx(
        [0, 0.155], abs=0.01
    )


@pytest.mark.parametrize("clip", [np.maximum, np.minimum])
@pytest.mark.parametrize("limit", [-0.4, -0.1, -0.002, 0.0, 0.002, 0.1, 0.4])
def test_bca_commutes_with_clipping_for_symmetric_data(clip, limit):
    half = np.random.default_rng(3).normal(size=20)
    fit = bootstrap_statistic(
        lambda y, w: {"plain": mean(y, w), "clipped": clip(mean(y, w), limit)},
        np.concatenate([half, -half]),
        40_000,
        seed=1,
        vectorized=True,
    )
    limits = fit.summary(interval="bca")[["2.5%", "97.5%"]]
    # The bias correction has a Monte Carlo error of 0.006 sd, which moves a limit by twice that.
    np.testing.assert_allclose(
        limits.loc["clipped"], clip(limits.loc["plain"], limit), atol=0.05 * fit.values[:, 0].std()
    )
