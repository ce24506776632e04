"""Under whole-number weights, the outputs equal the unmodified program's on the repeated rows."""

import numpy as np
import pytest

import bbstan
from bbstan.model.weighted.outputs import WeightedOutputs
from bbstan.numerics.arrays import get_column_variable
from bbstan.transforms.outputs.layout import CountVariable, RowGroup, WeightLayout

N = 14
_rng = np.random.default_rng(3)
ROW_DATA = {
    "x": _rng.normal(size=N),
    "y": _rng.normal(size=N),
    "X": _rng.normal(size=(N, 2)),
    "t": np.arange(N) % 2,
    "g": 1 + np.arange(N) % 3,
    "k": _rng.poisson(3, size=N),
}
FUNCTIONS = """
real average(vector v) { return sum(v) / rows(v); }
real looped(vector v) { int n = num_elements(v); real s = 0; for (i in 1:n) s += v[i]; return s / n; }
real mean_of_size(vector v, int n) { real s = 0; for (i in 1:n) s = s + v[i] / n; return s; }
vector centred(vector v) { return v - average(v); }
real correlation(vector u, vector v) {
  return dot_product(centred(u), centred(v)) / sqrt(dot_self(centred(u)) * dot_self(centred(v)));
}
int ones(array[] int flags) { int n = 0; for (f in flags) if (f == 1) n += 1; return n; }
vector select_rows(vector v, array[] int flags) {
  vector[ones(flags)] subset; int index = 1;
  for (i in 1:size(flags)) if (flags[i]) { subset[index] = v[i]; index += 1; }
  return subset;
}
array[] int which(array[] int flags) {
  array[sum(flags)] int indices; int index = 0;
  for (i in 1:size(flags)) { if (!flags[i]) continue; index += 1; indices[index] = i; }
  return indices;
}
real median(vector v) {
  int n = rows(v); vector[n] ordered_v = sort_asc(v);
  if (n % 2 == 1) return ordered_v[(n + 1) %/% 2];
  return (ordered_v[n %/% 2] + ordered_v[n %/% 2 + 1]) / 2;
}
real element(vector v, int i) { return 2 * v[i]; }
real custom_lpdf(vector v, vector m) { return normal_lupdf(v | m, 2) + sum(v); }
"""


def create_program(block, transformed_data="", transformed=""):
    return f"""
    functions {{ {FUNCTIONS} }}
    data {{ int N; vector[N] x; vector[N] y; matrix[N, 2] X; array[N] int t; array[N] int g; array[N] int k; }}
    transformed data {{ {transformed_data} }}
    parameters {{ real a; vector[2] b; real<lower=0> s; vector[3] u; }}
    transformed parameters {{ vector[N] mu = a + X * b; {transformed} }}
    model {{ y ~ normal(mu, s); x ~ normal(u[g] + to_vector(t) + to_vector(k), 1); }}
    generated quantities {{ {block} }}"""


LAYOUT = WeightLayout((RowGroup(("N",), np.arange(N)),))


def compute_weighted_and_replicated(text, seed=0):
    """Return the outputs object, its values under whole-number weights, those on repeated rows, and the weights."""
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 4, N)
    counts[:6] = np.maximum(counts[:6], 1)
    model = bbstan.Model(text, ROW_DATA, "embedded")
    outputs = WeightedOutputs(model, LAYOUT)
    point = rng.uniform(-1, 1, (1, model.dims))
    weighted = outputs.compute_outputs(point, counts[None].astype(float), 1)
    repeated = model.with_data(
        N=counts.sum(), **{name: values.repeat(counts, 0) for name, values in ROW_DATA.items()}
    )
    assert weighted.columns == model.compute_outputs(point, 1).columns
    return outputs, group_by_variable(weighted), group_by_variable(repeated.compute_outputs(point, 1)), counts


def group_by_variable(table):
    names = np.array([get_column_variable(column) for column in table.columns])
    return {name: table.values[0, names == name] for name in names}


