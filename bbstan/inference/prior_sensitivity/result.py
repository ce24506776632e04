"""The sensitivities of a fit's columns, with their diagnoses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bbstan.errors import ArgumentError
from bbstan.inference.posterior_fits import list_sampler_warnings
from bbstan.inference.prior_sensitivity.powers import (
    FIRST_STATEMENT,
    LIKELIHOOD,
    PRIOR,
    PowerScaling,
    summarize_weighted_draws,
)
from bbstan.inference.prior_sensitivity.thresholds import THRESHOLDS
from bbstan.model.priors import Statement
from bbstan.numerics.arrays import Bools, get_column_variable
from bbstan.numerics.power_scaling import Sensitivities
from bbstan.results.analysis_result import AnalysisResult
from bbstan.results.diagnostics import Diagnostic, Severity
from bbstan.results.draws import Draws
from bbstan.results.printing import PrintedTable
from bbstan.runtime.validation import validate_real

if TYPE_CHECKING:
    import pandas as pd
    from plotnine import ggplot

_DEFAULT_POWERS = (0.5, 0.8, 1.0, 1.25, 2.0)
_MAX_QUOTE_LENGTH = 70


class Diagnosis(StrEnum):
    NONE = "-"
    CONFLICT = "potential prior-data conflict"
    STRONG_PRIOR = "potential strong prior / weak likelihood"
    SENSITIVE = "potential strong prior or conflict"
    """The sensitivity to the likelihood, which tells the two apart, is within its Monte Carlo noise."""
    INCONCLUSIVE = "inconclusive"
    """The sensitivity to the prior reaches the threshold but is within its noise, or the column is not finite."""


_WARNING_TEMPLATES = {
    Diagnosis.CONFLICT: "The prior and the data may conflict for {columns}: both move the posterior.",
    Diagnosis.STRONG_PRIOR: "The prior, more than the data, determines {columns}.",
    Diagnosis.SENSITIVE: "The prior moves {columns}. More draws would show whether the data conflict with it.",
    Diagnosis.INCONCLUSIVE: "The check is inconclusive for {columns}: Monte Carlo error alone can reach the "
    "threshold, or some draws are not finite. Take more draws.",
}


@dataclass(frozen=True, eq=False, repr=False)
class PriorSensitivity(AnalysisResult):
    """How much each column of a fit changes when the priors or the likelihood are raised to a power.

    Attributes
    ----------
    fit : Draws
    threshold : float
        The sensitivity from which a column is diagnosed.

    Examples
    --------
    >>> sensitivity = bbstan.check_prior_sensitivity(fit)
    >>> sensitivity.table
    >>> sensitivity.statement_table
    """

    fit: Draws
    _indices: list[int]
    threshold: float
    _sensitivities: Sensitivities
    _scaling: PowerScaling

    @property
    def statements(self) -> list[str]:
        """The prior statements that were scaled, as in ``line 14: b ~ normal(0, 10)``."""
        return list(map(str, self._scaling.density.priors))

    @property
    def table(self) -> pd.DataFrame:
        """A row for each column of the fit: its sensitivity to all priors, to the likelihood, and the diagnosis."""
        distances = self._sensitivities.distances
        return self._create_frame(
            {
                "prior": distances[:, PRIOR],
                "likelihood": distances[:, LIKELIHOOD],
                "diagnosis": self._diagnoses,
            }
        )

    @property
    def statement_table(self) -> pd.DataFrame:
        """A row for each column of the fit, with its sensitivity to each of `statements` alone."""
        return self._create_frame(self._sensitivities.distances[:, FIRST_STATEMENT:], self.statements)

    def summarize_powers(
        self,
        variables: str | Sequence[str] | None = None,
        powers: Sequence[float] = _DEFAULT_POWERS,
        *,
        line: int | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Estimate the posterior with the priors, and then the likelihood, raised to each power.

        It reweights the draws, and evaluates the program again where they must be moved by moment matching.

        Parameters
        ----------
        variables : str or sequence of str, optional
            Variables or elements. By default the six columns that are most sensitive to the priors.
        powers : sequence of float
            Positive numbers. A power of 2 halves the variance of a normal prior.
        line : int, optional
            Scale only the prior statements on this line of the program, and not the likelihood.
        level : float
            The probability of the central interval.

        Returns
        -------
        pandas.DataFrame
            A row for each `variable`, `component` and `power`, with the mean, sd, interval and `pareto_k`. The
            estimates are NaN where the weights are unreliable, as for a power that makes the posterior improper.

        Examples
        --------
        >>> bbstan.check_prior_sensitivity(fit).summarize_powers("b", [0.5, 2])
        """
        import pandas as pd

        level = validate_real("level", level, 0, 1, ends=False)
        powers = [
            validate_real("powers", power, 0, np.inf, ends=False) for power in np.ravel(powers).tolist()
        ]
        if variables is None:
            indices = [self._indices[row] for row in self._select_rows(THRESHOLDS.max_power_columns)]
        else:
            indices = self.fit._select_columns(variables)
        scaling, rows = self._scaling, []
        for component, factor in self._select_factors(line).items():
            for power in powers:
                sample = scaling.sample_scaled_posterior(factor, power)
                statistics = np.full((len(indices), 4), np.nan)
                if sample.is_reliable(THRESHOLDS.max_pareto_k):
                    values = self.fit.values
                    if sample.points is not scaling.points:
                        values = scaling.model.compute_outputs(sample.points, self.fit.seed).values
                    statistics = summarize_weighted_draws(values[:, indices], sample.weights, level)
                rows += [
                    [self.fit.columns[index], component, power, *row, sample.pareto_k]
                    for index, row in zip(indices, statistics, strict=True)
                ]
        limit_names = [f"{50 * (1 + sign * level):.4g}%" for sign in (-1, 1)]
        return pd.DataFrame(
            rows, columns=["variable", "component", "power", "mean", "sd", *limit_names, "pareto_k"]
        )

    def plot(self) -> ggplot:
        """Plot the sensitivities to the priors and to the likelihood, for up to 25 columns.

        Returns
        -------
        plotnine.ggplot

        Examples
        --------
        >>> bbstan.check_prior_sensitivity(fit).plot().save("sensitivity.png")
        """
        from bbstan.inference.prior_sensitivity.plots import plot_sensitivities

        if not (rows := self._select_rows(THRESHOLDS.max_plotted_columns)):
            raise ArgumentError("There is nothing to plot: the selected variables are constant.")
        distances = self._sensitivities.distances[rows]
        return plot_sensitivities(
            self._get_titles(rows), distances[:, PRIOR], distances[:, LIKELIHOOD], self.threshold
        )

    def plot_powers(
        self,
        variables: str | Sequence[str] | None = None,
        powers: Sequence[float] = _DEFAULT_POWERS,
        *,
        line: int | None = None,
        level: float = 0.95,
    ) -> ggplot:
        """Plot the means and intervals of `summarize_powers`.

        Parameters
        ----------
        variables, powers, line, level : optional
            As for `summarize_powers`.

        Returns
        -------
        plotnine.ggplot

        Examples
        --------
        >>> bbstan.check_prior_sensitivity(fit).plot_powers("b").save("powers.png")
        """
        from bbstan.inference.prior_sensitivity.plots import plot_scaled_posteriors

        table = self.summarize_powers(variables, powers, line=line, level=level)
        return plot_scaled_posteriors(table, self.fit.titles, level)

    @property
    def heading(self) -> str:
        return f"Sensitivity to power-scaling: {self.fit.record.name}, {len(self.fit):,} draws"

    @property
    def diagnostic_records(self) -> list[Diagnostic]:
        records, density = list_sampler_warnings(self.fit), self._scaling.density
        for diagnosis, template in _WARNING_TEMPLATES.items():
            code = f"prior_sensitivity.{diagnosis.name.lower()}"
            records += self._warn_about_columns(code, template, self._diagnoses == diagnosis)
        is_hidden = self._is_significant[:, FIRST_STATEMENT:].any(axis=1) & (
            self._diagnoses == Diagnosis.NONE
        )
        template = "Single prior statements move {columns}, though all priors together do not: they offset each other."
        records += self._warn_about_columns(
            "prior_sensitivity.offsetting", template, is_hidden & self._is_shown
        )
        facts = {
            "likelihood": ("The likelihood is {names}.", _list_locations(density.likelihood)),
            "effects": (
                "Not scaled, as the density of group effects or unobserved data: {names}.",
                _list_locations(density.effect_densities),
            ),
            "flat": (
                "No prior statement for {names}. A flat prior is the same at every power, so it is not checked.",
                list(density.flat_parameters),
            ),
        }
        return records + [
            Diagnostic(f"prior_sensitivity.{code}", Severity.INFO, template, details={"names": names})
            for code, (template, names) in facts.items()
            if names
        ]

    def _warn_about_columns(self, code: str, template: str, is_selected: Bools) -> list[Diagnostic]:
        rows = np.flatnonzero(is_selected).tolist()
        details = {"columns": [self.fit.columns[self._indices[row]] for row in rows]}
        return [Diagnostic(code, Severity.WARNING, template, len(rows), 0, details)] if rows else []

    @cached_property
    def _is_significant(self) -> Bools:
        """Whether each sensitivity reaches the threshold, and exceeds its Monte Carlo noise."""
        distances, noise = self._sensitivities
        return np.asarray(distances >= np.maximum(self.threshold, THRESHOLDS.noise_multiple * noise))

    @cached_property
    def _is_shown(self) -> Bools:
        """False for constant columns, and for a sum of log densities such as `lprior`, which any power moves."""
        variables = [get_column_variable(self.fit.stan_columns[index]) for index in self._indices]
        is_accumulator = np.isin(variables, list(self._scaling.density.accumulators))
        return np.asarray((self._sensitivities.distances != 0).any(axis=1) & ~is_accumulator)

    @cached_property
    def _diagnoses(self) -> Any:
        is_below = self._sensitivities.distances < self.threshold
        rules = {
            Diagnosis.NONE: is_below[:, PRIOR] | ~self._is_shown,
            Diagnosis.INCONCLUSIVE: ~self._is_significant[:, PRIOR],
            Diagnosis.STRONG_PRIOR: is_below[:, LIKELIHOOD],
            Diagnosis.CONFLICT: self._is_significant[:, LIKELIHOOD],
        }
        return np.select(list(rules.values()), list(map(str, rules)), str(Diagnosis.SENSITIVE))

    def _create_frame(self, data: Any, columns: list[str] | None = None) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(data, [self.fit.columns[index] for index in self._indices], columns, copy=True)

    def _select_factors(self, line: int | None) -> dict[str, int]:
        if line is None:
            return {"prior": PRIOR, "likelihood": LIKELIHOOD}
        factors = {
            str(prior): factor
            for factor, prior in enumerate(self._scaling.density.priors, FIRST_STATEMENT)
            if prior.location.endswith(f"line {line}")
        }
        if not factors:
            locations = ", ".join(prior.location for prior in self._scaling.density.priors)
            raise ArgumentError(
                f"line is {line!r}, where no prior statement starts. The priors are at: {locations or 'none'}."
            )
        return factors

    def _select_rows(self, limit: int) -> list[int]:
        """Return up to `limit` rows in order. Population parameters are chosen first, then the most sensitive."""
        rows = np.flatnonzero(self._is_shown)
        is_population = [
            index < self.fit.parameter_count
            and get_column_variable(self.fit.stan_columns[index]) not in self.fit.group_effects
            for index in self._indices
        ]
        distances = self._sensitivities.distances[rows, PRIOR]
        order = np.lexsort((-distances, ~np.array(is_population, dtype=bool)[rows]))
        return sorted(rows[order[:limit]].tolist())

    def _get_titles(self, rows: Sequence[int]) -> list[str]:
        return self.fit._format_titles([self._indices[row] for row in rows])

    def _build_body(self) -> list[str | PrintedTable]:
        rows, distances = self._select_rows(THRESHOLDS.max_printed_columns), self._sensitivities.distances
        if not rows:
            return ["The selected variables are constant."]
        hidden_count = int(self._is_shown.sum()) - len(rows)
        body: list[str | PrintedTable] = [
            PrintedTable(
                self._get_titles(rows),
                {
                    "prior": _format_sensitivities(distances[rows, PRIOR]),
                    "likelihood": _format_sensitivities(distances[rows, LIKELIHOOD]),
                    "diagnosis": self._diagnoses[rows].tolist(),
                },
                [f"... and {hidden_count:,} more columns"] if hidden_count else [],
            )
        ]
        if self.statements:
            by_statement = np.nan_to_num(distances[rows, FIRST_STATEMENT:])
            columns = {
                "sensitivity": _format_sensitivities(by_statement.max(axis=0)),
                "largest for": self._get_titles([rows[row] for row in by_statement.argmax(axis=0)]),
            }
            body += [
                "",
                PrintedTable(list(map(_shorten_quote, self.statements)), columns, (), "prior statement"),
            ]
        return body


def _format_sensitivities(values: Any) -> list[str]:
    return [f"{value:.3f}" for value in values]


def _shorten_quote(text: str) -> str:
    return text if len(text) <= _MAX_QUOTE_LENGTH else f"{text[: _MAX_QUOTE_LENGTH - 4]} ..."


def _list_locations(statements: Sequence[Statement]) -> list[str]:
    return list(dict.fromkeys(statement.location for statement in statements))
