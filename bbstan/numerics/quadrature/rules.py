"""Quadrature rules for densities near the standard normal, from coarse to fine."""

from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import repeat
from math import prod

import numpy as np

from bbstan.numerics.arrays import Floats


@dataclass(frozen=True)
class RuleSettings:
    """The sequence of rules, and its limits."""

    orders: tuple[int, ...] = (2, 3, 4, 6, 8, 11, 16, 22, 31, 45, 71, 121, 221, 441, 881)
    """Nodes per axis. They grow geometrically, so that the difference of two rules estimates the coarser's error.
    Order 5 would not, since its error is often that of order 4."""
    max_smooth_order: int = 31
    """An integrand that needs more nodes has a kink or a second mode, where Gauss-Hermite converges slowly. Higher
    orders use the trapezoid rule in asinh(x / 2), which extends further and is denser."""
    range_per_node: float = 1 / 3
    max_range: float = 60.0
    """In sds from the centre, for that trapezoid rule."""
    min_wide_order: int = 8
    wide_growth_order: int = 22
    max_wide_range: float = 1000.0
    """A wide rule is the same trapezoid rule with a longer range, for a smooth integrand with heavy tails. On Student's
    t with 4 degrees of freedom, 8 of its nodes are as accurate as 31 of Gauss-Hermite. Its range in sds is its
    order, and grows as the square of that above `wide_growth_order`."""
    max_nodes: int = 8000
    """Per rule. Each node costs two gradients of the whole program in every evaluation."""
    max_unpruned_nodes: int = 70_000
    """Per rule. A larger grid is not built, since pruning would leave more than `max_nodes`."""
    min_pruned_order: int = 7
    """Below this order the corners of a grid carry too much mass to prune."""
    pruning_radius_squared: float = 1.3
    """Relative to the outermost node of an axis. Corners beyond it have negligible mass."""


RULES = RuleSettings()


@dataclass(frozen=True)
class Rule:
    """A product rule: every combination of one node from each level of a tree.

    For one tree, `orders` and `is_wide` identify a rule, so only they are compared.
    """

    orders: tuple[int, ...]
    """For each level, the number of nodes along one axis."""
    level_nodes: tuple[Floats, ...] = field(compare=False)
    """For each level, (nodes, width)."""
    log_weights: tuple[Floats, ...] = field(compare=False)
    """For each level, such that the weighted sum of a function's values is its Lebesgue integral."""
    is_wide: bool = False
    """Whether it is in the sequence of rules for heavy tails."""

    @property
    def order(self) -> int:
        return max(self.orders)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.level_nodes))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_smooth(self) -> bool:
        """Whether it assumes a smooth integrand with one mode."""
        return self.is_wide or self.order <= RULES.max_smooth_order

    @property
    def is_irregular(self) -> bool:
        """Whether it is for a single effect with a kink or a second mode, whose nodes follow its mean and sd."""
        return not self.is_smooth and self.nodes.shape[1] == 1

    @cached_property
    def nodes(self) -> Floats:
        """The combinations, (size, depth). The last level varies fastest."""
        level_indices = np.indices(self.shape).reshape(len(self.shape), -1)
        return np.hstack(
            [nodes[indices] for nodes, indices in zip(self.level_nodes, level_indices, strict=True)]
        )

    def find_central_node(self, first_level: int) -> int:
        """Return the index of the combination nearest the origin, among those of `first_level` and below."""
        nearest = [int(np.square(nodes).sum(axis=1).argmin()) for nodes in self.level_nodes[first_level:]]
        return int(np.ravel_multi_index(nearest, self.shape[first_level:])) if nearest else 0


@cache
def build_simplex_nodes(dims: int) -> Floats:
    """Return dims + 1 points with mean 0 and covariance I. A quadratic's mean over them is its normal expectation."""
    vertices = np.eye(dims + 1) - 1 / (dims + 1)
    return np.sqrt(dims + 1) * np.linalg.qr(vertices[:, :dims])[0]


@cache
def _build_axis_rule(order: int, is_wide: bool) -> tuple[Floats, Floats]:
    """Return the nodes and log weights in one dimension."""
    if is_wide and order >= RULES.min_wide_order:
        max_node = order * max(1, order / RULES.wide_growth_order)
        return _build_trapezoid_rule(order, min(max_node, RULES.max_wide_range))
    if order > RULES.max_smooth_order:
        return _build_trapezoid_rule(order, min(RULES.range_per_node * order, RULES.max_range))
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    return nodes, np.log(weights) + nodes**2 / 2


def _build_trapezoid_rule(order: int, max_node: float) -> tuple[Floats, Floats]:
    limit = np.arcsinh(max_node / 2)
    grid, step = np.linspace(-limit, limit, order, retstep=True)
    return 2 * np.sinh(grid), np.log(2 * step * np.cosh(grid))


@cache
def _build_grid(order: int, width: int, is_wide: bool) -> tuple[Floats, Floats]:
    """Return the nodes and log weights of the tensor product of `width` axes, with its corners pruned."""
    nodes, log_weights = _build_axis_rule(order, is_wide)
    indices = np.indices((order,) * width).reshape(width, order**width).T
    if order >= RULES.min_pruned_order:
        indices = indices[
            np.square(nodes[indices]).sum(axis=1) <= RULES.pruning_radius_squared * nodes.max() ** 2
        ]
    return nodes[indices], log_weights[indices].sum(axis=1)


@cache
def build_quadrature_rules(
    widths: tuple[int, ...], first_orders: tuple[int, ...] | None = None, is_wide: bool = False
) -> tuple[Rule, ...]:
    """Return the rules of at most `RULES.max_nodes` nodes for a tree with these `widths`, the coarsest first.

    `first_orders` has one of `RULES.orders` for each level, by default the lowest. Each rule refines every level.
    """
    first_orders = first_orders or (RULES.orders[0],) * len(widths)
    rules = []
    for orders in zip(*(RULES.orders[RULES.orders.index(order) :] for order in first_orders), strict=False):
        if prod(order**width for order, width in zip(orders, widths, strict=True)) > RULES.max_unpruned_nodes:
            break
        nodes, log_weights = zip(*map(_build_grid, orders, widths, repeat(is_wide)), strict=True)
        rules.append(Rule(orders, nodes, log_weights, is_wide))
    return tuple(rule for rule in rules if rule.size <= RULES.max_nodes)
