"""The commands that ask whether the prior, or a few observations, drive a result."""

from typing import Annotated

from typer import Option

import bbstan
from bbstan.cli.analysis_io import AnalysisOutputs
from bbstan.cli.arguments import Effects, Outcome, Paired, create_option, parse_effects
from bbstan.cli.fit_io import FitArguments, read_fit_arguments


def check_prior_sensitivity(
    arguments: FitArguments,
    outputs: AnalysisOutputs,
    variable: Annotated[
        list[str] | None, create_option("A variable or element to check. May be repeated. By default all.")
    ] = None,
    threshold: Annotated[float, Option(help="The sensitivity from which a column is diagnosed.")] = 0.05,
    outcome: Outcome = None,
    effects: Annotated[
        list[str] | None,
        create_option("A parameter whose density is not scaled. May be repeated. The word none scales all."),
    ] = None,
) -> None:
    """Does the prior drive the result? Scale each prior and the likelihood by a power."""
    outputs.check_paths(*arguments.input_paths)
    fit, _ = read_fit_arguments(arguments, outputs.out)
    result = bbstan.check_prior_sensitivity(
        fit, variable or None, threshold=threshold, outcome=outcome or None, effects=parse_effects(effects)
    )
    outputs.report_result(result, lambda: result.table.join(result.statement_table).rename_axis("variable"))


def find_influential_observations(
    arguments: FitArguments,
    outputs: AnalysisOutputs,
    variable: Annotated[str, create_option("The column to examine, such as b or beta[2].")],
    change: Annotated[
        str, Option(help="sign: that of the mean. interval: whether the interval holds zero.")
    ] = "sign",
    level: Annotated[float, Option(help="The probability of the interval.")] = 0.95,
    max_share: Annotated[float, Option(help="The largest share of the units to remove.")] = 0.1,
    cluster: Annotated[
        str | None, create_option("The variable or column whose groups are removed whole.")
    ] = None,
    outcome: Outcome = None,
    weight_variable: Annotated[
        str | None, create_option("The program's own vector of weights, in place of automatic weighting.")
    ] = None,
    paired: Paired = None,
    unit: Annotated[
        str | None, create_option("row or count: is a row of counts one observation, or many?")
    ] = None,
    effects: Effects = None,
) -> None:
    """Do a few observations drive the result? Search for a set whose removal changes it.

    --out lists the set's row numbers or labels.
    """
    import pandas as pd

    outputs.check_paths(*arguments.input_paths)
    fit, _ = read_fit_arguments(arguments, outputs.out, weight_variable)
    result = bbstan.find_influential_observations(
        fit,
        variable,
        change,
        level=level,
        max_share=max_share,
        seed=arguments.seed,
        cluster=cluster,
        outcome=outcome or None,
        weight_variable=weight_variable,
        paired=paired,
        unit=unit,
        effects=parse_effects(effects),
    )
    outputs.report_result(result, lambda: pd.DataFrame({result.unit: result.observations}))


COMMANDS = (check_prior_sensitivity, find_influential_observations)
