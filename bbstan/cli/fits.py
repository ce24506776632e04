"""The commands that take a user's program and data."""

from pathlib import Path
from typing import Annotated

from typer import Option

import bbstan
from bbstan.cli.arguments import (
    DrawCount,
    DrawsFile,
    Effects,
    ExistingRun,
    InitsFile,
    ModelArguments,
    ObservationArguments,
    Scheduler,
    Workers,
    create_option,
    parse_effects,
)
from bbstan.cli.fit_io import (
    build_model,
    check_output_file,
    open_executor,
    read_inits,
    read_weights,
    report_fit,
)
from bbstan.errors import ConvergenceError
from bbstan.runtime.console import log_message


def sample(
    arguments: ModelArguments,
    draws: DrawCount = 4000,
    out: DrawsFile = None,
    inits: InitsFile = None,
    chains: Annotated[int, Option(help="How many chains share the draws.")] = 4,
    warmup: Annotated[
        int | None, create_option("Adapt as Stan does, for this many iterations in each chain.")
    ] = None,
    adapt_delta: Annotated[
        float | None, create_option("The target acceptance rate. Raise it against divergences.")
    ] = None,
    max_treedepth: Annotated[int, Option(help="A step takes at most 2 to this power gradients.")] = 10,
) -> None:
    """Draw from the posterior with NUTS."""
    model, seed = build_model(arguments)
    check_output_file(out, model, arguments.data, inits)
    fit = bbstan.sample(
        model,
        draws,
        seed,
        inits=read_inits(inits),
        chains=chains,
        warmup=warmup,
        adapt_delta=adapt_delta,
        max_treedepth=max_treedepth,
    )
    report_fit(fit, out)


