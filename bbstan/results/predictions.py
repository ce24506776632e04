"""Draws of a program's outcomes, for new rows or as replicates of the fitted ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from bbstan.data.coding import describe_coding
from bbstan.errors import ArgumentError
from bbstan.model.base import BaseModel
from bbstan.model.stan import require_stan_model
from bbstan.model.weighted.model import get_unit_weight_model
from bbstan.model.weighted.options import ObservationOptions
from bbstan.numerics.arrays import Floats, split_into_variables
from bbstan.results.diagnostics import Diagnostic, Severity, wrap_notes
from bbstan.results.draws import Draws, get_fields
from bbstan.results.storage import ResultRecord
from bbstan.runtime.seeds import resolve_seed

if TYPE_CHECKING:
    from plotnine import ggplot


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PredictionDraws(Draws):
    """One row for each draw of a fit, and one column for each predicted element, such as `y[1]`.

    Attributes
    ----------
    is_replicate : bool
        True if the columns are the fitted rows, and False if they are new rows.
    """

    is_replicate: bool
    records: Sequence[Diagnostic]

    def to_record(self) -> ResultRecord:
        return super().to_record() | {
            "kind": "prediction",
            "is_replicate": self.is_replicate,
            "diagnostics": [record.to_record() for record in self.records],
        }

    @staticmethod
    def from_record(record: ResultRecord) -> PredictionDraws:
        return PredictionDraws(
            **get_fields(Draws.from_record(record)),
            is_replicate=record["is_replicate"],
            records=list(map(Diagnostic.from_record, record["diagnostics"])),
        )

    @cached_property
    def model(self) -> BaseModel:
        raise ArgumentError(
            "These are predictions, which have no parameters. Use the fit that they came from."
        )

    @property
    def diagnostic_records(self) -> list[Diagnostic]:
        return list(self.records)

    @property
    def heading(self) -> str:
        content = "expected values" if self.settings["expected"] else "outcomes"
        rows = "the fitted rows" if self.is_replicate else "new rows"
        return f"{self.method}: {len(self):,} draws of {content} for {rows}, seed {self.seed}"

    def plot(self, variables: str | Sequence[str] | None = None, x: ArrayLike | None = None) -> ggplot:
        """Each row's mean with its 50% and 95% intervals, or for replicates their histogram against the data's.

        Parameters
        ----------
        variables : str, optional
            The outcome, if there are several. By default the first.
        x : array, optional
            A number or a label for each row, such as a column of the new data. By default the row's number.

        Returns
        -------
        plotnine.ggplot

        Examples
        --------
        >>> fit.predict_outcomes(seed=1).plot().save("check.png")
        """
        from bbstan.results.plots import plot_predicted_rows, plot_replicated_counts

        names = (
            [variables] if isinstance(variables, str) else list(variables or list(self._variable_columns)[:1])
        )
        if len(names) != 1 or names[0] not in self._variable_columns:
            raise ArgumentError(f"variables must name one outcome: {', '.join(self._variable_columns)}.")
        (name,), indices = names, self._variable_columns[names[0]]
        values = self.values[:, indices[0] : indices[-1] + 1]
        observed = np.ravel(self.record.data[name], "F") if self.is_replicate else None
        label = self.record.encoding.columns.get(name, name)
        if observed is not None and x is None and not self.settings["expected"]:
            return plot_replicated_counts(values, observed, label)
        if x is not None and np.shape(x) != (len(indices),):
            raise ArgumentError(
                f"x must have one value for each of the {len(indices):,} predicted elements of {name}."
            )
        return plot_predicted_rows(
            values, x, observed, f"expected {label}" if self.settings["expected"] else label
        )

    def to_arviz(self, log_likelihood: bool = True) -> Any:
        """The draws in ArviZ's group `predictions`, or replicates in `posterior_predictive` beside `observed_data`.

        Parameters
        ----------
        log_likelihood : bool
            Ignored, since predictions have no parameters.

        Returns
        -------
        arviz.InferenceData or xarray.DataTree

        Examples
        --------
        >>> fit.predict_outcomes(seed=1).to_arviz().posterior_predictive
        """
        from bbstan.results.arviz_export import convert_groups

        draws = split_into_variables(self.stan_columns, self.by_chain())
        if not self.is_replicate:
            return convert_groups({"predictions": draws}, {})
        observed = {name: self.record.data[name] for name in draws}
        return convert_groups({"posterior_predictive": draws, "observed_data": observed}, self.record.labels)

    def _compute_precision_columns(self, indices: list[int], sds: Floats) -> dict[str, Floats]:
        return {}


def predict_outcomes(
    fit: Draws, new_data: Any, seed: int | None, expected: bool, outcome: str | Sequence[str] | None
) -> PredictionDraws:
    """Implement `Draws.predict_outcomes`."""
    from bbstan.model.prediction.predictor import compute_prediction

    if not isinstance(expected, bool | np.bool_):
        raise ArgumentError(f"expected must be True or False, not {expected!r:.40}.")
    seed, outcomes = resolve_seed(seed), ObservationOptions(outcome).outcome
    options = ObservationOptions(weight_variable=fit.settings.get("weight_variable"))
    model = get_unit_weight_model(require_stan_model(fit.model), options)
    values = fit.values[:, : fit.parameter_count]
    prediction = compute_prediction(model, values, new_data, outcomes, seed, bool(expected))
    records = [
        Diagnostic("prediction.fit", Severity.WARNING, "In the fit: {causes}", causes=(record,))
        for record in fit.diagnostic_records
        if record.is_problem and not record.code.startswith(("jackknife", "calibration"))
    ]
    names = dict.fromkeys(column.partition(".")[0] for column in prediction.columns)
    levels = model.encoding.levels
    notes = [describe_coding(name, tuple(levels[name])) for name in names if name in levels]
    return PredictionDraws(
        method="predict",
        stan_columns=prediction.columns,
        values=prediction.values,
        parameter_count=0,
        seed=seed,
        settings={"expected": bool(expected), "outcome": outcomes, "chains": fit.chains},
        engine=fit.engine,
        versions=model.get_versions(),
        record=replace(fit.record, notes=(), labels=fit.record.labels if new_data is None else {}),
        is_replicate=new_data is None,
        records=[*records, *wrap_notes("prediction", [*notes, *prediction.notes])],
    )
