"""The study's figures. Each depends only on the study's tables."""

import pandas as pd
import plotnine as p9

from bbstan.report.figures import compute_sparse_breaks
from bbstan.studies.style import BLUE, GREY, ORANGE, make_theme, place_legend_below


def plot_tutorial(bins: pd.DataFrame, true_sigma: float | None) -> p9.ggplot:
    """Plot the tutorial's figure: a step histogram of sigma, with a line at `true_sigma` if it is known."""
    vertices = pd.concat([bins.assign(x=bins["left"]), bins.assign(x=bins["right"])]).sort_index(
        kind="stable"
    )
    plot = (
        p9.ggplot(vertices, p9.aes("x", "density"))
        + p9.geom_path(colour=BLUE, size=0.8)
        + p9.scale_x_continuous(expand=(0.03, 0))
        + p9.labs(x="Posterior of σ", y="density")
        + make_theme()
    )
    if true_sigma is None:
        return plot
    true_value = pd.DataFrame({"sigma": [true_sigma], "label": "True Value"})
    return (
        plot
        + p9.geom_vline(p9.aes(xintercept="sigma", colour="label"), true_value, size=0.8)
        + p9.scale_colour_manual([ORANGE])
        + place_legend_below("color")
    )


def plot_methods(bins: pd.DataFrame, exact_grid: pd.DataFrame) -> p9.ggplot:
    """Plot each method's histogram of sigma under the exact density."""
    visible_grid = exact_grid[exact_grid["sigma"].between(bins["left"].min(), bins["right"].max())]
    return (
        _plot_histograms(bins, column_count=4)
        + p9.geom_line(p9.aes("sigma", "sigma_density"), visible_grid, colour=BLUE, size=0.7)
        + p9.labs(x="σ", y="density")
        + p9.scale_x_continuous(breaks=compute_sparse_breaks)
        + make_theme(7.5, 4.2)
    )


def plot_jacobian(bins: pd.DataFrame, exact_grids: pd.DataFrame) -> p9.ggplot:
    """Plot NUTS's histograms of log sigma under the exact densities with and without the Jacobian."""
    visible_grids = exact_grids[exact_grids["log_sigma"].between(bins["left"].min(), bins["right"].max())]
    mapping = p9.aes("log_sigma", "log_sigma_density", colour="curve", linetype="curve")
    return (
        _plot_histograms(bins, column_count=2)
        + p9.geom_line(mapping, visible_grids, size=0.8)
        + p9.scale_colour_manual([BLUE, ORANGE])
        + p9.labs(x="log σ", y="density")
        + place_legend_below("color", "linetype")
        + make_theme()
    )


def _plot_histograms(bins: pd.DataFrame, column_count: int) -> p9.ggplot:
    """Plot one panel for each method, in the order of `bins`."""
    bins = bins.assign(method=pd.Categorical(bins["method"], bins["method"].unique()))
    return (
        p9.ggplot()
        + p9.geom_rect(p9.aes(xmin="left", xmax="right", ymax="density"), bins, ymin=0, fill=GREY)
        + p9.facet_wrap("method", ncol=column_count)
        + p9.expand_limits(y=0)
    )
