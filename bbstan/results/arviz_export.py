"""Export draws to ArviZ's groups, for its model checks and `loo`."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from bbstan.analysis.outcome_density import UnknownDensityError
from bbstan.errors import OPTIONAL_STEP_ERRORS, LimitExceededError, MissingDependencyError
from bbstan.frontend import Program
from bbstan.model.pointwise import create_pointwise_density, find_observed_variables
from bbstan.model.priors import create_prior_density
from bbstan.model.stan import Model
from bbstan.model.weighted.options import ObservationOptions
from bbstan.numerics.arrays import Floats, split_into_variables
from bbstan.results import roles
from bbstan.results.columns import Labels
from bbstan.runtime.console import log_message

if TYPE_CHECKING:
    from bbstan.results.draws import Draws

MAX_LOG_LIKELIHOODS = 250_000_000
"""The limit on draws times observations. They take 2 GB at this size."""
_LOG_LIK = "log_lik"
_SAMPLE_DIMENSIONS = ("chain", "draw")
_REPLICATE_SUFFIX = r"_?(rep|pred|sim|ppc|new|tilde|post)[a-z]*"

Group = dict[str, Any]


def to_arviz(fit: Draws, sample_stats: Group, log_likelihood: bool) -> Any:
    _import_arviz()  # A missing extra is reported before any computation.
    groups = {
        "posterior": split_into_variables(fit.stan_columns, fit.by_chain()),
        "sample_stats": sample_stats,
    }
    if fit.record.text is not None:
        _add_data_groups(groups, fit, log_likelihood)
    return convert_groups(groups, fit.record.labels)


def _import_arviz() -> Any:
    try:
        import arviz
    except ImportError:
        raise MissingDependencyError('to_arviz needs ArviZ. Install it with: pip install "arviz"') from None
    return arviz


def convert_groups(groups: dict[str, Group], labels: Labels) -> Any:
    """Return the installed ArviZ's container for `groups`, with `labels` as the coordinates of their variables."""
    arviz = _import_arviz()
    names = _rename_reserved_variables({name for group in groups.values() for name in group})
    groups = {
        group_name: {names[name]: value for name, value in group.items()}
        for group_name, group in groups.items()
        if group
    }
    coordinates = {
        f"{names[name]}_dim_{axis}": list(labels)
        for name, axes in labels.items()
        for axis, labels in enumerate(axes)
        if labels is not None and name in names
    }
    from_dict = arviz.from_dict  # Its signature changed in version 1.
    if arviz.__version__.startswith("0."):
        log_prior = groups.pop("log_prior", None)  # `from_dict` has no argument for this group.
        inference_data = from_dict(**groups, coords=coordinates)
        if log_prior:
            inference_data.add_groups(log_prior=arviz.dict_to_dataset(log_prior))
        return inference_data
    if replicates := groups.get("posterior_predictive"):
        # ArviZ 1 plots every variable of this group, and fails on one that has no counterpart in observed_data.
        groups["posterior_predictive"] = {
            name: values for name, values in replicates.items() if name in groups["observed_data"]
        }
    return from_dict(groups, coords=coordinates)


def _rename_reserved_variables(names: Collection[str]) -> dict[str, str]:
    """Return each variable's name in ArviZ, which reserves `chain` and `draw` for its dimensions."""
    new_names = {}
    for name in names:
        new_names[name] = name
        while name in _SAMPLE_DIMENSIONS and new_names[name] in names:
            new_names[name] += "_"
        if new_names[name] != name:
            log_message(f"ArviZ reserves the name {name}, so the variable is exported as {new_names[name]}.")
    return new_names


