"""The study's figures. Each depends only on the study's tables."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import plotnine as p9

from bbstan.studies.free_lunch.post import normalised
from bbstan.studies.style import BLUE, GREEN, GREY, ORANGE, PlotRow, make_theme, place_legend_below

METHOD_LABELS = {
    "exact": "exact",
    "mcmc": "MCMC",
    "bootstrap_local": "bootstrap, local optimum",
    "bootstrap_global": "bootstrap, global optimum",
    "bootstrap_global_dirichlet": "the same, Dirichlet weights",
    "reweighted": "modes reweighted by mass",
}
_POST_THEME = p9.theme(figure_size=(7, 4), dpi=120, plot_title=p9.element_text(ha="left"))
"""The post's two figures keep its size and ggplot2's default fonts."""


def plot_posterior(grid: pd.DataFrame, draws: pd.DataFrame) -> PlotRow:
    """Plot the post's first figure: the posterior, the MCMC draws and the log posterior."""
    density_plot = (
        p9.ggplot(grid.assign(height=normalised(grid["lp"])), p9.aes("theta", "height"))
        + p9.geom_line()
        + p9.scale_y_continuous(labels=lambda breaks: [""] * len(breaks))
        + p9.labs(title="Posterior", x="θ", y="p(θ | x)")
    )
    histogram = (
        p9.ggplot(draws, p9.aes("theta"))
        + p9.geom_histogram(bins=50, position="identity")
        + p9.labs(title="MCMC Draws", x="θ")
    )
    log_density_plot = (
        p9.ggplot(grid[np.isfinite(grid["lp"])], p9.aes("theta", "lp"))
        + p9.geom_line()
        + p9.labs(title="Log posterior", x="θ", y="log p(θ | x)")
    )
    return PlotRow([density_plot, histogram, log_density_plot]) + _POST_THEME


def plot_bootstrap_curves(curves: pd.DataFrame) -> p9.ggplot:
    """Plot the post's second figure: one posterior curve for each resample."""
    return (
        p9.ggplot(curves, p9.aes("theta", "probability", group="b"))
        + p9.geom_line(alpha=0.2)
        + p9.labs(x="θ", y=r"p(θ | $\mathregular{x_b}$)")
        + _POST_THEME
    )


def plot_estimates(table: pd.DataFrame) -> p9.ggplot:
    """Plot each method's P(theta > 0) with its interval, against the exact value."""
    estimates = table.drop("exact").dropna(subset="estimate").rename(METHOD_LABELS).reset_index()
    return (
        p9.ggplot(estimates, p9.aes("estimate", "method"))
        + p9.geom_vline(xintercept=table.loc["exact", "estimate"], colour=ORANGE, linetype="dashed")
        + p9.geom_segment(p9.aes(x="low", xend="high", yend="method"), size=0.8)
        + p9.geom_point(size=2.5)
        + p9.scale_y_discrete(limits=list(estimates["method"])[::-1])
        + p9.expand_limits(x=(0, 1))
        + p9.labs(x="P(θ > 0)", y="")
        + make_theme(height=3)
    )


def plot_densities(grid: pd.DataFrame, draws: pd.DataFrame) -> p9.ggplot:
    """Plot the post's curve and the true density over a histogram of the MCMC draws."""
    labels = {"plotted_density": "the post's curve", "true_density": "the true density"}
    curves = grid.rename(columns=labels).melt("theta", list(labels.values()), "curve", "density")
    return (
        p9.ggplot(curves, p9.aes("theta", "density"))
        + p9.geom_histogram(
            p9.aes(y=p9.after_stat("density")), draws, bins=100, fill=GREY, position="identity"
        )
        + p9.geom_line(p9.aes(colour="curve", linetype="curve"), size=0.8)
        + p9.scale_colour_manual([ORANGE, BLUE])
        + p9.scale_linetype_manual(["dashed", "solid"])
        + p9.labs(x="θ", y="density")
        + place_legend_below("color", "linetype")
        + make_theme()
    )


def plot_sweep(table: pd.DataFrame) -> p9.ggplot:
    """Plot each method's estimate against the true P(theta > 0)."""
    estimates = table.rename(columns=METHOD_LABELS).melt("prob", var_name="method").dropna()
    return (
        p9.ggplot(estimates, p9.aes("prob", "value", colour="method", shape="method"))
        + p9.geom_abline(linetype="dashed", colour="#555555")
        + p9.geom_line()
        + p9.geom_point(size=2.5)
        + p9.scale_colour_manual([ORANGE, BLUE, GREEN])
        + p9.expand_limits(x=(0, 1), y=(0, 1))
        + p9.labs(x="prob, the true P(θ > 0)", y="estimate")
        + place_legend_below("color", "shape", ncol=2)
        + make_theme(height=4.5)
    )


def plot_narrow_and_wide(curve: pd.DataFrame, shares: Mapping[str, float]) -> p9.ggplot:
    """Plot the bimodal density, with each mode labelled by its mass."""
    modes = curve.loc[curve.groupby(curve["theta"] > 0)["density"].idxmax()]
    modes["label"] = [f"{share:.0%} of the mass" for share in (1 - shares["exact"], shares["exact"])]
    return (
        p9.ggplot(curve, p9.aes("theta", "density"))
        + p9.geom_area(fill=GREY)
        + p9.geom_line()
        + p9.geom_text(p9.aes(label="label"), modes, va="bottom", nudge_y=0.04, size=13)
        + p9.expand_limits(y=1.1 * curve["density"].max())
        + p9.labs(x="θ", y="p(θ | x)")
        + make_theme()
    )
