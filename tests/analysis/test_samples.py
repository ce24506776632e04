"""Independent samples, paired outcomes, and the elements of a few long rows."""

import numpy as np
import pytest
from weighting_table import TABLE, format_weight_count, print_weighted

from bbstan.errors import WeightingError

REPEATS = np.array([3, 0, 1, 5, 2, 7, 4])
# Each has a sample y with parameters a and s, and a sample z with p.
UNLINKED_OUTCOMES = {
    "vectorised": ("y ~ normal(a, s);", "z ~ normal(p, 1);"),
    "own covariates": ("y ~ normal(a * x, s);", "for (n in 1:N) z[n] ~ normal(p * t[n], 1);"),
    "truncated": (
        "target += normal_lpdf(y | a, s) - N * normal_lccdf(-9 | a, s);",
        "z ~ normal(p, 1) T[-9, ];",
    ),
    "by hand": ("target += -dot_self(y - a) / s - N * log(s);", "target += -dot_self(to_vector(z) - p);"),
}


@pytest.mark.parametrize("name", UNLINKED_OUTCOMES)
def test_outcomes_that_nothing_ties_need_an_answer(name):
    first, second = UNLINKED_OUTCOMES[name]
    text = TABLE.create_program(first + second)
    with pytest.raises(WeightingError, match=r"(?s)same units.*paired=True.*paired=False"):
        TABLE.analyze_text(text)
    together, backwards = (
        TABLE.compute_gradient(text, TABLE.create_data(value)) for value in (REPEATS, REPEATS[::-1])
    )
    paired = print_weighted(TABLE.analyze_text(text, paired=True), "parameters")
    np.testing.assert_allclose(TABLE.compute_gradient(paired, TABLE.create_data(), REPEATS), together)
    unpaired = print_weighted(TABLE.analyze_text(text, paired=False), "parameters")
    actual = TABLE.compute_gradient(unpaired, TABLE.create_data(), [*REPEATS, *REPEATS[::-1]])
    np.testing.assert_allclose(actual, [*together[:2], backwards[2]])


@pytest.mark.parametrize(
    "blocks",
    [
        {"model": "y ~ normal(a * x, 1); z ~ normal(s * x, 1);"},
        {"model": "y ~ normal(a, 1); z ~ normal(s * y, 1);"},
        {"model": "y ~ normal(h, 1); z ~ normal(h + a, 1); h ~ normal(0, 1);", "parameters": "vector[N] h;"},
        {"model": "d ~ bernoulli(p); for (n in 1:N) if (d[n]) y[n] ~ normal(a, 1);"},
        {"model": "x ~ normal(a, 1); y ~ normal(s, 1);", "prepare": "vector[N] change = y - x;"},
        {"model": "target += sum(d) * log(s); target += -s * sum(t);"},
    ],
)
def test_outcomes_that_the_program_ties_share_their_weights(blocks):
    assert format_weight_count(TABLE.analyze_text(TABLE.create_program(**blocks))) == "N"


def test_samples_at_the_same_doses_may_be_independent():
    analysis = TABLE.analyze_text(
        TABLE.create_program("y ~ normal(a * x, 1); z ~ normal(s * x, 1);"), paired=False
    )
    assert [group.sample_index for group in analysis.groups] == [0, 1]


def test_an_answer_that_contradicts_the_program_is_refused():
    with pytest.raises(WeightingError, match="ties their rows"):
        TABLE.analyze_text(TABLE.create_program("y ~ normal(a, 1); z ~ normal(s * y, 1);"), paired=False)
    with pytest.raises(WeightingError, match="same number of rows"):
        TABLE.analyze_text(TABLE.create_program("y ~ normal(a, 1); level ~ normal(s, 1);"), paired=True)


def test_samples_of_unequal_size_keep_their_totals_but_censored_rows_do_not():
    text = TABLE.create_program("y ~ normal(a, 1); level ~ normal(s, 1);")
    with pytest.raises(WeightingError, match="paired=False"):
        TABLE.analyze_text(text)
    assert [group.sample_index for group in TABLE.analyze_text(text, paired=False).groups] == [0, 1]
    censored = TABLE.create_program("t ~ exponential(s); target += exponential_lccdf(level | s);")
    assert [group.sample_index for group in TABLE.analyze_text(censored, paired=False).groups] == [0, 0]


ROWS, MATRIX, ARRAY = "array[K] vector[N] W;", "matrix[K, N] W;", "array[K, N] real W;"
SERIES = {
    "rows": (ROWS, "for (j in 1:K) W[j] ~ normal(b[j], 1);"),
    "elements": (ARRAY, "for (n in 1:N) for (j in 1:K) W[j, n] ~ normal(b[j], 1);"),
    "columns": (MATRIX, "for (n in 1:N) W[:, n] ~ normal(b, 1);"),
    "one by one": (MATRIX, "W[1] ~ normal(b[1], 1); row(W, 2) ~ normal(b[2], 1);"),
    "in pieces": (ROWS, "for (j in 1:K) { W[j, 1:3] ~ normal(b[j], 1); W[j][4:N] ~ normal(b[j], 1); }"),
    "by column": (MATRIX, "to_vector(W) ~ normal(to_vector(rep_matrix(b, N)), 1);"),
    "by row": (MATRIX, "to_vector(W') ~ normal(to_vector(rep_matrix(b, N)'), 1);"),
    "foreach": (ROWS, "int j = 0; for (one in W) { j += 1; one ~ normal(b[j], 1); }"),
    "by hand": (ROWS, "for (j in 1:K) target += -0.5 * dot_self(W[j] - b[j]);"),
    "function": (ROWS, "for (j in 1:K) W[j] ~ mine(b[j]);"),
}
FUNCTION = (
    "real mine_lpdf(vector w, real m) { real lp = 0; for (v in w) lp -= 0.5 * (v - m) ^ 2; return lp; }"
)


