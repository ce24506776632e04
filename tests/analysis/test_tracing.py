"""Units in long format: a whole weight must equal repeating a unit's rows in the unmodified program."""

import json
from pathlib import Path

import numpy as np
import pytest

import bbstan
from bbstan.errors import AmbiguousObservationError, WeightingError
from bbstan.model.weighted.model import build_weighted_model
from bbstan.model.weighted.options import ObservationOptions

CASES = Path(__file__).parents[1] / "cases" / "sample_and_population"
UNIT_COUNT = 11
REPEATS = np.array([2, 1, 0, 3, 1, 1, 2, 0, 1, 4, 1])
DECLARATIONS = """
data {
  int N; int J; vector[N] x; vector[N] y; array[N] int d; array[N] int id; array[N] int item;
  array[J] int n; array[J] int start; array[J] int stop; vector[J] level; vector[4] grid; array[J] int copies;
}
transformed data { vector[N] shifted = y + 1; }
parameters { real a; real b; real<lower=0> s; real<lower=0, upper=1> p; }
"""
FORWARD_ALGORITHM = """
vector[2] alpha; vector[2] next;
for (t in 1:N) {
  if (t == 1 || id[t] != id[t - 1]) alpha = rep_vector(log(0.5), 2);
  for (k in 1:2) next[k] = log_sum_exp(alpha[k] + log(p), alpha[3 - k] + log1m(p)) + normal_lpdf(y[t] | k * a, s);
  alpha = next;
  if (t == N || id[t + 1] != id[t]) ADD log_sum_exp(alpha);
}
"""
COVARIANCE = "add_diag(rep_matrix(p, n[j], n[j]), s)"
MODELS = {
    "conditional logit by slices": (
        "vector[N] u = a * x; for (j in 1:J) "
        "target += dot_product(log_softmax(u[start[j]:stop[j]]), to_vector(d[start[j]:stop[j]]));"
    ),
    "conditional logit by segments": (
        "int at = 1; for (j in 1:J) { vector[n[j]] u = a * segment(x, at, n[j]); "
        "target += dot_product(u, to_vector(segment(d, at, n[j]))); target += -log_sum_exp(u); at += n[j]; }"
    ),
    "conditional logit in a while loop": (
        "int j = 0; while (1) { j += 1; if (j > J) break; "
        "target += a * x[start[j]] - log_sum_exp(a * x[start[j]:stop[j]]); }"
    ),
    "ragged multivariate normal": (
        "for (j in 1:J) segment(shifted, start[j], n[j]) ~ "
        f"multi_normal(a * level[j] + b * head(grid, n[j]), {COVARIANCE});"
    ),
    "hand-written multivariate normal": (
        f"for (j in 1:J) {{ matrix[n[j], n[j]] S = {COVARIANCE}; vector[n[j]] r = y[start[j]:stop[j]] - a; "
        "target += -0.5 * log_determinant(S); target += -0.5 * quad_form(inverse(S), r); }"
    ),
    "hidden Markov model": FORWARD_ALGORITHM.replace("ADD", "target +="),
    "hidden Markov model in a function": "y ~ series(id, a, s, p);",
    "latent classes": (
        "array[J] vector[2] ll; for (j in 1:J) ll[j] = log([p, 1 - p]'); "
        "for (i in 1:N) for (k in 1:2) ll[id[i], k] += bernoulli_logit_lpmf(d[i] | k * a + b * grid[item[i]]); "
        "for (j in 1:J) target += log_sum_exp(ll[j]);"
    ),
    "latent classes, summed as a vector": (
        "vector[J] first = rep_vector(log(p), J); vector[J] second = rep_vector(log1m(p), J); "
        "for (i in 1:N) { first[id[i]] += normal_lpdf(y[i] | a, s); second[id[i]] += normal_lpdf(y[i] | b, s); } "
        "target += log_sum_exp(first, second);"
    ),
}
SERIES_FUNCTION = (
    "functions { real series_lpdf(vector y, array[] int id, real a, real s, real p) { int N = rows(y); real lp = 0; "
    f"{FORWARD_ALGORITHM.replace('ADD', 'lp +=')} return lp; }} }}"
)


def create_data(repeats=1):
    """Return long-format data in which each unit occurs `repeats` times."""
    rng = np.random.default_rng(1)
    lengths, levels = rng.integers(2, 5, UNIT_COUNT), rng.normal(size=UNIT_COUNT)
    tables = [rng.normal(size=(length, 2)) for length in lengths]
    units = np.repeat(np.arange(UNIT_COUNT), repeats)
    n, (x, y) = lengths[units], np.concatenate([tables[unit] for unit in units]).T
    item = np.concatenate([np.arange(1, length + 1) for length in n])
    return {
        **{
            "x": x,
            "y": y,
            "d": (item == 2).astype(int),
            "item": item,
            "id": np.repeat(np.arange(1, len(n) + 1), n),
        },
        **{"n": n, "start": np.cumsum(n) - n + 1, "stop": np.cumsum(n), "level": levels[units]},
        **{"grid": [0.0, 0.5, 1.5, 2.0], "copies": 1 + units % 3},
    }


def create_model(statements, data=None, outputs=""):
    functions = SERIES_FUNCTION if "series" in statements else ""
    text = f"{functions} {DECLARATIONS} model {{ a ~ normal(0, 3); {statements} }} generated quantities {{ {outputs} }}"
    return bbstan.Model(text, data or create_data(), "embedded")