def assert_matches_replicated_rows(text, seed=0):
    outputs, weighted, repeated, counts = compute_weighted_and_replicated(text, seed)
    assert not outputs.unweightable
    for name, values in weighted.items():
        is_per_row = len(values) == N
        np.testing.assert_allclose(
            values.repeat(counts) if is_per_row else values,
            repeated[name],
            rtol=1e-9,
            atol=1e-9,
            err_msg=name,
        )


@pytest.mark.parametrize(
    "block",
    [
        "real m = mean(mu); real v = variance(y - mu); real d = sd(x); real z = sum(y .* x); real p = prod(x);",
        "real m = max(mu); real l = min(y); real e = log_sum_exp(mu); int top = max(k); int all = sum(k);",
        "real q = quantile(mu, 0.37); array[3] real r = quantile(to_array_1d(y), {0.0, 0.5, 1.0});",
        "real d = dot_product(x, mu) + dot_self(y) + norm1(x) + norm2(mu) + distance(y, mu);",
        "real m = sum(y) / N; real d = sqrt(dot_self(y - mu) / (N - 2)); real bic = log(N) * size(y) / rows(X);",
        "real m = median(mu); real l = sort_desc(y)[2]; real q = median(select_rows(y, t)); real e;"
        "{ vector[N] v = y; v = sort_asc(v); e = v[N] - v[N %/% 4]; }",
        "real m = mean(t); real r = sum(k) * 1.0 / sum(t); int half = sum(k) / 2; int odd = sum(k) % 2;",
        "vector[2] c = (X' * X) \\ (X' * y); real d = x' * y; row_vector[2] e = y' * X; matrix[2, 2] C = crossprod(X);",
        "row_vector[2] c = columns_dot_self(X); vector[2] r = rows_dot_product(X', X'); real m = mean(X);",
        "real m = mean(X[:, 1]) + sd(col(X, 2)) + sum(to_vector(X')) + mean(rows_dot_self(X));",
        "row_vector[2] m = rep_row_vector(1.0 / N, N) * X; real z = sum(rep_vector(a, N));",
        "vector[N] z = (y - mean(y)) / sd(y); real skew = mean(pow(z, 3)); vector[N] p = softmax(mu);",
        "real d = -2 * normal_lpdf(y | mu, s); real p = poisson_log_lpmf(k | mu); real c = normal_lccdf(y | a, s);",
        "real d = bernoulli_logit_glm_lpmf(t | X, a, b); real m = mean(u[g]); real plain = mean(u);",
        "vector[N] ll; for (n in 1:N) ll[n] = normal_lpdf(y[n] | mu[n], s); real d = sum(ll);",
        "real m = 0; for (n in 1:N) m += inv_logit(a + X[n] * b); m /= N;",
        "real m = 0; real d = 1; for (n in 1:N) { m = m + y[n] - mu[n]; d *= 1 + x[n] / 9; }",
        "real m = 0; int c = 0; for (n in 1:N) if (t[n] == 1) { m += mu[n]; c += 1; } m = m / c;",
        "real m = 0; real c = 0; for (n in 1:N) { if (t[n] == 1) continue; m -= mu[n]; c = 1 + c; } m /= c;",
        "int c = 0; for (n in 1:N) c += (mu[n] > 0) == t[n]; real share = c > 0 ? 1.0 * c / N : 0;",
        "vector[3] m = rep_vector(0, 3); array[3] int c = rep_array(0, 3);"
        "for (n in 1:N) { m[g[n]] += y[n]; c[g[n]] += 1; } m = m ./ to_vector(c);",
        "vector[3] m; for (j in 1:3) { real z = 0; int c = 0; for (n in 1:N) if (g[n] == j) { z += y[n]; c += 1; }"
        " m[j] = z / c; }",
        "vector[2] m; for (j in 1:2) { m[j] = 0; for (n in 1:N) m[j] += X[n, j] / N; }",
        "matrix[2, 2] C = rep_matrix(0, 2, 2); for (n in 1:N) C += X[n]' * X[n];",
        "real m = 0; for (v in y) m += v * v; real e = negative_infinity(); for (v in mu) e = log_sum_exp(e, v);",
        "real m = -9; real l = 9; int top = 0;"
        "for (n in 1:N) { if (y[n] > m) m = y[n]; l = fmin(l, mu[n]); top = max(top, k[n]); }",
        "real m = 0; { int n = 1; while (n <= N) { m += y[n]; n += 1; } }",
        "real auc = 0; for (i in 1:N) for (j in 1:N) auc += t[i] * (1 - t[j]) * (mu[i] > mu[j]);",
        "vector[N] r; for (i in 1:N) { int c = 0; for (j in 1:N) c += y[j] <= y[i]; r[i] = c * 1.0 / N; }",
        "vector[N] e; real m; { vector[2] lp; for (n in 1:N) { for (j in 1:2) lp[j] = b[j];"
        " for (j in 1:2) lp[j] += X[n, j]; e[n] = log_sum_exp(lp); } } m = mean(e);",
        "vector[N] e = rep_vector(a, N); for (j in 1:2) for (n in 1:N) e[n] += X[n, j] * b[j]; real m = sd(e);",
        "real m; real d; { vector[N] subset; int c = 0; for (n in 1:N) if (t[n]) { c += 1; subset[c] = y[n]; }"
        " m = sum(subset[1:c]) / c; d = sd(head(subset, c)); }",
        "real m; { int c = sum(t); vector[c] p; vector[c] q; int index = 1; for (n in 1:N) if (t[n] > 0) {"
        " p[index] = y[n]; q[index] = mu[n]; index += 1; } m = variance(p - q); }",
        "real m = 0; for (n in 1:N) m += sum((X')[:, n]) + (y')[n]; real d = mean(transpose(y)) * size(y);",
        "real m = mean(append_row(y, mu)); real d = mean(reverse(y) .* reverse(x));",
        "real m = average(mu) + looped(y) + mean_of_size(x, N); real r = correlation(y, mu); vector[N] z = centred(y);",
        "int c = ones(t); real m = mean(select_rows(mu, t)); real d = sd(y[which(t)]);"
        "real e = average(select_rows(y, t));",
        "real m = 0; for (n in 1:N) m += element(y, n); real d = custom_lpdf(y | mu);",
        "real<lower=0, upper=N> c = sum(to_vector(t)); int n = N; real p = normal_cdf(mean(y) | 0, 1);",
        "real m; real d = 0; { matrix[N, 2] Z; for (n in 1:N) for (j in 1:2) Z[n, j] = X[n, j] * b[j];"
        " m = mean(Z[, 2]); for (n in 1:N) d += sum(Z[n]); }",
    ],
)
def test_weighted_reduction_equals_reduction_on_repeated_rows(block):
    assert_matches_replicated_rows(create_program(block))


