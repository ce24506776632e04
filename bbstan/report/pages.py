"""A report's two pages: Markdown from its template, and HTML from that Markdown."""

import base64
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup

from bbstan.report import markdown

TEMPLATES = Path(__file__).with_name("templates")
_GRADE_SIGNS = {"✔ ": "good", "≈ ": "rough", "✘ ": "bad", "◆ ": "robust", "○ ": "none"}
_MEDIA_TYPES = {".png": "image/png", ".svg": "image/svg+xml"}


def render_markdown_page(template: str | Path, values: Mapping[str, Any], images: Mapping[str, str]) -> str:
    """Render a Markdown template. `images` maps each figure's name to its file name."""
    path = TEMPLATES / template if isinstance(template, str) else template
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([path.parent, TEMPLATES]),
        undefined=jinja2.StrictUndefined,
        finalize=markdown.escape_text,
        autoescape=True,  # so that macros and blocks return Markup, and are not escaped twice
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        number=markdown.format_number, code=markdown.format_code, code_block=markdown.format_code_block
    )
    environment.globals.update(
        table=markdown.format_table,
        figure=lambda name, caption="": markdown.format_image(quote(images[name]), caption),
    )
    return environment.get_template(path.name).render(values).strip("\n") + "\n"


def render_html_page(text: str, images: Mapping[str, bytes]) -> str:
    """Convert Markdown to a self-contained HTML page. `images` maps each image's file name to its bytes."""
    parser = MarkdownIt("commonmark", {"html": False}).enable("table")
    tokens = parser.parse(text)
    sources = {quote(name): _make_data_uri(name, content) for name, content in images.items()}
    for token in tokens:
        for child in token.children or ():
            if child.type == "image":
                child.attrs["src"] = sources[str(child.attrs["src"])]
    _add_html_attributes(tokens)
    body = parser.renderer.render(tokens, parser.options, {})
    # A wide table scrolls by itself, and leaves the page as wide as the screen.
    body = body.replace("<table>", '<div class="wide" tabindex="0"><table>').replace(
        "</table>", "</table></div>"
    )
    heading = re.search(r"<h1[^>]*>(.*?)</h1>", body, re.S)
    frame = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES), autoescape=True, keep_trailing_newline=True
    ).get_template("page.html")
    return frame.render(title=Markup(heading[1]).striptags() if heading else "bbstan", body=Markup(body))


def _add_html_attributes(tokens: list[Token]) -> None:
    """Add a GitHub-style anchor to each heading, and a CSS class to each cell that holds a grade."""
    for opening, inline in itertools.pairwise(tokens):
        if opening.type == "heading_open":
            opening.attrs["id"] = re.sub(r"[^\w\- ]", "", inline.content.lower()).replace(" ", "-")
        elif opening.type == "td_open" and inline.content[:2] in _GRADE_SIGNS:
            opening.attrs["class"] = f"grade {_GRADE_SIGNS[inline.content[:2]]}"


def _make_data_uri(name: str, content: bytes) -> str:
    return f"data:{_MEDIA_TYPES[Path(name).suffix]};base64,{base64.b64encode(content).decode()}"
