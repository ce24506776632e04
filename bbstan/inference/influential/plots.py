"""The plot of a search for influential observations."""

from collections.abc import Sequence
from statistics import NormalDist

import pandas as pd
import plotnine as p9
from mizani.breaks import breaks_extended

from bbstan.inference.influential.result import Trial
from bbstan.report.figures import escape_plot_label
from bbstan.results.plots import format_breaks


def plot_removals(
    path: Sequence[tuple[int, float, float]], trials: Sequence[Trial], title: str, unit: str, level: float
) -> p9.ggplot:
    """Plot the predicted `path` of (count, mean, sd) as a band, and each of `trials` as a point with its interval."""
    predicted = pd.DataFrame(path, columns=["removed", "mean", "sd"])
    half_widths = NormalDist().inv_cdf((1 + level) / 2) * predicted["sd"]
    predicted = predicted.assign(lower=predicted["mean"] - half_widths, upper=predicted["mean"] + half_widths)
    sampled = pd.DataFrame(
        [
            (len(trial.labels), trial.mean, trial.lower, trial.upper)
            for trial in trials
            if trial.has_converged
        ],
        columns=["removed", "mean", "lower", "upper"],
    )
    plot = p9.ggplot(predicted, p9.aes("removed", "mean", ymin="lower", ymax="upper"))
    if len(predicted) > 1:
        plot = plot + p9.geom_ribbon(fill="#0072B2", alpha=0.2) + p9.geom_line(color="#0072B2")
    return (
        plot
        + p9.geom_hline(yintercept=0, linetype="dashed", color="grey")
        + p9.geom_pointrange(data=sampled)
        + p9.scale_x_continuous(breaks=lambda limits: [x for x in breaks_extended()(limits) if x == round(x)])
        + p9.scale_y_continuous(labels=format_breaks)
        + p9.labs(
            x=f"{unit}s removed",
            y=f"{escape_plot_label(title)}: mean and {100 * level:g}% interval",
            caption="Band: predicted by the search. Points: MCMC.",
        )
        + p9.theme(figure_size=(6, 4))
    )