def _add_data_groups(groups: dict[str, Group], fit: Draws, log_likelihood: bool) -> None:
    model, posterior = fit.model, groups["posterior"]
    assert isinstance(model, Model)
    options, variates = ObservationOptions.from_settings(fit.settings), roles.find_variates(model.program)
    outcomes = find_observed_variables(model, options) or [name for name in model.data if name in variates]

    data = {name: np.atleast_1d(value) for name, value in model.data.items() if _is_numeric(value)}
    groups["observed_data"] = {name: data.pop(name) for name in outcomes if name in data}
    groups["constant_data"] = data
    groups["posterior_predictive"] = _extract_replicates(posterior, groups["observed_data"], model.program)

    try:
        groups["log_prior"] = _compute_log_priors(model, fit, options)
    except OPTIONAL_STEP_ERRORS as error:
        log_message(f"There is no log_prior group. {error}")

    if _LOG_LIK in posterior:
        groups["log_likelihood"] = {_LOG_LIK: posterior.pop(_LOG_LIK)}
    elif log_likelihood:
        try:
            # With one outcome, ArviZ's plots look for its log likelihood under the outcome's name.
            name = outcomes[0] if len(outcomes) == 1 else _LOG_LIK
            groups["log_likelihood"] = {name: _compute_log_likelihood(model, fit, options)}
        except UnknownDensityError as error:
            log_message(
                f"There is no log_likelihood group. {error} To compare models, compute each observation's "
                f"normalised log density as `{_LOG_LIK}` in generated quantities."
            )


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.number | int | float) and np.asarray(value).dtype != object


def _extract_replicates(posterior: Group, observed: Group, program: Program) -> Group:
    """Move each outcome's replicate, such as `y_rep`, out of `posterior`.

    It is returned under its name and under the outcome's, by which ArviZ pairs the two.
    """
    simulated_names, replicates = roles.find_simulated_variables(program), {}
    for outcome, values in observed.items():
        candidates = [
            name
            for name in posterior
            if name in simulated_names and (posterior[name].shape[2:] or (1,)) == values.shape
        ]
        if name := _select_replicate(candidates, outcome, program, is_only_outcome=len(observed) == 1):
            replicates[name] = posterior.pop(name)
            replicates[outcome] = replicates[name].reshape(*replicates[name].shape[:2], *values.shape)
    return replicates


def _select_replicate(
    candidates: list[str], outcome: str, program: Program, is_only_outcome: bool
) -> str | None:
    """Return the simulated variable that replicates `outcome`, among `candidates` of its shape."""
    pattern = re.compile(re.escape(outcome) + _REPLICATE_SUFFIX, re.IGNORECASE)
    if conventional_names := list(filter(pattern.fullmatch, candidates)):
        return conventional_names[0]
    drawn_names = roles.find_drawn_variables(program)
    drawn_candidates = [name for name in candidates if name in drawn_names]
    if outcome in roles.find_variates(program):
        # A function of a replicate, such as a residual, is not one.
        candidates = drawn_candidates or candidates
    else:
        # The likelihood is of a transformed outcome, so an untransformed draw has another scale.
        unscaled_names = roles.find_drawn_variables(program, is_untransformed=True)
        candidates = [name for name in candidates if name not in unscaled_names]
    named_candidates = [name for name in candidates if outcome.lower() in name.lower()]
    return next(
        iter(named_candidates or (candidates if is_only_outcome and len(candidates) == 1 else [])), None
    )


def _unconstrain_draws(model: Model, fit: Draws) -> Floats:
    return model.bijector.unconstrain(
        fit.by_chain()[..., : fit.parameter_count].reshape(-1, fit.parameter_count)
    )


def _compute_log_priors(model: Model, fit: Draws, options: ObservationOptions) -> Group:
    """Return each parameter's log prior, of shape (chains, draws). The densities of group effects are left out."""
    # A fit's `effects` selects what its method integrated out, which does not change what is prior.
    points = _unconstrain_draws(model, fit)
    density = create_prior_density(model, points, ObservationOptions(options.outcome), is_normalized=True)
    log_priors: Group = {}
    for prior, values in zip(density.priors, density.evaluate(points)[0].T, strict=True):
        name = "_".join(prior.parameters)
        log_priors[name] = log_priors.get(name, 0) + values.reshape(fit.chains, -1)
    return log_priors


def _compute_log_likelihood(model: Model, fit: Draws, options: ObservationOptions) -> Floats:
    """Return an array of shape (chains, draws, observations)."""
    points = _unconstrain_draws(model, fit)
    density = create_pointwise_density(model, points, options)
    if len(fit) * len(density) > MAX_LOG_LIKELIHOODS:
        raise LimitExceededError(
            f"{len(fit):,} draws of {len(density):,} log likelihoods are more than {MAX_LOG_LIKELIHOODS:,} "
            "numbers. Take fewer draws, or use to_arviz(log_likelihood=False)."
        )
    return density.evaluate(points).reshape(fit.chains, -1, len(density))
