"""The fits whose draws follow the posterior, as an analysis that reweights the draws requires."""

from typing import Any

import numpy as np

from bbstan.errors import ArgumentError
from bbstan.inference.fits import resolve_fit
from bbstan.inference.nuts import NutsDraws
from bbstan.model.stan import Model, require_stan_model
from bbstan.numerics.arrays import Floats
from bbstan.results.diagnostics import Diagnostic
from bbstan.results.draws import Draws

MIN_DRAWS = 100
"""With fewer, the Monte Carlo error of a covariance cannot be estimated."""

_APPROXIMATION = "its draws follow an approximation, whose response to a change is not the posterior's"
_REFUSAL_CAUSES = {
    "laplace": _APPROXIMATION,
    "variational": _APPROXIMATION,
    "bootstrap": "its draws are optima under random weights, not draws from the posterior",
    "bagged": "its draws pool the posteriors of reweighted data, which is wider than the posterior",
    "multimodal": "a refit by NUTS cannot weigh separate modes",
}


def resolve_posterior_fit(
    fit: Any, model: Model | None, caller: str, accepts_multimodal: bool = False
) -> tuple[Draws, Model, Floats]:
    """Return the result of `resolve_fit`, its model and its unconstrained draws, if those follow the posterior."""
    fit = resolve_fit(fit, model)
    if not (isinstance(fit, NutsDraws) or (accepts_multimodal and fit.method == "multimodal")):
        cause = _REFUSAL_CAUSES.get(fit.method, "its draws are not those of a Stan program's posterior")
        raise ArgumentError(
            f"{caller} cannot use a result of {fit.method}: {cause}. Give it a result of `sample`."
        )
    if len(fit) < MIN_DRAWS:
        raise ArgumentError(f"fit has {len(fit)} draws, and {caller} needs at least {MIN_DRAWS}. Take more.")
    model = require_stan_model(fit.model)
    if isinstance(fit, NutsDraws):
        return fit, model, fit.points
    if not np.isfinite(fit.values[:, : fit.parameter_count]).all():
        raise ArgumentError(
            f"{caller} cannot use this result of {fit.method}, which has no draws. Print it for the cause."
        )
    return fit, model, model.bijector.unconstrain(fit.values[:, : fit.parameter_count])


def list_sampler_warnings(fit: Draws) -> list[Diagnostic]:
    """Return the fit's warnings about its draws. Those of a jackknife about its robust errors are left out."""
    return [
        record
        for record in fit.diagnostic_records
        if record.is_problem and (record.code.startswith("nuts.") or not isinstance(fit, NutsDraws))
    ]