def _parse_prior_weight(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def bootstrap(
    arguments: ModelArguments,
    observations: ObservationArguments,
    draws: Annotated[int | None, create_option("How many draws.  [default: 1000]")] = None,
    out: DrawsFile = None,
    inits: InitsFile = None,
    weights: Annotated[
        str, Option(help="dirichlet, multinomial, or a CSV file with a line a draw.")
    ] = "dirichlet",
    restarts: Annotated[
        int, Option(help="Keep the best of this many random starts. 0 starts at the optimum.")
    ] = 0,
    jacobian: Annotated[bool, Option(help="Maximise the density of the unconstrained parameters.")] = False,
    prior_weight: Annotated[str, Option(help="A number (0 for the likelihood alone), or random.")] = "1",
    optimizer: Annotated[
        str, Option(help="batched, or stan to call CmdStan's optimize for each draw.")
    ] = "batched",
    interval: Annotated[
        str, Option(help="The summary's interval: calibrated, percentile, hdi or bca.")
    ] = "calibrated",
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Run a Bayesian bootstrap on an unmodified Stan program.

    Here --show-program prints the weighted program.
    """

    def render_weighted_program(model: bbstan.Model) -> str:
        if observations.weight_variable:
            return model.code
        outcome = observations.outcome or None
        return bbstan.weighted_program(model, outcome, paired=observations.paired, unit=observations.unit)

    from bbstan.results.draws import INTERVALS
    from bbstan.runtime.validation import validate_choice

    validate_choice("interval", interval, INTERVALS)
    model, seed = build_model(arguments, observations.weight_variable, render_weighted_program)
    check_output_file(out, model, arguments.data, inits, Path(weights))
    with open_executor(scheduler) as executor:
        fit = bbstan.bootstrap(
            model,
            draws,
            seed,
            weights=read_weights(weights),
            restarts=restarts,
            optimizer=optimizer,
            jacobian=jacobian,
            prior_weight=_parse_prior_weight(prior_weight),
            inits=read_inits(inits),
            workers=workers,
            executor=executor,
            **observations.to_keywords(),
        )
    report_fit(fit, out, interval)


def variational(
    arguments: ModelArguments,
    draws: DrawCount = 4000,
    out: DrawsFile = None,
    inits: InitsFile = None,
    algorithm: Annotated[str, Option(help="batch-match, advi, proximal or natural.")] = "batch-match",
    family: Annotated[str, Option(help="full-rank, or mean-field with advi and proximal.")] = "full-rank",
    location: Annotated[float | None, create_option("Start every unconstrained mean here.")] = None,
    scale: Annotated[float | None, create_option("Start every unconstrained sd here.")] = None,
    steps: Annotated[int | None, create_option("Take exactly this many steps, as published.")] = None,
    max_steps: Annotated[int | None, create_option("Stop after this many steps.")] = None,
    batch: Annotated[int | None, create_option("How many points a step.")] = None,
    step_size: Annotated[float | None, create_option("A fixed step size for natural.")] = None,
) -> None:
    """Fit a Gaussian to the unconstrained posterior."""
    model, seed = build_model(arguments)
    check_output_file(out, model, arguments.data, inits)
    fit = bbstan.variational(
        model,
        algorithm,
        draws,
        seed,
        family=family,
        inits=read_inits(inits),
        location=location,
        scale=scale,
        steps=steps,
        max_steps=max_steps,
        batch=batch,
        step_size=step_size,
    )
    report_fit(fit, out)


def laplace(
    arguments: ModelArguments,
    draws: DrawCount = 4000,
    out: DrawsFile = None,
    inits: InitsFile = None,
    effects: Effects = None,
) -> None:
    """Draw from the Gaussian that matches the posterior's peak."""
    model, seed = build_model(arguments)
    check_output_file(out, model, arguments.data, inits)
    report_fit(
        bbstan.laplace(model, draws, seed, inits=read_inits(inits), effects=parse_effects(effects)), out
    )


def multimodal(
    arguments: ModelArguments, draws: DrawCount = 4000, out: DrawsFile = None, inits: InitsFile = None
) -> None:
    """Find the posterior's modes and the mass of each."""
    model, seed = build_model(arguments)
    check_output_file(out, model, arguments.data, inits)
    fit = bbstan.multimodal(model, draws, seed, inits=read_inits(inits))
    if not fit.reliable:
        raise ConvergenceError(f"multimodal gives no masses and no draws (seed {seed}). {fit.reason}")
    report_fit(fit, out)


def jackknife(
    arguments: ModelArguments,
    observations: ObservationArguments,
    draws: DrawCount = 4000,
    out: DrawsFile = None,
    fit: ExistingRun = None,
) -> None:
    """Give robust standard errors from one MCMC run."""
    model, seed = build_model(arguments, observations.weight_variable)
    check_output_file(out, model, arguments.data, *(fit or []))
    report_fit(bbstan.jackknife(model, seed, draws=draws, fit=fit or None, **observations.to_keywords()), out)


def bagged(
    arguments: ModelArguments,
    observations: ObservationArguments,
    draws: DrawCount = 4000,
    out: DrawsFile = None,
    bags: Annotated[int, Option(help="How many reweighted data sets share the draws.")] = 50,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Pool draws from the posteriors of reweighted data."""
    model, seed = build_model(arguments, observations.weight_variable)
    check_output_file(out, model, arguments.data)
    with open_executor(scheduler) as executor:
        fit = bbstan.bagged(
            model, draws, seed, bags=bags, workers=workers, executor=executor, **observations.to_keywords()
        )
    report_fit(fit, out)


def compare(
    arguments: ModelArguments,
    observations: ObservationArguments,
    draws: Annotated[int, Option(help="How many draws from each method.")] = 4000,
    out: Annotated[
        str | None,
        create_option(
            "Write a page to this directory, or the whole result to NAME.bbstan.", metavar="FOLDER"
        ),
    ] = None,
    reference: ExistingRun = None,
    workers: Workers = None,
) -> None:
    """Run every method, and say which to trust and whether the posterior's error bars hold."""
    from bbstan.inference.comparison.page import FILES
    from bbstan.report import files
    from bbstan.results.storage import is_result_file

    model, seed = build_model(arguments, observations.weight_variable)
    if out and is_result_file(out):
        check_output_file(out, model, arguments.data, *(reference or []))
    elif out:
        files.check_report_directory(out, FILES)
    comparison = bbstan.compare(
        model,
        seed,
        draws=draws,
        reference=reference or None,
        workers=workers,
        **observations.to_keywords(),
    )
    print(repr(comparison))
    if out:
        output_path = comparison.save(out)
        log_message(f"Wrote {output_path if is_result_file(out) else output_path / 'report.html'}")


COMMANDS = (sample, bootstrap, variational, laplace, multimodal, jackknife, bagged, compare)
