"""One of the fits under comparison: its posterior draws, and the density of each of its observations."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bbstan.analysis.outcome_density import UnknownDensityError, find_lagged_outcomes
from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.analysis.refusals import format_names
from bbstan.errors import OPTIONAL_STEP_ERRORS, ArgumentError, UnsupportedModelError
from bbstan.inference.model_comparison.thresholds import THRESHOLDS
from bbstan.inference.posterior_fits import list_sampler_warnings, resolve_posterior_fit
from bbstan.model.pointwise import (
    PointwiseDensity,
    analyze_rows,
    create_pointwise_density,
    find_observed_variables,
    is_constant,
    select_check_points,
)
from bbstan.model.stan import Model
from bbstan.model.weighted.model import build_weighted_model
from bbstan.model.weighted.options import ObservationOptions
from bbstan.numerics.arrays import Floats, get_column_variable
from bbstan.results.diagnostics import Diagnostic, Severity
from bbstan.results.draws import Draws
from bbstan.results.roles import find_variates
from bbstan.runtime.console import select_option_text

_LOG_LIK = "log_lik"
_OUTPUTS_SEED = 1


@dataclass(frozen=True)
class Posterior:
    name: str
    """The user's name for the model."""
    fit: Draws
    model: Model
    options: ObservationOptions
    points: Floats
    density: PointwiseDensity
    analysis: ProgramAnalysis | None
    """None if `density` is a `log_lik` that does not match the program's terms, so that it cannot be given weights."""
    batch_size: int
    """The number of draws at which `density` is evaluated at once."""
    diagnostics: list[Diagnostic]


def read_posterior(name: str, value: Any, options: ObservationOptions) -> Posterior:
    """Return the posterior of one value of `fits`. Options that are not given are those of the fit's own run."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], Model)
    given_model, run = value if is_pair else (None, value)
    fit, model, points = resolve_posterior_fit(run, given_model, "compare_models", accepts_multimodal=True)
    if not np.isfinite(points).all():
        raise ArgumentError(
            f"{fit.method} failed its checks, and its draws are NaN. Give a result of `sample`."
        )
    if options == ObservationOptions():
        options = ObservationOptions(fit.settings.get("outcome"), paired=fit.settings.get("paired"))
    diagnostics = _check_sampler(name, fit)
    analysis: ProgramAnalysis | None
    try:
        density = create_pointwise_density(model, points, options)
        analysis, width = analyze_rows(model, options)[1], max(len(density), model.dims)
    except UnknownDensityError as error:
        density = _read_log_lik(fit, model, options, error)
        analysis, width = _match_log_lik_to_rows(model, options, density, points), len(fit.columns)
        template = "{model}: bbstan cannot verify that its `log_lik`, which is used, "
        template += "keeps" if analysis else "is each observation's density given all the others, with"
        template += " every constant and Jacobian."
        details = {"model": name, "cause": str(error)}
        diagnostics.append(Diagnostic("loo.log_lik", Severity.WARNING, template, details=details))
    if analysis:
        diagnostics += _check_outcome_use(name, analysis, density.outcomes)
    batch_size = max(1, THRESHOLDS.max_batch_elements // width)
    return Posterior(name, fit, model, options, points, density, analysis, batch_size, diagnostics)


def _check_sampler(name: str, fit: Draws) -> list[Diagnostic]:
    return [
        Diagnostic(
            "loo.failed_fit", Severity.WARNING, "{model}: {causes}", details={"model": name}, causes=(cause,)
        )
        for cause in list_sampler_warnings(fit)
    ]


def _check_outcome_use(name: str, analysis: ProgramAnalysis, outcomes: tuple[str, ...]) -> list[Diagnostic]:
    """Report the places where an observation stays in the model after its own density is left out."""
    uses = [
        (
            "loo.lagged_outcome",
            sorted({ref.name for ref in find_lagged_outcomes(analysis, outcomes)}),
            "{model}: {outcomes} also predicts other rows, and a row that is left out stays in as their predictor. "
            "So elpd scores predictions one step ahead, and not longer forecasts.",
        ),
        (
            "loo.outcome_in_bounds",
            [outcome for outcome in outcomes if outcome in _find_bound_inputs(analysis)],
            "{model}: a parameter's bounds are computed from {outcomes}, and stay fixed when a row is left out. "
            "So elpd is too high for the rows that determine them.",
        ),
    ]
    return [
        Diagnostic(code, Severity.WARNING, template, details={"model": name, "outcomes": format_names(names)})
        for code, names, template in uses
        if names
    ]


def _find_bound_inputs(analysis: ProgramAnalysis) -> set[str]:
    """Return the data that the parameters' bounds read, directly or through transformed data."""
    names = {
        name
        for declaration in analysis.flow.program.get_declarations("parameters")
        for bound in (declaration.type_spec.lower, declaration.type_spec.upper)
        if bound
        for name in bound.variable_names
    }
    for symbol, sites in reversed(analysis.flow.main.assignments.items()):
        if symbol.name in names and symbol.scope == "transformed data":
            names = names.union(*(site.expression.variable_names for site in sites.values()))
    return names


def _read_log_lik(
    fit: Draws, model: Model, options: ObservationOptions, error: UnknownDensityError
) -> PointwiseDensity:
    """Return the program's `log_lik` as the observations' density. `error` is why none could be derived."""
    columns = [index for index, name in enumerate(fit.stan_columns) if get_column_variable(name) == _LOG_LIK]
    if len(columns) < 2:
        raise UnsupportedModelError(
            f"The density of each observation is not known. {error} Compute each observation's normalised log "
            f"density, given all the others, as a vector `{_LOG_LIK}` in generated quantities. If the "
            f"outcome was misidentified, name it with {select_option_text('outcome=', '--outcome')}."
        ) from None
    variates = find_variates(model.program)
    outcomes = find_observed_variables(model, options) or tuple(
        name for name in model.data if name in variates
    )
    return PointwiseDensity(
        outcomes,
        np.arange(len(columns)),
        lambda points: model.compute_outputs(points, _OUTPUTS_SEED).values[:, columns],
    )


def _match_log_lik_to_rows(
    model: Model, options: ObservationOptions, log_lik: PointwiseDensity, points: Floats
) -> ProgramAnalysis | None:
    """Return the analysis of the program's rows, if each row's terms differ from its `log_lik` by a constant."""
    with suppress(*OPTIONAL_STEP_ERRORS):
        weighted = build_weighted_model(model, options, jacobian=True, ask=False)
        if weighted.count == len(log_lik) and log_lik.outcomes:
            check_points = select_check_points(points)
            if is_constant(weighted.compute_log_likelihood(check_points) - log_lik.evaluate(check_points)):
                return analyze_rows(model, options)[1]
    return None
