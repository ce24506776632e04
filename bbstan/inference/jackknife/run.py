"""`jackknife`: from one MCMC run to a robust sd for every column."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bbstan.errors import ArgumentError
from bbstan.inference.bootstrap.reweighted import get_design_settings
from bbstan.inference.calibration.deletions import count_degrees_of_freedom, count_units
from bbstan.inference.external_chains import read_external_run
from bbstan.inference.jackknife.calibration import calibrate_jackknife
from bbstan.inference.jackknife.derived import (
    estimate_conditional_variances,
    estimate_direct_variances,
    flag_variable_columns,
)
from bbstan.inference.jackknife.factors import MultiwayDesign
from bbstan.inference.jackknife.influence import Covariances
from bbstan.inference.jackknife.multiway import estimate_multiway_errors
from bbstan.inference.jackknife.observations import Observations
from bbstan.inference.jackknife.result import JackknifeDraws, select_population_columns
from bbstan.inference.jackknife.thresholds import THRESHOLDS
from bbstan.inference.jackknife.variance import build_error_map, compute_sd_errors, estimate_variances
from bbstan.inference.nuts import NutsDraws, sample
from bbstan.model.stan import Model, require_stan_model
from bbstan.model.weighted.design import Design
from bbstan.model.weighted.model import get_unit_weight_model
from bbstan.model.weighted.options import ObservationOptions
from bbstan.model.weighted.weights import RandomWeights
from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.ranks import assign_by_rank, compute_normal_scores
from bbstan.results import roles
from bbstan.results.draws import get_fields
from bbstan.results.model_records import record_model
from bbstan.runtime.seeds import create_random_stream, resolve_seed
from bbstan.runtime.validation import MAX_DRAWS, validate_integer

_SKETCH_STREAM = 5


def jackknife(
    model: Model,
    seed: int | None = None,
    *,
    draws: int = 4000,
    fit: Any = None,
    cluster: Any = None,
    strata: Any = None,
    block: int | None = None,
    outcome: str | Sequence[str] | None = None,
    weight_variable: str | None = None,
    paired: bool | None = None,
    unit: str | None = None,
    effects: Sequence[str] | None = None,
) -> JackknifeDraws:
    """Robust standard errors from one MCMC run, by the infinitesimal jackknife (Giordano and Broderick, 2023).

    An observation's influence on a posterior mean is that quantity's covariance with its log likelihood. The
    influences' sum of squares estimates how much the mean would vary over new data, whether or not the model is right.
    In a multilevel program the observations are the groups, by their marginal likelihood. With crossed effects,
    each level of each factor is deleted whole and the effects are estimated again.

    Parameters
    ----------
    model : Model
        It needs no `log_lik`, and no optimum.
    seed : int, optional
        By default one is drawn and reported.
    draws : int
        How many draws to take, if there is no `fit`.
    fit : optional
        An existing run of this program and data: a result of `sample`, a cmdstanpy fit, the paths of Stan CSV
        files or of a saved result, or an ArviZ object. A run of anything else is refused.
    cluster, strata, block, outcome, weight_variable, paired, unit, effects : optional
        What the independent observations are, as in `bootstrap`. Here `cluster` may also be a list of two to four
        names or label arrays, such as ``["subject", "item"]``, for multiway clustering.

    Returns
    -------
    JackknifeDraws
        The posterior's draws. Its `summary` adds `robust_sd` and a robust interval, and `influence` gives each
        observation's influence on an estimate.

    Examples
    --------
    >>> model = bbstan.Model("examples/regression.stan", "examples/regression.csv")
    >>> robust = bbstan.jackknife(model, seed=1)
    >>> robust.summary()[["mean", "sd", "robust_sd"]]
    >>> robust.influence("b").plot()
    """
    options = ObservationOptions(outcome, weight_variable, paired, unit, effects)
    seed, draws = resolve_seed(seed), validate_integer("draws", draws, THRESHOLDS.min_draws, MAX_DRAWS)
    model = get_unit_weight_model(require_stan_model(model), options)
    observations = Observations.from_model(model, options)
    design = observations.create_design(cluster, strata, block)
    run = sample(model, draws, seed) if fit is None else read_external_run(model, fit, "fit", seed)
    settings = get_design_settings(cluster, strata, block) | options.settings
    return compute_jackknife(
        run, observations, design, seed, settings if fit is None else settings | {"fit": run}
    )


def compute_jackknife(
    run: NutsDraws,
    observations: Observations,
    design: Design | MultiwayDesign,
    seed: int,
    settings: dict[str, Any],
) -> JackknifeDraws:
    """Compute `jackknife`'s result, for a caller that has validated `settings` and made the run."""
    if len(run) < THRESHOLDS.min_draws:
        raise ArgumentError(
            f"The run has {len(run)} draws, and the jackknife needs at least {THRESHOLDS.min_draws}."
        )
    if isinstance(design, MultiwayDesign):
        errors = estimate_multiway_errors(run, design, seed)
    else:
        errors = _estimate_errors(run, observations, design, seed, settings.get("cluster"))
    record, settings = record_model(observations.model, settings), {"draws": len(run), **settings}
    draws = replace(run, method="jackknife", seed=seed, settings=settings, record=record)
    return JackknifeDraws(**get_fields(draws), chain_count=run.chains, **errors)


