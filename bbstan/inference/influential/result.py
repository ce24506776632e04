"""The set that a search found, or the share within which it found none."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bbstan.inference.influential.goals import Goal, Posterior
from bbstan.inference.influential.thresholds import THRESHOLDS
from bbstan.inference.posterior_fits import list_sampler_warnings
from bbstan.results.analysis_result import AnalysisResult
from bbstan.results.diagnostics import Diagnostic, Severity
from bbstan.results.draws import Draws
from bbstan.results.printing import PrintedTable

if TYPE_CHECKING:
    import pandas as pd
    from plotnine import ggplot

_MAX_PRINTED_LABELS = 30


@dataclass(frozen=True)
class Trial:
    """The posterior of the quantity without one set of units, from MCMC."""

    labels: list[Any]
    mean: float
    sd: float
    lower: float
    upper: float
    margin_z: float
    """How far the mean or the interval's limit is from the change, in Monte Carlo errors. Negative once past it."""
    r_hat: float
    divergent_share: float

    @staticmethod
    def from_posterior(posterior: Posterior, goals: Sequence[Goal], level: float, labels: list[Any]) -> Trial:
        values = posterior.values
        lower, upper = posterior.compute_interval(level).tolist()
        margin_z = min(
            goal.compute_margin(posterior) / (goal.estimate_error(posterior) or 1e-300) for goal in goals
        )
        return Trial(
            labels,
            float(values.mean()),
            float(values.std(ddof=1)),
            lower,
            upper,
            margin_z,
            posterior.diagnostics["r_hat"],
            posterior.divergent_share,
        )

    @property
    def has_converged(self) -> bool:
        return self.r_hat <= THRESHOLDS.max_r_hat

    @property
    def is_confirmed(self) -> bool:
        return self.has_converged and self.margin_z < -THRESHOLDS.confirmation_z

    @property
    def holds_zero(self) -> bool:
        return self.lower <= 0 <= self.upper


