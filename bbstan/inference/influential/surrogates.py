"""Cheap predictions of a quantity's posterior mean and variance when units are removed or restored.

Each surrogate is anchored at MCMC draws, which it reproduces, and predicts only the change from them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from bbstan.inference.influential.goals import Posterior
from bbstan.inference.influential.thresholds import THRESHOLDS
from bbstan.inference.influential.units import RemovableUnits
from bbstan.inference.jackknife.influence import Covariances, split_indices
from bbstan.model.marginal.model import MarginalModel
from bbstan.model.weighted.density import WeightsAsData
from bbstan.model.weighted.model import WeightedModel
from bbstan.numerics.arrays import Bools, Floats
from bbstan.numerics.optimization import Mode, NoModeError, refine_mode
from bbstan.numerics.optimization.maximize import maximize_target
from bbstan.numerics.optimization.mode import compute_curvature


@dataclass(frozen=True, eq=False)
class Prediction:
    removed: Bools
    mean: float
    variance: float
    mode: Mode | None = None
    """That of the weighted density, if the surrogate optimises it."""


class Slopes(NamedTuple):
    """The derivatives of a `Prediction` in each unit's weight."""

    means: Floats
    log_variances: Floats
    leverages: Floats
    """Each unit's information at weight 1, as a share of the posterior's."""


class Surrogate(Protocol):
    @property
    def anchor(self) -> Prediction: ...

    def predict_moments(self, removed: Bools, start: Prediction) -> Prediction | None:
        """Return the prediction without the units in `removed`, or None if it fails. `start` is a nearby one."""

    def compute_slopes(self, prediction: Prediction) -> Slopes: ...


def get_weighted_points(weighted: WeightedModel, posterior: Posterior) -> Floats:
    """Return the draws of the parameters that `weighted` has, which excludes effects that are integrated out."""
    model = weighted.model
    return (
        model.extract_population_points(posterior.points)
        if isinstance(model, MarginalModel)
        else posterior.points
    )


def regress_quantity(points: Floats, values: Floats) -> tuple[Floats, Floats]:
    """Return the slopes of `values` on `points`, and a square root of the covariance of `points`."""
    basis, triangle = np.linalg.qr(points - points.mean(axis=0))
    slopes = np.linalg.lstsq(triangle, basis.T @ (values - values.mean()), rcond=None)[0]
    return slopes, triangle.T / np.sqrt(len(points))


