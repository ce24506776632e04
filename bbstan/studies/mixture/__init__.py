"""The mixture experiment of Fong, Lyddon and Holmes (2019), then the same experiment with an asymmetric prior."""

from typing import Any

import numpy as np

import bbstan
from bbstan.numerics.arrays import Floats
from bbstan.runtime.seeds import resolve_seed
from bbstan.runtime.validation import validate_integer
from bbstan.studies.mixture import summary, tables
from bbstan.studies.mixture.data import ASYMMETRIC_PRIOR_MEAN, TRUE_PARAMETERS, load_observations
from bbstan.studies.study import Study, get_program_path

DEFAULT_SEED = 1


def run(
    data: Any = None,
    *,
    engine: str | None = None,
    seed: int | None = None,
    draws: int | None = None,
    n: int | None = None,
    full: bool = False,
) -> Study:
    """Fit a mixture of three normals, and compare each method's share of draws in its six labellings.

    Parameters
    ----------
    data : path, array, DataFrame or mapping, optional
        The observations ``y``, of which a fifth are held out. By default they are simulated.
    engine : {"cmdstan", "embedded"}, default "cmdstan"
        The engine for NUTS. The other methods run on the embedded engine, because on CmdStan each of their thousands
        of optimisations would start a process.
    seed : int, default 1
    draws : int, optional
        The number of draws from each bootstrap: 100, or 2,000 with `full`.
    n : int, default 1000
        The number of training observations to simulate.
    full : bool
        Run at the published size, and add bootstraps with 1, 2 and 5 restarts.

    Returns
    -------
    Study
    """
    engine, seed = engine or "cmdstan", resolve_seed(DEFAULT_SEED if seed is None else seed)
    draws = validate_integer("draws", (2000 if full else 100) if draws is None else draws, 10, 100_000)
    chain = {"draws": 2000, "warmup": 1000} if full else {"draws": 500, "warmup": 300}

    # 1. The model. Permuting the three components leaves the likelihood unchanged, so it has six equal modes.
    observations = load_observations(data, n, seed)
    model = bbstan.Model(get_program_path("mixture"), observations.to_stan_data(observations.train), engine)

    # 2. The paper's experiment. A bootstrap with random restarts visits every labelling; the other methods do not.
    embedded_model = model.on("embedded")
    fits: dict[str, bbstan.Draws] = {}
    for restarts in (10, 5, 2, 1) if full else (10,):
        fits["1 restart" if restarts == 1 else f"{restarts} restarts"] = bbstan.bootstrap(
            embedded_model, draws, seed, restarts=restarts, inits=_draw_inits, prior_weight=0
        )
    fixed_inits = _compute_fixed_inits(observations.train)
    fits["fixed start"] = bbstan.bootstrap(
        embedded_model, draws, seed, restarts=1, inits=fixed_inits, prior_weight=0
    )
    fits["one NUTS chain"] = bbstan.sample(model, chain["draws"], seed, chains=1, warmup=chain["warmup"])
    fits["variational"] = bbstan.variational(embedded_model, draws=chain["draws"], seed=seed)

    # 3. Restarts get the shares right only by symmetry. Unequal prior means give the labellings unequal masses,
    #    which importance sampling from a fit under the symmetric prior computes.
    symmetric_model = model.with_data(**observations.to_stan_data(observations.asymmetric_train))
    asymmetric_model = symmetric_model.with_data(prior_mean=ASYMMETRIC_PRIOR_MEAN)
    fixed_inits = _compute_fixed_inits(observations.asymmetric_train)
    symmetric_fit = bbstan.sample(symmetric_model, 1000, seed, chains=1, warmup=500, inits=fixed_inits)
    true_shares, true_share_se = tables.compute_true_shares(symmetric_model, asymmetric_model, symmetric_fit)

    # 4. Under that prior only `multimodal`, which weights each mode by its mass, recovers the shares.
    embedded_model = asymmetric_model.on("embedded")
    multimodal_fit = bbstan.multimodal(embedded_model, seed=seed)
    restart_options: dict[str, Any] = {"draws": draws, "seed": seed, "restarts": 10, "inits": _draw_inits}
    asymmetric_fits: dict[str, bbstan.Draws] = {
        "restarts, no prior": bbstan.bootstrap(embedded_model, **restart_options, prior_weight=0),
        "restarts, prior": bbstan.bootstrap(embedded_model, **restart_options),
        "one NUTS chain": bbstan.sample(
            asymmetric_model, chain["draws"], seed, chains=1, warmup=chain["warmup"]
        ),
        "variational": bbstan.variational(embedded_model, draws=chain["draws"], seed=seed),
        "multimodal": multimodal_fit,
    }

    return summary.build_study(
        {
            "means": tables.tabulate_means(fits),
            "coverage": tables.tabulate_coverage(fits),
            "shares": tables.tabulate_share_errors(asymmetric_fits, true_shares),
        },
        observations=observations,
        true_score=tables.compute_score_at(model, TRUE_PARAMETERS) if data is None else None,
        true_share_se=true_share_se,
        multimodal_failure=multimodal_fit.reason,
        settings={"seed": seed, "engine": engine, "draws": draws, "chain": chain, "full": bool(full)},
        versions={**symmetric_fit.versions, **multimodal_fit.versions},
        is_simulated=data is None,
    )


def _draw_inits(rng: np.random.Generator) -> dict[str, Floats]:
    """Draw the paper's initial values: Dirichlet weights, uniform means and inverse-gamma variances."""
    return {
        "share": rng.dirichlet([1, 1, 1]),
        "mu": rng.uniform(-2, 6, 3),
        "sigma": rng.gamma(1, 1, 3) ** -0.5,
    }


def _compute_fixed_inits(y: Floats) -> dict[str, Any]:
    return {"share": [1 / 3] * 3, "mu": np.quantile(y, [0.05, 0.25, 0.7]), "sigma": [0.5] * 3}
