"""Names for the variables and functions that transforms add."""

from bbstan.errors import WeightingError
from bbstan.frontend import ast
from bbstan.frontend.program import Program

GIVEN_WEIGHTS, GIVEN_WEIGHT_COUNT = "bb_given", "bb_given_count"
"""The data through which one compiled program can also receive fixed weights. Engines refer to them by name."""


def choose_prefix(program: Program) -> str:
    """Return the first of `bb_`, `bb1_`, `bb2_`, ... with which no identifier of the program starts."""
    used_prefixes = set()
    for node in program.iter_nodes():
        if isinstance(node, ast.Declare | ast.Argument | ast.For | ast.ForEach | ast.FunctionDefinition):
            if node.name in (GIVEN_WEIGHTS, GIVEN_WEIGHT_COUNT):
                raise WeightingError(
                    f"{program.locate_node(node)}: bbstan reserves the name `{node.name}` for the weights. Rename it."
                )
            used_prefixes.add(node.name.partition("_")[0])
    candidates = (f"bb{number or ''}" for number in range(len(used_prefixes) + 1))
    return next(f"{prefix}_" for prefix in candidates if prefix not in used_prefixes)
