"""The grouped program: every term that reads an effect has a weight, and data determine which terms share one.

Its last parameter is a vector of weights, so the gradient in a weight is the sum of the terms that take it. With one
weight per term, the program shows which effects each term reads. With one per group, the same program gives every
group's log joint density.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from bbstan.analysis.effects.hierarchy import ELEMENTWISE_KINDS, get_variate_parameters, is_data_density
from bbstan.analysis.effects.splitting import split_effect_terms
from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.analysis.terms.term import Term
from bbstan.frontend import Source, ast
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.rewriting import Rewrites, build_statements, create_variable
from bbstan.frontend.types import VECTOR
from bbstan.numerics.arrays import Ints
from bbstan.transforms.grouping.jacobians import build_jacobian_statement, has_jacobian
from bbstan.transforms.grouping.slots import (
    compute_slot_count,
    find_vectorized_operand,
    get_outermost_loop,
    select_element_slots,
    select_iteration_slot,
)
from bbstan.transforms.weighting.inputs import declare_weights
from bbstan.transforms.weighting.program import weight_terms
from bbstan.transforms.weighting.weights import TermWeights


class Granularity(Enum):
    """The part of the likelihood that takes one weight. All but ROW need an analysis whose terms are unclassified."""

    ROW = auto()
    ITERATION = auto()
    """An iteration of an outermost loop, or an element of a term outside any such loop."""
    ELEMENT = auto()


@dataclass(frozen=True)
class SlotVector:
    """The weights of terms that have no rows. Slots past those that the terms use multiply nothing."""

    length: int
    is_likelihood: bool = False
    variate_parameters: frozenset[str] = frozenset()
    """The parameters whose density or log Jacobian the terms are."""
    jacobian_parameter: str | None = None
    """Set if slot i is the log Jacobian of this parameter's coordinate i."""


@dataclass(frozen=True)
class GroupedProgram:
    """The program, and the order of its terms: the rows, then the whole prior as one term, then each slot vector."""

    source: Source
    prefix: str
    effects: tuple[str, ...]
    row_count: int
    slot_vectors: tuple[SlotVector, ...]

    @property
    def prior_index(self) -> int:
        return self.row_count

    @property
    def term_count(self) -> int:
        return self.row_count + 1 + sum(vector.length for vector in self.slot_vectors)

    def iter_slot_ranges(self) -> Iterator[tuple[SlotVector, slice]]:
        """Yield each slot vector with its range among the terms."""
        start = self.row_count + 1
        for vector in self.slot_vectors:
            yield vector, slice(start, start + vector.length)
            start += vector.length

    def build_data(self, weight_of_term: Ints, weight_count: int) -> dict[str, Any]:
        """Return the extra data under which term i takes the weight with the 0-based index `weight_of_term[i]`."""
        data: dict[str, Any] = {f"{self.prefix}weight_count": weight_count}
        ranges = [slice(0, self.row_count + 1), *(term_range for _, term_range in self.iter_slot_ranges())]
        for number, term_range in enumerate(ranges):
            data[f"{self.prefix}count_{number}"] = term_range.stop - term_range.start
            data[f"{self.prefix}indices_{number}"] = weight_of_term[term_range] + 1
        return data


def build_grouped_program(
    analysis: ProgramAnalysis, effect_sizes: Mapping[str, int], granularity: Granularity
) -> GroupedProgram:
    """Return the grouped program for the effects in `effect_sizes`, which gives their numbers of elements."""
    flow, row_count = analysis.flow, analysis.weight_count
    analysis, prefix = split_effect_terms(analysis, effect_sizes), flow.prefix
    slot_vectors: list[SlotVector] = []

    def add_slot_vector(vector: SlotVector) -> ast.Name:
        slot_vectors.append(vector)
        return _create_slot_variable(prefix, len(slot_vectors))

    rewrites, term_weights = Rewrites(), dict[Term, TermWeights]()
    for terms, is_likelihood in _partition_terms(analysis, effect_sizes, granularity):
        variates = frozenset() if is_likelihood else get_variate_parameters(terms[0])
        slots = add_slot_vector(
            SlotVector(compute_slot_count(flow, terms, effect_sizes), is_likelihood, variates)
        )
        if is_likelihood and granularity is Granularity.ITERATION and (loop := get_outermost_loop(terms[0])):
            rows = select_iteration_slot(slots, loop)
        else:
            rows = select_element_slots(slots, terms[0], f"{prefix}used_{len(slot_vectors)}", rewrites)
        term_weights |= dict.fromkeys(terms, TermWeights(slots, rows))
    builder = ProgramBuilder(flow.program)
    row_slots = _create_slot_variable(prefix, 0)
    weight_terms(
        builder, analysis, row_slots, weights_prior=True, term_weights=term_weights, rewrites=rewrites
    )

    for declaration in flow.program.get_declarations("parameters"):
        name, type_spec = declaration.name, declaration.type_spec
        if name in effect_sizes and has_jacobian(type_spec):
            jacobian_parameter = name if type_spec.kind in ELEMENTWISE_KINDS else None
            slots = add_slot_vector(
                SlotVector(effect_sizes[name], False, frozenset([name]), jacobian_parameter)
            )
            builder.append_statements("model", [build_jacobian_statement(flow, declaration, slots)])

    _declare_slot_vectors(builder, analysis, len(slot_vectors) + 1)
    return GroupedProgram(builder.to_source(), prefix, tuple(effect_sizes), row_count, tuple(slot_vectors))


