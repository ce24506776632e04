"""The input and output that the fitting commands share."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import bbstan
from bbstan.cli.arguments import ExistingRun, ModelArguments
from bbstan.errors import ArgumentError, DataError
from bbstan.runtime.console import log_message


def build_model(
    arguments: ModelArguments,
    weight_variable: str | None = None,
    render_weighted_program: Callable[["bbstan.Model"], str] | None = None,
) -> tuple["bbstan.Model", int]:
    """Return the model and the run's seed, which is also that of any random numbers in transformed data."""
    from bbstan.data import parse_designs, parse_settings
    from bbstan.model.inputs import read_program
    from bbstan.runtime.seeds import resolve_seed

    if arguments.show_program and render_weighted_program is None:
        print(read_program(arguments.program).text)
        raise typer.Exit
    seed = resolve_seed(arguments.seed)
    model = bbstan.Model(
        arguments.program,
        arguments.data,
        arguments.engine,
        seed=seed,
        set=parse_settings(arguments.settings or []),
        design=parse_designs(arguments.design),
        drop_missing=arguments.drop_missing,
        weight_variable=weight_variable,
    )
    if arguments.show_program and render_weighted_program:
        print(render_weighted_program(model))
        raise typer.Exit
    return model, seed


@dataclass
class FitArguments(ModelArguments):
    """A saved result, or a program and its data with or without an existing run."""

    program: Annotated[
        Path,
        typer.Argument(
            metavar="FIT.bbstan|MODEL.stan",
            help="A saved result, or a Stan program, which is sampled unless --fit is given.",
            readable=False,
        ),
    ]
    fit: ExistingRun = None

    @property
    def input_paths(self) -> list[Path | None]:
        return [self.program, self.data, *(self.fit or [])]


def read_fit_arguments(
    arguments: FitArguments, out: str | None = None, weight_variable: str | None = None
) -> tuple["bbstan.Draws", int]:
    """Return the fit and the command's seed. `out` is checked before any sampling."""
    from bbstan.inference.fits import resolve_fit
    from bbstan.results.storage import is_result_file
    from bbstan.runtime.seeds import resolve_seed

    if not is_result_file(arguments.program):
        model, seed = build_model(arguments, weight_variable)
        check_output_file(out, model, *arguments.input_paths)
        fit = bbstan.read_fit(model, arguments.fit) if arguments.fit else bbstan.sample(model, seed=seed)
        return resolve_fit(fit, model), seed
    if arguments != FitArguments(arguments.program, seed=arguments.seed):
        raise ArgumentError(
            f"{arguments.program} holds its program, data and draws. Leave out DATA, --fit and the options that "
            "build a model, or give the Stan program in its place."
        )
    check_output_file(out, None, arguments.program)
    return resolve_fit(arguments.program), resolve_seed(arguments.seed)


def read_inits(path: Path | None) -> Any:
    try:
        return path and json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(
            f"Cannot read starting values from {path}: {error}. It must be a JSON file."
        ) from None


def read_weights(name_or_path: str) -> Any:
    """Return the array in a file, or else the name of a scheme unchanged."""
    import numpy as np

    if not Path(name_or_path).is_file():
        return name_or_path
    try:
        return np.loadtxt(name_or_path, delimiter=",", ndmin=2, encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise DataError(
            f"Cannot read weights from {name_or_path}: {error} "
            "Give a line of comma-separated numbers a draw, with no header."
        ) from None


@contextmanager
def open_executor(scheduler: str | None) -> Iterator[Any]:
    if scheduler is None:
        yield None
        return
    from bbstan.runtime.executors import connect_to_dask

    with connect_to_dask(scheduler) as executor:
        yield executor


def check_output_file(out: str | None, model: "bbstan.Model | None", *inputs: Path | None) -> None:
    """Raise before the run if `out` cannot be written, or is one of the run's inputs."""
    from bbstan.report import files

    if out is None:
        return
    target = Path(out).expanduser()
    for path in (*(model.program.source.files if model else ()), *inputs):
        if path and path.is_file() and target.is_file() and target.samefile(path):
            raise ArgumentError(f"--out {out} would overwrite an input of this run. Choose another name.")
    files.check_writable(out)


def report_fit(fit: "bbstan.Draws", out: str | None, interval: str | None = None) -> None:
    """Write the draws to `out`, if given, and print their summary."""
    from bbstan.report import files
    from bbstan.report.csv_text import format_matrix_csv
    from bbstan.results.storage import is_result_file

    if out and is_result_file(out):
        fit.save(out)
    elif out:
        files.write_atomically(out, format_matrix_csv(fit.columns, fit.values))
    # With the draws themselves on standard output, the summary must go to standard error.
    (log_message if out == "/dev/stdout" else print)(fit.format_summary(interval) if interval else repr(fit))
