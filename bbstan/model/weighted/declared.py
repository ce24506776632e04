"""The observations of a program that declares its own vector of weights."""

from dataclasses import replace

import numpy as np

from bbstan.analysis.dataflow.sizes import DeclaredSizes
from bbstan.analysis.observations.row_counts import to_counts
from bbstan.analysis.refusals import UNIT_ADVICE
from bbstan.errors import AmbiguousObservationError, ArgumentError, DataError
from bbstan.frontend.constant_evaluation import evaluate_constant
from bbstan.model.stan import Model
from bbstan.model.weighted.design import Units
from bbstan.transforms.outputs.layout import CountVariable, RowGroup, WeightLayout
from bbstan.transforms.weighting.declared import DeclaredWeights


def fill_unit_weights(model: Model, declared: DeclaredWeights) -> Model:
    """Return the model with weights of 1, unless its data give the weights."""
    name = declared.declaration.name
    if name in model.data:
        return model
    length = evaluate_constant(declared.size, model.data)
    if length is None:
        location = model.program.locate_node(declared.declaration)
        raise DataError(f"{location}: cannot compute the length of {name}. Give it in the data, as ones.")
    return model.with_data(**{name: np.ones(length)})


def create_declared_units(name: str, values: np.ndarray, unit: str | None) -> Units:
    """Return one unit for each weight. Whole numbers among the weights may be frequencies, which `unit` decides."""
    units, counts = Units.from_row_count(len(values)), to_counts(values)
    if unit is None and counts is not None and counts.max(initial=0) > 1:
        raise AmbiguousObservationError(
            f"The whole numbers in {name} may be frequencies or survey weights. {UNIT_ADVICE}"
        )
    if unit != "count":
        return units
    if counts is None:
        raise ArgumentError(
            f'unit="count" needs whole numbers in {name}. For survey weights, leave unit out.'
        )
    return replace(units, counts=counts)


def create_declared_layout(model: Model, declared: DeclaredWeights, unit: str | None) -> WeightLayout:
    name = declared.declaration.name
    indices = np.arange(len(model.data[name]))
    if unit == "count":
        return WeightLayout(
            count_variables={name: CountVariable(indices, indices, model.data[name].astype(float))}
        )
    return WeightLayout(
        (RowGroup((DeclaredSizes(model.program, model.data).get_key(declared.size),), indices),)
    )
