"""`find_influential_observations`: alternate a greedy search with refits, and keep the smallest confirmed set."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bbstan.data import read_column
from bbstan.errors import ArgumentError
from bbstan.frontend import Program
from bbstan.frontend.constant_evaluation import evaluate_constant
from bbstan.inference.influential.goals import CHANGES, Goal, Posterior, list_goals
from bbstan.inference.influential.refit import Refitter
from bbstan.inference.influential.result import InfluentialObservations, Trial
from bbstan.inference.influential.search import GreedySearch
from bbstan.inference.influential.surrogates import create_surrogate, get_weighted_points, regress_quantity
from bbstan.inference.influential.thresholds import THRESHOLDS
from bbstan.inference.influential.units import describe_removal, find_removable_units
from bbstan.inference.jackknife import JackknifeDraws
from bbstan.inference.jackknife.observations import Observations
from bbstan.inference.posterior_fits import resolve_posterior_fit
from bbstan.model.marginal.weighted import weight_groups_or_rows
from bbstan.model.stan import Model
from bbstan.model.weighted.design import split_cluster_factors
from bbstan.model.weighted.model import get_unit_weight_model
from bbstan.model.weighted.options import ObservationOptions
from bbstan.numerics.arrays import get_column_variable
from bbstan.results.draws import Draws
from bbstan.runtime.console import select_option_text
from bbstan.runtime.seeds import create_random_stream, resolve_seed
from bbstan.runtime.validation import validate_choice, validate_real

_REFIT_STREAM = 31
_POSITIVE_KINDS = ("simplex", "positive_ordered")


def find_influential_observations(
    fit: Any,
    variable: str,
    change: str = "sign",
    *,
    model: Model | None = None,
    level: float = 0.95,
    max_share: float = 0.1,
    seed: int | None = None,
    cluster: Any = None,
    outcome: str | Sequence[str] | None = None,
    weight_variable: str | None = None,
    paired: bool | None = None,
    unit: str | None = None,
    effects: str | Sequence[str] | None = None,
) -> InfluentialObservations:
    """Search for the fewest observations whose removal changes a conclusion (Broderick, Giordano and Meager, 2020).

    The search removes the most influential unit and ranks the rest again, so it also finds outliers that mask each
    other. A refit by MCMC confirms the set. A smaller set may exist, and so may one where the search finds none.

    Parameters
    ----------
    fit : Draws or path
        A result of `sample` or `jackknife`, or the path of a saved one. With `model`, also a cmdstanpy fit, the paths
        of Stan CSV files, or an ArviZ object.
    variable : str
        One column of the fit, such as ``"b"`` or ``"beta[2]"``.
    change : {"sign", "interval"}
        The sign of its posterior mean, or whether its central posterior interval holds zero.
    model : Model, optional
        The program and data of a run that bbstan did not make. It also supplies the columns that `cluster` can name.
    level : float
        The probability of the interval.
    max_share : float
        The largest share of the units to remove, up to 0.5. One unit is always allowed.
    seed : int, optional
        For the refits. By default that of the fit.
    cluster, outcome, weight_variable, paired, unit, effects : optional
        What a unit is, as in `bootstrap`. It is a cluster if `cluster` is given, else a group of a multilevel
        program, else a row or one of the observations that it counts. With ``effects=[]`` it is never a group. A
        result of `jackknife` supplies its own options.

    Returns
    -------
    InfluentialObservations
        Its `observations` are row numbers from 1, or labels. They are empty if no set was confirmed.

    Examples
    --------
    >>> code = "data { int N; vector[N] y; } parameters { real mu; } model { y ~ normal(mu, 1); }"
    >>> y = [-0.3, -0.9, 0.2, 9.0, -0.5, -1.1, 0.1, -0.6, -0.2, -0.8]
    >>> fit = bbstan.sample(bbstan.Model(code, {"y": y}), seed=1)
    >>> bbstan.find_influential_observations(fit, "mu", change="sign").observations
    [4]
    """
    validate_choice("change", change, CHANGES)
    level = validate_real("level", level, 0, 1, ends=False)
    max_share = validate_real("max_share", max_share, 0, 0.5)
    fit, model, points = resolve_posterior_fit(fit, model, "find_influential_observations")
    seed = resolve_seed(fit.seed if seed is None else seed)
    index = _select_column(fit, model.program, variable)
    given = ObservationOptions(outcome, weight_variable, paired, unit, effects).settings
    options = ObservationOptions.from_settings(
        {**fit.settings, **{name: value for name, value in given.items() if value is not None}}
    )
    cluster_labels = None
    if isinstance(fit, JackknifeDraws):
        if change == "interval":
            raise ArgumentError(
                'change="interval" is about the posterior interval, and a result of jackknife reports a robust one. '
                'Give a result of `sample`, or use change="sign".'
            )
        if cluster is None:
            cluster, cluster_labels = fit.settings.get("cluster"), fit.cluster_labels

    _validate_cluster(cluster, model)

    # The search makes many small calls, and its result does not depend on the engine.
    model = get_unit_weight_model(model, options).select_fastest_engine()
    weighted, row_fallback_reason = weight_groups_or_rows(model, options, jacobian=True)
    observations = Observations(model, options, weighted)
    units = find_removable_units(observations, fit.record, cluster, cluster_labels)
    values = fit.by_chain()[..., index]
    posterior = Posterior(np.zeros(len(units), dtype=bool), points[: values.size], values)
    integrated_names = observations.marginal.effects if observations.marginal else ()
    if integrated_names:
        _require_population_quantity(observations, posterior, fit.columns[index])
    refitter = Refitter(model, weighted, options, units, fit.stan_columns, index)
    refitter.require_weightable_column()

    max_count = max(1, math.floor(max_share * len(units) + 1e-9))
    has_free_effects = bool(row_fallback_reason or set(fit.group_effects) - set(integrated_names))
    trials, path = _search_with_refits(
        refitter, posterior, list_goals(change, level, posterior), max_count, level, has_free_effects, seed
    )
    return InfluentialObservations(
        fit,
        index,
        change,
        level,
        seed,
        units.noun,
        len(units),
        max_count,
        trials,
        path,
        describe_removal(weighted, units),
    )


def _validate_cluster(cluster: Any, model: Model) -> None:
    if len(split_cluster_factors(cluster)) > 1:
        raise ArgumentError(
            "cluster has several factors, but the search removes the clusters of one. Name one."
        )
    if isinstance(cluster, str) and all(
        source is None or read_column(source, cluster) is None for source in (model.data, model.original_data)
    ):
        advice = select_option_text("pass model=, or the labels", "give MODEL.stan DATA --fit FIT.bbstan")
        raise ArgumentError(
            f"cluster is {cluster!r}, but the fit's data have no variable or column of that name. A saved fit keeps "
            f"only the data block: for another column of the data file, {advice}."
        )


def _select_column(fit: Draws, program: Program, variable: str) -> int:
    """Return the index of a column that varies, and whose declaration allows both signs."""
    if not isinstance(variable, str):
        raise ArgumentError(f'variable must name one column, such as "{fit.columns[0]}", not {variable!r}.')
    index = fit._select_element(variable)
    values, name = fit.values[:, index], get_column_variable(fit.stan_columns[index])
    if not np.isfinite(values).all() or values.std() <= 1e-12 * abs(values[0]):
        raise ArgumentError(
            f"{variable} is constant or not finite over the draws, so nothing can change. Name another column."
        )
    for declaration in program.get_declarations(
        "parameters", "transformed parameters", "generated quantities"
    ):
        if declaration.name == name:
            type_spec = declaration.type_spec
            lower, upper = (
                evaluate_constant(bound, fit.record.data) if bound else None
                for bound in (type_spec.lower, type_spec.upper)
            )
            if (
                type_spec.kind in _POSITIVE_KINDS
                or (lower is not None and np.all(lower >= 0))
                or (upper is not None and np.all(upper <= 0))
            ):
                raise ArgumentError(
                    f"{variable} cannot pass zero, by its declaration `{program.quote_node(declaration)}`. To compare "
                    "it with another value, compute the difference in generated quantities and name that."
                )
    return index


def _require_population_quantity(observations: Observations, posterior: Posterior, column: str) -> None:
    """Refuse a column that mostly follows single groups' effects, which a search over groups cannot see."""
    slopes, scale = regress_quantity(
        get_weighted_points(observations.weighted, posterior), posterior.values.ravel()
    )
    if np.square(slopes @ scale).sum() < THRESHOLDS.min_explained_variance * posterior.values.var():
        raise ArgumentError(
            f"{column} varies mostly with the effects of single groups, and the units of this multilevel program are "
            "whole groups. Give effects=[] (--effects none) to search over rows."
        )


