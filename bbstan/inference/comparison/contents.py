"""What a comparison holds: the tables, diagnostics and draws that its printed form and its page show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd

from bbstan.errors import ConvergenceError
from bbstan.inference.comparison.error_bars import ADEQUATE_CODE
from bbstan.inference.comparison.verdict import WIDENED_CODE, score_parameters
from bbstan.results.diagnostics import DiagnosedResult, Diagnostic, find_diagnostic
from bbstan.results.draws import Draws

if TYPE_CHECKING:
    from plotnine import ggplot

_PLOTTED_PARAMETERS = 9


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ComparisonContents(DiagnosedResult):
    """The fields of `Comparison`, which documents them, and the values that derive from them."""

    name: str
    headline_diagnostics: Sequence[Diagnostic]
    table: pd.DataFrame
    reasons: Mapping[str, Diagnostic]
    """For each method, the diagnostic behind the `reason` column of `table`."""
    parameters: pd.DataFrame
    error_bars: pd.DataFrame | None
    modes: pd.DataFrame | None
    reference: str | None
    reference_diagnostic: Diagnostic
    note_diagnostics: Sequence[Diagnostic]
    fits: Mapping[str, Draws]
    seed: int
    engine: str

    @property
    def headline(self) -> list[str]:
        return list(map(str, self.headline_diagnostics))

    @property
    def error_bar_verdict(self) -> Literal["adequate", "overconfident", "inconclusive"]:
        """Whether the data rule out posterior intervals that are too narrow, show them, or do neither."""
        if self.error_bars is not None and self.error_bars["overconfident"].any():
            return "overconfident"
        return "adequate" if self.find_diagnostic(ADEQUATE_CODE) else "inconclusive"

    @property
    def marked_verdicts(self) -> list[str]:
        """The table's verdicts, each with a star if it relies on the allowance for Monte Carlo error."""
        return [
            f"{verdict}*" if find_diagnostic([self.reasons[str(method)]], WIDENED_CODE) else verdict
            for method, verdict in self.table["verdict"].items()
        ]

    @property
    def reference_reason(self) -> str:
        return str(self.reference_diagnostic)

    @property
    def notes(self) -> list[str]:
        return list(map(str, self.note_diagnostics))

    @property
    def diagnostic_records(self) -> list[Diagnostic]:
        """The diagnostics behind `headline`, `reference_reason`, the table's reasons and `notes`."""
        return [
            *self.headline_diagnostics,
            self.reference_diagnostic,
            *self.reasons.values(),
            *self.note_diagnostics,
        ]

    @property
    def samples(self) -> dict[str, pd.DataFrame]:
        """The draws of the parameters, for each method in the table that gave any."""
        fits = {method: self.fits[method] for method in self.table.index if method in self.fits}
        frames = {
            method: fit.to_pandas().iloc[:, : fit.parameter_count].dropna() for method, fit in fits.items()
        }
        return {method: frame for method, frame in frames.items() if len(frame)}

    def worst(self, count: int) -> list[str]:
        """Return the `count` parameters with the largest errors, worst first. Without a reference, the first ones."""
        if self.parameters.empty:
            frame = next(iter(self.samples.values()), pd.DataFrame())
            return list(frame.columns[frame.max() > frame.min()])[:count]
        # Capped, so that one very poor method does not hide the errors of the others.
        scores = (
            np.log1p(score_parameters(self.parameters).clip(upper=100))
            .groupby(level="parameter", sort=False)
            .sum()
        )
        return list(scores.nlargest(count).index)

    def plot(self) -> ggplot:
        """Plot the methods' marginal densities over the reference's, for the nine worst parameters.

        Returns
        -------
        plotnine.ggplot

        Examples
        --------
        >>> comparison.plot().save("marginals.png")
        """
        from bbstan.inference.comparison import figures

        if not self.worst(1):
            raise ConvergenceError(
                "No method gave draws, so there is nothing to plot. The table gives the reasons."
            )
        return figures.plot_marginals(
            self.samples, self.reference, self.worst(_PLOTTED_PARAMETERS), self.titles
        )

    @property
    def titles(self) -> dict[str, str]:
        """Each column's name with the labels that the data gave it."""
        return next(iter(self.fits.values())).titles if self.fits else {}
