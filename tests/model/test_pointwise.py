"""The pointwise density against scipy's, and the likelihoods that must be refused."""

import numpy as np
import pytest
from scipy import special, stats

import bbstan
from bbstan.analysis.outcome_density import UnknownDensityError
from bbstan.model.pointwise import create_pointwise_density
from bbstan.transforms.weighting.closed_forms import _CLOSED_FORMS

RNG = np.random.default_rng(3)
N = 8
Y, X = RNG.lognormal(0.3, 0.5, N), RNG.normal(size=N)
U, K = RNG.uniform(0.1, 0.9, N), np.array([0, 3, 1, 0, 2, 5, 1, 2])
CENSORED, CATEGORY = np.array([0, 1, 0, 0, 1, 0, 0, 0]), np.array([1, 2, 3, 1, 2, 3, 3, 2])
H, CELLS, PAIRS = Y * (1 - CENSORED), RNG.integers(0, 5, (N, 3)), RNG.lognormal(size=(N, 2))
DATA = {
    "N": N,
    "x": X,
    "y": Y,
    "a": Y,
    "u": U,
    "k": K,
    "c": CENSORED,
    "g": CATEGORY,
    "h": H,
    "m": CELLS,
    "v": PAIRS,
}
PROGRAM = """
functions { %s }
data { int N; vector[N] x; vector[N] y; array[N] real a; vector[N] u; array[N] int k; array[N] int c; array[N] int g;
       vector[N] h; array[N, 3] int m; array[N] vector[2] v; }
transformed data { %s }
parameters { real mu; real<lower=0> s; real<lower=0, upper=1> p; }
transformed parameters { %s }
model { mu ~ normal(0, 3); %s }"""
POINTS = RNG.normal(0, 0.5, (3, 3))
MU, S, P = POINTS[:, :1], np.exp(POINTS[:, 1:2]), special.expit(POINTS[:, 2:])

NORMAL, POISSON = stats.norm(MU, S), stats.poisson(S)
LOGNORMAL = stats.lognorm(S, scale=np.exp(MU))
BOX_COX = NORMAL.logpdf(special.boxcox(Y, P)) + (P - 1) * np.log(Y)
STANDARDIZED = stats.norm.logpdf(Y, Y.mean() + MU * Y.std(ddof=1), S * Y.std(ddof=1))
LOGIT_NORMAL = NORMAL.logpdf(special.logit(U)) - np.log(U * (1 - U))
MIXTURE = np.log(P * NORMAL.pdf(Y) + (1 - P) * stats.norm.pdf(Y, 0, 2))
RIGHT_CENSORED = np.where(CENSORED, NORMAL.logsf(Y), NORMAL.logpdf(Y))
HURDLE = np.where(K == 0, np.log(P), np.log1p(-P) + POISSON.logpmf(K) - POISSON.logsf(0))


def create_density(model_block, functions="", transformed_data="", transformed_parameters=""):
    code = PROGRAM % (functions, transformed_data, transformed_parameters, model_block)
    return create_pointwise_density(bbstan.Model(code, DATA, "embedded"), POINTS)


def create_case(name, outcome, expected, model_block, **blocks):
    return pytest.param(outcome, expected, model_block, blocks, id=name)


