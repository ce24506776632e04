"""Predictions against closed forms and hand-written NumPy, at parameter values that the tests set."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from scipy.interpolate import BSpline

import bbstan
from bbstan.engines.protocol import Outputs
from bbstan.errors import ArgumentError, DataError, UnsupportedModelError
from bbstan.model.prediction.families import FAMILIES
from bbstan.report.figures import render_plot
from bbstan.results.draws import Draws, build_draws_fields

DRAW_COUNT = 3000
GENERATOR = np.random.default_rng(5)
X = GENERATOR.normal(3, 2, 24)
Y = np.exp(GENERATOR.normal(1, 0.5, 24))
COUNTS = GENERATOR.poisson(2, 24) * (np.arange(24) % 3 > 0)
SITES = np.array(["york", "leeds", "bath"] * 8)
NEW_X = np.array([-1.0, 2.5, 9.0])
A, B, S = 0.3, 0.2, 0.6


def create_fit(code, data, values, draw_count=DRAW_COUNT, **options):
    """Return a result whose every draw has these parameter values."""
    model = bbstan.Model(code, data, **options)
    rows = np.tile(model.bijector.flatten(values), (draw_count, 1))
    return Draws(**build_draws_fields("fixed", model, Outputs(model.bijector.columns, rows), 1, {}))


def create_regression(model, transformed_data="", functions="", y=Y, draw_count=DRAW_COUNT):
    declaration = "array[N] int y;" if y.dtype.kind == "i" else "vector[N] y;"
    code = f"""functions {{ {functions} }} data {{ int N; vector[N] x; {declaration} }}
        transformed data {{ {transformed_data} }} parameters {{ real a, b; real<lower=0> s; }} model {{ {model} }}"""
    return create_fit(code, {"x": X, "y": y}, {"a": A, "b": B, "s": S}, draw_count)


def get_expected_values(fit, new_data=None):
    return fit.predict_outcomes(new_data, seed=1, expected=True).values[0]


def assert_means(draws, expected):
    assert (np.abs(draws.mean(axis=0) - expected) < 4.5 * draws.std(axis=0) / np.sqrt(len(draws))).all()


def assert_covariance(draws, expected):
    standard_errors = np.sqrt(2 * np.outer(np.diag(expected), np.diag(expected)) / len(draws))
    assert (np.abs(np.cov(draws.T) - expected) < 4.5 * standard_errors).all()


def test_sampled_regression_has_the_student_t_predictive_distribution():
    code = """data { int N; vector[N] x, y; } parameters { real a, b; real<lower=0> s; }
        model { y ~ normal(a + b * x, s); target += -log(s); }"""
    fit = bbstan.sample(bbstan.Model(code, {"x": X, "y": Y}), seed=1)
    design, new_design = np.vander(X, 2), np.vander(NEW_X, 2)
    coefficients, (residual_sum,) = np.linalg.lstsq(design, Y)[:2]
    leverages = np.diag(new_design @ np.linalg.solve(design.T @ design, new_design.T))
    draws = fit.predict_outcomes({"x": NEW_X}, seed=1).stan_variable("y")
    standardized = (draws - new_design @ coefficients) / np.sqrt(residual_sum / 22 * (1 + leverages))
    assert min(stats.kstest(column[::2], stats.t(22).cdf).pvalue for column in standardized.T) > 0.001
    assert np.array_equal(draws, fit.predict_outcomes(pd.DataFrame({"x": NEW_X}), seed=1).stan_variable("y"))


def standardize(x):
    return (x - X.mean()) / X.std(ddof=1)


STANDARDIZE = (
    "vector z(vector v) { int n = rows(v); real m = sum(v) / n; return (v - m) / sqrt(dot_self(v - m) / "
    "(n - 1)); }"
)


@pytest.mark.parametrize(
    "model, transformed_data, compute_mean",
    [
        ("for (n in 1:N) target += normal_lpdf(y[n] | a + b * x[n], s);", "", lambda x: A + B * x),
        ("y ~ normal_id_glm(to_matrix(x), a, [b]', s);", "", lambda x: A + B * x),
        (
            "vector[N] v; for (n in 1:N) v[n] = normal_lpdf(y[n] | b * x[n], s); target += sum(v);",
            "",
            lambda x: B * x,
        ),
        (
            "y ~ normal(b * x, s); target += -normal_lccdf(0 | b * x, s);",
            "",
            lambda x: stats.truncnorm(-B * x / S, np.inf, B * x, S).mean(),
        ),
        ("y - b * x ~ student_t(4, a, s);", "", lambda x: A + B * x),
        ("y ~ normal(a + b * (x - mean(x)) / sd(x), s);", "", lambda x: A + B * standardize(x)),
        ("y ~ normal(a + b * z(x), s);", "", lambda x: A + B * standardize(x)),
        (
            "y ~ normal(b * (x - m), s);",
            "real m = 0; for (n in 1:N) m += x[n] / N;",
            lambda x: B * (x - X.mean()),
        ),
        ("v ~ normal(a + b * x, s);", "vector[N] v = log(y);", lambda x: np.exp(A + B * x + S**2 / 2)),
        (
            "v ~ normal(a + b * x, s);",
            "vector[N] v = (y - mean(y)) / sd(y);",
            lambda x: Y.mean() + Y.std(ddof=1) * (A + B * x),
        ),
        ("y ~ normal(b * x, s) T[0, ];", "", lambda x: stats.truncnorm(-B * x / S, np.inf, B * x, S).mean()),
        (
            "for (n in 1:N) target += normal_lpdf(y[n] | b * x[n], s) - normal_lccdf(0 | b * x[n], s);",
            "",
            lambda x: stats.truncnorm(-B * x / S, np.inf, B * x, S).mean(),
        ),
        (
            "for (n in 1:N) target += log_mix(a, normal_lpdf(y[n] | b * x[n], s), gamma_lpdf(y[n] | 8, 2));",
            "",
            lambda x: A * B * x + (1 - A) * 4,
        ),
    ],
)
def test_continuous_outcomes_have_the_closed_form_mean(model, transformed_data, compute_mean):
    fit = create_regression(model, transformed_data, STANDARDIZE)
    assert get_expected_values(fit, {"x": NEW_X}) == pytest.approx(compute_mean(NEW_X), rel=1e-6)
    assert_means(fit.predict_outcomes(seed=1).values, compute_mean(X))


INFLATED = """real inflated_lpmf(int y, real rate, real p) {
    if (y == 0) return log_sum_exp(log(p), log1m(p) + poisson_lpmf(0 | rate));
    return log1m(p) + poisson_lpmf(y | rate); }"""


@pytest.mark.parametrize(
    "statement, compute_mean, compute_zero_probability",
    [
        ("y[n] ~ poisson(rate);", lambda rate: rate, lambda rate: np.exp(-rate)),
        ("y[n] ~ inflated(rate, a);", lambda rate: (1 - A) * rate, lambda rate: A + (1 - A) * np.exp(-rate)),
        (
            "if (y[n] == 0) target += log(a); else { target += log1m(a); y[n] ~ poisson(rate) T[1, ]; }",
            lambda rate: (1 - A) * rate / -np.expm1(-rate),
            lambda rate: A,
        ),
        (
            "target += y[n] * log(rate) - rate - lgamma(y[n] + 1);",
            lambda rate: rate,
            lambda rate: np.exp(-rate),
        ),
    ],
)
def test_counts_have_the_closed_form_mean_and_share_of_zeros(
    statement, compute_mean, compute_zero_probability
):
    fit = create_regression(
        f"for (n in 1:N) {{ real rate = exp(b * x[n]); {statement} }}", "", INFLATED, COUNTS
    )
    draws, rates = fit.predict_outcomes({"x": NEW_X[:2]}, seed=1).values, np.exp(B * NEW_X[:2])
    assert get_expected_values(fit, {"x": NEW_X[:2]}) == pytest.approx(compute_mean(rates), rel=1e-4)
    assert_means(draws, compute_mean(rates))
    assert_means(draws == 0, compute_zero_probability(rates))


def test_ordinal_outcomes_have_the_category_probabilities():
    fit = create_regression("y ~ ordered_logistic(b * x, [a, s]');", y=COUNTS % 3 + 1)
    draws = fit.predict_outcomes({"x": NEW_X}, seed=1).values
    assert_means(draws <= 1, special.expit(A - B * NEW_X))
    assert_means(draws <= 2, special.expit(S - B * NEW_X))


def test_censored_rows_need_no_indicator_in_new_data():
    code = """data { int N; vector[N] x, y; array[N] int censored; } parameters { real b; } model {
        for (n in 1:N) if (censored[n]) target += exponential_lccdf(y[n] | exp(b * x[n]));
        else y[n] ~ exponential(exp(b * x[n])); }"""
    fit = create_fit(code, {"x": X, "y": Y, "censored": COUNTS == 0}, {"b": B}, 5)
    assert get_expected_values(fit, {"x": NEW_X}) == pytest.approx(np.exp(-B * NEW_X))
    assert get_expected_values(fit) == pytest.approx(np.exp(-B * X))


@pytest.mark.parametrize(
    "model, y, cause",
    [
        ("for (n in 2:N) y[n] ~ normal(b * y[n - 1], s);", Y, "depend on y itself|other rows"),
        ("for (n in 1:N) y[n] ~ normal(b * n, s);", Y, "position"),
        ("y ~ normal(b * cumulative_sum(x), s);", Y, "other rows"),
        ("target += -dot_self(y - b * x) / s;", Y, "neither a built-in density|not a density"),
        ("y ~ normal(a, s); y ~ normal(b * x, 1);", Y, "second density"),
        ("y ~ normal(b * x, s); target += normal_lcdf(y | b * x, s);", Y, "second density"),
        ("abs(y - 3) ~ normal(b * x, s);", Y, "not a linear, log"),
        ("y ~ normal(b * x, s); target += -N * normal_lccdf(0 | a, s);", Y, "does not normalise"),
        ("y ~ poisson(s); target += -N * log1m_exp(-s);", COUNTS + 1, "neither a built-in density"),
        (
            "for (n in 1:N) target += log_sum_exp(normal_lpdf(y[n] | a, s), normal_lpdf(y[n] | b, s));",
            Y,
            "sum to 2",
        ),
    ],
)
def test_likelihoods_that_cannot_be_simulated_are_refused(model, y, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        create_regression(model, y=y, draw_count=5).predict_outcomes({"x": NEW_X}, seed=1)


def test_arithmetic_on_each_rows_parameter_is_not_taken_for_a_prior():
    code = """data { int N; vector[N] y; } parameters { vector[N] e; }
        model { e ~ std_normal(); y ~ normal(e, 1); target += -sum(log(Phi(e))); }"""
    with pytest.raises(UnsupportedModelError, match="may normalise"):
        create_fit(code, {"y": Y}, {"e": Y}, 5).predict_outcomes()


def test_an_infinite_expected_value_is_refused():
    with pytest.raises(UnsupportedModelError, match="no finite expected value"):
        get_expected_values(create_regression("y ~ cauchy(a, s);", draw_count=5))


def create_multilevel(parameters, model, values, draw_count=DRAW_COUNT):
    code = f"""data {{ int N, J; array[N] int<lower=1, upper=J> site; vector[N] x, y; }}
        parameters {{ {parameters} }} model {{ {model} }}"""
    return create_fit(code, pd.DataFrame({"site": SITES, "x": X, "y": Y}), values, draw_count)


@pytest.mark.parametrize(
    "declaration, model, effects",
    [
        ("vector[J] e;", "e ~ normal(m, t); y ~ normal(e[site], 1);", [1, 3, 7]),
        (
            "vector<offset=m, multiplier=t>[J] e;",
            "for (j in 1:J) e[j] ~ normal(m, t); y ~ normal(e[site], 1);",
            [1, 3, 7],
        ),
        ("vector[J] e;", "e ~ std_normal(); y ~ normal(m + t * e[site], 1);", [-2, -1, 1]),
    ],
)
def test_fitted_groups_use_their_effects_and_new_groups_draw_one(declaration, model, effects):
    fit = create_multilevel(f"real m; real<lower=0> t; {declaration}", model, {"m": 5, "t": 2, "e": effects})
    new_data = {"site": ["york", "hull", "bath", "hull", "ely"]}
    means = fit.predict_outcomes(new_data, seed=1, expected=True).values
    assert (means[:, [0, 2]] == [7, 1]).all() and np.array_equal(means[:, 1], means[:, 3])
    draws = fit.predict_outcomes(new_data, seed=1).values[:, [1, 3, 4]]
    assert_means(draws, 5)
    assert_covariance(draws, np.array([[5, 4, 0], [4, 5, 0], [0, 0, 5]]))


@pytest.mark.parametrize(
    "declaration, model, effects",
    [
        (
            "array[J] vector[2] e;",
            "e ~ multi_normal_cholesky([0, 0]', L); array[J] vector[2] r = e;",
            np.ones((3, 2)),
        ),
        ("matrix[2, J] e;", "to_vector(e) ~ std_normal(); matrix[J, 2] r = (L * e)';", np.ones((2, 3))),
    ],
)
def test_new_groups_draw_correlated_effects(declaration, model, effects):
    factor = np.array([[1.5, 0], [-0.6, 0.8]])
    model += "for (n in 1:N) y[n] ~ normal(r[site[n], 1] + r[site[n], 2] * x[n], 1);"
    fit = create_multilevel(f"matrix[2, 2] L; {declaration}", model, {"L": factor, "e": effects})
    draws = fit.predict_outcomes({"site": "hull", "x": NEW_X}, seed=1).values
    loadings = np.vander(NEW_X, 2, increasing=True) @ factor
    assert_covariance(draws, loadings @ loadings.T + np.eye(3))


def test_nested_groups_take_their_predictors_from_the_new_data():
    code = """data { int N, J, D; array[N] int<lower=1, upper=J> school; array[J] int<lower=1, upper=D> district;
        vector[J] u; vector[N] y; } parameters { vector[D] d; vector[J] e; }
        model { d ~ normal(0, 2); e ~ normal(d[district] + u, 1); y ~ normal(e[school], 1); }"""
    data = {"school": [1, 2, 3, 3], "district": [1, 1, 2], "D": 2, "u": [0, 0, 1], "y": Y[:4]}
    fit = create_fit(code, data, {"d": [10, 20], "e": [1, 2, 3]})
    new_data = pd.DataFrame({"school": [4, 5, 6, 6], "district": [2, 3, 3, 3], "u": [0.5, 1, -1, -1]})
    means = fit.predict_outcomes(new_data, seed=1, expected=True).values[:, :3]
    assert_means(means, [20.5, 1, -1])
    assert_covariance(means, np.array([[1, 0, 0], [0, 5, 4], [0, 4, 5]]))
    with pytest.raises(DataError, match="has no u"):
        fit.predict_outcomes(new_data.drop(columns="u"))
    with pytest.raises(DataError, match="Give each group one value"):
        fit.predict_outcomes(new_data.assign(u=[0, 1, 2, 3]))


def test_a_new_row_draws_its_own_bounded_effect():
    code = (
        "data { int N; vector[N] y; } parameters { vector<lower=0>[N] e; } model { e ~ normal(0, 2); y ~ "
        "normal(e, 1); }"
    )
    fit = create_fit(code, {"y": Y}, {"e": Y})
    assert get_expected_values(fit) == pytest.approx(Y)
    means = fit.predict_outcomes({"N": 1}, seed=1, expected=True).values[:, 0]
    assert stats.kstest(means, stats.halfnorm(0, 2).cdf).pvalue > 0.001


@pytest.mark.parametrize(
    "declaration, prior, cause",
    [
        ("vector[J] e;", "", "has no density"),
        ("sum_to_zero_vector[J] e;", "e ~ std_normal();", "jointly"),
        ("vector[J] e;", "target += -dot_self(e[2:] - e[:(J - 1)]);", "not a built-in density"),
        (
            "vector[J] e;",
            "e ~ multi_normal(rep_vector(0, J), add_diag(rep_matrix(1, J, J), 1));",
            "cannot be drawn|fitted rows",
        ),
    ],
)
def test_effects_with_no_density_of_their_own_allow_only_fitted_groups(declaration, prior, cause):
    fit = create_multilevel(declaration, f"{prior} y ~ normal(e[site], 1);", {"e": [1, 2, -3]}, 5)
    assert get_expected_values(fit, {"site": "york"}) == pytest.approx([-3])
    with pytest.raises(UnsupportedModelError, match=cause):
        fit.predict_outcomes({"site": "hull"})


def test_an_outcome_that_predicts_another_must_be_given():
    code = (
        "data { int N; vector[N] x, m, y; } parameters { real b; } model { m ~ normal(b * x, 1); y ~ "
        "normal(b * m, 1); }"
    )
    fit = create_fit(code, {"x": X, "m": Y, "y": Y}, {"b": B}, 5)
    assert get_expected_values(fit, {"m": NEW_X}) == pytest.approx(B * NEW_X)
    with pytest.raises(UnsupportedModelError, match='outcome="y"'):
        fit.predict_outcomes({"x": NEW_X})


@pytest.fixture(scope="module")
def design_fit(tmp_path_factory):
    code = "data { int N, K; matrix[N, K] X; vector[N] y; } parameters { vector[K] b; } model { y ~ normal(X * b, 1); }"
    table = pd.DataFrame({"site": SITES, "x": X, "dose": Y, "score": Y})
    design = {"X": "site + scale(x) + poly(dose, 2) + bs(x, df=4)", "y": "score"}
    fit = create_fit(code, table, {"b": np.arange(1, 11)}, 5, design=design)
    return bbstan.load(fit.save(tmp_path_factory.mktemp("fit") / "fit.bbstan"))


def test_a_loaded_design_keeps_its_levels_scales_and_knots(design_fit):
    x, dose = np.array([1.0, 4.0]), np.array([0.5, 9.0])
    triangle = np.linalg.qr(np.vander(Y, 3, increasing=True), mode="r")
    polynomial = np.vander(dose, 3, increasing=True) @ np.linalg.inv(triangle) * np.sign(np.diag(triangle))
    spline = BSpline.design_matrix(x, [*[X.min()] * 4, np.median(X), *[X.max()] * 4], 3).toarray()
    matrix = np.column_stack([[[1, 0, 1]] * 2, standardize(x), polynomial[:, 1:], spline[:, 1:]])
    actual = get_expected_values(design_fit, pd.DataFrame({"site": "york", "x": x, "dose": dose}))
    assert actual == pytest.approx(matrix @ np.arange(1, 11))


@pytest.mark.parametrize(
    "new_data, message",
    [
        ({"site": "hull", "x": 1, "dose": 1}, "row 1: site is 'hull', which has no coefficient"),
        ({"site": "york", "x": [1, np.nan], "dose": 1}, "row 2.*missing"),
        ({"site": "york", "x": 1, "does": 1}, "no column 'dose'.*Did you mean 'does'"),
    ],
)
def test_invalid_new_rows_are_located(design_fit, new_data, message):
    with pytest.raises(DataError, match=message):
        design_fit.predict_outcomes(new_data)


def test_a_missing_predictor_is_an_error_even_if_it_is_rarely_nonzero():
    code = (
        "data { int N; vector[N] x, rare; array[N] int y; } parameters { real b; } model { y ~ "
        "bernoulli_logit(b * rare); }"
    )
    fit = create_fit(code, {"x": X, "rare": np.arange(24) == 7, "y": COUNTS > 0}, {"b": B}, 5)
    with pytest.raises(DataError, match="has no rare"):
        fit.predict_outcomes({"x": NEW_X})


def test_failed_draws_stay_missing_and_predictions_plot():
    fit = create_regression("y ~ normal(a + b * x, s);", draw_count=50)
    fit.values[3] = np.nan
    replicates, predictions = fit.predict_outcomes(seed=1), fit.predict_outcomes({"x": NEW_X}, seed=1)
    assert np.flatnonzero(np.isnan(replicates.values).any(axis=1)).tolist() == [3]
    assert replicates.plot().data["observed"].sum() == len(Y)
    assert predictions.plot(x=NEW_X).data["mean"].tolist() == pytest.approx(
        predictions.summary()["mean"].tolist()
    )
    assert render_plot(replicates.plot()).startswith(b"\x89PNG")
    with pytest.raises(ArgumentError, match="no parameters"):
        predictions.predict_outcomes()


def test_memory_is_little_more_than_the_result():
    fit = create_regression("y ~ normal(a + b * x, s);")
    fit.predict_outcomes({"x": NEW_X})
    tracemalloc.start()
    predictions = fit.predict_outcomes({"x": np.linspace(0, 1, 2000)})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.3 * predictions.values.nbytes


@pytest.mark.parametrize("seed", range(4))
def test_any_subset_of_the_fitted_rows_has_its_fitted_expected_values(seed):
    generator = np.random.default_rng(seed)
    model = "e ~ normal(0, 1); y ~ lognormal(e[site] - mean(e) + (x - min(x)) / sd(x), 1);"
    fit = create_multilevel("vector[J] e;", model, {"e": generator.normal(size=3)}, 2)
    rows = generator.integers(len(X), size=generator.integers(1, 60))
    expected = get_expected_values(fit)[rows]
    assert get_expected_values(fit, {"site": SITES[rows], "x": X[rows]}) == pytest.approx(expected)


def test_multivariate_outcomes_may_declare_their_row_counts_separately():
    code = """data { int N, N1, N2; vector[N1] x, y1; vector[N2] y2; }
        transformed data { array[N] vector[2] y; for (n in 1:N) y[n] = [y1[n], y2[n]]'; }
        parameters { real b; } model { for (n in 1:N) y[n] ~ multi_normal([b * x[n], 1]', [[4, 1], [1, 1]]); }"""
    draws = create_fit(code, {"N": 24, "x": X, "y1": Y, "y2": X}, {"b": B}).predict_outcomes(
        {"x": 10}, seed=1
    )
    assert draws.columns == ["y1[1]", "y2[1]"]
    assert_means(draws.values, [10 * B, 1])
    assert_covariance(draws.values, np.array([[4, 1], [1, 1]]))


def test_a_large_design_matrix_is_multiplied_in_full():
    code = (
        "data { int N, K; matrix[N, K] X; vector[N] y; } parameters { vector[K] b; } model { y ~ "
        "normal(1 + X * b, 1); }"
    )
    matrix, coefficients = np.random.default_rng(1).normal(size=(24, 4000)), np.linspace(-1, 1, 4000)
    fit = create_fit(code, {"X": matrix, "y": Y}, {"b": coefficients}, 2)
    assert get_expected_values(fit) == pytest.approx(1 + matrix @ coefficients)


def test_a_density_that_differs_from_the_fitted_likelihood_is_refused(monkeypatch):
    fit = create_regression("y ~ normal(a + b * x, s);", draw_count=5)
    fit.values[:] += np.random.default_rng(1).uniform(0, 0.1, fit.values.shape)
    assert get_expected_values(fit) == pytest.approx(fit.values[0, 0] + fit.values[0, 1] * X)
    monkeypatch.setitem(FAMILIES, "normal", lambda location, scale: stats.norm(location, scale**2))
    with pytest.raises(UnsupportedModelError, match="whole likelihood"):
        fit.predict_outcomes()


def test_predictions_export_to_arviz():
    pytest.importorskip("arviz")
    fit = create_regression("y ~ normal(a + b * x, s);", draw_count=50)
    replicates = fit.predict_outcomes(seed=1)
    exported = replicates.to_arviz()
    assert np.array_equal(exported.posterior_predictive["y"][0], replicates.values)
    assert np.array_equal(exported.observed_data["y"], Y)
    assert fit.predict_outcomes({"x": NEW_X}).to_arviz().predictions["y"].shape == (1, 50, 3)
