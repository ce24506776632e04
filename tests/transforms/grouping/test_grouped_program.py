"""The grouped program: its expected text, and the value of the term that each weight multiplies."""

import numpy as np
import pytest
from scipy import stats

import bbstan
from bbstan.analysis.program_analysis import ProgramAnalyzer
from bbstan.errors import WeightingError
from bbstan.frontend import Source, parse
from bbstan.model.weighted.options import ObservationOptions
from bbstan.transforms.grouping.program import Granularity, build_grouped_program
from bbstan.transforms.weighting.program import build_weighted_program

DATA = {"N": 6, "J": 3, "g": np.array([1, 1, 2, 2, 3, 3]), "y": np.arange(6.0)}
HEADER = """
functions {{ {functions} }}
data {{ int N; int J; array[N] int g; vector[N] y; }}
parameters {{ real<lower=0> tau; {effect} }}
"""


def build_text(blocks, effect="vector[J] a;", functions=""):
    return HEADER.format(effect=effect, functions=functions) + blocks


def analyze_text(text, granularity):
    analyzer = ProgramAnalyzer(parse(Source.from_text(text)), DATA)
    if granularity is Granularity.ROW:
        return analyzer.find_observations(ObservationOptions().to_spec(True))
    return analyzer.split_terms()


def group_text(text, granularity=Granularity.ELEMENT, effect_size=3):
    return build_grouped_program(analyze_text(text, granularity), {"a": effect_size}, granularity)


def remove_layout(text):
    return " ".join(text.split())


def test_rows_prior_and_effects_take_separate_weights():
    blocks = """
    model { tau ~ exponential(1); target += sum(-a .* a / tau); y ~ logistic(a[g], 1); }
    generated quantities { real m = mean(a); }
    """
    program = group_text(build_text(blocks), Granularity.ROW)
    actual = remove_layout(program.source.text)
    expected = """
    data {
      int N; int J; array[N] int g; vector[N] y;
      int bb_weight_count;
      int bb_count_0; array[bb_count_0] int bb_indices_0;
      int bb_count_1; array[bb_count_1] int bb_indices_1;
    }
    parameters { real<lower=0> tau; vector[J] a; vector[bb_weight_count] bb_weight; }
    model {
      vector[bb_count_0] bb_slots_0 = bb_weight[bb_indices_0];
      vector[bb_count_1] bb_slots_1 = bb_weight[bb_indices_1];
      vector[N] bb_weight_1 = segment(bb_slots_0, 1, N);
      real bb_prior = bb_slots_0[N + 1];
      target += bb_prior * exponential_lupdf(tau | 1);
    """
    assert remove_layout(expected) in actual
    assert "generated quantities" not in actual
    assert (program.row_count, program.prior_index) == (6, 6)
    assert [vector.variate_parameters for vector in program.slot_vectors] == [{"a", "tau"}]


EXPECTED_STATEMENTS = {
    "a loop with bounds in the data": (
        "model { for (j in 2:J) a[j] ~ cauchy(0, tau); }",
        "for (j in 2:J) target += bb_slots_1[j - 2 + 1] * cauchy_lupdf(a[j] | 0, tau); }",
    ),
    "nested loops": (
        "model { for (j in 1:J) for (k in 1:2) a[j] ~ cauchy(k, tau); }",
        "for (j in 1:J) for (k in 1:2) target += bb_slots_1[(j - 1) * 2 + k] * cauchy_lupdf(a[j] | k, tau); }",
    ),
    "a counter in transformed parameters": (
        "transformed parameters { real lp = 0; for (v in a) lp += normal_lpdf(v | 0, tau); } model { target += lp; }",
        """real lp = 0;
        { int bb_used_1 = 0;
          for (v in a) { bb_used_1 += 1; lp += bb_slots_1[bb_used_1] * normal_lpdf(v | 0, tau); } } }
        model { target += lp; }""",
    ),
}


@pytest.mark.parametrize("name", EXPECTED_STATEMENTS)
def test_slot_selection_matches_the_expected_text(name):
    blocks, expected = EXPECTED_STATEMENTS[name]
    assert remove_layout(group_text(build_text(blocks)).source.text).endswith(remove_layout(expected))


def test_one_iteration_takes_one_weight():
    text = build_text("model { for (j in 1:J) y[2 * j - 1:2 * j] ~ cauchy(a[j], 1); }")
    expected = "for (j in 1:J) target += bb_slots_1[j] * cauchy_lupdf(y[2 * j - 1:2 * j] | a[j], 1); }"
    assert remove_layout(group_text(text, Granularity.ITERATION).source.text).endswith(expected)


