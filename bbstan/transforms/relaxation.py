"""The relaxed program: the user's program without the sum-to-zero constraints on its effects.

A constraint connects all groups, and the relaxed effects are independent. Whether the two programs describe the same
model is for `model.marginal.constraints` to verify, so a rewrite here is only a hypothesis.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from bbstan.analysis.dataflow.frames import DataFlow
from bbstan.analysis.dataflow.values import CONSTANT
from bbstan.analysis.effects.constraints import find_effect_sums
from bbstan.frontend import Program, Source, ast
from bbstan.frontend.ast import Expr, Node
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.rewriting import Replacement, build_expression


class ConstraintKind(Enum):
    DECLARED = auto()
    """`sum_to_zero_vector[J] z`, which becomes a `vector`."""
    CENTRING = auto()
    """`z - mean(z)`. The mean becomes 0."""
    SOFT = auto()
    """`sum(z) ~ normal(0, 0.001 * J)`. The sum becomes 0."""
    LAST_ELEMENT = auto()
    """`append_row(z, -sum(z))`. `z` gets one more element, which replaces the negated sum."""
    FREE_ELEMENTS = auto()
    """The same where the density is on `z`, and not on the whole vector. The new element gets a density too."""


@dataclass(frozen=True)
class RelaxedProgram:
    """It has the original's parameters in the same order, and no generated quantities."""

    source: Source
    kinds: Mapping[str, ConstraintKind]
    """The constraint of each relaxed parameter."""
    added_indices: Mapping[str, int] = field(default_factory=dict)
    """For each parameter that has one more element than in the original, that element's index: 0 or -1."""


def iter_relaxed_programs(flow: DataFlow, names: Collection[str]) -> Iterator[RelaxedProgram]:
    """Yield a program for each interpretation of the constraints on the parameters in `names`, if they have any."""
    program = flow.program
    declarations = {item.name: item for item in program.get_declarations("parameters") if item.name in names}
    declared = {name for name, item in declarations.items() if item.type_spec.kind == "sum_to_zero_vector"}
    sums = find_effect_sums(flow, declarations.keys() - declared)
    summed = frozenset().union(*sums.values())
    kinds = dict.fromkeys(declared, ConstraintKind.DECLARED)
    if not summed:
        if declared:
            yield RelaxedProgram(_create_builder(program, declared, {}).to_source(), kinds)
        return

    zeros: dict[Node, Replacement] = {
        node: ast.RealLiteral("0.0") if isinstance(node, Expr) else ast.Skip() for node in sums
    }
    source = _create_builder(program, declared, zeros).to_source()
    for kind in (ConstraintKind.CENTRING, ConstraintKind.SOFT):
        yield RelaxedProgram(source, kinds | dict.fromkeys(summed, kind))

    is_plain_sum = all(isinstance(node, ast.Call) and node.function == "sum" for node in sums)
    if is_plain_sum and all(len(declarations[name].type_spec.shape) == 1 for name in summed):
        replacements: dict[Node, Replacement] = {}
        densities: list[ast.TargetIncrement] = []
        added_indices = {}
        for name in sorted(summed):
            calls = [node for node in sums if name in sums[node]]
            is_first = _is_first_element(program, calls)
            added_indices[name] = 0 if is_first else -1
            new_replacements, new_densities = _lengthen_parameter(flow, declarations[name], calls, is_first)
            replacements |= new_replacements
            densities += new_densities
            kinds[name] = ConstraintKind.FREE_ELEMENTS if new_densities else ConstraintKind.LAST_ELEMENT
        builder = _create_builder(program, declared, replacements)
        builder.append_statements("model", densities)
        yield RelaxedProgram(builder.to_source(), kinds, added_indices)


def _create_builder(
    program: Program, declared: Collection[str], replacements: Mapping[Node, Replacement]
) -> ProgramBuilder:
    """Apply `replacements`, and remove the constraint from the types of `declared` and of derived variables."""
    declarations = [item for item in program.get_declarations("parameters") if item.name in declared]
    type_specs = [
        item.type_spec for item in (*declarations, *program.get_declarations("transformed parameters"))
    ]
    vectors = {item: replace(item, kind="vector") for item in type_specs if item.kind == "sum_to_zero_vector"}
    builder = ProgramBuilder(program)
    builder.remove_block("generated quantities")
    builder.replace_nodes({**replacements, **vectors})
    return builder