def _estimate_errors(
    run: NutsDraws, observations: Observations, design: Design, seed: int, cluster: Any
) -> dict[str, Any]:
    """Return the fields of `JackknifeDraws` that hold the robust errors, for independent units."""
    covariances, values, outputs = observations.build_covariances(run), run.values, observations.outputs
    column_count, unit_count = values.shape[1], count_units(design)
    combine, sketch_error = build_error_map(design, column_count, create_random_stream(seed, _SKETCH_STREAM))
    population_columns = select_population_columns(run)
    # Columns that are NaN or constant raise warnings.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        # One pass over the log likelihood serves both the influences and the information shares.
        quantities = np.hstack([values, _compute_squared_scores(values[:, population_columns])])
        terms = covariances.estimate_by_batch(quantities, combine)
        linear = estimate_variances(terms[..., :column_count])
        effective_unit_counts = np.full(run.parameter_count, np.nan)
        # The terms are centred, which takes 1 / unit_count off the shares' sum of squares.
        effective_unit_counts[population_columns] = 1 / (
            estimate_variances(terms[..., column_count:]).estimate + 1 / unit_count
        )

        variances, errors = (
            linear.estimate,
            np.hypot(linear.monte_carlo_error, sketch_error * linear.estimate),
        )
        if outputs.follows_weights:
            scheme = RandomWeights("dirichlet", design, seed)
            gains, gain_errors = estimate_direct_variances(observations, covariances, values, scheme)
            variances, errors = np.maximum(variances + gains, 0), np.hypot(errors, gain_errors)
        conditional_variances = np.zeros(column_count)
        if observations.marginal or roles.find_simulated_variables(observations.model.program):
            conditional_variances = estimate_conditional_variances(observations, run.points, seed)
        variances = variances + conditional_variances

        robust_sd, sd = np.sqrt(variances), values.std(axis=0, ddof=1)
        mcse, sampling_error = (
            compute_sd_errors(variances, error) for error in (errors, linear.sampling_error)
        )
    robust_sd[flag_variable_columns(run, outputs.unweightable)] = np.nan
    calibration, immobile = calibrate_jackknife(
        observations, design, covariances.points, values, run.columns, robust_sd, mcse, conditional_variances
    )
    if immobile is None:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            immobile = _find_immobile_columns(covariances, values, robust_sd / sd, design)
    calibration.standard_error[immobile] = np.nan
    robust_sd[np.isnan(calibration.standard_error)] = np.nan

    return {
        "robust_sd": robust_sd,
        "robust_sd_mcse": np.where(np.isnan(robust_sd), np.nan, mcse),
        "robust_sd_sampling_error": sampling_error,
        "unit_count": unit_count,
        "degrees_of_freedom": count_degrees_of_freedom(design),
        "calibration": calibration,
        "cluster_labels": observations.read_cluster_labels(design, cluster),
        "effective_unit_counts": effective_unit_counts,
        "description": [observations.weighted.description, *outputs.notes],
        "immobile": immobile,
        "limitations": observations.list_limitations(design, run.group_effects),
    }


def _compute_squared_scores(values: Floats) -> Floats:
    """Return the squared normal scores of each column's ranks.

    Minus their covariance with an observation's log likelihood is its share of the information on that column: the
    rate at which its weight shrinks the posterior variance. Ranks keep a skewed posterior from inflating that.
    """
    return assign_by_rank(values.T, np.square(compute_normal_scores(len(values)))).T


def _find_immobile_columns(
    covariances: Covariances, values: Floats, sd_ratios: Floats, design: Design
) -> Ints:
    """Return the columns that one or two observations determine alone, so that the data cannot show their spread."""
    candidates = np.flatnonzero(sd_ratios < THRESHOLDS.immobile_sd_ratio)[
        : THRESHOLDS.max_immobile_candidates
    ]
    if not len(candidates):
        return candidates
    draws = values[:, candidates]
    squares = np.square((draws - draws.mean(axis=0)) / draws.std(axis=0))
    shares = -covariances.estimate_by_batch(squares, design.sum_by_sampling_unit).mean(axis=0)
    shares /= np.maximum(design.counts, 1)[:, None]
    largest_two = np.sort(shares, axis=0)[-2:].clip(min=0).sum(axis=0)
    return candidates[largest_two > THRESHOLDS.immobile_information_share]
