"""The entry point: build the program that computes the outputs under weights."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bbstan.analysis.rescaling import analyse_rescaling
from bbstan.analysis.use_def import find_assigned_symbols, find_model_dependencies, find_reachable_symbols
from bbstan.errors import LimitExceededError
from bbstan.frontend import Program, Source
from bbstan.frontend.ast import Node, Stmt, Symbol
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.printer import format_expression
from bbstan.frontend.types import INT
from bbstan.transforms.outputs.divisors import find_index_array_sizes, recompute_group_sizes
from bbstan.transforms.outputs.inputs import WeightInputs
from bbstan.transforms.outputs.layout import WeightLayout
from bbstan.transforms.outputs.sample_data import (
    classify_data_variable,
    classify_fixed_variable,
    find_linked_data,
    is_row_count,
)
from bbstan.transforms.outputs.simulation import add_second_simulation
from bbstan.transforms.outputs.stan_functions import build_library
from bbstan.transforms.outputs.state import OUTPUT_BLOCKS, Frame, find_identifiers
from bbstan.transforms.outputs.statements import Translator
from bbstan.transforms.outputs.totals import FOLLOWS_WEIGHTS, recompute_totals
from bbstan.transforms.outputs.values import ANY_RANDOM_NUMBER, CountKind, Trait, Value
from bbstan.transforms.outputs.variables import declare_variable

MAX_PASSES = 10
"""Passes over the program, towards the fixed point of `State.requirements`."""


class DataRoles(NamedTuple):
    """The data that an output reads, other than sizes."""

    resampled: tuple[str, ...]
    fixed: tuple[str, ...]


@dataclass(frozen=True)
class OutputsProgram:
    """The rewritten program, and the classification of the transformed parameters and generated quantities."""

    source: Source | None
    """None if the original program computes the weightable outputs correctly under any weights."""
    inputs: WeightInputs
    failures: Mapping[str, str]
    """The outputs that cannot be weighted, each with the reason."""
    weighted_counts: Mapping[str, str] = field(default_factory=dict)
    """For an integer output that is real under weights, the variable that holds its value."""
    weighted: Sequence[str] = ()
    """The outputs that follow the weights."""
    simulated: Sequence[str] = ()
    """The outputs that summarise simulated rows, and cannot average two simulations of them."""
    deterministic: Sequence[str] = ()
    """The outputs that depend on no random number, and so must equal the original's at unit weights."""
    fixed_summaries: Sequence[str] = ()
    """The variables, and the expressions of the model block, that summarise the rows but stay fixed."""
    back_transforms: Sequence[str] = ()
    """The expressions in the outputs that stay fixed because they invert the model's centring or scaling."""
    data_roles: Mapping[str, DataRoles] = field(default_factory=dict)
    """For each output that follows the weights or reads fixed rows, which of its data are resampled."""
    normalised_shares: Sequence[str] = ()
    """The sample data that sum to 1, and are rescaled so that they also do under the weights."""
    assumed_counts: Mapping[str, str] = field(default_factory=dict)
    """The integers of the data that follow the weights as divisors, each with what it is taken to count."""


def weight_outputs(
    program: Program,
    data: Mapping[str, Any],
    layout: WeightLayout,
    weight_variable: str | None = None,
    select_table_columns: Callable[[Collection[str]], Collection[str]] = lambda names: (),
) -> OutputsProgram:
    """Weight each reduction over the observations in generated quantities and transformed parameters.

    Parameters
    ----------
    program : Program
        A program that Stan has accepted.
    data : mapping
        The values of its data block.
    layout : WeightLayout
        Which weight belongs to each observation.
    weight_variable : str, optional
        The name of the program's declared vector of weights.
    select_table_columns : callable, optional
        Returns those of the given data variables that were read from the same table as the sample.

    Returns
    -------
    OutputsProgram
    """
    inputs = WeightInputs(program, data, layout, weight_variable)
    fixed_symbols = {
        symbol for symbol in find_model_dependencies(program) if symbol.name not in layout.totals
    }
    try:
        rescaling = analyse_rescaling(program, fixed_symbols)
        state = Translator(inputs, rescaling)
        translation = _translate_to_fixed_point(state, fixed_symbols)
        # That run took every candidate for sample data, which shows how the outputs combine them.
        if fixed_data := _find_fixed_data(state, select_table_columns):
            state = Translator(inputs, rescaling, fixed_data)
            translation = _translate_to_fixed_point(state, fixed_symbols)
        return _classify_outputs(state, _print_program(state, *translation), fixed_symbols)
    except (LimitExceededError, RecursionError):
        pass
    outputs = [
        node.name for node in program.get_declarations(*OUTPUT_BLOCKS) if node.symbol not in fixed_symbols
    ]
    cause = "the program's loops and calls nest too deeply to analyse"
    return OutputsProgram(None, inputs, dict.fromkeys(outputs, cause))


