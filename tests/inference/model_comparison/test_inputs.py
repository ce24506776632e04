"""What `compare_models` accepts and refuses, and how it presents its result."""

import numpy as np
import pandas as pd
import pytest

import bbstan
from bbstan.errors import ArgumentError, UnsupportedModelError
from bbstan.inference.model_comparison import compare_models
from bbstan.inference.model_comparison.alignment import MisalignedFitsError
from bbstan.report.figures import render_plot

N = 60
RNG = np.random.default_rng(0)
X, Y, K = RNG.normal(size=N), RNG.lognormal(size=N), RNG.integers(0, 2, N)
SITES = np.repeat(["north", "south", "east", "west", "centre"], N // 5)
PROGRAM = "data { int N; %s } parameters { real mu; real<lower=0> s; } model { s ~ exponential(1); %s }"


def build_model(model_block="y ~ normal(mu, s);", data=None, declarations="vector[N] y;", **options):
    return bbstan.Model(PROGRAM % (declarations, model_block), {"y": Y} if data is None else data, **options)


def sample_program(*arguments, **options):
    return bbstan.sample(build_model(*arguments, **options), 400, seed=1)


@pytest.fixture(scope="module")
def fit():
    return sample_program("y ~ lognormal(mu, s);")


def test_transformed_outcome_under_another_name_has_the_same_elpd(fit):
    transformed = sample_program("log(w) ~ normal(mu, s);", {"w": Y}, "vector[N] w;")
    comparison = compare_models({"lognormal": fit, "log": transformed}, seed=1)
    assert abs(comparison.table["elpd_diff"].iloc[1]) < 5 * np.hypot(*comparison.table["mcse"]) < 2
    assert comparison.find_diagnostic("loo.no_clear_best")


@pytest.mark.parametrize(
    ("model_block", "y", "message"),
    [
        ("y ~ normal(mu, s);", Y[:-1], "60 and 59 observations"),
        ("y ~ normal(mu, s);", Y[::-1], "different orders"),
        ("y ~ normal(mu, s);", np.log(Y), "differ at observation 1.*transform it in the program"),
        ("y ~ normal(mu, s);", np.append(Y[:-1], 1), "differ at observation 60"),
        ("y[2:N] ~ normal(mu * y[1:N - 1], s);", Y, "start a series at the same row"),
    ],
)
def test_different_observations_are_refused(fit, model_block, y, message):
    with pytest.raises(MisalignedFitsError, match=message):
        compare_models({"first": fit, "second": sample_program(model_block, {"y": y})})


def test_equally_many_but_different_rows_are_refused():
    fits = {rows: sample_program(f"y[{rows}] ~ normal(mu, s);") for rows in ("2:N", "1:N - 1")}
    with pytest.raises(MisalignedFitsError, match="differ at observation 1"):
        compare_models(fits)


def test_rows_keep_their_numbers_after_drop_missing_and_must_agree():
    tables = [pd.DataFrame({"y": Y, "x": np.where(np.arange(N) == row, np.nan, X)}) for row in (0, 1)]
    first, second = (
        sample_program("y ~ lognormal(mu * x, s);", table, "vector[N] y; vector[N] x;", drop_missing=True)
        for table in tables
    )
    assert compare_models({"first": first}, seed=1).pointwise.loc["first"].index.tolist() == [
        *range(2, N + 1)
    ]
    assert len(compare_models({"first": first}, seed=1, cluster=np.arange(N) // 2).pointwise) == N // 2
    with pytest.raises(MisalignedFitsError, match="dropna"):
        compare_models({"first": first, "second": second})


def test_probabilities_are_compared_across_codings_but_not_with_densities():
    binary, categorical, continuous = (
        sample_program(model_block, {"y": y}, "array[N] int y;")
        for model_block, y in [
            ("y ~ bernoulli_logit(mu);", K),
            ("y ~ categorical_logit([0, mu]');", K + 1),
            ("y ~ normal(mu, s);", K),
        ]
    )
    assert (
        compare_models({"binary": binary, "categorical": categorical}, seed=1).table["elpd_diff"].min() > -1
    )
    with pytest.raises(MisalignedFitsError, match="'binary' gives observation 1 a probability"):
        compare_models({"continuous": continuous, "binary": binary})


def test_censored_rows_must_be_censored_in_both_models():
    data = {"y": np.minimum(X, 1), "censored": (X > 1).astype(int)}
    block = "for (n in 1:N) target += censored[n] ? {0}_lccdf(y[n] | mu, s) : {0}_lpdf(y[n] | mu, s);"
    normal, logistic, uncensored = (
        sample_program(model_block, data, "vector[N] y; array[N] int censored;")
        for model_block in (block.format("normal"), block.format("logistic"), "y ~ normal(mu, s);")
    )
    assert compare_models({"normal": normal, "logistic": logistic}, seed=1).find_diagnostic(
        "loo.no_clear_best"
    )
    with pytest.raises(MisalignedFitsError, match=f"observation {np.argmax(X > 1) + 1} a probability"):
        compare_models({"censored": normal, "uncensored": uncensored})


@pytest.mark.parametrize("method", ["bootstrap", "laplace", "variational"])
def test_draws_that_are_not_from_the_posterior_are_refused(fit, method):
    with pytest.raises(ArgumentError, match=f"Model 'other'.*{method}.*`sample`"):
        compare_models({"exact": fit, "other": getattr(bbstan, method)(fit.model, draws=200, seed=1)})


def test_saved_result_and_pair_give_the_same_table(fit, tmp_path):
    fits = {"fit": fit, "saved": fit.save(tmp_path / "fit.bbstan"), "pair": (fit.model, fit)}
    np.testing.assert_allclose(compare_models(fits, seed=1).table[["elpd_diff", "se_diff"]], 0, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"leave_out": "groups"}, "No model has group effects"),
        ({"leave_out": "row"}, "leave_out"),
        ({"leave_out": "rows", "cluster": SITES}, "cannot go with"),
        ({"cluster": "site"}, "Pass the labels themselves"),
        ({"cluster": SITES[1:]}, "one label for each of the 60 rows"),
        ({"cluster": np.ones(N)}, "only one cluster"),
        ({"max_refits": -1}, "max_refits"),
    ],
)
def test_invalid_option_is_refused(fit, options, message):
    with pytest.raises(ArgumentError, match=message):
        compare_models({"model": fit}, **options)


