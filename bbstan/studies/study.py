"""The result type of the studies, and the location of their Stan programs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bbstan.report import Report

if TYPE_CHECKING:
    import pandas as pd

STAN_WARMUP = 1000
"""Stan's default warmup length. An explicit `warmup` makes `sample` use Stan's adaptation, as the sources did."""


def get_program_path(name: str) -> Path:
    """Return the path of `stan/<name>.stan`, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return (package if (package / "stan").is_dir() else package.parent) / "stan" / f"{name}.stan"


def read_program_text(name: str) -> str:
    """Return the source code of `stan/<name>.stan`."""
    return get_program_path(name).read_text(encoding="utf-8")


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The tables, figures and results of one run of a study.

    Attributes
    ----------
    name : str
        The study's name, which is also that of its report template and output directory.
    headline : str
        The main results, formatted for a terminal.
    tables : mapping of str to DataFrame
        The data behind every table and figure.
    figures : mapping of str to plotnine plot
        Adding a theme with ``+`` restyles or resizes any of them, in every panel.
    results : mapping
        The contents of ``results.json``.
    template_values : mapping
        The other variables that the report template reads.
    """

    name: str
    headline: str
    tables: Mapping[str, pd.DataFrame]
    figures: Mapping[str, Any]
    results: Mapping[str, Any]
    template_values: Mapping[str, Any] = field(default_factory=dict)

    @property
    def report(self) -> Report:
        return Report(f"{self.name}.md", self.template_values, self.figures, self.tables, self.results)

    def save(self, out: str | Path = "reports", figure_format: str = "png") -> Path:
        """Write the report, with its figures and tables.

        Parameters
        ----------
        out : str or path
            The parent directory. The report is written to ``out/<name>``.
        figure_format : {"png", "svg", "pdf"}
            The file format of the figures.

        Returns
        -------
        Path
            The report's directory.
        """
        return self.report.save(Path(out) / self.name, figure_format)

    def __repr__(self) -> str:
        return f"{self.headline}\ntables: {', '.join(self.tables)}\nfigures: {', '.join(self.figures)}"