_Translation = tuple[dict[str, tuple[Stmt, ...]], dict[str, Sequence[Stmt]]]


def _find_fixed_data(
    state: Translator, select_table_columns: Callable[[Collection[str]], Collection[str]]
) -> set[Symbol]:
    """Return the data that have the size of the rows, but are not part of the sample."""
    layout, program = state.inputs.layout, state.program
    candidates = {
        node.symbol for node in program.get_declarations("data") if state.store[node.symbol].value.sources
    }
    observed_names = {
        *layout.untraced_variables,
        *(name for group in layout.groups for name in group.variables),
    }
    sample = state.model_symbols | {symbol for symbol in candidates if symbol.name in observed_names}
    if unlinked := candidates - find_linked_data(state, sample):
        columns = select_table_columns([symbol.name for symbol in unlinked])
        sample |= {symbol for symbol in unlinked if symbol.name in columns}
    return candidates - find_linked_data(state, sample)


def _translate_to_fixed_point(state: Translator, fixed_symbols: Set[Symbol]) -> _Translation:
    for _ in range(MAX_PASSES):
        requirement_count = state.requirements.size
        translation = _translate_program(state, fixed_symbols)
        if state.requirements.size == requirement_count:
            return translation
    raise LimitExceededError(f"the translation did not converge in {MAX_PASSES} passes.")


def _translate_program(state: Translator, fixed_symbols: Set[Symbol]) -> _Translation:
    """Make one pass. Return the translated blocks, and the definitions of the recomputed totals."""
    program = state.program
    state.start_pass()
    for declaration in program.get_declarations("data"):
        declare_variable(state, declaration.symbol)
        state.store_variable(classify_data_variable(state, state.store[declaration.symbol]))
    blocks = {"transformed data": _translate_block(state, "transformed data")}
    state.fixed_counts = find_index_array_sizes(state)
    totals = recompute_group_sizes(state)
    totals |= recompute_totals(state, state.summaries)
    _translate_block(state, "parameters")
    blocks |= {block: _translate_block(state, block, fixed_symbols) for block in OUTPUT_BLOCKS}
    if state.has_second_simulation:
        blocks["generated quantities"] = add_second_simulation(state, blocks["generated quantities"])
    return blocks, totals


def _translate_block(
    state: Translator, block: str, fixed_symbols: Set[Symbol] | None = None
) -> tuple[Stmt, ...]:
    """Translate a block in which `fixed_symbols`, by default all of its variables, do not follow the weights."""
    statements = state.program.get_statements(block)
    if fixed_symbols is None:
        fixed_symbols = find_assigned_symbols(*statements)
    translation = state.translate_block(Frame(block, fixed_symbols), statements)
    for declaration in state.program.get_declarations(block):
        if declaration.symbol in fixed_symbols:
            variable = state.store[declaration.symbol]
            symbol, value, inputs = variable.symbol, variable.value, state.inputs
            if all(used.name != inputs.weight_variable for used in value.reads):
                is_selection = is_row_count(state, symbol) or any(
                    axis.is_subset for axis in value.axes.values()
                )
                if (Trait.WEIGHTED in value.traits or value.failure) and not is_selection:
                    state.fixed_summaries.append(symbol)
                is_observed = (
                    symbol.name in inputs.layout.untraced_variables or symbol.name in inputs.layout.elements
                )
                if value.traits & FOLLOWS_WEIGHTS and not value.length_of and not is_observed:
                    state.summaries.add(symbol)
            state.store_variable(classify_fixed_variable(state, variable))
    return translation


