"""The study's figures. Each depends only on the study's tables."""

import math

import pandas as pd
import plotnine as p9

from bbstan.studies.mixture.tables import LABELLINGS
from bbstan.studies.style import BLUE, GREEN, ORANGE, make_theme, place_legend_below

_COLOURS = dict(zip(LABELLINGS, [BLUE, ORANGE, GREEN, "#CC79A7", "#E69F00", "#56B4E9"], strict=True))


def plot_means(draws: pd.DataFrame) -> p9.ggplot:
    """Plot each method's draws of the first two means, coloured by labelling."""
    draws = _order_methods(draws.rename(columns={"mu[1]": "mu1", "mu[2]": "mu2"}))
    row_count = math.ceil(draws["method"].nunique() / 4)
    return (
        p9.ggplot(draws, p9.aes("mu1", "mu2", colour="labelling"))
        + p9.geom_point(size=1.8, alpha=0.7, stroke=0)
        + p9.facet_wrap("method", ncol=4)
        + p9.scale_colour_manual(values=_COLOURS)
        + p9.labs(x="mean of component 1", y="mean of component 2")
        + place_legend_below("color", nrow=1, override_aes={"size": 4, "alpha": 1})
        + make_theme(7.5, 1.4 + 2 * row_count)
    )


def plot_shares(table: pd.DataFrame) -> p9.ggplot:
    """Plot each method's shares as bars, and the true shares as black marks."""
    shares = table[LABELLINGS].reset_index().melt("method", var_name="labelling", value_name="share")
    is_truth = shares["method"] == "truth"
    true_shares, estimates = shares[is_truth].drop(columns="method"), shares[~is_truth].dropna()
    return (
        p9.ggplot(_order_methods(estimates), p9.aes("labelling", "share"))
        + p9.geom_col(p9.aes(fill="labelling"), show_legend=False)
        + p9.geom_errorbar(p9.aes(ymin="share", ymax="share"), true_shares, width=0.9, size=0.8)
        + p9.facet_wrap("method", ncol=3)
        + p9.scale_fill_manual(values=_COLOURS)
        + p9.scale_x_discrete(limits=LABELLINGS[::-1])
        + p9.scale_y_continuous(breaks=[0, 0.5, 1], labels=["0", "0.5", "1"], limits=(0, 1))
        + p9.coord_flip()
        + p9.labs(y="share of draws")
        + make_theme(height=5)
    )


def _order_methods(table: pd.DataFrame) -> pd.DataFrame:
    """Make the method column categorical, so that the panels follow the order of the rows."""
    return table.assign(method=pd.Categorical(table["method"], table["method"].unique()))