def _create_slot_variable(prefix: str, number: int) -> ast.Name:
    """Vector 0 holds the weights of the rows and of the prior."""
    return create_variable(f"{prefix}slots_{number}", VECTOR)


def _declare_slot_vectors(builder: ProgramBuilder, analysis: ProgramAnalysis, count: int) -> None:
    """Declare the weights, the data of `GroupedProgram.build_data`, and the vectors that those data select."""
    prefix, declarations = analysis.flow.prefix, list[ast.Stmt]()
    weight_count = ast.Name(f"{prefix}weight_count")
    builder.append_statements("data", build_statements("int $n;", n=weight_count))
    weights = declare_weights(builder, "parameters", f"{prefix}weight", weight_count)
    for number in range(count):
        names = {"n": f"{prefix}count_{number}", "indices": f"{prefix}indices_{number}"}
        builder.append_statements("data", build_statements("int $n; array[$n] int $indices;", **names))
        slots = _create_slot_variable(prefix, number)
        declarations += build_statements("vector[$n] $slots = $w[$indices];", slots=slots, w=weights, **names)
    has_early_term = any(term.site.block == "transformed parameters" for term in analysis.terms)
    builder.prepend_statements("transformed parameters" if has_early_term else "model", declarations)


def _partition_terms(
    analysis: ProgramAnalysis, effects: Collection[str], granularity: Granularity
) -> list[tuple[list[Term], bool]]:
    """Return the terms that share each slot vector, and whether they are likelihood. Other priors take no slots."""
    rowless_terms = [term for term in analysis.terms if not term.rows]
    effect_terms = [term for term in rowless_terms if not term.parameters.isdisjoint(effects)]
    size_names = find_effect_size_names(analysis, effects)
    partition: dict[tuple[object, bool], list[Term]] = {}
    for term in rowless_terms:
        is_likelihood = granularity is not Granularity.ROW and is_data_density(term)
        if not (
            is_likelihood or term in effect_terms or is_effect_normalizer(term, effect_terms, size_names)
        ):
            continue
        key: object
        if is_likelihood and granularity is Granularity.ITERATION and (loop := get_outermost_loop(term)):
            key = loop
        elif not find_vectorized_operand(term):
            key = term.site
        elif term in effect_terms:
            key = term
        else:
            # A vectorised normaliser shares the slots of the density in the same statement.
            densities = (
                other for other in effect_terms if other.site is term.site and find_vectorized_operand(other)
            )
            key = next(densities, term)
        partition.setdefault((key, is_likelihood), []).append(term)
    return [(terms, is_likelihood) for (_, is_likelihood), terms in partition.items()]


def find_effect_size_names(analysis: ProgramAnalysis, effects: Collection[str]) -> set[str]:
    """Return the names from which the size of a container in `effects` can be read, its own included."""
    return {
        name
        for declaration in analysis.flow.program.get_declarations("parameters")
        if declaration.name in effects
        for size in declaration.type_spec.shape
        for name in size.variable_names | {declaration.name}
    }


def is_effect_normalizer(term: Term, effect_terms: Sequence[Term], size_names: set[str]) -> bool:
    """Return True if a term that reads no effect is part of the effects' density, as `- J * log(tau)` may be.

    It is if it shares a statement, a function or a loop with one of `effect_terms`, or reads the effects' size.
    """
    if not term.parameters or term.value.has_prior:
        return False
    site = term.site
    for other in effect_terms:
        is_in_same_function = site.frame is other.site.frame and site.frame.caller is not None
        if other.site is site or is_in_same_function or site.shares_loop_with(other.site):
            return True
    return not size_names.isdisjoint(site.expression.variable_names | term.context.extents)
