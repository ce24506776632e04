"""Plots of draws, intervals and predictions, and the axes of any plot of parameter values."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotnine as p9

from bbstan.numerics.arrays import Floats
from bbstan.report.figures import compute_sparse_breaks, escape_plot_label
from bbstan.results.printing import format_number

_COLORS = ("#0072B2", "#D55E00")
"""From the palette of Okabe and Ito, which colour-blind readers can tell apart."""
_MAX_HISTOGRAM_DRAWS = 400


def format_breaks(breaks: Sequence[Any]) -> list[str]:
    """Label axis breaks with the digits that tell them apart, and with an exponent if they are extreme."""
    spacing = float(np.diff(breaks).min()) if len(breaks) > 1 else np.nan
    # Breaks are multiples of the spacing, except for rounding error, which is all of a break that should be 0.
    return [format_number(0.0 if abs(value) < 1e-9 * spacing else float(value), spacing) for value in breaks]


def plot_histograms(values: Floats, titles: Sequence[str], heading: str) -> p9.ggplot:
    """Plot one panel for each column of `values`."""
    panels = pd.Categorical.from_codes(
        np.repeat(np.arange(len(titles)), len(values)),
        pd.Index([escape_plot_label(title) for title in titles]),
    )
    frame = pd.DataFrame({"variable": panels, "value": values.T.ravel()})
    column_count = min(len(titles), 4 if len(titles) > 6 else 3)
    row_count = -(-len(titles) // column_count)
    return (
        p9.ggplot(frame[np.isfinite(frame["value"])], p9.aes("value"))
        + p9.geom_histogram(bins=40, position="identity")
        + p9.facet_wrap("variable", ncol=column_count, scales="free")
        + p9.scale_x_continuous(breaks=compute_sparse_breaks, labels=format_breaks)
        + p9.labs(x="", y="draws", title=heading)
        + p9.theme(figure_size=(max(4.5, 2.6 * column_count), 0.8 + 2 * row_count))
    )


def plot_interval_rows(
    titles: Sequence[str], means: Floats, intervals: Mapping[str, tuple[Floats, Floats]], level: float
) -> p9.ggplot:
    """Plot one row for each title, with its mean and each kind of interval in `intervals`."""
    offsets = (np.arange(len(intervals)) - (len(intervals) - 1) / 2) * 0.25
    rows = -np.arange(len(titles))
    frame = pd.concat(
        pd.DataFrame(
            {
                "variable": titles,
                "row": rows - offset,
                "mean": means,
                "low": low,
                "high": high,
                "interval": kind,
            }
        )
        for offset, (kind, (low, high)) in zip(offsets, intervals.items(), strict=True)
    ).astype({"interval": pd.CategoricalDtype(list(intervals))})
    has_interval = np.isfinite(frame[["low", "high"]]).all(axis=1)
    plot = (
        p9.ggplot(frame[np.isfinite(frame["mean"])], p9.aes(y="row", color="interval"))
        + p9.geom_segment(p9.aes(x="low", xend="high", yend="row"), frame[has_interval], size=0.8)
        + p9.geom_point(p9.aes(x="mean"), size=2)
        + p9.scale_x_continuous(labels=format_breaks)
        + p9.scale_y_continuous(
            breaks=rows.tolist(),
            labels=list(map(escape_plot_label, titles)),
            limits=(rows[-1] - 0.4, 0.4),
            minor_breaks=[],
        )
        + p9.scale_color_manual(values=list(_COLORS), guide="legend" if len(intervals) > 1 else None)
        + p9.labs(x=f"mean and {100 * level:.4g}% interval", y="", color="")
        + p9.theme_bw()
        + p9.theme(
            figure_size=(6.5, min(24, 1.3 + (0.18 + 0.1 * len(intervals)) * len(titles))),
            legend_position="top",
        )
    )
    if not has_interval.all():
        plot += p9.labs(caption="A point with no line has no such interval: the summary says why.")
    if frame["low"].min() < 0 < frame["high"].max():
        plot += p9.geom_vline(xintercept=0, linetype="dashed", color="gray")
    return plot


def plot_replicated_counts(replicates: Floats, observed: Floats, label: str) -> p9.ggplot:
    """Plot the histogram of `observed`, with the median and 95% interval of each bin's count among `replicates`."""
    is_predicted = ~np.isnan(replicates).all(axis=0)
    replicates = replicates[:: max(1, len(replicates) // _MAX_HISTOGRAM_DRAWS), is_predicted]
    replicates, observed = replicates[~np.isnan(replicates).any(axis=1)], observed[is_predicted]
    # The bins cover the data, and as much of the replicates' tails as leaves the data half of the axis.
    low, high, spread = observed.min(), observed.max(), np.ptp(observed) or 1
    tails = np.quantile(replicates, [0.001, 0.999], method="nearest")
    low, high = np.clip(tails[0], low - spread / 2, low), np.clip(tails[1], high, high + spread / 2)
    bin_count = int(np.clip(np.sqrt(len(observed)) * 1.5, 8, 30))
    if observed.dtype.kind == "i":
        width = np.ceil((high - low + 1) / 30)
        edges = np.arange(np.ceil(low) - 0.5, np.floor(high) + width + 0.25, width)
    else:
        edges = np.linspace(low, high, bin_count + 1)
    counts = np.quantile([np.histogram(row, edges)[0] for row in replicates], [0.025, 0.5, 0.975], axis=0)
    frame = pd.DataFrame(dict(zip(("low", "median", "high"), counts, strict=True)))
    frame = frame.assign(value=(edges[1:] + edges[:-1]) / 2, observed=np.histogram(observed, edges)[0])
    return (
        p9.ggplot(frame, p9.aes("value"))
        + p9.geom_col(p9.aes(y="observed"), fill="#c8c8c8", width=0.92 * (edges[1] - edges[0]))
        + p9.geom_pointrange(
            p9.aes(y="median", ymin="low", ymax="high"), color=_COLORS[0], size=0.6, fatten=3
        )
        + p9.labs(
            x=escape_plot_label(label),
            y="rows",
            caption="Bars: the data. Points: the replicates' median and 95% interval.",
        )
        + p9.theme_bw()
        + p9.theme(figure_size=(6.5, 4))
    )


def plot_predicted_rows(values: Floats, x: Any, observed: Floats | None, label: str) -> p9.ggplot:
    """Plot each column's mean and intervals against `x`, and any `observed` values."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        rows = [
            [np.nanmean(column), *np.nanquantile(column, [0.025, 0.25, 0.75, 0.975])] for column in values.T
        ]
    frame = pd.DataFrame(rows, columns=["mean", "low", "inner_low", "inner_high", "high"])
    positions = pd.Series(np.arange(1, len(frame) + 1) if x is None else np.asarray(x))
    if positions.dtype.kind not in "iufM":
        labels = positions.map(escape_plot_label)
        positions = labels.astype(pd.CategoricalDtype(labels.unique().tolist()))
    frame = frame.assign(x=positions, observed=0 if observed is None else observed).dropna()
    size = float(np.clip(40 / len(frame), 0.2, 1))
    plot = (
        p9.ggplot(frame, p9.aes("x", "mean"))
        + p9.geom_linerange(p9.aes(ymin="low", ymax="high"), color=_COLORS[0], size=0.6 * size, alpha=0.6)
        + p9.geom_linerange(p9.aes(ymin="inner_low", ymax="inner_high"), color=_COLORS[0], size=1.8 * size)
        + p9.geom_point(color=_COLORS[0], size=0.6 + 2 * size)
        + p9.labs(
            x="row" if x is None else escape_plot_label(getattr(x, "name", None) or ""),
            y=escape_plot_label(label),
            caption="Means, with 50% and 95% intervals." + " Crosses: the data." * (observed is not None),
        )
        + p9.theme_bw()
        + p9.theme(figure_size=(6.5, 4))
    )
    if x is None and len(frame) < 10:
        plot += p9.scale_x_continuous(breaks=frame["x"].tolist())
    return (
        plot if observed is None else plot + p9.geom_point(p9.aes(y="observed"), shape="x", color=_COLORS[1])
    )
