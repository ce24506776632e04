from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from bbstan import BBStanError, Bijector, Model
from bbstan.errors import ArgumentError

# Each declaration, and the values that are free: a density is stated on those alone.
FREE = {
    "real x;": "x",
    "real<lower=-2> x;": "x",
    "real<upper=3> x;": "x",
    "real<lower=-1, upper=4> x;": "x",
    "real<offset=5, multiplier=3> x;": "x",
    "real a; real<lower=a, upper=a + exp(a)> b;": "a b",
    "array[2] vector<lower=0>[2] x;": "x[1,1] x[1,2] x[2,1] x[2,2]",
    "matrix<lower=0, upper=2>[2, 2] x;": "x[1,1] x[1,2] x[2,1] x[2,2]",
    "ordered[3] x;": "x[1] x[2] x[3]",
    "positive_ordered[3] x;": "x[1] x[2] x[3]",
    "simplex[4] x;": "x[1] x[2] x[3]",
    "corr_matrix[3] x;": "x[2,1] x[3,1] x[3,2]",
    "cholesky_factor_corr[3] x;": "x[2,1] x[3,1] x[3,2]",
    "cov_matrix[2] x;": "x[1,1] x[2,1] x[2,2]",
    "cholesky_factor_cov[3, 2] x;": "x[1,1] x[2,1] x[3,1] x[2,2] x[3,2]",
    "array[2] simplex[3] x; real<lower=0> s;": "x[1,1] x[1,2] x[2,1] x[2,2] s",
}
get_bijector = cache(Bijector)
quick = settings(derandomize=True, database=None, max_examples=15, deadline=None)
coordinates = st.lists(st.floats(-2.5, 2.5), min_size=6, max_size=6)


def compute_finite_differences(function, point, step=1e-6):
    """Return central differences. Row i is the derivative in coordinate i."""
    steps = step * np.eye(len(point))
    return (function(point + steps) - function(point - steps)) / (2 * step)


@pytest.mark.parametrize("declarations", [*FREE, "sum_to_zero_vector[4] x;"])
@quick
@given(coordinates)
def test_round_trip(declarations, numbers):
    bijector = get_bijector(declarations)
    point = np.array(numbers[: bijector.dims])
    values = bijector.forward(point)
    np.testing.assert_allclose(bijector.inverse(values), point, atol=1e-7)
    np.testing.assert_allclose(bijector.inverse(bijector.variables(values)), point, atol=1e-7)


@pytest.mark.parametrize("declarations", FREE)
@quick
@given(coordinates)
def test_log_jacobian_matches_finite_differences(declarations, numbers):
    bijector = get_bijector(declarations)
    point = np.array(numbers[: bijector.dims])
    free = [bijector.names.index(name) for name in FREE[declarations].split()]
    expected = np.linalg.slogdet(compute_finite_differences(bijector.forward, point)[:, free])[1]
    assert bijector.log_jacobian(point) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("declarations", FREE)
