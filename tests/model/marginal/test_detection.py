"""Which parameters are detected as group effects, and which programs are rejected."""

import numpy as np
import pytest

import bbstan
from bbstan.errors import ArgumentError, UnsupportedModelError
from bbstan.model.marginal.effects import build_marginal_model, find_group_effects
from bbstan.model.marginal.errors import NoIndependentGroupsError, NotIntegrableError
from bbstan.model.weighted.options import ObservationOptions

N, J, K = 240, 40, 6


def build_model(parameters, statements, derived="", **data_overrides):
    rng = np.random.default_rng(1)
    g, h, x = np.repeat(np.arange(J), N // J), np.tile(np.arange(K), N // K), rng.normal(size=N)
    mean = rng.normal(size=J)[g] + 0.5 * x
    data = {
        **{"N": N, "J": J, "K": K, "g": g + 1, "h": h + 1, "x": x, "X": rng.normal(size=(N, K))},
        **{
            "y": mean + rng.normal(size=N),
            "hit": (mean + rng.logistic(size=N) > 0).astype(int),
            **data_overrides,
        },
    }
    text = f"""
    data {{ int N; int J; int K; array[N] int g; array[N] int h; vector[N] x; matrix[N, K] X; vector[N] y;
           array[N] int hit; }}
    transformed data {{ array[N] int kind; for (n in 1:N) kind[n] = 1 + hit[n] + (x[n] > 0); }}
    parameters {{ {parameters} }}
    transformed parameters {{ {derived} }}
    model {{ {statements} }}
    """
    return bbstan.Model(text, data, "embedded")


SCALES = "real<lower=0> sigma; real<lower=0> tau;"

MIXTURE = "simplex[3] w; vector[3] mu; vector<lower=0>[3] s;"
MIXTURE_PRIORS = "mu ~ std_normal(); s ~ lognormal(0, 1);"

NO_EFFECTS = {
    "a mixture of probabilities": (
        MIXTURE,
        MIXTURE_PRIORS
        + "for (n in 1:N) { vector[3] p; for (k in 1:3) p[k] = exp(normal_lpdf(y[n] | mu[k], s[k])); "
        "target += log(dot_product(w, p)); }",
    ),
    "a mixture as arithmetic": (
        MIXTURE,
        MIXTURE_PRIORS + "vector[N] p = rep_vector(0, N); "
        "for (k in 1:3) p += w[k] / s[k] * exp(-0.5 * square((y - mu[k]) / s[k])); target += log(p);",
    ),
    "a regression": ("vector[K] b; real<lower=0> sigma;", "b ~ normal(0, 1); y ~ normal(X * b, sigma);"),
    "a conjugate prior": (
        "vector[K] b; real<lower=0> sigma;",
        "b ~ normal(0, 5 * sigma); y ~ normal(X * b, sigma);",
    ),
    "slopes in units of sigma": (
        "vector[K] b; real<lower=0> sigma;",
        "b ~ std_normal(); y ~ normal(X * (b * sigma), sigma);",
    ),
    "a likelihood as arithmetic": (
        "vector[K] b; real<lower=0> sigma;",
        "b ~ std_normal(); target += -0.5 * square((y - X * b) / sigma) - log(sigma);",
    ),
    "a mean times a precision": (
        "vector[K] b; real<lower=0> phi;",
        "b ~ std_normal(); inv_logit(y) ~ beta(inv_logit(X * b) * phi, inv_logit(-X * b) * phi);",
    ),
    "a baseline rate": (
        "real<lower=0> rate; vector[2] b;",
        "b ~ std_normal(); hit ~ poisson(rate * exp((X[:, 1:2] + 2000) * b / 1000));",
    ),
    "a prior on the centred intercept": (
        "real a; vector[K] b; real<lower=0> sigma;",
        "b ~ std_normal(); a + X[1] * b ~ normal(0, 5); y ~ normal(a + X * b, sigma);",
    ),
    "conjugate priors for several levels": (
        "vector[K] a; vector<lower=0>[K] s;",
        "a ~ normal(0, 10 * s); y ~ normal(a[h], s[h]);",
    ),
    "a table of probabilities": (
        "simplex[K] p; array[K] simplex[3] q;",
        "for (k in 1:K) q[k] ~ dirichlet(rep_vector(1, 3)); "
        "for (n in 1:N) target += log(dot_product(p, to_vector(q[:, kind[n]])));",
    ),
    "a wide prior": ("vector[J] a; real<lower=0> sigma;", "a ~ normal(0, 10); y ~ normal(a[g], sigma);"),
    "a flat prior": ("vector[J] a; real<lower=0> sigma;", "y ~ normal(a[g], sigma);"),
    "a few levels": ("vector[K] a; real b;", "a ~ normal(0, 1.5); hit ~ bernoulli_logit(a[h] + b * x);"),
    "a nonlinear curve": (
        "vector[K] a; real b; real<lower=0> sigma;",
        "a ~ normal(0, 5); y ~ normal(a[h] .* exp(b * x), sigma);",
    ),
    "a spread for each level": (
        "real mu; vector<lower=0>[K] s;",
        "s ~ exponential(1); y ~ normal(mu, s[h]);",
    ),
    "slopes of which some are given": (
        "vector[2] free; real<lower=0> sigma;",
        "free ~ std_normal(); y ~ normal(X * append_row(x[1:K - 2], free), sigma);",
    ),
}

EFFECTS = {
    "abilities of fixed scale": (
        "vector[J] theta; vector[K] b;",
        "theta ~ std_normal(); b ~ normal(0, 5); hit ~ bernoulli_logit(theta[g] - b[h]);",
        ("theta",),
    ),
    "abilities times discriminations": (
        "vector<lower=0>[K] a; vector[J] theta; vector[K] b;",
        "a ~ lognormal(0, 1); theta ~ std_normal(); b ~ normal(0, 5); "
        "hit ~ bernoulli_logit(a[h] .* (theta[g] - b[h]));",
        ("theta",),
    ),
    "bounds as the only density": (
        f"{SCALES} vector<lower=-1, upper=1>[J] z;",
        "y ~ normal(tau * z[g], sigma);",
        ("z",),
    ),
    "a learned mean": ("real mu; vector[J] a;", "a ~ normal(mu, 1); y ~ normal(a[g], 1);", ("a",)),
    "two that share a scale": (
        f"{SCALES} vector[J] z; vector[J] v;",
        "z ~ std_normal(); v ~ std_normal(); y ~ normal(tau * z[g] + tau * v[g] .* x, sigma);",
        ("z", "v"),
    ),
    "a fixed prior within the groups": (
        f"{SCALES} vector[J] a; vector[J] b;",
        "a ~ normal(0, 10); b ~ normal(0, tau); y ~ normal(a[g] + b[g] .* x, sigma);",
        ("a", "b"),
    ),
    "fixed levels across the groups": (
        f"{SCALES} vector[J] a; vector[K] b;",
        "a ~ normal(0, tau); b ~ normal(0, 1); y ~ normal(a[g] + b[h], sigma);",
        ("a",),
    ),
    "a vector in each iteration of a loop": (
        f"{SCALES} array[J] vector[2] u;",
        "for (j in 1:J) u[j] ~ normal(0, tau); for (n in 1:N) y[n] ~ normal(u[g[n], 1] + u[g[n], 2] * x[n], sigma);",
        ("u",),
    ),
    "ragged vectors in a loop": (
        f"{SCALES} vector[J] a; vector[N] u;",
        "a ~ normal(0, tau); for (j in 1:J) u[K * j - K + 1:K * j] ~ normal(a[j], 1); y ~ normal(u, sigma);",
        ("a", "u"),
    ),
    "a covariance matrix from sds and a correlation": (
        "real<lower=0> sigma; vector<lower=0>[2] s; real<lower=-1, upper=1> r; array[J] vector[2] u;",
        "s ~ cauchy(0, 2); u ~ multi_normal([0, 0], [[s[1]^2, s[1] * s[2] * r], [s[1] * s[2] * r, s[2]^2]]); "
        "for (n in 1:N) y[n] ~ normal(u[g[n], 1] + u[g[n], 2] * x[n], sigma);",
        ("u",),
    ),
    "a simplex for each group": (
        "vector<lower=0>[3] alpha; array[J] simplex[3] p;",
        "alpha ~ exponential(1); for (j in 1:J) p[j] ~ dirichlet(alpha); "
        "for (n in 1:N) kind[n] ~ categorical(p[g[n]]);",
        ("p",),
    ),
}

NO_GROUPS = {
    "crossed": (
        f"{SCALES} real<lower=0> rho; vector[J] a; vector[K] b;",
        "a ~ normal(0, tau); b ~ normal(0, rho); y ~ normal(a[g] + b[h], sigma);",
    ),
    "crossed, with shares of one variance": (
        f"{SCALES} simplex[8] share; vector[J] a; vector[K] b;",
        "a ~ std_normal(); b ~ std_normal(); vector[8] s = tau * sqrt(share); "
        "y ~ normal(s[1] * a[g] + s[2] * b[h] + s[3] * x, sigma);",
    ),
    "a ridge": (f"{SCALES} vector[K] b;", "b ~ normal(0, tau); y ~ normal(X * b, sigma);"),
    "a spline": (f"{SCALES} vector[K] z;", "z ~ std_normal(); y ~ normal(X * (tau * z), sigma);"),
    "a random walk": (
        f"{SCALES} vector[N] level;",
        "level[2:] ~ normal(level[:N - 1], tau); y ~ normal(level, sigma);",
    ),
    "a random walk whose scales are one vector": (
        "vector<lower=0>[2] s; vector[N] level;",
        "level[2:] ~ normal(level[:N - 1], s[1]); y ~ normal(level, s[2]);",
    ),
    "a latent Gaussian process": (
        f"{SCALES} vector[J] z;",
        "matrix[J, J] C = add_diag(gp_exp_quad_cov(linspaced_array(J, 0, 4), tau, 1.0), 1e-9); "
        "z ~ std_normal(); y ~ normal((cholesky_decompose(C) * z)[g], sigma);",
    ),
    "a sum to zero": (f"{SCALES} sum_to_zero_vector[J] a;", "a ~ normal(0, tau); y ~ normal(a[g], sigma);"),
    "a soft sum to zero": (
        f"{SCALES} vector[J] a;",
        "a ~ normal(0, tau); sum(a) ~ normal(0, 0.01); y ~ normal(a[g], sigma);",
    ),
    "several memberships": (
        f"{SCALES} vector[J] a;",
        "a ~ normal(0, tau); y ~ normal(a[g] + a[reverse(g)] + a[h], sigma);",
    ),
}


@pytest.mark.parametrize("name", NO_EFFECTS)
def test_coefficients_are_not_effects(name):
    assert build_marginal_model(build_model(*NO_EFFECTS[name])) is None


@pytest.mark.parametrize("name", EFFECTS)
def test_effects_are_detected(name):
    *program, effects = EFFECTS[name]
    marginal = build_marginal_model(build_model(*program))
    assert (marginal.effects, marginal.group_count) == (effects, J)


@pytest.mark.parametrize("name", NO_GROUPS)
def test_effects_without_independent_groups_are_rejected(name):
    model = build_model(*NO_GROUPS[name])
    with pytest.raises(NoIndependentGroupsError, match=r"Use `jackknife`") as error:
        bbstan.bootstrap(model, 10, seed=1)
    assert set(error.value.effects) == set(find_group_effects(model))


def test_effects_option_overrides_detection():
    crossed = build_model(*NO_GROUPS["crossed"])
    assert build_marginal_model(crossed, ObservationOptions(effects=["a"])).effects == ("a",)
    parameters, statements = NO_GROUPS["a spline"]
    spline = build_model(parameters, f"tau ~ lognormal(0, 0.1); {statements}")
    assert "Weighted 240 observations" in bbstan.bootstrap(spline, 5, seed=1, effects=[]).weighted
    wide_prior_fit = bbstan.bootstrap(build_model(*NO_EFFECTS["a wide prior"]), 5, seed=1, effects="a")
    assert "Integrated out a" in wide_prior_fit.weighted
    with pytest.raises(ArgumentError, match="`u`"):
        bbstan.bootstrap(crossed, effects=["u"])


def test_row_that_reads_no_effect_is_assigned_by_its_index():
    model = build_model(
        f"{SCALES} vector[J] b;", "b ~ normal(0, tau); y ~ normal(b[g] .* x, sigma);", x=np.arange(N) % 7 // 6
    )
    assert build_marginal_model(model).group_of_row.tolist() == np.repeat(np.arange(J), N // J).tolist()


def test_group_without_rows_has_a_weight():
    g = np.repeat(np.arange(J), N // J) + 1
    model = build_model(*EFFECTS["two that share a scale"][:2], g=np.where(g == 3, 4, g))
    marginal = build_marginal_model(model)
    assert marginal.group_count == J
    points = np.array([[0.0, 0.0], [0.3, -0.5]])
    assert np.ptp(marginal.build_marginal_density().compute_log_likelihoods(points, np.ones(J))[:, 2]) < 1e-10


def test_too_many_latent_variables_are_rejected():
    model = build_model(
        "real mu; matrix[J, 2 * K] z;",
        "to_vector(z) ~ std_normal(); hit ~ bernoulli_logit(mu + rows_dot_product(z[g], append_col(X, square(X))));",
    )
    with pytest.raises(NotIntegrableError, match="12 effects that are not Gaussian"):
        bbstan.bootstrap(model)


def test_too_many_effects_for_quadrature_are_rejected():
    model = build_model(
        "real<lower=0> tau; matrix[J, K] z; matrix[J, K] v;",
        "to_vector(z) ~ normal(0, tau); to_vector(v) ~ normal(0, tau); "
        "hit ~ bernoulli_logit(rows_dot_product(z[g], X) + rows_dot_product(v[g], square(X)));",
    )
    with pytest.raises(NotIntegrableError, match="12 effects that are not Gaussian"):
        bbstan.bootstrap(model)


def test_effects_that_underflow_near_zero_are_grouped():
    model = build_model(
        f"{SCALES} real mu; vector[J] a; vector[J] rate;",
        "a ~ normal(0, tau); for (j in 1:J) rate[j] ~ normal(mu, tau); "
        "y ~ normal(a[g] .* (1 - exp(-exp(rate[g]) .* x)), sigma);",
        x=np.linspace(200, 2000, N),
    )
    assert build_marginal_model(model).group_count == J


@pytest.mark.parametrize(("shared", "groups", "depth"), [("0", 60, 1), ("a[j]", 10, 2)])
def test_table_with_an_effect_per_cell_is_split_by_element(shared, groups, depth):
    text = f"""
    data {{ array[10, 6] int k; }}
    parameters {{ real<lower=0> tau; vector[10] a; array[10] vector[6] u; }}
    model {{ a ~ normal(0, {"tau" if depth > 1 else 1});
             for (j in 1:10) {{ u[j] ~ normal(0, tau); k[j] ~ poisson_log({shared} + u[j]); }} }}
    """
    marginal = build_marginal_model(bbstan.Model(text, {"k": np.arange(60).reshape(10, 6) % 7}))
    assert (marginal.group_count, marginal.integral.joint_density.tree.depth) == (groups, depth)
    assert depth == 1 or marginal.group_of_row.tolist() == list(range(10))


def test_grouped_program_that_differs_at_unit_weights_is_rejected(monkeypatch):
    program = f"{SCALES} vector<lower=0>[J] a;", "a ~ lognormal(0, tau); y ~ normal(a[g], sigma);"
    assert build_marginal_model(build_model(*program)).effects == ("a",)
    monkeypatch.setattr("bbstan.transforms.grouping.program.has_jacobian", lambda type_spec: False)
    with pytest.raises(UnsupportedModelError, match="does not match the original"):
        build_marginal_model(build_model(*program))
