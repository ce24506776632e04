"""Formatting of user-supplied values and names for error messages."""

import difflib
from collections.abc import Iterable
from typing import Any

from bbstan.runtime.console import select_option_text


def quote_value(value: object) -> str:
    """Return `value` in quotes, escaped and truncated to one short line."""
    text = repr(str(value))
    return text if len(text) <= 42 else f"{text[:38]}...{text[-1]}"


def format_names(names: Iterable[object]) -> str:
    """Return the first eight names, quoted and separated by commas."""
    quoted_names = [quote_value(name) for name in names]
    return ", ".join(quoted_names[:8]) + (", ..." if len(quoted_names) > 8 else "")


def format_set_option(name: str = "", value: object = "VALUE") -> str:
    """Return the option that sets a data variable, or only the option's name if `name` is empty."""
    if not name:
        return select_option_text("set=", "--set")
    return select_option_text(f'set={{"{name}": {value}}}', f"--set {name}={value}")


def suggest_name(name: str, candidates: Iterable[Any]) -> str:
    """Return a sentence that suggests the candidate closest to `name`, or "" if none is close."""
    by_lowercase = {str(candidate).strip().lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(str(name).lower(), by_lowercase, n=1)
    return f"Did you mean {quote_value(by_lowercase[matches[0]])}?" if matches else ""
