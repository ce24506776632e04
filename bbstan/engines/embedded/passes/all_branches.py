"""A form of a program that executes every branch that some point could take, for finding size mismatches.

Sizes never depend on the point, so a mismatch in this form is one that Stan would meet at some point, if the branch
is reachable. Its log density and outputs mean nothing.
"""

from bbstan.engines.embedded import mir
from bbstan.engines.embedded.mir import Expression, Statement
from bbstan.engines.embedded.passes.dependence import Dependence

SIZE_CHECK_MARKER = "bb_sizes"
"""The first argument of the `reject` of a size check starts with this."""


def take_all_branches(program: mir.Program) -> None:
    for section in (program.log_density, program.outputs):
        section[:] = _convert_body(section, Dependence(section))


def _convert_body(statements: list[Statement], dependence: Dependence) -> list[Statement]:
    return [converted for statement in statements for converted in _convert_statement(statement, dependence)]


def _convert_statement(statement: Statement, dependence: Dependence) -> list[Statement]:
    match statement:
        case mir.CallStatement("FnReject", [mir.Literal(str(text)), *_]) if text.startswith(
            SIZE_CHECK_MARKER
        ):
            # stanli fails to load a call of an unknown function, so no earlier rejection can hide this one.
            return [mir.CallStatement(text.strip(), [])]
        case mir.CallStatement("FnReject" | "FnFatalError" | "FnCheck"):
            return []
        case mir.If(condition, then_body, else_body):
            then_body, else_body = _convert_body(then_body, dependence), _convert_body(else_body, dependence)
            return (
                [
                    mir.If(_can_equal(condition, is_true, dependence), body)
                    for is_true, body in ((True, then_body), (False, else_body))
                    if body
                ]
                if dependence.is_varying([condition])
                else [mir.If(condition, then_body, else_body)]
            )
        case mir.While(condition, body):
            return [mir.If(_can_equal(condition, True, dependence), _convert_body(body, dependence))]
    for body in statement.bodies:
        body[:] = _convert_body(body, dependence)
    return [statement]


def _can_equal(condition: Expression, is_true: bool, dependence: Dependence) -> Expression:
    """Return a condition on the data alone that holds if `condition` can have this truth value at some point."""
    if not dependence.is_varying([condition]):
        return condition if is_true else mir.create_call("PNot__", mir.INT, condition)
    match condition:
        case mir.Call("PNot__", [operand]):
            return _can_equal(operand, not is_true, dependence)
        case mir.Logical(operator, left, right):
            operator = "&&" if (operator == "&&") == is_true else "||"
            return mir.Logical(
                operator,
                _can_equal(left, is_true, dependence),
                _can_equal(right, is_true, dependence),
                mir.INT,
            )
    return mir.create_int(1)
