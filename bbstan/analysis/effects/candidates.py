"""The parameters that may be group effects, and the evidence on each."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from bbstan.analysis.dataflow.frames import BoundExpr, DataFlow
from bbstan.analysis.effects.hierarchy import (
    ELEMENTWISE_KINDS,
    find_likelihood_ancestors,
    get_argument_values,
    get_variate_parameters,
    is_data_density,
    is_parameter_density,
)
from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.analysis.terms.term import Term
from bbstan.frontend import ast
from bbstan.frontend.signatures import split_names

_EFFECT_KINDS = (*ELEMENTWISE_KINDS, "sum_to_zero_vector")
_LOCATION_INDEX = {
    **dict.fromkeys(("normal", "lognormal", "cauchy", "logistic", "double_exponential", "gumbel"), 1),
    **dict.fromkeys(("skew_normal", "multi_normal", "multi_normal_cholesky", "multi_normal_prec"), 1),
    **dict.fromkeys(("student_t", "multi_student_t", "multi_student_t_cholesky"), 2),
}
"""The index of each family's location among its arguments. Every other argument counts as a scale."""
_PRODUCTS = split_names(r"""
    * .* / ./ \ *= .*= /= ./= fma multiply elt_multiply dot_product diag_pre_multiply diag_post_multiply
    rows_dot_product columns_dot_product mdivide_left_tri_low mdivide_right_tri_low
""")
"""The operators and functions that multiply or divide their first two operands."""


class Hyperparameter(Enum):
    """What a candidate's density takes from other parameters. The first that applies is reported."""

    SCALE = auto()
    SHARED_SCALE = auto()
    """A scale that the likelihood also reads, as in the conjugate prior `beta ~ normal(0, 10 * sigma)`."""
    LOCATION = auto()
    NONE = auto()


@dataclass(frozen=True)
class Candidate:
    """A container of parameters that the likelihood depends on, and that has a density or an element for each row."""

    name: str
    element_count: int
    hyperparameter: Hyperparameter
    multipliers: frozenset[str]
    """The parameters that multiply it."""
    possible_scales: frozenset[str]
    """The multipliers that could be the `tau` of `tau * z`: they are smaller than it, or heterogeneous."""
    is_indexed_by_row: bool
    """True if rows select its elements, as in `a[g]`, or have one each. A regression's slopes are read whole."""
    parents: frozenset[str]
    """The other parameters that its density reads."""
    density_scales: frozenset[str]
    """The other parameters that its density reads, except as a location."""


def find_candidates(analysis: ProgramAnalysis, element_counts: Mapping[str, int]) -> list[Candidate]:
    """Return the candidates, the largest first. `element_counts` has the size of each non-empty parameter."""
    flow, terms = analysis.flow, analysis.terms
    parameters = {item.name: item.type_spec for item in flow.program.get_declarations("parameters")}
    priors, likelihood = list(filter(is_parameter_density, terms)), list(filter(is_data_density, terms))
    ancestors, outcome_size_keys = find_likelihood_ancestors(terms), _find_outcome_size_keys(flow, likelihood)

    def has_outcome_axis(name: str) -> bool:
        return any(flow.sizes.get_key(size) in outcome_size_keys for size in parameters[name].shape)

    densities = {
        name: [term for term in priors if name in get_variate_parameters(term)]
        for name, type_spec in parameters.items()
        if name in ancestors and _is_repeated(type_spec) and element_counts.get(name, 0) > 1
    }
    names_with_density = {name for name in densities if densities[name]}
    # With both bounds, a parameter has a proper uniform density.
    names = [
        name
        for name in densities
        if densities[name] or (parameters[name].lower and parameters[name].upper) or has_outcome_axis(name)
    ]
    if not names:
        return []

    products, heterogeneous = list(_iter_products(flow)), _find_heterogeneous_parameters(flow)
    heterogeneous_scales = {name for name in heterogeneous if _can_hold_scales(parameters[name])}
    candidates = []
    for name in names:
        factor_pairs = [(operand, factor) for operand, factor in products if name in operand]
        factors = frozenset().union(*(factor for _, factor in factor_pairs))
        multipliers = frozenset(
            multiplier
            for operand, factor in factor_pairs
            if operand <= names_with_density and name not in factor and parameters[name].kind in _EFFECT_KINDS
            for multiplier in factor
        )
        possible_scales = frozenset(
            multiplier
            for multiplier in multipliers & element_counts.keys()
            if element_counts[multiplier] < element_counts[name] or multiplier in heterogeneous_scales
        )
        # That the likelihood reads `s[2]` does not make `s[1]` a shared scale.
        shared_parameters = _find_separately_read_parameters(name, likelihood) - heterogeneous
        scales, locations = _find_hyperparameters(name, densities[name], factors)
        candidates.append(
            Candidate(
                name,
                element_counts[name],
                _classify_hyperparameter(scales, locations, shared_parameters),
                multipliers,
                possible_scales,
                has_outcome_axis(name) or _is_indexed_by_data(flow, name),
                frozenset().union(
                    *(term.parameters - get_variate_parameters(term) for term in densities[name])
                ),
                frozenset(scales),
            )
        )
    return sorted(candidates, key=lambda candidate: -candidate.element_count)


