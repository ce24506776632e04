"""Counts are observations. The oracle is the unmodified program on data with other counts."""

import numpy as np
import pytest
from weighting_table import TABLE, format_weight_count, print_weighted

from bbstan.analysis.terms.term import Role
from bbstan.errors import WeightingError
from bbstan.model.stan import Model
from bbstan.model.weighted.description import quote_statements
from bbstan.model.weighted.loading import analyze_model
from bbstan.model.weighted.options import ObservationOptions

SEEN = "y ~ normal(a, s); "
TAIL = "normal_lccdf(U | a, s)"
REPEATS = np.array([3, 0, 1, 5, 2, 7, 4])
CENSORED = {
    "difference": f"target += (total - N) * {TAIL};",
    "on the right": f"target += {TAIL} * (total - size(y));",
    "multiplied out": f"target += total * {TAIL} - N * {TAIL};",
    "loop": f"for (i in (N + 1):total) target += {TAIL};",
    "local": f"int late = total - N; real each = {TAIL}; target += late * each;",
    "by hand": "target += (total - N) * log(1 - Phi((U - a) / s));",
    "standardised": "target += (total - N) * std_normal_lcdf((a - U) / s);",
    "repeated limit": "target += normal_lccdf(rep_vector(U, total - N) | a, s);",
    "tempered": f"target += 0.5 * (total - N) * {TAIL};",
    "two terms of one unit": f"target += (total - N) * ({TAIL} + log(p)) + N * log1m(p);",
    "hurdle": "target += (total - N) * log(p) + N * log1m(p);",
    "binomial of the rows": "N ~ binomial(total, Phi((U - a) / s));",
    "in a function": "target += late_terms(total - N, U, a, s);",
}


@pytest.mark.parametrize("outcome", [None, "y"])
@pytest.mark.parametrize("name", CENSORED)
def test_a_count_of_censored_units_has_one_weight(name, outcome):
    function = "real late_terms(int count, real U, real a, real s) { return count * normal_lccdf(U | a, s); }"
    text = TABLE.create_program(SEEN + CENSORED[name], data="int total;", functions=function)
    data = TABLE.create_data() | {"total": 7 + 10**6}
    analysis = TABLE.analyze_text(text, data, outcome)
    assert [group.counts for group in analysis.groups] == [None, [10**6]]
    expected = TABLE.compute_gradient(text, TABLE.create_data(REPEATS) | {"total": REPEATS.sum() + 3 * 10**6})
    actual = TABLE.compute_gradient(print_weighted(analysis, "parameters"), data, [*REPEATS, 3])
    np.testing.assert_allclose(actual, expected, rtol=1e-7)


TRIALS = {
    "vectorised": "hits ~ binomial(tries, inv_logit(e));",
    "looped": "for (j in 1:J) target += binomial_logit_lpmf(hits[j] | tries[j], a * level[j]);",
    "one by one": "hits[1] ~ binomial(tries[1], p); hits[2:3] ~ binomial_logit(tries[2:3], a);",
    "glm": "hits ~ binomial_logit_glm(tries, rep_matrix(level, 1), a, [s]');",
    "by hand": "for (j in 1:J) target += hits[j] * log_inv_logit(e[j]) + (tries[j] - hits[j]) * log1m_inv_logit(e[j]);",
    "summed by hand": "target += sum(hits) * log(p) + (sum(tries) - sum(hits)) * log1m(p);",
    "stored": "vector[J] l; for (j in 1:J) l[j] = binomial_logit_lpmf(hits[j] | tries[j], e[j]); target += sum(l);",
    "held": "for (j in 1:J) { real one = binomial_logit_lpmf(hits[j] | tries[j], e[j]); target += one; }",
    "wrapped": "for (j in 1:J) hits[j] ~ mine(tries[j], e[j]);",
}
WRAPPER = "real mine_lpmf(int k, int n, real odds) { return binomial_logit_lpmf(k | n, odds); }"
COLUMNS = "array[J] int hits; array[J] int tries;"