def _search_with_refits(
    refitter: Refitter,
    posterior: Posterior,
    goals: Sequence[Goal],
    max_count: int,
    level: float,
    has_free_effects: bool,
    seed: int,
) -> tuple[list[Trial], list[tuple[int, float, float]]]:
    """Return the full data's trial and those of the refits, and the path of the first search.

    Each refit anchors the next search, which goes on if the change was not confirmed, and else looks for a subset.
    """
    units, rng = refitter.units, create_random_stream(seed, _REFIT_STREAM)
    trials, tried = [Trial.from_posterior(posterior, goals, level, [])], [posterior.removed]
    path: list[tuple[int, float, float]] = []
    confirmed_count = None
    for refit_index in range(THRESHOLDS.max_refits):
        surrogate = create_surrogate(refitter.weighted, units, posterior, has_free_effects)
        results, limit = [], confirmed_count or max_count
        for goal in sorted(goals, key=lambda goal: goal.compute_margin(posterior)):
            sd = posterior.values.std()
            clearance = THRESHOLDS.target_z * max(
                goal.predict_relative_error(
                    THRESHOLDS.draws if surrogate.anchor.mode else THRESHOLDS.costly_draws
                ),
                goal.estimate_error(posterior) / sd if refit_index else 0,
            )
            if refit_index == THRESHOLDS.max_refits - 1 and confirmed_count is None:
                clearance += THRESHOLDS.last_overshoot * max(
                    goal.compute_margin(posterior) / sd + clearance, 0
                )
            search = GreedySearch(surrogate, posterior, goal, clearance)
            prediction = search.find_set(limit)
            if search.compute_distance(prediction) < 0:
                limit = int(prediction.removed.sum())
            results.append((search.rank_prediction(prediction), search, prediction))
        (distance, count), search, prediction = min(results, key=lambda result: result[0])
        path, goals = path or search.path, [search.goal]
        if confirmed_count:
            is_promising = not distance and count <= (1 - THRESHOLDS.min_saving) * confirmed_count
        else:
            is_promising = not distance or count > posterior.removed.sum()
        if not is_promising or any(np.array_equal(prediction.removed, removed) for removed in tried):
            break
        posterior = refitter.sample_posterior(prediction, posterior, rng)
        labels = list(map(units.get_label, np.flatnonzero(posterior.removed).tolist()))
        trials.append(Trial.from_posterior(posterior, goals, level, labels))
        tried.append(posterior.removed)
        if not trials[-1].has_converged:
            break
        if trials[-1].is_confirmed:
            confirmed_count = count
            if count == 1:
                break
    return trials, path
