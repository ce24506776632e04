"""Stan's commonest random number generators, as nodes for which NumPy draws the values."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from bbstan.engines.embedded.compaction.graph import MAX_FINITE, Check, Graph, Node
from bbstan.engines.embedded.compaction.library import (
    apply_unary,
    compute_softmax,
    list_elements,
    map_elements,
)
from bbstan.numerics.arrays import Floats

_FINITE = Check("a parameter of a random number generator", -MAX_FINITE, MAX_FINITE)
_POSITIVE = _FINITE._replace(lower=math.ulp(0))
_PROBABILITY = Check("a probability", 0, 1)
_TRIALS = Check("a number of trials", 0, 2**31 - 1)
_RATE = Check("a Poisson rate", 0, 2**30)
"""Stan's limit. It rejects 0 as an argument, but not as the result of an underflow."""


class _Distribution(NamedTuple):
    draw: Callable[..., Any]
    """From a generator and an array for each parameter."""
    domains: tuple[Check, ...]


DISTRIBUTIONS = {
    "bernoulli_rng": _Distribution(lambda rng, p: rng.random(p.shape) < p, (_PROBABILITY,)),
    "binomial_rng": _Distribution(lambda rng, n, p: rng.binomial(n.astype(int), p), (_TRIALS, _PROBABILITY)),
    "poisson_rng": _Distribution(Generator.poisson, (_RATE,)),
    "normal_rng": _Distribution(Generator.normal, (_FINITE, _POSITIVE)),
    "gamma_rng": _Distribution(lambda rng, shape, rate: rng.gamma(shape) / rate, (_POSITIVE, _POSITIVE)),
    "beta_rng": _Distribution(Generator.beta, (_POSITIVE, _POSITIVE)),
}
"""The operations of random nodes, besides "categorical_rng". A node's last operand only makes its key unique."""


def draw_values(name: str, rng: Generator, operands: Floats) -> Any:
    """Draw for each element of the operands. A value outside its domain fails a check, or its draw is not used."""
    if name == "categorical_rng":
        totals = operands[:-1].cumsum(axis=0)
        return 1 + (totals[:-1] <= rng.random(totals.shape[1:]) * totals[-1]).sum(axis=0)
    draw, domains = DISTRIBUTIONS[name]
    parameters = zip(operands[:-1], domains, strict=True)
    return draw(rng, *(np.fmin(np.fmax(values, low), high) for values, (_, low, high) in parameters))


def _create_draw(name: str, graph: Graph, *parameters: Any) -> Node:
    for value, domain in zip(parameters, DISTRIBUTIONS[name].domains, strict=True):
        graph.require_interval([value], domain)
    return graph[name, *parameters, len(graph)]


def _require_domain(graph: Graph, value: Any, domain: Check) -> Any:
    graph.require_interval([value], domain)
    return value


def _draw_categorical(graph: Graph, chances: np.ndarray) -> Node:
    graph.require_simplex(values := list_elements(graph, chances), "the probabilities of categorical_rng")
    return graph["categorical_rng", *values, len(graph)]


def _draw_categorical_logit(graph: Graph, logits: np.ndarray) -> Node:
    graph.require_interval(logits.tolist(), _FINITE)
    return _draw_categorical(graph, compute_softmax(graph, logits))


def _draw_negative_binomial(graph: Graph, mean: Any, precision: Any) -> Node:
    rate = _create_draw("gamma_rng", graph, precision, precision / _require_domain(graph, mean, _POSITIVE))
    return _create_draw("poisson_rng", graph, rate)


def _draw_uniform(graph: Graph, lower: Any, upper: Any) -> Any:
    return lower + _require_domain(graph, upper - lower, _POSITIVE) * _create_draw("beta_rng", graph, 1, 1)


def _apply_link(link: str, draw: Callable[..., Any], graph: Graph, predictor: Any, *others: Any) -> Any:
    return draw(graph, apply_unary(link, graph, _require_domain(graph, predictor, _FINITE)), *others)


GENERATORS: dict[str, Callable[..., Any]] = {
    **{name: partial(_create_draw, name) for name in DISTRIBUTIONS},
    "poisson_rng": lambda graph, rate: _create_draw(
        "poisson_rng", graph, _require_domain(graph, rate, _POSITIVE)
    ),
    "bernoulli_logit_rng": partial(_apply_link, "inv_logit", partial(_create_draw, "bernoulli_rng")),
    "poisson_log_rng": partial(_apply_link, "exp", partial(_create_draw, "poisson_rng")),
    "neg_binomial_2_rng": _draw_negative_binomial,
    "neg_binomial_2_log_rng": partial(_apply_link, "exp", _draw_negative_binomial),
    "categorical_rng": _draw_categorical,
    "categorical_logit_rng": _draw_categorical_logit,
    "uniform_rng": _draw_uniform,
    "exponential_rng": lambda graph, rate: _create_draw("gamma_rng", graph, 1, rate),
    "lognormal_rng": lambda graph, *parameters: graph["exp", _create_draw("normal_rng", graph, *parameters)],
}
"""For each of Stan's functions, the function that builds one draw from the graph and its arguments."""


def call_generator(graph: Graph, name: str, *arguments: Any) -> Any:
    """Return a node, or an array of them if Stan vectorises the call."""
    if name.startswith("categorical") or np.ndarray not in map(type, arguments):
        return GENERATORS[name](graph, *arguments)
    return map_elements(partial(GENERATORS[name], graph), graph, *arguments)
