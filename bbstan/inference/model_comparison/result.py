"""The result of `compare_models`: the models in order of their predictive density, and each unit's share of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bbstan.analysis.refusals import format_names
from bbstan.inference.model_comparison.estimation import CrossValidation
from bbstan.inference.model_comparison.thresholds import THRESHOLDS
from bbstan.numerics.arrays import Floats
from bbstan.numerics.predictive_density import compute_monte_carlo_error
from bbstan.results.analysis_result import AnalysisResult
from bbstan.results.diagnostics import Diagnostic, Severity
from bbstan.results.printing import PrintedTable
from bbstan.results.summary import Summary

if TYPE_CHECKING:
    from plotnine import ggplot


class ElpdTable(Summary):
    """A table that prints log densities with a fixed number of decimals, since only their differences matter."""

    def _build_table(self) -> PrintedTable:
        table = super()._build_table()
        columns = {
            name: [
                f"{value:z.{2 if name == 'mcse' else 1}f}" if isinstance(value, float) else value
                for value in column
            ]
            for name, column in table.columns.items()
        }
        return replace(table, columns=columns)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModelComparison(AnalysisResult):
    """The result of `compare_models`.

    Attributes
    ----------
    table : DataFrame
        One row a model, the best first. `elpd` is the sum over the units of the log density of each, given all the
        others, and `se` its standard error over data sets. `elpd_diff` is the difference from the best model, and
        `se_diff` its standard error. `p_loo` is the effective number of parameters, and `mcse` the Monte Carlo error
        of `elpd`.
    pointwise : DataFrame
        One row for each model and unit, with the unit's `elpd`, its `mcse`, the `pareto_k` of plain importance
        sampling, and the `method` that gave the estimate: psis, moment matching, refit, or unreliable.
    unit : {"row", "group", "cluster"}
        What was left out.
    seed : int
        The seed of the refits.

    Examples
    --------
    >>> fit = bbstan.sample(bbstan.Model("examples/regression.stan", "examples/regression.csv"), seed=1)
    >>> comparison = bbstan.compare_models({"line": fit}, seed=1)
    >>> comparison.pointwise.loc["line"].nsmallest(3, "elpd")
    """

    table: ElpdTable
    pointwise: pd.DataFrame
    unit: str
    unit_variable: str | None
    outcomes: Sequence[str]
    seed: int
    checks: Sequence[Diagnostic]

    @classmethod
    def from_validations(cls, validations: Sequence[CrossValidation], seed: int) -> ModelComparison:
        ranked = sorted(validations, key=lambda validation: -validation.log_densities.sum())
        names, units = [validation.posterior.name for validation in ranked], ranked[0].units
        elpds = np.array([validation.log_densities for validation in ranked])
        errors = np.stack([validation.segment_errors for validation in ranked], axis=1)
        in_sample = np.array([validation.in_sample_log_densities for validation in ranked])
        table = ElpdTable(
            {
                "elpd": elpds.sum(axis=1),
                "se": _compute_standard_errors(elpds),
                "elpd_diff": (elpds - elpds[0]).sum(axis=1),
                "se_diff": _compute_standard_errors(elpds - elpds[0]),
                "p_loo": (in_sample - elpds).sum(axis=1),
                "mcse": compute_monte_carlo_error(errors.sum(axis=2)),
            },
            index=pd.Index(names, name="model"),
        )
        pointwise = pd.DataFrame(
            {
                "elpd": elpds.ravel(),
                "mcse": compute_monte_carlo_error(errors).ravel(),
                "pareto_k": np.concatenate([validation.pareto_k for validation in ranked]),
                "method": [str(method) for validation in ranked for method in validation.methods],
            },
            index=pd.MultiIndex.from_product([names, list(units.labels)], names=["model", units.kind]),
        )
        checks = [check for validation in ranked for check in validation.list_diagnostics()]
        if len(names) > 1 and len(units) < THRESHOLDS.min_reliable_units:
            template = "With only {value} {unit}s, se_diff is rough, and tends to be too small."
            threshold, details = THRESHOLDS.min_reliable_units, {"unit": units.kind}
            checks.append(
                Diagnostic("loo.few_units", Severity.INFO, template, len(units), threshold, details)
            )
        table.notes = table.warnings = [str(check) for check in checks if check.is_problem]
        return cls(
            table=table,
            pointwise=pointwise,
            unit=units.kind,
            unit_variable=units.variable,
            outcomes=ranked[0].posterior.density.outcomes,
            seed=seed,
            checks=checks,
        )

    @property
    def heading(self) -> str:
        count = len(self.pointwise.loc[self.pointwise.index[0][0]].index)
        scheme = "leave-one-out" if self.unit == "row" else f"leave-one-{self.unit}-out"
        source = f" of `{self.unit_variable}`" if self.unit_variable else ""
        outcomes = f" for {format_names(self.outcomes)}" if self.outcomes else ""
        return f"compare_models: {scheme}{outcomes}, over {count:,} {self.unit}s{source}, seed {self.seed}"

    @property
    def diagnostic_records(self) -> list[Diagnostic]:
        return [*self._judge_differences(), *self.checks]

    def _judge_differences(self) -> list[Diagnostic]:
        """Name the models that are not clearly worse than the best. The Monte Carlo error widens `se_diff`."""
        table = self.table.sort_values("elpd", ascending=False, kind="stable")
        best, others = table.iloc[0], table.iloc[1:]
        if others.empty:
            return []
        errors = np.sqrt(others["se_diff"] ** 2 + others["mcse"] ** 2 + best["mcse"] ** 2)
        limits = np.maximum(THRESHOLDS.clear_difference * errors, THRESHOLDS.small_difference)
        close_names = others.index[-others["elpd_diff"] <= limits].tolist()
        details = {"best": best.name, "models": close_names, "errors": THRESHOLDS.clear_difference}
        if (self.pointwise["method"] == "unreliable").any():
            code, template = "loo.ranking_unreliable", "The ranking rests on unreliable estimates."
        elif close_names:
            code = "loo.no_clear_best"
            template = (
                "{best} does not clearly predict better than {models}: the difference is under {errors:g} standard "
                "errors, or under {threshold:g}."
            )
        else:
            code, template = (
                "loo.clear_best",
                "{best} predicts best, by more than {errors:g} standard errors.",
            )
        return [Diagnostic(code, Severity.INFO, template, None, THRESHOLDS.small_difference, details)]

    def _build_body(self) -> list[str | PrintedTable]:
        return [self.table._build_table()]

    def plot(self) -> ggplot:
        """Each model's `elpd_diff`, with bars of one and two `se_diff`.

        Returns
        -------
        plotnine.ggplot

        Examples
        --------
        >>> fit = bbstan.sample(bbstan.Model("examples/regression.stan", "examples/regression.csv"), seed=1)
        >>> bbstan.compare_models({"line": fit}, seed=1).plot()
        """
        from bbstan.inference.model_comparison.plots import plot_differences

        return plot_differences(self.table, self.unit)

    def plot_pointwise(self) -> ggplot:
        """Each unit's elpd less the best model's, to show which units decide the ranking. For one model, its elpd.

        Returns
        -------
        plotnine.ggplot

        Examples
        --------
        >>> fit = bbstan.sample(bbstan.Model("examples/regression.stan", "examples/regression.csv"), seed=1)
        >>> bbstan.compare_models({"line": fit}, seed=1).plot_pointwise()
        """
        from bbstan.inference.model_comparison.plots import plot_units

        return plot_units(self.pointwise, self.unit)


def _compute_standard_errors(values: Floats) -> Floats:
    """Return the standard error of each row's sum."""
    return np.asarray(np.sqrt(values.shape[1]) * values.std(axis=1, ddof=1))
