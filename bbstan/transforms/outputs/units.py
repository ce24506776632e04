"""Long format, where a unit, such as a person, a choice set or a group, has one weight and several rows.

Repeating a unit does not change what is computed within it. So rows that a loop over the units selects, as in
`y[start[t]:stop[t]]`, count as that unit's single row: their reductions and recursions take no weights.
"""

from collections.abc import Sequence
from dataclasses import replace

from bbstan.transforms.outputs.state import State
from bbstan.transforms.outputs.values import Axes, Row, RowAxis, Trait, Value


def find_unit_row(state: State, axis: RowAxis | None, selector: Value) -> Row | None:
    """Return the unit whose rows `selector` picks from `axis`, if it changes with a loop over the units."""
    unit_key = state.unit_axis_keys.get(axis.key) if axis else None
    rows = (row for loop, row in state.frame.iteration_rows.items() if loop in selector.loops)
    return next((row for row in rows if row.axis.key == unit_key), None)


def find_selected_rows(state: State, label: Value, index: Value) -> dict[Row, Row]:
    """Map the row of `label` to a unit, if `index` is the variable of a loop over the units of that row."""
    return {
        row: unit_row
        for row in label.rows
        if (unit_row := find_unit_row(state, row.axis, index)) and unit_row.is_indexed_by(index.expression)
    }


def assign_rows_to_units(state: State, value: Value) -> Value:
    """Replace each row that the enclosing conditions restrict to one unit by that unit."""
    units = state.frame.selected_rows
    if value.rows.isdisjoint(units):
        return value
    unit_loops = {row.loops: unit_row.loops for row, unit_row in units.items()}
    sources = (source._replace(loops=unit_loops.get(source.loops, source.loops)) for source in value.sources)
    return replace(
        value, rows=frozenset(units.get(row, row) for row in value.rows), sources=frozenset(sources)
    )


def holds_group_means(state: State, operands: Sequence[Value]) -> bool:
    """Return True if the sample enters only as a mean or rate for each group of a multilevel model.

    Fixed data that multiply those are population shares, and do not join the sample.
    """
    return not state.frame.selected_rows and all(
        Trait.RATIO in operand.traits
        and {axis.key for axis in (*operand.axes.values(), *(row.axis for row in operand.rows))}
        <= state.effect_axis_keys
        for operand in operands
        if operand.sources
    )


def is_stored_by_unit(state: State, row: Row, declared_axes: Axes, subscripts: Sequence[Value]) -> bool:
    """Return True if `row` is stored in an element of its own unit, as in `total[id[n]] += y[n]`."""
    return any(
        find_unit_row(state, axis, subscripts[dimension]) == row
        or (axis.key == state.unit_axis_keys.get(row.axis.key) and row in subscripts[dimension].rows)
        for dimension, axis in declared_axes.items()
        if dimension < len(subscripts)
    )
