"""The list of lessons, and the display of figures in their notebooks."""

from __future__ import annotations

from base64 import b64encode
from copy import copy
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from marimo import Html
    from pandas import DataFrame
    from plotnine import ggplot

NOTEBOOK_DIRECTORY = Path(__file__).with_name("notebooks")


@dataclass(frozen=True)
class Lesson:
    name: str
    """The stem of the notebook's file name, which is also its URL path."""
    title: str
    description: str

    @property
    def path(self) -> Path:
        return NOTEBOOK_DIRECTORY / f"{self.name}.py"


LESSONS = (
    Lesson(
        "free_lunch",
        "Not a free lunch",
        "A posterior with two modes, whose probabilities are known. Watch the Bayesian bootstrap get them wrong.",
    ),
    Lesson(
        "height_and_mass",
        "Height against mass",
        "Why it goes wrong: an optimiser sees how high a mode is, and probability is the area under it.",
    ),
    Lesson(
        "constraints",
        "Constraints",
        "Fit a Gaussian to a positive parameter, step by step, and see what forgetting the Jacobian costs.",
    ),
    Lesson(
        "bootstrap_wins",
        "When the bootstrap wins",
        "Make the model wrong. The posterior's intervals stop covering the truth, and the bootstrap's do not.",
    ),
    Lesson(
        "your_own_model",
        "Your own model",
        "Paste a Stan program, upload its data, and get the verdict on every method.",
    ),
)


def picture(plot: ggplot, description: str) -> Html:
    """Return the plot as a notebook output, captioned by `description`, with a second layout for phones.

    Teachers' copies of the notebooks import this function, so its name is public.
    """
    from marimo import Html

    caption = escape(description)
    return Html(
        '<figure style="margin: 0.5em 0"><picture>'
        f'<source media="(max-width: 640px)" srcset="{_to_data_url(_restyle_for_phone(plot))}">'
        f'<img src="{_to_data_url(plot)}" alt="{caption}" style="max-width: 100%">'
        f"</picture><figcaption>{caption}</figcaption></figure>"
    )


def _restyle_for_phone(plot: ggplot) -> ggplot:
    """Return the plot at a phone's width, with its panels and legend entries stacked, so that text keeps its size."""
    import plotnine as p9

    panel_count = 1
    if isinstance(facet := plot.facet, p9.facet_wrap):
        panel_count = len(cast("DataFrame", plot.data).drop_duplicates(list(facet.vars)))
        stacked_facet = copy(facet)
        stacked_facet._nrow, stacked_facet._ncol = panel_count, 1  # plotnine has no public setter.
        plot = plot + stacked_facet
    return plot + p9.theme(
        figure_size=(3.4, 1.6 + 1.5 * panel_count),
        dpi=180,
        legend_position="bottom",
        legend_direction="vertical",
        legend_box="vertical",
    )


def _to_data_url(plot: ggplot) -> str:
    """Render the plot as an inline PNG.

    `marimo.image` would serve a virtual file, which is deleted when its cell reruns, possibly before the browser
    requests it. bbstan's renderer holds a lock, which matplotlib needs because each session runs in a thread.
    """
    from bbstan.report.figures import render_plot

    return f"data:image/png;base64,{b64encode(render_plot(plot)).decode()}"
