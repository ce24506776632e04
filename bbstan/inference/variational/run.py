"""`variational`: validate the arguments, fit, and draw."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bbstan.errors import ArgumentError, LimitExceededError, UnsupportedModelError
from bbstan.inference.gaussian_draws import build_result_fields
from bbstan.inference.inits import Inits
from bbstan.inference.variational.algorithms import Advi, Algorithm, BatchMatch, NaturalGradient, Proximal
from bbstan.inference.variational.fit import GaussianFit, fit_gaussian
from bbstan.inference.variational.loop import StoppingRule
from bbstan.inference.variational.result import VariationalDraws
from bbstan.model.base import BaseModel, require_model
from bbstan.numerics.arrays import Floats
from bbstan.numerics.gaussian import Gaussian
from bbstan.runtime.seeds import resolve_seed
from bbstan.runtime.validation import (
    MAX_DRAWS,
    validate_choice,
    validate_integer,
    validate_real,
)

ALGORITHMS = {
    "batch-match": BatchMatch(),
    "advi": Advi(),
    "proximal": Proximal(),
    "natural": NaturalGradient(),
}
FAMILIES = ("full-rank", "mean-field")

_MAX_FULL_RANK_DIMS = 2000
"""In parameters. The time of a step is cubic in their number, and is several seconds at this size."""
_MAX_BATCH = 100_000


def variational(
    model: BaseModel,
    algorithm: str = "batch-match",
    draws: int = 4000,
    seed: int | None = None,
    *,
    family: str = "full-rank",
    inits: Inits | None = None,
    location: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    steps: int | None = None,
    max_steps: int | None = None,
    batch: int | None = None,
    step_size: float | None = None,
) -> VariationalDraws:
    """Fit a Gaussian to the posterior of the unconstrained parameters, and draw from it.

    The defaults find a start and stop when the fit has converged.

    Parameters
    ----------
    model : Model or FunctionModel
    algorithm : {"batch-match", "advi", "proximal", "natural"}
        Batch and match (Cai et al., 2024), ADVI (Kucukelbir et al., 2017), its proximal form (Domke, 2020), or
        natural-gradient descent (Lin et al., 2020).
    draws : int
    seed : int, optional
        By default one is drawn and reported.
    family : {"full-rank", "mean-field"}
        A mean-field fit has no correlations and no limit on size. It needs "advi" or "proximal".
    inits : mapping, list of mappings or function, optional
        Parameter values from which to look for the start. Use them to choose a mode.
    location, scale : array_like, optional
        The starting Gaussian itself, on the unconstrained scale. Each is one number or one for each coordinate,
        and `scale` may be a Cholesky factor.
    steps : int, optional
        Run the algorithm as published for exactly this many steps.
    max_steps : int, optional
        Stop after this many steps, converged or not.
    batch : int, optional
        Points per step.
    step_size : float, optional
        A fixed step size for "natural".

    Returns
    -------
    VariationalDraws
        The draws, with the Gaussian's `location` and `covariance`, the `trace`, and `sample` for more draws.

    Examples
    --------
    >>> model = bbstan.Model("examples/regression.stan", "examples/regression.csv")
    >>> bbstan.variational(model, seed=1).diagnostics["converged"]
    True
    """
    require_model(model)
    draws, seed = model.validate_draw_count(draws), resolve_seed(seed)
    rule = _select_algorithm(model, algorithm, family, step_size)
    if steps is not None:
        steps = validate_integer("steps", steps, 1, MAX_DRAWS)
    if max_steps is not None:
        max_steps = validate_integer("max_steps", max_steps, 1, MAX_DRAWS)
    if batch is not None:
        min_batch = 2 if isinstance(rule, BatchMatch) else 1
        batch = validate_integer("batch", batch, min_batch, min(_MAX_BATCH, MAX_DRAWS // model.dims))
    if steps and max_steps:
        raise ArgumentError("Give either steps or max_steps, not both.")
    mean_field, start = family == "mean-field", None
    if location is not None or scale is not None:
        if inits is not None:
            raise ArgumentError("Give either inits, or location and scale, not both.")
        start = _validate_start(model.dims, location, scale, mean_field)

    fit = fit_gaussian(
        model,
        seed,
        rule,
        mean_field=mean_field,
        inits=inits,
        start=start,
        steps=steps,
        max_steps=max_steps,
        batch_size=batch,
    )
    optional = {
        "inits": inits,
        "location": location,
        "scale": scale,
        "max_steps": max_steps,
        "step_size": step_size,
    }
    settings: dict[str, Any] = {"algorithm": algorithm, "family": family, "steps": steps}
    settings |= {name: value for name, value in optional.items() if value is not None}
    return _build_result(model, fit, draws, seed, settings)


def run_stoppable_variational(
    model: BaseModel, draws: int, seed: int, should_stop: StoppingRule | None
) -> VariationalDraws:
    """Run `variational` on its defaults. If the fit does not converge, its settings have the steps that it took."""
    settings: dict[str, Any] = {"algorithm": "batch-match", "family": "full-rank", "steps": None}
    rule = _select_algorithm(model, settings["algorithm"], settings["family"], None)
    fit = fit_gaussian(model, seed, rule, should_stop=should_stop)
    if not fit.converged:
        settings["max_steps"] = len(fit.elbos)
    return _build_result(model, fit, draws, seed, settings)


def _build_result(
    model: BaseModel, fit: GaussianFit, draws: int, seed: int, settings: Mapping[str, Any]
) -> VariationalDraws:
    settings = {**settings, "batch": fit.batch_size}
    return VariationalDraws(
        **build_result_fields("variational", model, fit.gaussian, draws, seed, settings, fit.modes),
        converged=fit.converged,
        change=fit.change,
        elbos=fit.elbos,
        rejections=fit.rejections,
    )


def _select_algorithm(model: BaseModel, name: str, family: str, step_size: float | None) -> Algorithm:
    algorithm = ALGORITHMS[validate_choice("algorithm", name, ALGORITHMS)]
    if validate_choice("family", family, FAMILIES) == "mean-field" and not algorithm.supports_mean_field:
        raise ArgumentError(f"{name} fits only the full-rank family. For mean-field, use advi or proximal.")
    if model.dims == 0:
        raise UnsupportedModelError(f"{model.name} has no parameters, so there is nothing to fit.")
    if family == "full-rank" and model.dims > _MAX_FULL_RANK_DIMS:
        raise LimitExceededError(
            f"{model.name} has {model.dims:,} parameters, and a full-rank fit takes at most {_MAX_FULL_RANK_DIMS:,}. "
            "Use the mean-field family with advi or proximal, or use sample."
        )
    if step_size is None:
        return algorithm
    if name != "natural":
        raise ArgumentError(f"{name} sets its own step size. Leave out step_size, or use natural.")
    return NaturalGradient(validate_real("step_size", step_size, 0, ends=False))


def _validate_array(name: str, value: ArrayLike, shapes: list[tuple[int, ...]], expected: str) -> Floats:
    try:
        array = np.array(value, dtype=float)
        if array.shape in shapes and np.isfinite(array).all():
            return array
    except (TypeError, ValueError):
        pass
    raise ArgumentError(f"{name} must be {expected}, all finite and on the unconstrained scale.")


def _validate_start(
    dims: int, location: ArrayLike | None, scale: ArrayLike | None, mean_field: bool
) -> Gaussian:
    expected = f"one number or {dims}"
    centre = _validate_array(
        "location", 0 if location is None else location, [(), (dims,)], expected
    ) + np.zeros(dims)
    shapes: list[tuple[int, ...]] = [(), (dims,)] if mean_field else [(), (dims,), (dims, dims)]
    root = _validate_array(
        "scale",
        1 if scale is None else scale,
        shapes,
        expected if mean_field else f"{expected}, or a square matrix",
    )
    if root.ndim < 2:
        root = root * np.ones(dims) if mean_field else root * np.eye(dims)
    start = Gaussian(centre, root)
    if (start.diagonal <= 0).any() or (not mean_field and np.triu(root, 1).any()):
        raise ArgumentError(
            "scale must be positive sds, or a Cholesky factor: lower triangular, with a positive diagonal."
        )
    return start
