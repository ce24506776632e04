import io
import os
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pandas as pd
import pytest
from matplotlib import pyplot
from PIL import Image
from plotnine import aes, geom_point, ggplot, labs, theme

from bbstan.errors import ArgumentError
from bbstan.report.figures import FORMATS, escape_plot_label, render_formats, render_plot


def make_scatter():
    frame = pd.DataFrame({"x": [1, 2, 3], "y": [1, 4, None]})
    return ggplot(frame, aes("x", "y")) + geom_point(alpha=0.5) + theme(figure_size=(3, 2), dpi=50)


def make_composition():
    return (make_scatter() | make_scatter()) & theme(figure_size=(5, 2))


@pytest.mark.parametrize(("make", "size"), [(make_scatter, (150, 100)), (make_composition, (250, 100))])
def test_rendering_is_reproducible_across_dates_and_rc_params(make, size, monkeypatch):
    plot = make()
    png, svg, pdf = render_formats(plot, FORMATS)
    assert Image.open(io.BytesIO(png)).size == size
    assert ElementTree.fromstring(svg).tag.endswith("svg")
    assert pdf.startswith(b"%PDF")
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "86400")
    with matplotlib.rc_context({"savefig.dpi": 300, "savefig.bbox": "tight", "text.usetex": True}):
        assert [render_plot(plot, format) for format in FORMATS] == [png, svg, pdf]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [make_scatter, make_composition])
def test_rendering_matches_plotnine_after_draw(make):
    plot, saved = make(), io.BytesIO()
    make().save(saved, format="png")
    plot.draw()
    assert Image.open(io.BytesIO(render_plot(plot))).tobytes() == Image.open(saved).tobytes()


def test_rendering_preserves_pyplot_state():
    user_figure, before = pyplot.figure(), dict(matplotlib.rcParams)
    open_before = pyplot.get_fignums()
    render_plot(make_composition())
    with pytest.raises(ValueError, match="frac"):
        render_plot(make_scatter() + labs(title=r"$\frac$"))
    assert (pyplot.get_fignums(), pyplot.gcf(), dict(matplotlib.rcParams)) == (
        open_before,
        user_figure,
        before,
    )
    assert pyplot.figure(user_figure.number) is user_figure
    pyplot.close(user_figure)


def test_drawing_is_silent_and_needs_no_working_backend():
    script = """
import matplotlib, pandas, plotnine as p9
from bbstan.report.figures import render_plot
plot = p9.ggplot(pandas.DataFrame({"日本": [1, 2, None]}), p9.aes("日本")) + p9.geom_histogram()
render_plot(plot | plot + p9.theme(text=p9.element_text(family="No Such Font")))
print(matplotlib.get_backend())
"""
    environment = {**os.environ, "MPLBACKEND": "module://absent"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("module://absent\n", "")


@pytest.mark.parametrize("text", [r"from $\frac to $5", r"\$ and $^$"])
def test_dollar_signs_are_escaped(text):
    svg = render_plot(make_scatter() + labs(title=escape_plot_label(text)) + theme(svg_usefonts=True), "svg")
    assert text in ElementTree.fromstring(svg).itertext()


def test_unknown_format_error_lists_formats():
    with pytest.raises(ArgumentError, match="png, svg, pdf"):
        render_plot(make_scatter(), "jpg")