@pytest.mark.parametrize(
    ("transformed_data", "block"),
    [
        (
            "int n1 = sum(t); int n0 = N - n1;",
            "real d = y' * to_vector(t) / n1 - y' * (1 - to_vector(t)) / n0;",
        ),
        (
            "real size1 = sum(to_vector(t)); real n = N;",
            "real d = sum(y .* to_vector(t)) / size1 + sum(y) / n;",
        ),
        (
            "int n1 = 0; for (n in 1:N) n1 += t[n]; array[n1] int index;"
            "{ int c = 1; for (n in 1:N) if (t[n]) { index[c] = n; c += 1; } }",
            "real m = mean(mu[index]); real d = 0; for (i in 1:n1) d += y[index[i]]; d /= n1;"
            "real e = sum(y[index]) / n1;",
        ),
        (
            "int n1 = ones(t); vector[n1] y1; matrix[n1, 2] X1;"
            "{ int c = 0; for (n in 1:N) if (t[n]) { c += 1; y1[c] = y[n]; X1[c] = X[n]; } }",
            "real m = sd(y1 - X1 * b); real d = sum(y1) / (n1 - 1);",
        ),
        ("int n1 = 0; for (s in 1:N) n1 += t[s];", "real m = sum(y .* to_vector(t)) / n1;"),
        ("real n1 = sum(t);", "real m = inv(n1) * dot_product(y, to_vector(t));"),
        (
            "real p = mean(t); real q = 1.0 * sum(t) / N;",
            "real m = mean(y .* to_vector(t)) / p + sum(y) / q;",
        ),
        ("real total = sum(k);", "real m = dot_product(to_vector(k), mu) / total;"),
        (
            "vector[N] share = exp(x) / sum(exp(x)); real fraction = 1.0 / N;",
            "real m = share' * mu + fraction * sum(y);",
        ),
        (
            "real total = sum(k); vector[N] share; for (n in 1:N) share[n] = k[n] / total;",
            "real m = share' * mu;",
        ),
        (
            "array[3] int sizes = rep_array(0, 3); for (n in 1:N) sizes[g[n]] += 1;",
            "vector[3] m = rep_vector(0, 3); vector[3] d = m;"
            "for (n in 1:N) { m[g[n]] += y[n] / sizes[g[n]]; d[g[n]] += mu[n]; } d = d ./ to_vector(sizes);",
        ),
        ("vector[N] z = exp(x); int M = N; matrix[M, 2] Z = 2 * X;", "real m = sum(z + Z * b) / M;"),
    ],
)
def test_subsets_and_counts_in_transformed_data_follow_weights(transformed_data, block):
    assert_matches_replicated_rows(create_program(block, transformed_data))


