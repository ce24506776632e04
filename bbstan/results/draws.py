"""`Draws`, the result that every method returns."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from html import escape
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bbstan.engines.protocol import Outputs
from bbstan.errors import ArgumentError
from bbstan.frontend import Source, evaluate_declared_shape, parse
from bbstan.model.base import BaseModel
from bbstan.model.marginal.effects import find_group_effects
from bbstan.model.marginal.model import MarginalModel
from bbstan.model.record import ModelRecord
from bbstan.numerics.arrays import Bools, Floats, split_into_variables, to_bracketed_name
from bbstan.results.columns import (
    find_labeled_columns,
    format_title,
    group_columns_by_variable,
    select_overview_columns,
)
from bbstan.results.diagnostics import DiagnosedResult, Diagnostic, Severity
from bbstan.results.model_records import record_model, restore_model
from bbstan.results.printing import PrintedTable, describe_constants
from bbstan.results.storage import ResultRecord, write_record
from bbstan.runtime.validation import validate_choice, validate_real

if TYPE_CHECKING:
    import pandas as pd
    from plotnine import ggplot

    from bbstan.results.predictions import PredictionDraws
    from bbstan.results.summary import Summary

INTERVALS = ("calibrated", "percentile", "hdi", "bca")
_MAX_PRINTED_COLUMNS = 40
_MAX_PLOTTED_COLUMNS = 12
_ROUNDING_ERROR = 1e-14
"""A column is constant if its range is below this share of its magnitude."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Draws(DiagnosedResult):
    """Draws of a program's parameters, transformed parameters and generated quantities.

    Every method returns one. It is plain data: it can be printed, pickled and saved without running Stan.

    Attributes
    ----------
    values : ndarray
        One row a draw, in the order of `columns`. A draw that failed is a row of NaN.
    seed, settings, engine, versions
        The arguments that repeat the run: ``method(model, seed=fit.seed, **fit.settings)``.
    record : ModelRecord
        The program's text and data.

    Examples
    --------
    >>> fit = bbstan.sample(bbstan.Model("examples/regression.stan", "examples/regression.csv"), seed=1)
    >>> fit.stan_variable("b").shape
    (4000,)
    """

    method: str
    stan_columns: tuple[str, ...]
    """Named as in Stan's CSV files, such as `beta.1`."""
    values: Floats
    parameter_count: int
    """The number of leading columns that are parameters."""
    seed: int
    settings: Mapping[str, Any]
    engine: str
    versions: Mapping[str, str]
    record: ModelRecord
    group_effects: Sequence[str] = ()
    """The parameters that have a value for each group of a multilevel program. They are shown last."""
    live_model: BaseModel | None = None
    """The model object, which may be Python or have columns that `record` lacks. It is neither pickled nor saved."""

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields without cached values or Python functions, for pickling."""
        return get_fields(self) | {"live_model": None, "settings": _replace_functions(self.settings)}

    def to_record(self) -> ResultRecord:
        """Convert to the saved schema. A subclass sets `kind` and adds its keys."""
        return {
            "kind": "draws",
            "method": self.method,
            "columns": list(self.stan_columns),
            "draws": self.values,
            "parameter_count": self.parameter_count,
            "seed": self.seed,
            "settings": _replace_functions(self.settings),
            "engine": self.engine,
            "versions": self.versions,
            "model": self.record.to_record(),
            "group_effects": list(self.group_effects),
        }

    @staticmethod
    def from_record(record: ResultRecord) -> Draws:
        """Invert `to_record`."""
        return Draws(
            method=record["method"],
            stan_columns=tuple(record["columns"]),
            values=record["draws"],
            parameter_count=record["parameter_count"],
            seed=record["seed"],
            settings=record["settings"],
            engine=record["engine"],
            versions=record["versions"],
            record=ModelRecord.from_record(record["model"]),
            group_effects=record["group_effects"],
        )

    @cached_property
    def model(self) -> BaseModel:
        """The model that was fitted, or for a loaded result the same built again from `record`."""
        return self.live_model or restore_model(self.record)

    @cached_property
    def columns(self) -> list[str]:
        """Named as cmdstanpy names them, such as `beta[1]`."""
        return [to_bracketed_name(column) for column in self.stan_columns]

    @property
    def titles(self) -> dict[str, str]:
        """The printed name of each column, with any labels from the data, as in `a[2] Leeds`."""
        return dict(zip(self.columns, self._format_titles(list(range(len(self.columns)))), strict=True))

    @property
    def diagnostics(self) -> Mapping[str, Any]:
        """The method's numerical diagnostics, by name."""
        return {}

    @property
    def column_sds(self) -> dict[str, float]:
        """The sd of each column by name, which sets how many digits a value of that column is printed with."""
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return dict(zip(self.columns, np.nanstd(self.values, axis=0).tolist(), strict=True))

    def __len__(self) -> int:
        return len(self.values)

    def to_pandas(self) -> pd.DataFrame:
        """The draws as a DataFrame: one row a draw, with columns named as cmdstanpy names them."""
        import pandas as pd

        return pd.DataFrame(self.values, columns=self.columns, copy=True)

    @property
    def chains(self) -> int:
        return int(self.settings.get("chains", 1))

    def by_chain(self) -> Floats:
        """`values` in the shape (chains, draws, columns). Only MCMC has more than one chain."""
        return self.values[: len(self) // self.chains * self.chains].reshape(
            self.chains, -1, len(self.columns)
        )

    def stan_variable(self, name: str) -> Any:
        """One variable's draws.

        Parameters
        ----------
        name : str
            A variable such as ``"beta"``, or one element such as ``"beta[1]"``.

        Returns
        -------
        ndarray
            Of shape (draws, the declared shape).

        Examples
        --------
        >>> fit.stan_variable("b").mean()
        """
        if name not in self._variable_columns and (shape := self._get_empty_shape(name)):
            return np.empty((len(self), *shape))
        indices = self._select_columns(name)
        if name not in self._variable_columns:
            return self.values[:, self._select_element(name)].copy()
        return split_into_variables([self.stan_columns[index] for index in indices], self.values[:, indices])[
            name
        ]

    def summary(
        self, variables: str | Sequence[str] | None = None, level: float = 0.95, interval: str | None = None
    ) -> Summary:
        """The mean, sd, median, an interval and the mean's Monte Carlo error of each column.

        Parameters
        ----------
        variables : str or sequence of str, optional
            Variables, elements or labels from the data, such as ``"a"``, ``"a[2]"``, ``"a[Leeds]"`` or ``"Leeds"``.
            By default all, with the effects of a multilevel program last.
        level : float
            The interval's probability.
        interval : {"calibrated", "percentile", "hdi", "bca"}, optional
            "calibrated" is corrected for leverage and few units, and is the default of a bootstrap or jackknife.
            "percentile" is the draws' quantiles, and the default otherwise. "hdi" is the shortest interval, and
            "bca" a bootstrap's bias-corrected and accelerated one.

        Returns
        -------
        Summary
            A DataFrame with one row for each column of the draws. Its `to_csv` and `to_latex` keep the labels.
            It prints warnings first, and by default leaves constant rows out of the printed text.

        Examples
        --------
        >>> fit.summary(["a", "b"], level=0.9, interval="hdi")
        """
        level = validate_real("level", level, 0, 1, ends=False)
        interval = (
            self.default_interval if interval is None else validate_choice("interval", interval, INTERVALS)
        )
        indices = self._select_columns(variables)
        table = self._build_summary(indices, level, interval)
        if variables is None:
            table.constants = [self.columns[index] for index in np.flatnonzero(self._is_constant)]
        return table

    def plot(self, variables: str | Sequence[str] | None = None) -> ggplot:
        """Histograms of the draws.

        Parameters
        ----------
        variables : str or sequence of str, optional
            Variables or elements. By default twelve columns, with the effects of a multilevel program last.

        Returns
        -------
        plotnine.ggplot

        Examples
        --------
        >>> fit.plot("b").save("b.png")
        """
        from bbstan.results.plots import plot_histograms

        indices = (
            select_overview_columns(self._variable_columns, _MAX_PLOTTED_COLUMNS)
            if variables is None
            else self._select_columns(variables)
        )
        if not indices:
            raise ArgumentError("There is nothing to plot: the selected variables have no elements.")
        return plot_histograms(self.values[:, indices], self._format_titles(indices), self.method)

    def plot_intervals(self, variables: str | Sequence[str] | None = None, level: float = 0.95) -> ggplot:
        """A coefficient plot: each column's mean and interval, labelled as in `summary`.

        A jackknife's robust interval is drawn beside the posterior's.

        Parameters
        ----------
        variables : str or sequence of str, optional
            Variables, elements or labels. By default up to 40 parameters, without group effects and constants.
        level : float
            The intervals' probability.

        Returns
        -------
        plotnine.ggplot

        Examples
        --------
        >>> fit.plot_intervals(["a", "b"]).save("coefficients.png")
        """
        from bbstan.results.plots import plot_interval_rows

        level = validate_real("level", level, 0, 1, ends=False)
        indices = self._select_main_columns() if variables is None else self._select_columns(variables)
        if not indices:
            raise ArgumentError("There is nothing to plot: the selected variables have no elements.")
        statistics = self._compute_statistics(indices, level, self.default_interval)
        ends = [name for name in statistics if name.endswith("%") and name != "50%"]
        intervals = {self.method: (statistics[ends[0]], statistics[ends[-1]])}
        if ends[0].startswith("robust_"):
            posterior = Draws._compute_interval(self, indices, level, "percentile")
            intervals = {"posterior": posterior, "robust": intervals[self.method]}
        return plot_interval_rows(self._format_titles(indices), statistics["mean"], intervals, level)

    def predict_outcomes(
        self,
        new_data: Any = None,
        *,
        seed: int | None = None,
        expected: bool = False,
        outcome: str | Sequence[str] | None = None,
    ) -> PredictionDraws:
        """Draws of the outcome from the program's own likelihood, one for each draw of this fit.

        New rows get the fitted data's coding, design and centring. A fitted group uses its effect, and a new group
        draws one. A likelihood that cannot be simulated raises an error that says why.

        Parameters
        ----------
        new_data : mapping, DataFrame or path, optional
            The predictors of the rows to predict, named as in the fitted data. They need no outcome. By default
            the fitted rows, which gives replicates for a predictive check.
        seed : int, optional
            By default one is drawn and reported.
        expected : bool
            Whether to give the outcome's expected value in each draw, in place of a random outcome.
        outcome : str or sequence of str, optional
            The outcomes to predict. By default those that `new_data` lacks, or all if it lacks none.

        Returns
        -------
        PredictionDraws
            Draws with the outcome under its own name, as in ``stan_variable("y")``.

        Examples
        --------
        >>> fit.predict_outcomes({"x": [0.5, 2.0]}, seed=1).stan_variable("y").shape
        (4000, 2)
        """
        from bbstan.results.predictions import predict_outcomes

        return predict_outcomes(self, new_data, seed, expected, outcome)

    def to_arviz(self, log_likelihood: bool = True) -> Any:
        """The draws and the data in ArviZ's groups, with a `log_prior` group. It needs the `arviz` extra.

        Parameters
        ----------
        log_likelihood : bool
            Whether to compute each observation's log likelihood, where the program has no `log_lik`.

        Returns
        -------
        arviz.InferenceData or xarray.DataTree
            Whichever the installed ArviZ uses.

        Examples
        --------
        >>> arviz.loo(fit.to_arviz())
        """
        from bbstan.results.arviz_export import to_arviz

        return to_arviz(self, self._get_sample_stats(), log_likelihood)

    def save(self, path: str | PathLike[str]) -> Path:
        """Write the whole result, with the program and its data, to one file that `bbstan.load` reads.

        Parameters
        ----------
        path : str or path
            By convention it ends in ``.bbstan``. For a CSV file, use ``to_pandas().to_csv(path)``.

        Returns
        -------
        Path

        Examples
        --------
        >>> fit.save("fit.bbstan")
        """
        return write_record(self.to_record(), path)

    @property
    def heading(self) -> str:
        return f"{self.method}: {len(self):,} draws, seed {self.seed}, {self.engine} engine"

    def format_summary(self, interval: str | None = None) -> str:
        """Return the text that printing shows, with any of `summary`'s intervals."""
        return f"{self.heading}\n{self._build_overview_table(interval)!r}"

    def __repr__(self) -> str:
        return self.format_summary()

    def _repr_html_(self) -> str:
        return f"<p><b>{escape(self.heading)}</b></p>{self._build_overview_table()._repr_html_()}"

    # Methods that a subclass may override.

    @property
    def default_interval(self) -> str:
        """The interval that `summary` and printing show unless another is named."""
        return "percentile"

    def _compute_interval(self, indices: list[int], level: float, interval: str) -> tuple[Floats, Floats]:
        """Return the lower and upper limits of the interval for the columns at `indices`."""
        values, tail = self.values[:, indices], (1 - level) / 2
        if interval in ("bca", "calibrated"):
            raise ArgumentError(
                f"The {interval} interval is for a bootstrap. For {self.method}, use percentile or hdi."
            )
        if interval == "hdi":
            from arviz_stats.base import array_stats

            samples = (column[~np.isnan(column)] for column in values.T)
            ends = [array_stats.hdi(column, level) if len(column) else (np.nan, np.nan) for column in samples]
            low, high = np.reshape(ends, (-1, 2)).T
        else:
            low, high = np.nanquantile(values, [tail, 1 - tail], axis=0).reshape(2, -1)
        return low, high

    def _compute_precision_columns(self, indices: list[int], sds: Floats) -> dict[str, Floats]:
        """Return the summary's columns on precision: the Monte Carlo error of the means, and any others."""
        return {"mcse": sds / np.sqrt(np.sum(~np.isnan(self.values[:, indices]), axis=0))}

    def _compute_statistics(self, indices: list[int], level: float, interval: str) -> dict[str, Floats]:
        """Return the summary's columns by name."""
        values, tail = self.values[:, indices], (1 - level) / 2
        prefix = "hdi_" if interval == "hdi" else ""
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            sds = np.nanstd(values, axis=0, ddof=1)
            low, high = self._compute_interval(indices, level, interval)
            return {
                "mean": np.nanmean(values, axis=0),
                "sd": sds,
                f"{prefix}{100 * tail:.4g}%": low,
                "50%": np.nanmedian(values, axis=0),
                f"{prefix}{100 * (1 - tail):.4g}%": high,
                **self._compute_precision_columns(indices, sds),
            }

    def _check_missing_values(self, indices: list[int]) -> list[Diagnostic]:
        """Report the draws that have parameters but are NaN in another of the columns at `indices`."""
        missing = np.isnan(self.values[:, indices]) & ~np.isnan(self.values[:, :1])
        if not missing.any():
            return []
        template = (
            "Stan gave no number for {column} or a later column in {value:,} draws, which its row leaves out."
        )
        count, column = int(missing.any(axis=1).sum()), self.columns[indices[missing.any(axis=0).argmax()]]
        return [Diagnostic("missing_outputs", Severity.WARNING, template, count, 0, {"column": column})]

    def _get_sample_stats(self) -> dict[str, Any]:
        """Return the variables of ArviZ's `sample_stats` group."""
        return {}

    # Selecting and formatting columns.

    @cached_property
    def _variable_columns(self) -> dict[str, list[int]]:
        return group_columns_by_variable(self.stan_columns, self.parameter_count, self.group_effects)

    def _select_element(self, name: str) -> int:
        """Return the column index of `name`, which must be a scalar or one element."""
        indices = self._select_columns(name)
        if len(indices) != 1:
            example = f", such as {self.columns[indices[0]]}" if indices else ""
            raise ArgumentError(f"{name} has {len(indices)} elements. Name one element{example}.")
        return indices[0]

    def _select_columns(self, names: str | Sequence[str] | None) -> list[int]:
        """Return the column indices of whole variables such as `beta`, of elements such as `beta[1]`, or of labels."""
        indices = []
        for name in [names] if isinstance(names, str) else self._variable_columns if names is None else names:
            if name in self._variable_columns:
                indices += self._variable_columns[name]
            elif name in self.columns:
                indices.append(self.columns.index(name))
            elif labeled := find_labeled_columns(self.stan_columns, self.record.labels, str(name)):
                indices += labeled
            elif not self._get_empty_shape(name):
                raise ArgumentError(
                    f"There is no variable {name!r}. There are {', '.join(self._variable_columns)}."
                )
        return list(dict.fromkeys(indices))

    @cached_property
    def _is_constant(self) -> Bools:
        """For each column, whether it has one value in all of several draws that did not fail."""
        if len(self) < 2:
            return np.zeros(len(self.stan_columns), dtype=bool)
        low, high = np.fmin.reduce(self.values), np.fmax.reduce(self.values)
        with np.errstate(invalid="ignore"):
            return np.asarray((high - low <= _ROUNDING_ERROR * np.abs(high)) & np.isfinite(high))

    def _group_varying_columns(self) -> dict[str, list[int]]:
        """Return `_variable_columns` without the constant columns, unless all are constant."""
        groups = {
            name: [index for index in indices if not self._is_constant[index]]
            for name, indices in self._variable_columns.items()
        }
        return {name: indices for name, indices in groups.items() if indices} or self._variable_columns

    def _select_main_columns(self) -> list[int]:
        """Return the varying parameters that are not group effects, or else any varying columns."""
        groups = self._group_varying_columns()
        parameters = {
            name: indices
            for name, indices in groups.items()
            if indices[0] < self.parameter_count and name not in self.group_effects
        }
        return select_overview_columns(parameters or groups, _MAX_PRINTED_COLUMNS)

    def _get_empty_shape(self, name: str) -> tuple[int, ...] | None:
        """Return the shape of an output that has no columns because a size is 0, such as a `vector[0]`."""
        if name in self.columns or self.record.text is None:
            return None
        program = parse(Source.from_text(self.record.text))
        blocks = ("parameters", "transformed parameters", "generated quantities")
        if not any(
            declaration.name == name for block in blocks for declaration in program.get_declarations(block)
        ):
            return None
        return tuple(size or 0 for size in evaluate_declared_shape(program, name, self.record.data) or ())

    def _format_titles(self, indices: list[int]) -> list[str]:
        return [format_title(self.stan_columns[index], self.record.labels) for index in indices]

    def _collect_notes(self, indices: list[int]) -> list[str]:
        return [*self.record.notes, *map(str, self._check_missing_values(indices)), *self.notes]

    def _collect_warnings(self, indices: list[int]) -> list[str]:
        records = (*self._check_missing_values(indices), *self.diagnostic_records)
        return [str(record) for record in records if record.is_problem]

    def _build_summary(self, indices: list[int], level: float, interval: str) -> Summary:
        from bbstan.results.summary import Summary

        table = Summary(
            self._compute_statistics(indices, level, interval), index=[self.columns[i] for i in indices]
        )
        table.notes, table.titles = self._collect_notes(indices), self._format_titles(indices)
        table.warnings = self._collect_warnings(indices)
        return table

    def _build_overview_table(self, interval: str | None = None) -> PrintedTable:
        """Build the table that printing shows."""
        indices, notes = select_overview_columns(self._group_varying_columns(), _MAX_PRINTED_COLUMNS), []
        constants = [] if self._is_constant.all() else np.flatnonzero(self._is_constant).tolist()
        if hidden_count := len(self.columns) - len(indices) - len(constants):
            notes.append(f"... and {hidden_count:,} more columns")
        if constants:
            values = np.fmax.reduce(self.values[:, constants]).tolist()
            notes.append(describe_constants(list(zip(self._format_titles(constants), values, strict=True))))
        statistics = self._compute_statistics(indices, 0.95, interval or self.default_interval)
        table = PrintedTable(self._format_titles(indices), statistics, notes)
        return table.add_notes(self._collect_notes(indices), self._collect_warnings(indices))


def get_fields(draws: Draws) -> dict[str, Any]:
    """Return the dataclass fields of `draws` by name, without copying their values."""
    return {field.name: getattr(draws, field.name) for field in fields(draws)}


def _replace_functions(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: "a Python function, which a result cannot keep" if callable(value) else value
        for name, value in settings.items()
    }


def build_draws_fields(
    method: str, model: BaseModel, outputs: Outputs, seed: int, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the fields of `Draws` for a finished run."""
    joint = model.joint if isinstance(model, MarginalModel) else model  # `outputs` holds the effects too.
    record = record_model(joint, settings)
    return {
        "method": method,
        "stan_columns": outputs.columns,
        "values": outputs.values.reshape(-1, len(outputs.columns)),
        "parameter_count": len(joint.bijector.columns),
        "seed": seed,
        "settings": dict(settings),
        "engine": model.engine,
        "versions": model.get_versions(),
        "record": record,
        "group_effects": find_group_effects(model),
        "live_model": joint,
    }