def create_surrogate(
    weighted: WeightedModel, units: RemovableUnits, posterior: Posterior, has_free_effects: bool
) -> Surrogate:
    """Return a `LaplaceSurrogate` where the density has a usable mode and is cheap to call, else a quadratic one."""
    points, values = get_weighted_points(weighted, posterior), posterior.values.ravel()
    is_cheap = not isinstance(weighted.density, WeightsAsData)
    if (
        is_cheap
        and not has_free_effects
        and points.shape[1] <= min(THRESHOLDS.max_laplace_dims, len(points) // 4)
    ):
        slopes, scale = regress_quantity(points, values)
        mode = _find_mode(weighted, units.to_weights(posterior.removed), points.mean(axis=0), scale)
        if mode and (explained_sd := np.linalg.norm(slopes @ scale)):
            sd_ratio = np.linalg.norm(slopes @ mode.scale) / explained_sd
            if 1 / THRESHOLDS.max_sd_mismatch < sd_ratio < THRESHOLDS.max_sd_mismatch:
                anchor = Prediction(posterior.removed, values.mean(), values.var(), mode)
                return LaplaceSurrogate(weighted, units, anchor, slopes)
    return QuadraticSurrogate(weighted, units, posterior)


@np.errstate(all="ignore")
def _find_mode(weighted: WeightedModel, weights: Floats, start: Floats, scale: Floats) -> Mode | None:
    """Return the mode near `start`, or None if there is none. `scale` is a square root of the covariance there."""
    target = weighted.create_target(weights)
    result = maximize_target(target, start[None], THRESHOLDS.mode_tolerance, scale=scale, origin=start)
    curvature = compute_curvature(target, result.points[0], scale)
    if not (result.converged[0] and np.isfinite(curvature).all()):
        return None
    eigenvalues, vectors = np.linalg.eigh(curvature)
    if eigenvalues[0] > THRESHOLDS.min_curvature:
        return Mode(result.points[0], result.log_densities[0], scale @ vectors / np.sqrt(eigenvalues))
    try:
        return refine_mode(target, start, scale)
    except NoModeError:
        return None


def _differentiate_log_likelihood(
    weighted: WeightedModel, point: Floats, directions: Floats, slope_count: int
) -> tuple[Floats, Floats, Floats]:
    """Return each weight's slopes along the first `slope_count` rows of `directions`, and its information along the
    first row and summed over all rows. A difference that leaves the support counts as 0."""
    step, center = THRESHOLDS.difference_step, weighted.compute_log_likelihood(point[None])[0]
    slopes, first_information, total_information = [], [], np.zeros(weighted.count)
    for chunk in split_indices(len(directions), 2 * weighted.count):
        steps = step * directions[chunk]
        with np.errstate(invalid="ignore"):
            differences = weighted.compute_log_likelihood(np.vstack([point + steps, point - steps])) - center
        differences[~np.isfinite(differences)] = 0
        forward, backward = np.split(differences, 2)
        information = -(forward + backward) / step**2
        slopes += list((forward - backward)[chunk < slope_count] / (2 * step))
        first_information += list(information[chunk == 0])
        total_information += information.sum(axis=0)
    return np.array(slopes), first_information[0], total_information


@dataclass(frozen=True, eq=False)
class LaplaceSurrogate:
    """Optimises the weighted density again, and moves the anchor's moments as Laplace's approximation moves.

    So a unit's effect is measured where the posterior now is, which reveals outliers that others masked.
    """

    weighted: WeightedModel
    units: RemovableUnits
    anchor: Prediction
    gradient: Floats
    """The regression of the quantity on the unconstrained parameters."""

    def predict_moments(self, removed: Bools, start: Prediction) -> Prediction | None:
        anchor = self.anchor
        assert start.mode and anchor.mode
        mode = _find_mode(self.weighted, self.units.to_weights(removed), start.mode.point, start.mode.scale)
        if mode is None:
            return None
        sd_ratio = np.linalg.norm(self.gradient @ mode.scale) / np.linalg.norm(
            self.gradient @ anchor.mode.scale
        )
        mean = anchor.mean + self.gradient @ (mode.point - anchor.mode.point)
        return Prediction(removed, float(mean), float(anchor.variance * sd_ratio**2), mode)

    def compute_slopes(self, prediction: Prediction) -> Slopes:
        return self._anchor_slopes if prediction is self.anchor else self._differentiate_mode(prediction)

    @cached_property
    def _anchor_slopes(self) -> Slopes:
        return self._differentiate_mode(self.anchor)

    def _differentiate_mode(self, prediction: Prediction) -> Slopes:
        mode = prediction.mode
        assert mode
        step, target = (
            THRESHOLDS.difference_step,
            self.weighted.create_target(self.units.to_weights(prediction.removed)),
        )
        whitened = self.gradient @ mode.scale
        sd = np.linalg.norm(whitened)
        # The third derivative gives the change of the log variance as the mode moves, for instance through a scale.
        offsets = np.outer([-step, 0, step], mode.scale @ whitened / sd)
        gradients = target.log_density(mode.point + offsets)[1] @ mode.scale
        log_variance_gradient = np.nan_to_num(np.array([1, -2, 1]) @ gradients / step**2)
        # In this basis, the two gradients lie in the plane of the first two axes.
        gradient_matrix = np.column_stack([whitened, log_variance_gradient])
        basis, triangle = np.linalg.qr(gradient_matrix, mode="complete")
        slopes, information, leverages = _differentiate_log_likelihood(
            self.weighted, mode.point, (mode.scale @ basis).T, slope_count=2
        )
        means, log_variances = triangle[:2].T @ slopes
        return Slopes(*map(self.units.sum_by_unit, (means, log_variances - information, leverages)))


class QuadraticSurrogate:
    """Treats each unit's log likelihood as quadratic in the quantity, and the quantity's posterior as normal.

    It needs no mode, so it serves programs with many parameters or with effects that cannot be integrated out. The
    linear coefficient is the covariance of the log likelihood with the quantity, as in the infinitesimal jackknife.
    """

    def __init__(self, weighted: WeightedModel, units: RemovableUnits, posterior: Posterior) -> None:
        self.weighted, self.units, self.posterior = weighted, units, posterior
        self.anchor = Prediction(posterior.removed, posterior.values.mean(), posterior.values.var())

    @cached_property
    def _coefficients(self) -> tuple[Floats, Floats]:
        """Each unit's slope and information in the standardised quantity."""
        weighted, points = self.weighted, get_weighted_points(self.weighted, self.posterior)
        scores = (self.posterior.values.ravel() - self.anchor.mean) / np.sqrt(self.anchor.variance)
        covariances = Covariances(weighted.compute_log_likelihood, points, weighted.count)
        with np.errstate(invalid="ignore"):
            slopes = covariances.estimate_by_batch(scores[:, None], np.asarray).mean(axis=0)[:, 0]
        center = points.mean(axis=0)
        direction = scores @ (points - center) / len(points)
        information = _differentiate_log_likelihood(weighted, center, direction[None], slope_count=0)[1]
        slopes[~np.isfinite(slopes)] = 0
        return self.units.sum_by_unit(slopes), self.units.sum_by_unit(information)

    def predict_moments(self, removed: Bools, start: Prediction) -> Prediction | None:
        (slopes, information), anchor = self._coefficients, self.anchor
        changes = anchor.removed.astype(float) - removed
        precision = max(1 + changes @ information, THRESHOLDS.min_precision)
        shift = np.sqrt(anchor.variance) * (changes @ slopes) / precision
        return Prediction(removed, float(anchor.mean + shift), float(anchor.variance / precision))

    def compute_slopes(self, prediction: Prediction) -> Slopes:
        (slopes, information), anchor = self._coefficients, self.anchor
        ratio = prediction.variance / anchor.variance
        means = ratio * (np.sqrt(anchor.variance) * slopes - (prediction.mean - anchor.mean) * information)
        return Slopes(means, -ratio * information, ratio * information)