def select_scale_names(candidates: Iterable[Candidate], effects: Collection[str]) -> set[str]:
    """Return the parameters that multiply `effects`, or that their densities read except as a location."""
    return {
        name
        for item in candidates
        if item.name in effects
        for name in item.density_scales | item.possible_scales
    }


def has_arithmetic_likelihood(analysis: ProgramAnalysis) -> bool:
    """Return True if the likelihood calls no density of the data."""
    return not any(term.value.variates for term in analysis.terms if is_data_density(term))


def _is_repeated(type_spec: ast.TypeSpec) -> bool:
    """Return True for a container of exchangeable parts. A single simplex or correlation matrix is not one."""
    has_parts = bool(type_spec.array_rank) or type_spec.kind in _EFFECT_KINDS
    return has_parts and type_spec.element_kind == "real"


def _can_hold_scales(type_spec: ast.TypeSpec) -> bool:
    transforms = (type_spec.lower, type_spec.upper, type_spec.offset, type_spec.multiplier)
    return type_spec.kind == "simplex" or any(transforms)


def _find_heterogeneous_parameters(flow: DataFlow) -> set[str]:
    """Return the parameters whose elements have different roles, as `sd[1]` and `sd[2]` or shares of a variance do."""
    names = set()
    for node in flow.main.values:
        match node:
            case ast.Index(ast.Name(name), (ast.IntLiteral(), *_)):
                names.add(name)
    declarations = flow.program.get_declarations("parameters")
    return {item.name for item in declarations if item.name in names or item.type_spec.kind == "simplex"}


def _find_separately_read_parameters(name: str, likelihood: Sequence[Term]) -> set[str]:
    """Return the parameters of the likelihood's arguments that do not depend on `name`, such as a residual sd."""
    parameter_sets = [value.parameters for term in likelihood for value in get_argument_values(term)]
    return set().union(*(parameters for parameters in parameter_sets if name not in parameters))


def _find_hyperparameters(
    name: str, densities: Sequence[Term], factors: frozenset[str]
) -> tuple[set[str], set[str]]:
    """Return the scales and the locations. `factors` multiply or divide `name` anywhere in the program."""
    scales: set[str] = set()
    locations: set[str] = set()
    for term in densities:
        families = [density.family for density in term.value.densities]
        location_index = _LOCATION_INDEX.get(families[0]) if len(families) == 1 else None
        variate, *arguments = get_argument_values(term)
        # The scale may be in the variate, as in `(u / tau) ~ std_normal()`, or in a user-defined function.
        is_user_defined = term.call in term.site.frame.callees
        scales |= term.context.parameters | (
            variate.parameters if is_user_defined else variate.parameters & factors
        )
        for index, argument in enumerate(arguments, 1):
            (locations if index == location_index else scales).update(argument.parameters)
    return scales - {name}, locations - {name}


def _classify_hyperparameter(scales: set[str], locations: set[str], shared: set[str]) -> Hyperparameter:
    if scales - shared:
        return Hyperparameter.SCALE
    if scales:
        return Hyperparameter.SHARED_SCALE
    return Hyperparameter.LOCATION if locations else Hyperparameter.NONE


def _iter_products(flow: DataFlow) -> Iterator[tuple[frozenset[str], frozenset[str]]]:
    """Yield the parameters of the two operands of each product, in both orders.

    A product with a density of the data is skipped: a mixing proportion is not a scale of the components' means.
    """
    for frame in flow.main.iter_frames():
        assignments = [statement for sites in frame.assignments.values() for statement in sites]
        for node in (*frame.values, *assignments):
            match node:
                case (
                    ast.Binary(operation, left, right)
                    | ast.Assign(left, operation, right)
                    | ast.Call(operation, (left, right, *_))
                ) if operation in _PRODUCTS:
                    first, second = BoundExpr(left, frame).value, BoundExpr(right, frame).value
                    if first.parameters and second.parameters and not (first.variates or second.variates):
                        yield first.parameters, second.parameters
                        yield second.parameters, first.parameters


def _find_outcome_size_keys(flow: DataFlow, likelihood: Sequence[Term]) -> set[str]:
    """Return the `DeclaredSizes` keys of all axes of the outcomes, and of the data that multiply their densities."""
    names = {
        ref.name
        for term in likelihood
        for ref in term.value.variates | term.enclosing_variates | term.context.reads
    }
    symbols = flow.sizes.symbols
    return {flow.sizes.get_key(size) for name in names & symbols.keys() for size in symbols[name].shape}


def _is_indexed_by_data(flow: DataFlow, name: str) -> bool:
    return any(
        name in BoundExpr(node.base, frame).value.parameters
        and any(BoundExpr(subscript, frame).value.reads for subscript in node.subscripts)
        for frame in flow.main.iter_frames()
        for node in frame.values
        if isinstance(node, ast.Index)
    )
