"""AdvancedVI.jl's tutorial "Dealing with Constrained Posteriors". `run` follows it from top to bottom."""

from functools import partial
from typing import Any

import numpy as np

import bbstan
from bbstan.numerics.arrays import Floats
from bbstan.runtime.seeds import resolve_seed
from bbstan.runtime.validation import MAX_DRAWS, validate_integer
from bbstan.studies.constrained import summary, tables
from bbstan.studies.constrained.data import load_observations, rotate_to_nonzero_start
from bbstan.studies.study import STAN_WARMUP, Study, get_program_path

DEFAULT_SEED = 1
SMALL_N = 4
"""The sample size for the demonstration of a missing Jacobian."""
MAX_BOOTSTRAP_DRAWS = 500
"""On CmdStan, each bootstrap draw starts a process."""
DECLARATIONS = "real mu; real<lower=0> sigma;"
ALGORITHMS = ("batch-match", "advi", "proximal", "natural")
TUTORIAL_SETTINGS: dict[str, Any] = {
    "algorithm": "batch-match",
    "draws": 1000,
    "location": 0,
    "scale": 0.6,
    "steps": 100,
}


def mean_problem(y: Floats, theta: Floats) -> tuple[float, list[float]]:
    """Port of the tutorial's `Mean`: the log density and gradient at theta = (mu, sigma), with no Jacobian."""
    mu, sigma = theta
    sum_of_squares, term_count = np.sum((y - mu) ** 2) + mu**2, len(y) + 2
    log_density = -term_count * np.log(sigma) - np.log(sigma) ** 2 / 18 - sum_of_squares / sigma**2 / 2
    return log_density, [
        (np.sum(y - mu) - mu) / sigma**2,
        (sum_of_squares / sigma**2 - term_count - np.log(sigma) / 9) / sigma,
    ]


def run(
    data: Any = None,
    *,
    engine: str | None = None,
    seed: int | None = None,
    draws: int | None = None,
    n: int | None = None,
) -> Study:
    """Fit a normal model with a positive scale by variational inference, and compare with the exact posterior.

    Parameters
    ----------
    data : path, array, DataFrame or mapping, optional
        The observations ``y``. By default they are simulated from a standard normal.
    engine : {"cmdstan", "embedded"}, default "cmdstan"
    seed : int, default 1
    draws : int, default 4000
        The number of draws from each method. The bootstrap takes at most 500, and the tutorial's fit always 1,000.
    n : int, default 30
        The number of observations to simulate.

    Returns
    -------
    Study
    """
    engine, seed = engine or "cmdstan", resolve_seed(DEFAULT_SEED if seed is None else seed)
    draws = validate_integer("draws", 4000 if draws is None else draws, 20, MAX_DRAWS)

    # 1. The model is y ~ normal(mu, sigma). A Gaussian approximation cannot respect sigma > 0.
    y = load_observations(data, n, seed)

    # 2. A bijector maps unconstrained points to valid parameters. Stan's declarations define one.
    bijector_table = tables.tabulate_bijector(bbstan.Bijector(DECLARATIONS))

    # 3. Either wrap the bijector around the density (Stan or Python), or bake it into the density by hand.
    wrapped_model = bbstan.Model(get_program_path("constrained_mean"), {"N": len(y), "y": y}, engine)
    baked_model = bbstan.Model(
        get_program_path("constrained_baked"), {"N": len(y), "y": y, "with_jacobian": 1}, engine
    )
    route_models = {
        "wrapped, Stan": wrapped_model,
        "wrapped, Python": bbstan.FunctionModel(partial(mean_problem, y), DECLARATIONS),
        "baked": baked_model,
    }

    # 4. The tutorial's fit is 100 steps of batch-and-match. Every route gives the same Gaussian.
    route_fits = {
        route: bbstan.variational(model, seed=seed, **TUTORIAL_SETTINGS)
        for route, model in route_models.items()
    }
    tutorial_fit = route_fits["wrapped, Stan"]
    log_densities = {route: model.log_density(tutorial_fit.points) for route, model in route_models.items()}
    route_table = tables.tabulate_routes(route_fits, log_densities)

    # 5. Beyond the tutorial: run every method with its default settings, to compare with the exact posterior.
    method_fits: dict[str, bbstan.Draws] = {
        "NUTS": bbstan.sample(wrapped_model, draws, seed, warmup=STAN_WARMUP),
        **{name: bbstan.variational(wrapped_model, name, draws, seed) for name in ALGORITHMS},
        "Laplace": bbstan.laplace(wrapped_model, draws, seed),
    }
    if len(y) > 1:
        method_fits["bootstrap"] = bbstan.bootstrap(wrapped_model, min(draws, MAX_BOOTSTRAP_DRAWS), seed)

    # 6. A baked density still runs without its Jacobian, but is biased towards small sigma. The bias is largest
    #    in small samples.
    rotated_y = rotate_to_nonzero_start(y)
    small_y = rotated_y[:SMALL_N]
    small_models = {
        "with the Jacobian": baked_model.with_data(N=len(small_y), y=small_y),
        "without it": baked_model.with_data(N=len(small_y), y=small_y, with_jacobian=0),
    }
    jacobian_fits: dict[str, bbstan.Draws] = {}
    for label, model in small_models.items():
        jacobian_fits[f"NUTS, {label}"] = bbstan.sample(model, draws, seed, warmup=STAN_WARMUP)
    for label, model in small_models.items():
        jacobian_fits[f"batch-match, {label}"] = bbstan.variational(model, draws=draws, seed=seed)

    return summary.build_study(
        {
            "bijector": bijector_table,
            **tables.tabulate_tutorial_fit(tutorial_fit, is_simulated=data is None),
            **tables.tabulate_methods(y, method_fits),
            "routes": route_table,
            **tables.tabulate_jacobian_fits(small_y, jacobian_fits),
            "jacobian_shifts": tables.tabulate_jacobian_shifts(rotated_y, [2, SMALL_N, 8, 30, len(y)]),
        },
        y=y,
        route_fits=route_fits,
        comparison_fits=method_fits | jacobian_fits,
        small_n=len(small_y),
        algorithms=ALGORITHMS,
        declarations=DECLARATIONS,
        settings={"seed": seed, "engine": engine, "draws": draws},
        is_simulated=data is None,
    )