@pytest.mark.parametrize(
    ("span", "length"),
    [("i:j", "j - i + 1"), ("i:i + 2 * j - 9", "2 * j - 8"), ("1 + i - 1:j", "j - i + 1.0")],
)
def test_slice_length_in_divisor_follows_weights(span, length):
    block = f"real m; {{ int i = 2; int j = 7; m = sum(y[{span}]) / ({length}); }}"
    _, weighted, _, counts = compute_weighted_and_replicated(create_program(block))
    np.testing.assert_allclose(weighted["m"], np.average(ROW_DATA["y"][1:7], weights=counts[1:7]))


def test_transformed_parameters_unused_by_model_follow_weights():
    summaries = (
        "real m = mean(mu); real d = 0; vector[N] e; for (n in 1:N) { e[n] = y[n] - m; d += e[n]^2 / N; }"
    )
    assert_matches_replicated_rows(create_program("real twice = 2 * d;", transformed=summaries))


def test_summaries_read_by_model_stay_fixed_and_are_reported():
    text = create_program(
        "real m = mean(x) - centre;", "real centre = mean(x);", "real spread = sd(x); real v = sd(x);"
    )
    outputs, weighted, _, counts = compute_weighted_and_replicated(
        text.replace("normal(mu, s)", "normal(mu + centre, s * spread)")
    )
    x = ROW_DATA["x"]
    np.testing.assert_allclose(weighted["m"], np.average(x, weights=counts) - x.mean())
    np.testing.assert_allclose(weighted["spread"], x.std(ddof=1))
    np.testing.assert_allclose(weighted["v"], x.repeat(counts).std(ddof=1))
    assert "stay fixed at their full-data values: centre, spread." in outputs.notes[-1]


@pytest.mark.parametrize(
    "block",
    [
        "vector[N] invalid = 2 * sort_asc(y);",
        "real invalid = mean(sort_asc(y)[3:N - 2]);",
        "real invalid = 0; { vector[N] v = sort_asc(y); for (n in 1:N) invalid += n * v[n]; }",
        "real invalid = cumulative_sum(y)[5];",
        "real invalid = dot_self(y[2:N] - y[1:N - 1]);",
        "real invalid = 0; for (n in 2:N) invalid += square(y[n] - y[n - 1]);",
        "real invalid = 0; for (n in 1:N) invalid += (y[n] - invalid) / n;",
        "real invalid = 0; for (n in 1:N) invalid = 0.9 * invalid + y[n];",
        "vector[N] invalid; { real z = 0; for (n in 1:N) { z += y[n]; invalid[n] = z; } }",
        "vector[N] invalid; invalid[1] = y[1]; for (n in 2:N) invalid[n] = invalid[n - 1] + y[n];",
        "int invalid = 1; for (n in 1:N) if (y[n] > y[invalid]) invalid = n;",
        "real invalid = 0; for (n in 1:N) { if (y[n] > 1) break; invalid += y[n]; }",
        "real invalid = 0; for (i in 1:N) for (j in i + 1:N) invalid += abs(y[i] - y[j]);",
        "real invalid = 0; for (i in 1:N) for (j in 1:N) if (i != j) invalid += y[i] * y[j];",
        "real invalid = binomial_lpmf(sum(t) | N, 0.5);",
        "real invalid = 0; for (i in 1:sum(t)) invalid += a;",
        "real invalid = rank(y, 2);",
        "real invalid = multi_normal_lpdf(y | mu, identity_matrix(N));",
        "real invalid = log_determinant(X' * diag_matrix(exp(mu)) * X);",
    ],
)
def test_unweightable_outputs_are_nan_and_reported(block):
    element = "invalid[2]" if "] invalid" in block else "invalid"
    outputs, weighted, repeated, _ = compute_weighted_and_replicated(
        create_program(f"{block} real after = 1 + {element}; real valid = mean(y);")
    )
    assert (
        set(outputs.unweightable) == {"invalid", "after"}
        and "(program, line " in outputs.unweightable["invalid"]
    )
    assert np.isnan(weighted["invalid"]).all() and np.isnan(weighted["after"]).all()
    np.testing.assert_allclose(weighted["valid"], repeated["valid"])


