"""A local maximum with its Laplace approximation, and its confirmation by a finite-difference Hessian."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Bools, Floats
from bbstan.numerics.gaussian import Gaussian, compute_cholesky_from_root, compute_whitener
from bbstan.numerics.optimization.diagnosis import detect_unbounded_density, diagnose_failure
from bbstan.numerics.optimization.maximize import maximize_target
from bbstan.numerics.rowwise import compute_row_dots, compute_row_norms, multiply_rows
from bbstan.numerics.target import SOLVER_NOISE, Target

MAX_CHEAP_HESSIAN_DIMS = 200
"""With more parameters, a Hessian is so costly that it is computed only where no cheaper test will do."""
MAX_CHEAP_NOISY_HESSIAN_DIMS = 40
"""The same for a density with noise, which is an integral that takes tens of gradients."""


class CurvatureSettings(NamedTuple):
    difference_step: float = 1e-3
    """In sds, for derivatives of the gradient."""
    max_central_dims: int = 400
    """Above this the Hessian dominates the cost, and one-sided differences halve it."""
    columns_per_batch: int = 500
    """Bounds the memory of one gradient call."""
    zero_curvature: float = 1e-200
    placeholder_curvature: float = 1e-6
    """An axis with no curvature is treated as having this much, which widens it 1,000 times per round."""
    min_cholesky_pivot: float = 1e-4
    min_eigenvalue: float = 1e-8
    """Of the equilibrated curvature. Finite differences do not resolve smaller values."""
    power_iterations: int = 12
    power_tolerance: float = 1e-9
    """Power iteration stops at a mismatch this small, which is rounding error."""


class ModeSettings(NamedTuple):
    duplicate_distance: float = 0.1
    """In sds. Optima that are closer than this are the same mode."""
    negligible_mass: float = 0.005
    """The total share of the Laplace mass that `select_modes_with_mass` may omit."""
    min_relative_sd: float = 1e-13
    """A conditional sd relative to its coordinate. A smaller sd spans only a few hundred floating-point numbers."""
    max_sd_ratio: float = 1e7
    """A marginal sd over its conditional sd. Beyond this, double precision cannot distinguish a ridge from flat."""
    max_relative_sd: float = 1e15
    """A marginal sd relative to its coordinate, for an axis with no curvature at all."""
    initial_sd: float = 0.1
    """On the unconstrained scale, where no curvature is known."""
    max_rounds: int = 14
    """Of measuring the Hessian and maximising. It is halved above `max_central_dims`."""
    tolerance: float = 1e-6
    """In sds, for each round's maximisation."""
    steps_per_round: int = 150
    nonfinite_shrinkage: float = 30.0
    """Divides the scale when a finite difference leaves the support."""
    max_scale_change: float = 0.1
    max_shift: float = 0.01
    """A mode is stable when a round changes its whitened scale, and moves it in sds, by less than these."""
    max_mismatch: float = 0.03
    """The alternative test of stability for many parameters: see `estimate_curvature_mismatch`."""
    probe_distance: float = 0.1
    min_decrease_ratio: float = 0.3
    """At probe_distance sds from a mode, the log density must fall by this fraction of the quadratic prediction."""
    probe_axis_count: int = 16
    """With many parameters, only this many of the widest axes are probed."""
    progress_rounds: int = 5
    """The number of rounds that must finish before progress is tested."""
    stalled_increase: float = 1e-4
    """In log density over three rounds. With less, an unconverged run is abandoned."""
    ongoing_increase: float = 1e-3
    """In log density over four rounds. With more, a failure is reported as unfinished and not as a flat ridge."""
    max_nonsmooth_dims: int = 500
    max_nonsmooth_magnitude: float = 30.0
    """A log or logit beyond this is in a singularity of the density, not at a nonsmooth maximum."""
    nonsmooth_rounds: int = 12
    """Of rewhitening with differences over a whole sd. Each corrects about half of the error in the log scale."""
    rewhitening_shrinkage: float = 10.0
    """Divides the scale in `rewhiten` when a finite difference leaves the support."""


CURVATURE, MODE = CurvatureSettings(), ModeSettings()


