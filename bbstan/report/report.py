"""A report: one text, with its figures, tables and numbers."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bbstan.report import files
from bbstan.report.csv_text import get_column_labels, move_index_to_columns
from bbstan.report.figures import Plot, check_format, render_formats, render_plot

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """A report's template, values, figures and tables.

    `template` is a file name in bbstan/report/templates, or a `Path`. It can use each key of `values`, and the
    mappings `tables` and `results`. The keys of `figures` and `tables` name their files.
    """

    template: str | Path
    values: Mapping[str, Any] = field(default_factory=dict)
    figures: Mapping[str, Plot] = field(default_factory=dict)
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    results: Mapping[str, Any] = field(default_factory=dict)

    def save(self, directory: str | Path, figure_format: str = "png") -> Path:
        """Write README.md, report.html, the figures, the tables and results.json, and return the directory."""
        from bbstan.report.pages import render_html_page

        figure_format = check_format(figure_format)
        inline_format = "png" if figure_format == "pdf" else figure_format  # a page cannot show a PDF
        formats = sorted({inline_format, figure_format})
        text = self._render_markdown(inline_format)
        rendered_figures = {
            f"{name}.{format}": content
            for name, plot in self.figures.items()
            for format, content in zip(formats, render_formats(plot, formats), strict=True)
        }
        images = {name: content for name, content in rendered_figures.items() if name.endswith(inline_format)}
        contents: dict[str, str | bytes] = {
            **rendered_figures,
            **{f"{name}.csv": files.format_table_csv(frame) for name, frame in self.tables.items()},
            "results.json": json.dumps(_to_json_value(self.results), indent=2, ensure_ascii=False) + "\n",
            "report.html": render_html_page(text, images),
            "README.md": text,
        }
        return files.write_directory(directory, contents)

    def to_html(self) -> str:
        """Return the report as an HTML page with embedded images."""
        from bbstan.report.pages import render_html_page

        images = {f"{name}.png": render_plot(plot) for name, plot in self.figures.items()}
        return render_html_page(self._render_markdown("png"), images)

    def _repr_html_(self) -> str:
        return self.to_html()

    def __repr__(self) -> str:
        return f"Report({str(self.template)!r}, figures={list(self.figures)}, tables={list(self.tables)})"

    def _render_markdown(self, inline_format: str) -> str:
        from bbstan.report.pages import render_markdown_page

        values = {"tables": self.tables, "results": self.results, **self.values}
        return render_markdown_page(
            self.template, values, {name: f"{name}.{inline_format}" for name in self.figures}
        )


def _to_json_value(value: Any) -> Any:
    """Convert `value` to JSON's types. JSON has no NaN or infinity, so those become null."""
    import numpy as np
    import pandas as pd

    if isinstance(value, pd.DataFrame):
        frame = move_index_to_columns(value)
        labels = get_column_labels(frame)
        return [_to_json_value(dict(zip(labels, row, strict=True))) for row in frame.itertuples(index=False)]
    if isinstance(value, Mapping | pd.Series):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | pd.Index):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return value