def test_fits_must_be_a_mapping_of_fits(fit):
    for fits, message in [([fit, fit], "must map"), ({}, "must map"), ({"a": fit.model}, "not a fit")]:
        with pytest.raises(ArgumentError, match=message):
            compare_models(fits)
    with pytest.raises(ArgumentError, match="must map"):
        compare_models(fit, fit)


def test_unknown_density_without_log_lik_is_refused():
    with pytest.raises(UnsupportedModelError, match="log_lik"):
        compare_models({"tempered": sample_program("target += 0.5 * normal_lpdf(y | mu, s);")})


def test_outcome_that_stays_in_the_model_is_reported():
    lagged = sample_program("y[2:N] ~ normal(mu * y[1:N - 1], s);", {"y": X})
    assert compare_models({"lagged": lagged}, seed=1).find_diagnostic("loo.lagged_outcome")
    code = """data { int N; vector[N] y; } transformed data { real smallest = min(y); }
    parameters { real<lower=0, upper=smallest> shift; } model { y - shift ~ exponential(0.6); }"""
    bounded = bbstan.sample(bbstan.Model(code, {"y": Y}), 400, seed=1)
    assert compare_models({"bounded": bounded}, seed=1).find_diagnostic("loo.outcome_in_bounds")


def test_clusters_take_the_labels_of_an_index_variable():
    code = """data { int N; int J; array[N] int<lower=1, upper=J> site; vector[N] y; }
    parameters { real mu; vector[J] a; } model { a ~ normal(mu, 1); y ~ lognormal(a[site], 1); }"""
    sites_fit = bbstan.sample(bbstan.Model(code, pd.DataFrame({"y": Y, "site": SITES})), 1000, seed=1)
    by_name, by_labels = (
        compare_models({"model": sites_fit}, seed=1, cluster=cluster).pointwise.sort_index()
        for cluster in ("site", SITES)
    )
    pd.testing.assert_frame_equal(by_name, by_labels)


def test_names_stay_text_in_every_output(fit):
    name = "$a_1 & <b> {x}$"
    comparison = compare_models({name: fit, "normal": sample_program()}, seed=1)
    assert f"{name} predicts best" in repr(comparison)
    assert "<b> {x}" not in comparison._repr_html_()
    assert comparison.table.to_csv().splitlines()[1].startswith(f"{name},-")
    for plot in (comparison.plot(), comparison.plot_pointwise()):
        assert name.replace("&", "&amp;")[1:9].encode() in render_plot(plot, "svg")
    assert r"\$a\_1 \& \textless{}b" in comparison.table.to_latex()
