"""Which statements are priors, and their values."""

import numpy as np
import pytest
from scipy import stats

import bbstan
from bbstan.errors import ArgumentError
from bbstan.model.priors import create_prior_density
from bbstan.model.weighted.options import ObservationOptions

RNG = np.random.default_rng(0)
DATA = {"y": RNG.normal(size=60), "x": RNG.normal(size=60), "g": np.arange(60) % 6 + 1, "J": 6}
HEADER = "data { int N; int J; vector[N] x; vector[N] y; array[N] int g; }\n"


def create_density(code, options=None, data=DATA):
    model = bbstan.Model(code, data)
    points = np.random.default_rng(1).normal(size=(8, model.dims))
    return model, points, create_prior_density(model, points, options, is_normalized=True)


def list_lines(statements):
    return [int(statement.location.removeprefix("line ")) for statement in statements]


def test_accumulated_priors_are_named_by_their_lines():
    code = """parameters { real a; real<lower=0> sigma; }
    transformed parameters {
      real lprior = 0;
      lprior += normal_lpdf(a | 1, 2);
      lprior += student_t_lpdf(sigma | 3, 0, 2.5)
        - 1 * student_t_lccdf(0 | 3, 0, 2.5);
    }
    model { target += normal_lpdf(y | a, sigma); target += lprior; }"""
    model, points, density = create_density(HEADER + code)
    a, sigma = model.bijector.forward(points).T
    log_priors, log_remainders = density.evaluate(points)
    assert list_lines(density.priors) == [5, 6] and density.accumulators == {"lprior"}
    assert log_priors[:, 0] == pytest.approx(stats.norm.logpdf(a, 1, 2))
    assert log_priors[:, 1] == pytest.approx(stats.t.logpdf(sigma, 3, 0, 2.5) + np.log(2))
    log_likelihoods = stats.norm.logpdf(DATA["y"][:, None], a, sigma).sum(axis=0)
    assert np.ptp(model.log_density(points) - log_remainders - log_likelihoods) < 1e-8


@pytest.mark.parametrize(
    "functions, statements",
    [
        ("", "target += normal_lpdf(a | 1, 2) + normal_lpdf(y | a, sigma);"),
        (
            "",
            "real lp = normal_lpdf(a | 1, 2); for (n in 1:N) lp += normal_lpdf(y[n] | a, sigma); target += lp;",
        ),
        ("", "a ~ normal(1, 2); target += -N * log(sigma) - 0.5 * dot_self(y - a) / sigma^2;"),
        ("", "a ~ normal(1, 2); y ~ multi_normal(rep_vector(a, N), diag_matrix(rep_vector(sigma^2, N)));"),
        (
            "void add_lp(vector y, real a, real s) { a ~ normal(1, 2); y ~ normal(a, s); }",
            "add_lp(y, a, sigma);",
        ),
        ("real wide_lpdf(real a) { return normal_lupdf(a | 1, 2); }", "a ~ wide(); y ~ normal(a, sigma);"),
    ],
)
def test_prior_and_likelihood_are_separated_however_they_are_written(functions, statements):
    code = f"""functions {{ {functions} }} {HEADER} parameters {{ real a; real<lower=0> sigma; }}
               model {{ {statements} }}"""
    model, points, density = create_density(code)
    a, sigma = model.bijector.forward(points).T
    log_priors, log_remainders = density.evaluate(points)
    assert log_priors.sum(axis=1) == pytest.approx(stats.norm.logpdf(a, 1, 2))
    log_likelihoods = stats.norm.logpdf(DATA["y"][:, None], a, sigma).sum(axis=0)
    assert np.ptp(model.log_density(points) - log_remainders - log_likelihoods) < 1e-6
    assert density.flat_parameters == ["sigma"]


def test_prior_reads_transformed_data_with_the_same_random_numbers():
    code = """transformed data { real unused = normal_rng(0, 1); real m = normal_rng(mean(y), 1); }
              parameters { real a; } transformed parameters { real offset_a = a - m; }
              model { offset_a ~ normal(0, 1); y ~ normal(a, 1); }"""
    model, points, density = create_density(HEADER + code)
    expected = stats.norm.logpdf(model.compute_outputs(points, 1).values[:, 1])
    assert density.evaluate(points)[0][:, 0] == pytest.approx(expected)


@pytest.mark.parametrize(
    "effect_density, predictor, effect_lines",
    [
        ("u ~ normal(0, tau);", "u[g]", [4]),
        ("u ~ std_normal();", "tau * u[g]", [4]),
        ("u ~ normal(tau, 1);", "u[g]", [4]),
        ("target += -0.5 * dot_self(u) / tau^2;\ntarget += -J * log(tau);", "u[g]", [4, 5]),
        ("u ~ normal(0, 10 * sigma);", "u[g] + tau * x", []),
        ("u ~ normal(0, 1);", "tau * exp(u[g] .* x)", []),
    ],
)
def test_density_of_group_effects_is_not_a_prior(effect_density, predictor, effect_lines):
    code = f"""parameters {{ real<lower=0> sigma; real<lower=0> tau; vector[J] u; }}
    model {{ tau ~ exponential(1);
      {effect_density}
      y ~ normal({predictor}, sigma); }}"""
    density = create_density(HEADER + code)[2]
    assert list_lines(density.effect_densities) == effect_lines
    assert list_lines(density.priors) == ([3] if effect_lines else [3, 4])


@pytest.mark.parametrize(
    "location, scale, is_latent", [(0, 1, True), (0, 10, False), (0, 0.1, False), (5, 1, False)]
)
def test_fixed_density_is_latent_only_if_the_groups_follow_it(location, scale, is_latent):
    code = f"parameters {{ vector[J] u; }} model {{ u ~ normal({location}, {scale}); y ~ normal(u[g], 1); }}"
    density = create_density(HEADER + code, data=DATA | {"g": np.arange(60) % 30 + 1, "J": 30})[2]
    assert (len(density.effect_densities), len(density.priors)) == (is_latent, not is_latent)


def test_effects_option_overrides_the_detection():
    code = (
        HEADER
        + "parameters { real<lower=0> tau; vector[J] u; } model { u ~ normal(0, tau); y ~ normal(u[g], 1); }"
    )
    assert [prior.parameters for prior in create_density(code, ObservationOptions(effects=[]))[2].priors] == [
        ("u",)
    ]
    with pytest.raises(ArgumentError, match="effects names `v`"):
        create_density(code, ObservationOptions(effects=["v"]))
