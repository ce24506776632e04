"""Each group's log integral over its effects, and the gradient of their weighted sum.

The integral is adaptive Gauss-Hermite quadrature (Liu and Pierce, 1994), nested by level (Rabe-Hesketh, Skrondal and
Pickles, 2005). The gradient comes from Fisher's identity: it is the expectation of the joint density's gradient under
the effects' conditional distribution. A node's probability is its share of that distribution.
"""

from dataclasses import dataclass

import numpy as np

from bbstan.numerics.arrays import Floats
from bbstan.numerics.quadrature.conditional import ConditionalGaussian
from bbstan.numerics.quadrature.rules import Rule, build_simplex_nodes
from bbstan.numerics.quadrature.stein import compute_stein_correction, enforce_stein_identities
from bbstan.numerics.quadrature.tree import EffectTree, JointDensity


@dataclass(frozen=True)
class NodeSettings:
    """Which nodes are treated as having no mass."""

    min_probability: float = 1e-13
    """A less probable node is left out of the gradient, where its term may be infinite."""
    tail_radius: float = 4.0
    """In sds. Beyond it a NaN term is taken to be an overflow, with zero density. Within it NaN fails the point."""


NODES = NodeSettings()


@dataclass(frozen=True)
class Integrals:
    """One row for each point, which is NaN if the point cannot be computed."""

    terms: Floats
    """Each group's log integral, up to a constant, followed by the log prior."""
    gradients: Floats | None
    """Of the weighted sum of `terms`, in the population parameters. None if no weights were passed."""
    probabilities: Floats | None = None
    """Of a rule's nodes: (points, nodes, blocks). None if they were not needed."""


@np.errstate(all="ignore")
def integrate_gaussian(
    joint: JointDensity, population: Floats, conditional: ConditionalGaussian, weights: Floats | None
) -> Integrals:
    """Integrate exactly a log density that is quadratic in the effects.

    Its gradient is then quadratic too, so a mean over depth + 1 nodes is exact. Every path takes the same nodes,
    since no term reads two paths. `weights` has a column for each group, followed by one for the prior.
    """
    tree = joint.tree
    if weights is None:
        terms, gradients = joint.evaluate_terms(population, conditional.mean[:, None])[0], None
        # The mean of a Gaussian's log density is its maximum less 1/2 for each dimension.
        terms[..., :-1] -= np.bincount(tree.block_of_effect) / 2
    else:
        effects = conditional.transform_nodes(tree, build_simplex_nodes(tree.depth))
        terms, gradients, _ = joint.evaluate_weighted(
            population, effects, _expand_to_blocks(tree, weights)[:, None]
        )
        gradients = gradients.mean(axis=1)
    terms = terms.mean(axis=1)
    log_integrals = tree.sum_subtrees(terms[:, :-1] + conditional.log_determinants)
    return Integrals(np.column_stack([log_integrals, terms[:, -1]]), gradients)


@np.errstate(all="ignore")
def integrate_by_rule(
    joint: JointDensity,
    population: Floats,
    conditional: ConditionalGaussian,
    rule: Rule,
    weights: Floats | None,
) -> Integrals:
    """Integrate by `rule`, with its nodes mapped through `conditional`. `weights` is as for `integrate_gaussian`."""
    tree = joint.tree
    if rule.is_irregular:
        conditional = match_moments(joint, population, conditional, rule)
    effects = conditional.transform_nodes(tree, rule.nodes)
    terms, effect_gradients = _evaluate_nodes(joint, population, effects, rule)
    log_prior = terms[:, rule.find_central_node(0), -1]
    log_integrals, probabilities = sum_over_nodes(tree, rule, terms, conditional.log_determinants)
    integrals = np.column_stack([log_integrals, log_prior])
    if weights is None:
        return Integrals(integrals, None)

    # Zero times an infinite term is NaN, so a block with no mass at a node is evaluated at its mean instead.
    is_negligible = ~(probabilities > NODES.min_probability)
    if is_negligible.any():
        probabilities[is_negligible] = 0
        effects = np.where(is_negligible[..., tree.block_of_effect], conditional.mean[:, None], effects)
    if tree.depth == 1:
        scores = np.where(is_negligible, 0, effect_gradients * conditional.factors[0][:, 0])
        if rule.is_irregular:
            probabilities = _move_mass_across_kink(probabilities, scores)
        probabilities = enforce_stein_identities(probabilities, rule.nodes[:, 0], scores)
    node_weights, block_weights = np.empty_like(terms), _expand_to_blocks(tree, weights)
    np.multiply(probabilities, block_weights[:, None, :-1], out=node_weights[..., :-1])
    node_weights[..., -1] = weights[:, -1:] / rule.size
    _, node_gradients, effect_gradients = joint.evaluate_weighted(population, effects, node_weights)
    gradients = node_gradients.sum(axis=1)
    if tree.depth > 1 and rule.is_smooth:
        gradients += compute_stein_correction(
            joint, population, conditional, rule.nodes, effect_gradients, block_weights
        )
    return Integrals(integrals, gradients, probabilities)


