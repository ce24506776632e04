"""Reading of the `program` and `data` arguments of `Model`."""

from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from os import PathLike
from typing import Any

from bbstan.analysis.intercept import has_intercept
from bbstan.data import Design, MatchedData, match_data, read_column
from bbstan.engines.loading import validate_program
from bbstan.errors import ArgumentError, DataError, ProgramError
from bbstan.frontend import Program, Source, ast, get_data_variables, read_source, upgrade_source
from bbstan.frontend.printer import format_expression
from bbstan.frontend.program import OUTPUT_BLOCKS
from bbstan.runtime.console import log_message

AxisLabels = Mapping[str, Sequence[Sequence[str] | None]]


def read_program(path_or_code: object) -> Program:
    """Return the validated program from a path or from code, upgrading removed syntax if Stan rejects it."""
    source = _to_source(path_or_code)
    try:
        return validate_program(source)
    except ProgramError:
        upgraded = upgrade_source(source)
        if upgraded.text == source.text:
            raise
    return validate_program(upgraded)


def _to_source(path_or_code: object) -> Source:
    if isinstance(path_or_code, Source):
        return path_or_code
    if (
        isinstance(path_or_code, str)
        and "{" in path_or_code
        and path_or_code.rstrip()[-5:].lower() != ".stan"
    ):
        return Source.from_text(path_or_code)
    if isinstance(path_or_code, str | PathLike):
        return read_source(path_or_code)
    raise ArgumentError(
        f"The program must be the path of a Stan file, or Stan code, not a {type(path_or_code).__name__}."
    )


def read_data(
    program: Program,
    data: Any,
    extra: Mapping[str, Any],
    design: Mapping[str, str] | None,
    drop_missing: bool,
    weight_variable: str | None,
) -> tuple[MatchedData, DataError | None]:
    """Return the validated data, and a deferred error if only the bootstrap's weight vector is absent."""
    if design is not None and not isinstance(design, Mapping):
        raise ArgumentError('design must name the matrix that it builds, as in design={"X": "age + site"}.')
    variables, design = get_data_variables(program), design or {}
    vectors = {variable.name for variable in variables if len(variable.shape) == 1}
    columns = {name: str(text).strip("` ") for name, text in design.items() if name in vectors}
    designs = [
        Design.from_formula(name, text, has_intercept(program, name))
        for name, text in design.items()
        if name not in columns
    ]

    def match_variables(omitted: str = "") -> MatchedData:
        required = [variable for variable in variables if variable.name != omitted]
        matched = match_data(data, required, extra, designs, drop_missing, columns)
        _reject_sorted_ordinal(program, matched.sorted_text)
        for warning in matched.warnings:
            log_message(warning)
        return matched

    try:
        return match_variables(), None
    except DataError as error:
        for name in [weight_variable] if weight_variable else ["w", "weights"]:
            if name in vectors and name not in extra:
                with suppress(DataError):
                    if read_column(data, name) is None:
                        return match_variables(omitted=name), error
        raise


def _reject_sorted_ordinal(program: Program, sorted_text: list[str]) -> None:
    """Raise DataError for an ordinal variable coded in sorted order, which puts `high` before `low`."""
    if not sorted_text:
        return
    ordinal: set[str] = set()
    for node in program.iter_nodes():
        if isinstance(node, ast.Call) and node.family.startswith("ordered_") and node.arguments:
            outcome = node.arguments[0]
            ordinal |= (ast.get_root_name(outcome) or outcome).variable_names
    # Cut points, ordered effects and the steps of a monotonic effect are sized by the number of categories.
    type_specs = [declaration.type_spec for declaration in program.get_declarations("parameters")]
    ordered_sizes = {
        name
        for type_spec in type_specs
        for size in type_spec.shape[-1:]
        for name in size.variable_names
        if type_spec.kind.endswith("ordered")
        or (type_spec.kind == "simplex" and isinstance(size, ast.Binary))
    }
    for variable in get_data_variables(program):
        has_ordered_size = variable.upper is not None and variable.upper.text in ordered_sizes
        if variable.name in sorted_text and (variable.name in ordinal or has_ordered_size):
            raise DataError(
                f"{variable.source_location}: {variable.name} is ordinal, "
                "and its labels do not say which is the lowest. "
                "Code them as 1, 2, ..., or give a pandas categorical with its categories in order."
            )


def get_axis_labels(program: Program, size_labels: Mapping[str, list[str]]) -> AxisLabels:
    """Return the labels along each axis of the variables with a labelled size, such as `vector[J] a`."""
    labels = {}
    for declaration in program.get_declarations("data", *OUTPUT_BLOCKS) if size_labels else ():
        axes = [size_labels.get(format_expression(size)) for size in declaration.type_spec.shape]
        if any(axes) and declaration.type_spec.element_kind in ("int", "real"):
            labels[declaration.name] = axes
    return labels


def find_dependent_variables(program: Program, sizes: Set[str]) -> set[str]:
    """Return the data and the outputs whose declared shapes read one of `sizes`."""
    declarations = program.get_declarations("data", *OUTPUT_BLOCKS) if sizes else ()
    return {
        item.name for item in declarations for size in item.type_spec.shape if size.variable_names & sizes
    }