@pytest.mark.parametrize("name", TRIALS)
def test_the_trials_of_a_few_rows_are_weighted(name):
    text = TABLE.create_program(TRIALS[name], data=COLUMNS, functions=WRAPPER)
    hits, misses = np.array([0, 4, 9]), np.array([6, 5, 0])
    on_hits, on_misses = np.array([2, 3, 5]), np.array([4, 0, 7])
    data = TABLE.create_data() | {"hits": hits, "tries": hits + misses}
    analysis = TABLE.analyze_text(text, data)
    np.testing.assert_array_equal([group.counts for group in analysis.groups], [hits, misses])
    repeated = data | {"hits": hits * on_hits, "tries": hits * on_hits + misses * on_misses}
    actual = TABLE.compute_gradient(print_weighted(analysis, "parameters"), data, [*on_hits, *on_misses])
    np.testing.assert_allclose(actual, TABLE.compute_gradient(text, repeated), rtol=1e-7)


@pytest.mark.parametrize(
    "model",
    [
        "hits ~ binomial(tries, p);",
        "target += hits * log(p) + (tries - hits) * log(1 - p);",
        "hits ~ binomial_logit(tries, a); a ~ normal(0, 1);",
    ],
)
def test_one_count_has_a_weight_for_its_successes_and_one_for_its_failures(model):
    text = TABLE.create_program(model, data="int hits; int tries;")
    data = TABLE.create_data() | {"hits": 11, "tries": 40}
    actual = TABLE.compute_gradient(
        print_weighted(TABLE.analyze_text(text, data), "parameters"), data, [2, 3]
    )
    np.testing.assert_allclose(actual, TABLE.compute_gradient(text, data | {"hits": 22, "tries": 22 + 87}))


def test_many_binomial_rows_stay_whole_unless_told():
    text, data = TABLE.create_program("d ~ binomial(c, p);"), TABLE.create_data(5)
    assert format_weight_count(TABLE.analyze_text(text, data)) == "N"
    assert format_weight_count(TABLE.analyze_text(text, data, unit="count")) == "N + N"
    assert format_weight_count(TABLE.analyze_text(text, unit="row")) == "N"


@pytest.mark.parametrize(
    "model",
    [
        "k ~ multinomial(softmax(a * x));",
        "target += multinomial_logit_lpmf(k | a * x);",
        "target += dot_product(to_vector(k), log_softmax(a * linspaced_vector(N, 0, 1)));",
        "for (n in 1:N) for (i in 1:k[n]) y[n] ~ normal(a, s);",
        "for (n in 1:N) target += k[n] * poisson_lpmf(n - 1 | s);",
    ],
)
def test_counts_that_the_program_settles_need_no_option(model):
    text, data = TABLE.create_program(model), TABLE.create_data()
    analysis = TABLE.analyze_text(text)
    np.testing.assert_array_equal(analysis.groups[0].counts, data["k"])
    actual = TABLE.compute_gradient(print_weighted(analysis, "parameters"), data, REPEATS)
    np.testing.assert_allclose(actual, TABLE.compute_gradient(text, data | {"k": data["k"] * REPEATS}))


def test_the_cells_of_a_few_multinomial_rows_are_weighted():
    text, data = (
        TABLE.create_program("for (n in 1:N) A[n] ~ multinomial(softmax(b * x[n]));"),
        TABLE.create_data(),
    )
    weights = np.arange(14).reshape(7, 2) % 4
    actual = TABLE.compute_gradient(
        print_weighted(TABLE.analyze_text(text), "parameters"), data, weights.ravel()
    )
    np.testing.assert_allclose(actual, TABLE.compute_gradient(text, data | {"A": data["A"] * weights}))


