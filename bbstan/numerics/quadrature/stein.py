"""A correction to the gradient of a quadrature rule, by Stein's identities as control variates.

Fisher's identity holds the nodes fixed. Where the data determine a sum of effects closely, its integrand is large and
nearly cancels, so a rule that is accurate for the integral is inaccurate for the gradient. The derivative of the rule's
value also follows the nodes as they move with the population parameters, which removes that error.

In standardised effects z with scores s, the value's derivatives in the nodes' mean and factor are E[s] and
E[s z'] + I. Both are zero for an exact integral (Stein, 1981). The nodes' derivatives in the population parameters are
first and second differences in z of the joint density's gradient. So the correction is a weighted sum of that gradient
over a small stencil. With a single effect the rule's own nodes suffice, and only their probabilities change.
"""

from functools import cache

import numpy as np

from bbstan.numerics.arrays import Floats
from bbstan.numerics.quadrature.conditional import ConditionalGaussian
from bbstan.numerics.quadrature.rules import RULES
from bbstan.numerics.quadrature.tree import EffectTree, JointDensity

_ROUNDS = 2
"""Differences in z give the nodes' derivatives only for a Gaussian. The second round corrects for skewness."""
_MAX_CORRECTED_ORDER = 4
"""Of the Gauss-Hermite rules for a single effect that are corrected. Those of 3 and 4 nodes otherwise have nearly the
same error, so that one cannot check the other. With the correction, that holds for 6 and 8 on a very skewed density."""


def enforce_stein_identities(probabilities: Floats, nodes: Floats, scores: Floats) -> Floats:
    """Return the nearest node probabilities, (points, nodes, groups), under which E[s] = 0 and E[z s] = -1.

    They also integrate the functions that resemble s and z s accurately, as the gradients in a location and a scale do.
    This is a regression on both controls, which needs three nodes. A group with a non-finite score is unchanged, and so
    is a Gauss-Hermite rule above `_MAX_CORRECTED_ORDER`.
    """
    if len(nodes) < 3 or _MAX_CORRECTED_ORDER < len(nodes) <= RULES.max_smooth_order:
        return probabilities
    powers, weighted_scores = nodes ** np.arange(3)[:, None], probabilities * scores
    location, scale = (powers[:2] @ weighted_scores).swapaxes(0, 1)
    squares = (powers @ (weighted_scores * scores)).swapaxes(0, 1)
    # Cramer's rule on the controls' covariance matrix [[a, b], [b, c]].
    a, b, c = squares[0] - location**2, squares[1] - location * scale, squares[2] - scale**2
    slopes = np.array([c * location - b * (scale + 1), a * (scale + 1) - b * location]) / (a * c - b**2)
    intercepts = 1 + slopes[0] * location + slopes[1] * scale
    adjusted = probabilities * intercepts[:, None] - weighted_scores * (powers[:2].T @ slopes.swapaxes(0, 1))
    return np.where(np.isfinite(intercepts)[:, None], adjusted, probabilities)


@cache
def _build_stencil(depth: int) -> tuple[Floats, Floats]:
    """Return nodes, and the weights of finite differences on them: (nodes, 1 + depth, depth).

    Weights [:, 0, p] give the derivative in position p. Weights [:, 1 + q, p] give the second derivative in p and q for
    q < p, half of it for q = p, and zero for q > p.
    """
    identity, (rows, columns) = np.eye(depth), np.tril_indices(depth)
    directions = np.vstack([identity, (identity[rows] + identity[columns])[rows != columns] / np.sqrt(2)])
    nodes = np.vstack([np.zeros(depth), directions, -directions])
    monomials = np.column_stack([np.ones(len(nodes)), nodes, nodes[:, rows] * nodes[:, columns]])
    coefficients = np.linalg.pinv(monomials).T
    weights = np.zeros((len(nodes), 1 + depth, depth))
    weights[:, 0] = coefficients[:, 1 : 1 + depth]
    weights[:, 1 + columns, rows] = coefficients[:, 1 + depth :]
    return nodes, weights


def compute_stein_correction(
    joint: JointDensity,
    population: Floats,
    conditional: ConditionalGaussian,
    nodes: Floats,
    effect_gradients: Floats,
    block_weights: Floats,
) -> Floats:
    """Return the term to add to the gradient in the population parameters.

    `effect_gradients`, (points, nodes, effects), is from the evaluation that gave that gradient, in which each block's
    weights sum to `block_weights`.
    """
    tree = joint.tree
    stencil, differences = _build_stencil(tree.depth)
    effects = conditional.transform_nodes(tree, stencil)
    moments, correction = _compute_moments(nodes, effect_gradients), np.zeros_like(population)
    for _ in range(_ROUNDS):
        residuals = _standardize_gradients(tree, conditional, moments)
        residuals[:, 1 + tree.position_of_effect, np.arange(tree.effect_count)] += block_weights[
            :, tree.block_of_effect
        ]
        weights = np.zeros((len(population), len(stencil), tree.block_count + 1))
        for level in tree.levels:
            path_residuals = residuals[..., level.path].reshape(len(population), -1, level.block_count)
            weights[..., level.blocks] = (
                differences[..., : level.depth].reshape(len(stencil), -1) @ path_residuals
            )
        _, gradients, effect_gradients = joint.evaluate_weighted(population, effects, weights)
        correction += gradients.sum(axis=1)
        moments += _compute_moments(stencil, effect_gradients)
    return correction


def _compute_moments(nodes: Floats, effect_gradients: Floats) -> Floats:
    """Return the sums over the nodes of the gradient times 1 and times each position: (points, 1 + depth, effects)."""
    return np.vstack([np.ones(len(nodes)), nodes.T]) @ effect_gradients


def _standardize_gradients(tree: EffectTree, conditional: ConditionalGaussian, gradients: Floats) -> Floats:
    """Convert gradients in the effects, (points, sets, effects), to gradients in the standardised effects."""
    standardized = np.empty_like(gradients)
    child_sums: Floats | float = 0.0
    for index, level in reversed(list(enumerate(tree.levels))):
        blocks = gradients[..., level.effects].reshape(
            *gradients.shape[:2], level.width, 1, level.block_count
        )
        along_path = (blocks * conditional.factors[index][:, None]).sum(axis=2) + child_sums
        standardized[..., level.effects] = along_path[:, :, level.local_positions].reshape(
            *gradients.shape[:2], -1
        )
        if index:
            parent_level = tree.levels[index - 1]
            child_sums = level.sum_by_parent(along_path[:, :, : parent_level.depth], parent_level.block_count)
    return standardized
