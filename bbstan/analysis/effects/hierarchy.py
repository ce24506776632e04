"""The hierarchy of a program's parameters, read from terms that have not been classified."""

from collections.abc import Sequence

from bbstan.analysis.dataflow.values import AbstractValue
from bbstan.analysis.terms.term import Term
from bbstan.frontend import ast
from bbstan.frontend.ast import Node

ELEMENTWISE_KINDS = ("real", "vector", "row_vector", "matrix")
"""The declared types that have one unconstrained coordinate for each element."""

_PENALTY_FUNCTIONS = ("square", "dot_self", "abs", "pow", "squared_distance")


def is_parameter_density(term: Term) -> bool:
    """Return True if a term is the density of a parameter, as a call or as arithmetic.

    Arithmetic may read data only in the subscripts of a penalty, as in `dot_self(u[left] - u[right])`.
    """
    value = term.value
    if value.variates or term.enclosing_variates or not value.parameters:
        return False
    if value.densities or not term.reads:
        return value.has_prior or not value.densities
    return any(map(_is_penalty, term.node.walk())) and all(ref.role == "index" for ref in term.reads)


def _is_penalty(node: Node) -> bool:
    if isinstance(node, ast.Binary):
        return node.operator == "^"
    return isinstance(node, ast.Call) and node.function in _PENALTY_FUNCTIONS


def is_data_density(term: Term) -> bool:
    """Return True if a term depends on parameters and is not the density of one."""
    return bool(term.parameters) and not is_parameter_density(term)


def get_argument_values(term: Term) -> list[AbstractValue]:
    """Return the values of a density's arguments, the variate first. Any other term is its own single argument."""
    if term.call and term.call.suffix and term.arguments:
        return [argument.value for argument in term.arguments]
    return [term.value]


def get_variate_parameters(term: Term) -> frozenset[str]:
    return get_argument_values(term)[0].parameters


def find_likelihood_ancestors(terms: Sequence[Term]) -> set[str]:
    """Return the parameters that the likelihood reads, those that their densities read, and so on."""
    densities = [term for term in terms if is_parameter_density(term)]
    ancestors = {name for term in terms if is_data_density(term) for name in term.parameters}
    while True:
        parents = {
            name
            for term in densities
            if get_variate_parameters(term) & ancestors
            for name in term.value.parameters
        }
        if parents <= ancestors:
            return ancestors
        ancestors |= parents


def find_descendants(terms: Sequence[Term], names: set[str]) -> set[str]:
    """Return the other parameters whose densities read one of `names`, directly or through further densities."""
    densities, reached = [term for term in terms if is_parameter_density(term)], set(names)
    while True:
        children = {
            name for term in densities if term.parameters & reached for name in get_variate_parameters(term)
        }
        if children <= reached:
            return reached - names
        reached |= children
