"""A comparison's figures. They show only the worst parameters, so they stay readable for any model."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
import plotnine as p9

from bbstan.numerics.arrays import Floats
from bbstan.report.figures import compute_sparse_breaks, escape_plot_label
from bbstan.results.plots import format_breaks

METHOD_COLOURS = {
    "nuts": "#000000",
    "bootstrap": "#D55E00",
    "laplace": "#0072B2",
    "variational": "#CC79A7",
    "multimodal": "#009E73",
    "pathfinder": "#E69F00",
}
_LINE_STYLES = {
    "bootstrap": ("solid", 1.5),
    "multimodal": ("solid", 0.8),
    "pathfinder": ("dashdot", 0.9),
    "variational": ("dashed", 0.9),
    "laplace": ("dotted", 0.9),
    "nuts": ("solid", 0.3),
}
"""Line type and width, in drawing order. No line covers an earlier one that has the same path."""
_COARSE_BINS, _MAX_BIN_SPLITS = 36, 8
_UNEVEN_BIN_CHI_SQUARED = 16.3
"""Over a bin's four quarters. Uniform draws exceed it with probability 0.001."""
_GREY = "#BBBBBB"
_PLOTTED_DRAWS = 500
_THEME = p9.theme(dpi=110, legend_position="bottom", legend_title=p9.element_blank())


def _to_categorical(values: pd.Series, order: Sequence[str]) -> pd.Categorical:
    return pd.Categorical(values, categories=list(order))


def _compute_axis_range(
    samples: Mapping[str, pd.DataFrame], reference: str | None, name: str
) -> tuple[float, float]:
    """Return a range that holds the bulk of every method, unless some method's tails would compress the reference."""
    lows, centres, highs = np.array(
        [frame[name].quantile([0.005, 0.5, 0.995]) for frame in samples.values()]
    ).T
    low, high = lows.min(), highs.max()
    if reference:
        reference_low, reference_high = samples[reference][name].quantile([0.005, 0.995])
        span = max(reference_high, centres.max()) - min(reference_low, centres.min())
        low, high = max(low, centres.min() - span), min(high, centres.max() + span)
    margin = 0.05 * (high - low) or 0.5
    return low - margin, high + margin


def _estimate_density(draws: Floats, low: float, high: float) -> pd.DataFrame:
    """Return a histogram whose bins are halved wherever the draws in them are uneven, as at a narrow mode."""
    edges = np.linspace(low, high, _COARSE_BINS + 1)
    distinct_draws = np.unique(draws)  # Repeated draws would be split without end.
    for _ in range(_MAX_BIN_SPLITS):
        quarter_edges = np.linspace(edges[:-1], edges[1:], 5, axis=1)
        counts = np.diff(np.searchsorted(distinct_draws, quarter_edges))
        is_uneven = 4 * counts.var(axis=1) > _UNEVEN_BIN_CHI_SQUARED * counts.mean(axis=1)
        edges = np.union1d(edges, quarter_edges[is_uneven, 2])
    densities = np.histogram(draws, edges)[0] / len(draws) / np.diff(edges)
    return pd.DataFrame({"value": (edges[1:] + edges[:-1]) / 2, "density": densities})


