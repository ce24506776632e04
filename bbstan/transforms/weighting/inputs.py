"""The ways in which a weighted program receives its weights."""

from typing import Literal

from bbstan.frontend.ast import Expr
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.naming import GIVEN_WEIGHT_COUNT, GIVEN_WEIGHTS
from bbstan.frontend.rewriting import build_expression, build_statements, create_variable
from bbstan.frontend.types import VECTOR

WeightInput = Literal["parameters", "switch", "data", "readable"]
"""parameters: the weights are the last parameters, so one loaded program serves any weights.
switch: the same, unless the data give them in `GIVEN_WEIGHTS`, so that one compiled program can also be optimised.
data: the weights are data.
readable: the weights are data, and the program keeps the user's loops, comments and generated quantities."""


def declare_weights(builder: ProgramBuilder, weight_input: WeightInput, name: str, count: Expr) -> Expr:
    """Declare a vector of `count` weights, and return the expression for it."""
    weights = create_variable(name, VECTOR)
    if weight_input != "readable":
        builder.remove_block("generated quantities")
    if weight_input in ("data", "readable"):
        builder.append_statements("data", build_statements("vector<lower=0>[$n] $w;", n=count, w=name))
        return weights
    if weight_input == "switch":
        given = {"given": create_variable(GIVEN_WEIGHTS, VECTOR), "given_count": GIVEN_WEIGHT_COUNT}
        builder.append_statements(
            "data", build_statements("int $given_count; vector[$given_count] $given;", **given)
        )
        count = build_expression("$given_count > 0 ? 0 : $n", n=count, **given)
        expression = build_expression("$given_count > 0 ? $given : $w", w=weights, **given)
    else:
        expression = weights
    builder.append_statements("parameters", build_statements("vector[$n] $w;", n=count, w=name))
    return expression
