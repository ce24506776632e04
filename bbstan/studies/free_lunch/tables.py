"""The tables that the study adds to the post's: densities on the grid, and estimates with their intervals."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from bbstan import Model
from bbstan.studies.free_lunch.post import normalised

_Z_95 = 1.96


def add_densities(grid: pd.DataFrame, signed_model: Model) -> pd.DataFrame:
    """Add the post's curve and the true density of theta to a `theta_grid`. Both integrate to 1."""
    spacing = grid["theta"].diff().mean()
    return grid.assign(
        plotted_density=normalised(grid["lp"]) / spacing,
        true_density=normalised(signed_model.log_density(grid[["theta"]])) / spacing,
    )


def compute_total_variation(grid: pd.DataFrame) -> float:
    """Return the total variation distance between the two densities of `add_densities`."""
    spacing = grid["theta"].diff().mean()
    return float((grid["plotted_density"] - grid["true_density"]).abs().sum() * spacing / 2)


def tabulate_estimates(
    exact: float, theta_draws: Mapping[str, pd.Series], reweighted: tuple[float, float]
) -> pd.DataFrame:
    """Tabulate each method's P(theta > 0) with a 95% interval. `reweighted` is (estimate, standard error)."""
    estimate, standard_error = reweighted
    margin = _Z_95 * standard_error
    rows = {
        "exact": {"estimate": exact},
        **{method: _estimate_proportion(theta > 0) for method, theta in theta_draws.items()},
        "reweighted": {"estimate": estimate, "low": estimate - margin, "high": estimate + margin},
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")


def _estimate_proportion(indicators: pd.Series) -> dict[str, float]:
    """Return the proportion with its Wilson interval, which has a positive width even at 0 and 1."""
    proportion, count, z = float(np.mean(indicators)), len(indicators), _Z_95
    centre = (proportion + z**2 / (2 * count)) / (1 + z**2 / count)
    margin = z * np.sqrt(proportion * (1 - proportion) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    low, high = max(0, centre - margin), min(1, centre + margin)
    return {"estimate": proportion, "low": low, "high": high, "draws": count}
