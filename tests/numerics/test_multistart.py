from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bbstan
from bbstan.numerics.optimization import NoModeError, diagnosis, run_multistart, search_modes

REGRESSION = """data { int N; int K; matrix[N, K] X; vector[N] y; }
                parameters { vector[K] b; real<lower=0> sigma; } model { y ~ normal(X * b, sigma); }"""


@settings(derandomize=True, database=None, max_examples=25, deadline=None)
@given(st.integers(0, 10**6), st.sampled_from([2, 5, 60]), st.floats(-4, 6), st.floats(0, 3.3))
def test_least_squares_mode_at_any_scale_and_conditioning(seed, columns, log_units, log_offset):
    rng, rows = np.random.default_rng(seed), 200
    x = (10**log_offset + rng.normal(size=(rows, columns))) * 10 ** rng.uniform(-3, 3, columns)
    x[:, 0] = 1
    y = 10**log_units * (x[:, 1] / x[:, 1].std() + rng.normal(size=rows))
    units = np.linalg.norm(x, axis=0)
    pseudo_inverse = np.linalg.pinv(x / units) / units[:, None]
    b = pseudo_inverse @ y
    sigma = np.sqrt(np.square(y - x @ b).sum() / (rows - 1))
    sds = np.append(sigma * np.linalg.norm(pseudo_inverse, axis=1), 1 / np.sqrt(2 * (rows - 1)))

    search = bbstan.Model(REGRESSION, {"X": x, "y": y}).mode_search
    assert len(search.modes) == 1
    assert np.abs((search.get_highest_mode().point - np.append(b, np.log(sigma))) / sds).max() < 1e-3
    np.testing.assert_allclose(search.get_highest_mode().sds, sds, rtol=1e-2)


def test_laplace_masses_of_two_modes():
    code = "parameters { real a; }"
    code += "model { target += log_mix(0.3, normal_lpdf(a | -1, 0.2), normal_lpdf(a | 1, 0.05)); }"
    low, high = sorted(bbstan.Model(code).mode_search.modes, key=lambda mode: mode.point[0])
    assert np.exp(low.log_mass - high.log_mass) == pytest.approx(3 / 7, rel=1e-3)


def make_periodic_target():
    """The modes are at the multiples of 2 pi."""
    return bbstan.Model("parameters { real a; } model { target += 5 * cos(a); }").target


def test_schedule_reads_the_results_of_earlier_batches():
    def generate_starts(search):
        yield np.array([[0.3], [-0.4]])
        while len(search.modes) < 4:
            yield search.modes[-1].point[None] + 6

    search = run_multistart(make_periodic_target(), generate_starts)
    np.testing.assert_allclose([mode.point[0] for mode in search.modes], 2 * np.pi * np.arange(4), atol=1e-5)
    assert search.start_count == 5
    assert [len(points) for points in search.end_point_batches] == [2, 1, 1, 1]


def test_continuing_a_copy_leaves_the_original_unchanged():
    target = make_periodic_target()
    original = search_modes(target, np.array([[0.3]]))
    continued = search_modes(target, np.array([[0.1], [6.0]]), original.copy_state())
    assert (len(continued.modes), continued.start_count) == (2, 3)
    assert (len(original.modes), original.start_count, len(original.end_points)) == (1, 1, 1)


def test_call_budget_applies_only_until_the_first_mode():
    periodic, calls = make_periodic_target(), []
    target = replace(periodic, log_density=lambda points: calls.append(1) or periodic.log_density(points))
    batches = [np.array([[0.3 + 2 * np.pi * index]]) for index in range(20)]
    exhausted = run_multistart(target, lambda _: batches, call_budget=3)
    assert len(calls) == 3
    with pytest.raises(NoModeError):
        exhausted.get_highest_mode()
    assert len(run_multistart(target, lambda _: batches, call_budget=50).modes) == 20
    assert len(calls) > 100


@pytest.mark.parametrize(
    ("parameters", "model", "error", "names"),
    [
        (
            "real a; real b; real c;",
            "[1, 2] ~ normal(a + 1000 * b, 1); c ~ std_normal();",
            diagnosis.FlatRidgeError,
            " a and b,",
        ),
        ("real a; real b;", "[3, 4] ~ normal(a * b, 1);", diagnosis.FlatRidgeError, " a and b,"),
        ("real a; real unused;", "a ~ std_normal();", diagnosis.FlatRidgeError, " unused,"),
        (
            "real a; real b;",
            "{0, 0, 1, 1} ~ bernoulli_logit(a + b * [1, 2, 3, 4]');",
            diagnosis.DivergentParameterError,
            ": a and b ",
        ),
        (
            "real a; real b;",
            "{0, 1, 1, 1} ~ bernoulli_logit(a + b * [0, 0, 1, 1]');",
            diagnosis.DivergentParameterError,
            ": b ",
        ),
        ("real a;", "target += a;", diagnosis.DivergentParameterError, ": a "),
        (
            "real m; real<lower=0> s;",
            "[2, 2, 2] ~ normal(m, s);",
            diagnosis.UnboundedDensityError,
            " s goes to 0",
        ),
        (
            "real a; real b;",
            "a ~ double_exponential(0.3, 1); b ~ normal(a, 1);",
            diagnosis.NonsmoothOptimumError,
            "in a,",
        ),
        ("real a;", "a ~ uniform(-1, 1); 3 ~ normal(a, 1);", diagnosis.SupportBoundaryError, r"in a\."),
    ],
)
def test_failure_has_the_type_of_its_cause_and_names_the_parameters(parameters, model, error, names):
    with pytest.raises(error, match=names):
        bbstan.Model(f"parameters {{ {parameters} }} model {{ {model} }}").mode_search.get_highest_mode()


def test_centred_hierarchy_with_well_measured_groups_has_a_mode():
    rng = np.random.default_rng(1)
    y = rng.normal(rng.normal(250, 15, (30, 1)), 5, (30, 6))
    code = """data { array[30] vector[6] y; } parameters { vector[30] a; real mu; real<lower=0> tau; real<lower=0> s; }
              model { a ~ normal(mu, tau); for (j in 1:30) y[j] ~ normal(a[j], s); }"""
    point = bbstan.Model(code, {"y": y}).mode_search.get_highest_mode().point
    assert np.exp(point[-2]) == pytest.approx(y.mean(axis=1).std(), rel=0.05)
