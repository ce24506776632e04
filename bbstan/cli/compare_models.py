"""The command `compare-models`."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import bbstan
from bbstan.cli.analysis_io import AnalysisOutputs
from bbstan.cli.arguments import DropMissing, Outcome, Paired, Seed, create_option
from bbstan.cli.fit_io import FitArguments, read_fit_arguments
from bbstan.errors import ArgumentError


def compare_models(
    models: Annotated[
        list[str],
        Argument(
            metavar="[NAME=]FILE...",
            help="A saved result or a Stan program for each model. A program is sampled unless it has a --fit.",
        ),
    ],
    outputs: AnalysisOutputs,
    data: Annotated[list[str] | None, create_option("The programs' data.", metavar="[NAME:]FILE")] = None,
    fit: Annotated[
        list[str] | None,
        create_option(
            "A Stan CSV file of a program's existing run. Repeat it for each chain.", metavar="NAME:FILE"
        ),
    ] = None,
    settings: Annotated[
        list[str] | None, create_option("Add a value to the data.", "--set", metavar="[NAME:]VARIABLE=VALUE")
    ] = None,
    design: Annotated[
        list[str] | None, create_option("Build a matrix from columns.", metavar="[NAME:]MATRIX=FORMULA")
    ] = None,
    drop_missing: DropMissing = False,
    engine: Annotated[str | None, create_option("embedded or cmdstan, for the programs.")] = None,
    leave_out: Annotated[
        str | None, create_option("rows, the default, or groups: those of the effects.")
    ] = None,
    cluster: Annotated[
        str | None,
        create_option("Leave out the rows that share a value of this variable, or column of --data."),
    ] = None,
    max_refits: Annotated[
        int | None, create_option("The most units of one model that get an exact refit.")
    ] = None,
    outcome: Outcome = None,
    paired: Paired = None,
    seed: Seed = None,
) -> None:
    """Which model predicts best? Leave-one-out cross-validation.

    An option whose value starts with a model's NAME and a colon applies to that model alone. A model's name is by
    default that of its file.
    """
    from bbstan.results.storage import is_result_file
    from bbstan.runtime.seeds import resolve_seed

    paths, seed = _parse_models(models), resolve_seed(seed)
    program_names = [name for name, path in paths.items() if not is_result_file(path)]
    if len(paths) > 1 and (unassigned := _select_values(fit, None, paths)):
        raise ArgumentError(
            f"--fit {unassigned[0]}: name its model, as in --fit {next(iter(paths))}:{unassigned[0]}."
        )
    arguments = {}
    for name, path in paths.items():
        # Shared options are for the programs. If there is none, they reach the saved results, which refuse them.
        is_shared = name in program_names or not program_names
        data_paths = _select_values(data, name, paths, name in program_names or (is_shared and not cluster))
        arguments[name] = FitArguments(
            path,
            Path(data_paths[-1]) if data_paths else None,
            seed,
            engine if is_shared else None,
            _select_values(settings, name, paths, is_shared) or None,
            _select_values(design, name, paths, is_shared) or None,
            drop_missing and is_shared,
            fit=list(map(Path, _select_values(fit, name, paths))) or None,
        )
    data_files = [Path(file) for name in paths for file in _select_values(data, name, paths)]
    outputs.check_paths(*data_files, *(path for item in arguments.values() for path in item.input_paths))

    fits = {name: read_fit_arguments(item, outputs.out)[0] for name, item in arguments.items()}
    comparison = bbstan.compare_models(
        fits,
        seed,
        leave_out=leave_out,
        cluster=_read_cluster(cluster, fits.values(), data_files),
        max_refits=max_refits,
        outcome=outcome or None,
        paired=paired,
    )
    outputs.report_result(comparison, lambda: comparison.table)


def _parse_models(arguments: Sequence[str]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for argument in arguments:
        name, _, file = argument.partition("=")
        if not (name and file) or Path(argument).exists():
            name, file = Path(argument).stem, argument
        if Path(file).suffix.lower() in (".csv", ".json", ".xlsx"):
            raise ArgumentError(
                f"{file} is neither a saved result nor a Stan program. Give data with --data, and a Stan CSV file "
                "with its program, as in `full.stan --data data.json --fit full:output.csv`."
            )
        if name in paths:
            raise ArgumentError(
                f"Two models are named {name}. Name them apart, as in first={paths[name]} second={file}."
            )
        paths[name] = Path(file)
    return paths


def _select_values(
    values: Sequence[str] | None, model_name: str | None, names: Collection[str], includes_shared: bool = True
) -> list[str]:
    """Return the values of an option that name no model, and then those that start with `model_name` and a colon."""
    shared, specific = [], []
    for value in values or ():
        prefix, colon, remainder = value.partition(":")
        if not (colon and prefix in names):
            shared.append(value)
        elif prefix == model_name:
            specific.append(remainder)
    return (shared if includes_shared else []) + specific


def _read_cluster(name: str | None, fits: Collection["bbstan.Draws"], data_files: Sequence[Path]) -> Any:
    """Return the labels in a column of the data files, unless a fit's own data have a variable of that name."""
    from bbstan.data import read_column

    if name is None or any(name in fit.record.data for fit in fits):
        return name
    return next((labels for file in data_files if (labels := read_column(file, name)) is not None), name)
