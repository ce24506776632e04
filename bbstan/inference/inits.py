"""The user's starting values, as unconstrained points."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bbstan.errors import ArgumentError
from bbstan.model.base import BaseModel
from bbstan.numerics.arrays import Floats
from bbstan.numerics.optimization.multistart import MULTISTART, ModeSearch, draw_uniform_points, search_modes
from bbstan.runtime.seeds import create_random_stream

Inits = Mapping[str, Any] | Sequence[Mapping[str, Any]] | Callable[[np.random.Generator], Mapping[str, Any]]
"""Starting values: one mapping, several to take in turn, or a function that draws one."""
INITS_STREAM = 1


def count_listed_inits(inits: Inits) -> int:
    """Return the length of `inits` if it is a list, and 0 for a mapping or a function."""
    return len(inits) if isinstance(inits, list | tuple) else 0


def draw_init_points(model: BaseModel, inits: Inits, count: int, rng: np.random.Generator) -> Floats:
    """Return `count` unconstrained points. A parameter that `inits` leaves out starts at random, as in Stan."""
    bijector = model.bijector
    if callable(inits):
        mappings: list[Any] = [inits(rng) for _ in range(count)]
    else:
        listed = list(inits) if isinstance(inits, list | tuple) and inits else [inits]
        mappings = [listed[index % len(listed)] for index in range(count)]
    if not all(isinstance(mapping, Mapping) for mapping in mappings):
        raise ArgumentError("inits must map parameters to their values, as in {'mu': 0.5, 'sigma': 1}.")
    defaults = bijector.forward(draw_uniform_points(count, model.dims, rng))
    points = bijector.inverse(
        np.array([bijector.flatten(*pair) for pair in zip(mappings, defaults, strict=True)])
    )
    if not np.isfinite(points).all():
        name = bijector.get_coordinate_name(int(np.argmin(np.isfinite(points).all(axis=0))))
        raise ArgumentError(f"inits puts {name} exactly on its bound. Start it inside.")
    return points


def search_from_inits(model: BaseModel, inits: Inits | None, seed: int) -> ModeSearch:
    """Search for modes from `inits`. Without them, return the search that every method shares."""
    if inits is None:
        return model.mode_search
    count = MULTISTART.start_count if callable(inits) else count_listed_inits(inits) or 1
    return search_modes(
        model.get_hessian_target(),
        draw_init_points(model, inits, count, create_random_stream(seed, INITS_STREAM)),
    )
