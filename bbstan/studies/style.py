"""The style that the studies' figures share, and a row of plots that can be restyled like a single plot."""

from copy import deepcopy
from typing import Any

import plotnine as p9
from matplotlib.figure import Figure
from plotnine.composition import Beside

BLUE, ORANGE, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "#AAAAAA"


def make_theme(width: float = 7, height: float = 4) -> p9.theme:
    """Return a theme for a figure of this size in inches, whose text stays legible when scaled to a phone."""
    return p9.theme(
        figure_size=(width, height),
        dpi=120,
        text=p9.element_text(size=14),
        axis_text=p9.element_text(size=12),
        strip_text=p9.element_text(size=13),
        legend_text=p9.element_text(size=14),
    )


def place_legend_below(*aesthetics: str, **options: Any) -> p9.guides:
    """Return one legend for `aesthetics`, below the plot and by default without a title.

    These are settings of the guide, not of the theme, so they survive a complete theme such as `theme_minimal()`.
    """
    options = {"title": "", "position": "bottom", **options}
    return p9.guides(**{aesthetic: p9.guide_legend(**options) for aesthetic in aesthetics})


class PlotRow(Beside):
    """Plots side by side, to which `+` and `save` apply as they do to a single plot.

    In plotnine's `Beside`, `+` changes only the last plot, and `save` ignores `width` and `height`.
    """

    def __add__(self, other: Any) -> Any:
        return PlotRow([plot + deepcopy(other) for plot in self])

    def draw(self, *, show: bool = False) -> Figure:
        # A composition retains its matplotlib figure and shares it with its copies, which would overdraw it.
        return Beside(self.items).draw(show=show)

    def save(
        self,
        filename: Any,
        format: str | None = None,
        dpi: int | None = None,
        *,
        width: float | None = None,
        height: float | None = None,
        units: str = "in",
        **options: Any,
    ) -> None:
        """Save the row as `ggplot.save` would. A `width` or `height` that is omitted comes from the theme."""
        units_per_inch = {"in": 1, "cm": 2.54, "mm": 25.4}[units]
        default_width, default_height = self.last_plot.theme.getp("figure_size")
        size = (
            default_width if width is None else width / units_per_inch,
            default_height if height is None else height / units_per_inch,
        )
        Beside.save(self + p9.theme(figure_size=size), filename, format, dpi, **options)
