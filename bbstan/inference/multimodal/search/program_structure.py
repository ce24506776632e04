"""What a program's syntax tree says about its modes: constructs that create them, and the terms of its mixtures.

In `log_mix(0.5, normal_lpdf(t | 0, 1), normal_lpdf(t | 1.5, 0.02))`, the narrow term has a basin that random starts
miss, since the wide term dominates everywhere else. So the program is rewritten with one term in place of the mixture,
and the optimum of that program is a start for the original.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from bbstan.analysis.multimodality import find_solver_calls, has_multimodal_syntax, list_mixture_terms
from bbstan.engines.loading import DEFAULT_ENGINE
from bbstan.errors import OPTIONAL_STEP_ERRORS, DataError
from bbstan.frontend import Source, ast
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.program import DENSITY_BLOCKS
from bbstan.model.base import BaseModel
from bbstan.model.marginal.exact import ExactMarginal
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats
from bbstan.numerics.optimization import draw_random_starts
from bbstan.numerics.optimization.maximize import maximize_target
from bbstan.numerics.optimization.multistart import MULTISTART
from bbstan.runtime.console import suppress_messages


class _MixtureTermSettings(NamedTuple):
    max_programs: int = 40
    """Each rewritten program must be loaded, and nested mixtures have exponentially many."""
    max_container_size: int = 20
    """The most elements that are tried from a container of terms, as in `log_sum_exp(terms)`."""
    max_steps: int = 100
    """Of the optimiser. Its results are only starts."""


_SETTINGS = _MixtureTermSettings()


def has_multimodal_construct(model: BaseModel) -> bool:
    """Return True if the program has a construct that often creates several modes. A Python density might have any."""
    if isinstance(model, ExactMarginal):
        model = model.marginal.joint
    return not isinstance(model, Model) or has_multimodal_syntax(model.program)


def has_solver_call(model: BaseModel) -> bool:
    """Return True if the density calls a differential equation solver, an algebraic solver or an integrator."""
    return isinstance(model, Model) and bool(find_solver_calls(model.program))


def find_term_optima(model: Model, starts: Floats) -> Floats:
    """Maximise from `starts` each program in which mixtures are replaced by single terms. Return all the end points."""
    optima = [np.empty((0, model.dims))]
    for variant in islice(generate_term_models(model), _SETTINGS.max_programs):
        result = maximize_target(variant.target, starts, MULTISTART.tolerance, max_steps=_SETTINGS.max_steps)
        optima.append(result.points[np.isfinite(result.log_densities)])
    return np.concatenate(optima)


def generate_term_models(model: Model) -> Iterator[Model]:
    """Yield each model with one mixture replaced by one of its terms, then each with two replaced, and so on."""
    worklist, seen_texts = deque([model]), set()
    while worklist:
        program = worklist.popleft().program
        for node in program.iter_nodes(*DENSITY_BLOCKS):
            terms = list_mixture_terms(node)
            if is_container := len(terms) == 1:
                indices = range(1, _SETTINGS.max_container_size + 1)
                terms = [ast.Index(terms[0], (ast.IntLiteral(index),)) for index in indices]
            for term in terms:
                builder = ProgramBuilder(program)
                builder.replace_nodes({node: term})
                builder.remove_block("generated quantities")
                source = builder.to_source()
                if source.text in seen_texts:
                    continue
                seen_texts.add(source.text)
                if variant := _try_load_variant(model, source):
                    worklist.append(variant)
                    yield variant
                elif is_container:
                    break  # The index is past the end of the container, whose size is known only at run time.


def _try_load_variant(model: Model, source: Source) -> Model | None:
    """Return None unless the embedded engine runs `source`, and its density is positive somewhere."""
    try:
        with suppress_messages():
            variant = Model(source, model.data, DEFAULT_ENGINE, seed=model.seed)
            draw_random_starts(variant.target, 1, np.random.default_rng(0))
    except (DataError, *OPTIONAL_STEP_ERRORS):  # An index past a container's end is a DataError.
        return None
    return variant
