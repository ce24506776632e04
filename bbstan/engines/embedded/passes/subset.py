"""The subset of Stan that runs on the embedded engine, checked after the rewriting passes.

The subset is an allow-list. `benchmarks/control_flow.py` tests its statement forms and `benchmarks/differential.py`
its functions. Anything else raises `UnsupportedProgramError`, so that CmdStan runs the program.
"""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from bbstan.engines.embedded import mir
from bbstan.engines.embedded.mir import Expression, Leaf, Library, Statement
from bbstan.engines.embedded.passes.all_branches import SIZE_CHECK_MARKER
from bbstan.engines.embedded.passes.dependence import Dependence, has_mutable_upper_bound, list_extents
from bbstan.engines.embedded.passes.repairs import is_aliasing_assignment
from bbstan.engines.protocol import UnsupportedProgramError

_CALL_STATEMENTS = {"FnReject", "FnFatalError", "FnCheck", "FnWriteParam", "check_matching_dims"}
_PARALLEL_FUNCTIONS = {"map_rect", "reduce_sum", "reduce_sum_static"}
_SIZE_CHECK_PREFIXES = ("FnValidateSize", SIZE_CHECK_MARKER)


@cache
def load_verified_functions() -> frozenset[str]:
    """Return the functions and operators on which the differential sweep finds stanli and CmdStan to agree."""
    lines = Path(__file__).with_name("verified.txt").read_text(encoding="utf-8").splitlines()
    return frozenset(name for line in lines if not line.startswith("#") for name in line.split())


def get_library_functions(expressions: Iterable[Expression]) -> set[str]:
    return {node.name for node in expressions if isinstance(node, mir.Call) and node.library == Library.STAN}


def check_expressions(program: mir.Program) -> None:
    expressions = [node for procedure in program.procedures for node in mir.list_expressions(procedure)]
    if unverified := get_library_functions(expressions) - load_verified_functions():
        raise UnsupportedProgramError(
            f"it is not verified to compute {', '.join(sorted(unverified)[:3])} correctly"
        )
    for node in expressions:
        if node.type.leaf == Leaf.COMPLEX:
            raise UnsupportedProgramError("it is not verified to compute with complex numbers correctly")
        if isinstance(node, mir.UnknownExpression):
            raise UnsupportedProgramError("it does not support tuples")
        if isinstance(node, mir.Call):
            _check_call(node)
    for node in mir.list_expressions(program.transformed_data):
        if _is_generator(node) and any(map(_is_generator, mir.list_subexpressions(node.operands))):
            raise UnsupportedProgramError(
                "in transformed data it may evaluate an _rng call inside another more than once"
            )


def _is_generator(node: Expression) -> bool:
    return isinstance(node, mir.Call) and node.name.endswith("_rng")


def _check_call(call: mir.Call) -> None:
    if (
        call.name == "ordered_probit_lpmf"
        and call.arguments[0].type.array_rank
        and call.arguments[1].type.is_scalar
    ):
        raise UnsupportedProgramError(
            "it would use only the first outcome of an ordered_probit with a scalar location"
        )
    if call.library == Library.USER and mir.is_stateful(call):
        raise UnsupportedProgramError(f"{call.name} is recursive and has side effects")


def check_statements(procedure: list[Statement], dependence: Dependence | None) -> None:
    """`dependence` is None for a section that stanli's interpreter runs, where sizes may be any expression."""
    if dependence and dependence.is_varying(list_extents(procedure)):
        raise UnsupportedProgramError("a size or a slice depends on a parameter or a random number")
    if dependence and dependence.has_runtime_control:
        _check_remaining_calls(procedure)
    for statement in mir.list_statements(procedure):
        match statement:
            case mir.For() if dependence and has_mutable_upper_bound(statement):
                raise UnsupportedProgramError("the upper bound of a `for` loop can change between iterations")
            case mir.Assign() if not is_aliasing_assignment(statement):
                pass
            case mir.CallStatement(name) if name in _CALL_STATEMENTS or name.startswith(_SIZE_CHECK_PREFIXES):
                pass
            case (
                mir.Declare()
                | mir.TargetIncrement()
                | mir.Block()
                | mir.If()
                | mir.For()
                | mir.While()
                | mir.Return()
            ):
                pass
            case mir.Break() if dependence is None:
                pass
            case _:
                raise UnsupportedProgramError(
                    "it does not support one of the statements, such as `jacobian +=`"
                )


def _check_remaining_calls(procedure: list[Statement]) -> None:
    """stanli inlines these calls itself. In runtime control flow it can use stale values or lose a size."""
    for node in mir.list_expressions(procedure):
        if isinstance(node, mir.Call) and node.library == Library.USER:
            raise UnsupportedProgramError(
                f"the recursive function {node.name} is combined with a `while` or a runtime branch"
            )
    temporary_names = mir.get_empty_declared_names(procedure)
    for statement in mir.list_statements(procedure):
        if isinstance(statement, mir.Assign) and statement.name in temporary_names:
            for name in get_library_functions(mir.list_expressions([statement])) & _PARALLEL_FUNCTIONS:
                raise UnsupportedProgramError(
                    f"it can lose the size of a container from {name} in a `while` or a runtime branch"
                )
