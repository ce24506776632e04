"""The bounds of each column, within which its interval stays."""

from dataclasses import dataclass

import numpy as np

from bbstan.inference.calibration.thresholds import THRESHOLDS
from bbstan.model.marginal.model import MarginalModel
from bbstan.model.marginal.weighted import GroupedOutputs
from bbstan.model.stan import Model, require_stan_model
from bbstan.model.weighted.design import Design
from bbstan.model.weighted.model import WeightedModel
from bbstan.model.weighted.outputs import OutputsUnderWeights, compute_draw_outputs
from bbstan.model.weighted.weights import RandomWeights
from bbstan.numerics.arrays import Bools, Floats, get_column_variable

_DIRECTION_COUNT = 8
_CORRELATION_KINDS = ("corr_matrix", "cholesky_factor_corr")
_NEAR_ONE = 0.9
_SATURATING_DISTANCE = 30.0
"""On the unconstrained scale, where a constraining transform has reached its bound to within rounding."""


@dataclass(frozen=True)
class ConcentratedWeights:
    """Weights that lie mostly on one or two units, which take a statistic to the edge of its range."""

    design: Design

    def get_rows(self, start: int, stop: int) -> Floats:
        powers = RandomWeights("dirichlet", self.design, 0).get_rows(start, stop) ** 8
        weights = np.maximum(powers / powers.mean(axis=1, keepdims=True), 1e-4)
        return np.asarray(weights / weights.mean(axis=1, keepdims=True))


def infer_bounds(values: Floats) -> Floats:
    """Return each column's bounds, of shape (2, columns): 0 if no value crosses it, or -1 or 1 if they near it too."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    is_near_one = [(extreme > _NEAR_ONE) & (extreme <= 1) for extreme in (-low, high)]
    return np.array(
        [
            np.select([low >= 0, is_near_one[0]], [0, -1], -np.inf),
            np.select([high <= 0, is_near_one[1]], [0, 1], np.inf),
        ]
    )


def find_support(
    weighted: WeightedModel,
    outputs: OutputsUnderWeights,
    design: Design,
    draws: Floats,
    point: Floats,
    scale: Floats,
) -> Floats:
    """Return the bounds of each column of `draws`, of shape (2, columns).

    A parameter's are the limits of its constraining transform. Those of a derived quantity are inferred from its
    values under concentrated weights, at points far from `point`, whose covariance is `scale @ scale.T`.
    """
    bijector, rng = _get_joint_model(weighted).bijector, np.random.default_rng(0)
    parameter_count, bounds = len(bijector.columns), np.empty((2, draws.shape[1]))
    if draws.shape[1] > parameter_count:
        outputs = outputs.approximate_effects() if isinstance(outputs, GroupedOutputs) else outputs
        offsets = THRESHOLDS.support_distance * rng.normal(size=(_DIRECTION_COUNT, scale.shape[1])) @ scale.T
        distant = compute_draw_outputs(
            outputs, point + np.vstack([offsets, -offsets]), ConcentratedWeights(design), 0
        )
        bounds = infer_bounds(np.vstack([np.fmin.reduce(draws), np.fmax.reduce(draws), distant.values]))

    signs = np.vstack([np.ones(bijector.dims), rng.choice([-1, 1], (_DIRECTION_COUNT, bijector.dims))])
    directions = _SATURATING_DISTANCE * np.vstack([signs, -signs]) * rng.uniform(1, 2, bijector.dims)
    with np.errstate(all="ignore"):
        near, far = (bijector.forward(multiplier * directions) for multiplier in (1, 2))
        for side, (reduce, sign) in enumerate([(np.fmin.reduce, -1), (np.fmax.reduce, 1)]):
            limits = np.where(np.abs(reduce(far)) < 1e-20, 0, reduce(far))
            is_bound = np.isclose(reduce(near), limits, rtol=1e-6, atol=1e-6)
            is_bound &= sign * limits >= sign * reduce(draws[:, :parameter_count]) - 1e-12
            bounds[side, :parameter_count] = np.where(is_bound, limits, sign * np.inf)
    _set_correlation_bounds(bounds[:, :parameter_count], _get_joint_model(weighted))
    return bounds


def _set_correlation_bounds(bounds: Floats, model: Model) -> None:
    """These transforms are not monotonic, so their values at distant points do not show their range."""
    declarations = model.program.get_declarations("parameters")
    if names := {item.name for item in declarations if item.type_spec.kind in _CORRELATION_KINDS}:
        is_correlation = np.array([get_column_variable(column) in names for column in model.bijector.columns])
        is_diagonal = model.bijector.forward(np.zeros(model.dims))[is_correlation] == 1
        bounds[0, is_correlation], bounds[1, is_correlation] = np.where(is_diagonal, 0, -1), 1


def flag_scale_columns(weighted: WeightedModel, bounds: Floats) -> Bools:
    """Flag the parameters whose support is the positive numbers."""
    is_parameter = np.arange(bounds.shape[1]) < len(_get_joint_model(weighted).bijector.columns)
    return np.asarray(is_parameter & (bounds[0] == 0) & np.isinf(bounds[1]))


def _get_joint_model(weighted: WeightedModel) -> Model:
    model = weighted.model
    return require_stan_model(model.joint if isinstance(model, MarginalModel) else model)
