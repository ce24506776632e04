"""The search for the maxima of a hierarchy's marginal. It has fixed starts, so that every method can share it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from bbstan.errors import ConvergenceError
from bbstan.model.hierarchy.hyperparameters import find_hierarchy_start
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats
from bbstan.numerics.transport.marginal import LaplaceMarginal, Maximum
from bbstan.numerics.transport.search import search_marginal


class _Search(NamedTuple):
    """It must not refer to the model, or that would never be freed."""

    cost: float
    steps: Floats
    """Of the Hessian's differences."""
    maxima: list[Maximum]
    failure: str = ""


_searches: WeakKeyDictionary[Model, dict[bytes, _Search]] = WeakKeyDictionary()
"""By model, and then by hyperparameters."""


def is_far_above(model: Model, point: Floats, points: Floats) -> bool:
    """A typical draw is about 0.5 below its mode in log density for each parameter. The margin is twice that."""
    return bool(model.log_density(point) >= model.log_density(points).max(initial=-np.inf) + model.dims)


def find_higher_point(model: Model, points: Floats) -> Floats | None:
    """Return a point of a nonlinear hierarchy that is far above all `points`, as when they are on a plateau."""
    point = find_hierarchy_start(model)
    return point if point is not None and is_far_above(model, point, points) else None


def search_from_starts(
    model: Model, marginal: LaplaceMarginal, rng: np.random.Generator, starts: Floats | None = None
) -> tuple[LaplaceMarginal, list[Maximum]]:
    """Run `search_marginal`, and again from `find_hierarchy_start` if it fails or misses the mass."""
    try:
        found_marginal, maxima = search_marginal(marginal, rng, starts)
    except ConvergenceError:
        if (point := find_hierarchy_start(model)) is None:
            raise
        return search_marginal(marginal, rng, point[None])
    best_point = marginal.join_maximum(maxima[0])
    if (point := find_higher_point(model, best_point)) is None:
        return found_marginal, maxima
    other_marginal, other_maxima = search_marginal(marginal, rng, point[None])
    is_heavier = other_maxima[0].log_mass > maxima[0].log_mass
    return (other_marginal, other_maxima) if is_heavier else (found_marginal, maxima)


def _run_search(model: Model, marginal: LaplaceMarginal, charge_cost: Callable[[float], None]) -> _Search:
    costs = []

    def record_cost(cost: float) -> None:
        costs.append(cost)
        charge_cost(cost)

    try:
        marginal, maxima = search_from_starts(
            model, marginal.with_meter(record_cost), np.random.default_rng(0)
        )
    except ConvergenceError as error:
        return _Search(sum(costs), marginal.hessian.steps, [], str(error))
    return _Search(sum(costs), marginal.hessian.steps, maxima)


def search_hierarchy(
    model: Model, marginal: LaplaceMarginal, charge_cost: Callable[[float], None] = lambda _cost: None
) -> tuple[LaplaceMarginal, list[Maximum]]:
    """Return or raise what `search_from_starts` does on `model`'s marginal. Treat the maxima as read-only.

    `charge_cost` receives the estimated microseconds even if the search has run before, so that no result depends on
    the order of the methods. It may raise, which abandons the search.
    """
    searches, key = _searches.setdefault(model, {}), marginal.hyperparameters.tobytes()
    if key in searches:
        charge_cost(searches[key].cost)
    else:
        searches[key] = _run_search(model, marginal, charge_cost)
    _, steps, maxima, failure = searches[key]
    if failure:
        raise ConvergenceError(failure)
    return replace(marginal, hessian=replace(marginal.hessian, steps=steps)), maxima
