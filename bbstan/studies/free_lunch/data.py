"""The post's data list, with observations that are simulated or supplied by the user."""

from os import PathLike
from typing import Any

import numpy as np

from bbstan.data import read_observations
from bbstan.errors import ArgumentError
from bbstan.runtime.seeds import create_random_stream
from bbstan.runtime.validation import validate_integer, validate_real

DEFAULTS = {"prob": 0.8, "x_sd": 1.0, "tau_prior_shape": 1.0, "tau_prior_rate": 1.0}
DEFAULT_N = 50
MAX_N = 1_000_000


def build_stan_data(
    seed: int, data: Any = None, n: int | None = None, tau_true: float | None = None, **options: float | None
) -> dict[str, Any]:
    """Return the post's data list. For each key of `DEFAULTS`, `options` overrides `data`, then the default."""
    x, stored_values = (None, {}) if data is None else read_observations(data, "x")
    source = data if isinstance(data, str | PathLike) else "the data"
    values = {}
    for name, default in DEFAULTS.items():
        label, value = name, options.get(name)
        if value is None:
            label, value = f"{name} in {source}", stored_values.get(name, default)
        values[name] = (
            validate_real(label, value, 0, 1)
            if name == "prob"
            else validate_real(label, value, 0, ends=False)
        )
    if x is None:
        rng = create_random_stream(seed)
        prior_draw = rng.gamma(values["tau_prior_shape"], 1 / values["tau_prior_rate"])
        tau = prior_draw if tau_true is None else validate_real("tau_true", tau_true, 0)
        x = rng.normal(tau, values["x_sd"], validate_integer("N", DEFAULT_N if n is None else n, 1, MAX_N))
    elif n not in (None, len(x)) or tau_true is not None:
        raise ArgumentError("n and tau_true apply only to simulated data. Omit them when data is given.")
    return {"N": validate_integer("The number of observations", len(x), 1, MAX_N), "x": x, **values}


def split_single_observation(stan_data: dict[str, Any]) -> dict[str, Any]:
    """Return equivalent data with N >= 2, which `bootstrap` requires.

    Two copies of one observation, each with twice the variance, have the same likelihood under any weights.
    """
    if stan_data["N"] > 1:
        return stan_data
    return stan_data | {"N": 2, "x": np.repeat(stan_data["x"], 2), "x_sd": stan_data["x_sd"] * np.sqrt(2)}