def _is_first_element(program: Program, sums: Collection[Node]) -> bool:
    """Return True for `append_row(-sum(z), z)` and `u[1] = -sum(z)`. The groups must keep the program's order."""
    for node in program.iter_nodes():
        match node:
            case ast.Call("append_row" | "append_col", (first, _)) | ast.Assign(
                ast.Index(_, (ast.IntLiteral(1),)), _, first
            ) if any(descendant in sums for descendant in first.walk()):
                return True
    return False


def _lengthen_parameter(
    flow: DataFlow, declaration: ast.Declare, sums: Collection[Node], is_first: bool
) -> tuple[dict[Node, Replacement], list[ast.TargetIncrement]]:
    """Add an element that stands for a parameter's negated sum. Return the edits and any new density."""
    symbol, (size,) = declaration.symbol, declaration.type_spec.shape
    match size:
        case ast.Binary("-", new_size, ast.IntLiteral(1)):
            pass
        case _:
            new_size = build_expression("$n + 1", n=size)
    nodes = list(flow.program.iter_nodes("transformed parameters", "model"))
    replacements = _rewrite_references(nodes, symbol, new_size, is_first) | {size: new_size}
    element = build_expression("$z[$i]", z=symbol, i=1 if is_first else new_size)
    for node in nodes:
        if node in sums:
            # Any other parameter in the sum is taken for a scale, as in `-sum(tau * z)`.
            product = build_expression("-$element", element=element)
            for scale in sorted(flow.main.values.get(node, CONSTANT).parameters - {symbol.name}):
                product = build_expression("$product * $scale", product=product, scale=scale)
            replacements[node] = product
        elif isinstance(node, ast.Call) and node.definition:
            replacements |= _lengthen_argument(node, symbol, sums, is_first)

    # A normal density of the J - 1 free elements alone implies one for the other, with J + 1 times the variance.
    scaled_element = build_expression("$element / sqrt($n + 1.0)", element=element, n=new_size)
    densities = [
        ast.TargetIncrement(ast.Call(node.function, (scaled_element, *node.arguments[1:])))
        for node in nodes
        if isinstance(node, ast.Call)
        and node.suffix
        and (root := ast.get_root_name(node.arguments[0]))
        and root.symbol is symbol
    ]
    return replacements, densities


def _lengthen_argument(
    call: ast.Call, symbol: ast.Symbol, sums: Collection[Node], is_first: bool
) -> dict[Node, Replacement]:
    """Pass the whole lengthened parameter to a function that holds one of `sums`, and rewrite that function."""
    assert call.definition
    nodes = list(call.definition.body.walk())
    inner_sums = [node for node in nodes if node in sums]
    for actual, formal in zip(call.bound_arguments, call.definition.arguments, strict=True):
        if inner_sums and isinstance(actual, ast.Name) and actual.symbol is symbol:
            size = build_expression("num_elements($v)", v=formal.symbol)
            total = build_expression("-$v[$i]", v=formal.symbol, i=1 if is_first else size)
            references = _rewrite_references(nodes, formal.symbol, size, is_first)
            return references | dict.fromkeys(inner_sums, total) | {actual: actual}
    return {}


def _rewrite_references(
    nodes: Collection[Node], symbol: ast.Symbol, new_size: Expr, is_first: bool
) -> dict[Node, Replacement]:
    """Make the references to a lengthened variable select its original elements."""
    template = "$z[2:$n]" if is_first else "$z[1:$n - 1]"
    replacements: dict[Node, Replacement] = {
        node: build_expression(template, z=symbol, n=new_size)
        for node in nodes
        if isinstance(node, ast.Name) and node.symbol is symbol
    }
    for node in nodes:
        match node:
            case ast.Index(ast.Name() as base, (index,)) if (
                base.symbol is symbol and not index.type.array_rank
            ):
                del replacements[base]  # One element needs no slice.
                if is_first:
                    replacements[index] = build_expression("$i + 1", i=index)
    return replacements
