"""`check_prior_sensitivity`: each prior's and the likelihood's value at the draws, and from those the sensitivities."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bbstan.errors import UnsupportedModelError
from bbstan.inference.nuts import NutsDraws
from bbstan.inference.posterior_fits import resolve_posterior_fit
from bbstan.inference.prior_sensitivity.powers import PowerScaling, stack_log_factors
from bbstan.inference.prior_sensitivity.result import PriorSensitivity
from bbstan.inference.prior_sensitivity.thresholds import THRESHOLDS
from bbstan.model.priors import create_prior_density
from bbstan.model.stan import Model
from bbstan.model.weighted.options import ObservationOptions
from bbstan.numerics.arrays import Floats
from bbstan.numerics.power_scaling import compute_sensitivities
from bbstan.results.draws import Draws
from bbstan.runtime.validation import validate_real


def check_prior_sensitivity(
    fit: Any,
    variables: str | Sequence[str] | None = None,
    *,
    model: Model | None = None,
    threshold: float = 0.05,
    outcome: str | Sequence[str] | None = None,
    effects: str | Sequence[str] | None = None,
) -> PriorSensitivity:
    """Measure how much the posterior changes when the priors, or the likelihood, are raised to a power.

    The method is that of Kallioinen, Paananen, Bürkner and Vehtari (2024). It needs no refit, and no `lprior` or
    `log_lik` in the program. The densities of group effects are part of the model, and are not scaled.

    Parameters
    ----------
    fit : Draws or path
        A result of `sample`, `jackknife` or `multimodal`, or the path of a saved one. With `model`, also a cmdstanpy
        fit, the paths of Stan CSV files, or an ArviZ object.
    variables : str or sequence of str, optional
        Variables or elements. By default all columns of the fit.
    model : Model, optional
        The program and data of a run that bbstan did not make.
    threshold : float
        The sensitivity from which a column is diagnosed. For a normal posterior, 0.05 means that doubling the power
        moves the mean by about a quarter of an sd.
    outcome : str or list of str, optional
        The observed variables, where a term could be prior or likelihood.
    effects : list of str, optional
        The parameters whose densities are not scaled, in place of those that bbstan detects. An empty list scales all.

    Returns
    -------
    PriorSensitivity
        Its `table` has a row for each column of the fit, with `prior`, `likelihood` and `diagnosis`. Its
        `statement_table` has the sensitivity to each prior statement.

    Examples
    --------
    >>> model = bbstan.Model("examples/regression.stan", "examples/regression.csv")
    >>> sensitivity = bbstan.check_prior_sensitivity(bbstan.sample(model, seed=1))
    >>> sensitivity.table["diagnosis"].tolist()
    ['-', '-', '-']
    """
    threshold = validate_real("threshold", threshold, 0, 1, ends=False)
    fit, model, points = resolve_posterior_fit(fit, model, "check_prior_sensitivity", accepts_multimodal=True)
    options = ObservationOptions(outcome or fit.settings.get("outcome"), effects=effects)
    indices = sorted(fit._select_columns(None)) if variables is None else fit._select_columns(variables)
    density = create_prior_density(model, points, options)
    log_densities = _get_log_densities(fit, model, points)
    log_factors = stack_log_factors(density, points, log_densities)
    if not np.isfinite(log_factors).all():
        raise UnsupportedModelError(
            f"The log density of {model.name} is not finite at some of the draws, so a power of it is undefined. "
            "If the draws were rounded, sample again with sig_figs=18."
        )
    return PriorSensitivity(
        fit,
        indices,
        threshold,
        compute_sensitivities(fit.values, log_factors, indices),
        PowerScaling(model, density, points, log_densities, log_factors),
    )


def _get_log_densities(fit: Draws, model: Model, points: Floats) -> Floats:
    """Return the model's log density at the draws. A run's `lp__` saves the evaluation, unless it was rounded."""
    stored = fit.statistics.get("lp__") if isinstance(fit, NutsDraws) else None
    if stored is not None and stored.size == len(points):
        stored, subset = stored.ravel(), np.linspace(0, len(points) - 1, THRESHOLDS.checked_draws).astype(int)
        offsets = model.log_density(points[subset]) - stored[subset]
        if np.ptp(offsets) < THRESHOLDS.log_density_tolerance:
            return np.asarray(stored + offsets[0])
    return np.asarray(model.log_density(points))