@dataclass(frozen=True)
class Mode:
    point: Floats
    log_density: float
    scale: Floats
    """`scale @ scale.T` is the inverse of minus the Hessian. It need not be triangular."""

    @cached_property
    def whitener(self) -> Floats:
        """The inverse of `scale`."""
        return compute_whitener(self.scale)

    @cached_property
    def sds(self) -> Floats:
        return compute_row_norms(self.scale)

    @cached_property
    def log_mass(self) -> float:
        """Laplace's estimate of the log mass, up to a constant that all modes share."""
        return self.log_density + float(np.linalg.slogdet(self.scale)[1])

    @property
    def is_resolvable(self) -> bool:
        """Whether the mode is wider than rounding error. In a funnel, rounding alone creates maxima."""
        try:
            conditional_sds = 1 / compute_row_norms(self.whitener.T)
        except np.linalg.LinAlgError:
            return False
        return bool((conditional_sds > MODE.min_relative_sd * np.abs(self.point)).all())

    def compute_distances(self, points: Floats) -> Floats:
        """Return the Mahalanobis distance from the mode to each point, in sds."""
        return compute_row_norms(multiply_rows(points - self.point, self.whitener.T))

    def match_points(self, points: Floats) -> Bools:
        """Return a mask of the points that are duplicates of this mode."""
        return self.compute_distances(points) < MODE.duplicate_distance

    def is_new(self, known: Iterable["Mode"]) -> bool:
        """Return True unless this duplicates a mode in `known`. The match must be mutual, since widths can differ."""
        return not any(
            mode.match_points(self.point[None])[0] and self.match_points(mode.point[None])[0]
            for mode in known
        )


def has_cheap_hessian(target: Target) -> bool:
    return target.bijector.dims <= (
        MAX_CHEAP_NOISY_HESSIAN_DIMS if target.is_integral else MAX_CHEAP_HESSIAN_DIMS
    )


def uses_central_differences(dims: int, noise: float) -> bool:
    """Return False if derivatives in `dims` directions dominate the cost, which one-sided differences then halve."""
    return dims <= (MAX_CHEAP_NOISY_HESSIAN_DIMS if noise > SOLVER_NOISE else CURVATURE.max_central_dims)


def build_laplace_gaussian(mode: Mode) -> Gaussian:
    """Return the Laplace approximation at a mode."""
    return Gaussian(mode.point, compute_cholesky_from_root(mode.scale))


def compute_laplace_shares(modes: Sequence[Mode]) -> Floats:
    """Return Laplace's estimate of each mode's share of the mass."""
    log_masses = np.array([mode.log_mass for mode in modes])
    return np.exp(log_masses - np.logaddexp.reduce(log_masses))


def select_modes_with_mass(modes: Sequence[Mode]) -> list[Mode]:
    """Return the modes in order of decreasing Laplace mass, without a tail whose total mass is negligible."""
    ordered = sorted(modes, key=lambda mode: -mode.log_mass)
    tail_masses = np.cumsum(compute_laplace_shares(ordered)[::-1])[::-1]
    return [mode for mode, mass in zip(ordered, tail_masses, strict=True) if mass > MODE.negligible_mass]


