"""Outcomes with a few long rows, such as `array[K] vector[N] Y`, whose elements or columns are the observations.

The row analysis follows one axis of each variable. It is run a second time along the second axis, and a term's row
from the first run and its column from the second identify its element.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from bbstan.analysis.dataflow.frames import DataFlow, Frame
from bbstan.analysis.dataflow.provenance import evaluate_for_all_rows
from bbstan.analysis.dataflow.values import MANY_ROWS, ONE_ROW, WEIGHTS, RowRef, Selection
from bbstan.analysis.observations import count_units
from bbstan.analysis.observations.outcomes import Outcomes
from bbstan.analysis.observations.row_counts import CountReader, has_multinomial_cells, to_counts
from bbstan.analysis.observations.samples import iter_elementwise_operands
from bbstan.analysis.observations.state import is_valid_at
from bbstan.analysis.terms.term import Form, Term
from bbstan.frontend import ast
from bbstan.frontend.printer import format_expression
from bbstan.frontend.rewriting import build_expression

Shape = tuple[int, int]
_MIN_ROWS = 10
"""Fewer weights cannot show a spread."""
_MIN_PAIRED_COLUMNS = 30
"""With this many columns, little is lost by giving each column one weight."""


def find_series(outcomes: Outcomes, table: str, terms: Sequence[Term]) -> dict[str, Shape]:
    """Return the shape of each variable of a table whose elements should be weighted. Empty if its rows should be."""
    sizes, spec = outcomes.sizes, outcomes.spec
    if spec.unit == "row" or not spec.refuses_ambiguity or sizes.by_column:
        return {}
    length_keys = {
        name: sizes.get_key(symbol.shape[1])
        for name, symbol in sizes.symbols.items()
        if outcomes.get_table(name) == table and len(symbol.shape) > 1
    }
    observed = set(outcomes.get_table_outcomes(table))
    # With no density to distinguish outcomes from covariates, the variables with two axes are the outcomes.
    observed = observed & outcomes.variate_names or observed & length_keys.keys()
    if not observed or not observed <= length_keys.keys():
        return {}
    observed_keys = {length_keys[name] for name in observed}
    shapes = {
        name: (sizes.evaluate_key(table), sizes.evaluate_key(key))
        for name, key in length_keys.items()
        if key in observed_keys
    }
    row_count, column_count = max(shapes.values())
    if column_count < 2 or _has_counts(CountReader(outcomes, table, terms)):
        return {}
    has_independent_columns = spec.paired is False and len(observed) == len(outcomes.names) == 1
    if spec.unit == "count" or has_independent_columns:
        return shapes
    if _has_trials(terms) and count_units.has_too_few_rows(outcomes, row_count, terms):
        return shapes
    # Many rows, or short ones, are more likely subjects with repeated measurements.
    is_few_and_long = row_count < min(_MIN_ROWS, column_count)
    return (
        shapes
        if is_few_and_long or count_units.count_unpooled_parameters(outcomes, terms) >= row_count
        else {}
    )


def _has_counts(reader: CountReader) -> bool:
    is_multinomial = any(map(has_multinomial_cells, reader.terms))
    return bool(reader.read_trials() if is_multinomial else count_units.choose_counts(reader)[0])


def _has_trials(terms: Sequence[Term]) -> bool:
    """Return True if the terms are binomial or multinomial, perhaps hand-written."""
    is_hand_written = all(term.product.is_log_probability and not term.value.variates for term in terms)
    return is_hand_written or any(
        item.family.startswith(("binomial", "multinomial")) for term in terms for item in term.densities
    )


def check_series_count(outcomes: Outcomes, terms: Sequence[Term]) -> None:
    """Refuse an outcome with several axes that splits only into a few long series."""
    sizes = outcomes.sizes
    for term in terms:
        if not term.rows or term.rows.name not in outcomes.variate_names or term.groups[0].counts is not None:
            continue
        is_multivariate = any(
            density.family.startswith(("multi_", "dirichlet")) for density in term.densities
        )
        shape = sizes.evaluate_shape(sizes.symbols[term.rows.name]) if outcomes.spec.refuses_ambiguity else []
        if len(shape) > 1 and not is_multivariate and not outcomes.spec.paired:
            check_unit_length(
                outcomes, term, int(sizes.evaluate_scalar(term.groups[0].size)), math.prod(shape)
            )


def check_unit_length(outcomes: Outcomes, term: Term, unit_count: int, element_count: int) -> None:
    """Refuse a few weights that each stand for a long series, unless `unit="row"` asks for them."""
    if (
        outcomes.spec.unit != "row"
        and outcomes.spec.refuses_ambiguity
        and 1 < unit_count < _MIN_ROWS <= element_count // unit_count
    ):
        cause = f"the outcome splits only into {unit_count} long series, too few to show the spread."
        advice = (
            "If its elements are independent given the parameters, write a term for each, in one long vector. To "
            'weight whole series all the same, give `unit="row"` (`--unit row`).'
        )
        raise outcomes.create_ambiguity_error(term, cause, advice)


def find_frequency_matrices(outcomes: Outcomes, terms: Sequence[Term]) -> tuple[str, ...]:
    """Return matrices of counts that multiply densities, as in `times[group, k] * poisson_lpmf(value[k] | ...)`."""
    sizes, terms_by_name = outcomes.sizes, {}
    for term in (term for term in terms if term.rows and term.value.variates):
        for factor in term.product.data_factors:
            for symbol in (sizes.symbols[ref.name] for ref in factor.rows):
                counts = to_counts(sizes.evaluate_elements(symbol)) if symbol.type.rank == 2 else None
                if counts is not None and counts.max(initial=0) > 1:
                    values = evaluate_for_all_rows(outcomes.flow, factor)
                    if values is None or values.ndim == 2:  # One constant column is an ordinary multiplier.
                        terms_by_name[symbol.name] = term
    if terms_by_name and outcomes.spec.unit is None:
        raise count_units.create_frequency_error(outcomes, next(iter(terms_by_name.values())), terms_by_name)
    return tuple(terms_by_name)


def has_paired_columns(outcomes: Outcomes, table: str, terms: Sequence[Term]) -> bool:
    """Return True if the series share a covariate or a parameter in each column, or are combined by column."""
    sizes = outcomes.sizes
    covariates = {name for term in terms for name in outcomes.find_row_variables(term)} - sizes.by_column
    has_covariate = any(sizes.symbols[name].scope == "data" for name in covariates)
    has_parameter = any(term.parameters & sizes.find_parameters_sized_by(table) for term in terms)
    is_linked = (has_covariate or has_parameter) and sizes.evaluate_key(table) >= _MIN_PAIRED_COLUMNS
    return (is_linked or _has_combined_series(outcomes, table)) and not _has_trials(terms)


def _has_combined_series(outcomes: Outcomes, table: str) -> bool:
    """Return True if the program computes something like `Y[2] - Y[1]` or `Y[2, n] - Y[1, n]`."""
    names = outcomes.sizes.by_column.intersection(outcomes.get_table_outcomes(table))
    for operands in iter_elementwise_operands(outcomes.flow.program):
        match operands:
            case ast.Index(ast.Name(name), left), ast.Index(ast.Name(other_name), right) if (
                name == other_name and name in names
            ):
                first, second = (list(map(format_expression, subscripts)) for subscripts in (left, right))
                if first[0] != second[0] and first[1:] == second[1:]:
                    return True
    return False


def find_joint_matrices(flow: DataFlow, terms: Sequence[Term]) -> list[str]:
    """Return the outcomes with two axes whose rows enter one term together, and the other data of their shape."""
    sizes = flow.sizes
    shapes = {name: list(map(sizes.get_key, symbol.shape[:2])) for name, symbol in sizes.symbols.items()}
    joint_shapes = [
        shapes[ref.name] for term in terms for ref in term.value.variates if ref.axis == MANY_ROWS
    ]
    joint_shapes = [
        shape for shape in joint_shapes if len(shape) == 2 and sizes.evaluate_key(shape[1]) >= _MIN_ROWS
    ]
    return [name for name, shape in shapes.items() if shape in joint_shapes]


def select_element_weights(
    row_flow: DataFlow, terms: Sequence[Term], shapes: dict[str, Shape]
) -> dict[Term, RowRef]:
    """Return how each term, classified by column, selects from the weights of all elements. Empty if one cannot."""
    row_refs = {term: _find_row_refs(row_flow, term, shapes) for term in terms}
    element_refs = {}
    for term in terms:
        assert term.rows
        # A normaliser belongs to the series that its loop is processing.
        refs = row_refs[term] or {
            ref
            for other in terms
            for ref in row_refs[other]
            if ref.axis == ONE_ROW and is_valid_at(ref, term)
        }
        if len({(ref.axis, ref.path) for ref in refs}) != 1:
            return {}
        row = min(refs, key=lambda ref: (ref.is_exact, ref.name))
        element = _combine_selections(row, term.rows, shapes[row.name])
        calls = [frame.call for frame in reversed(term.site.frame.stack)]
        call_depths = [calls.index(selection.call) for selection in element.path] if element else []
        if element is None or call_depths != sorted(call_depths):
            return {}
        element_refs[term] = element
    return element_refs


def _find_row_refs(row_flow: DataFlow, term: Term, shapes: dict[str, Shape]) -> set[RowRef]:
    """Return the rows that a term reads according to the first run of the analysis."""
    frame = _find_same_frame(row_flow, term.site.frame)
    nodes = [argument.node for argument in term.arguments] if term.form is Form.DOT_PRODUCT else [term.node]
    values = (
        [frame.pointwise[term.call]]
        if term.call and term.form is Form.DENSITY
        else [frame.values[node] for node in nodes]
    )
    values += [
        _find_same_frame(row_flow, factor.frame).values[factor.node] for factor in term.get_scalings("*")
    ]
    refs = [ref for value in values for ref in value.variates or value.reads]
    return {ref for ref in refs if ref.name in shapes and (ref.is_aligned or ref.role != "data")}


def _find_same_frame(flow: DataFlow, other: Frame) -> Frame:
    return (
        _find_same_frame(flow, other.caller).callees[other.call] if other.caller and other.call else flow.main
    )


def _combine_selections(row: RowRef, column: RowRef, shape: Shape) -> RowRef | None:
    """Express a selection of rows and one of columns as selections from a vector in row-major order."""
    row_index, column_index = (
        ref.path[0].subscript if ref.axis == ONE_ROW and len(ref.path) == 1 else None for ref in (row, column)
    )

    def create_selection(template: str, source: RowRef, is_single: bool = False) -> Selection:
        expression = build_expression(
            template, w=WEIGHTS, i=row_index, j=column_index, rows=shape[0], columns=shape[1]
        )
        selection = Selection.from_template(expression, source.path[0].call, is_single)
        return replace(selection, symbols=selection.symbols | source.path[0].symbols)

    if row_index and column_index and row.path[0].call is column.path[0].call:
        return column._replace(path=(create_selection("$w[($i - 1) * $columns + $j]", row, is_single=True),))
    if row_index:
        return column._replace(
            path=(create_selection("segment($w, ($i - 1) * $columns + 1, $columns)", row), *column.path)
        )
    if column_index and row.is_aligned:
        whole_column = create_selection("row(to_matrix($w, $columns, $rows), $j)'", column)
        return row._replace(name=column.name, path=(whole_column, *row.path))
    if (
        len(row.path) == len(column.path) == 1
        and row.path[0].is_fastest_axis is not None
        and row.axis == column.axis == 0
    ):
        # Both come from one `to_vector`. If the row index varies fastest, the weights must be transposed.
        template = "to_vector(to_matrix($w, $columns, $rows)')" if row.path[0].is_fastest_axis else "$w"
        return column._replace(path=(create_selection(template, row),))
    return None