@dataclass(frozen=True, eq=False, repr=False)
class InfluentialObservations(AnalysisResult):
    """The result of a search for observations whose removal changes a conclusion.

    Attributes
    ----------
    fit : Draws
    change : str
        "sign" or "interval".
    level : float
        The probability of the interval.
    seed : int
        That of the refits.
    unit : str
        What was removed: "row", "observation", "group" or "cluster".
    unit_count : int
        How many units the data have.

    Examples
    --------
    >>> result = bbstan.find_influential_observations(fit, "b", change="sign")
    >>> result.found, result.observations
    (False, [])
    """

    fit: Draws
    _column_index: int
    change: str
    level: float
    seed: int
    unit: str
    unit_count: int
    _max_count: int
    _trials: Sequence[Trial]
    """The full data first, then each refit."""
    _path: Sequence[tuple[int, float, float]]
    _unit_notes: Sequence[Diagnostic]

    @property
    def variable(self) -> str:
        """The column of the fit that was examined."""
        return self.fit.columns[self._column_index]

    @property
    def _smallest_confirmed(self) -> Trial | None:
        confirmed = (trial for trial in self._trials[1:] if trial.is_confirmed)
        return min(confirmed, key=lambda trial: len(trial.labels), default=None)

    @property
    def found(self) -> bool:
        """Whether a refit confirmed a set. False does not show that no such set exists."""
        return self._smallest_confirmed is not None

    @property
    def observations(self) -> list[Any]:
        """The set's row numbers in the user's data, from 1, or its labels. Empty if none was found."""
        return list(trial.labels) if (trial := self._smallest_confirmed) else []

    @property
    def _searched_count(self) -> int:
        """The size of the confirmed set, or else of the largest set whose refit converged."""
        counts = (len(trial.labels) for trial in self._trials if trial.has_converged)
        return len(self.observations) or max(counts, default=0)

    @property
    def share(self) -> float:
        """The share of the units that are in the set, or else the share within which the search found none."""
        return self._searched_count / self.unit_count

    @property
    def table(self) -> pd.DataFrame:
        """The posterior with all data and after each refit, by the number of units `removed`."""
        import pandas as pd

        index = pd.Index([len(trial.labels) for trial in self._trials], name="removed")
        return pd.DataFrame(self._list_statistics(), index)

    def plot(self) -> ggplot:
        """Plot the mean and interval against the number of units removed: as predicted, and from each MCMC run.

        Returns
        -------
        plotnine.ggplot

        Examples
        --------
        >>> bbstan.find_influential_observations(fit, "b").plot().save("influential.png")
        """
        from bbstan.inference.influential.plots import plot_removals

        return plot_removals(self._path, self._trials, self._title, self.unit, self.level)

    @property
    def _title(self) -> str:
        return self.fit._format_titles([self._column_index])[0]

    @property
    def heading(self) -> str:
        return f"Influential {self.unit}s for {self._title}: {self.fit.record.name}, seed {self.seed}"

    @property
    def diagnostic_records(self) -> list[Diagnostic]:
        records, (full, *refits) = list_sampler_warnings(self.fit), self._trials

        def add_warning(code: str, template: str, value: float, threshold: float, count: int = 0) -> None:
            details = {"units": self._format_count(count)}
            records.append(
                Diagnostic(f"influential.{code}", Severity.WARNING, template, value, threshold, details)
            )

        limit = THRESHOLDS.confirmation_z
        if abs(full.margin_z) < limit:
            template = "With all data, the conclusion is already within Monte Carlo error of changing. Take more draws."
            add_warning("undetermined", template, full.margin_z, limit)
        for trial in refits:
            count = len(trial.labels)
            if not trial.has_converged:
                template = (
                    "The refit without {units} did not converge (R-hat {value:.2f}), so it shows nothing. The "
                    "remaining data may not identify the parameters."
                )
                add_warning("r_hat", template, trial.r_hat, THRESHOLDS.max_r_hat, count)
            elif trial.divergent_share > THRESHOLDS.max_divergent_share:
                template = "In the refit without {units}, {value:.0%} of the transitions diverged."
                add_warning(
                    "divergences", template, trial.divergent_share, THRESHOLDS.max_divergent_share, count
                )
            if not self.found and trial.has_converged and abs(trial.margin_z) <= limit:
                template = "Without {units}, the conclusion is within Monte Carlo error of changing."
                add_warning("borderline", template, trial.margin_z, limit, count)
        if not self.found and self._searched_count < self._max_count:
            template = "The search ended before it reached max_share, which allows {units}."
            add_warning("incomplete", template, self._searched_count, self._max_count, self._max_count)
        records += self._unit_notes
        caveat = (
            "A refit confirms this set. A smaller one may exist."
            if self.found
            else "The search is greedy, so it can miss a set. A larger max_share searches further."
        )
        return [*records, Diagnostic.from_text("influential.scope", Severity.INFO, caveat)]

    def _format_count(self, count: int) -> str:
        return f"{count:,} {self.unit}{'' if count == 1 else 's'}"

    def _list_statistics(self) -> dict[str, list[Any]]:
        trials, tail = self._trials, (1 - self.level) / 2
        return {
            "mean": [trial.mean for trial in trials],
            "sd": [trial.sd for trial in trials],
            f"{100 * tail:.4g}%": [trial.lower for trial in trials],
            f"{100 * (1 - tail):.4g}%": [trial.upper for trial in trials],
            "changed": [trial.is_confirmed for trial in trials],
        }

    def _describe_change(self) -> str:
        full, changed = self._trials[0], self._smallest_confirmed
        if self.change == "sign":
            return f"makes the posterior mean of {self._title} {'negative' if full.mean > 0 else 'positive'}"
        interval = f"the {100 * self.level:g}% interval of {self._title}"
        if full.holds_zero:
            return f"makes {interval} exclude zero"
        if changed and not changed.holds_zero:
            return f"moves {interval} to the other side of zero"
        return f"makes {interval} hold zero"

    def _build_body(self) -> list[str | PrintedTable]:
        size = f"{self._searched_count:,} of {self._format_count(self.unit_count)} ({100 * self.share:.3g}%)"
        body: list[str | PrintedTable]
        if labels := self.observations:
            body = [
                f"Removing {size} {self._describe_change()}.",
                f"{self.unit.capitalize()}s: {_format_labels(labels)}",
            ]
        elif not self._searched_count:
            body = ["The search is inconclusive: it has no converged refit."]
        else:
            body = [f"The search found no set of up to {size} whose removal {self._describe_change()}."]
        rows = [self._format_count(len(trial.labels)) if trial.labels else "none" for trial in self._trials]
        statistics = self._list_statistics()
        statistics["changed"] = ["yes" if is_changed else "no" for is_changed in statistics["changed"]]
        return [*body, PrintedTable(rows, statistics, (), "removed")]


def _format_labels(labels: Sequence[Any]) -> str:
    """List the labels on one line. Observations that one row counts share a label, which gets their number."""
    texts = [
        " ".join(str(label).split()) + (f" ({count:,} times)" if count > 1 else "")
        for label, count in Counter(labels).items()
    ]
    hidden_count = len(texts) - _MAX_PRINTED_LABELS
    return ", ".join(texts[:_MAX_PRINTED_LABELS]) + (
        f" and {hidden_count:,} more" if hidden_count > 0 else ""
    )