@pytest.mark.parametrize(
    "model",
    [
        "for (n in 1:N) target += k[n] * normal_lpdf(y[n] | a, s);",
        "for (n in 1:N) target += k[n] * (normal_lpdf(t[n] | a, s) - normal_lccdf(0 | a, s));",
        "for (n in 1:N) target += k[n] * (c[n] * a - exp(a));",
        "vector[N] lp; for (n in 1:N) lp[n] = normal_lpdf(y[n] | a, s); target += dot_product(to_vector(k), lp);",
        "vector[N] lp; for (n in 1:N) lp[n] = normal_lpdf(y[n] | a, s) * k[n]; target += sum(lp);",
        "vector[N] lp = rep_vector(0, N); for (n in 1:N) lp[n] += k[n] * normal_lpdf(y[n] | a, s); target += lp;",
        "for (n in 1:N) target += d[n] ? k[n] * normal_lpdf(y[n] | a, s) : k[n] * normal_lccdf(y[n] | a, s);",
        "for (n in 1:N) { real lp = k[n] * c[n] * a - k[n] * exp(a); target += lp; }",
        "for (n in 1:N) target += k[n] * log(Phi(y[n] + 1 - a) - Phi(y[n] - a));",
        "for (n in 1:N) if (d[n]) target += k[n] * normal_lpdf(y[n] | a, s);"
        "else target += k[n] * normal_lccdf(y[n] | a, s);",
    ],
)
def test_a_whole_multiplier_may_be_a_frequency_or_a_survey_weight(model):
    text = TABLE.create_program(model)
    with pytest.raises(
        WeightingError, match=r'(?s)`k` are frequencies or survey weights.*unit="count".*unit="row"'
    ):
        TABLE.analyze_text(text)
    np.testing.assert_array_equal(
        TABLE.analyze_text(text, unit="count").groups[0].counts, TABLE.create_data()["k"]
    )
    assert TABLE.analyze_text(text, unit="row").groups[0].counts is None


@pytest.mark.parametrize("multiplier", ["t[n]", "d[n]", "2"])
def test_other_multipliers_leave_the_rows_as_the_observations(multiplier):
    analysis = TABLE.analyze_text(
        TABLE.create_program(f"for (n in 1:N) target += {multiplier} * normal_lpdf(y[n] | a, s);")
    )
    assert [group.counts for group in analysis.groups] == [None]


def test_counting_is_refused_where_nothing_is_counted():
    with pytest.raises(WeightingError, match="Leave `unit` out"):
        TABLE.analyze_text(
            TABLE.create_program("for (n in 1:N) target += t[n] * normal_lpdf(y[n] | a, s);"), unit="count"
        )


def test_a_count_with_no_successes_is_refused():
    text = TABLE.create_program("hits ~ binomial(40, p);", data="int hits;")
    with pytest.raises(WeightingError, match="alike"):
        TABLE.analyze_text(text, TABLE.create_data() | {"hits": 0})


@pytest.mark.parametrize("outcome", [None, "t"])
@pytest.mark.parametrize(
    ("term", "way_out"),
    [
        ("target += -s * sum(level);", r'outcome=\["level", "t"\]'),
        ("for (j in 1:J) target += -s * level[j];", r'outcome=\["level", "t"\]'),
        ("target += -0.5 * dot_self(level - s);", r'outcome=\["level", "t"\]'),
        ("target += -U * s;", "give them as rows"),
        ("target += -J * U * s;", 'unit="count"'),
        ("0 ~ poisson(U * s);", "give a row for each"),
    ],
)
def test_what_may_be_observations_is_never_taken_for_a_prior(term, way_out, outcome):
    with pytest.raises(WeightingError, match=way_out):
        TABLE.analyze_text(TABLE.create_program("t ~ exponential(s); " + term), outcome=outcome)


@pytest.mark.parametrize("prior", ["target += (U - 1) * log(s) - U * s;", "target += -U * abs(s);"])
def test_a_prior_that_reads_data_is_reported(prior):
    analysis = TABLE.analyze_text(TABLE.create_program("t ~ exponential(s); " + prior))
    assert [line.partition(": ")[2] for line in quote_statements(analysis, Role.ASSUMED_PRIOR)] == [prior]