DENSITIES = [
    create_case("tilde", "y", NORMAL.logpdf(Y), "y ~ normal(mu, s);"),
    create_case("unnormalized", "k", POISSON.logpmf(K), "for (n in 1:N) target += poisson_lupmf(k[n] | s);"),
    create_case("log", "y", LOGNORMAL.logpdf(Y), "log(y) ~ normal(mu, s);"),
    create_case("log_with_jacobian", "y", LOGNORMAL.logpdf(Y), "log(y) ~ normal(mu, s); target += -sum(log(y));"),
    create_case("log_of_array", "a", LOGNORMAL.logpdf(Y), "log(a) ~ normal(mu, s);"),
    create_case("foreach", "a", LOGNORMAL.logpdf(Y), "for (item in a) log(item) ~ normal(mu, s);"),
    create_case(
        "log_in_transformed_data", "a", LOGNORMAL.logpdf(Y), "z ~ normal(mu, s);",
        transformed_data="array[N] real z; for (n in 1:N) z[n] = log(a[n]);",
    ),
    create_case(
        "log_in_density_function", "y", LOGNORMAL.logpdf(Y), "for (n in 1:N) y[n] ~ custom(mu, s);",
        functions="real custom_lpdf(real w, real m, real s) { return normal_lupdf(log(w) | m, s) - log(w); }",
    ),
    create_case(
        "log_in_vectorized_function", "y", LOGNORMAL.logpdf(Y), "y ~ custom(mu, s);",
        functions="real custom_lpdf(vector w, real m, real s) { return normal_lupdf(log(w) | m, s) - sum(log(w)); }",
    ),
    create_case(
        "reduce_sum", "a", LOGNORMAL.logpdf(Y), "target += reduce_sum(part_lpdf, a, 1, mu, s);",
        functions="real part_lpdf(array[] real w, int i, int j, real m, real s) {return normal_lupdf(log(w)|m, s);}",
    ),
    create_case(
        "standardized", "y", STANDARDIZED, "z ~ normal(mu, s);",
        transformed_data="vector[N] z = (y - mean(y)) / sd(y);",
    ),
    create_case(
        "standardized_in_place", "y", STANDARDIZED, "z ~ normal(mu, s);",
        transformed_data="vector[N] z = y; real m0 = 0; for (n in 1:N) m0 += y[n] / N; z -= m0; z /= sd(z);",
    ),
    create_case("residual", "y", NORMAL.logpdf(Y - P * X), "(-mu - p * x + y) / s ~ std_normal();"),
    create_case("residual_with_jacobian", "y", NORMAL.logpdf(Y), "(y - mu) / s ~ std_normal(); target += -N * log(s);"),
    create_case("power", "y", BOX_COX, "z ~ normal(mu, s);", transformed_parameters="vector[N] z = (y .^ p - 1) / p;"),
    create_case(
        "box_cox_with_jacobian", "y", BOX_COX,
        "for (n in 1:N) { real z = box_cox(y[n], p); z ~ normal(mu, s); } target += (p - 1) * sum(log(y));",
        functions="real box_cox(real w, real q) { if (q == 0) return log(w); return (pow(w, q) - 1) / q; }",
    ),
    create_case("logit", "u", LOGIT_NORMAL, "logit(u) ~ normal(mu, s);"),
    create_case("logit_as_ratio", "u", LOGIT_NORMAL, "log(u ./ (1 - u)) ~ normal(mu, s);"),
    create_case("truncated", "y", NORMAL.logpdf(Y) - NORMAL.logsf(0.1), "y ~ normal(mu, s) T[0.1, ];"),
    create_case(
        "truncated_explicitly", "y", NORMAL.logpdf(Y) - NORMAL.logsf(0),
        "y ~ normal(mu, s); target += -N * normal_lccdf(0 | mu, s);",
    ),
    create_case(
        "truncated_log", "y", LOGNORMAL.logpdf(Y) - NORMAL.logcdf(3), "for (n in 1:N) log(y[n]) ~ normal(mu, s) T[, 3];"
    ),
    create_case(
        "log_mix", "y", MIXTURE,
        "for (n in 1:N) target += log_mix(p, normal_lpdf(y[n] | mu, s), normal_lpdf(y[n] | 0, 2));",
    ),
    create_case(
        "log_sum_exp", "y", MIXTURE,
        """for (n in 1:N) { vector[2] parts = log([p, 1 - p]'); parts[1] += normal_lpdf(y[n] | mu, s);
           parts[2] += normal_lpdf(y[n] | 0, 2); target += log_sum_exp(parts); }""",
    ),
    create_case(
        "mixture_of_scales", "y", np.log(P * LOGNORMAL.pdf(Y) + (1 - P) * NORMAL.pdf(Y)),
        "for (n in 1:N) target += log_mix(p, normal_lpdf(log(y[n]) | mu, s) - log(y[n]), normal_lpdf(y[n] | mu, s));",
    ),
    create_case(
        "censored", "y", RIGHT_CENSORED,
        "for (n in 1:N) if (c[n]) target += normal_lccdf(y[n] | mu, s); else y[n] ~ normal(mu, s);",
    ),
    create_case(
        "censored_by_indicator", "y", RIGHT_CENSORED,
        "for (n in 1:N) target += c[n] * normal_lccdf(y[n] | mu, s) + (1 - c[n]) * normal_lpdf(y[n] | mu, s);",
    ),
    create_case(
        "censored_log", "y", np.where(CENSORED, LOGNORMAL.logsf(Y), LOGNORMAL.logpdf(Y)),
        "for (n in 1:N) if (c[n]) target += normal_lccdf(log(y[n]) | mu, s); else log(y[n]) ~ normal(mu, s);",
    ),
    create_case(
        "tobit", "h", np.where(H == 0, NORMAL.logcdf(0), NORMAL.logpdf(H)),
        "for (n in 1:N) if (h[n] == 0) target += normal_lcdf(0 | mu, s); else h[n] ~ normal(mu, s);",
    ),
    create_case(
        "hurdle", "k", HURDLE,
        "for (n in 1:N) if (k[n] == 0) target += log(p); else { target += log1m(p); k[n] ~ poisson(s) T[1, ]; }",
    ),
    create_case(
        "zero_inflated", "k", np.log(P * (K == 0) + (1 - P) * POISSON.pmf(K)),
        """for (n in 1:N) if (k[n] == 0) target += log_sum_exp(log(p), log1m(p) + poisson_lpmf(k[n] | s));
           else target += log1m(p) + poisson_lupmf(k[n] | s);""",
    ),
    create_case(
        "continuous_hurdle", "h", np.where(H == 0, np.log(P), np.log1p(-P) + LOGNORMAL.logpdf(Y)),
        "for (n in 1:N) { (h[n] == 0) ~ bernoulli(p); if (h[n] > 0) log(h[n]) ~ normal(mu, s); }",
    ),
    create_case(
        "hurdle_with_jacobian", "h", np.where(H == 0, np.log(P), np.log1p(-P) + LOGNORMAL.logpdf(Y)),
        "for (n in 1:N) h[n] ~ custom(mu, s, p);",
        functions="""real custom_lpdf(real w, real m, real s, real p) {
            return w == 0 ? log(p) : log1m(p) + normal_lpdf(log(w) | m, s) - log(w); }""",
    ),
    create_case(
        "equal_mixture", "y", np.log(NORMAL.pdf(Y) / 2 + stats.norm.pdf(Y, 0, S) / 2),
        "for (n in 1:N) target += log(0.5) + log_sum_exp(normal_lpdf(y[n] | mu, s), normal_lpdf(y[n] | 0, s));",
    ),
    create_case(
        "mixture_of_logs", "y", np.log(P * LOGNORMAL.pdf(Y) + (1 - P) * stats.lognorm.pdf(Y, 2)),
        "for (n in 1:N) target += log_mix(p, normal_lpdf(z[n] | mu, s), normal_lpdf(z[n] | 0, 2));",
        transformed_data="vector[N] z = log(y);",
    ),
    create_case(
        "stored_terms", "y", LOGNORMAL.logpdf(Y), "target += terms;",
        transformed_parameters="vector[N] terms; for (n in 1:N) terms[n] = normal_lpdf(log(y[n]) | mu, s);",
    ),
    create_case(
        "lp_function", "y", LOGNORMAL.logpdf(Y), "add_lp(y, mu, s);",
        functions="void add_lp(vector w, real m, real s) { log(w) ~ normal(m, s); }",
    ),
    create_case(
        "stored_summaries", "y", STANDARDIZED,
        "z ~ normal_id_glm(rep_matrix(0, N, 1), mu, [p]', s); target += -N * log(b);",
        transformed_data="real m0 = mean(y); real b = sd(y); vector[N] z; for (n in 1:N) z[n] = (y[n] - m0) / b;",
    ),
    create_case(
        "box_cox_with_stored_sum", "y", BOX_COX, "(pow(y, p) - 1) / p ~ normal(mu, s); target += (p - 1) * total;",
        transformed_data="real total = sum(log(y));",
    ),
    create_case(
        "residual_in_loop", "y", NORMAL.logpdf(Y - P * X),
        "vector[N] m1 = mu + p * x; for (n in 1:N) target += std_normal_lpdf((m1[n] - y[n]) / s) - log(s);",
    ),
    create_case(
        "filtered_rows", "y", LOGNORMAL.logpdf(Y[CENSORED == 0]), "z ~ normal(mu, s);",
        transformed_data="""vector[N - sum(c)] z; int j = 0;
            for (n in 1:N) if (c[n] == 0) { j += 1; z[j] = log(y[n]); }""",
    ),
    create_case("shifted_count", "g", POISSON.logpmf(CATEGORY - 1), "for (n in 1:N) g[n] - 1 ~ poisson(s);"),
    create_case(
        "categories", "g", special.log_softmax(MU * np.arange(3), axis=1)[:, CATEGORY - 1],
        "for (n in 1:N) g[n] ~ custom(mu);",
        functions="real custom_lpmf(int w, real m) { vector[3] q = [0, m, 2 * m]'; return q[w] - log_sum_exp(q); }",
    ),
    create_case(
        "multinomial", "m",
        [stats.multinomial.logpmf(CELLS, CELLS.sum(axis=1), [p / 2, p / 2, 1 - p]) for p in P.ravel()],
        "for (n in 1:N) m[n] ~ multinomial([p / 2, p / 2, 1 - p]');",
    ),
    create_case(
        "multivariate_log", "v", LOGNORMAL.logpdf(PAIRS[:, 0]) + LOGNORMAL.logpdf(PAIRS[:, 1]),
        "z ~ multi_normal([mu, mu]', diag_matrix([s^2, s^2]'));", transformed_data="array[N] vector[2] z = log(v);",
    ),
    create_case(
        "autoregression", "y", NORMAL.logpdf(Y[1:] - P * Y[:-1]), "for (n in 2:N) y[n] ~ normal(mu + p * y[n - 1], s);"
    ),
]  # fmt: skip


