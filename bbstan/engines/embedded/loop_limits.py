"""Limits on the iterations of nested loops, which stanli unrolls at loading with time and memory for each."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from bbstan.engines.protocol import UnsupportedProgramError
from bbstan.errors import LimitExceededError
from bbstan.frontend import Program, ast
from bbstan.frontend.constant_evaluation import evaluate_constant


class _LoopLimits(NamedTuple):
    """In iterations of the innermost loop of a nest. Unrolling one takes about 25 microseconds."""

    max_iterations: int = 10**10
    """A single evaluation of more takes minutes on any engine."""
    max_embedded_iterations: int = 3 * 10**7
    """Unrolling more takes over 10 GB."""
    max_shallow_depth: int = 4
    max_deep_iterations: int = 10**5
    """Only the innermost loop can be vectorised, so a deeper nest with more iterations loads faster on CmdStan."""


_LIMITS = _LoopLimits()


def check_loop_counts(program: Program, data: Mapping[str, Any]) -> None:
    """Raise `LimitExceededError` or `UnsupportedProgramError` for a nest of loops with too many iterations.

    Only loops that are certain to run count: their bounds are literals or data, and no branch or jump skips them.
    """
    blocks = ("transformed data", "transformed parameters", "model", "generated quantities")
    worklist = [(statement, 0, 1) for block in blocks for statement in program.get_statements(block)]
    largest: tuple[int, int, ast.Stmt] | None = None
    for statement, depth, iteration_count in worklist:
        if not isinstance(statement, ast.For | ast.Block):
            continue
        if isinstance(statement, ast.For):
            low, high = (evaluate_constant(bound, data) for bound in (statement.low, statement.high))
            if low is None or high is None or _has_jump(statement):
                continue
            depth, iteration_count = depth + 1, iteration_count * max(0, int(high) - int(low) + 1)
            is_deep = depth > _LIMITS.max_shallow_depth
            limit = _LIMITS.max_deep_iterations if is_deep else _LIMITS.max_embedded_iterations
            if iteration_count > max(limit, largest[0] if largest else 0):
                largest = iteration_count, depth, statement
        children = (child for child in statement.children if isinstance(child, ast.Stmt))
        worklist += [(child, depth, iteration_count) for child in children]
    if largest is None:
        return
    iteration_count, depth, loop = largest
    description = f"{depth} nested loops run {iteration_count:,} iterations"
    if iteration_count > _LIMITS.max_iterations:
        raise LimitExceededError(
            f"{program.locate_node(loop)}: {description} in each evaluation, and the limit is "
            f"{_LIMITS.max_iterations:,}. Reduce the number of loops or their bounds."
        )
    raise UnsupportedProgramError(f"{description}, which is too many to unroll")


def _has_jump(loop: ast.Stmt) -> bool:
    return any(isinstance(node, ast.Break | ast.Continue) for node in loop.walk())
