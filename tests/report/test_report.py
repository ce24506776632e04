import base64
import json
import re
from dataclasses import replace

import jinja2
import numpy as np
import pandas as pd
import pytest
from plotnine import aes, geom_point, ggplot, theme

from bbstan.report import Report, pages

TEMPLATE = """\
{% macro bold(text) %}**{{ text }}**{% endmacro %}
# About {{ name }}

{{ bold(name) }} has {{ results.p | number(2) }} in {{ ["a[1]", name] | map("code") | join(", ") }}.
{{ figure("dots", "Dots of " ~ name) }}
{{ table(tables.points) }}
"""
NAME = "<script>*a*</script> ![b](c)"
SHOWN = "&lt;script&gt;*a*&lt;/script&gt; ![b](c)"


@pytest.fixture
def report(tmp_path):
    (tmp_path / "t.md").write_text(TEMPLATE)
    points = pd.DataFrame({"x": [1.0, 2.5], "label": [NAME, "=1"]})
    plot = ggplot(points, aes("x", "x")) + geom_point() + theme(figure_size=(2, 2))
    return Report(tmp_path / "t.md", {"name": NAME}, {"dots": plot}, {"points": points}, {"p": 0.8})


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_each_figure_format_embeds_an_image(report, tmp_path):
    for format, shown in [("pdf", "png"), ("svg", "svg"), ("png", "png")]:
        saved = read_directory(report.save(tmp_path / "out", format))
        expected = {
            "README.md",
            "report.html",
            "results.json",
            "points.csv",
            f"dots.{format}",
            f"dots.{shown}",
        }
        assert {name for name in saved if not name.startswith(".")} == expected
        assert f"](dots.{shown})".encode() in saved["README.md"]
        (source,) = re.findall(rb'(?:src|href)="([^"]*)"', saved["report.html"])
        assert base64.b64decode(source.partition(b",")[2]) == saved[f"dots.{shown}"]
    assert saved == read_directory(report.save(tmp_path / "again"))
    assert saved["report.html"].decode() == report.to_html()


def test_user_text_is_escaped_in_html(report):
    page = report.to_html()
    assert "<script" not in page
    for expected in ["<title>About {}</title>", ">About {}</h1>", "<em>Dots of {}</em>", ">{}</td>"]:
        assert expected.format(SHOWN) in page
    assert f"<strong>{SHOWN}</strong> has 0.80 in <code>a[1]</code>, <code>{SHOWN}</code>." in page
    assert f'alt="Dots of {SHOWN}"' in page


def test_results_are_strict_json(report, tmp_path):
    results = {
        "p": np.float32(0.5),
        "grid": np.array([[1, np.nan], [np.inf, 2]]),
        np.int64(3): (np.bool_(True), np.int64(4), pd.NA),
        "row": pd.Series({"a": 1.5}),
        "rows": pd.DataFrame({"n": [1], "x": [np.nan]}),
    }
    directory = replace(report, results=results).save(tmp_path / "out")
    assert json.loads((directory / "results.json").read_bytes(), parse_constant=pytest.fail) == {
        "p": 0.5,
        "grid": [[1, None], [None, 2]],
        "3": [True, 4, None],
        "row": {"a": 1.5},
        "rows": [{"n": 1, "x": None}],
    }


def test_undefined_template_value_preserves_existing_report(report, tmp_path):
    before = read_directory(report.save(tmp_path / "out"))
    with pytest.raises(jinja2.UndefinedError):
        replace(report, values={}).save(tmp_path / "out")
    assert read_directory(tmp_path / "out") == before


def test_template_name_resolves_in_package(tmp_path, monkeypatch):
    (tmp_path / "mine.md").write_text("{{ a }}")
    monkeypatch.setattr(pages, "TEMPLATES", tmp_path)
    assert pages.render_markdown_page("mine.md", {"a": "b"}, {}) == "b\n"
