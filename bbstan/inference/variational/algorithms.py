"""The update rules: batch and match, ADVI, proximal ADVI and natural-gradient descent.

Each moves a Gaussian `q` towards the posterior, given the posterior's gradients at draws of `q`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.gaussian import TINY, Gaussian, compute_cholesky_from_root


class _StepSizeSettings(NamedTuple):
    last_annealed_step: int = 8
    """Batch and match stops decreasing lambda here when its steps are averaged, so that its fixed point stays put."""
    published_radius: float = 1e-6
    """DoWG's first step, relative to the norm of the start."""
    refining_radius: float = 0.05
    """In sds. DoWG's first step from a start that is known to be close."""
    max_refining_step: float = 0.5
    """In whitened coordinates the curvature is about 1, so a longer DoWG step can only overshoot."""
    min_scale: float = 1e-5
    """ADVI's published floor for a diagonal element of the scale."""
    natural_inverse_step: float = 3.0
    natural_decay_steps: float = 10.0
    """The natural step size is 1 / natural_inverse_step. Without averaging, the noise must decay, so the inverse
    grows by 1 in every natural_decay_steps steps."""


_SETTINGS = _StepSizeSettings()


@dataclass(frozen=True)
class State:
    """The state that an algorithm carries between steps."""

    gaussian: Gaussian
    refining: bool
    """True in a round of the default procedure, which is whitened, starts near the optimum and is averaged. False in a
    run of fixed length, which follows the published schedule."""


class Algorithm(ABC):
    default_batch_size: ClassVar[int]
    """Points per step, in a run of fixed length."""
    first_round_steps: ClassVar[int]
    supports_mean_field: ClassVar[bool] = False

    def create_state(self, start: Gaussian, refining: bool) -> State:
        return State(start, refining)

    @abstractmethod
    def update_state(self, state: Any, noise: Floats, gradients: Floats, step_number: int) -> State:
        """Take one step. `gradients` are at the points that `noise` maps to, and `step_number` counts from 1."""

    def select_output(self, state: State, average: Gaussian) -> Gaussian:
        """Return the fit, given the last state and the running average of the iterates."""
        return average if state.refining else state.gaussian


class BatchMatch(Algorithm):
    """Batch and match (Cai et al., 2024). Each step solves a quadratic matrix equation for the new covariance."""

    default_batch_size, first_round_steps = 32, 3

    def update_state(self, state: State, noise: Floats, gradients: Floats, step_number: int) -> State:
        # The paper's lambda: the weight of the batch relative to the current Gaussian.
        weight = noise.size / (
            min(step_number, _SETTINGS.last_annealed_step) if state.refining else step_number
        )
        # The rule is affine equivariant, so work where q is standard and the matrices are well conditioned.
        q = state.gaussian
        mean_score, score_moment = _compute_moments(q.whiten_gradients(gradients), weight)
        mean_noise, noise_moment = _compute_moments(noise, weight)
        factor = np.linalg.cholesky(np.eye(len(noise_moment)) + noise_moment)
        eigenvalues, eigenvectors = np.linalg.eigh(factor.T @ score_moment @ factor)
        root = factor @ eigenvectors * np.sqrt(2 / (1 + np.sqrt(1 + 4 * np.abs(eigenvalues))))
        shift = weight / (1 + weight) * (root @ (mean_score @ root) + mean_noise)
        return replace(state, gaussian=q.compose_with(Gaussian(shift, compute_cholesky_from_root(root))))


def _compute_moments(rows: Floats, weight: float) -> tuple[Floats, Floats]:
    """Return the mean and a weighted second moment: the paper's U for scores, and V less the covariance for points."""
    mean = rows.sum(axis=0) / len(rows)
    centred = rows - mean
    scatter = weight / (len(rows) - 1) * (centred.T @ centred)
    return mean, scatter + weight / (1 + weight) * mean * mean[:, None]


@dataclass(frozen=True)
class NaturalGradient(Algorithm):
    """Natural-gradient descent in the form that keeps the precision positive definite (Lin et al., 2020).

    Each step moves the precision towards minus the expected Hessian, which Stein's lemma estimates from gradients.
    """

    step_size: float | None = None
    default_batch_size, first_round_steps = 32, 8

    def update_state(self, state: State, noise: Floats, gradients: Floats, step_number: int) -> State:
        # The rule is affine equivariant, so work where q is standard.
        q = state.gaussian
        scores = q.whiten_gradients(gradients)
        hessian = noise.T @ scores / len(noise)
        excess, axes = np.linalg.eigh(np.eye(len(hessian)) + (hessian + hessian.T) / 2)
        size = self.step_size
        if size is None:
            decay = 0 if state.refining else step_number / _SETTINGS.natural_decay_steps
            # Beyond 1 / |excess| the rule's quadratic term dominates, and the precision overshoots.
            size = 1 / max(_SETTINGS.natural_inverse_step + decay, np.abs(excess).max())
        root = axes / np.sqrt(1 - size * excess + (size * excess) ** 2 / 2)
        shift = size * root @ (scores.mean(axis=0) @ root)
        return replace(state, gaussian=q.compose_with(Gaussian(shift, compute_cholesky_from_root(root))))


