"""Exact refits: NUTS on the posterior without a unit, joined to the full posterior by bridge sampling.

The mean of the unit's likelihood over the refit's draws would be noisy for an outlier, since few draws predict it.
Bridge sampling also uses the full posterior's draws. If the two posteriors hardly overlap, posteriors with a power
of the unit's likelihood are sampled between them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bbstan.errors import ConvergenceError, UnsupportedModelError
from bbstan.inference.model_comparison.likelihoods import UnitLikelihoods
from bbstan.inference.model_comparison.posterior import Posterior
from bbstan.inference.model_comparison.thresholds import THRESHOLDS
from bbstan.inference.model_comparison.units import CrossValidationUnits
from bbstan.inference.nuts import sample
from bbstan.model.pointwise import is_constant, select_check_points
from bbstan.model.stan import Model
from bbstan.model.weighted.model import WeightedModel, build_weighted_model
from bbstan.numerics.arrays import Floats
from bbstan.numerics.chain_diagnostics import compute_chain_diagnostics
from bbstan.numerics.predictive_density import Estimate, estimate_by_bridge
from bbstan.runtime.console import suppress_messages
from bbstan.runtime.seeds import MAX_SEED, create_random_stream


class _Run(NamedTuple):
    """Draws of the posterior in which the unit's likelihood is raised to `power`."""

    power: float
    points: Floats
    log_likelihoods: Floats
    """The unit's, given all parameters."""


@dataclass
class Refitter:
    posterior: Posterior
    units: CrossValidationUnits
    conditional: UnitLikelihoods
    seed: int

    def estimate_unit(self, unit: int, likelihoods: UnitLikelihoods) -> Estimate:
        """Return the unit's estimate. `likelihoods` are `conditional`, or have the unit's effects integrated out.

        Raises
        ------
        ConvergenceError
            If there is no reliable estimate. The message is a clause with the cause.
        UnsupportedModelError
            If the posterior without the unit is improper.
        """
        rng, points = create_random_stream(self.seed, unit), self.posterior.points
        self._check_reduced_model(unit)
        runs = [
            self._sample_posterior(unit, 0.0, rng),
            _Run(1.0, points, self.conditional.evaluate_unit(points, unit)),
        ]
        if likelihoods.integrated_names:
            ratios = [likelihoods.evaluate_unit(run.points[:, likelihoods.coordinates], unit) for run in runs]
            if all(np.isfinite(values).all() for values in ratios):
                estimate, overlap = estimate_by_bridge(*ratios)
                if overlap >= THRESHOLDS.min_overlap:
                    return estimate

        steps: list[Estimate] = []
        while len(steps) < len(runs) - 1:
            lower, upper = runs[len(steps) : len(steps) + 2]
            gap = upper.power - lower.power
            estimate, overlap = estimate_by_bridge(gap * lower.log_likelihoods, gap * upper.log_likelihoods)
            if overlap >= THRESHOLDS.min_overlap:
                steps.append(estimate)
            elif len(runs) > THRESHOLDS.max_runs_per_refit:
                raise ConvergenceError("the refit is too far from the fit")
            else:
                runs.insert(
                    len(steps) + 1, self._sample_posterior(unit, _find_middle_power(lower, upper), rng)
                )
        return Estimate(
            sum(step.log_density for step in steps), np.sum([step.segment_errors for step in steps], axis=0)
        )

    @cached_property
    def _weighted(self) -> WeightedModel:
        return build_weighted_model(self.posterior.model, self.posterior.options, jacobian=True, ask=False)

    def _build_model(self, unit: int, power: float) -> Model:
        """Return the model with the unit's likelihood raised to `power`. A weight may stand for several rows."""
        indices, count = self.posterior.density.weight_indices, self._weighted.count
        unit_counts = np.bincount(indices[self.units.unit_of_item == unit], minlength=count)
        shares = unit_counts / np.maximum(np.bincount(indices, minlength=count), 1)
        return self._weighted.fix_weights(1 - (1 - power) * shares)

    def _check_reduced_model(self, unit: int) -> None:
        model, points = self._build_model(unit, 0.0), self.posterior.points
        check_points = select_check_points(points)
        expected = self.conditional.evaluate_posteriors(check_points, unit)[1]
        if not is_constant(model.log_density(check_points) - expected):
            raise ConvergenceError("the program's term is not the whole density, so there is no exact refit")
        if (direction := _find_flat_direction(model, points)) is not None:
            raise UnsupportedModelError(
                f"Without {self.units.format_units([unit])}, nothing determines "
                f"{model.bijector.describe_direction(direction)}, whose prior is flat, so the model makes no "
                "prediction for it. Give that parameter a proper prior, and fit again."
            )

    def _sample_posterior(self, unit: int, power: float, rng: np.random.Generator) -> _Run:
        model, draws = self._build_model(unit, power), THRESHOLDS.refit_draws
        for draw_count, adapt_delta in ((draws, None), (2 * draws, THRESHOLDS.retry_adapt_delta)):
            with suppress_messages():
                fit = sample(model, draw_count, int(rng.integers(MAX_SEED)), adapt_delta=adapt_delta)
            log_likelihoods = self.conditional.evaluate_unit(fit.points, unit)
            r_hat = compute_chain_diagnostics(log_likelihoods.reshape(fit.chains, -1, 1))["r_hat"][0]
            divergences = fit.statistics.get("divergent__", np.zeros(1))
            if r_hat <= THRESHOLDS.max_refit_r_hat and divergences.mean() <= THRESHOLDS.max_divergent_share:
                return _Run(power, fit.points, log_likelihoods)
        raise ConvergenceError("NUTS failed its diagnostics in the refit")


def _find_middle_power(lower: _Run, upper: _Run) -> float:
    """Return the power that is equally far from both runs, if 1 / spread of the log likelihood is linear in it."""
    spreads = [np.ptp(np.quantile(run.log_likelihoods, [0.1, 0.9])) for run in (lower, upper)]
    return float(lower.power + (upper.power - lower.power) / (1 + np.sqrt(spreads[0] / spreads[1])))


def _find_flat_direction(model: Model, points: Floats) -> Floats | None:
    """Return a direction, in units of the sds of `points`, along which the log density is constant."""
    if model.dims > min(THRESHOLDS.max_flatness_dims, len(points) // 2):
        return None
    sds = points.std(axis=0)
    gradients = model.log_density_gradient(points[:: len(points) // (2 * model.dims)])[1] * sds
    _, singular_values, directions = np.linalg.svd(gradients / np.sqrt(len(gradients)), full_matrices=False)
    if singular_values[-1] > THRESHOLDS.flat_singular_value:
        return None
    distances = THRESHOLDS.flat_distance * np.array([[-1], [0], [1]])
    log_densities = model.log_density(points[0] + distances * directions[-1] * sds)
    return (
        np.asarray(directions[-1]) if np.isfinite(log_densities).all() and np.ptp(log_densities) < 1 else None
    )
