"""The result of `compare`: how it is stored, saved as a page and printed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from os import PathLike
from pathlib import Path
from textwrap import fill

import pandas as pd

from bbstan.inference.comparison.contents import ComparisonContents
from bbstan.inference.comparison.verdict import HEADINGS, NO_REFERENCE
from bbstan.results.diagnostics import Diagnostic
from bbstan.results.draws import Draws
from bbstan.results.storage import ResultRecord, is_result_file, write_record

_LINE_WIDTH = 100


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(ComparisonContents):
    """The result of `compare`: which cheap method matches the posterior, and whether its error bars hold.

    Attributes
    ----------
    error_bar_verdict : {"adequate", "overconfident", "inconclusive"}
        Adequate only if the data rule out posterior intervals that are materially too narrow.
    headline : sequence of str
        The answers to those two questions, in words. The second is printed first.
    table : DataFrame
        One row a method: its worst errors, its time, its verdict and the reason.
    parameters : DataFrame
        One row for each method and parameter. Without a reference it is empty.
    error_bars : DataFrame or None
        One row a parameter: its posterior sd beside the jackknife's and the bootstrap's.
    modes : DataFrame or None
        The table of modes, as `multimodal` gives it.
    reference : str or None
        The method that the others are graded against, or None if none passes its checks.
    fits : mapping
        The result of each method that ran.

    Examples
    --------
    >>> comparison = bbstan.compare(model, seed=1)
    >>> comparison.table.loc["laplace", "verdict"]
    'good'
    """

    def to_record(self) -> ResultRecord:
        return {
            "kind": "comparison",
            "name": self.name,
            "headline": [diagnostic.to_record() for diagnostic in self.headline_diagnostics],
            "table": self.table,
            "reasons": {method: reason.to_record() for method, reason in self.reasons.items()},
            "parameters": self.parameters,
            "error_bars": self.error_bars,
            "modes": self.modes,
            "reference": self.reference,
            "reference_reason": self.reference_diagnostic.to_record(),
            "notes": [diagnostic.to_record() for diagnostic in self.note_diagnostics],
            "seed": self.seed,
            "engine": self.engine,
            "fits": {method: fit.to_record() for method, fit in self.fits.items()},
        }

    @staticmethod
    def from_record(record: ResultRecord, fits: Mapping[str, Draws]) -> Comparison:
        return Comparison(
            name=record["name"],
            headline_diagnostics=list(map(Diagnostic.from_record, record["headline"])),
            table=record["table"],
            reasons={method: Diagnostic.from_record(reason) for method, reason in record["reasons"].items()},
            parameters=record["parameters"],
            error_bars=record["error_bars"],
            modes=record["modes"],
            reference=record["reference"],
            reference_diagnostic=Diagnostic.from_record(record["reference_reason"]),
            note_diagnostics=list(map(Diagnostic.from_record, record["notes"])),
            seed=record["seed"],
            engine=record["engine"],
            fits=fits,
        )

    def save(self, folder: str | PathLike[str]) -> Path:
        """Write the verdict as a page, or as one file that `bbstan.load` reads.

        Parameters
        ----------
        folder : str or path
            A directory, for a self-contained ``report.html`` with its figures and tables beside it. A name that ends
            in ``.bbstan`` gets the whole result, with every method's draws.

        Returns
        -------
        Path
            The directory or the file.

        Examples
        --------
        >>> comparison.save("verdict")
        >>> comparison.save("verdict.bbstan")
        """
        from bbstan.inference.comparison.page import save_page

        if is_result_file(folder):
            return write_record(self.to_record(), folder)
        return save_page(self, Path(folder))

    def _format_sections(self) -> tuple[str, pd.DataFrame, list[str]]:
        """Return the heading, the table and the lines under it."""
        heading = f"{self.name}: seed {self.seed}, {self.engine} engine"
        table = (
            self.table.assign(verdict=self.marked_verdicts)[list(HEADINGS)]
            .rename(columns=HEADINGS)
            .rename_axis(None)
        )
        first_sentences = [
            f"{method}: {str(reason).partition('. ')[0].rstrip('.')}."
            for method, reason in self.reasons.items()
            if table.loc[method, "verdict"] != "good" and reason.code != NO_REFERENCE.code
        ]
        return heading, table, [self.reference_reason, *first_sentences, *self.notes]

    def __repr__(self) -> str:
        def wrap_lines(lines: Sequence[str]) -> str:
            return "\n".join(fill(line, _LINE_WIDTH, subsequent_indent="  ") for line in lines)

        heading, table, lines = self._format_sections()
        table_text = table.to_string(float_format="{:.2f}".format, na_rep="-")
        return f"{wrap_lines(self.headline[::-1])}\n\n{heading}\n{table_text}\n{wrap_lines(lines)}"

    def _repr_html_(self) -> str:
        heading, table, lines = self._format_sections()
        headline_html = "".join(f"<p><b>{escape(line)}</b></p>" for line in self.headline[::-1])
        table_html = table.to_html(float_format="{:.2f}".format, na_rep="-", border=0)
        return headline_html + table_html + "".join(f"<p>{escape(line)}</p>" for line in [*lines, heading])
