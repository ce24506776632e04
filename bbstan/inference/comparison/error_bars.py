"""The check of the posterior's error bars against robust ones.

If the model is right, an estimate varies from one data set to the next by about its posterior sd. The jackknife and
the bootstrap each measure that variation without assuming that the model is right.
"""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
import pandas as pd

from bbstan.inference.comparison.distances import Sample, compute_critical_value
from bbstan.inference.comparison.thresholds import THRESHOLDS
from bbstan.inference.jackknife import JackknifeDraws
from bbstan.results.diagnostics import Diagnostic, Severity

ADEQUATE_CODE = "error_bars.adequate"


@dataclass(frozen=True)
class ErrorBars:
    diagnostic: Diagnostic
    table: pd.DataFrame | None = None
    """One row a parameter. Its `overconfident` column marks those whose posterior sd is too small."""
    bootstrap_agrees: bool = False
    """Whether there are such parameters, and the bootstrap is as wide as the jackknife for all of them."""


def report_unchecked(*causes: Diagnostic) -> ErrorBars:
    template = "Error bars: inconclusive. The posterior's own error bars could not be checked: {causes}."
    return ErrorBars(Diagnostic("error_bars.unchecked", Severity.WARNING, template, causes=causes))


def check_error_bars(jackknife: JackknifeDraws, bootstrap: Sample | None) -> ErrorBars:
    """Compare the posterior's sds with the jackknife's, and with the bootstrap's if there is one.

    A robust sd that is too large is evidence in any case. One that is not counts only if the jackknife could have
    seen the variation, and its upper confidence bound is small.
    """
    table, limitations = _tabulate_sds(jackknife, bootstrap), _list_limitations(jackknife)
    titled = table.rename(index=jackknife.titles)
    if table["overconfident"].any():
        diagnostic, bootstrap_agrees = _report_overconfidence(titled, limitations, jackknife.settings["unit"])
        return ErrorBars(diagnostic, table, bootstrap_agrees)
    if table.empty:
        no_parameters = Diagnostic(
            "error_bars.no_parameters", Severity.WARNING, "no parameter has a robust sd"
        )
        return report_unchecked(*(limitations or [no_parameters]))
    if limitations:
        # Under a limitation of the whole jackknife, no row of the table is evidence.
        is_uninformative = jackknife.limitations or jackknife.unit_count < THRESHOLDS.min_units
        return replace(report_unchecked(*limitations), table=None if is_uninformative else table)
    return ErrorBars(_report_largest_bound(titled), table)


def _list_limitations(jackknife: JackknifeDraws) -> list[Diagnostic]:
    """Return the reasons why a robust sd near the posterior's would not show that the error bars hold."""
    if jackknife.unit_count < THRESHOLDS.min_units:
        template = (
            "the data hold only {value} independent observations or groups, and the check needs {threshold}"
        )
        return [
            Diagnostic(
                "error_bars.few_units", Severity.WARNING, template, jackknife.unit_count, THRESHOLDS.min_units
            )
        ]
    immobile = [
        jackknife.columns[index]
        for index in jackknife.immobile.tolist()
        if index in jackknife.population_columns
    ]
    columns = [
        jackknife.titles[name] for name in dict.fromkeys([*immobile, *jackknife.high_leverage_parameters])
    ]
    limitations = list(jackknife.limitations)
    if columns:
        template = (
            "a few observations of high leverage hold most of the information on {columns}, so their residuals "
            "cannot show its error"
        )
        limitations.append(
            Diagnostic("error_bars.high_leverage", Severity.WARNING, template, details={"columns": columns})
        )
    titles = list(jackknife.titles.values())
    withheld = [
        titles[index] for index in jackknife.population_columns if np.isnan(jackknife.robust_sd[index])
    ]
    if withheld := [title for title in withheld if title not in columns]:
        template = "the jackknife gives no robust sd for {columns}"
        limitations.append(
            Diagnostic("error_bars.no_robust_sd", Severity.WARNING, template, details={"columns": withheld})
        )
    return limitations