def _expand_to_blocks(tree: EffectTree, weights: Floats) -> Floats:
    """Give each block its group's weight. The prior's weight stays last."""
    return weights if len(tree.levels) == 1 else weights[:, np.append(tree.group_of_block, tree.group_count)]


def _evaluate_nodes(
    joint: JointDensity, population: Floats, effects: Floats, rule: Rule
) -> tuple[Floats, Floats]:
    terms, gradients = joint.evaluate_terms(population, effects)
    if np.isnan(terms).any():
        is_in_tail = np.linalg.norm(rule.nodes, axis=1) > NODES.tail_radius
        terms[np.isnan(terms) & is_in_tail[:, None]] = -np.inf
    return terms, gradients


def sum_over_nodes(
    tree: EffectTree, rule: Rule, terms: Floats, log_determinants: Floats
) -> tuple[Floats, Floats]:
    """Return each group's log integral, and each node's probability for each block: (points, nodes, blocks)."""
    point_count, conditional_probabilities = len(terms), []
    child_log_integrals: Floats | float = 0.0
    for index, level in reversed(list(enumerate(tree.levels))):
        # A block's term does not depend on the nodes of lower levels, so it is read at their central node.
        level_terms = terms[..., level.blocks].reshape(
            point_count, *rule.shape[: index + 1], -1, level.block_count
        )
        level_terms = level_terms[..., rule.find_central_node(index + 1), :]
        log_masses = level_terms + rule.log_weights[index][:, None] + child_log_integrals
        # Log-sum-exp. The two bounds avoid NaN where every node has zero density.
        shift = np.maximum(log_masses.max(axis=-2, keepdims=True), -1e300)
        masses = np.exp(log_masses - shift, out=log_masses)
        total_mass = masses.sum(axis=-2, keepdims=True)
        conditional_probabilities.append(masses / np.maximum(total_mass, 1e-300))
        log_integrals = (np.log(total_mass) + shift)[..., 0, :]
        log_integrals += log_determinants[:, level.blocks].reshape(
            point_count, *[1] * index, level.block_count
        )
        if index:
            child_log_integrals = level.sum_by_parent(log_integrals, tree.levels[index - 1].block_count)
    if len(tree.levels) == 1:
        return log_integrals, conditional_probabilities[0]

    probabilities, path_probability = (
        np.empty((point_count, rule.size, tree.block_count)),
        np.ones((point_count, tree.group_count)),
    )
    for level, conditional_probability in zip(tree.levels, reversed(conditional_probabilities), strict=True):
        path_probability = (
            path_probability.take(level.parents, axis=-1)[..., None, :] * conditional_probability
        )
        # A block's probability is shared equally among the nodes of the lower levels.
        flattened = path_probability.reshape(point_count, -1, 1, level.block_count)
        shares = probabilities.reshape(point_count, flattened.shape[1], -1, tree.block_count)[
            ..., level.blocks
        ]
        np.divide(flattened, shares.shape[2], out=shares)
    return log_integrals, probabilities


def match_moments(
    joint: JointDensity, population: Floats, conditional: ConditionalGaussian, rule: Rule
) -> ConditionalGaussian:
    """Return the Gaussian with each single effect's mean and sd. Unlike its mode, they are smooth in `population`."""
    effects = conditional.transform_nodes(joint.tree, rule.nodes)
    terms = _evaluate_nodes(joint, population, effects, rule)[0]
    probabilities = sum_over_nodes(joint.tree, rule, terms, conditional.log_determinants)[1]
    mean = (probabilities * effects).sum(axis=1)
    sds = np.sqrt((probabilities * np.square(effects - mean[:, None])).sum(axis=1))
    return ConditionalGaussian.from_single_effects(mean, sds)


def _move_mass_across_kink(probabilities: Floats, scores: Floats) -> Floats:
    """Move probability between the two nodes where the score jumps most, until the mean score is zero.

    A kink between two nodes gives one of them too much weight, by an amount that depends on its exact position. The
    nodes must be in ascending order.
    """
    increments = np.diff(scores, axis=1)
    movable_mass = np.minimum(probabilities[:, 1:], probabilities[:, :-1])
    jumps = np.abs(2 * increments[:, 1:-1] - increments[:, :-2] - increments[:, 2:]) * movable_mass[:, 1:-1]
    left_node = 1 + jumps.argmax(axis=1, keepdims=True)
    increment, limit = (
        np.take_along_axis(values, left_node, axis=1) for values in (increments, movable_mass)
    )
    mean_score = (probabilities * scores).sum(axis=1, keepdims=True)
    moved_mass = np.nan_to_num(-mean_score / increment).clip(-limit, limit)
    node_indices = np.arange(probabilities.shape[1])[:, None]
    return (
        probabilities
        + moved_mass * (node_indices == left_node + 1)
        - moved_mass * (node_indices == left_node)
    )
