"""The integral over a program's group effects, prepared once and shared by every method."""

from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from bbstan.analysis.refusals import format_names
from bbstan.errors import UnsupportedModelError
from bbstan.model.dispersed_search import find_outlier_free_log_scale
from bbstan.model.marginal.acceleration import prepare_for_optima
from bbstan.model.marginal.calibration import Calibration, calibrate_density
from bbstan.model.marginal.coordinates import PopulationBijector, locate_elements
from bbstan.model.marginal.cost import build_initial_density
from bbstan.model.marginal.density import JacobianCorrection, MarginalDensity
from bbstan.model.marginal.duplicates import merge_duplicate_groups
from bbstan.model.marginal.errors import ALTERNATIVES, NoIndependentGroupsError, NotIntegrableError
from bbstan.model.marginal.grouping import Grouping
from bbstan.model.marginal.joint import GroupedProgramDensity
from bbstan.model.marginal.joint_search import find_nonlinear_start
from bbstan.model.marginal.rough_search import JointStart, RoughFit, find_rough_mode
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats
from bbstan.numerics.quadrature.nesting import NO_INDEX


class EffectsIntegral:
    """The grouped program on its engine, with each stage of the integral's preparation computed on first use.

    It holds no reference to `model`, so that a cache with the model as its weak key does not keep the model alive.

    Attributes
    ----------
    effects : tuple of str
        The parameters that are integrated out.
    has_groups : bool
        False if the effects are only missing values and predictions, so that the groups are the rows.
    group_of_row : array of int or None
        The group of each row weight. None if the groups do not consist of rows.
    outlier_free_log_scale : float or None
        None unless the likelihood is robust, so that an effect may have several modes.
    layout : WeightLayout
        The position of each group's weight in the data, for generated quantities.
    """

    def __init__(self, model: Model, grouping: Grouping) -> None:
        self.model_name, self.effects = model.name, grouping.effects
        self.has_groups = not set(self.effects) <= set(grouping.unobserved)
        self.group_of_row, self.layout = grouping.map_rows_to_groups(), grouping.build_weight_layout()
        self._densities_for_optima: dict[bool, MarginalDensity] = {}
        self.bijector = PopulationBijector(model, self.effects)
        self.joint_density = GroupedProgramDensity(model, grouping.probe.program, grouping.nesting)
        self._elements = locate_elements(model, self.effects)
        self._check_against_original(model, grouping.probe.points)
        self.initial_density = self._build_initial_density(is_exact=True)
        population = grouping.probe.points[:, self.joint_density.population_coordinates]
        if not self.initial_density.integrator.is_gaussian_at(population):
            self.initial_density = self._build_initial_density(is_exact=False)
        self._joint_start = self._find_joint_start(model)
        self.outlier_free_log_scale = find_outlier_free_log_scale(model, model.program)

    @cached_property
    def rough_fit(self) -> RoughFit:
        fit = find_rough_mode(self.initial_density, self._joint_start)
        integrator = fit.density.integrator
        # At the probe's points, far from the data, the flat tail of a Student t can pass the test for a Gaussian.
        if integrator.is_exact and not integrator.is_gaussian_at(fit.points[:1]):
            return find_rough_mode(self._build_initial_density(is_exact=False), self._joint_start)
        return fit

    @cached_property
    def _unchecked_calibration(self) -> Calibration | None:
        """Separate from `calibration`, because `cached_property` would repeat a computation that raises."""
        return calibrate_density(
            merge_duplicate_groups(self.rough_fit, self.joint_density, self._elements),
            self.outlier_free_log_scale,
        )

    @cached_property
    def calibration(self) -> Calibration:
        if self._unchecked_calibration is None:
            raise self._build_convergence_error()
        density, search = self._unchecked_calibration
        modes, sds = density.integrator.get_initial_moments()
        if search.modes and not self.joint_density.is_separable(search.get_highest_mode().point, modes, sds):
            clause = f"{self.model_name} has the group effects {format_names(self.effects)}"
            raise NoIndependentGroupsError.from_clause(clause, self.effects)
        return self._unchecked_calibration

    def get_density_for_optima(self, jacobian: bool) -> MarginalDensity:
        """Return the calibrated density, with a surrogate if there is a single mode. It is prepared on first use."""
        density, search = self.calibration
        rules = density.integrator.rules
        # With many kinks the integrals are accurate, but their gradient is too noisy to confirm an optimum.
        if not search.modes and rules and not rules[0].is_smooth:
            raise self._build_convergence_error()
        if len(search.modes) != 1:
            return density
        if jacobian not in self._densities_for_optima:
            self._densities_for_optima[jacobian] = prepare_for_optima(
                replace(density, jacobian=jacobian), search.modes[0]
            )
        return self._densities_for_optima[jacobian]

    def with_correction(self, correction: JacobianCorrection) -> "EffectsIntegral":
        """Return a copy with `correction` in its Jacobian. It starts from this rough fit, and is calibrated anew."""
        other, (density, points) = copy(self), self.rough_fit
        for stage in ("_unchecked_calibration", "calibration"):
            vars(other).pop(stage, None)
        other._densities_for_optima = {}
        other.rough_fit = RoughFit(replace(density, jacobian_correction=correction), points)
        return other

    def _find_joint_start(self, model: Model) -> JointStart | None:
        """Return None unless the program is nonlinear."""
        joint, point = self.joint_density, find_nonlinear_start(model, self.effects)
        if point is None:
            return None
        effects = np.where(joint.effect_coordinates == NO_INDEX, 0, point[joint.effect_coordinates])
        return JointStart(point[joint.population_coordinates], effects)

    def _build_initial_density(self, is_exact: bool) -> MarginalDensity:
        in_process = self.joint_density.loaded.engine.capabilities.in_process
        density = build_initial_density(self.joint_density, self.bijector, is_exact, in_process)
        if density is None:
            raise NotIntegrableError(
                f"In {self.model_name}, one row depends on {self.joint_density.tree.depth} effects that are not "
                f"Gaussian ({format_names(self.effects)}), which is too many for accurate quadrature. {ALTERNATIVES}",
                self.effects,
            )
        return density

    def _build_convergence_error(self) -> NotIntegrableError:
        return NotIntegrableError(
            f"In {self.model_name}, quadrature over {format_names(self.effects)} did not converge under the finest "
            f"rule: a group's density has kinks, several modes or no finite integral. {ALTERNATIVES}",
            self.effects,
        )

    def _check_against_original(self, model: Model, points: Floats) -> None:
        """Require the original's gradient at unit weights, after adding the population parameters' Jacobian."""
        joint, population_coordinates = self.joint_density, self.joint_density.population_coordinates
        unit_weights = np.ones((len(points), joint.weight_count))
        actual = joint.loaded.log_density(np.hstack([points, unit_weights]), False, keep=model.dims)[1]
        actual[:, population_coordinates] += self.bijector.log_jacobian_gradient(
            points[:, population_coordinates]
        )
        expected = model.log_density_gradient(points)[1]
        tolerance = 1e-4 * (1 + np.abs(expected)) + 1e-9 * np.abs(expected).max(axis=1, keepdims=True)
        # A wrong rewrite differs at every point, and rounding error at only some.
        if not (np.abs(actual - expected) <= tolerance).all(axis=1).any():
            raise UnsupportedModelError(
                f"bbstan's grouped form of {model.name} does not match the original, so its effects were not "
                "integrated out. Replace any `jacobian +=` with `target +=`, or use `sample`."
            )