@np.errstate(all="ignore")
def _tabulate_sds(jackknife: JackknifeDraws, bootstrap: Sample | None) -> pd.DataFrame:
    indices = [index for index in jackknife.population_columns if np.isfinite(jackknife.robust_sd[index])]
    sds, robust_sds = jackknife.values[:, indices].std(axis=0, ddof=1), jackknife.robust_sd[indices]
    calibrated_sds = jackknife.calibrated_sd[indices]
    ratios = calibrated_sds / sds
    # The standard error of a log ratio. The observations' own estimate of it is too small when they are few, so it
    # is at least that of a chi-squared variance.
    sampling_errors = np.fmax(
        jackknife.robust_sd_sampling_error[indices] / robust_sds,
        1 / np.sqrt(2 * jackknife.effective_degrees_of_freedom[indices]),
    )
    monte_carlo_errors = jackknife.robust_sd_mcse[indices]
    errors = np.hypot(monte_carlo_errors / robust_sds, sampling_errors)
    is_significant = (
        np.log(ratios) > compute_critical_value(len(indices), THRESHOLDS.error_bar_false_alarm) * errors
    )
    # The bound needs no correction for the number of parameters, since all of them must pass.
    z = NormalDist().inv_cdf(THRESHOLDS.adequate_confidence)
    min_error = np.sqrt((THRESHOLDS.min_influence_kurtosis - 1) / (4 * jackknife.unit_count))
    # Monte Carlo error is additive, which keeps the bound finite for a robust sd near 0, as under a strong prior.
    log_margins = np.hypot(
        z * np.fmax(sampling_errors, min_error), np.log1p(z * monte_carlo_errors / robust_sds)
    )
    upper_ratios = np.where(
        robust_sds > 0, ratios * np.exp(log_margins), ratios + z * monte_carlo_errors / sds
    )
    return pd.DataFrame(
        {
            "sd": sds,
            "robust_sd": robust_sds,
            "calibrated_sd": calibrated_sds,
            "bootstrap_sd": np.nan if bootstrap is None else bootstrap.values[:, indices].std(axis=0, ddof=1),
            "ratio": ratios,
            "ratio_upper": upper_ratios,
            "overconfident": (ratios > THRESHOLDS.max_sd_ratio) & is_significant,
        },
        index=pd.Index([jackknife.columns[index] for index in indices], name="parameter"),
    )


def _report_overconfidence(
    table: pd.DataFrame, limitations: list[Diagnostic], unit: str | None
) -> tuple[Diagnostic, bool]:
    """Return the diagnostic, and whether the bootstrap confirms the jackknife for every overconfident parameter."""
    flagged = table[table["overconfident"]].sort_values("ratio", ascending=False)
    log_ratios = np.log(flagged["bootstrap_sd"] / flagged["robust_sd"])
    is_confirmed = np.abs(log_ratios) < np.log(THRESHOLDS.bootstrap_agreement_factor)
    is_confirmed &= flagged["bootstrap_sd"] > np.sqrt(THRESHOLDS.max_sd_ratio) * flagged["sd"]
    option = f' with unit="{unit}" (--unit {unit})' if unit else ""
    if is_confirmed.any():
        methods = "bootstrap or jackknife" if is_confirmed.all() else "jackknife"
        template = (
            "Error bars: overconfident. The posterior's own error bars cannot be trusted: the bootstrap and the "
            "jackknife agree that they should be wider for {amounts}. "
            f"Use the intervals of {methods}{option}, or correct the model, which is probably misspecified."
        )
    else:
        has_bootstrap = flagged["bootstrap_sd"].notna().any()
        support = (
            "The bootstrap does not confirm it" if has_bootstrap else "There is no bootstrap to confirm it"
        )
        template = (
            "Error bars: overconfident. The jackknife says that the posterior's error bars should be wider for "
            f"{{amounts}}. {support}. Use the intervals of jackknife{option}."
        )
    if limitations:
        template += " Even those can be too narrow: {causes}."
    details = {"amounts": [f"{name} ({ratio:.1f} times)" for name, ratio in flagged["ratio"].items()]}
    diagnostic = Diagnostic(
        "error_bars.overconfident",
        Severity.WARNING,
        template,
        flagged["ratio"].max(),
        THRESHOLDS.max_sd_ratio,
        details,
        tuple(limitations),
    )
    return diagnostic, bool(is_confirmed.all())


def _report_largest_bound(table: pd.DataFrame) -> Diagnostic:
    """Report whether the data rule out a materially larger sd for every parameter."""
    row = table.iloc[int(table["ratio_upper"].fillna(np.inf).argmax())]
    bound, limit = float(row["ratio_upper"]), THRESHOLDS.max_adequate_ratio
    details = {"column": row.name, "ratio": float(row["ratio"])}
    if bound <= limit:
        template = (
            "Error bars: adequate. The posterior's own error bars can be trusted: the data rule out a true sd over "
            "{value:.2f} times the posterior's, for each parameter."
        )
        return Diagnostic(ADEQUATE_CODE, Severity.INFO, template, bound, limit, details)
    template = (
        "Error bars: inconclusive. The robust sd of {column} is {ratio:.2f} times its posterior sd, but with these "
        "data the true ratio could be {value:.2f}, and adequate needs at most {threshold}. The intervals of "
        "jackknife allow for that."
    )
    return Diagnostic("error_bars.inconclusive", Severity.WARNING, template, bound, limit, details)
