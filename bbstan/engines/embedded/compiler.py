"""Compile Stan text to MIR in the verified subset, or raise `UnsupportedProgramError`."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import count, takewhile
from typing import Literal

from bbstan.engines.embedded import mir
from bbstan.engines.embedded.library import CompiledProgram, LoopNest
from bbstan.engines.embedded.mir_codec import encode_program
from bbstan.engines.embedded.passes import optimizations, repairs, stale_values, subset
from bbstan.engines.embedded.passes.all_branches import take_all_branches
from bbstan.engines.embedded.passes.dependence import Dependence
from bbstan.engines.embedded.passes.inlining import inline_functions
from bbstan.engines.embedded.passes.substitutes import request_integer_sums
from bbstan.engines.embedded.passes.vectorization import vectorize_loops
from bbstan.engines.embedded.stanc import translate_program
from bbstan.engines.protocol import UnsupportedProgramError

Sections = Literal["all", "density", "outputs"]
"""Which of the log density and the outputs to keep. stanli spends as long on loading one as on the other."""


@lru_cache(maxsize=64)
def compile_program(
    text: str, jacobian: bool, has_random_data: bool, takes_all_branches: bool, sections: Sections
) -> CompiledProgram:
    """With `has_random_data`, no `_rng` is substituted, so that both engines draw the same transformed data.

    With `takes_all_branches`, the result is only for finding size mismatches: see `passes/all_branches.py`.
    """
    try:
        program = _translate_expressions(text, has_random_data, sections)
        if takes_all_branches:
            take_all_branches(program)
        if not jacobian:
            repairs.remove_jacobian(program)
        return _compile_statements(program)
    except RecursionError:
        raise UnsupportedProgramError("an expression or statement is nested too deeply") from None


def _translate_expressions(text: str, has_random_data: bool, sections: Sections) -> mir.Program:
    program = translate_program(text)
    if sections != "all":
        _keep_only_parameters(program.outputs if sections == "density" else program.log_density)
    inline_functions(program, substitutes_generators=not has_random_data)
    if request_integer_sums(program.outputs):
        inline_functions(program, substitutes_generators=not has_random_data)
    repairs.repair_calls(program)
    subset.check_expressions(program)
    return program


def _keep_only_parameters(section: list[mir.Statement]) -> None:
    """Keep the statements up to the last parameter's declaration, and those that write the parameters."""
    end = max((index + 1 for index, node in enumerate(section) if mir.is_parameter(node)), default=0)
    # A branch on stanc's flags follows the parameters' writes.
    before_branch = takewhile(lambda node: not isinstance(node, mir.If), section[end:])
    section[end:] = list(filter(mir.only_writes_outputs, before_branch))


def prepare_for_tracing(text: str, sections: Sections) -> mir.Program:
    """Return a new tree with no user-defined functions, and with the loops that stanli would be given."""
    program = _translate_expressions(text, False, sections)
    for section in (program.log_density, program.outputs):
        vectorize_loops(section, Dependence(section))
    return program


def _list_loop_nests(
    statements: list[mir.Statement], bounds: tuple[int | str | None, ...] = ()
) -> Iterator[LoopNest]:
    statements = [statement for statement in statements if not mir.only_writes_outputs(statement)]
    if bounds:
        yield LoopNest(bounds, mir.count_expressions(statements))
    for statement in statements:
        match statement:
            case mir.For(upper=mir.Literal(int(bound)) | mir.Variable(bound)):
                yield from _list_loop_nests(statement.body, (*bounds, bound))
            case _:
                is_loop = isinstance(statement, mir.For | mir.While)
                for body in statement.bodies:
                    yield from _list_loop_nests(body, (*bounds, None) if is_loop else bounds)


def _compile_statements(program: mir.Program) -> CompiledProgram:
    copy_numbers = count()
    repairs.copy_aliased_values(program.transformed_data, copy_numbers)
    subset.check_statements(program.transformed_data, dependence=None)
    repairs.guard_lower_bounds(program.outputs)
    density_dependence = Dependence(program.log_density)
    procedures = [(program.log_density, density_dependence), (program.outputs, Dependence(program.outputs))]
    for section, dependence in procedures:
        vectorize_loops(section, dependence)
    fuses_iterations = optimizations.can_fuse_iterations(program.log_density, density_dependence)
    for function in program.functions:
        arguments = zip(function.argument_names, function.argument_types, strict=True)
        varying_names = [
            name for name, formal in arguments if not formal.is_data and formal.leaf != mir.Leaf.INT
        ]
        procedures.append((function.body, Dependence(function.body, varying_names)))
        fuses_iterations &= optimizations.can_fuse_iterations(*procedures[-1])
    retains_loops = True
    for procedure, dependence in procedures:
        repairs.copy_aliased_values(procedure, copy_numbers)
        subset.check_statements(procedure, dependence)
        if dependence.has_runtime_control:
            repairs.refuse_empty_conditional_values(procedure, dependence)
            retains_loops &= optimizations.can_retain_loops(procedure)
            stale_values.invalidate_stale_values(procedure, dependence)
            stale_values.clear_data_labels(procedure, dependence)
            stale_values.release_branch_locals(procedure, dependence)
    data_names = {node.name for node in program.transformed_data if isinstance(node, mir.Declare)}
    for section, dependence in procedures[:2]:
        if dependence.has_runtime_control:
            stale_values.bind_data_first(section, data_names)
    return CompiledProgram(
        encode_program(program),
        tuple(program.data_types),
        fuses_iterations,
        retains_loops,
        can_reject=any(
            isinstance(node, mir.CallStatement) and node.name in ("FnReject", "FnFatalError")
            for procedure in program.procedures
            for node in mir.list_statements(procedure)
        ),
        has_parameter_branches=any(dependence.has_varying_branches for _, dependence in procedures[:2]),
        density_loops=tuple(_list_loop_nests(program.log_density)),
        output_loops=tuple(_list_loop_nests(program.outputs)),
    )
