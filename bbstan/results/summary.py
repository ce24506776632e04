"""Tables of posterior summaries, whose rows keep their labels when they are printed or exported."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from bbstan.report.csv_text import escape_formula
from bbstan.results.printing import PrintedTable

_LATEX_COMMANDS = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
}


def escape_latex(text: object) -> str:
    """Return LaTeX that typesets `text` literally, also at the start of a table's row."""
    escaped = re.sub(
        r"[&%$#_{}\\~^<>|]",
        lambda match: (
            rf"\{_LATEX_COMMANDS[match[0]]}{{}}" if match[0] in _LATEX_COMMANDS else rf"\{match[0]}"
        ),
        " ".join(str(text).split()),
    )
    return "{}" * escaped.startswith(("[", "*")) + escaped


class LabeledTable(pd.DataFrame):
    """A DataFrame whose `to_csv` and `to_latex` write its rows' labels. Slices and rounded copies keep them."""

    _metadata = ["titles"]  # noqa: RUF012 (pandas's own protocol)
    titles: Sequence[str] = ()
    """The printed name of each row, which may add labels to its index: `a[2] Leeds` for `a[2]`."""

    @property
    def _constructor(self) -> Any:
        return LabeledTable

    def _get_row_titles(self) -> list[str]:
        # Titles are looked up by name, since rows may have been sorted or dropped.
        titles_by_name = {title.partition(" ")[0]: title for title in self.titles}
        return [titles_by_name.get(str(name), str(name)) for name in self.index]

    def to_csv(self, *args: Any, **kwargs: Any) -> Any:
        """pandas's `to_csv`, with a first column `label` if any row has one."""
        frame = pd.DataFrame(self).copy()
        labels = [
            title.removeprefix(str(name)).strip()
            for name, title in zip(self.index, self._get_row_titles(), strict=True)
        ]
        if (
            any(labels)
            and "label" not in frame.columns
            and not isinstance(kwargs.get("header"), list | tuple)
        ):
            frame.insert(0, "label", list(map(escape_formula, labels)))
            if kwargs.get("columns") is not None:
                kwargs["columns"] = list(dict.fromkeys(["label", *kwargs["columns"]]))
        frame = frame.rename(index=lambda name: escape_formula(name) if isinstance(name, str) else name)
        return frame.to_csv(*args, **kwargs)

    def to_latex(self, buf: Any = None, **kwargs: Any) -> Any:
        """pandas's `to_latex`, with labelled rows, escaped text, and by default the digits that printing shows."""
        if self.index.nlevels > 1 or self.columns.nlevels > 1:
            return pd.DataFrame(self).to_latex(buf, **{"escape": True, **kwargs})
        frame = pd.DataFrame(self).set_axis(pd.Index(self._get_row_titles(), name=self.index.name))
        if not kwargs.keys() & {"float_format", "formatters", "na_rep", "decimal"}:
            _, *rows = self._build_table().format_cells()
            frame = pd.DataFrame([row[1:] for row in rows], frame.index, frame.columns)
            column_count = len(frame.columns if kwargs.get("columns") is None else kwargs["columns"])
            kwargs.setdefault("column_format", "l" * kwargs.get("index", True) + "r" * column_count)
        if kwargs.pop("escape", True) is not False:
            frame = frame.rename(index=escape_latex).map(
                lambda cell: escape_latex(cell) if isinstance(cell, str) else cell
            )
            if kwargs.get("header", True) is True:
                kwargs["header"] = [
                    escape_latex(name).replace("{", "{{").replace("}", "}}")  # pandas formats each header
                    for name in (frame.columns if kwargs.get("columns") is None else kwargs["columns"])
                ]
        return frame.to_latex(buf, escape=False, **kwargs)

    def _build_table(self) -> PrintedTable:
        columns = {str(name): column.tolist() for name, column in self.items()}
        return PrintedTable(self._get_row_titles(), columns, index_name=str(self.index.name or ""))


class Summary(LabeledTable):
    """A DataFrame that prints the run's warnings first and its other `notes` last. Derived tables print neither."""

    _metadata = ["titles", "notes", "warnings", "constants"]  # noqa: RUF012 (pandas's own protocol)
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    """Those of `notes` that report a failed check."""
    constants: Sequence[str] = ()
    """The rows that printing replaces by one line, since they have the same value in every draw."""

    def _build_printed_table(self) -> PrintedTable:
        is_constant = [name in self.constants for name in self.index]
        return self._build_table().add_notes(self.notes, self.warnings).omit_constant_rows(is_constant)

    def __repr__(self) -> str:
        return repr(self._build_printed_table())

    def _repr_html_(self) -> str:
        return self._build_printed_table()._repr_html_()
