"""The handler of the form in the lesson "Your own model": its values in, a verdict or an error message out."""

import logging
import os
from collections.abc import Mapping
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import marimo

import bbstan
from bbstan.data import parse_designs, parse_settings
from bbstan.demos.lessons import picture
from bbstan.errors import BBStanError, ProgramError
from bbstan.frontend import Source
from bbstan.runtime.console import suppress_messages, use_command_line_options


def render_verdict(
    code: str, upload: tuple[str, bytes] | None, example_data: Mapping[str, Any], options: Mapping[str, Any]
) -> marimo.Html:
    """Run `compare`, and return its verdict or the cause of its failure.

    Parameters
    ----------
    code : str
        The Stan program.
    upload : (str, bytes) or None
        The name and content of the data file. If it is None, `example_data` is used.
    example_data : mapping
    options : mapping
        The form's fields, keyed by the argument of `Model` or `compare` that each sets. A missing or blank field
        leaves the default.
    """
    # The directory outlives `compare`, which reads the `cluster` column from the file.
    with TemporaryDirectory() as directory, suppress_messages():

        def hide_directory(html: str) -> str:
            return html.replace(escape(directory + os.sep), "")

        try:
            data: Any = example_data
            if upload:
                data = Path(directory, Path(upload[0]).name)
                data.write_bytes(upload[1])
            model = _load_model(code, data, options)
            comparison = bbstan.compare(model, seed=1, **_parse_observation_options(options))
            source = f"Data: {data.name if upload else 'the simulated x and y'}."
            html = f"<p>{escape(' '.join([source, *model.data_notes]))}</p>{comparison._repr_html_()}"
            outputs = [
                marimo.Html(f'<div class="prose" style="overflow-x: auto">{hide_directory(html)}</div>')
            ]
            if comparison.worst(1):
                outputs.append(picture(comparison.plot(), "Each method's marginal densities."))
            return marimo.vstack(outputs)
        except BBStanError as error:
            message = str(error)
        except Exception as error:  # A served notebook hides exceptions, so the page would stay blank.
            logging.getLogger(__name__).exception("Unexpected error in the lesson 'Your own model'")
            message = f"bbstan failed with an internal error. {type(error).__name__}: {error}"
        style = "white-space: pre-wrap; overflow-wrap: anywhere"
        return marimo.callout(
            marimo.Html(f'<pre style="{style}">{hide_directory(escape(message))}</pre>'), "danger"
        )


@use_command_line_options()
def _load_model(code: str, data: Any, options: Mapping[str, Any]) -> bbstan.Model:
    if not code.strip():
        raise ProgramError("The Stan program is empty. Paste one, or reload the page to restore the example.")
    return bbstan.Model(
        Source.from_text(code),  # `Model` would take a string without braces for a path.
        data,
        "embedded",  # The default could fall back to CmdStan, and start its download.
        seed=1,
        set=parse_settings(_split_field(options.get("set"), "\n")),
        design=parse_designs(_split_field(options.get("design"), "\n")),
        drop_missing=options.get("drop_missing", False),
        weight_variable=options.get("weight_variable", "").strip() or None,
    )


def _parse_observation_options(options: Mapping[str, Any]) -> dict[str, Any]:
    effects = _split_field(options.get("effects"), ",")
    return {
        "cluster": options.get("cluster", "").strip() or None,
        "weight_variable": options.get("weight_variable", "").strip() or None,
        "outcome": _split_field(options.get("outcome"), ",") or None,
        "effects": [] if effects == ["none"] else effects or None,
        "paired": options.get("paired"),
        "unit": options.get("unit"),
    }


def _split_field(text: str | None, separator: str) -> list[str]:
    return [item.strip() for item in (text or "").split(separator) if item.strip()]
