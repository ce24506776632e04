"""Assembly of the `Study`: the headline, the figures and results.json, from the tables that `run` computed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bbstan import Draws
from bbstan.numerics.arrays import Floats
from bbstan.studies.constrained import figures
from bbstan.studies.constrained.tables import extract_log_sigma
from bbstan.studies.study import Study, read_program_text


def build_study(
    tables: Mapping[str, pd.DataFrame],
    *,
    y: Floats,
    route_fits: Mapping[str, Any],
    comparison_fits: Mapping[str, Draws],
    small_n: int,
    algorithms: Sequence[str],
    declarations: str,
    settings: Mapping[str, Any],
    is_simulated: bool,
) -> Study:
    """`route_fits` starts with the tutorial's fit. `comparison_fits` holds every other fit, by its row label."""
    tutorial_fit = next(iter(route_fits.values()))
    location, scale = tutorial_fit.location, tutorial_fit.scale
    lines = [
        f"  {name:11}  {row['mean']:6.3f}  {row['sd']:.3f}" for name, row in tables["methods"].iterrows()
    ]
    return Study(
        name="constrained",
        headline="\n".join(["mean and sd of log sigma", *lines]),
        tables={"data": pd.DataFrame({"y": y}), **tables},
        figures={
            "tutorial": figures.plot_tutorial(tables["tutorial_histogram"], 1.0 if is_simulated else None),
            "methods": figures.plot_methods(tables["method_histograms"], tables["exact"]),
            "jacobian": figures.plot_jacobian(tables["jacobian_histograms"], tables["jacobian_exact"]),
        },
        results={
            "tutorial": {
                "location": location,
                "scale": scale,
                "converged": tutorial_fit.converged,
                "c22": scale[1, 1],
                "scaled_c11": scale[0, 0] * np.sqrt(len(y) + 1) / np.exp(location[1]),
            },
            "log_sigma": tables["methods"].to_dict("index"),
            "routes": tables["routes"].to_dict("index"),
            "routes_differ_by": max(
                tutorial_fit.gaussian.measure_change(fit.gaussian) for fit in route_fits.values()
            ),
            "jacobian": {
                "n": small_n,
                "log_sigma": tables["jacobian"].to_dict("index"),
                "shifts": tables["jacobian_shifts"],
            },
            "unconverged": [
                name for name in algorithms if not comparison_fits[name].diagnostics["converged"]
            ],
            "data": {"N": len(y), "mean": y.mean(), "sd": y.std()},
            "settings": settings,
            "versions": tutorial_fit.versions,
        },
        template_values={
            "is_simulated": is_simulated,
            "declarations": declarations,
            "algorithms": algorithms,
            "r_hats": {name: fit.diagnostics.get("r_hat", 1) for name, fit in comparison_fits.items()},
            "bootstrap_draw_count": len(comparison_fits.get("bootstrap", ())),
            "failed_draw_count": sum(
                len(fit) - len(extract_log_sigma(fit)) for fit in comparison_fits.values()
            ),
            "wrapped_code": read_program_text("constrained_mean"),
            "baked_code": read_program_text("constrained_baked"),
        },
    )
