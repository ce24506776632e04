"""The plots of a model comparison."""

import numpy as np
import pandas as pd
import plotnine as p9

from bbstan.report.figures import escape_plot_label

_LABELLED_UNIT_COUNT = 3


def plot_differences(table: pd.DataFrame, unit: str) -> p9.ggplot:
    """Plot each model's difference from the best. A single model shows its elpd and standard error."""
    value, error = ("elpd_diff", "se_diff") if len(table) > 1 else ("elpd", "se")
    frame = pd.DataFrame(
        {
            "position": -np.arange(len(table)),
            "value": table[value].to_numpy(),
            "error": table[error].to_numpy(),
        }
    )
    plot = p9.ggplot(frame, p9.aes("value", "position", yend="position"))
    if len(table) > 1:
        plot += p9.geom_vline(xintercept=0, linetype="dashed", color="gray")
    for multiple, size in ((2, 0.5), (1, 1.5)):
        plot += p9.geom_segment(
            p9.aes(x=f"value - {multiple} * error", xend=f"value + {multiple} * error"), size=size
        )
    return (
        plot
        + p9.geom_point(size=3, fill="white")
        + p9.scale_y_continuous(
            breaks=frame["position"].tolist(),
            labels=[escape_plot_label(name) for name in table.index],
            minor_breaks=[],
            expand=(0, 0.5),
        )
        + p9.labs(
            x=f"{value}, with 1 and 2 standard errors (higher is better)",
            y="",
            title=f"Predicting a new {unit}",
        )
        + p9.theme(figure_size=(6.5, 1.4 + 0.45 * len(table)))
    )


def plot_units(pointwise: pd.DataFrame, unit: str) -> p9.ggplot:
    """Plot a panel for each model but the best, and label the units that are furthest from its median."""
    names = pointwise.index.unique("model")
    elpds = pointwise["elpd"].to_numpy().reshape(len(names), -1)
    titles = [escape_plot_label(name) for name in names]
    if len(names) > 1:
        elpds, titles = elpds[1:] - elpds[0], [f"{title} less {titles[0]}" for title in titles[1:]]
    unit_count = elpds.shape[1]
    labels = pointwise.index.get_level_values(1)[:unit_count]
    distances = np.abs(elpds - np.median(elpds, axis=1, keepdims=True))
    frame = pd.DataFrame(
        {
            "panel": pd.Categorical(np.repeat(titles, unit_count), list(dict.fromkeys(titles))),
            "position": np.tile(
                labels if labels.dtype.kind == "i" else 1 + np.arange(unit_count), len(titles)
            ),
            "elpd": elpds.ravel(),
            "label": [f" {escape_plot_label(label)}" for label in labels] * len(titles),
        }
    )
    is_labelled = ((-distances).argsort(axis=1).argsort(axis=1) < _LABELLED_UNIT_COUNT).ravel()
    plot = p9.ggplot(frame, p9.aes("position", "elpd"))
    if len(names) > 1:
        plot += p9.geom_hline(yintercept=0, linetype="dashed", color="gray")
    return (
        plot
        + p9.geom_point(size=1)
        + p9.geom_text(p9.aes(label="label"), frame[is_labelled], ha="left", size=8)
        + p9.facet_wrap("panel", ncol=1)
        + p9.scale_x_continuous(expand=(0.03, 0, 0.1, 0))
        + p9.labs(x=unit, y="difference in elpd" if len(names) > 1 else "elpd")
        + p9.theme(figure_size=(6.5, min(1 + 2 * len(titles), 24)))
    )