def compute_curvature(target: Target, point: Floats, scale: Floats, step: float | None = None) -> Floats:
    """Return minus the Hessian in the basis of the columns of `scale`, by finite differences of the gradient."""
    blocks, dims = [], scale.shape[1]
    is_central = uses_central_differences(dims, target.noise)
    step = step or max(CURVATURE.difference_step, target.min_difference_step)
    for steps in np.array_split(step * scale.T, 1 + dims // CURVATURE.columns_per_batch):
        backward, span = (point - steps, 2) if is_central else (point[None], 1)
        gradients = target.log_density(np.concatenate([backward, point + steps]))[1]
        blocks.append((gradients[: len(backward)] - gradients[len(backward) :]) @ scale)
    differences = np.concatenate(blocks)
    return (differences + differences.T) / (2 * span * step)


def _invert_triangular(lower: Floats) -> Floats:
    if len(lower) <= MAX_CHEAP_HESSIAN_DIMS:
        return np.asarray(np.linalg.inv(lower), dtype=float)
    from scipy.linalg.lapack import dtrtri  # Six times faster, which repays the import only at this size.

    return np.asarray(dtrtri(lower, lower=1)[0])


def _compute_whitening(curvature: Floats) -> tuple[Floats, bool]:
    """Return a basis in which `curvature` is diagonal with entries of 1 or -1, and whether it is positive definite."""
    diagonal = np.abs(np.diag(curvature))
    is_zero = diagonal <= CURVATURE.zero_curvature
    units: Floats = 1 / np.sqrt(np.where(is_zero, CURVATURE.placeholder_curvature, diagonal))
    equilibrated = curvature * units * units[:, None]
    with suppress(np.linalg.LinAlgError):
        root = np.asarray(np.linalg.cholesky(equilibrated), dtype=float)
        if np.diag(root).min() > CURVATURE.min_cholesky_pivot:
            return units[:, None] * _invert_triangular(root).T, True
    eigenvalues, eigenvectors = np.linalg.eigh(equilibrated)
    # An eigenvector that lies mostly along zero-curvature axes has already been widened by `units`.
    floor = np.where(np.abs(eigenvectors[is_zero]).sum(axis=0) > 1 / 2, 1, CURVATURE.min_eigenvalue)
    return units[:, None] * eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), floor)), False


def rewhiten_scale(target: Target, point: Floats, scale: Floats, rounds: int, step: float) -> Floats:
    """Measure the curvature in the basis `scale` and whiten `scale` by it, `rounds` times.

    `step` is the finite difference, in sds.
    """
    for _ in range(rounds):
        curvature = compute_curvature(target, point, scale, step)
        if np.isfinite(curvature).all():
            scale = scale @ _compute_whitening(curvature)[0]
        else:
            scale = scale / MODE.rewhitening_shrinkage
    return scale


def estimate_curvature_mismatch(target: Target, point: Floats, scale: Floats) -> float:
    """Estimate the spectral norm of the whitened curvature minus the identity, by power iteration.

    This costs a few gradients, where the curvature itself costs one or two per parameter.
    """
    direction, mismatch = np.random.default_rng(0).normal(size=scale.shape[1]), 0.0
    gradient, step = target.log_density(point[None])[1][0], CURVATURE.difference_step
    for _ in range(CURVATURE.power_iterations):
        direction /= np.linalg.norm(direction)
        shifted_gradient = target.log_density((point + step * (scale @ direction))[None])[1][0]
        direction = (gradient - shifted_gradient) @ scale / step - direction
        mismatch = float(np.linalg.norm(direction))
        if not mismatch > CURVATURE.power_tolerance:
            break
    return mismatch


def _is_strict_maximum(target: Target, mode: Mode) -> bool:
    """Return True if the density decreases on both sides of the widest axes, roughly as the curvature predicts."""
    axes = np.argsort(-compute_row_norms(mode.scale.T))
    if not has_cheap_hessian(target):
        axes = axes[: MODE.probe_axis_count]
    steps = MODE.probe_distance * mode.scale.T[axes]
    steps = np.concatenate([-steps, steps])
    log_densities, gradients = target.log_density(mode.point + steps)
    # An integral's rule is selected for its gradient, and the error of its value can exceed so small a decrease.
    decreases = (
        -compute_row_dots(gradients, steps) / 2 if target.is_integral else mode.log_density - log_densities
    )
    ratios = decreases / (MODE.probe_distance**2 / 2)
    return bool(ratios.min() > 0 and ratios.reshape(2, -1).mean(axis=0).min() > MODE.min_decrease_ratio)


def _is_stable(target: Target, mode: Mode, previous_point: Floats, whitening: Floats) -> bool:
    """Return True if the last round, which applied `whitening`, left the mode and its scale nearly unchanged."""
    dims = len(mode.point)
    has_same_scale = np.abs(whitening - np.eye(dims)).max() < MODE.max_scale_change
    if has_same_scale and mode.compute_distances(previous_point[None])[0] < MODE.max_shift:
        return True
    return (
        not has_cheap_hessian(target)
        and estimate_curvature_mismatch(target, mode.point, mode.scale) < MODE.max_mismatch
    )