@pytest.mark.parametrize("name", SERIES)
def test_each_element_of_a_few_long_rows_has_a_weight(name):
    declaration, model = SERIES[name]
    text = TABLE.create_program(model, data=declaration, functions=FUNCTION)
    data = TABLE.create_data() | {"W": TABLE.create_data()["Y"].T}
    residuals = data["W"] - 0.4 * np.sin([[1], [2]])
    weights = np.arange(14.0).reshape(2, 7)
    actual = TABLE.compute_gradient(
        print_weighted(TABLE.analyze_text(text, data), "parameters"), data, weights.ravel()
    )
    np.testing.assert_allclose(actual, (weights * residuals).sum(axis=1))
    actual = TABLE.compute_gradient(
        print_weighted(TABLE.analyze_text(text, data, paired=True), "parameters"), data, REPEATS
    )
    np.testing.assert_allclose(actual, residuals @ REPEATS)
    actual = TABLE.compute_gradient(
        print_weighted(TABLE.analyze_text(text, data, unit="row"), "parameters"), data, [2, 3]
    )
    np.testing.assert_allclose(actual, residuals.sum(axis=1) * [2, 3])


def test_short_rows_stay_whole():
    assert (
        format_weight_count(TABLE.analyze_text(TABLE.create_program("for (n in 1:N) V[n] ~ normal(b, s);")))
        == "N"
    )


def test_the_columns_of_a_matrix_may_be_the_observations():
    text = TABLE.create_program("for (n in 1:N) col(W, n) ~ multi_normal_cholesky(b, L);", data=MATRIX)
    few, once, repeated = (
        TABLE.create_data(value) | {"W": TABLE.create_data(value)["Y"].T} for value in (1, 2, 2 * REPEATS)
    )
    with pytest.raises(WeightingError, match="joint term"):
        TABLE.analyze_text(text, few)
    actual = TABLE.compute_gradient(
        print_weighted(TABLE.analyze_text(text, once), "parameters"), once, np.repeat(REPEATS, 2)
    )
    np.testing.assert_allclose(actual, TABLE.compute_gradient(text, repeated))


def test_series_that_share_a_covariate_are_paired_by_column():
    text = TABLE.create_program("for (j in 1:K) W[j] ~ normal(b[j] * x, 1);", data=ROWS)
    data = TABLE.create_data(5) | {"W": TABLE.create_data(5)["Y"].T}
    assert (
        format_weight_count(TABLE.analyze_text(text, data)),
        format_weight_count(TABLE.analyze_text(text, data, paired=False)),
    ) == ("N", "70")


@pytest.mark.parametrize("centre", ["mean(append_row(x, y))", "mean(x + y) / 2"])
def test_a_pooled_summary_ties_nothing(centre):
    prepare = f"real centre = {centre}; vector[N] first = x - centre; vector[N] second = y - centre;"
    text = TABLE.create_program("first ~ normal(a, 1); second ~ normal(s, 1);", prepare=prepare)
    with pytest.raises(WeightingError, match="same units"):
        TABLE.analyze_text(text)
    assert format_weight_count(TABLE.analyze_text(text, paired=False)) == "N + N"


def test_series_that_the_program_subtracts_are_paired_by_column():
    text = TABLE.create_program(SERIES["rows"][1], data=ROWS, prepare="vector[N] change = W[2] - W[1];")
    data = TABLE.create_data() | {"W": TABLE.create_data()["Y"].T}
    assert (
        format_weight_count(TABLE.analyze_text(text, data)),
        format_weight_count(TABLE.analyze_text(text, data, paired=False)),
    ) == ("N", "14")


def test_the_columns_of_one_matrix_may_be_independent_samples():
    text = TABLE.create_program("Y[, 1] ~ normal(a, 1); Y[, 2] ~ normal(s, 1);")
    assert (
        format_weight_count(TABLE.analyze_text(text)),
        format_weight_count(TABLE.analyze_text(text, paired=False)),
    ) == ("N", "14")


def test_a_few_long_series_that_cannot_be_split_are_refused():
    text = TABLE.create_program(
        "for (i in 1:K) for (j in 1:J) W[i, j] ~ normal(b[i], s);", data="array[K, J] vector[20] W;"
    )
    data = TABLE.create_data() | {"W": np.zeros((2, 3, 20))}
    with pytest.raises(WeightingError, match="only into 6 long series"):
        TABLE.analyze_text(text, data)
    assert format_weight_count(TABLE.analyze_text(text, data, unit="row")) == "K"


def test_censored_times_that_are_as_many_as_the_events_may_be_other_units():
    text = TABLE.create_program("t ~ exponential(s); target += exponential_lccdf(u | s);")
    with pytest.raises(WeightingError, match="same units"):
        TABLE.analyze_text(text)
    assert [group.sample_index for group in TABLE.analyze_text(text, paired=False).groups] == [0, 0]
