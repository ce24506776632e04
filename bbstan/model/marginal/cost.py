"""The limits on the time and memory of an integral, and the first density that meets them."""

from dataclasses import dataclass, replace

import numpy as np

from bbstan.model.bijector import Bijector
from bbstan.model.marginal.density import MarginalDensity
from bbstan.numerics.quadrature.integrator import Integrator
from bbstan.numerics.quadrature.rules import Rule, build_quadrature_rules
from bbstan.numerics.quadrature.tree import EffectTree, JointDensity


@dataclass(frozen=True)
class CostSettings:
    """Limits on time and memory. An element is one value of one effect."""

    batch_elements_in_process: int = 2**16
    """Per call of the program. A batch this small stays in the processor's cache."""
    batch_elements_subprocess: int = 2**21
    """The same where each call starts a process. It also bounds the states of one batch of draws."""
    max_draws_per_batch: int = 1024
    max_elements_per_point: int = 10**8
    """Nodes times effects (800 MB). A larger rule is not used."""
    max_search_nodes: int = 30
    max_search_order: int = 9
    max_search_cost: int = 300
    """Nodes times population parameters, which is the cost of a Hessian. The rough search uses the finest rule within
    these three limits, and of order 3 at least."""


COST = CostSettings()


def list_affordable_rules(
    tree: EffectTree, first_orders: tuple[int, ...] | None = None, is_wide: bool = False
) -> tuple[Rule, ...]:
    rules = build_quadrature_rules(tree.widths, first_orders, is_wide)
    return tuple(rule for rule in rules if rule.size * tree.effect_count <= COST.max_elements_per_point)


def build_initial_density(
    joint: JointDensity, bijector: Bijector, is_exact: bool, in_process: bool
) -> MarginalDensity | None:
    """Return a density that is accurate enough to search with, or None if fewer than two rules are affordable."""
    tree = joint.tree
    batch_elements = COST.batch_elements_in_process if in_process else COST.batch_elements_subprocess
    integrator = Integrator(joint, (), np.zeros(2 * tree.effect_count), batch_elements)
    if not is_exact:
        rules = list_affordable_rules(tree)
        if len(rules) < 2:
            return None
        max_nodes = min(COST.max_search_nodes, COST.max_search_cost // max(1, bijector.dims))
        cheap_count = sum(rule.size <= max_nodes and rule.order <= COST.max_search_order for rule in rules)
        integrator = replace(integrator, rules=rules[min(max(1, cheap_count - 1), len(rules) - 2) :])
    max_batch = int(np.clip(COST.batch_elements_subprocess // tree.effect_count, 1, COST.max_draws_per_batch))
    return MarginalDensity(
        integrator, bijector, True, tree.group_count, max_batch=max_batch, in_process=in_process
    )
