"""Which parameters are group effects. Static analysis proposes candidates, and numerical experiments decide."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from bbstan.analysis.effects.candidates import (
    Candidate,
    Hyperparameter,
    find_candidates,
    has_arithmetic_likelihood,
)
from bbstan.analysis.effects.unobserved import find_missing_values, find_predictions
from bbstan.analysis.refusals import format_names
from bbstan.errors import OPTIONAL_STEP_ERRORS, ArgumentError, WeightingError
from bbstan.model.base import BaseModel
from bbstan.model.marginal.constraints import NotRelaxableError
from bbstan.model.marginal.coordinates import count_parameter_elements
from bbstan.model.marginal.errors import NoIndependentGroupsError, NotIntegrableError
from bbstan.model.marginal.grouping import GroupFinder, Grouping
from bbstan.model.marginal.integral import EffectsIntegral
from bbstan.model.marginal.joint_search import find_joint_optimum
from bbstan.model.marginal.model import MIN_RELIABLE_GROUPS, MarginalModel
from bbstan.model.marginal.relaxed import Relaxation, RelaxedMarginalModel, find_relaxation
from bbstan.model.stan import Model
from bbstan.model.weighted.loading import get_analyzer
from bbstan.model.weighted.model import get_unit_weight_model
from bbstan.model.weighted.options import ObservationOptions
from bbstan.runtime.console import show_progress
from bbstan.transforms.grouping.program import Granularity


@dataclass(frozen=True)
class DetectionSettings:
    """What distinguishes effects from coefficients. A wide prior fails `min_shrinkage` or `min_variance_ratio`."""

    min_shrinkage: float = 0.02
    """The share of a latent variable's posterior precision that comes from its fixed density."""
    min_variance_ratio: float = 0.3
    """A latent variable's variance over the groups, relative to the variance of its fixed density."""
    max_observations_per_missing_value: int = 2
    """A missing value belongs to one row, of one or two outcomes. A coefficient is read by more."""


DETECTION = DetectionSettings()


class _Proposals(NamedTuple):
    """The results of the static analysis."""

    candidates: list[Candidate]
    missing: list[str]
    predictions: list[str]


@dataclass
class _ModelCache:
    """Nothing here may refer to the model, which is this cache's weak key."""

    proposals: dict[tuple[str, ...], _Proposals] = field(default_factory=dict)
    """By `ObservationOptions.outcome`."""
    integrals: dict[tuple[object, ...], EffectsIntegral | Relaxation | NotIntegrableError | None] = field(
        default_factory=dict
    )
    """By the values of all `ObservationOptions`."""


_caches: WeakKeyDictionary[Model, _ModelCache] = WeakKeyDictionary()


def find_group_effects(model: BaseModel) -> list[str]:
    """Return the parameters that appear to be group effects, in program order, even if they form no groups.

    This is static analysis alone and can be wrong, which is acceptable for ordering a summary.
    """
    if isinstance(model, MarginalModel):
        return list(model.effects)
    if not isinstance(model, Model):
        return []
    names = {candidate.name for candidate in _propose_effects(model).candidates if _can_have_scale(candidate)}
    return [
        declaration.name
        for declaration in model.program.get_declarations("parameters")
        if declaration.name in names
    ]


def build_marginal_model(
    model: Model, options: ObservationOptions | None = None, jacobian: bool = True
) -> MarginalModel | None:
    """Return the model with its group effects integrated out, or None if it has none.

    The integral is prepared once for each model and set of options.

    Parameters
    ----------
    model : Model
    options : ObservationOptions, optional
        `options.effects` overrides the detection.
    jacobian : bool
        False if the caller uses only densities without the Jacobian. The factor that a sum-to-zero constraint adds to
        the posterior is then omitted, since it may leave the posterior without a mode.

    Raises
    ------
    NotIntegrableError
        If the model has effects that cannot be integrated out. Its joint optimum is then not a valid estimate.
    """
    options = options or ObservationOptions()
    integrals = _caches.setdefault(model, _ModelCache()).integrals
    key = tuple(tuple(value) if isinstance(value, list) else value for value in astuple(options))
    if key not in integrals:
        try:
            integrals[key] = _prepare_integral(model, options)
        except NotIntegrableError as error:
            integrals[key] = error.copy_without_traceback()  # Its frames would refer to the model.
    result = integrals[key]
    if isinstance(result, NotIntegrableError):
        raise result.copy_without_traceback()
    if isinstance(result, Relaxation):
        return RelaxedMarginalModel(model, result, jacobian)
    return MarginalModel(model, result) if result else None


@show_progress("finding the groups")
def _prepare_integral(model: Model, options: ObservationOptions) -> EffectsIntegral | Relaxation | None:
    """Group the effects as they are, and failing that, without any sum-to-zero constraint."""
    try:
        grouping = _detect_grouping(model, options)
    except NoIndependentGroupsError as error:
        try:
            if relaxation := _relax_constraints(model, options):
                return relaxation
        except NotRelaxableError as cause:
            message = f"{error} A sum-to-zero constraint cannot be removed here, since {cause}."
            raise NoIndependentGroupsError(message, error.effects) from None
        raise
    if grouping:
        return _get_integral(model, grouping)
    # Latent variables of fixed scale are recognised by their groups, which a constraint hides.
    with suppress(NotRelaxableError):
        return _relax_constraints(model, options)
    return None