@pytest.mark.parametrize("name", MODELS)
def test_a_whole_weight_is_a_repeated_unit(name):
    weighted, point = (
        build_weighted_model(create_model(MODELS[name]), jacobian=True),
        np.array([[0.3, -0.4, 0.2, 0.1]]),
    )
    assert weighted.count == UNIT_COUNT
    expected = create_model(MODELS[name], create_data(REPEATS)).log_density_gradient(point)[1]
    np.testing.assert_allclose(
        weighted.density.evaluate(point, REPEATS.astype(float))[1], expected, atol=1e-9
    )


def test_outputs_follow_the_weights_of_rows_and_of_units():
    model = create_model(
        MODELS["ragged multivariate normal"], outputs="real by_row = mean(y); real by_unit = mean(level);"
    )
    draw, repeated = bbstan.bootstrap(model, weights=[REPEATS]).to_pandas().iloc[0], create_data(REPEATS)
    assert (draw["by_row"], draw["by_unit"]) == pytest.approx(
        (repeated["y"].mean(), repeated["level"].mean())
    )


@pytest.mark.parametrize(
    "statements",
    [
        "for (j in 1:J) target += a * x[start[j]] - log_sum_exp(a * x[start[j]:N]);",  # overlapping risk sets
        "for (j in 2:J) target += level[j] * (a - log_sum_exp(a * x[start[j - 1]:stop[j]]));",
        "y ~ multi_normal(a * x, add_diag(rep_matrix(p, N, N), s));",
        FORWARD_ALGORITHM.replace("ADD", "target +=").replace("t == 1 || id[t] != id[t - 1]", "t == 1"),
    ],
)
def test_terms_that_share_rows_are_refused(statements):
    with pytest.raises(WeightingError):
        build_weighted_model(create_model(statements))


def test_a_few_long_series_need_the_unit_option():
    data = create_data()
    model = create_model(MODELS["hidden Markov model"], data | {"id": 1 + (data["id"] > 5)})
    with pytest.raises(AmbiguousObservationError, match='unit="row"'):
        build_weighted_model(model)
    assert build_weighted_model(model, ObservationOptions(unit="row")).count == 2


def test_whole_multipliers_of_units_may_be_frequencies():
    model = create_model(
        "for (j in 1:J) target += copies[j] * (a * x[start[j]] - log_sum_exp(a * x[start[j]:stop[j]]));"
    )
    with pytest.raises(AmbiguousObservationError, match="frequencies or survey weights"):
        build_weighted_model(model)
    counts = {
        unit: build_weighted_model(model, ObservationOptions(unit=unit)).units.counts
        for unit in ("row", "count")
    }
    np.testing.assert_array_equal(
        [counts["row"], counts["count"]], [np.ones(UNIT_COUNT), create_data()["copies"]]
    )


def load_case(name):
    return bbstan.Model(CASES / name / "model.stan", CASES / name / "data.json")


@pytest.mark.parametrize(
    ("name", "unit_count"),
    [("long_choice", 120), ("long_hmm", 24), ("missing_by_index", 100), ("ragged_mvn", 40)],
)
def test_each_simulated_unit_has_one_weight(name, unit_count):
    assert build_weighted_model(load_case(name)).count == unit_count


def test_outcomes_that_index_the_same_rows_share_their_weights():
    model, rng = load_case("missing_by_index"), np.random.default_rng(0)
    data, repeats = (
        json.loads((CASES / "missing_by_index" / "data.json").read_text()),
        rng.integers(0, 4, 100),
    )
    rows = np.concatenate([data["i1"], data["i2"]]) - 1
    order = rows[
        np.sort(np.unique(rows, return_index=True)[1])
    ]  # The units are in the order of their first rows.
    weights = np.concatenate([repeats[order], np.delete(repeats, order)]).astype(float)
    repeated = {"x": data["x"]} | {
        f"{name}{k}": np.repeat(data[f"{name}{k}"], repeats[np.array(data[f"i{k}"]) - 1])
        for name in "iy"
        for k in (1, 2)
    }
    point = np.array([[0.1, 0.9, 0.2, -0.1]])
    expected = bbstan.Model(model.code, repeated).log_density_gradient(point)[1]
    np.testing.assert_allclose(
        build_weighted_model(model, jacobian=True).density.evaluate(point, weights)[1], expected
    )


# The reference for the mean has 300 resamples, so an error of 4%. That of 1,000 draws is 2%.
@pytest.mark.parametrize(
    ("name", "column", "expected_sd"),
    [("long_choice_mean", "mu", 0.0113), ("paired_matrix_cells", "s[2]", 0.118)],
)
def test_the_spread_is_that_of_the_true_units(name, column, expected_sd):
    assert bbstan.bootstrap(load_case(name), seed=1).to_pandas()[column].std() == pytest.approx(
        expected_sd, rel=0.14
    )


@pytest.mark.parametrize("method", [bbstan.jackknife, bbstan.bagged])
def test_the_other_robust_methods_use_the_same_units(method):
    """With 120 well-specified units the posterior's sd is the robust one, and a bagged posterior has both."""
    model = load_case("long_choice")
    summary, robust_sd = (
        method(model, seed=1).summary(),
        bbstan.bootstrap(model, seed=1).to_pandas()["b[1]"].std(),
    )
    actual = (
        summary.loc["b[1]", "robust_sd"]
        if method is bbstan.jackknife
        else summary.loc["b[1]", "sd"] / np.sqrt(2)
    )
    assert actual == pytest.approx(robust_sd, rel=0.25)
