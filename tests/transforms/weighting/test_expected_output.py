"""The text of the weighted model block, for one program of each kind."""

import pytest
from weighting_table import TABLE, print_weighted

from bbstan.frontend import Source, parse
from bbstan.frontend.printer import format_statements

CASES = {
    "closed form": (
        "y ~ normal(a, s);",
        "{ int bb_1 = size(y); target += sum(bb_weight) * normal_lupdf(0 | 0, s); "
        "target += -0.5 / square(s) * dot_product(bb_weight, square(y - a)); }",
    ),
    "loop over elements": (
        "y ~ logistic(a, s);",
        "{ int bb_1 = size(y); for (bb_i in 1:bb_1) target += bb_weight[bb_i] * logistic_lupdf(y[bb_i] | a, s); }",
    ),
    "vectorised loop": (
        "for (n in 1:N) { real r = y[n] - a; target += -r * r; }",
        "{ vector[N] r = to_vector(y) - a; target += dot_product(bb_weight, -r .* r); }",
    ),
    "branch": (
        "for (n in 1:N) if (d[n]) target += normal_lpdf(y[n] | a, s);",
        "for (n in 1:N) if (d[n]) target += bb_weight[n] * normal_lpdf(y[n] | a, s);",
    ),
    "arithmetic": (
        "target += -dot_self(y - a) / 2 - N * log(s);",
        "target += -(dot_product(bb_weight, square(y - a)) / (1.0 * 2)); "
        "target += -(log(s) * sum(head(bb_weight, N)));",
    ),
    "foreach": (
        "for (v in y) v ~ logistic(a, s);",
        "{ int bb_at_v = 0; for (v in y) { bb_at_v += 1; target += bb_weight[bb_at_v] * logistic_lupdf(v | a, s); } }",
    ),
}


def format_block(text, block_name):
    return " ".join(format_statements(parse(Source.from_text(text)).get_statements(block_name)).split())


@pytest.mark.parametrize("name", CASES)
def test_weighted_model_block(name):
    model, expected = CASES[name]
    assert (
        format_block(print_weighted(TABLE.analyze_text(TABLE.create_program(model)), "parameters"), "model")
        == expected
    )


def test_a_function_is_copied_with_its_weights_as_an_argument():
    function = "real kernel(vector v, real a) { return -dot_self(v - a); }"
    text = print_weighted(
        TABLE.analyze_text(TABLE.create_program("target += kernel(y, a);", functions=function)), "parameters"
    )
    assert format_block(text, "model") == "target += bb_1_kernel(y, a, bb_weight);"
    assert format_block(text, "functions").endswith(
        "real bb_1_kernel(vector v, real a, vector bb_given_1_) "
        "{ { real bb_sum = 0; bb_sum += -dot_product(bb_given_1_, square(v - a)); return bb_sum; } }"
    )
