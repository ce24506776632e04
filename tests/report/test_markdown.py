import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from bbstan.report import markdown

# As on a code host, raw HTML and strikethrough count here.
HOST = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PIECES = [*"\\`*_[]()<>&|~#!-+=.:$ \n\ta1é", "&amp;", "<b>", "    ", "1. ", "---", "http://a.b"]
special_texts = st.lists(st.sampled_from(PIECES), min_size=1).map("".join).filter(str.strip)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def render_elements(source):
    """Return the token types of the parsed Markdown, and the text of each paragraph or cell."""
    tokens = HOST.parse(source)
    parts = [token.children for token in tokens if token.type == "inline"]
    kinds = {token.type for token in [*tokens, *(child for part in parts for child in part)]}
    return kinds, ["".join(child.content for child in part) for part in parts]


@seeded
@given(special_texts, st.sampled_from(["{}", "# {}", "- {}", "**{}**", "| h |\n| - |\n| {} |"]))
@example("1.", "{}")
@example("a_b_ c", "{}")
def test_escaped_text_renders_literally(text, frame):
    text = text.strip() if "*" in frame else text
    kinds, texts = render_elements(frame.format(markdown.escape_text(text)))
    assert kinds == render_elements(frame.format("word"))[0]
    assert [text for text in texts if text][-1] == " ".join(text.split())


@seeded
@given(special_texts)
def test_code_spans_render_literally(text):
    kinds, texts = render_elements(markdown.format_code(text))
    assert "code_inline" in kinds
    assert texts == [" ".join(text.split())]
    (block,) = HOST.parse(markdown.format_code_block(text, "stan"))
    assert block.content == text.strip("\n") + "\n"


def test_plain_names_and_numbers_are_not_escaped():
    assert [markdown.escape_text(value) for value in ("x_sd", -0.5, "1,000.5")] == ["x_sd", "-0.5", "1,000.5"]


@pytest.mark.parametrize(
    ("value", "digits", "text"),
    [
        (0.8, 3, "0.800"),
        (0.99996, 3, "1.00"),
        (-0.00123456, 2, "-0.0012"),
        (12345.6, 3, "12,346"),
        (np.int64(100000), 1, "100,000"),
        (1.234e-7, 3, "1.23e-7"),
        (6.02e23, 2, "6.0e23"),
        (-0.0, 3, "0"),
        (-math.inf, 3, "-∞"),
        (math.nan, 3, markdown.MISSING),
        (None, 3, markdown.MISSING),
    ],
)
def test_numbers(value, digits, text):
    assert markdown.format_number(value, digits) == text


def test_table_escapes_cell_separators():
    frame = pd.DataFrame(
        {"a|b": [0.12345, None], "n": [1000, 2], "ok": [True, False]}, index=["b[1]", "x\ny"]
    )
    assert render_elements(markdown.format_table(frame, digits=2))[1] == [
        *("", "a|b", "n", "ok"),
        *("b[1]", "0.12", "1,000", "True"),
        *("x y", markdown.MISSING, "2", "False"),
    ]