@pytest.mark.parametrize(("outcome", "expected", "model_block", "blocks"), DENSITIES)
def test_density_matches_scipy(outcome, expected, model_block, blocks):
    density = create_density(model_block, **blocks)
    assert density.outcomes == (outcome,)
    np.testing.assert_allclose(density.evaluate(POINTS), expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(
    "model_block",
    [
        "target += -0.5 * dot_self((y - mu) / s) - N * log(s);",
        "for (n in 1:N) target += k[n] * log(s) - s;",
        "target += 0.5 * normal_lpdf(y | mu, s);",
        "target += p * normal_lpdf(y | mu, s);",
        "for (n in 1:N) target += u[n] * normal_lpdf(y[n] | mu, s);",
        "target += 0.5 * normal_lpdf(y | mu, s) + 0.5 * normal_lpdf(y | 0, s);",
        "y ~ normal(mu, s); y ~ cauchy(mu, s);",
        "for (i in 1:2) y ~ normal(mu, s);",
        "abs(x) ~ normal(mu, s);",
        "square(x) ~ exponential(s);",
        "floor(y) ~ normal(mu, s);",
        "for (n in 1:N) fmin(y[n], 1.5) ~ normal(mu, s);",
        "for (n in 1:N) (x[n] > 0 ? x[n] : -x[n]) ~ normal(mu, s);",
        "for (n in 1:N) (k[n] > 1) ~ bernoulli(p);",
        "for (n in 1:N) k[n] %/% 2 ~ poisson(s);",
        "y ~ normal(mu * y, s);",
        "for (n in 1:N) if (x[n] > 0) x[n] ~ normal(mu, s); else x[n] ~ normal(mu, 2 * s);",
        "for (n in 1:N) target += log_sum_exp(normal_lpdf(y[n] | mu, s), normal_lpdf(y[n] | 0, s));",
        "for (n in 1:N) target += log_mix(p, 2 * normal_lpdf(y[n] | mu, s), normal_lpdf(y[n] | 0, s));",
        "for (n in 1:N) target += normal_lpdf(y[n] | mu, s) - normal_lccdf(0 | mu, 2 * s);",
        "for (n in 1:N) target += normal_lpdf(y[n] | mu, s) - p * y[n];",
        "for (n in 1:N) if (k[n] == 0) target += log(p); else target += log1m(p) + poisson_lpmf(k[n] | s);",
        "for (n in 1:N) if (h[n] == 0) target += log(0.3); else { target += log(0.7); h[n] ~ lognormal(mu, s); }",
        "for (n in 1:N) target += log_mix(p, normal_lupdf(y[n] | mu, s), normal_lupdf(y[n] | 0, 2));",
        "y ~ normal(p * (x * x') * y, s);",
        "y ~ normal(0, s); target += N * log(2);",
        "for (n in 1:N) target += log_mix(u[n], normal_lpdf(u[n] | mu, s), normal_lpdf(u[n] | 0, s));",
        "k ~ multinomial(softmax(mu * x));",
    ],
)
def test_unknown_density_is_refused(model_block):
    with pytest.raises(UnknownDensityError):
        create_density(model_block)


def test_hand_written_density_function_is_refused():
    functions = "real custom_lpdf(real w, real m, real s) { return -abs(w - m) / s - log(s); }"
    with pytest.raises(UnknownDensityError, match="`y`"):
        create_density("for (n in 1:N) y[n] ~ custom(mu, s);", functions)


def test_paired_outcomes_get_their_joint_density():
    density = create_density("log(y) ~ normal(mu, s); k ~ poisson(s * y);")
    expected = LOGNORMAL.logpdf(Y) + stats.poisson.logpmf(K, S * Y)
    assert density.outcomes == ("y", "k")
    np.testing.assert_allclose(density.evaluate(POINTS), expected)


def test_censored_count_gives_one_column_for_each_case():
    code = """data { int N; vector[N] y; int M; real U; } parameters { real mu; real<lower=0> s; }
              model { y ~ normal(mu, s); target += M * normal_lccdf(U | mu, s); }"""
    density = create_pointwise_density(bbstan.Model(code, {"y": Y, "M": 3, "U": 4}), POINTS[:, :2])
    expected = np.hstack([NORMAL.logpdf(Y), np.tile(NORMAL.logsf(4), 3)])
    np.testing.assert_allclose(density.evaluate(POINTS[:, :2]), expected)


@pytest.mark.parametrize(
    "names",
    [
        """log2 log10 log1p log1m exp exp2 expm1 sqrt cbrt inv_sqrt inv inv_logit log_inv_logit log1m_inv_logit
        log1p_exp inv_cloglog Phi inv_Phi sinh asinh tanh atanh asin acos atan""",
        "square square",
        "inv_square inv_square",
    ],
    ids=["monotone", "square", "inv_square"],
)
def test_jacobian_matches_stan_autodiff(names):
    elements = ", ".join(f"{name}(u[{row}])" for row, name in enumerate(names.split(), start=1))
    values = np.linspace(0.2, 0.8, len(names.split()))
    declaration = f"vector[{len(values)}] u;"
    slope_code = f"parameters {{ {declaration} }} model {{ target += sum([{elements}]); }}"
    slopes = bbstan.Model(slope_code, engine="embedded").log_density_gradient(values)[1]
    branches = " ".join(
        f"if (n == {row}) z[n] = {name}(u[n]);" for row, name in enumerate(names.split(), start=1)
    )
    code = f"""data {{ {declaration} }}
        transformed data {{ vector[rows(u)] z; for (n in 1:rows(u)) {{ {branches} }} }}
        parameters {{ real s; }} model {{ z ~ uniform(-1e3 - exp(s), 1e3); }}"""
    density = create_pointwise_density(bbstan.Model(code, {"u": values}, "embedded"), POINTS[:, 1:2])
    np.testing.assert_allclose(
        density.evaluate(POINTS[:, 1:2]), np.log(np.abs(slopes) / (2e3 + S)), rtol=1e-9
    )


CLOSED_FORM_CASES = {
    "normal": ("y", "mu + x, s", stats.norm.logpdf(Y, MU + X, S)),
    "lognormal": ("y", "mu + x, s", stats.lognorm.logpdf(Y, S, scale=np.exp(MU + X))),
    "student_t": ("y", "4, mu + x, s", stats.t.logpdf(Y, 4, MU + X, S)),
    "cauchy": ("y", "mu + x, s", stats.cauchy.logpdf(Y, MU + X, S)),
    "gamma": ("y", "s, p", stats.gamma.logpdf(Y, S, scale=1 / P)),
    "beta": ("u", "s, p", stats.beta.logpdf(U, S, P)),
    "bernoulli_logit": ("c", "mu + x", stats.bernoulli.logpmf(CENSORED, special.expit(MU + X))),
    "binomial_logit": ("k", "30, mu + x", stats.binom.logpmf(K, 30, special.expit(MU + X))),
    "binomial_logit_glm": (
        "k",
        "30, rep_matrix(x, 1), mu, [1.0]'",
        stats.binom.logpmf(K, 30, special.expit(MU + X)),
    ),
    "poisson_log": ("k", "mu + x", stats.poisson.logpmf(K, np.exp(MU + X))),
    "poisson_log_glm": ("k", "rep_matrix(x, 1), mu, [1.0]'", stats.poisson.logpmf(K, np.exp(MU + X))),
    "categorical": ("g", "[p / 2, p / 2, 1 - p]'", np.log(np.where(CATEGORY < 3, P / 2, 1 - P))),
    "categorical_logit": ("g", "[0, 0, mu]'", MU * (CATEGORY == 3) - np.log(2 + np.exp(MU))),
    "multi_normal": ("v", "[mu, mu]', s^2 * identity_matrix(2)", sum(map(NORMAL.logpdf, PAIRS.T))),
    "multi_normal_cholesky": ("v", "[mu, mu]', s * identity_matrix(2)", sum(map(NORMAL.logpdf, PAIRS.T))),
}


def test_every_closed_form_has_a_case():
    assert {family for family, _ in _CLOSED_FORMS} <= set(CLOSED_FORM_CASES)


@pytest.mark.parametrize("family", CLOSED_FORM_CASES)
def test_closed_form_keeps_its_constants_after_tilde(family):
    outcome, arguments, expected = CLOSED_FORM_CASES[family]
    np.testing.assert_allclose(
        create_density(f"{outcome} ~ {family}({arguments});").evaluate(POINTS), expected
    )


@pytest.mark.parametrize(
    ("model_block", "functions"),
    [
        ("for (n in 1:N) k[n] ~ poisson_log(mu + x[n]);", ""),
        ("target += poisson_log_lupmf(k | mu + x);", ""),
        (
            "k ~ custom(mu + x);",
            "real custom_lpmf(array[] int w, vector e) { return poisson_log_lupmf(w | e); }",
        ),
        ("add_lp(k, mu + x);", "void add_lp(array[] int w, vector e) { w ~ poisson_log(e); }"),
    ],
)
def test_poisson_log_keeps_its_constant_in_every_spelling(model_block, functions):
    expected = stats.poisson.logpmf(K, np.exp(MU + X))
    np.testing.assert_allclose(create_density(model_block, functions).evaluate(POINTS), expected)
