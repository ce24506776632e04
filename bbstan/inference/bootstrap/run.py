"""`bootstrap`: validate the options, analyse the full-data optimum, fit the draws and diagnose them."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from bbstan.errors import ArgumentError, ConvergenceError, LimitExceededError
from bbstan.inference.bootstrap.analysis import analyze_full_data
from bbstan.inference.bootstrap.calibration import calibrate_bootstrap
from bbstan.inference.bootstrap.diagnostics import (
    check_draw_status,
    check_intervals,
    check_spread,
    describe_jacobian,
)
from bbstan.inference.bootstrap.objective import build_objective
from bbstan.inference.bootstrap.optima.failures import explain_failures
from bbstan.inference.bootstrap.optima.job import Fits, Job, Status
from bbstan.inference.bootstrap.optima.planning import plan_job
from bbstan.inference.bootstrap.optima.workers import fit_all_draws
from bbstan.inference.bootstrap.result import BootstrapDraws
from bbstan.inference.bootstrap.reweighted import get_weight_settings
from bbstan.inference.bootstrap.thresholds import THRESHOLDS
from bbstan.inference.inits import Inits, count_listed_inits
from bbstan.model.marginal.weighted import GroupedModel
from bbstan.model.stan import Model, require_stan_model
from bbstan.model.weighted.model import WeightedModel
from bbstan.model.weighted.options import ObservationOptions
from bbstan.model.weighted.outputs import compute_draw_outputs
from bbstan.model.weighted.weights import (
    RandomWeights,
    WeightScheme,
    create_weight_scheme,
    resolve_draw_count,
)
from bbstan.numerics.arrays import to_bracketed_name
from bbstan.results import roles
from bbstan.results.diagnostics import Diagnostic, Severity, check_other_modes, summarize_evidence, wrap_notes
from bbstan.results.draws import build_draws_fields
from bbstan.runtime.console import log_message, show_progress
from bbstan.runtime.executors import require_executor
from bbstan.runtime.seeds import resolve_seed
from bbstan.runtime.threads import limit_threads_to_workers
from bbstan.runtime.validation import validate_choice, validate_draw_count, validate_integer, validate_real


@limit_threads_to_workers
def bootstrap(
    model: Model,
    draws: int | None = None,
    seed: int | None = None,
    *,
    weights: Any = "dirichlet",
    restarts: int = 0,
    jacobian: bool = False,
    prior_weight: float | str = 1.0,
    cluster: Any = None,
    strata: Any = None,
    block: int | None = None,
    paired: bool | None = None,
    unit: str | None = None,
    effects: str | Sequence[str] | None = None,
    outcome: str | Sequence[str] | None = None,
    weight_variable: str | None = None,
    inits: Inits | None = None,
    optimizer: str = "batched",
    workers: int | None = None,
    executor: Executor | None = None,
) -> BootstrapDraws:
    """The Bayesian bootstrap of a Stan program (Rubin, 1981; Newton and Raftery, 1994).

    Each draw gives the observations random weights and maximises
    ``prior_weight * log prior + sum(weight * log likelihood)``. Generated quantities follow the same weights.

    Parameters
    ----------
    model : Model
    draws : int, optional
        1,000 by default. With your own weights, the number of their rows.
    seed : int, optional
        By default one is drawn, and the result reports it.
    weights : "dirichlet", "multinomial" or array
        Rubin's weights, resampling counts, or your own of shape (draws, observations), used as they are.
    restarts : int
        With 0, each draw starts at the full-data optimum. Otherwise it is the best of that many random starts.
    jacobian : bool
        Whether to maximise the density of the unconstrained parameters.
    prior_weight : float or "random"
        0 leaves the likelihood alone. "random" is the weighted Bayesian bootstrap of Newton, Polson and Xu (2021).
    cluster, strata : array or str, optional
        A label for each row, or the name of the variable or column that holds them. The rows of a cluster share
        a weight. The weights of a stratum keep their total.
    block : int, optional
        For a series of dependent rows: how many neighbours are resampled together.
    paired : bool, optional
        Whether several outcomes describe the same units, where the program does not say.
    unit : {"row", "count"}, optional
        Whether a row of counts is one observation or many, where the program does not say.
    effects : list of str, optional
        The group effects to integrate out. By default they are found in the program; ``[]`` asks for none.
    outcome : str or list of str, optional
        The observed variables, where the program does not say.
    weight_variable : str, optional
        The program's own vector of weights, in place of automatic weighting.
    inits : mapping, list of mappings or function, optional
        Where the search for the full-data optimum starts. With restarts they are the starts of each draw, which
        tries every entry of a list.
    optimizer : {"batched", "stan"}
        "stan" sends each draw through CmdStan's `optimize` first, on that engine. It is slower and ends at the
        same optimum.
    workers : int, optional
        How many threads. By default all cores, when the job is big enough to gain.
    executor : concurrent.futures.Executor or Dask client, optional
        Where to run the draws.

    Returns
    -------
    BootstrapDraws

    Examples
    --------
    >>> model = bbstan.Model("examples/regression.stan", "examples/regression.csv")
    >>> fit = bbstan.bootstrap(model, draws=1000, seed=1, cluster="school")
    >>> fit.summary(interval="bca")
    """
    require_stan_model(model)
    require_executor(executor)
    seed, restarts = resolve_seed(seed), validate_integer("restarts", restarts, 0, 10_000)
    draws = None if draws is None else validate_draw_count(draws)
    jacobian, prior_weight = bool(jacobian), _validate_prior_weight(prior_weight)
    stan_optimizer = validate_choice("optimizer", optimizer, ("batched", "stan")) == "stan"
    options = ObservationOptions(outcome, weight_variable, paired, unit, effects)

    weighted, outputs = build_objective(model, options, jacobian, prior_weight)
    scheme = _build_scheme(weighted, weights, seed, cluster, strata, block)
    draws = model.validate_draw_count(resolve_draw_count(scheme, draws))
    starts_per_draw = max(restarts, count_listed_inits(inits)) if restarts and inits else restarts
    if draws * starts_per_draw * weighted.model.dims > (limit := THRESHOLDS.max_start_values):
        raise LimitExceededError(
            f"draws x restarts x parameters is over {limit:,}. Reduce draws or restarts."
        )

    job, optima = plan_job(weighted, scheme, prior_weight, restarts, inits, seed, stan_optimizer)
    analysis = analyze_full_data(weighted, outputs, scheme, job, optima[0], draws)

    fits = fit_all_draws(job, weighted.model, scheme, draws, starts_per_draw, inits, workers, executor)
    failures = _check_failures(job, scheme, fits)
    if (fits.status == Status.FAILED).all():
        raise ConvergenceError(f"No draw has an optimum, though the full data do. {failures[0]}")

    with show_progress("computing the outputs", None):
        table = compute_draw_outputs(outputs, fits.points, scheme, seed)
    columns, calibration = list(map(to_bracketed_name, table.columns)), None
    suppressed = check_intervals(analysis, columns, table.values, fits)
    if isinstance(scheme, RandomWeights):
        calibration = calibrate_bootstrap(
            weighted, outputs, scheme.design, job, analysis, columns, table.values, suppressed
        )
    withheld = [*suppressed, *(calibration.withheld if calibration else ())]
    spread = check_spread(job, fits, analysis)
    modes = check_other_modes([optimum.log_mass for optimum in optima])
    evidence = summarize_evidence(filter(None, [modes, spread, *check_draw_status(fits)]))
    for warning in (*outputs.unweightable.values(), *failures, *withheld):
        log_message(str(warning))

    estimate, acceleration = analysis.compute_bca_constants(table.values)
    settings = {
        "draws": draws,
        **get_weight_settings(scheme, cluster, strata, block),
        "restarts": restarts,
        "jacobian": jacobian,
        "prior_weight": prior_weight,
        **options.settings,
        "inits": inits,
        "optimizer": optimizer,
    }
    return BootstrapDraws(
        **build_draws_fields("bootstrap", weighted.model, table, seed, settings),
        scheme=scheme,
        estimate=estimate,
        acceleration=acceleration,
        calibration=calibration,
        weighted=weighted.description,
        points=fits.points,
        starts=job.density.bijector.forward(fits.starts),
        failed=fits.status == Status.FAILED,
        on_bound=fits.status == Status.ON_BOUND,
        unweightable=list(outputs.unweightable),
        immobile=[column for diagnostic in withheld for column in diagnostic.details["columns"]],
        metrics={
            "observations": weighted.units.observation_count,
            "retried": int(fits.retried.sum()),
            "inexact": int(fits.inexact.sum()),
            "gradients_per_draw": float(fits.gradient_counts.mean()),
            "modes": len(optima),
            "spread_ratio": spread.value if spread else np.nan,
        },
        run_diagnostics=[
            describe_jacobian(job.density.jacobian),
            *wrap_notes("outputs", outputs.notes),
            *wrap_notes("simulated_discrete", roles.create_simulation_notes(model.program)),
            *suppressed,
            *failures,
            evidence,
        ],
    )


def _validate_prior_weight(prior_weight: float | str) -> float | str:
    if not isinstance(prior_weight, str):
        return validate_real("prior_weight", prior_weight, 0)
    if prior_weight != "random":
        raise ArgumentError(f"prior_weight must be a number or 'random', not {prior_weight!r}.")
    return prior_weight


def _build_scheme(
    weighted: WeightedModel, weights: Any, seed: int, cluster: Any, strata: Any, block: int | None
) -> WeightScheme:
    if isinstance(weighted, GroupedModel):
        cluster, strata = (
            weighted.convert_to_group_labels("cluster", cluster),
            weighted.convert_to_group_labels("strata", strata),
        )
    sources = [weighted.model.data, weighted.model.original_data]
    return create_weight_scheme(
        weights, weighted.units, seed, cluster=cluster, strata=strata, block=block, data=sources
    )


def _check_failures(job: Job, scheme: WeightScheme, fits: Fits) -> list[Diagnostic]:
    """Count the draws that have no optimum, if any, and explain the first."""
    if not (failed_count := int((fits.status == Status.FAILED).sum())):
        return []
    template = (
        "{value:,} of {draws:,} draws have no optimum that could be confirmed, even on a second attempt. Their rows "
        "are NaN, and the summary is of the rest. {explanation}"
    )
    details = {"draws": len(fits.status), "explanation": explain_failures(job, scheme, fits)}
    return [Diagnostic("bootstrap.no_optimum", Severity.ERROR, template, failed_count, 0, details)]
