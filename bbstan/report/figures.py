"""Reproducible rendering of plotnine plots to bytes."""

from __future__ import annotations

import io
import logging
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import TYPE_CHECKING, Any, TypeAlias

from bbstan.errors import ArgumentError

if TYPE_CHECKING:
    from plotnine import ggplot
    from plotnine.composition import Compose

Plot: TypeAlias = "ggplot | Compose"

# No dates and no version numbers, so that the output is reproducible.
_METADATA: dict[str, dict[str, None]] = {
    "png": {"Software": None},
    "svg": {"Date": None, "Creator": None},
    "pdf": {"CreationDate": None, "Creator": None, "Producer": None},
}
FORMATS = tuple(_METADATA)

_RENDER_LOCK = threading.RLock()  # matplotlib's settings are global


def escape_plot_label(text: object) -> str:
    """Escape `text` for a plot label: matplotlib reads text between two `$` as mathematics."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\ud800-\udfff]", " ", str(text)).replace("$", r"\$")


def check_format(format: str) -> str:
    """Return `format` in lower case, or raise ArgumentError if it is not supported."""
    if format.lower() not in FORMATS:
        raise ArgumentError(f"There is no figure format {format!r}. Choose one of {', '.join(FORMATS)}.")
    return format.lower()


def render_plot(plot: Plot, format: str = "png") -> bytes:
    """Render a plot or composition to bytes, at the size and dpi of its theme."""
    return render_formats(plot, [format])[0]


def render_formats(plot: Plot, formats: Sequence[str]) -> list[bytes]:
    """Render a plot in several formats, building it only once."""
    import matplotlib

    formats = [check_format(format) for format in formats]
    with _RENDER_LOCK, _silence_matplotlib(), _use_offscreen_canvas(), matplotlib.rc_context():
        matplotlib.rcdefaults()
        plot = _copy_without_figure(plot)
        last_plot: Any = getattr(plot, "last_plot", plot)
        matplotlib.rcParams.update(last_plot.theme.rcParams)
        matplotlib.rcParams.update({"svg.hashsalt": "bbstan", "pdf.fonttype": 42})
        figure = plot.draw()
        # Left to savefig, the layout costs a whole extra drawing for each format.
        if layout := figure.get_layout_engine():
            layout.execute(figure)
            figure.set_layout_engine(None)
        files = [io.BytesIO() for _ in formats]
        for file, format in zip(files, formats, strict=True):
            figure.savefig(file, format=format, metadata=_METADATA[format])
        return [file.getvalue() for file in files]


def _copy_without_figure(plot: Plot) -> Plot:
    """Return a copy with no cached figure. A plot that was drawn before would be drawn over itself."""
    copy = deepcopy(plot)
    for original, part in zip(_iter_subplots(plot), _iter_subplots(copy), strict=True):
        vars(original).pop("__copy", None)  # a composition holds on to its last copy
        for name in ("figure", "axs", "__copy"):
            vars(part).pop(name, None)
    return copy


def _iter_subplots(plot: Plot) -> Iterator[Plot]:
    yield plot
    for item in getattr(plot, "items", ()):
        yield from _iter_subplots(item)


@contextmanager
def _silence_matplotlib() -> Iterator[None]:
    """Suppress warnings on fonts, bin widths and clipped rows, on which a report's reader cannot act."""
    logger = logging.getLogger("matplotlib")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def _use_offscreen_canvas() -> Iterator[None]:
    """Make `pyplot.figure` return an Agg figure in this thread, so that plotnine opens no window."""
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    original, thread = pyplot.figure, threading.get_ident()

    def create_figure(*args: Any, **kwargs: Any) -> Figure:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return FigureCanvasAgg(Figure()).figure

    pyplot.figure = create_figure
    try:
        yield
    finally:
        pyplot.figure = original


def compute_sparse_breaks(limits: tuple[float, float]) -> list[float]:
    """Return two to four axis breaks, whose labels fit in a small panel."""
    from matplotlib.ticker import MaxNLocator

    return list(MaxNLocator(3, steps=[1, 2, 5, 10], min_n_ticks=2).tick_values(*limits))