def test_pull_back_is_the_chain_rule(declarations):
    bijector, rng = get_bijector(declarations), np.random.default_rng(0)
    point, slope = rng.normal(size=bijector.dims), rng.normal(size=len(bijector.names))
    expected = compute_finite_differences(
        lambda rows: bijector.forward(rows) @ slope + bijector.log_jacobian(rows), point
    )
    np.testing.assert_allclose(bijector.pull_back(point[None], slope[None])[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("declarations", "density"),
    [
        ("real<lower=0> x;", lambda x: stats.gamma.logpdf(x[:, 0], 3)),
        ("real<lower=2, upper=7> x;", lambda x: stats.beta.logpdf(x[:, 0], 2, 3, 2, 5)),
        ("ordered[2] x;", lambda x: stats.norm.logpdf(x).sum(axis=1) + np.log(2)),
        ("simplex[3] x;", lambda x: stats.dirichlet.logpdf(x.T, [2, 3, 4])),
        ("corr_matrix[2] x;", lambda x: np.full(len(x), -np.log(2))),
    ],
)
def test_transformed_density_integrates_to_one(declarations, density):
    bijector, axis = Bijector(declarations), np.linspace(-12, 12, 161)
    points = np.stack(np.meshgrid(*[axis] * bijector.dims), axis=-1).reshape(-1, bijector.dims)
    log_densities = density(bijector.forward(points)) + bijector.log_jacobian(points)
    assert np.exp(log_densities).sum() * 0.15**bijector.dims == pytest.approx(1, abs=1e-3)


def test_positive_scale_bijector():
    bijector = Bijector("real mu; real<lower=0> sigma;")
    np.testing.assert_allclose(bijector.forward([0.5, -1]), [0.5, np.exp(-1)])
    np.testing.assert_allclose(bijector.inverse({"mu": 2, "sigma": np.e}), [2, 1])
    assert bijector.log_jacobian([0.5, -1]) == -1
    assert bijector.names == ["mu", "sigma"]


def test_sizes_and_bounds_come_from_data():
    alone = Bijector("vector<lower=floors>[K] x;", {"K": 2, "floors": [1.0, 10.0]})
    code = """data { int K; vector[K] floors; } transformed data { vector[K] low = floors; }
              parameters { vector<lower=low>[K] x; } model { x ~ normal(0, 1); }"""
    for bijector in (alone, Model(code, {"K": 2, "floors": [1, 10]}).bijector):
        np.testing.assert_allclose(bijector.forward([0, 0]), [2, 11])
        assert bijector.log_jacobian([1, 2]) == pytest.approx(3)


def test_a_unit_vector_is_normalised_and_so_not_invertible():
    bijector = Bijector("unit_vector[2] x;")
    np.testing.assert_allclose(bijector.forward([3, 4]), [0.6, 0.8])
    assert not bijector.is_invertible


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.inverse([0, -1]), "sigma = -1 breaks the declared constraint `real<lower=0> sigma`"),
        (lambda b: b.inverse({"mu": 0}), "sigma has no value"),
        (lambda b: b.inverse({"mu": 0, "sigma": 1, "tau": 1}), "tau is not a parameter"),
        (lambda b: b.inverse({"mu": [0, 1], "sigma": 1}), "value of mu"),
        (lambda b: b.forward([1, 2, 3]), "Expected 2 numbers"),
        (lambda _: Bijector("real<lower=low> x;"), "low"),
        (lambda _: Bijector("int x;"), "(?i)int"),
        (lambda _: Bijector("real x"), "the declarations"),
        (lambda _: Bijector(3), "declarations"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(BBStanError, match=message):
        call(get_bijector("real mu; real<lower=0> sigma;"))


@pytest.mark.cmdstan
def test_declarations_that_only_cmdstan_can_run():
    bijector = Bijector("row_stochastic_matrix[2, 2] x; tuple(real<lower=0>, real) t;")
    point = np.array([0.3, -0.8, 0.5, 1.5])
    values = bijector.forward(point)
    np.testing.assert_allclose(bijector.variables(values)["x"].sum(axis=1), 1)
    np.testing.assert_allclose(values[4:], [np.exp(0.5), 1.5])
    np.testing.assert_allclose(bijector.inverse(values), point, atol=1e-9)
    np.testing.assert_allclose(bijector.inverse(bijector.variables(values)), point, atol=1e-9)
    variables = {"x": bijector.variables(values)["x"], "t": (np.exp(0.5), 1.5)}
    np.testing.assert_allclose(bijector.inverse(variables), point, atol=1e-9)
    expected = np.linalg.slogdet(compute_finite_differences(bijector.forward, point)[:, [0, 1, 4, 5]])[1]
    assert bijector.log_jacobian(point) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "declaration",
    [
        "array[2] simplex[3] p;",
        "sum_to_zero_vector[4] z;",
        "sum_to_zero_matrix[3, 2] z;",
        "array[2] cholesky_factor_corr[3] L;",
        "corr_matrix[3] R;",
        "unit_vector[3] u;",
    ],
)
def test_rounded_values_are_projected_onto_constraints(declaration):
    bijector = Bijector(f"real first; {declaration}")
    values = bijector.forward(np.random.default_rng(0).uniform(-1, 1, (5, bijector.dims)))
    np.testing.assert_allclose(bijector.forward(bijector.inverse(values.round(4))), values, atol=3e-4)
    assert np.isnan(bijector.unconstrain_rounded(values + 0.02)).all()


def test_the_variable_that_breaks_its_constraint_is_named():
    with pytest.raises(
        ArgumentError, match=r"p = 0.3, 0.3, 0.3 breaks .*`simplex\[3\] p`.* = 0.9, but should be 1"
    ):
        Bijector("real<lower=0> a; simplex[3] p;").inverse({"a": 1, "p": [0.3] * 3})
