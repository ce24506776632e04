"""Local rewrites of calls and assignments that stanli would compute differently from Stan."""

from collections.abc import Iterator

from bbstan.engines.embedded import mir
from bbstan.engines.embedded.mir import Leaf, Library
from bbstan.engines.embedded.passes.dependence import Dependence

_ARITHMETIC_OPERATORS = {"Plus__", "Minus__", "PMinus__", "Times__"}
_REAL_VALUED_SUFFIXES = ("_lcdf", "_lccdf", "_lpdf", "_lpmf", "log_diff_exp", "log_sum_exp")


def repair_calls(program: mir.Program) -> None:
    """Modifies calls in place, so it must run directly after inlining, when no expression is shared."""
    for procedure in program.procedures:
        for node in reversed(mir.list_expressions(procedure)):
            if isinstance(node, mir.Call) and node.library == Library.STAN:
                _repair_call(node)
            elif isinstance(node, mir.Call) and node.name == "FnLength" and node.arguments[0].type.array_rank:
                node.library, node.name = (
                    Library.STAN,
                    "size",
                )  # stanli would count the elements of every dimension
            elif isinstance(node, mir.Indexed):
                _close_open_range(node)


def _close_open_range(node: mir.Indexed) -> None:
    """`a[k:]` is empty if `k` is one past the end of the array, but stanli's interpreter raises an error."""
    if not isinstance(array := node.base, mir.Variable):
        return
    for axis, index in enumerate(node.indices[: array.type.array_rank]):
        if isinstance(index, mir.Call) and index.name == "IndexUpfrom":
            size: mir.Expression = mir.Call("size", [array], mir.INT)
            if axis:
                sizes = mir.Call("dims", [array], mir.INT._replace(array_rank=1))
                size = mir.Indexed(
                    sizes, [mir.Call("IndexSingle", [mir.create_int(axis + 1)], mir.NO_TYPE)], mir.INT
                )
            index.name, index.arguments = "IndexBetween", [*index.arguments, size]


def _repair_call(call: mir.Call) -> None:
    if call.name == "dims" and call.arguments[0].type[:2] in ((Leaf.VECTOR, 0), (Leaf.ROW_VECTOR, 0)):
        # stanli would return the two dimensions of a matrix with one row or column.
        length = mir.Call("num_elements", call.arguments, mir.INT._replace(is_data=call.type.is_data))
        call.library, call.name, call.arguments = Library.INTERNAL, "FnMakeArray", [length]
    elif call.type.leaf == Leaf.INT and call.type.is_scalar:
        _correct_type(call)
    if call.name == "student_t_lccdf" and not all(argument.type.is_scalar for argument in call.arguments):
        # stanli's interpreter reads only the first element of each argument. The lower tail is correct.
        y, nu, mu, sigma = call.arguments
        negative_y, negative_mu = (mir.create_call("PMinus__", value.type, value) for value in (y, mu))
        call.name, call.arguments = "student_t_lcdf", [negative_y, nu, negative_mu, sigma]


def _correct_type(call: mir.Call) -> None:
    """stanc labels the normaliser of a truncation as integer data, and stanli would round it inside a branch."""
    has_real_operand = call.name in _ARITHMETIC_OPERATORS and any(
        a.type.leaf == Leaf.REAL for a in call.arguments
    )
    leaf = Leaf.REAL if has_real_operand or call.name.endswith(_REAL_VALUED_SUFFIXES) else Leaf.INT
    is_data = call.type.is_data and all(argument.type.is_data for argument in call.arguments)
    call.type = mir.Type(leaf, 0, is_data, call.type.is_promoted)


def is_aliasing_assignment(statement: mir.Statement) -> bool:
    """Return True if it assigns a container whose value reads the assigned variable."""
    return (
        isinstance(statement, mir.Assign)
        and not statement.value.type.is_scalar
        and statement.name in mir.get_variable_names([statement.value])
    )


def copy_aliased_values(procedure: list[mir.Statement], copy_numbers: Iterator[int]) -> None:
    """stanli may copy element by element, so `v[2:4] = v[1:3]` would read elements that it has overwritten."""
    for body in mir.iterate_bodies(procedure):
        for index in reversed(range(len(body))):
            if isinstance(assignment := body[index], mir.Assign) and is_aliasing_assignment(assignment):
                copy = mir.create_variable(f"copy{next(copy_numbers)}__", assignment.value.type)
                body[index : index + 1] = [
                    mir.declare_variable(copy),
                    mir.Assign(copy.name, assignment.value),
                    mir.Assign(assignment.name, copy, assignment.indices),
                ]


def guard_lower_bounds(outputs: list[mir.Statement]) -> None:
    """Put a loop whose lower bound can come from a local integer array under `if (lower > -10^9)`.

    stanli scans a block of the outputs before it executes any of it. It reads such an array as uninitialised, which is
    -2^31, and would then scan two billion iterations.
    """
    statements = mir.list_statements(outputs)
    names = {
        node.name
        for node in statements
        if isinstance(node, mir.Declare) and node.sized_type.array_element == "SInt"
    }
    if not names:
        return
    names = Dependence(outputs, names).varying_names
    for body in mir.iterate_bodies(outputs):
        for index, loop in enumerate(body):
            if isinstance(loop, mir.For) and names & mir.get_variable_names([loop.lower]):
                is_initialized = mir.create_call("Greater__", mir.INT, loop.lower, mir.create_int(-(10**9)))
                body[index] = mir.If(is_initialized, [loop])


def refuse_empty_conditional_values(statements: list[mir.Statement], dependence: Dependence) -> None:
    """Make stanli fail to load a program in which a runtime branch gives a container temporary an empty value.

    A temporary takes the size of its first value that is not empty, so stanli would fill the empty one with NaN.
    """
    empty_names = mir.get_empty_declared_names(statements)
    branches = (
        [node for node in mir.list_statements(statements) if dependence.is_runtime_control(node)]
        if empty_names
        else []
    )
    assignments = set()
    for branch in branches:
        nested = mir.list_statements([branch])
        outer_names = empty_names - {node.name for node in nested if isinstance(node, mir.Declare)}
        assignments |= {
            node
            for node in nested
            if isinstance(node, mir.Assign) and node.name in outer_names and not node.indices
        }
    for body in mir.iterate_bodies(statements) if assignments else ():
        for index in reversed(range(len(body))):
            if isinstance(assignment := body[index], mir.Assign) and assignment in assignments:
                size = mir.Call(
                    "num_elements", [mir.create_variable(assignment.name, assignment.value.type)], mir.INT
                )
                is_empty = mir.create_call("Equals__", mir.INT, size, mir.create_int(0))
                body.insert(
                    index + 1, mir.If(is_empty, [mir.CallStatement("empty_result_of_a_runtime_branch", [])])
                )


def remove_jacobian(program: mir.Program) -> None:
    """stanli has no option for this. After the last parameter is read, the target is the log Jacobian alone."""
    parameter_indices = [
        index
        for index, node in enumerate(program.log_density)
        if isinstance(node, mir.Declare) and node.constraint
    ]
    if parameter_indices:
        negative_target = mir.create_call("PMinus__", mir.REAL, mir.create_call("target", mir.REAL))
        program.log_density.insert(parameter_indices[-1] + 1, mir.TargetIncrement(negative_target))
    for procedure in program.procedures:
        for call in mir.list_expressions(procedure):
            if (
                isinstance(call, mir.Call)
                and call.library == Library.STAN
                and call.name.endswith("_jacobian")
            ):
                call.name = call.name.removesuffix("_jacobian") + "_constrain"