def _compute_damping(target: Target, point: Floats, scale: Floats) -> Floats:
    """Return extra curvature that limits the Newton step in a bounded coordinate to about 1. It is 0 at a mode.

    Near its bound the density is almost linear in the coordinate, which would otherwise look like a flat ridge.
    """
    bounded = target.bijector.nonlinear_mask
    slopes = np.abs(target.log_density(point[None])[1][0, bounded])
    return (scale[bounded].T * slopes) @ scale[bounded]


@np.errstate(all="ignore")
def refine_mode(
    target: Target,
    start: Floats,
    scale: Floats | None = None,
    is_excluded: Callable[[Floats], Bools] | None = None,
) -> Mode:
    """Alternate BFGS and rewhitening until the whitened Hessian is near minus the identity.

    Differencing in the Hessian's own whitened basis handles condition numbers of 1e11.

    Parameters
    ----------
    target
        The density.
    start
        An unconstrained point near a maximum.
    scale
        An initial estimate of a square root of the inverse curvature.
    is_excluded
        Maps points to a mask of those that the caller would not accept. The search fails as soon as it reaches one.

    Returns
    -------
    Mode

    Raises
    ------
    NoMode
        If there is no strict, smooth maximum. The subclass and the message give the cause.
    """
    point, dims = start, len(start)
    scale = MODE.initial_sd * np.eye(dims) if scale is None else scale
    max_sds, history = None, []
    for _ in range(MODE.max_rounds if dims <= CURVATURE.max_central_dims else MODE.max_rounds // 2):
        curvature = compute_curvature(target, point, scale) + _compute_damping(target, point, scale)
        if not np.isfinite(curvature).all():
            scale = scale / MODE.nonfinite_shrinkage
            continue
        if max_sds is None:
            conditional_sds = compute_row_norms(scale) / np.sqrt(np.abs(np.diag(curvature)))
            max_sds = np.minimum(
                MODE.max_sd_ratio * conditional_sds, MODE.max_relative_sd * (1 + np.abs(start))
            )
        whitening, is_concave = _compute_whitening(curvature)
        scale = scale @ whitening
        if (compute_row_norms(scale) > max_sds).any():
            break
        result = maximize_target(
            target,
            point[None],
            MODE.tolerance,
            scale=scale,
            max_steps=MODE.steps_per_round,
            should_stop=(lambda points, _gradients: is_excluded(points)) if is_excluded else None,
        )
        if is_excluded and is_excluded(result.points)[0]:
            raise diagnose_failure(target, start, result.points[0], scale, is_still_increasing=True)
        mode, converged = Mode(result.points[0], float(result.log_densities[0]), scale), result.converged[0]
        if is_concave and converged and _is_stable(target, mode, point, whitening):
            if mode.is_resolvable and _is_strict_maximum(target, mode):
                return mode
            break
        point = mode.point
        history.append(mode.log_density)
        stalled = len(history) >= MODE.progress_rounds and history[-1] - history[-4] < MODE.stalled_increase
        if (stalled and not converged) or (
            detect_unbounded_density(target, point) and not mode.is_resolvable
        ):
            break
    is_increasing = len(history) >= MODE.progress_rounds and history[-1] - history[-5] > MODE.ongoing_increase
    raise diagnose_failure(target, start, point, scale, is_increasing)


@np.errstate(all="ignore")
def approximate_nonsmooth_mode(target: Target, candidates: Floats) -> Mode | None:
    """Return the highest candidate with its curvature averaged over one sd, which smooths over gradient jumps.

    The point is not confirmed as a maximum. Returns None if some direction has no such curvature.
    """
    log_densities = target.log_density(candidates)[0]
    point, dims = candidates[log_densities.argmax()], candidates.shape[1]
    magnitude = np.abs(point[target.bijector.nonlinear_mask]).max(initial=0)
    if dims > MODE.max_nonsmooth_dims or magnitude > MODE.max_nonsmooth_magnitude:
        return None
    scale = rewhiten_scale(target, point, MODE.initial_sd * np.eye(dims), MODE.nonsmooth_rounds, step=1.0)
    return Mode(point, float(log_densities.max()), scale) if np.isfinite(scale).all() else None
