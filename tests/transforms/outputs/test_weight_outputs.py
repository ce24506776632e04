"""Expected output of the pass that weights generated quantities. No test here runs Stan.

Each file in `expected/` holds a program, a line of dashes, and the pass's classification and rewritten program.
`tests/model/weighted/test_weighted_outputs.py` checks the values that such programs compute.
"""

from pathlib import Path

import numpy as np
import pytest

from bbstan.frontend import Source, parse
from bbstan.transforms.outputs.layout import CountVariable, RowGroup, WeightLayout
from bbstan.transforms.outputs.program import weight_outputs

SEPARATOR = "// ----------\n"
ROW_COUNT = 10
DATA = {
    "N": ROW_COUNT,
    "y": np.linspace(-1, 1, ROW_COUNT),
    "treated": np.arange(ROW_COUNT) < 4,
    "treated_count": 4,
    "group": np.repeat([1, 2], [3, 7]),
    "group_size": np.array([3, 7]),
}
LAYOUT = WeightLayout((RowGroup(("N",), np.arange(ROW_COUNT)),))


def transform_program(text, data=DATA, layout=LAYOUT):
    return weight_outputs(parse(Source.from_text(text)), data, layout)


def create_program(outputs, transformed_data="vector[N] z = x;"):
    return f"""data {{ int N; vector[N] x; vector[N] y; }} transformed data {{ {transformed_data} }}
        parameters {{ real b; }} model {{ y ~ normal(b * z, 1); }} generated quantities {{ {outputs} }}"""


def format_result(result):
    lines = [f"// {name} fails: {cause}\n" for name, cause in result.failures.items()]
    for field in ("weighted", "weighted_counts", "simulated", "fixed_summaries", "back_transforms"):
        if names := getattr(result, field):
            lines.append(f"// {field}: {', '.join(names)}\n")
    return "".join(lines) + (result.source.text if result.source else "// unchanged\n")


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("expected").iterdir()), ids=lambda path: path.stem
)
def test_expected_output(path):
    text, expected = path.read_text(encoding="utf-8").split(SEPARATOR)
    assert format_result(transform_program(text)) == expected


def test_points_are_extended_in_the_order_of_the_new_parameters():
    layout = WeightLayout(
        (RowGroup(("N",), np.array([2, 0])),),
        count_variables={"k": CountVariable(np.array([0, 0]), np.array([0, 1]), np.array([3.0, 4.0]))},
        elements={"Y": np.array([[0, 1], [2, 3]])},
    )
    text = (
        "data { int N; int k; matrix[2, 2] Y; } parameters { real b; } generated quantities { real c = k; }"
    )
    inputs = transform_program(text, {"N": 2, "k": 7}, layout).inputs
    names = [declaration.name for declaration in inputs.parameter_declarations]
    assert names == ["bb_weight_0", "bb_total_0", "bb_elements_Y", "bb_weighted_k"]
    extended = inputs.extend_points(np.array([[0.5]]), np.array([[1.0, 2.0, 3.0, 4.0]]))
    assert extended.tolist() == [[0.5, 3, 1, 4, 1, 3, 2, 4, 3 * 1 + 4 * 2]]


@pytest.mark.parametrize("statements", ["real c = slope * spread;", "real c = slope; c *= spread;"])
def test_variable_cannot_be_both_back_transform_and_weighted_summary(statements):
    outputs = f"real spread = sd(x); real slope = b / spread; {statements}"
    assert list(transform_program(create_program(outputs, "vector[N] z = x / sd(x);")).failures) == ["c"]


@pytest.mark.parametrize(
    "statements",
    [
        "".join(f"for (i{depth} in 1:2) " for depth in range(20)) + "m += 1;",
        "m = " + " + ".join(["mean(y)"] * 2000) + ";",
    ],
    ids=["loops", "expression"],
)
def test_excessive_nesting_makes_outputs_unweightable(statements):
    result = transform_program(create_program(f"real m = 0; {statements}"))
    assert result.source is None and "too deeply" in result.failures["m"]


def test_generated_names_avoid_the_programs_identifiers():
    result = transform_program(create_program("real bb_weight_0 = mean(y);"))
    assert "real bb_weight_0 = bb1_rows_mean(y, bb1_weight_0);" in result.source.text
