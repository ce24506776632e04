"""The `reproduce` and `demo` commands. Typer takes each command's name from its function."""

from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bbstan.cli.arguments import create_option
from bbstan.errors import ArgumentError
from bbstan.runtime.console import log_message

STUDIES = ("free-lunch", "constrained", "mixture")


def reproduce(
    study: Annotated[str | None, Argument(metavar=f"[{'|'.join(STUDIES)}]", help="Which study.")] = None,
    out: Annotated[Path, Option(help="The parent directory of each study's report.")] = Path("reports"),
    data: Annotated[
        Path | None, create_option("Your own observations, as CSV or JSON.", readable=False)
    ] = None,
    engine: Annotated[str, Option(help="cmdstan, or embedded for no compiler and no download.")] = "cmdstan",
    seed: Annotated[int | None, create_option("Each study has a fixed default.")] = None,
    figure_format: Annotated[str, Option("--figure-format", "--format", help="png, svg or pdf.")] = "png",
    n: Annotated[int | None, create_option("How many observations to simulate.", "--n", "--N")] = None,
    draws: Annotated[
        int | None, create_option("How many draws (free-lunch: bootstrap draws).  [post: 50]")
    ] = None,
    mcmc_draws: Annotated[int | None, create_option("How many NUTS draws.  [post: 4000]")] = None,
    starts: Annotated[int | None, create_option("How many local optima to find.  [default: 800]")] = None,
    prob: Annotated[
        float | None, create_option("The prior probability of a positive sign.  [post: 0.8]")
    ] = None,
    x_sd: Annotated[float | None, create_option("The observations' sd.  [post: 1]")] = None,
    tau_prior_shape: Annotated[float | None, create_option("The shape of tau's prior.  [post: 1]")] = None,
    tau_prior_rate: Annotated[float | None, create_option("The rate of tau's prior.  [post: 1]")] = None,
    tau_true: Annotated[
        float | None, create_option("The tau to simulate from. By default drawn from its prior.")
    ] = None,
    full: Annotated[
        bool, create_option("Run the mixture experiment at its published size.", "--full")
    ] = False,
) -> None:
    """Reproduce the post, the tutorial and the mixture experiment.

    With no study named, all three run. An option that changes the data or the sizes then selects free-lunch alone.
    """
    from bbstan.report import figures, files
    from bbstan.runtime.validation import validate_choice

    overrides = {
        "data": data,
        "n": n,
        "draws": draws,
        "mcmc_draws": mcmc_draws,
        "starts": starts,
        "prob": prob,
        "x_sd": x_sd,
        "tau_prior_shape": tau_prior_shape,
        "tau_prior_rate": tau_prior_rate,
        "tau_true": tau_true,
        "full": full or None,
    }
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if study is None:
        study_names = ("mixture",) if full else STUDIES[:1] if overrides else STUDIES
    else:
        study_names = (validate_choice("The study", study, STUDIES),)
    figure_format = figures.check_format(figure_format)
    for name in study_names:
        files.check_report_directory(out / name)
    for name in study_names:
        run = import_module(f"bbstan.studies.{name.replace('-', '_')}").run
        if unsupported := overrides.keys() - signature(run).parameters.keys():
            raise ArgumentError(
                f"The {name} study has no option --{min(unsupported).replace('_', '-')}. Omit it."
            )
        result = run(engine=engine, seed=seed, **overrides)
        output_directory = result.save(out, figure_format)
        print(f"{name}: {result.headline}", flush=True)
        log_message(f"Wrote {output_directory / 'report.html'}")


def demo(
    port: Annotated[
        int | None, create_option("Serve on this port of localhost. By default a free one.")
    ] = None,
    browser: Annotated[bool, Option(help="Open the notebooks in a browser.")] = True,
    copy: Annotated[
        Path | None, create_option("Copy the notebooks to this directory for editing, and exit.")
    ] = None,
) -> None:
    """Open interactive notebooks for a class."""
    from bbstan import demos

    if copy:
        print(*demos.copy_notebooks(copy), sep="\n")
    else:
        demos.serve_lessons(port, browser)
