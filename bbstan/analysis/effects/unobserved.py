"""Parameters that stand for unobserved data: missing values and predictions.

A joint optimum puts each at the mode of its density, where it acts as a residual of zero and shrinks the scale. So
they are integrated out like group effects, although they define no groups.
"""

from collections.abc import Collection, Mapping

from bbstan.analysis.dataflow.frames import BoundExpr
from bbstan.analysis.effects.hierarchy import ELEMENTWISE_KINDS, find_descendants, find_likelihood_ancestors
from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.frontend import Program, ast
from bbstan.frontend.ast import Expr
from bbstan.frontend.constant_evaluation import evaluate_constant

_CONCATENATIONS = ("append_row", "append_col", "append_array")


def find_predictions(analysis: ProgramAnalysis, element_counts: Mapping[str, int]) -> list[str]:
    """Return the descendants of the likelihood's parameters that it does not read, as `y_new ~ normal(mu, sigma)`."""
    names = find_descendants(analysis.terms, find_likelihood_ancestors(analysis.terms))
    return _select_elementwise_parameters(analysis.flow.program, names & element_counts.keys())


def find_missing_values(analysis: ProgramAnalysis, element_counts: Mapping[str, int]) -> list[str]:
    """Return the parameters that are stored among data, as in `y[missing] = y_mis` or `append_row(y_obs, y_mis)`.

    A vector of coefficients of which some are data also matches, so the caller must check that rows do not share them.
    """
    frame = analysis.flow.main

    def holds_data(node: Expr) -> bool:
        return any(ref.role == "data" for ref in BoundExpr(node, frame).value.reads)

    def may_store_data(symbol: ast.Symbol) -> bool:
        """Data that are only an index or a loop bound, as in `phi[i] = phi_g[group[i]]; phi[1] = 0;`, do not count."""
        values = (
            node.value for node in frame.assignments[symbol] if isinstance(node, ast.Assign | ast.Declare)
        )
        return any(
            value and value.symbols and _get_copied_name(value) not in element_counts for value in values
        )

    data_symbols = {
        node.symbol
        for node in frame.values
        if isinstance(node, ast.Name) and node.symbol and holds_data(node)
    }
    stored_values = [
        statement.value
        for symbol in filter(may_store_data, data_symbols & frame.assignments.keys())
        for statement in frame.assignments[symbol]
        if isinstance(statement, ast.Assign) and statement.operator == "="
    ]
    for node in frame.values:
        if (
            isinstance(node, ast.Call)
            and node.function in _CONCATENATIONS
            and any(map(holds_data, node.arguments))
        ):
            stored_values += node.arguments
    names = find_likelihood_ancestors(analysis.terms).intersection(map(_get_copied_name, stored_values))
    return _select_elementwise_parameters(analysis.flow.program, names & element_counts.keys())


def is_censored(program: Program, name: str) -> bool:
    """Return True if a parameter's bounds are an observation. A lower bound of 0 or upper bound of 1 is a support."""
    type_spec = next(item.type_spec for item in program.get_declarations("parameters") if item.name == name)
    bounds = ((type_spec.lower, 0), (type_spec.upper, 1))
    return any(
        bound and (not bound.type.is_scalar or evaluate_constant(bound, {}) != support_limit)
        for bound, support_limit in bounds
    )


def _select_elementwise_parameters(program: Program, names: Collection[str]) -> list[str]:
    declarations = program.get_declarations("parameters")
    return [
        item.name for item in declarations if item.name in names and item.type_spec.kind in ELEMENTWISE_KINDS
    ]


def _get_copied_name(expression: Expr) -> str | None:
    """Return the variable whose elements an expression selects or reshapes, or None if it computes new values."""
    match expression:
        case ast.Name(name):
            return name
        case ast.Index(operand) | ast.Transpose(operand):
            return _get_copied_name(operand)
        case ast.Call(function, (operand, *_)) if function.startswith("to_"):
            return _get_copied_name(operand)
    return None