def _get_integral(model: Model, grouping: Grouping) -> EffectsIntegral:
    """The test for a latent variable searches for the integral's mode, which is too costly to repeat."""
    if model.engine not in grouping.integrals:
        grouping.integrals[model.engine] = EffectsIntegral(model, grouping)
    integral: EffectsIntegral = grouping.integrals[model.engine]
    return integral


def _relax_constraints(model: Model, options: ObservationOptions) -> Relaxation | None:
    names = options.effects
    if names is None:
        candidates = _propose_effects(model, options.outcome).candidates
        names = [item.name for item in candidates if _can_have_scale(item) or _can_be_latent(item)]
    if not names or options.weight_variable is not None:
        return None
    flow = get_analyzer(model).split_terms(tuple(options.outcome or ())).flow
    return find_relaxation(model, flow, names, partial(_detect_grouping, options=options))


def _propose_effects(model: Model, outcome: Sequence[str] | None = None) -> _Proposals:
    proposals, key = _caches.setdefault(model, _ModelCache()).proposals, tuple(outcome or ())
    if key not in proposals:
        element_counts, result = count_parameter_elements(model), _Proposals([], [], [])
        if sum(element_counts.values()) > 1:
            # If the analysis fails here, the weighting reports the same failure to the methods that need it.
            with suppress(WeightingError):
                analysis = get_analyzer(model).split_terms(key)
                result = _Proposals(
                    find_candidates(analysis, element_counts),
                    find_missing_values(analysis, element_counts),
                    find_predictions(analysis, element_counts),
                )
        proposals[key] = result
    return proposals[key]


def _detect_grouping(model: Model, options: ObservationOptions) -> Grouping | None:
    if options.effects is not None and not options.effects:
        return None
    candidates, missing, predictions = _propose_effects(model, options.outcome)
    has_candidate = any(_can_have_scale(candidate) or _can_be_latent(candidate) for candidate in candidates)
    if not (options.effects or missing or predictions or has_candidate):
        return None
    finder = GroupFinder(get_unit_weight_model(model, options), options)
    unobserved = [*predictions, *(name for name in missing if _is_missing_value(finder, name))]
    if options.effects:
        finder.unobserved = [name for name in unobserved if name in options.effects]
        grouping = _group_named_effects(finder, options.effects)
    else:
        finder.unobserved = unobserved
        candidates = [candidate for candidate in candidates if candidate.name not in unobserved]
        grouping = (
            _group_scaled_effects(finder, candidates)
            or _group_latent_variables(finder, candidates)
            or _group_unobserved_data(finder)
        )
    if grouping and options.weight_variable is not None:
        raise NotIntegrableError(
            f"{model.name} has the group effects {format_names(grouping.effects)}, and {options.weight_variable} "
            "cannot weight their groups. Omit weight_variable, or pass effects=[] for the joint optimum.",
            grouping.effects,
        )
    return grouping


def _can_have_scale(candidate: Candidate) -> bool:
    return candidate.hyperparameter is Hyperparameter.SCALE or bool(candidate.possible_scales)


def _can_be_latent(candidate: Candidate) -> bool:
    return candidate.is_indexed_by_row and (
        candidate.hyperparameter is Hyperparameter.LOCATION or candidate.element_count >= MIN_RELIABLE_GROUPS
    )


def _is_missing_value(finder: GroupFinder, name: str) -> bool:
    try:
        observation_count = finder.load_finest_probe([name]).count_max_observations(name)
    except OPTIONAL_STEP_ERRORS:
        return False
    return observation_count is not None and observation_count <= DETECTION.max_observations_per_missing_value


def _require_grouping(
    finder: GroupFinder, names: Sequence[str], clause: str, reported: Sequence[str]
) -> Grouping:
    """Return the groups of `names`, or raise an error that starts with `clause` and lists the `reported` effects."""
    grouping = finder.find_grouping(names)
    if not grouping:
        raise NoIndependentGroupsError.from_clause(f"{clause} {format_names(reported)}", reported)
    return grouping


def _group_named_effects(finder: GroupFinder, names: Sequence[str]) -> Grouping | None:
    for name in names:
        if name not in finder.coordinates:
            raise ArgumentError(
                f"effects names `{name}`, which is not in the parameters block of {finder.model.name}. Choose "
                f"among {format_names(finder.coordinates)}. For `u = tau * z`, name `z`."
            )
    names = [name for name in names if name in finder.element_counts]
    return _require_grouping(finder, names, "effects names", names) if names else None


