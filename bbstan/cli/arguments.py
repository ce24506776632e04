"""Arguments that several commands share."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def create_option(help: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=help, show_default=False, **settings)


DrawCount = Annotated[int, Option(help="How many draws.")]
InitsFile = Annotated[
    Path | None, create_option("Starting values: a JSON object of parameters, or a list of them.")
]
# A str, since a Path would drop the final slash that marks a directory.
DrawsFile = Annotated[
    str | None,
    create_option("Write the draws to this CSV file, or the whole result to NAME.bbstan.", metavar="FILE"),
]
ExistingRun = Annotated[
    list[Path] | None,
    create_option(
        "An existing MCMC run: a .bbstan file, or a Stan CSV file. Repeat it for each chain.", metavar="FILE"
    ),
]
Workers = Annotated[int | None, create_option("How many threads. By default all cores, when that is faster.")]
Scheduler = Annotated[str | None, create_option("Run the work on this Dask cluster.", metavar="ADDRESS")]
Outcome = Annotated[
    list[str] | None, create_option("An observed variable, where bbstan cannot tell. May be repeated.")
]
Paired = Annotated[
    bool | None, create_option("Whether several outcomes describe the same units.", "--paired/--no-paired")
]
Seed = Annotated[int | None, create_option("Makes the run repeatable. Without it one is drawn and reported.")]
DropMissing = Annotated[bool, create_option("Drop the rows that lack a value.", "--drop-missing")]
Effects = Annotated[
    list[str] | None,
    create_option("A parameter to integrate out. May be repeated. The word none asks for the joint optimum."),
]


def parse_effects(values: list[str] | None) -> list[str] | None:
    """Convert the `--effects` values to the `effects` argument, where `none` means an empty list."""
    return [] if values in (["none"], [""]) else values or None


@dataclass
class ModelArguments:
    program: Annotated[Path, Argument(metavar="MODEL.stan", help="A Stan program.", readable=False)]
    data: Annotated[
        Path | None,
        Argument(metavar="[DATA]", help="Its data: JSON, CSV, .xlsx or an R dump.", readable=False),
    ] = None
    seed: Seed = None
    engine: Annotated[
        str | None, create_option("embedded or cmdstan. By default embedded, where it can run the program.")
    ] = None
    settings: Annotated[
        list[str] | None,
        create_option("Add a value to the data. May be repeated.", "--set", metavar="NAME=VALUE"),
    ] = None
    design: Annotated[
        list[str] | None,
        create_option(
            'Build a matrix from columns, as in "X=age + site", or read a vector from a column, as in y=score. '
            "May be repeated.",
            metavar="NAME=FORMULA",
        ),
    ] = None
    drop_missing: DropMissing = False
    show_program: Annotated[
        bool, create_option("Print the Stan program as it is run, and stop.", "--show-program")
    ] = False


@dataclass
class ObservationArguments:
    outcome: Outcome = None
    weight_variable: Annotated[
        str | None, create_option("The program's own vector of weights, in place of automatic weighting.")
    ] = None
    paired: Paired = None
    unit: Annotated[
        str | None, create_option("row or count: is a row of counts one observation, or many?")
    ] = None
    effects: Effects = None
    cluster: Annotated[
        list[str] | None,
        create_option(
            "The variable or column whose groups share a weight. Repeat it for two-way clustering in jackknife "
            "and compare."
        ),
    ] = None
    strata: Annotated[
        str | None, create_option("The variable or column whose groups keep their total weight.")
    ] = None
    block: Annotated[
        int | None, create_option("For a series of dependent rows: how many are resampled together.")
    ] = None

    def to_keywords(self) -> dict[str, Any]:
        """Return the options as keyword arguments for the Python functions."""
        names = list(dict.fromkeys(self.cluster or ()))
        return vars(self) | {
            "outcome": self.outcome or None,
            "effects": parse_effects(self.effects),
            "cluster": names[0] if len(names) == 1 else names or None,
        }


def flatten_arguments(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command that takes dataclasses, so that Typer sees each of their fields as an argument."""
    parameters = signature(command).parameters
    groups: dict[str, Any] = {
        name: item.annotation for name, item in parameters.items() if is_dataclass(item.annotation)
    }

    @wraps(command)
    def call_command(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{item.name: values.pop(item.name) for item in fields(group)})
        command(**values)

    flat_parameters: list[Parameter] = []
    for name, parameter in parameters.items():
        flat_parameters += signature(groups[name]).parameters.values() if name in groups else [parameter]
    keyword_parameters = [item.replace(kind=Parameter.KEYWORD_ONLY) for item in flat_parameters]
    call_command.__signature__ = Signature(keyword_parameters)  # type: ignore[attr-defined]
    call_command.__annotations__ = {item.name: item.annotation for item in flat_parameters}
    return call_command