def _print_program(
    state: Translator, blocks: Mapping[str, tuple[Stmt, ...]], totals: Mapping[str, Sequence[Stmt]]
) -> Source | None:
    program, outputs = state.program, [statement for block in OUTPUT_BLOCKS for statement in blocks[block]]
    if not state.uses_generated_names(*outputs):
        return None
    builder = ProgramBuilder(program)
    builder.blocks |= {
        block: body for block, body in {**blocks, "model": ()}.items() if program.has_block(block)
    }
    builder.prepend_statements(next(filter(program.has_block, OUTPUT_BLOCKS)), _select_used(totals, outputs))
    builder.append_statements("data", state.inputs.data_declarations)
    builder.append_statements("parameters", state.inputs.parameter_declarations)
    functions = {
        name: [definition]
        for name, definition in (build_library(state.inputs.prefix) | state.functions).items()
    }
    statements = [statement for body in builder.blocks.values() for statement in body]
    builder.append_statements("functions", _select_used(functions, statements))
    return builder.to_source()


def _select_used(definitions: Mapping[str, Sequence[Stmt]], statements: Iterable[Stmt]) -> list[Stmt]:
    """Return the definitions of the names that `statements` refer to, directly or transitively, in their order."""
    used_names: set[str] = set()
    while new_names := (find_identifiers(statements) & definitions.keys()) - used_names:
        used_names |= new_names
        statements = [statement for name in new_names for statement in definitions[name]]
    return list(
        dict.fromkeys(node for name, body in definitions.items() if name in used_names for node in body)
    )


def _find_data_roles(state: Translator, value: Value) -> DataRoles:
    """Follow an output's variables back to the data, or to a summary that stays fixed."""
    fixed_totals = {symbol for symbol in state.fixed_summaries if not state.store[symbol].value.axes}
    graph = {symbol: used for symbol, used in state.dependencies.items() if symbol not in fixed_totals}
    symbols, is_weighted = (
        find_reachable_symbols(graph, value.reads),
        Trait.WEIGHTED in value.to_real().traits,
    )
    resampled, fixed = [], []
    for node in state.program.get_declarations("data", "transformed data"):
        if node.symbol in symbols and node.symbol not in graph:
            datum = state.store[node.symbol].value
            is_sample = datum.axes or datum.has_count(CountKind.DATA) or node.name in state.assumed_counts
            if is_weighted and is_sample:
                resampled.append(node.name)
            elif node.symbol.type != INT or node.symbol in state.fixed_summaries:
                fixed.append(node.name)
    return DataRoles(tuple(resampled), tuple(fixed))


def _classify_outputs(state: Translator, source: Source | None, fixed_symbols: Set[Symbol]) -> OutputsProgram:
    outputs = {
        node.name: state.store[node.symbol].value for node in state.program.get_declarations(*OUTPUT_BLOCKS)
    }
    failures = {name: failure for name, value in outputs.items() if (failure := value.to_real().failure)}
    outputs = {name: value for name, value in outputs.items() if name not in failures}
    model_names = {symbol.name for symbol in fixed_symbols}
    reads = frozenset().union(*(value.reads for value in outputs.values()))
    fixed_names = [
        symbol.name for symbol in state.fixed_summaries if symbol.type.base != "int" or symbol in reads
    ]
    return OutputsProgram(
        source,
        state.inputs,
        failures,
        weighted_counts={
            name: format_expression(value.count.expression) for name, value in outputs.items() if value.count
        },
        weighted=[name for name, value in outputs.items() if Trait.WEIGHTED in value.to_real().traits],
        simulated=[name for name, value in outputs.items() if Trait.SINGLE_SIMULATION in value.traits],
        deterministic=[name for name, value in outputs.items() if ANY_RANDOM_NUMBER not in value.reads],
        fixed_summaries=fixed_names + _quote_nodes(state.program, state.rescaling.model_statistics),
        back_transforms=_quote_nodes(state.program, (site[0] for site in state.rescaling.back_transforms)),
        data_roles={
            name: _find_data_roles(state, value)
            for name, value in outputs.items()
            if Trait.WEIGHTED in value.to_real().traits or (value.is_fixed_rows and name not in model_names)
        },
        normalised_shares=[
            symbol.name
            for symbol in state.inputs.normalised_shares
            if symbol not in state.fixed_data and symbol in reads
        ],
        assumed_counts=state.assumed_counts,
    )


def _quote_nodes(program: Program, nodes: Iterable[Node]) -> list[str]:
    """Return the distinct source texts of these nodes, in the order of the program."""
    return list(dict.fromkeys(map(program.quote_node, sorted(nodes, key=lambda node: node.span or ()))))
