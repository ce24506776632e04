"""Giordano's "The Bayesian Bootstrap Is Not a Free Lunch" (2019). `run` follows the post from top to bottom."""

from typing import Any

import numpy as np

import bbstan
from bbstan.runtime.seeds import resolve_seed
from bbstan.runtime.validation import MAX_DRAWS, validate_integer
from bbstan.studies.free_lunch import post, reweighting, summary, tables
from bbstan.studies.free_lunch.data import build_stan_data, split_single_observation
from bbstan.studies.study import STAN_WARMUP, Study

DEFAULT_SEED = 129
"""The post set no seed. This seed gives a sample mean near the 0.36 that its figures imply."""


def run(
    data: Any = None,
    *,
    engine: str | None = None,
    seed: int | None = None,
    n: int | None = None,
    prob: float | None = None,
    x_sd: float | None = None,
    tau_prior_shape: float | None = None,
    tau_prior_rate: float | None = None,
    tau_true: float | None = None,
    draws: int | None = None,
    mcmc_draws: int | None = None,
    starts: int | None = None,
) -> Study:
    """Estimate P(theta > 0) by MCMC and by the bootstrap, in a model where it is known to equal `prob`.

    Parameters
    ----------
    data : path, array, DataFrame or mapping, optional
        The observations ``x``, or the post's whole data list. By default they are simulated.
    engine : {"cmdstan", "embedded"}, default "cmdstan"
    seed : int, default 129
    n : int, default 50
        The number of observations to simulate.
    prob : float, default 0.8
        The prior probability that theta is positive.
    x_sd, tau_prior_shape, tau_prior_rate : float, default 1
        The sd of the observations, and the parameters of the gamma prior of tau.
    tau_true : float, optional
        The mean of the simulated observations. By default it is drawn from its prior.
    draws : int, default 50
        The number of bootstrap draws that find the global optimum.
    mcmc_draws : int, default 4000
        The number of NUTS draws.
    starts : int, optional
        The number of bootstrap draws that find a local optimum: 800, or 200 above 1,000 observations.

    Returns
    -------
    Study
    """
    engine, seed = engine or "cmdstan", resolve_seed(DEFAULT_SEED if seed is None else seed)

    # 1. The model. The observations have mean tau = theta^2, so they carry no information about the sign of theta,
    #    and P(theta > 0 | x) equals the prior probability `prob`.
    data_options = {"x_sd": x_sd, "tau_prior_shape": tau_prior_shape, "tau_prior_rate": tau_prior_rate}
    stan_data = build_stan_data(seed, data, n, tau_true, prob=prob, **data_options)
    draws = _resolve_count("draws", draws, 50)
    mcmc_draws = _resolve_count("mcmc_draws", mcmc_draws, 4000)
    starts = _resolve_count("starts", starts, 800 if stan_data["N"] <= 1000 else 200)
    model = post.post_model(stan_data, engine)

    # 2. MCMC recovers `prob`: it samples tau, and draws the sign from its prior. This is the post's first figure.
    mcmc = bbstan.sample(model, mcmc_draws, seed, warmup=STAN_WARMUP)
    mcmc_table = mcmc.to_pandas()[["tau", "z", "theta"]]
    signed_model = post.signed_model(stan_data, engine)
    posterior_grid = tables.add_densities(post.theta_grid(mcmc), signed_model)

    # 3. A bootstrap that finds a local optimum keeps the sign of its initial value, so it estimates 0.5.
    bootstrap_data = split_single_observation(stan_data)
    local_optima = post.local_optima(post.signed_objective(bootstrap_data, engine), starts, seed)

    # 4. Resampling never changes which mode is higher. This is the post's second figure.
    weighted_model = post.weighted_model(bootstrap_data, engine)
    multinomial_fits = post.bootstrap_fits(weighted_model, "multinomial", draws, seed)
    theta_max = 2 * mcmc_table["theta"].abs().max()
    bootstrap_curves = post.bootstrap_curves(weighted_model, multinomial_fits, theta_max)

    # 5. So a bootstrap that finds the global optimum estimates 0 or 1, with either kind of weights.
    global_optima = post.bootstrap_table(weighted_model, multinomial_fits)
    dirichlet_fits = post.bootstrap_fits(weighted_model, "dirichlet", draws, seed)
    dirichlet_optima = post.bootstrap_table(weighted_model, dirichlet_fits)
    full_data_fit = post.bootstrap_fits(weighted_model, np.ones((1, bootstrap_data["N"])), None, seed)
    full_data_optimum = post.bootstrap_table(weighted_model, full_data_fit).iloc[0]

    # 6. Beyond the post: weighting each mode by its mass recovers `prob`, for any `prob`, and also where the
    #    highest mode has the least mass.
    reweighted_estimate = reweighting.estimate_positive_mass(signed_model, seed)
    sweep = reweighting.sweep_prob(bootstrap_data, seed)
    narrow_and_wide_curve, narrow_mode_shares = reweighting.fit_narrow_and_wide(seed)

    estimates = tables.tabulate_estimates(
        exact=stan_data["prob"],
        theta_draws={
            "mcmc": mcmc_table["theta"],
            "bootstrap_local": local_optima["theta"].dropna(),
            "bootstrap_global": global_optima["theta_opt"],
            "bootstrap_global_dirichlet": dirichlet_optima["theta_opt"],
        },
        reweighted=reweighted_estimate,
    )
    return summary.build_study(
        {
            "mcmc_draws": mcmc_table,
            "posterior": posterior_grid,
            "bootstrap_curves": bootstrap_curves,
            "bootstrap": global_optima,
            "bootstrap_dirichlet": dirichlet_optima,
            "bootstrap_local": local_optima,
            "estimates": estimates,
            "sweep": sweep,
            "narrow_and_wide": narrow_and_wide_curve,
        },
        stan_data=stan_data,
        mcmc=mcmc,
        full_data_optimum=full_data_optimum,
        narrow_mode_shares=narrow_mode_shares,
        settings={"seed": seed, "engine": engine, "draws": draws, "mcmc_draws": mcmc_draws, "starts": starts},
        is_simulated=data is None,
        has_default_data=seed == DEFAULT_SEED
        and all(option is None for option in (data, n, tau_true, *data_options.values())),
    )


def _resolve_count(name: str, count: int | None, default: int) -> int:
    return validate_integer(name, default if count is None else count, 1, MAX_DRAWS)
