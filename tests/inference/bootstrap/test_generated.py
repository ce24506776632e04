"""Generated quantities of a whole bootstrap, for each kind of observation."""

import numpy as np
import pytest
from known_cases import load_case_model, read_case_json

import bbstan

rng = np.random.default_rng(8)
X, Y = rng.normal(size=(2, 40))
MEAN = "data { int N; vector[N] x; vector[N] y; } parameters { real mu; } model { y ~ normal(mu + x, 1); }"


def compute_weighted_mean(values, weights):
    return weights @ values / weights.sum(axis=1)


@pytest.mark.parametrize("case", ["average_effect", "r_squared"])
def test_sd_includes_the_variation_of_the_rows(case):
    fit = bbstan.bootstrap(load_case_model(f"observations/{case}"), 2000, seed=1)
    for name, sd in read_case_json(f"observations/{case}")["sd"].items():
        assert fit.stan_variable(name).std() == pytest.approx(sd, rel=4 / 4000**0.5)


@pytest.mark.cmdstan
def test_weighted_outputs_agree_between_engines():
    fits = [
        bbstan.bootstrap(load_case_model("observations/r_squared", engine), 20, seed=1)
        for engine in ("embedded", "cmdstan")
    ]
    np.testing.assert_allclose(fits[0].values, fits[1].values, atol=3e-4)


@pytest.mark.parametrize("kind", ["dirichlet", "multinomial"])
def test_unequal_clusters_change_the_number_of_rows(kind):
    block = (
        "generated quantities { real m = sum(x) / N; int n = N; int above = 0; for (v in x) above += v > 0; }"
    )
    model = bbstan.Model(MEAN + block, {"x": X, "y": Y})
    fit = bbstan.bootstrap(model, 50, seed=1, weights=kind, cluster=np.sqrt(np.arange(40)).astype(int))
    weights = fit.weights()
    np.testing.assert_allclose(fit.stan_variable("m"), compute_weighted_mean(X, weights))
    np.testing.assert_allclose(fit.stan_variable("n"), weights.sum(axis=1))
    np.testing.assert_allclose(fit.stan_variable("above"), weights @ (X > 0))


@pytest.mark.parametrize("prepared", ["", "transformed data { vector[N] v = w / sum(w); }"])
def test_survey_weights_count_once(prepared):
    survey = rng.uniform(0.5, 2, 40)
    code = f"""data {{ int N; vector[N] x; vector[N] y; vector[N] w; }} {prepared} parameters {{ real mu; }}
        model {{ target += -dot_product({"v" if prepared else "w"}, square(y - mu)); }}
        generated quantities {{
          real plain = mean(x); real surveyed = dot_product(w, x) / sum(w); real looped = 0;
          for (n in 1:N) looped += {"v[n]" if prepared else "w[n] / sum(w)"} * x[n];
        }}"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"x": X, "y": Y, "w": survey}), 10, seed=1, weight_variable="w")
    np.testing.assert_allclose(fit.stan_variable("plain"), compute_weighted_mean(X, fit.weights()))
    for name in ("surveyed", "looped"):
        np.testing.assert_allclose(fit.stan_variable(name), compute_weighted_mean(X, fit.weights() * survey))


def test_survey_weights_in_an_automatically_weighted_program():
    survey = rng.uniform(0.5, 2, 40)
    code = """data { int N; vector[N] y; vector[N] w; } parameters { real mu; }
        model { for (n in 1:N) target += w[n] * normal_lpdf(y[n] | mu, 1); }
        generated quantities { real m = sum(w .* y) / sum(w); }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"y": Y, "w": survey}), 10, seed=1)
    np.testing.assert_allclose(fit.stan_variable("m"), fit.stan_variable("mu"), atol=1e-3)