@dataclass(frozen=True)
class DowgState(State):
    """The state of the parameter-free step size DoWG (Khaled et al., 2023)."""

    start: Gaussian
    radius: float
    """The largest distance from the start so far."""
    weighted_squares: float
    """The sum over steps of the squared radius times the squared gradient norm."""

    @property
    def step_size(self) -> float:
        size = float(self.radius**2 / np.sqrt(self.weighted_squares))
        return min(size, _SETTINGS.max_refining_step) if self.refining else size

    def add_gradient(self, location_gradient: Floats, scale_gradient: Floats) -> "DowgState":
        q, start = self.gaussian, self.start
        radius = max(self.radius, np.sqrt(_sum_squares(q.location - start.location, q.scale - start.scale)))
        weighted_squares = self.weighted_squares + radius**2 * _sum_squares(location_gradient, scale_gradient)
        return replace(self, radius=radius, weighted_squares=weighted_squares)


def _sum_squares(location: Floats, scale: Floats) -> float:
    return float(location @ location + np.vdot(scale, scale))


def _get_diagonal_indices(q: Gaussian) -> tuple[Ints, ...]:
    return np.diag_indices(len(q.location), q.scale.ndim)


def _estimate_elbo_gradient(q: Gaussian, noise: Floats, gradients: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the gradient in the location, and that in the scale without and with the entropy term."""
    products = (gradients * noise).sum(axis=0) if q.mean_field else np.tril(gradients.T @ noise)
    without_entropy = products / len(noise)
    with_entropy = without_entropy.copy()
    with_entropy[_get_diagonal_indices(q)] += 1 / q.diagonal
    return gradients.sum(axis=0) / len(noise), without_entropy, with_entropy


class _GradientDescent(Algorithm):
    default_batch_size, first_round_steps, supports_mean_field = 1, 24, True

    def create_state(self, start: Gaussian, refining: bool) -> DowgState:
        published_radius = _SETTINGS.published_radius * (
            1 + np.sqrt(_sum_squares(start.location, start.scale))
        )
        radius = _SETTINGS.refining_radius if refining else published_radius
        return DowgState(start, refining, start=start, radius=radius, weighted_squares=TINY)

    def select_output(self, state: State, average: Gaussian) -> Gaussian:
        """Return the average, since a single iterate is noisy."""
        return average


class Advi(_GradientDescent):
    """ADVI (Kucukelbir et al., 2017). Each step follows the gradient of the whole ELBO."""

    def update_state(self, state: DowgState, noise: Floats, gradients: Floats, step_number: int) -> DowgState:
        q, diagonal = state.gaussian, _get_diagonal_indices(state.gaussian)
        location_gradient, _, scale_gradient = _estimate_elbo_gradient(q, noise, gradients)
        state = state.add_gradient(location_gradient, scale_gradient)
        scale = q.scale + state.step_size * scale_gradient
        # At the floor the entropy's gradient is so large that every later step would be tiny, so at most halve.
        scale[diagonal] = np.maximum(scale[diagonal], np.maximum(q.diagonal / 2, _SETTINGS.min_scale))
        return replace(state, gaussian=Gaussian(q.location + state.step_size * location_gradient, scale))


class Proximal(_GradientDescent):
    """Proximal ADVI (Domke, 2020): a gradient step on the expected log density, then an exact step on the entropy."""

    def update_state(self, state: DowgState, noise: Floats, gradients: Floats, step_number: int) -> DowgState:
        q, diagonal = state.gaussian, _get_diagonal_indices(state.gaussian)
        location_gradient, scale_gradient, with_entropy = _estimate_elbo_gradient(q, noise, gradients)
        # Without the entropy the gradient does not vanish at the optimum, which would keep the steps there tiny.
        state = state.add_gradient(location_gradient, with_entropy if state.refining else scale_gradient)
        scale = q.scale + state.step_size * scale_gradient
        scale[diagonal] = (scale[diagonal] + np.sqrt(scale[diagonal] ** 2 + 4 * state.step_size)) / 2
        return replace(state, gaussian=Gaussian(q.location + state.step_size * location_gradient, scale))
