"""A comparison as a page that needs no manual."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bbstan.errors import BBStanError
from bbstan.inference.comparison.contents import ComparisonContents
from bbstan.inference.comparison.thresholds import GRADE_LIMITS, THRESHOLDS
from bbstan.inference.comparison.verdict import HEADINGS
from bbstan.report import Report
from bbstan.report.figures import render_plot
from bbstan.results.printing import format_number

FILES = (
    "marginals.png",
    "pairs.png",
    "modes.png",
    "verdicts.csv",
    "parameters.csv",
    "error_bars.csv",
    "modes.csv",
)
"""The files that may be written besides the pages, so that a command can check for name clashes before it runs."""

_PAIRED_PARAMETERS, _MAX_PARAMETER_ROWS, _MAX_MODE_ROWS, _MAX_MODE_COLUMNS = 3, 20, 12, 9
_METHOD_DESCRIPTIONS = {
    "nuts": "Stan's MCMC sampler. It is exact in the long run, but can miss a mode.",
    "bootstrap": "Reweights the observations at random, and finds the best fit each time.",
    "laplace": "A normal distribution with the posterior's peak and its curvature there.",
    "variational": "The normal distribution that is closest to the posterior as a whole.",
    "multimodal": "Searches for the posterior's peaks, and measures the probability around each.",
    "pathfinder": "CmdStan's quick approximation, built along an optimiser's path.",
}
_SIGNS = {"good": "✔", "rough": "≈", "bad": "✘", "robust": "◆", "none": "○"}
"""So that the grades differ without colour, too. report/pages.py colours a cell by its sign."""


def save_page(comparison: ComparisonContents, output_directory: Path) -> Path:
    """Write the page with its figures and tables. A figure that cannot be drawn is left out, and the page says so."""
    builders = _list_figures(comparison)
    try:
        plots = {name: build_plot() for name, build_plot in builders.items()}
        return _build_report(comparison, plots, []).save(output_directory)
    except BBStanError:
        raise
    except (
        Exception
    ):  # plotnine and matplotlib raise many types on extreme values. Any other cause recurs below.
        plots = {}
    for name, build_plot in builders.items():
        with suppress(Exception):
            render_plot(plot := build_plot())
            plots[name] = plot
    return _build_report(comparison, plots, [name for name in builders if name not in plots]).save(
        output_directory
    )


def _list_figures(comparison: ComparisonContents) -> dict[str, Callable[[], Any]]:
    """Return a function that builds each figure that applies."""
    from bbstan.inference.comparison import figures

    modes, paired = comparison.modes, comparison.worst(_PAIRED_PARAMETERS)
    builders: dict[str, Callable[[], Any]] = {}
    if paired:
        builders["marginals"] = comparison.plot
    if len(paired) > 1:
        builders["pairs"] = lambda: figures.plot_pairs(
            comparison.samples, comparison.reference, paired, comparison.titles
        )
    if modes is not None and modes["mass"].count() > 1:
        builders["modes"] = lambda: figures.plot_mass_against_height(modes)
    return builders


def _build_report(
    comparison: ComparisonContents, plots: Mapping[str, Any], failed_plots: list[str]
) -> Report:
    tables = {
        "verdicts": comparison.table,
        "parameters": comparison.parameters,
        "error_bars": comparison.error_bars,
        "modes": comparison.modes,
    }
    grades = comparison.table[list(HEADINGS)].rename(columns=HEADINGS)
    grades["verdict"] = grades["verdict"].map(_SIGNS) + " " + comparison.marked_verdicts
    values = {
        "comparison": comparison,
        "grades": grades.dropna(axis="columns", how="all"),
        "signs": _SIGNS,
        "methods": _METHOD_DESCRIPTIONS,
        "plots": list(plots),
        "failed_plots": failed_plots,
        "limits": {**GRADE_LIMITS, "sd_ratio": np.exp(GRADE_LIMITS["sd_ratio"])},
        "thresholds": THRESHOLDS,
        "error_bars": _tabulate_error_bars(comparison),
        "modes": _tabulate_modes(comparison),
        "by_parameter": _tabulate_parameters(comparison),
    }
    results = {
        "error_bar_verdict": comparison.error_bar_verdict,
        "headline": comparison.headline,
        "reference": comparison.reference,
        "seed": comparison.seed,
        "engine": comparison.engine,
        "methods": comparison.table,
    }
    present = {name: table for name, table in tables.items() if table is not None}
    return Report("compare.md", values, plots, present, results)


def _tabulate_error_bars(comparison: ComparisonContents) -> pd.DataFrame | None:
    if comparison.error_bars is None:
        return None
    table = comparison.error_bars.nlargest(_MAX_PARAMETER_ROWS, "ratio").dropna(axis="columns", how="all")
    is_unchecked = table.index.isin(getattr(comparison.fits["jackknife"], "high_leverage_parameters", []))
    is_unchecked |= ~(table.reindex(columns=["ratio_upper"])["ratio_upper"] <= THRESHOLDS.max_adequate_ratio)
    table["overconfident"] = np.select(
        [table["overconfident"].to_numpy(), is_unchecked],
        [f"{_SIGNS['bad']} yes", f"{_SIGNS['none']} unknown"],
        "no",
    )
    headings = {
        "sd": "posterior sd",
        "robust_sd": "jackknife sd",
        "calibrated_sd": "calibrated sd",
        "bootstrap_sd": "bootstrap sd",
        "ratio_upper": "upper bound",
    }
    return table.rename(index=comparison.titles, columns=headings)


def _tabulate_modes(comparison: ComparisonContents) -> pd.DataFrame | None:
    """The page gives a height as a ratio, as the figure does. `multimodal`'s table has its logarithm."""
    if comparison.modes is None:
        return None
    table = comparison.modes.iloc[:_MAX_MODE_ROWS, :_MAX_MODE_COLUMNS].dropna(axis="columns", how="all")
    sds = comparison.fits[comparison.reference or "multimodal"].column_sds
    for name in table.columns.intersection(list(sds)).difference(["mass", "height"]):
        table[name] = [format_number(location, sds[name]) for location in table[name]]
    return table.assign(height=np.exp(table["height"])).rename(columns={"height": "height ratio"})


def _tabulate_parameters(comparison: ComparisonContents) -> dict[str, pd.DataFrame]:
    if comparison.reference is None:
        return {}
    names = comparison.worst(_MAX_PARAMETER_ROWS)
    return {
        measure: comparison.parameters[measure]
        .unstack("method", sort=False)
        .loc[names]
        .drop(columns=comparison.reference)
        .rename(index=comparison.titles)
        for measure in ("mean_shift", "sd_ratio")
    }
