"""The posterior of a hierarchy's hyperparameters, with all other parameters integrated out by Laplace's method."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bbstan.analysis.refusals import format_names
from bbstan.engines.protocol import Outputs
from bbstan.errors import ConvergenceError, UnsupportedModelError
from bbstan.model.base import BaseModel
from bbstan.model.hierarchy.hyperparameters import (
    MAX_HYPERPARAMETERS,
    build_laplace_marginal,
    find_local_scale_names,
    find_scale_names,
)
from bbstan.model.hierarchy.search import search_hierarchy
from bbstan.model.marginal.coordinates import PopulationBijector, locate_parameters
from bbstan.model.record import ModelRecord
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats, to_row_matrix
from bbstan.numerics.optimization import Mode, ModeSearch
from bbstan.numerics.transport.conditionals import ConditionalMap
from bbstan.numerics.transport.kernel import RunState
from bbstan.numerics.transport.marginal import Maximum
from bbstan.numerics.transport.proposal import run_importance_rounds
from bbstan.numerics.transport.regions import Partition
from bbstan.numerics.transport.search import polish_maximum, search_marginal
from bbstan.numerics.transport.tuning import run_pilot
from bbstan.runtime.seeds import create_random_stream


class _LaplaceSettings(NamedTuple):
    transition_count: int = 4
    """Of HMC, which correct a Gaussian draw of the latent parameters. Each is accepted at least 3 times in 4."""
    max_noise_variance: float = 1.5
    """Under the exact conditional, relative to Laplace's. A wider conditional is far from Gaussian."""
    max_batch_size: int = 200
    batch_entries: int = 4_000_000
    difference_step: float = 0.05
    """In marginal sds."""


_SETTINGS = _LaplaceSettings()
_LATENT_STREAM = 31


class LaplaceMarginalModel(BaseModel):
    """Serves crossed effects, splines and others that fall into no independent groups. It has no random state.

    Parameters
    ----------
    model : Model
    effects : collection of str
    starts : ndarray, optional
        Points of `model` from which to search for the mode.

    Raises
    ------
    ConvergenceError, LimitExceededError or UnsupportedModelError
        If Laplace's method does not suit the effects. The message is a sentence that gives the cause.
    """

    @np.errstate(all="ignore")
    def __init__(self, model: Model, effects: Collection[str], starts: Floats | None = None) -> None:
        self.joint, self.effects = model, tuple(effects)
        self.name, self.engine, self.data = model.name, model.engine, model.data
        fast_model, coordinates = model.select_fastest_engine(), locate_parameters(model)
        if not fast_model.capabilities.in_process:
            raise UnsupportedModelError("It needs the embedded engine, which cannot run this program.")
        marginal = build_laplace_marginal(fast_model, effects)
        if marginal is None:
            raise UnsupportedModelError(
                f"It takes between 1 and {MAX_HYPERPARAMETERS} scales and correlations."
            )
        self.latent_names = [
            name
            for name, indices in coordinates.items()
            if not np.isin(indices, marginal.hyperparameters).all()
        ]
        scale_names = find_scale_names(model, effects) | find_local_scale_names(model, effects)
        if scale_names := scale_names.intersection(self.latent_names):
            raise UnsupportedModelError(f"The effects are multiplied by {format_names(sorted(scale_names))}.")
        self.bijector = PopulationBijector(model, self.latent_names)

        rng = np.random.default_rng(0)
        marginal, (maximum, *other_maxima) = (
            search_hierarchy(fast_model, marginal)
            if starts is None
            else search_marginal(marginal, rng, starts)
        )
        marginal, maximum, self._tuning = run_pilot(*polish_maximum(marginal, maximum), rng)
        if np.var(self._tuning.noise - self._tuning.center) > _SETTINGS.max_noise_variance:
            raise ConvergenceError("Given their scales, the effects are too far from Gaussian.")
        if marginal.tilt:
            marginal, maximum = polish_maximum(marginal, maximum)
        self.mode_search = ModeSearch([_to_mode(item) for item in (maximum, *other_maxima)], 1)
        base, training = run_importance_rounds(marginal, Partition(marginal, [maximum]).regions[0], rng)
        self._conditional_map = ConditionalMap(marginal, base, training, marginal.product_cost, rng)
        batch_size = _SETTINGS.batch_entries // marginal.hessian.layout.entry_count
        self._batch_size = min(max(batch_size, 1), _SETTINGS.max_batch_size)

    @property
    def description(self) -> str:
        """What was integrated out and by which method, for a summary."""
        return f"Integrated out {', '.join(self.latent_names)} by Laplace's method."

    @np.errstate(all="ignore")
    def log_density(self, points: ArrayLike, jacobian: bool = True) -> Any:
        rows = to_row_matrix(points, self.dims)
        batches = np.split(rows, range(self._batch_size, len(rows), self._batch_size))
        values = np.concatenate(
            [self._conditional_map.evaluate_points(batch).log_marginals for batch in batches]
        )
        values = values if jacobian else values - self.bijector.log_jacobian(rows)
        return values if np.ndim(points) == 2 else float(values[0])

    def log_density_gradient(self, points: ArrayLike, jacobian: bool = True) -> tuple[Any, Floats]:
        """The gradient is by central differences."""
        rows, steps = (
            to_row_matrix(points, self.dims),
            _SETTINGS.difference_step * self.mode_search.modes[0].sds,
        )
        differences = [
            self.log_density(rows + offset, jacobian) - self.log_density(rows - offset, jacobian)
            for offset in np.diag(steps)
        ]
        gradients = np.transpose(differences) / (2 * steps)
        return self.log_density(points, jacobian), gradients if np.ndim(points) == 2 else gradients[0]

    def explain_rejection(self, point: Floats) -> str:
        return "the effects have no conditional mode"

    @np.errstate(all="ignore")
    def compute_outputs(self, points: Floats, seed: int) -> Outputs:
        """Return all of the program's columns, with the latent parameters drawn given each point."""
        tuning, marginal = self._tuning, self._conditional_map.marginal
        joint_points = np.empty((len(points), self.joint.dims))
        for start in range(0, len(points), self._batch_size):
            # Every batch has one size and its own stream, so that a draw does not depend on the number of draws.
            rows, rng = (
                points[start : start + self._batch_size],
                create_random_stream(seed, _LATENT_STREAM, start),
            )
            conditionals = self._conditional_map.evaluate_points(
                np.resize(rows, (self._batch_size, self.dims))
            )
            noise = tuning.center + rng.standard_normal(conditionals.modes.shape)
            state = RunState(marginal, conditionals, noise, np.zeros(len(noise)))
            for index in range(0 if tuning.is_gaussian else _SETTINGS.transition_count):
                state.update_noise(tuning.center, tuning.step_count, rng, is_settling=not index)
            joint_points[start : start + len(rows)] = state.points[: len(rows)]
        return self.joint.compute_outputs(joint_points, seed)

    def get_versions(self) -> dict[str, str]:
        return self.joint.get_versions()

    def to_record(self) -> ModelRecord:
        return self.joint.to_record()


def _to_mode(maximum: Maximum) -> Mode:
    gaussian = maximum.gaussian
    return Mode(gaussian.location, maximum.log_mass - np.log(gaussian.diagonal).sum(), gaussian.scale)
