"""The marginal model of a program whose effects sum to zero, computed from its relaxed program."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from bbstan.analysis.dataflow.frames import DataFlow
from bbstan.errors import ConvergenceError, DataError, EngineError, ProgramError, UnsupportedModelError
from bbstan.model.marginal.constraints import ConstraintMap, NotRelaxableError
from bbstan.model.marginal.grouping import Grouping
from bbstan.model.marginal.integral import EffectsIntegral
from bbstan.model.marginal.model import MarginalModel
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats
from bbstan.runtime.console import suppress_messages
from bbstan.transforms.relaxation import iter_relaxed_programs


@dataclass(frozen=True)
class Relaxation:
    """A relaxed program that has been verified against the original. It holds no reference to the original."""

    model: Model
    integral: EffectsIntegral
    constraint_map: ConstraintMap

    @cached_property
    def corrected_integral(self) -> EffectsIntegral:
        """`integral`, with the factor that the constraint adds to the posterior counted as part of the Jacobian."""
        if not self.constraint_map.has_correction:
            return self.integral
        coordinates = self.integral.joint_density.population_coordinates
        return self.integral.with_correction(
            partial(self.constraint_map.compute_correction, coordinates=coordinates)
        )


class RelaxedMarginalModel(MarginalModel):
    """A `MarginalModel` whose points are the relaxed program's, and whose outputs are the original's.

    In its points an intercept is the mean of the population of groups. In its outputs it is the mean of these groups.
    """

    def __init__(self, model: Model, relaxation: Relaxation, jacobian: bool) -> None:
        super().__init__(model, relaxation.corrected_integral if jacobian else relaxation.integral)
        self._relaxation = relaxation

    def explain_rejection(self, point: Floats) -> str:
        return MarginalModel(self._relaxation.model, self.integral).explain_rejection(point)

    def extract_population_points(self, joint_points: Floats) -> Floats:
        rows = joint_points.reshape(-1, self.joint.dims)
        relaxed = self._relaxation.constraint_map.relax_points(rows, np.random.default_rng(0))
        return super().extract_population_points(relaxed.reshape(*joint_points.shape[:-1], -1))

    def sample_joint_points(self, points: Floats, seed: int, is_approximate: bool = False) -> Floats:
        relaxed_points = super().sample_joint_points(points, seed, is_approximate)
        return self._relaxation.constraint_map.constrain_points(relaxed_points)

    @property
    def description(self) -> str:
        constraint_map = self._relaxation.constraint_map
        return (
            f"{super().description.removesuffix('.')} (fitted without the constraint on "
            f"{', '.join(constraint_map.kinds)}, which each draw restores by moving the mean into "
            f"{', '.join(constraint_map.absorber_names)})."
        )


def find_relaxation(
    model: Model, flow: DataFlow, names: Collection[str], detect_grouping: Callable[[Model], Grouping | None]
) -> Relaxation | None:
    """Relax the constraints on those of the parameters in `names` that are then group effects.

    Return None if they have no constraint, or have no groups without it either.

    Raises
    ------
    NotRelaxableError
        If the relaxed program has groups, but is another model.
    """
    fits: dict[str, tuple[Model, Grouping | None]] = {}
    errors: list[NotRelaxableError] = []
    for program in iter_relaxed_programs(flow, names):
        try:
            if program.source.text not in fits:
                with suppress_messages():
                    relaxed = Model(program.source, model.data, model.requested_engine, seed=model.seed)
                fits[program.source.text] = relaxed, detect_grouping(relaxed)
            relaxed, grouping = fits[program.source.text]
            effects = program.kinds.keys() & (grouping.effects if grouping else ())
            if not grouping or not effects:
                continue
            if effects != program.kinds.keys():
                # The others are coefficients, such as the levels of a fixed factor, and keep their constraints.
                return find_relaxation(model, flow, effects, detect_grouping)
            constraint_map = ConstraintMap(model, grouping, program)
            integral = EffectsIntegral(relaxed, grouping)
            constraint_map.verify_equivalence(*MarginalModel(relaxed, integral).estimate_effect_moments())
        except NotRelaxableError as error:
            errors.append(error)
        except (UnsupportedModelError, ProgramError, EngineError, DataError, ConvergenceError):
            continue  # The rewrite was a hypothesis, so its failure is no fault of the user's program.
        else:
            return Relaxation(relaxed, integral, constraint_map)
    if errors:
        raise max(errors, key=lambda error: error.rank)
    return None
