"""Missing values and predictions among the parameters are integrated out."""

import numpy as np
import pytest
from scipy import optimize, stats

import bbstan

N, J, M = 120, 30, 40
rng = np.random.default_rng(1)
g, x, missing_rows = (
    np.repeat(np.arange(J), N // J),
    rng.normal(size=N),
    np.sort(rng.choice(N, M, replace=False)),
)
y = 1 + 0.8 * x + rng.normal(size=J)[g] + rng.normal(size=N)
observed_rows = np.delete(np.arange(N), missing_rows)
DATA = {
    "N": N,
    "J": J,
    "M": M,
    "g": g + 1,
    "x": x,
    "y": y,
    "absent": missing_rows + 1,
    "seen": observed_rows + 1,
}


def run_bootstrap(parameters, statements, groups):
    text = f"""
    data {{ int N; int J; int M; array[N] int g; vector[N] x; vector[N] y; array[M] int absent;
           array[N - M] int seen; }}
    parameters {{ real mu; real b; real<lower=0> sigma; {parameters} }}
    model {{ {statements} }}
    """
    weights = np.random.default_rng(2).exponential(size=(3, groups))
    return bbstan.bootstrap(
        bbstan.Model(text, DATA, "embedded"), weights=weights, seed=1, prior_weight=0
    ), weights


def find_maxima(compute_log_likelihoods, weights, dims):
    def find_maximum(row):
        return optimize.minimize(
            lambda p: -row @ compute_log_likelihoods(*p), np.ones(dims), method="Nelder-Mead"
        ).x

    return np.array([find_maximum(row) for row in weights])


ROWS = "y ~ normal(mu + b * x, sigma);"
GROUPS, GROUPED_ROWS = (
    "real<lower=0> tau; vector[J] a;",
    "a ~ normal(mu, tau); y ~ normal(a[g] + b * x, sigma);",
)
PREDICTIONS = {
    "a vector": ("vector[M] z;", "z ~ normal(mu + b * x[1:M], sigma);"),
    "more than there are rows": ("vector[2 * N] z;", "z ~ normal(mu, sigma);"),
    "one positive number": ("real<lower=0> z;", "z ~ lognormal(mu, sigma);"),
    "one from another": ("real u; real z;", "u ~ normal(mu, sigma); z ~ normal(u, sigma);"),
}


@pytest.mark.parametrize("name", PREDICTIONS)
@pytest.mark.parametrize(("declared", "rows", "groups"), [("", ROWS, N), (GROUPS, GROUPED_ROWS, J)])
def test_predictions_do_not_change_the_estimates(name, declared, rows, groups):
    parameters, statements = PREDICTIONS[name]
    expected = run_bootstrap(declared, rows, groups)[0].to_pandas()
    actual = run_bootstrap(f"{parameters} {declared}", rows + statements, groups)[0].to_pandas()
    assert np.abs(actual - expected)[["mu", "b", "sigma"]].max(axis=None) < 1e-3


def test_prediction_has_the_predictive_sd():
    text = "data { vector[120] y; } parameters { real mu; real<lower=0> s; real z; }"
    model = bbstan.Model(text + "model { y ~ normal(mu, s); z ~ normal(mu, s); }", {"y": y})
    assert bbstan.bootstrap(model, 1000, seed=1).stan_variable("z").std() == pytest.approx(y.std(), rel=0.1)


@pytest.mark.parametrize(("declared", "rows", "groups"), [("", ROWS, N), (GROUPS, GROUPED_ROWS, J)])
def test_missing_outcome_equals_omitting_its_row(declared, rows, groups):
    filled = "vector[N] completed = y; completed[absent] = z;" + rows.replace("y ~", "completed ~")
    imputed, weights = run_bootstrap(f"vector[M] z; {declared}", filled, groups)
    observed_only = rows.replace("y ~", "y[seen] ~").replace("* x", "* x[seen]").replace("a[g]", "a[g[seen]]")
    if declared:
        expected = (
            run_bootstrap(declared, observed_only, groups)[0].to_pandas()[["mu", "b", "sigma"]].to_numpy()
        )
    else:
        lines = [
            np.polyfit(x[observed_rows], y[observed_rows], 1, w=np.sqrt(w[observed_rows])) for w in weights
        ]
        squares = [np.square(y - np.polyval(line, x))[observed_rows] for line in lines]
        sds = np.sqrt(np.average(squares, axis=1, weights=weights[:, observed_rows]))
        expected = np.column_stack([np.fliplr(lines), sds])
    assert imputed.to_pandas()[["mu", "b", "sigma"]].to_numpy() == pytest.approx(expected, abs=1e-3)


def test_missing_predictor_is_integrated_out():
    imputed, weights = run_bootstrap(
        "real<lower=0> s; vector[M] z;",
        "vector[N] completed = x; completed[absent] = z; completed ~ normal(0, s); "
        "y ~ normal(mu + b * completed, sigma);",
        N,
    )

    def compute_log_likelihoods(mu, b, sigma, s):
        complete = stats.norm.logpdf(x, 0, s) + stats.norm.logpdf(y, mu + b * x, sigma)
        return np.where(
            np.isin(np.arange(N), missing_rows), stats.norm.logpdf(y, mu, np.hypot(sigma, b * s)), complete
        )

    assert imputed.values[:, :4] == pytest.approx(find_maxima(compute_log_likelihoods, weights, 4), abs=1e-3)


def test_censored_value_is_an_observation():
    imputed, weights = run_bootstrap("vector<lower=3>[M] z;", ROWS + "z ~ normal(mu, sigma);", N + M)

    def compute_log_likelihoods(mu, b, sigma):
        return np.append(stats.norm.logpdf(y, mu + b * x, sigma), np.full(M, stats.norm.logsf(3, mu, sigma)))

    assert imputed.values[:, :3] == pytest.approx(find_maxima(compute_log_likelihoods, weights, 3), abs=2e-3)
