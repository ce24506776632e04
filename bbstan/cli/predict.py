"""The `predict` command."""

from pathlib import Path
from typing import Annotated

from bbstan.cli.arguments import DrawsFile, create_option
from bbstan.cli.fit_io import FitArguments, check_output_file, read_fit_arguments, report_fit


def predict(
    arguments: FitArguments,
    new_data: Annotated[
        Path | None,
        create_option(
            "The rows to predict. Without it, replicates of the fitted rows.", metavar="FILE", readable=False
        ),
    ] = None,
    expected: Annotated[
        bool, create_option("Give each outcome's expected value, with no noise.", "--expected")
    ] = False,
    outcome: Annotated[
        list[str] | None, create_option("An outcome to predict, if there are several. May be repeated.")
    ] = None,
    out: DrawsFile = None,
) -> None:
    """Draws of the outcome for new rows, from the program's own likelihood."""
    check_output_file(out, None, new_data)
    fit, seed = read_fit_arguments(arguments, out)
    report_fit(fit.predict_outcomes(new_data, seed=seed, expected=expected, outcome=outcome), out)
