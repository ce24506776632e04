"""Detection of multimodal constructs, and the rewriting of mixtures to single terms."""

import numpy as np
import pytest
from scipy import stats

import bbstan
from bbstan.inference.multimodal.search.program_structure import (
    generate_term_models,
    has_multimodal_construct,
)

FUNCTIONS = {
    "clamp": "real clamp(real v) { if (v > 0) return v; return 0; }",
    "robust": "real robust_lpdf(vector obs, real m) { return student_t_lpdf(obs | 3, m, 1); }",
}


def make_model(statements):
    functions = " ".join(text for name, text in FUNCTIONS.items() if name in statements)
    code = f"""functions {{ {functions} }} data {{ vector[2] y; }} parameters {{ real a; vector[2] b; }}
    model {{ {statements} }}"""
    return bbstan.Model(code, {"y": [0.5, 2.0]})


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("y ~ normal(a + b, 1);", False),
        ("a ~ cauchy(0, 1);", False),
        ("y ~ cauchy(a, 1);", True),
        ("target += student_t_lpdf(y | 3, a, 1);", True),
        ("y ~ robust(a);", True),
        ("b ~ robust(a);", False),
        ("y ~ normal(square(a), 1);", False),
        ("y ~ normal(((a - 1)) ^ 2, 1);", True),
        ("y ~ normal((a - 1) * (b + 2), 1);", True),
        ("y ~ normal((a - 1) * (y + 2), 1);", False),
        ("y ~ normal(a * sin(y), 1);", False),
        ("y ~ normal(sin(a * y), 1);", True),
        ("for (n in 1:2) if (y[n] > n) a ~ std_normal();", False),
        ("for (v in y) if (v > 1) a ~ std_normal();", False),
        ("for (v in b) if (v > 1) a ~ std_normal();", True),
        ("int count = rows(b); if (count == 1 || size(b) > 2) a ~ std_normal();", False),
        ("real v = y[1]; v *= 2; if (v > 1) a ~ std_normal();", False),
        ("vector[2] v = y; v[2] = a; if (v[2] > 1) a ~ std_normal();", True),
        ("real v = 0; real w = 0; (v, w) = (a, 1.0); if (v > 1) a ~ std_normal();", True),
        ("int sign = a > 0; if (sign) a ~ std_normal();", True),
        ("a ~ normal(clamp(y[1]), 1);", False),
        ("b ~ normal(clamp(y[1]) + clamp(a), 1);", True),
        ("target += log(exp(-square(a)) + 1);", False),
        ("target += log(exp(-square(a)) + 2 * exp(b[1]));", True),
    ],
)
def test_multimodal_construct_follows_the_data_flow(statements, expected):
    assert has_multimodal_construct(make_model(statements)) == expected


@pytest.mark.parametrize(
    "mixture",
    [
        "log_mix(0.3, {0}, {1})",
        "log_sum_exp({0}, {1})",
        "log_sum_exp([0, 0] + [{0}, {1}])",
        "log(0.3 * exp({0}) + 0.7 * exp({1}))",
    ],
)
def test_each_term_replaces_the_mixture_with_its_precedence(mixture):
    terms = "normal_lpdf(a | 0, 1) - 1", "normal_lpdf(a | 3, 2) + 1"
    variants = generate_term_models(make_model(f"target += 2 * {mixture.format(*terms)};"))
    expected = 2 * (stats.norm.logpdf(0.7, [0, 3], [1, 2]) + np.array([-1, 1]))
    assert [variant.log_density([0.7, 0, 0]) for variant in variants] == pytest.approx(expected)