def test_trials_are_weighted_as_counts():
    code = """data { int K; array[K] int k; array[K] int n; } parameters { vector<lower=0, upper=1>[K] p; }
        model { k ~ binomial(n, p); }
        generated quantities {
          real pooled = sum(k) * 1.0 / sum(n); real mixed = dot_product(to_vector(n), p) / sum(n);
          real second = k[2] * 1.0 / n[2]; real average = mean(p); array[K] int again = binomial_rng(n, p);
        }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"k": [30, 45], "n": [100, 120]}), 200, seed=1)
    p = fit.stan_variable("p")
    assert not fit.unweightable and fit.stan_variable("pooled").std() > 0.02
    np.testing.assert_allclose(fit.stan_variable("pooled"), fit.stan_variable("mixed"), atol=2e-4)
    np.testing.assert_allclose(fit.stan_variable("second"), p[:, 1], atol=2e-4)
    np.testing.assert_allclose(fit.stan_variable("average"), p.mean(axis=1))


@pytest.mark.parametrize("options", [{}, {"weight_variable": "times"}])
@pytest.mark.parametrize("declared", ["array[K] int times", "vector[K] times"])
def test_a_frequency_table(declared, options):
    code = f"""data {{ int K; vector[K] y; {declared}; }} parameters {{ real mu; }}
        model {{ for (k in 1:K) target += times[k] * normal_lpdf(y[k] | mu, 1); }}
        generated quantities {{
          real m = dot_product(to_vector(times), y) / sum(times); real looped = 0;
          for (k in 1:K) looped += times[k] * y[k] / sum(times);
        }}"""
    model = bbstan.Model(code, {"y": Y[:4], "times": [30, 5, 12, 60]})
    fit = bbstan.bootstrap(model, 30, seed=1, weights="multinomial", unit="count", **options)
    for name in ("m", "looped"):
        np.testing.assert_allclose(fit.stan_variable(name), fit.stan_variable("mu"), atol=1e-3)


def test_independent_samples_each_have_their_weights():
    code = """data { int N; vector[N] x; vector[N] y; } parameters { real a; real b; }
        model { x ~ normal(a, 1); y ~ normal(b, 1); }
        generated quantities {
          real gap = mean(y) - sum(x) / N; vector[N] e; for (n in 1:N) e[n] = y[n] - b;
          real centred = mean(e);
        }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"x": X, "y": Y}), 20, seed=1, paired=False)
    np.testing.assert_allclose(fit.stan_variable("gap"), fit.values[:, 1] - fit.values[:, 0], atol=1e-3)
    np.testing.assert_allclose(fit.stan_variable("centred"), 0, atol=1e-3)


def test_long_series_are_weighted_by_element():
    code = """data { int K; int N; array[K] vector[N] y; } parameters { vector[K] mu; }
        model { for (k in 1:K) y[k] ~ normal(mu[k], 1); }
        generated quantities {
          vector[K] m; vector[K] looped = rep_vector(0, K);
          for (k in 1:K) { m[k] = mean(y[k]); for (n in 1:N) looped[k] += y[k, n] / N; }
        }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"y": [X, Y]}), 20, seed=1)
    for name in ("m", "looped"):
        np.testing.assert_allclose(fit.stan_variable(name), fit.stan_variable("mu"), atol=1e-3)


@pytest.mark.parametrize(
    ("extra", "extra_data", "statements"),
    [
        ("int M; array[M] int at;", {"at": np.arange(1, 16)}, "real m = sum(x[at]) / M;"),
        (
            "int M; array[M] int at;",
            {"at": np.arange(1, 16)},
            "real m = 0; for (i in 1:M) m += x[at[i]] / M;",
        ),
        ("int M;", {"M": 15}, "real m = 0; for (i in 1:M) m += x[i] / M;"),
        ("", {}, "real m = sum(x[1:15]) / 15.0;"),
        ("int M;", {"M": 25}, "real m = 0; { vector[N] v = reverse(x); m = sum(v[M + 1:N]) / (N - M); }"),
        (
            "array[2] int n; array[N] int g;",
            {"n": [15, 25], "g": np.repeat([1, 2], [15, 25])},
            "vector[2] means = rep_vector(0, 2); for (i in 1:N) means[g[i]] += x[i] / n[g[i]]; real m = means[1];",
        ),
        ("array[2] int n;", {"n": [15, 25]}, "real m = sum(segment(x, 1, n[1])) / n[1];"),
        (
            "int M; vector[N] t;",
            {"M": 15, "t": 1.0 * (np.arange(40) < 15)},
            "real m = dot_product(t, x) / M;",
        ),
    ],
)
def test_a_count_in_the_data_follows_the_weights_as_a_divisor(extra, extra_data, statements):
    code = MEAN.replace("}", extra + "}", 1) + f"generated quantities {{ {statements} }}"
    fit = bbstan.bootstrap(bbstan.Model(code, {"x": X, "y": Y, **extra_data}), 10, seed=1)
    np.testing.assert_allclose(fit.stan_variable("m"), compute_weighted_mean(X[:15], fit.weights()[:, :15]))


def test_unweightable_output_is_reported_once(capsys):
    model = bbstan.Model(MEAN + "generated quantities { real d = cumulative_sum(y)[3]; }", {"x": X, "y": Y})
    fit = bbstan.bootstrap(model, 30, seed=1)
    assert np.isnan(fit.stan_variable("d")).all() and np.isfinite(fit.stan_variable("mu")).all()
    assert "d is NaN" in capsys.readouterr().err
    assert repr(fit).count("`cumulative_sum(y)` (program, line 1)") == 1 and "no number" not in repr(fit)


def test_a_total_of_the_likelihood_follows_the_weights():
    code = """data { int N; vector[N] y; } parameters { real mu; }
        transformed parameters { real squares = dot_self(y - mu); } model { target += -squares / 2; }
        generated quantities { real ratio = squares / dot_self(y - mean(y)); }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"y": Y}), 10, seed=1)
    np.testing.assert_allclose(fit.stan_variable("ratio"), 1, atol=1e-5)


