"""Assembly of the `Study`: the headline, the figures and results.json, from the tables that `run` computed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bbstan.studies.free_lunch import figures
from bbstan.studies.free_lunch.reweighting import RESTARTS
from bbstan.studies.free_lunch.tables import compute_total_variation
from bbstan.studies.study import Study, read_program_text


def build_study(
    tables: Mapping[str, pd.DataFrame],
    *,
    stan_data: Mapping[str, Any],
    mcmc: Any,
    full_data_optimum: pd.Series,
    narrow_mode_shares: Mapping[str, float],
    settings: Mapping[str, Any],
    is_simulated: bool,
    has_default_data: bool,
) -> Study:
    estimates, local_optima = tables["estimates"]["estimate"], tables["bootstrap_local"]
    scalar_data = {name: value for name, value in stan_data.items() if name != "x"}
    return Study(
        name="free-lunch",
        headline=_format_headline(estimates),
        tables={"data": pd.DataFrame({"x": stan_data["x"]}), **tables},
        figures={
            "posterior": figures.plot_posterior(tables["posterior"], tables["mcmc_draws"]),
            "bootstrap_curves": figures.plot_bootstrap_curves(tables["bootstrap_curves"]),
            "estimates": figures.plot_estimates(tables["estimates"]),
            "densities": figures.plot_densities(tables["posterior"], tables["mcmc_draws"]),
            "sweep": figures.plot_sweep(tables["sweep"]),
            "narrow_and_wide": figures.plot_narrow_and_wide(tables["narrow_and_wide"], narrow_mode_shares),
        },
        results={
            "p_positive": estimates.to_dict(),
            "map": {
                "theta": full_data_optimum["theta_opt"],
                "lp_pos": full_data_optimum["lp_pos"],
                "lp_neg": full_data_optimum["lp_neg"],
                "hessian": full_data_optimum["lp_hess_pos"],
            },
            "starts_keeping_sign": np.mean(local_optima["start"] * local_optima["theta"] > 0),
            "plotted_to_true_distance": compute_total_variation(tables["posterior"]),
            "divergences": int(mcmc.statistics["divergent__"].sum()),
            "narrow_and_wide": narrow_mode_shares,
            "data": scalar_data | {"mean": stan_data["x"].mean()},
            "settings": settings,
            "versions": mcmc.versions,
        },
        template_values={
            "is_simulated": is_simulated,
            "has_default_data": has_default_data,
            "labels": figures.METHOD_LABELS,
            "stan_code": read_program_text("free_lunch"),
            "restarts": RESTARTS,
        },
    )


def _format_headline(estimates: pd.Series) -> str:
    width = max(map(len, figures.METHOD_LABELS.values()))
    lines = [
        f"  {label:{width}}  {value:.3f}" for label, value in estimates.rename(figures.METHOD_LABELS).items()
    ]
    return "\n".join(["P(theta > 0)", *lines])
