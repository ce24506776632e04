from pathlib import Path

import arviz
import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bbstan

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
CODE = """data { int N; int J; array[N] int<lower=1, upper=J> site; vector[N] y; } parameters { vector[J] draw; }
          model { y ~ normal(draw[site], 2); }
          generated quantities { array[N] real y_rep = normal_rng(draw[site], 2); %s }"""
DATA = pd.DataFrame({"site": ["b", "a"] * 15, "y": np.random.default_rng(1).normal(size=30)})
CASES = Path(__file__).parents[1] / "cases" / "faults"


def compute_elpd(data):
    loo = arviz.loo(data)
    return loo.elpd_loo if hasattr(loo, "elpd_loo") else loo.elpd


def sample_case(case, program="model.stan"):
    return bbstan.sample(bbstan.Model(CASES / case / program, CASES / case / "data.csv"), seed=1).to_arviz()


@pytest.mark.parametrize(
    "log_lik", ["", "vector[N] log_lik; for (n in 1:N) log_lik[n] = normal_lpdf(y[n] | draw[site[n]], 2);"]
)
def test_loo_matches_closed_form(log_lik):
    data = bbstan.sample(bbstan.Model(CODE % log_lik, DATA), seed=1).to_arviz()
    loo_means = (DATA.groupby("site")["y"].transform("sum") - DATA["y"]) / 14
    exact = stats.norm.logpdf(DATA["y"], loo_means, 2 * np.sqrt(1 + 1 / 14)).sum()
    assert compute_elpd(data) == pytest.approx(exact, abs=0.1)
    assert list(data.posterior.data_vars) == ["draw_"]


def test_replicates_pair_with_the_data_and_axes_have_labels():
    fit = bbstan.sample(bbstan.Model(CODE % "", DATA), 400, seed=1)
    data = fit.to_arviz()
    np.testing.assert_array_equal(data.observed_data["y"], DATA["y"])
    np.testing.assert_array_equal(
        data.posterior_predictive["y"].to_numpy().reshape(400, 30), fit.stan_variable("y_rep")
    )
    np.testing.assert_array_equal(
        data.posterior["draw_"].sel(draw__dim_0="b").to_numpy().ravel(), fit.stan_variable("draw[2]")
    )
    matplotlib.use("agg")
    plot = getattr(arviz, "plot_ppc", None) or arviz.plot_ppc_dist
    assert plot(data) is not None


def test_binomial_rows_include_constants():
    code = """data { int N; array[N] int k; array[N] int n; } parameters { real<lower=0, upper=1> p; }
              model { k ~ binomial(n, p); }"""
    fit = bbstan.sample(bbstan.Model(code, {"k": [3, 9, 5], "n": [10, 20, 30]}), 40, seed=1)
    expected = stats.binom.logpmf([3, 9, 5], [10, 20, 30], fit.stan_variable("p")[:, None])
    np.testing.assert_allclose(
        fit.to_arviz().log_likelihood["k"].to_numpy().reshape(40, 3), expected, rtol=1e-8
    )


def test_loo_of_log_outcome_matches_exact_leave_one_out():
    data = sample_case("loo_drops_jacobian")
    log_y = np.log(data.observed_data["y"].to_numpy())
    exact = -log_y.sum()
    for row, value in enumerate(log_y):
        # With flat priors on mu and s, the predictive distribution of n rows is a t with n - 2 degrees of freedom.
        training = np.delete(log_y, row)
        count = len(training)
        scale = np.sqrt(training.var() * (count + 1) / (count - 2))
        exact += stats.t.logpdf(value, count - 2, training.mean(), scale)
    assert compute_elpd(data) == pytest.approx(exact, abs=0.3)


def test_standardizing_the_outcome_leaves_loo_unchanged():
    standardized, raw = sample_case("loo_scale"), sample_case("loo_scale", "raw.stan")
    assert list(standardized.log_likelihood.data_vars) == ["y"]
    assert compute_elpd(standardized) == pytest.approx(compute_elpd(raw), abs=0.3)


def test_hand_written_likelihood_is_not_exported(capsys):
    code = "data { int N; vector[N] y; } parameters { real mu; } model { target += -0.5 * dot_self(y - mu); }"
    data = bbstan.sample(bbstan.Model(code, DATA[["y"]]), 40, seed=1).to_arviz()
    assert not hasattr(data, "log_likelihood")
    assert "y" in data.observed_data
    assert "`log_lik` in generated quantities" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("variate", "name", "statements"),
    [
        ("y", "y_rep", "for (n in 1:N) { real noise = normal_rng(0, 1); y_rep[n] = mu + noise; }"),
        ("y", "fake", "for (n in 1:N) { real noise = noise_rng(); fake[n] = shift(noise, mu); }"),
        ("y", "y_rep", "for (n in 1:N) y_rep[n] = normal_rng(mu, 1); vector[N] y_error = y_rep - y;"),
        ("2 * y", "fake", "vector[N] z = to_vector(normal_rng(rep_vector(mu, N), 1)); fake = z / 2;"),
    ],
)
def test_replicate_is_traced_through_variables_and_functions(variate, name, statements):
    code = f"""
        functions {{ real noise_rng() {{ return normal_rng(0, 1); }} real shift(real a, real b) {{ return a + b; }} }}
        data {{ int N; vector[N] y; }} parameters {{ real mu; }} model {{ {variate} ~ normal(mu, 1); }}
        generated quantities {{ vector[N] y_mean = rep_vector(mu, N); vector[N] {name}; {statements} }}"""
    fit = bbstan.sample(bbstan.Model(code, DATA[["y"]]), 40, seed=1)
    replicates = fit.to_arviz(log_likelihood=False).posterior_predictive["y"]
    np.testing.assert_array_equal(replicates.to_numpy().reshape(40, 30), fit.stan_variable(name))
