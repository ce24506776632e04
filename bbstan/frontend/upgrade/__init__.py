"""Rewriting of the syntax that Stan has removed into current syntax.

The list of changes is the Stan Reference Manual's chapter "Removed Features". Every line keeps its number, so
that messages still point at the user's file.
"""

from dataclasses import replace

from bbstan.errors import ProgramError
from bbstan.frontend.program import parse
from bbstan.frontend.source import Source
from bbstan.frontend.upgrade.calls import find_call_edits
from bbstan.frontend.upgrade.text_edits import apply_edits
from bbstan.frontend.upgrade.tokens import find_token_edits


def upgrade_source(source: Source) -> Source:
    """Return the program in current syntax. A program with no removed syntax is returned unchanged."""
    source = replace(source, text=apply_edits(source.text, find_token_edits(source.text)))
    try:
        program = parse(source)
    except ProgramError:
        return source  # the caller's parse reports the remaining syntax error
    return replace(source, text=apply_edits(source.text, find_call_edits(program)))
