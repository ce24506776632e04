"""Edits of source text by offset. Upgrading edits the text in place, to keep the user's layout and line numbers."""

from collections.abc import Iterable

Edit = tuple[int, int, str]
"""Replace `text[start:end]` by a string. An empty span inserts it."""


def apply_edits(text: str, edits: Iterable[Edit], start: int = 0, end: int | None = None) -> str:
    """Return `text[start:end]` with `edits` applied. Insertions at one offset keep their order."""
    pieces = []
    for edit_start, edit_end, replacement in sorted(edits, key=lambda edit: edit[:2]):
        pieces += [text[start:edit_start], replacement]
        start = max(start, edit_end)
    return "".join([*pieces, text[start:end]])