def test_jacobian_matches_the_expected_text():
    expected = """{ int bb_used = 0;
      { target += dot_product(segment(bb_slots_1, bb_used + 1, num_elements(a)),
                              log(to_vector(a) - rep_vector(1, num_elements(a))));
        bb_used += num_elements(a); } } }"""
    program = group_text(build_text("model { }", "vector<lower=1>[J] a;"))
    assert remove_layout(program.source.text).endswith(remove_layout(expected))
    assert [vector.jacobian_parameter for vector in program.slot_vectors] == ["a"]


def test_shared_analysis_is_not_modified():
    blocks = "model { target += -0.5 * dot_self(a / tau) - J * log(tau); y ~ normal(a[g], 1); }"
    analysis = analyze_text(build_text(blocks), Granularity.ROW)
    expected = build_weighted_program(analysis, "parameters", weights_prior=True).text
    build_grouped_program(analysis, {"a": 3}, Granularity.ROW)
    assert build_weighted_program(analysis, "parameters", weights_prior=True).text == expected


def test_correlation_matrix_as_an_effect_is_rejected():
    with pytest.raises(WeightingError, match=r"`a`.*corr_matrix"):
        group_text(build_text("model { }", "array[J] corr_matrix[2] a;"), effect_size=12)


def evaluate_slots(text, points, effect_size=3):
    """Return the terms of each slot vector at each point, as the gradient in one weight per term."""
    model, program = bbstan.Model(text, DATA, "embedded"), group_text(text, effect_size=effect_size)
    data = program.build_data(np.arange(program.term_count), program.term_count)
    loaded = model.load_variant(program.source.text, data, jacobian=False)
    terms = loaded.log_density(np.hstack([points, np.ones((len(points), program.term_count))]), False)[1]
    return [terms[:, model.dims :][:, term_range] for _, term_range in program.iter_slot_ranges()]


POOL = "void pool_lp(real a, real tau) { a ~ normal(0, tau); }"
DENSITY_FORMS = {
    "vectorised": "a ~ normal(0, tau);",
    "a loop": "for (j in 1:J) a[j] ~ normal(0, tau);",
    "a loop with a second statement": "for (j in 1:J) { a[j] ~ normal(0, tau); a[j] ~ logistic(0, 1); }",
    "a loop with an accumulator": "real lp = 0; "
    "for (j in 1:J) { lp += normal_lpdf(a[j] | 0, tau); a[j] ~ logistic(0, 1); } target += lp;",
    "a while loop": "int j = 0; while (j < J) { j += 1; a[j] ~ normal(0, tau); }",
    "slices of different lengths": "for (j in 1:2) a[j:2 * j - 1] ~ normal(0, tau);",
    "a function in a loop": "for (j in 1:J) pool_lp(a[j], tau);",
}


@pytest.mark.parametrize("name", DENSITY_FORMS)
def test_each_slot_multiplies_the_density_of_one_element(name):
    points = np.random.default_rng(1).normal(size=(2, 4))
    slots = evaluate_slots(build_text(f"model {{ {DENSITY_FORMS[name]} }}", functions=POOL), points)
    expected = np.diff(stats.norm.logpdf(points[:, 1:], 0, np.exp(points[:, :1])), axis=0)
    assert any(np.diff(terms[:, :3], axis=0) == pytest.approx(expected) for terms in slots)
    assert not any(terms[:, 3:].any() for terms in slots)


@pytest.mark.parametrize(
    ("effect", "effect_size"),
    [
        ("real<upper=2> a;", 1),
        ("array[J, 2] real<lower=0> a;", 6),
        ("matrix<lower=-1, upper=3>[2, J] a;", 6),
        ("vector<lower=y>[N] a;", 6),
        ("array[2] vector<lower={y, -y}>[N] a;", 12),
        ("vector<offset=1, multiplier=tau>[J] a;", 3),
        ("array[J] ordered[2] a;", 6),
        ("array[J] positive_ordered[2] a;", 6),
        ("array[2] simplex[3] a;", 6),
    ],
)
def test_jacobian_terms_sum_to_the_jacobian_that_stan_adds(effect, effect_size):
    text = build_text("model { }", effect)
    model = bbstan.Model(text, DATA, "embedded")
    points = np.random.default_rng(2).normal(size=(2, model.dims))
    (terms,) = evaluate_slots(text, points, effect_size)
    expected = model.log_density(points) - points[:, 0]  # Without the Jacobian of tau.
    assert np.diff(terms.sum(axis=1)) == pytest.approx(np.diff(expected))
