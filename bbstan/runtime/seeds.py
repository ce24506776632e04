"""Seeds, and the streams of random numbers that derive from them."""

import secrets

import numpy as np

from bbstan.runtime.validation import validate_integer

MAX_SEED = 2**32 - 1


def resolve_seed(seed: object) -> int:
    """Return the validated `seed`, or a random one if it is None. Every result reports its seed."""
    return secrets.randbelow(2**31) if seed is None else validate_integer("seed", seed, 0, MAX_SEED)


def create_random_stream(seed: int, *purpose: int) -> np.random.Generator:
    """Return a generator that depends only on `seed` and the integers in `purpose`."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=purpose))
