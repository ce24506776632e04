"""The parameters whose densities are part of the model and not of its prior.

They are group effects, latent variables, missing values and predictions. Unlike the effects that `marginal` integrates
out, they need not form independent groups.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from bbstan.analysis.effects.candidates import Hyperparameter, find_candidates
from bbstan.analysis.effects.unobserved import find_missing_values, find_predictions
from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.analysis.terms.term import Term
from bbstan.errors import OPTIONAL_STEP_ERRORS
from bbstan.model.marginal.coordinates import count_parameter_elements, locate_parameters
from bbstan.model.marginal.effects import DETECTION, build_marginal_model
from bbstan.model.marginal.errors import NotIntegrableError
from bbstan.model.marginal.model import MIN_RELIABLE_GROUPS
from bbstan.model.stan import Model
from bbstan.model.weighted.options import ObservationOptions
from bbstan.numerics.arrays import Floats

_CHECKED_DRAWS = 20
_MAX_STANDARDIZED_OFFSET = 1.0
"""In sds of a fixed density: how far from its centre the mean of a latent variable may be."""


class EffectProposal(NamedTuple):
    """What the program's text shows about the effects."""

    certain: set[str]
    latent: set[str]
    """Many elements that rows select, with a fixed density: a latent trait, or else fixed effects with a prior."""
    unconfirmed: set[str]
    """The `z` of `tau * z`, or else a coefficient that a parameter multiplies. Also possible missing values."""

    @property
    def names(self) -> set[str]:
        return self.certain | self.latent | self.unconfirmed


def propose_prior_effects(
    model: Model, analysis: ProgramAnalysis, likelihood: Collection[Term]
) -> EffectProposal:
    element_counts = count_parameter_elements(model)
    candidates = find_candidates(analysis, element_counts)
    missing = set(find_missing_values(analysis, element_counts))
    names_with_density = set().union(*(term.parameters for term in analysis.terms if term not in likelihood))
    certain = {
        candidate.name
        for candidate in candidates
        if candidate.hyperparameter in (Hyperparameter.SCALE, Hyperparameter.LOCATION)
    }
    certain.update(find_predictions(analysis, element_counts), missing - names_with_density)
    undecided = names_with_density - certain
    return EffectProposal(
        certain,
        undecided.intersection(
            candidate.name
            for candidate in candidates
            if candidate.is_indexed_by_row and candidate.element_count >= MIN_RELIABLE_GROUPS
        ),
        undecided & missing.union(candidate.name for candidate in candidates if candidate.possible_scales),
    )


def confirm_prior_effects(
    model: Model,
    proposal: EffectProposal,
    points: Floats,
    compute_prior_gradients: Callable[[Floats], Floats],
    outcome: Sequence[str] | None,
) -> set[str]:
    """Return those of the proposed names that the posterior draws in `points`, or else the grouping, confirm."""
    effects, points = set(proposal.certain), points[np.isfinite(points).all(axis=1)]
    if proposal.latent and len(points):
        points = points[:: max(1, len(points) // _CHECKED_DRAWS)]
        gradients, coordinates = compute_prior_gradients(points), locate_parameters(model)
        for name in proposal.latent:
            indices = coordinates[name].ravel()
            if _follows_density(points[:, indices], gradients[:, indices]):
                effects.add(name)
    if not (remaining := proposal.unconfirmed - effects):
        return effects
    try:
        marginal = build_marginal_model(model, ObservationOptions(outcome))
    except NotIntegrableError as error:
        return effects | remaining.intersection(error.effects)
    except OPTIONAL_STEP_ERRORS:
        return effects | remaining
    return effects | remaining.intersection(marginal.effects if marginal else ())


def _follows_density(elements: Floats, gradients: Floats) -> bool:
    """Return True if the elements of each draw are spread like a sample from the density with these `gradients`.

    By Stein's identity, a sample's gradients have mean 0 and a covariance of -1 with it. For a normal density, minus
    that covariance is the ratio of the sample's variance to the density's. A wide or a conflicting prior fails this.
    """
    deviations = elements - elements.mean(axis=1, keepdims=True)
    variance_ratio, offset = -np.mean(deviations * gradients), abs(gradients.mean()) * deviations.std()
    limit = DETECTION.min_variance_ratio
    return bool(limit <= variance_ratio <= 1 / limit and offset <= _MAX_STANDARDIZED_OFFSET)
