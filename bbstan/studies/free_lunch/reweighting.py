"""Beyond the post: `multimodal` weights each mode by its mass, and is compared with both bootstrap variants."""

from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

import bbstan
from bbstan.errors import ConvergenceError
from bbstan.studies.free_lunch.post import local_optima, normalised, signed_model, signed_objective
from bbstan.studies.study import get_program_path

FAST_ENGINE = "embedded"
"""The engine for the sweep, the narrow-and-wide model and large data sets. Each would take minutes on CmdStan."""
LARGE_ROW_COUNT = 1000
"""Above this many rows, `multimodal` runs on `FAST_ENGINE` and the sweep truncates the data."""
SWEEP_PROBS = (0.05, 0.25, 0.45, 0.55, 0.75, 0.95)
RESTARTS = 20
"""The number of random initial values from which each bootstrap draw searches for the global optimum."""


def estimate_positive_mass(model: bbstan.Model, seed: int) -> tuple[float, float]:
    """Return P(theta > 0) and its standard error from `multimodal`, or NaNs if it has no reliable estimate."""
    if model.data["N"] > LARGE_ROW_COUNT:
        model = model.on(FAST_ENGINE)
    try:
        return bbstan.multimodal(model, seed=seed).probability("theta", 0, np.inf)
    except ConvergenceError:
        if model.data.get("tau_prior_shape", 1) > 0.5:
            raise
        return np.nan, np.nan  # The density may be unbounded at theta = 0, and then has no mode.


def sweep_prob(data: Mapping[str, Any], seed: int) -> pd.DataFrame:
    """Tabulate each method's P(theta > 0) for each true value in `SWEEP_PROBS`."""
    # The sign is independent of the observations, so truncating them does not change the true value.
    data = {**data, "N": min(data["N"], LARGE_ROW_COUNT), "x": data["x"][:LARGE_ROW_COUNT]}
    objective, posterior = signed_objective(data, FAST_ENGINE), signed_model(data, FAST_ENGINE)
    row_seeds = np.random.default_rng(seed).integers(2**31, size=len(SWEEP_PROBS)).tolist()
    return pd.DataFrame(
        {"prob": prob}
        | _compare_methods(objective.with_data(prob=prob), posterior.with_data(prob=prob), row_seed)
        for prob, row_seed in zip(SWEEP_PROBS, row_seeds, strict=True)
    )


def fit_narrow_and_wide(seed: int) -> tuple[pd.DataFrame, dict[str, float]]:
    """Fit a posterior whose highest mode has the least mass. Return its density, and estimates of that mass."""
    x = 1.86 + np.array([NormalDist().inv_cdf((rank + 0.5) / 50) for rank in range(50)])
    model = bbstan.Model(get_program_path("narrow_and_wide"), {"x": x}, FAST_ENGINE)
    theta = np.linspace(-3, 0.75, 1501)
    probability = normalised(model.log_density(theta[:, None]))
    shares = {"exact": float(probability[theta > 0].sum())} | _compare_methods(model, model, seed)
    return pd.DataFrame({"theta": theta, "density": probability / (theta[1] - theta[0])}), shares


def _compare_methods(objective: bbstan.Model, posterior: bbstan.Model, seed: int) -> dict[str, float]:
    """Estimate P(theta > 0) by both bootstrap variants on `objective`, and by `multimodal` on `posterior`."""
    local_theta = local_optima(objective, 400, seed)["theta"]
    global_fits = bbstan.bootstrap(objective, 64, seed, weights="multinomial", restarts=RESTARTS)
    return {
        "bootstrap_local": float(np.mean(local_theta > 0)),
        "bootstrap_global": float(np.mean(global_fits.stan_variable("theta") > 0)),
        "reweighted": estimate_positive_mass(posterior, seed)[0],
    }
