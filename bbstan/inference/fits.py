"""The fit that a post-processing call works on: a result, a saved result, or another tool's MCMC run."""

from dataclasses import replace
from os import PathLike
from typing import Any

from bbstan.errors import ArgumentError
from bbstan.inference.external_chains import read_external_run
from bbstan.inference.loading import load
from bbstan.inference.provenance import is_same_model
from bbstan.model.base import BaseModel
from bbstan.model.stan import Model, require_stan_model
from bbstan.results.draws import Draws
from bbstan.results.storage import is_result_file

_GENERATED_QUANTITIES_SEED = 1
"""The seed of any generated quantities that an external run lacks. It is fixed so that reading is repeatable."""


def read_fit(model: Model, fit: Any) -> Draws:
    """Convert an existing MCMC run to a bbstan result, without sampling again.

    Parameters
    ----------
    model : Model
        The program and data of the run. A run of any other posterior is refused.
    fit : object
        A cmdstanpy fit, the paths of Stan CSV files (or one pattern with ``*``), an ArviZ object, or a result of
        `sample` or its saved file.

    Returns
    -------
    Draws
        The run, as if `sample` had made it.

    Examples
    --------
    >>> model = bbstan.Model("examples/regression.stan", "examples/regression.csv")
    >>> inference_data = bbstan.sample(model, seed=1).to_arviz()
    >>> bbstan.read_fit(model, inference_data).summary()
    """
    run = read_external_run(require_stan_model(model), fit, "fit", _GENERATED_QUANTITIES_SEED)
    return replace(run, live_model=model)


def resolve_fit(fit: Any, model: Model | None = None) -> Draws:
    """Return `fit` as `Draws`.

    `fit` is a result or the path of a saved one. With `model`, or as a pair (model, run), it may be any run that
    `read_fit` accepts.
    """
    if model is None and isinstance(fit, tuple) and len(fit) == 2 and isinstance(fit[0], BaseModel):
        model, fit = fit
    if isinstance(fit, str | PathLike) and is_result_file(fit):
        fit = load(fit)
    if isinstance(fit, BaseModel):
        raise ArgumentError("fit is a model, not a fit. Pass bbstan.sample(model).")
    if isinstance(fit, Draws) and (
        model is None or is_same_model(fit.record, require_stan_model(model).to_record())
    ):
        return fit if model is None else replace(fit, live_model=model)
    if model is None:
        raise ArgumentError(
            f"fit must be a result of bbstan.sample or the path of a saved one (NAME.bbstan), not {fit!r:.60}. "
            "Convert a cmdstanpy fit, Stan CSV files or an ArviZ object with bbstan.read_fit(model, fit)."
        )
    return read_fit(model, fit)
