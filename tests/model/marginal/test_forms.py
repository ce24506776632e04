"""One random-intercept model, written in many ways, always has the optima recorded in cases/multilevel."""

import numpy as np
import pytest
from known_cases import list_case_names, load_case_model, read_case_json

import bbstan

CASE = "multilevel/intercepts_centred"
ROWS = "y ~ normal(a[g] + b * x, sigma);"


def build_program(
    declared="vector[J] a;",
    density="a ~ normal(mu, tau);",
    rows=ROWS,
    derived="",
    functions="",
    extra_data="",
):
    return f"""
    functions {{ {functions} }}
    data {{ int N; int J; array[N] int g; vector[N] x; vector[N] y; {extra_data} }}
    parameters {{ real mu; real<lower=0> tau; {declared} real b; real<lower=0> sigma; }}
    transformed parameters {{ {derived} }}
    model {{ mu ~ normal(0, 5); tau ~ normal(0, 2); {density} {rows} }}
    """


FORMS = {
    "offset and multiplier": build_program("vector<offset=mu, multiplier=tau>[J] a;"),
    "a vector of multipliers": build_program("vector<multiplier=rep_vector(tau, J)>[J] a;"),
    "loops": build_program(
        "array[J] real a;",
        "for (j in 1:J) a[j] ~ normal(mu, tau);",
        "for (n in 1:N) y[n] ~ normal(a[g[n]] + b * x[n], sigma);",
    ),
    "foreach": build_program(
        "array[J] real a;", "for (v in a) v ~ normal(mu, tau);", "y ~ normal(to_vector(a[g]) + b * x, sigma);"
    ),
    "as arithmetic": build_program(density="target += -0.5 * dot_self((a - mu) / tau) - J * log(tau);"),
    "as arithmetic, in two statements": build_program(
        density="target += -0.5 * sum(square(a - mu)) / tau^2; target += -J * log(tau);"
    ),
    "as arithmetic, in a loop": build_program(
        density="for (j in 1:J) target += -0.5 * square((a[j] - mu) / tau) - log(tau);"
    ),
    "standardised on the left": build_program(
        density="(a - mu) / tau ~ std_normal(); target += -J * log(tau);"
    ),
    "an accumulator": build_program(
        derived="real lprior = 0; lprior += normal_lpdf(a | mu, tau);", density="target += lprior;"
    ),
    "an _lp function": build_program(
        functions="void pool_lp(vector a, real mu, real tau) { a ~ normal(mu, tau); }",
        density="pool_lp(a, mu, tau);",
    ),
    "an _lp function in a loop": build_program(
        functions="void pool_lp(real a, real mu, real tau) { a ~ normal(mu, tau); }",
        density="for (j in 1:J) pool_lp(a[j], mu, tau);",
    ),
    "a user-defined density on the vector": build_program(
        functions="real pool_lpdf(vector a, real mu, real tau) { return normal_lpdf(a | mu, tau); }",
        density="a ~ pool(mu, tau);",
    ),
    "a user-defined density with a loop": build_program(
        functions="""real pool_lpdf(vector a, real mu, real tau) {
            real total = 0;
            for (j in 1:size(a)) total += normal_lpdf(a[j] | mu, tau);
            return total;
        }""",
        density="target += pool_lpdf(a | mu, tau);",
    ),
    "positive": build_program(
        "vector<lower=0>[J] e;", "e ~ lognormal(mu, tau);", derived="vector[J] a = log(e);"
    ),
    "negative, with the user's Jacobian": build_program(
        "array[J] real<upper=0> e;",
        "a ~ normal(mu, tau); target += -sum(a);",
        derived="vector[J] a = log(-to_vector(e));",
    ),
    "between bounds that depend on parameters": build_program(
        "vector<lower=mu - 1, upper=mu + tau>[J] e;",
        "a ~ normal(mu, tau); target += -log(e - mu + 1) - log(mu + tau - e) + log(tau + 1);",
        derived="vector[J] a = logit((e - mu + 1) / (tau + 1));",
    ),
    "non-centred, in a function": build_program(
        "row_vector[J] z;",
        "z ~ normal(0, 1);",
        derived="vector[J] a = shifted(z, mu, tau);",
        functions="vector shifted(row_vector z, real mu, real tau) { return mu + z' * tau; }",
    ),
    "non-centred, scaled in place": build_program(
        "vector[J] z;", "z ~ std_normal();", derived="vector[J] a = z; a *= tau; a += mu;"
    ),
    "non-centred, by a precision": build_program(
        "vector[J] z;", "z ~ normal(0, 10);", derived="vector[J] a = mu + z / (10 / tau);"
    ),
    "two halves of one vector": build_program(
        "vector[2 * J] z;",
        "z ~ std_normal();",
        derived="vector[J] a = mu + tau * (head(z, J) + tail(z, J)) / sqrt(2);",
    ),
    "a design matrix": build_program(extra_data="matrix[N, J] Z;", rows="y ~ normal(Z * a + b * x, sigma);"),
    "ragged slices": build_program(
        extra_data="array[J] int first; array[J] int size_of;",
        density="",
        rows="""for (j in 1:J) {
            a[j] ~ normal(mu, tau);
            segment(y, first[j], size_of[j]) ~ normal(a[j] + b * segment(x, first[j], size_of[j]), sigma);
        }""",
    ),
    "a joint density for each group": build_program(
        extra_data="array[J] int first; array[J] int size_of;",
        rows="""for (j in 1:J) {
            int k = size_of[j];
            segment(y, first[j], k) ~ multi_normal(a[j] + b * segment(x, first[j], k), sigma^2 * identity_matrix(k));
        }""",
    ),
    "a GLM function": build_program(rows="y ~ normal_id_glm(to_matrix(x), a[g], [b]', sigma);"),
    "reduce_sum": build_program(
        functions="""real part(array[] real y, int from, int to, vector x, array[] int g, vector a, real b, real s) {
            return normal_lpdf(y | a[g[from:to]] + b * x[from:to], s);
        }""",
        rows="target += reduce_sum(part, to_array_1d(y), 1, x, g, a, b, sigma);",
    ),
}


def compute_standardised_errors(fit, expected):
    return np.abs(fit.to_pandas()[expected["columns"]].to_numpy() - expected["optimum"]) / expected["scale"]


@pytest.mark.parametrize("name", list_case_names("multilevel"))
def test_optima_match_the_reference_cases(name):
    expected = read_case_json(f"multilevel/{name}")
    fit = bbstan.bootstrap(
        load_case_model(f"multilevel/{name}"), weights=np.array(expected["weights"]), seed=1
    )
    assert compute_standardised_errors(fit, expected).max() < 0.01


@pytest.mark.parametrize("name", FORMS)
def test_every_form_has_the_same_optima(name):
    data, expected = read_case_json(CASE, "data"), read_case_json(CASE)
    order = np.argsort(data["g"], kind="stable")
    data |= {key: np.array(data[key])[order] for key in ("g", "x", "y")}
    sizes = np.bincount(data["g"] - 1)
    data |= {"size_of": sizes, "first": np.cumsum(sizes) - sizes + 1, "Z": np.eye(data["J"])[data["g"] - 1]}
    # Doubling both weights leaves the optimum unchanged only if no part of a group's term is classified as prior.
    weights = 2 * np.array(expected["weights"])
    fit = bbstan.bootstrap(
        bbstan.Model(FORMS[name], data, "embedded"), weights=weights, prior_weight=2, seed=1
    )
    assert compute_standardised_errors(fit, expected).max() < 0.002
