"""From a model, draws of its parameters and new rows to draws of the outcomes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bbstan.analysis.density_sites import SimulationError
from bbstan.errors import DataError
from bbstan.model.prediction.checks import append_copies, check_total_likelihood, record_and_check
from bbstan.model.prediction.effects import EffectSimulator, pad_parameters
from bbstan.model.prediction.fitted import FittedModel
from bbstan.model.prediction.mixtures import MixtureSimulator
from bbstan.model.prediction.outcomes import DirectSimulator
from bbstan.model.prediction.plan import Plan, plan_copied_rows, plan_new_rows, plan_replicates
from bbstan.model.prediction.recorder import Parameters, RecordingError
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats, Ints, to_bracketed_name
from bbstan.runtime.seeds import create_random_stream
from bbstan.runtime.validation import validate_result_size
from bbstan.transforms.prediction.containers import distribute_containers
from bbstan.transforms.prediction.inlining import inline_densities

_BATCH_VALUES = 250_000
"""The values that one batch of draws may hold in each working array: 2 MB."""
_RANDOM_STREAM = 0x70726564
"""It keeps the outcomes' noise independent of the fit's own, which may have the same seed."""


@dataclass(frozen=True)
class Prediction:
    columns: tuple[str, ...]
    """Named as in Stan's CSV files."""
    values: Floats
    notes: Sequence[str]


def compute_prediction(
    model: Model, values: Floats, new_data: Any, outcomes: Sequence[str] | None, seed: int, is_expected: bool
) -> Prediction:
    """Predict for `new_data`, or for the fitted rows if it is None, at each row of parameter `values`."""
    fitted = FittedModel(model, inline_densities(distribute_containers(model.program)), values)
    try:
        with np.errstate(all="ignore"):
            if new_data is None:
                predictor = _prepare_replicates(plan_replicates(fitted, outcomes))
            else:
                predictor = _Predictor(plan_new_rows(fitted, new_data, outcomes))
            if predictor.plan.is_whole_likelihood:
                check_total_likelihood(model, predictor.fitted, predictor.plan.densities)
            return predictor.predict(create_random_stream(seed, _RANDOM_STREAM), is_expected)
    except RecordingError as error:
        raise DataError(
            f"Cannot predict from {model.name} for these rows. {error} Check their values. A new group needs a "
            "variable of the data block that counts the groups, as in `array[N] int<lower=1, upper=J> group`."
        ) from None


def _prepare_replicates(plan: Plan) -> "_Predictor":
    try:
        return _Predictor(plan)
    except SimulationError:
        if copied_plan := plan_copied_rows(plan):
            with suppress(SimulationError, RecordingError):
                return _Predictor(copied_plan)
        raise


class _Predictor:
    """The simulators of a plan, which are checked as they are created."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.fitted = plan, plan.fitted
        fitted, data = plan.fitted, plan.extended
        parameters: Parameters = pad_parameters(fitted.check_parameters, plan.shapes)
        if plan.extended and plan.copies_rows:
            data, parameters = append_copies(fitted, plan.extended, parameters)
        self._targets = {
            name: self._find_targets(name, data.values if data else fitted.model.data)
            for name in plan.outcomes
        }
        self._column_count = sum(indices.size for indices in self._targets.values())
        validate_result_size(len(fitted.values), self._column_count, "Predict fewer rows at a time.")
        if not self._column_count:
            raise DataError(
                f"{plan.outcomes[0]} has no elements, so there is nothing to replicate. Give new data."
            )
        self._effects = None
        if plan.effects:
            recorder, base = record_and_check(fitted, plan.effects, data, parameters)
            self._effects = EffectSimulator(recorder, base, fitted.check_parameters, plan.shapes)
            parameters = self._effects.extend_parameters(fitted.check_parameters, np.random.default_rng(0))
        self._simulators: list[DirectSimulator | MixtureSimulator] = []
        for density in plan.densities:
            targets = {
                name: self._targets[name].ravel("F") for name in density.outcomes if self._targets[name].size
            }
            if targets:
                recorder, base = record_and_check(fitted, density, data, parameters)
                self._simulators.append(
                    MixtureSimulator(recorder, base, parameters, targets, density.row_loop)
                    if density.row_loop
                    else DirectSimulator(recorder, base, parameters, targets)
                )

    def _find_targets(self, name: str, data: Any) -> Ints:
        """Return the row-major indices of an outcome's elements to predict, in the shape of the result."""
        indices, extended = np.arange(np.size(data[name])).reshape(np.shape(data[name])), self.plan.extended
        for axis in self.fitted.find_axes(extended.row_size)[name] if extended else ():
            indices = np.delete(indices, np.arange(np.shape(self.fitted.model.data[name])[axis]), axis)
        return indices

    def predict(self, generator: np.random.Generator, is_expected: bool) -> Prediction:
        fitted, plan = self.fitted, self.plan
        value_count = sum(item.value_count for item in (*self._simulators, self._effects) if item)
        batch_size = max(1, _BATCH_VALUES // (fitted.values.shape[1] + value_count))
        values = np.full((len(fitted.values), self._column_count), np.nan)
        for rows in np.split(fitted.usable_rows, range(batch_size, len(fitted.usable_rows), batch_size)):
            parameters = fitted.get_parameters(rows)
            if plan.extended and plan.copies_rows:
                parameters = append_copies(fitted, plan.extended, parameters)[1]
            if self._effects:
                parameters = self._effects.extend_parameters(parameters, generator)
            noise = None if is_expected else generator
            values[rows] = np.hstack(
                [simulator.simulate(parameters, noise) for simulator in self._simulators]
            )
        columns = tuple(
            ".".join([name, *(str(position + 1) for position in index[::-1])])
            for name, indices in self._targets.items()
            for index in np.ndindex(indices.shape[::-1])
        )
        notes = [*plan.notes, *self._describe_values(columns, values, is_expected)]
        return Prediction(columns, values, list(dict.fromkeys(notes)))

    def _describe_values(self, columns: Sequence[str], values: Floats, is_expected: bool) -> Iterator[str]:
        if (is_missing := np.isnan(values[self.fitted.usable_rows[0]])).any():
            first = to_bracketed_name(columns[is_missing.argmax()])
            yield f"The program gives no density to {is_missing.sum():,} elements, such as {first}, so they are NaN."
        families = (site.call.family for density in self.plan.densities for site in density.sites)
        if is_expected and any(family.startswith(("categorical", "ordered_")) for family in families):
            yield "These are means of category codes. A category's probability is its share of the random outcomes."
        ends = np.cumsum([indices.size for indices in self._targets.values()])
        for name, block in zip(self._targets, np.split(values, ends[:-1], axis=1), strict=True):
            variable = self.fitted.variables[name]
            lower, upper = (bound and bound.evaluate({}) for bound in (variable.lower, variable.upper))
            is_below = lower is not None and np.fmin.reduce(block, None, initial=np.inf) < lower
            if is_below or (upper is not None and np.fmax.reduce(block, None, initial=-np.inf) > upper):
                yield f"Some values violate `{variable.text}` because the likelihood itself is not truncated."