def test_a_sum_in_transformed_data_is_split_among_its_rows():
    text = TABLE.create_program(
        "target += events * log(s) - s * time;", prepare="int events = sum(d); real time = sum(t);"
    )
    actual = TABLE.compute_gradient(
        print_weighted(TABLE.analyze_text(text), "parameters"), TABLE.create_data(), REPEATS
    )
    np.testing.assert_allclose(actual, TABLE.compute_gradient(text, TABLE.create_data(REPEATS)))


def test_the_zeros_of_a_filtered_outcome_are_a_count():
    prepare = """int zeros = 0; for (v in k) zeros += v == 0; array[7 - 2] int kept; int m = 0;
        for (v in k) if (v > 0) { m += 1; kept[m] = v; }"""
    model = "target += zeros * log_mix(p, 0, poisson_lpmf(0 | s)) + m * log1m(p); kept ~ poisson(s);"
    text = TABLE.create_program(model, prepare=prepare)
    weighted = print_weighted(
        analyze_model(Model(text, TABLE.create_data()), ObservationOptions()), "parameters"
    )
    repeated = text.replace("7 - 2", "21"), TABLE.create_data([3, 2, 1, 5, 2, 8, 4])
    actual = TABLE.compute_gradient(weighted, TABLE.create_data(), [3, 1, 5, 8, 4, 2])
    np.testing.assert_allclose(actual, TABLE.compute_gradient(*repeated))


def test_the_cases_of_an_expanded_table_are_the_observations():
    prepare = (
        "vector[11] each; { int at = 0; for (n in 1:N) for (i in 1:k[n]) { at += 1; each[at] = y[n]; } }"
    )
    text = TABLE.create_program("each ~ normal(a, 1);", prepare=prepare)
    assert (
        format_weight_count(TABLE.analyze_text(text)),
        format_weight_count(TABLE.analyze_text(text, unit="row")),
    ) == ("11", "N")


@pytest.mark.parametrize(
    "model",
    [
        "for (j in 1:2) cells[j, 1] ~ binomial(cells[j, 1] + cells[j, 2], inv_logit(b[j]));",
        "for (j in 1:2) cells[j, 1] ~ binomial_logit(sum(cells[j]), b[j]);",
    ],
)
def test_successes_and_failures_may_be_the_columns_of_a_table(model):
    text = TABLE.create_program(model, data="array[2, 2] int cells;")
    data = TABLE.create_data() | {"cells": np.array([[10, 30], [20, 25]])}
    actual = TABLE.compute_gradient(
        print_weighted(TABLE.analyze_text(text, data), "parameters"), data, [2, 3, 4, 5]
    )
    np.testing.assert_allclose(
        actual, TABLE.compute_gradient(text, data | {"cells": data["cells"] * [[2, 4], [3, 5]]})
    )


def test_a_flattened_table_may_be_multinomial():
    text, data = (
        TABLE.create_program("to_array_1d(A) ~ multinomial_logit(to_vector(X') * a);"),
        TABLE.create_data(),
    )
    weights = np.arange(14).reshape(7, 2) % 4
    actual = TABLE.compute_gradient(
        print_weighted(TABLE.analyze_text(text), "parameters"), data, weights.ravel()
    )
    np.testing.assert_allclose(actual, TABLE.compute_gradient(text, data | {"A": data["A"] * weights}))


@pytest.mark.parametrize("value", ["m0[j]", "Y[n, j]"])
def test_a_matrix_may_hold_frequencies(value):
    text = TABLE.create_program(
        f"for (n in 1:N) for (j in 1:K) target += A[n, j] * normal_lpdf({value} | a * x[n], s);"
    )
    with pytest.raises(WeightingError, match="`A` are frequencies or survey weights"):
        TABLE.analyze_text(text)
    data, weights = TABLE.create_data(), np.arange(14).reshape(7, 2) % 4
    actual = TABLE.compute_gradient(
        print_weighted(TABLE.analyze_text(text, unit="count"), "parameters"), data, weights.ravel()
    )
    np.testing.assert_allclose(actual, TABLE.compute_gradient(text, data | {"A": data["A"] * weights}))


