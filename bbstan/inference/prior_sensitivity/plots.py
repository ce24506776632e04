"""The plots of a power-scaling check."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotnine as p9

from bbstan.errors import ConvergenceError
from bbstan.numerics.arrays import Floats
from bbstan.report.figures import escape_plot_label
from bbstan.results.plots import format_breaks

_COLORS = ["#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]


def _to_ordered_labels(labels: Sequence[str]) -> Any:
    escaped = list(map(escape_plot_label, labels))
    return pd.Categorical(escaped, list(dict.fromkeys(escaped)))


def plot_sensitivities(
    titles: Sequence[str], prior: Floats, likelihood: Floats, threshold: float
) -> p9.ggplot:
    frame = pd.DataFrame(
        {
            "variable": _to_ordered_labels([*titles[::-1]] * 2),
            "component": _to_ordered_labels(["prior"] * len(titles) + ["likelihood"] * len(titles)),
            "sensitivity": np.concatenate([prior[::-1], likelihood[::-1]]),
        }
    )
    return (
        p9.ggplot(frame.dropna(), p9.aes("sensitivity", "variable", color="component", shape="component"))
        + p9.geom_vline(xintercept=threshold, linetype="dashed", color="grey")
        + p9.geom_point(size=3)
        + p9.expand_limits(x=0)
        + p9.scale_color_manual(_COLORS)
        + p9.labs(x=f"sensitivity to power-scaling (dashed: {threshold:g})", y="", color="", shape="")
        + p9.theme(figure_size=(6, 1.4 + 0.25 * len(titles)), legend_position="top")
    )


def plot_scaled_posteriors(table: pd.DataFrame, titles: Mapping[str, str], level: float) -> p9.ggplot:
    """Plot the result of `summarize_powers`, with a row of panels for each variable."""
    frame = table.set_axis([*table.columns[:5], "lower", "upper", "pareto_k"], axis=1).dropna()
    if frame.empty:
        raise ConvergenceError(
            "There is nothing to plot: no power has reliable weights. Give powers nearer 1."
        )
    frame = frame.assign(
        variable=_to_ordered_labels([titles[name] for name in frame["variable"]]),
        component=_to_ordered_labels(frame["component"].tolist()),
    )
    powers = sorted(set(table["power"]))
    caption = "Powers with unreliable importance weights are left out." if len(frame) < len(table) else ""
    return (
        p9.ggplot(frame, p9.aes("power", "mean", ymin="lower", ymax="upper"))
        + p9.geom_pointrange(color=_COLORS[1])
        + p9.facet_grid("variable", "component", scales="free_y")
        + p9.scale_x_log10(breaks=powers, labels=[f"{power:g}" for power in powers], minor_breaks=[])
        + p9.scale_y_continuous(labels=format_breaks)
        + p9.labs(y=f"mean and {100 * level:g}% interval", caption=caption)
        + p9.theme(figure_size=(6.5, 1.2 + 1.5 * frame["variable"].nunique()))
    )