@pytest.mark.parametrize(
    "block",
    [
        "array[N] real r = normal_rng(mu, s); real single = y[3] - mu[3]; real last = normal_rng(y[N], s);",
        "vector[N] r; vector[N] ll; for (n in 1:N) { r[n] = normal_rng(mu[n], s); ll[n] = normal_lpdf(y[n] | a, s); }",
        "vector[N] r; r[1] = y[1]; for (n in 2:N) r[n] = normal_rng(a * r[n - 1] + x[n], s);",
        "vector[N - 1] r; for (n in 2:N) r[n - 1] = y[n] - a * y[n - 1];",
        "matrix[3, N] r = rep_matrix(0, 3, N); real scratch; for (n in 1:N) { scratch = mu[n]; r[g[n], n] = scratch; }",
        "array[N] int z; for (n in 1:N) z[n] = categorical_rng(softmax(u * x[n])); int c = binomial_rng(N, 0.5);",
    ],
)
def test_per_row_values_and_random_numbers_are_unchanged(block):
    outputs, weighted, _, _ = compute_weighted_and_replicated(create_program(block + "real m = mean(y);"))
    rng = np.random.default_rng(0)
    rng.integers(0, 4, N)
    original = group_by_variable(
        outputs.model.compute_outputs(rng.uniform(-1, 1, (1, outputs.model.dims)), 1)
    )
    for name in original.keys() - {"m"}:
        np.testing.assert_allclose(weighted[name], original[name], rtol=1e-12, err_msg=name)


def test_extreme_of_simulated_rows_is_weighted_and_reported():
    outputs, weighted, _, counts = compute_weighted_and_replicated(
        create_program("array[N] real r = normal_rng(mu, s); real m = max(r);")
    )
    np.testing.assert_allclose(weighted["m"], weighted["r"][counts > 0].max())
    assert "The spread of m is approximate" in outputs.notes[-1]


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        # At unit weights this tally gives k + 1, not k.
        (
            WeightLayout(
                count_variables={"k": CountVariable(np.arange(N), np.arange(N), ROW_DATA["k"] + 1.0)}
            ),
            "at unit weights",
        ),
        (WeightLayout((RowGroup(("undeclared", "N"), np.arange(N)),)), "could not write"),
    ],
)
def test_faulty_weighted_program_gives_nan_for_weighted_outputs_only(layout, cause):
    model = bbstan.Model(
        create_program("real total = sum(to_vector(k)); real twice = 2 * a;"), ROW_DATA, "embedded"
    )
    outputs = WeightedOutputs(model, layout)
    assert list(outputs.unweightable) == ["total"] and cause in outputs.unweightable["total"]
    assert not outputs.follows_weights and outputs.notes == [outputs.unweightable["total"]]
    values = group_by_variable(outputs.compute_outputs(np.full((1, model.dims), 0.25), np.ones((1, N)), 1))
    assert np.isnan(values["total"]).all() and values["twice"] == 0.5