def test_normalised_survey_weights_are_normalised_again():
    code = """data { int N; vector[N] y; vector[N] w; } transformed data { vector[N] v = w / mean(w); }
        parameters { real mu; } model { for (n in 1:N) target += v[n] * normal_lpdf(y[n] | mu, 1); }
        generated quantities { real m = dot_product(v, y) / N; }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"y": 50 + Y, "w": np.exp(X)}), 10, seed=1)
    np.testing.assert_allclose(fit.stan_variable("m"), fit.stan_variable("mu"), atol=1e-3)


@pytest.mark.parametrize(
    ("model", "gap"),
    [
        ("a ~ binomial(a + b, p); c ~ binomial(c + d, q);", "1.0 * c / (c + d) - 1.0 * a / (a + b)"),
        ("a ~ binomial(d, p); c ~ binomial(d, q);", "(c - a) * 1.0 / d"),
        ("a ~ binomial(90, p); c ~ binomial(90, q);", "(c - a) / 90.0"),
    ],
)
def test_the_cells_of_a_two_by_two_table_follow_the_weights(model, gap):
    code = f"""data {{ int a; int b; int c; int d; }} parameters {{ real<lower=0, upper=1> p, q; }}
        model {{ {model} }} generated quantities {{ real gap = {gap}; }}"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"a": 20, "b": 50, "c": 40, "d": 90}), 10, seed=1)
    np.testing.assert_allclose(fit.stan_variable("gap"), fit.values[:, 1] - fit.values[:, 0], atol=1e-3)


def test_counts_that_transformed_data_tabulate_are_the_observations():
    code = """data { int N; array[N] int y; }
        transformed data { array[3] int cells = {0, 0, 0}; for (n in 1:N) cells[y[n]] += 1; }
        parameters { simplex[3] p; } model { cells ~ multinomial(p); }
        generated quantities { real by_row = mean(y); real by_cell = 1.0 * cells[1] / sum(cells); }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"y": np.repeat([1, 2, 3], [50, 20, 30])}), 400, seed=1)
    assert fit.stan_variable("p")[:, 0].std() == pytest.approx(0.05, rel=0.15)
    assert fit.unweightable == ["by_row", "by_cell"]


def test_long_series_built_in_transformed_data():
    code = """transformed data { array[2] vector[30] y; for (k in 1:2) y[k] = linspaced_vector(30, 0, k); }
        parameters { vector[2] mu; } model { for (k in 1:2) y[k] ~ normal(mu[k], 1); }
        generated quantities { real m = mean(y[2]); }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {}), 10, seed=1)
    np.testing.assert_allclose(fit.stan_variable("m"), fit.stan_variable("mu")[:, 1], atol=1e-3)


def test_a_covariate_may_be_declared_with_another_name_for_the_size():
    code = """data { int N; int M; vector[M] x; vector[N] y; } parameters { real b; }
        model { y ~ normal(b * x, 1); } generated quantities { real m = sum(x) / M; }"""
    fit = bbstan.bootstrap(bbstan.Model(code, {"x": X, "y": Y}), 10, seed=1)
    np.testing.assert_allclose(fit.stan_variable("m"), compute_weighted_mean(X, fit.weights()))


def test_copies_of_counts_in_transformed_data_follow_the_weights():
    code = """data { int K; vector[K] y; array[K] int times; }
        transformed data { vector[K] w = to_vector(times); real total = sum(w); vector[K] share = w / total; }
        parameters { real mu; } model { for (k in 1:K) target += w[k] * normal_lpdf(y[k] | mu, 1); }
        generated quantities { real m = dot_product(w, y) / total; real again = dot_product(share, y); }"""
    model = bbstan.Model(code, {"y": Y[:3], "times": [30, 5, 12]})
    fit = bbstan.bootstrap(model, weights=[[1, 4, 2], [3, 1, 1]], unit="count")
    for name in ("m", "again"):
        np.testing.assert_allclose(fit.stan_variable(name), fit.stan_variable("mu"), atol=1e-3)


@pytest.mark.parametrize(
    "statements",
    [
        "real m = 0; for (i in 1:N) if (x[i] > 0) m += y[i] / M;",
        "vector[2] m = rep_vector(0, 2); for (i in 1:N) m[1 + (x[i] > 0)] += y[i]; m /= M;",
        "real m = y[discrete_range_rng(1, N)];",
    ],
)
def test_outputs_with_implicit_counts_are_unweightable(statements):
    code = MEAN.replace("}", "int M; }", 1) + f"generated quantities {{ {statements} }}"
    assert bbstan.bootstrap(bbstan.Model(code, {"x": X, "y": Y, "M": 19}), 5, seed=1).unweightable == ["m"]