def test_the_number_of_censored_rows_takes_their_weights():
    model = "target += J * log(p) + N * log1m(p); t ~ exponential(s); target += exponential_lccdf(level | s);"
    assert format_weight_count(TABLE.analyze_text(TABLE.create_program(model))) == "J + N"


def test_censored_units_may_be_truncated_too():
    text = TABLE.create_program(f"{SEEN} target += J * {TAIL} - (N + J) * normal_lccdf(-3 | a, s);")
    actual = TABLE.compute_gradient(
        print_weighted(TABLE.analyze_text(text), "parameters"), TABLE.create_data(), [*REPEATS, 2]
    )
    np.testing.assert_allclose(actual, TABLE.compute_gradient(text, TABLE.create_data(REPEATS) | {"J": 6}))


@pytest.mark.parametrize(
    "term", [f"7 * {TAIL}", "7 * log1m(Phi((4 - a) / s))", "log(pow(1 - Phi((U - a) / s), late))"]
)
def test_a_number_of_censored_units_may_be_typed_or_be_a_power(term):
    text = TABLE.create_program(f"{SEEN} target += {term};", data="int late;")
    assert TABLE.analyze_text(text, TABLE.create_data() | {"late": 7}).groups[1].counts == [7]


@pytest.mark.parametrize("time", ["U", "sum(level)"])
def test_an_exponential_tail_may_hide_a_total_time(time):
    with pytest.raises(WeightingError, match="one censored unit or several"):
        TABLE.analyze_text(
            TABLE.create_program(f"t ~ exponential(s); target += exponential_lccdf({time} | s);")
        )


@pytest.mark.parametrize(
    "term",
    [
        "k[n] * log_diff_exp(normal_lcdf(edge[n + 1] | a, s), normal_lcdf(edge[n] | a, s))",
        "k[n] * log(Phi((edge[n + 1] - a) / s) - Phi((edge[n] - a) / s))",
    ],
)
def test_the_cases_of_a_histogram_are_the_observations(term):
    text = TABLE.create_program(f"for (n in 1:N) target += {term};", data="vector[N + 1] edge;")
    data = TABLE.create_data() | {"edge": np.linspace(-2, 2, 8)}
    analysis = TABLE.analyze_text(text, data)
    np.testing.assert_array_equal(analysis.groups[0].counts, data["k"])
    actual = TABLE.compute_gradient(print_weighted(analysis, "parameters"), data, REPEATS)
    np.testing.assert_allclose(actual, TABLE.compute_gradient(text, data | {"k": data["k"] * REPEATS}))


def test_frequencies_may_be_given_as_shares_of_a_total():
    text = TABLE.create_program("for (n in 1:N) target += 11 * u[n] * normal_lpdf(y[n] | a, s);")
    data = TABLE.create_data() | {"u": TABLE.create_data()["k"] / 11}
    with pytest.raises(WeightingError, match="unit="):
        TABLE.analyze_text(text, data)
    np.testing.assert_array_equal(TABLE.analyze_text(text, data, unit="count").groups[0].counts, data["k"])


def test_outcomes_of_the_same_cases_share_their_frequencies():
    model = (
        "for (n in 1:N) target += k[n] * normal_lpdf(y[n] | a, s) + copy[n] * normal_lpdf(z[n] | y[n], s);"
    )
    text = TABLE.create_program(model, data="array[N] int copy;")
    assert (
        len(
            TABLE.analyze_text(
                text, TABLE.create_data() | {"copy": TABLE.create_data()["k"]}, unit="count"
            ).groups
        )
        == 1
    )