def _group_scaled_effects(finder: GroupFinder, candidates: list[Candidate]) -> Grouping | None:
    """Group the candidates whose scale is a parameter. These must be integrated out, so failure is an error."""
    scaled_names = [
        candidate.name
        for candidate in candidates
        if candidate.hyperparameter is Hyperparameter.SCALE or _is_noncentred(finder, candidate, candidates)
    ]
    if not scaled_names:
        return None
    # Lower levels, whose densities read these, are effects whatever their own scale.
    names = set(scaled_names)
    while descendants := {candidate.name for candidate in candidates if candidate.parents & names} - names:
        names |= descendants
    clause = f"In {finder.model.name}, a learned scale governs"
    return _extend_grouping(finder, _require_grouping(finder, list(names), clause, scaled_names), candidates)


def _group_latent_variables(finder: GroupFinder, candidates: list[Candidate]) -> Grouping | None:
    """Group the first candidate that is a latent variable of fixed scale."""
    has_population = len(finder.element_counts) > 1 + len(finder.unobserved)
    for candidate in filter(_can_be_latent, candidates):
        try:
            grouping = finder.find_grouping([candidate.name])
        except OPTIONAL_STEP_ERRORS:
            continue  # There is no evidence yet that the candidate is an effect, so a failed probe is not an error.
        if not grouping and candidate.hyperparameter is Hyperparameter.SHARED_SCALE:
            clause = f"In {finder.model.name}, a learned scale governs `{candidate.name}`"
            raise NoIndependentGroupsError.from_clause(clause, [candidate.name])
        if (
            grouping
            and has_population
            and (
                candidate.hyperparameter is Hyperparameter.LOCATION
                or _is_latent(finder, grouping, candidate.name)
            )
        ):
            return _extend_grouping(finder, grouping, candidates)
    return None


def _group_unobserved_data(finder: GroupFinder) -> Grouping | None:
    """Group the missing values and predictions by row. If there are no rows, the weighting reports the cause."""
    if not finder.unobserved or Granularity.ROW not in finder.granularities:
        return None
    clause = f"{finder.model.name} has parameters for missing or future data,"
    return _require_grouping(finder, [], clause, finder.unobserved)


def _is_noncentred(finder: GroupFinder, candidate: Candidate, candidates: list[Candidate]) -> bool:
    """Return whether `candidate` is the `z` of `tau * z`, and not a coefficient that a parameter multiplies."""
    if not candidate.possible_scales:
        return False
    peers = [
        other.name
        for other in candidates
        if other is not candidate and other.name not in candidate.multipliers
    ]
    # These usually turn out to be the effects, so that the same probe serves for grouping them.
    probe = finder.load_finest_probe([other.name for other in candidates if _can_have_scale(other)])
    is_strict = has_arithmetic_likelihood(finder.unclassified_analysis)
    name, scales, point = candidate.name, sorted(candidate.possible_scales), probe.points[1]
    if probe.is_scaled_by(name, scales, peers, is_strict, point):
        return True
    if probe.has_measurable_effect(name, point):
        return False
    # The likelihood is flat to rounding near the origin, so the test is repeated where the program fits its data.
    fitted_point = find_joint_optimum(finder.model, [name])
    if fitted_point is None:
        return False
    fitted_point[probe.coordinates[name]] = point[probe.coordinates[name]]
    return probe.is_scaled_by(name, scales, peers, is_strict, fitted_point)


def _extend_grouping(finder: GroupFinder, grouping: Grouping, candidates: list[Candidate]) -> Grouping:
    """Add the candidates that are nested in the groups, and the latent variables in which the groups are nested."""
    for candidate in candidates:
        group_count = grouping.nesting.effect_group_count
        may_be_nested = candidate.is_indexed_by_row and candidate.element_count >= group_count
        if candidate.name in grouping.effects or not (may_be_nested or _can_be_latent(candidate)):
            continue
        extended = finder.find_grouping([*grouping.effects, candidate.name])
        if extended and (
            extended.nesting.effect_group_count == group_count or _is_latent(finder, extended, candidate.name)
        ):
            grouping = extended
    return grouping


def _is_latent(finder: GroupFinder, grouping: Grouping, name: str) -> bool:
    """Return whether a parameter's fixed density describes a population of groups, and is not just a wide prior."""
    if grouping.nesting.effect_group_count < MIN_RELIABLE_GROUPS:
        return False
    # Under any prior, a parameter for every row biases the joint optimum (Neyman and Scott, 1948).
    if finder.rows_are_observations and grouping.nesting.effect_group_count == finder.row_count:
        return True
    means, sds = MarginalModel(finder.model, _get_integral(finder.model, grouping)).estimate_effect_moments()
    coordinates = finder.coordinates[name].ravel()
    precisions = grouping.probe.estimate_prior_precisions(means, coordinates)
    shrinkage = np.mean(precisions * sds[coordinates] ** 2)
    variance_ratio = np.mean(precisions * (means[coordinates] - means[coordinates].mean()) ** 2) + shrinkage
    return bool(shrinkage >= DETECTION.min_shrinkage and variance_ratio >= DETECTION.min_variance_ratio)
