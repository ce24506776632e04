"""The output that the commands which analyse a fit share: a summary, a table and a plot."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from bbstan.cli.arguments import create_option
from bbstan.cli.fit_io import check_output_file
from bbstan.runtime.console import log_message


@dataclass
class AnalysisOutputs:
    out: Annotated[str | None, create_option("Write the table to this CSV file.", metavar="FILE")] = None
    plot: Annotated[str | None, create_option("Write the plot as PNG, SVG or PDF.", metavar="FILE")] = None

    def check_paths(self, *inputs: Path | None) -> None:
        """Raise before the run if an output cannot be written, or is one of `inputs`."""
        for path in (self.out, self.plot):
            check_output_file(path, None, *inputs)
        if self.plot:
            from bbstan.report.figures import check_format

            check_format(Path(self.plot).suffix[1:])

    def report_result(self, result: Any, build_table: Callable[[], Any]) -> None:
        """Print `result`, and write its plot and the table from `build_table()` where they were requested."""
        from bbstan.report import files

        # With the table itself on standard output, the summary must go to standard error.
        (log_message if self.out == "/dev/stdout" else print)(repr(result))
        if self.out:
            from bbstan.report.csv_text import format_table_csv

            files.write_atomically(self.out, format_table_csv(build_table()))
        if self.plot:
            from bbstan.report.figures import render_plot

            files.write_atomically(self.plot, render_plot(result.plot(), Path(self.plot).suffix[1:]))