def plot_marginals(
    samples: Mapping[str, pd.DataFrame],
    reference: str | None,
    names: Sequence[str],
    titles: Mapping[str, str],
) -> p9.ggplot:
    curves = []
    for name in names:
        axis_range = _compute_axis_range(samples, reference, name)
        densities = {
            method: _estimate_density(frame[name].to_numpy(), *axis_range)
            for method, frame in samples.items()
        }
        max_density = 3 * densities[reference]["density"].max() if reference else np.inf
        curves += [
            curve.assign(parameter=name, method=method, density=curve["density"].clip(upper=max_density))
            for method, curve in densities.items()
        ]
    frame = pd.concat(curves, ignore_index=True)
    frame = frame.assign(
        parameter=_to_categorical(frame["parameter"], names).rename_categories(
            lambda name: escape_plot_label(titles[name])
        )
    )
    compared = frame[frame["method"] != reference]
    compared = compared.assign(
        method=_to_categorical(compared["method"], list(_LINE_STYLES)).remove_unused_categories()
    )
    column_count = min(len(names), 3)
    plot = p9.ggplot(frame, p9.aes("value", "density"))
    if reference:
        shaded = frame[frame["method"] == reference].assign(method=f"{reference} (reference)")
        plot = (
            plot
            + p9.geom_area(p9.aes(fill="method"), shaded, position="identity")
            + p9.scale_fill_manual([_GREY])
        )
    if len(compared):
        plot = (
            plot
            + p9.geom_line(p9.aes(colour="method", linetype="method", size="method"), compared)
            + p9.scale_colour_manual(METHOD_COLOURS)
            + p9.scale_linetype_manual({method: dashes for method, (dashes, _) in _LINE_STYLES.items()})
            + p9.scale_size_manual({method: width for method, (_, width) in _LINE_STYLES.items()})
        )
    return (
        plot
        + p9.facet_wrap("parameter", ncol=column_count, scales="free")
        + p9.scale_x_continuous(breaks=compute_sparse_breaks, labels=format_breaks)
        + p9.scale_y_continuous(
            breaks=compute_sparse_breaks, labels=format_breaks
        )  # The default takes a minute near 1e-200.
        + p9.labs(x="", y="density")
        + _THEME
        + p9.theme(
            figure_size=(8, 1.6 + 2 * -(-len(names) // column_count)),
            axis_text_y=p9.element_blank(),
            axis_ticks_y=p9.element_blank(),
            legend_box="horizontal",
        )
    )


def plot_pairs(
    samples: Mapping[str, pd.DataFrame],
    reference: str | None,
    names: Sequence[str],
    titles: Mapping[str, str],
) -> p9.ggplot:
    """Plot a column for each method and a row for each pair of parameters, over the reference in grey."""
    axis_ranges = {name: _compute_axis_range(samples, reference, name) for name in names}
    methods = [method for method in samples if method != reference] or list(samples)

    def select_points(source: str, method: str, x: str, y: str) -> pd.DataFrame:
        frame = samples[source].iloc[:: max(1, len(samples[source]) // _PLOTTED_DRAWS)]
        frame = frame[frame[x].between(*axis_ranges[x]) & frame[y].between(*axis_ranges[y])]
        pair = escape_plot_label(f"{titles[y]}\nagainst {titles[x]}")
        return pd.DataFrame({"x": frame[x], "y": frame[y], "method": method, "pair": pair})

    def collect_points(source: str | None) -> pd.DataFrame:
        frame = pd.concat(
            select_points(source or method, method, *pair)
            for method in methods
            for pair in combinations(names, 2)
        )
        return frame.assign(method=_to_categorical(frame["method"], methods))

    plot = p9.ggplot(collect_points(None), p9.aes("x", "y"))
    if reference:
        plot += p9.geom_point(data=collect_points(reference), colour=_GREY, size=0.9, stroke=0)
    return (
        plot
        + p9.geom_point(p9.aes(colour="method"), size=0.9, stroke=0, alpha=0.6, show_legend=False)
        + p9.scale_colour_manual(METHOD_COLOURS)
        + p9.facet_wrap(["pair", "method"], ncol=len(methods), scales="free")
        + p9.scale_x_continuous(breaks=compute_sparse_breaks, labels=format_breaks)
        + p9.scale_y_continuous(breaks=compute_sparse_breaks, labels=format_breaks)
        + p9.labs(x="", y="")
        + _THEME
        + p9.theme(figure_size=(max(5, 2.2 * len(methods)), 0.4 + 2.4 * len(list(combinations(names, 2)))))
    )


def plot_mass_against_height(modes: pd.DataFrame) -> p9.ggplot:
    frame = modes.assign(relative=np.exp(modes["height"]), mode=modes.index).dropna(subset="mass")
    return (
        p9.ggplot(frame, p9.aes("relative", "mass"))
        + p9.geom_linerange(p9.aes(ymin="mass - 2 * mass_se", ymax="mass + 2 * mass_se"))
        + p9.geom_point(size=2.5)
        + p9.geom_text(p9.aes(label="mode"), frame.head(8), nudge_x=0.025, size=9, ha="left")
        + p9.expand_limits(x=(0, 1.05), y=(0, 0))
        + p9.labs(x="height ratio: the density at the peak over the highest peak's", y="mass")
        + _THEME
        + p9.theme(figure_size=(6, 3.5))
    )
