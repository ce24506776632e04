"""The study's tables, computed from its fits. A function that returns several keys them by file name."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bbstan import Bijector, Draws
from bbstan.numerics.arrays import Floats
from bbstan.studies.constrained import exact


def tabulate_bijector(bijector: Bijector) -> pd.DataFrame:
    """Tabulate three unconstrained points with their parameter values and log Jacobians."""
    points = np.array([[0.5, -2.0], [0.5, 0.0], [0.5, 2.0]])
    return pd.DataFrame(
        np.column_stack([points, bijector.forward(points), bijector.log_jacobian(points)]),
        columns=["eta1", "eta2", *bijector.names, "log_jacobian"],
    )


def tabulate_tutorial_fit(fit: Any, is_simulated: bool) -> dict[str, pd.DataFrame]:
    """Tabulate the draws, histogram and trace of a variational fit. The tutorial plots sigma on (0, 2)."""
    sigma = fit.stan_variable("sigma")
    upper_limit = 2 if is_simulated else 2 * float(np.median(sigma))
    return {
        "tutorial_draws": fit.to_pandas(),
        "tutorial_histogram": _compute_histogram(sigma, 0, upper_limit, bin_count=50),
        "tutorial_trace": fit.trace,
    }


def tabulate_routes(fits: Mapping[str, Any], log_densities: Mapping[str, Floats]) -> pd.DataFrame:
    """Tabulate each route's location m, Cholesky factor C, and the range of its log density minus the first's."""
    reference = next(iter(log_densities.values()))
    rows = {
        route: [*fit.location, *fit.scale[np.tril_indices(2)], np.ptp(log_densities[route] - reference)]
        for route, fit in fits.items()
    }
    columns = ["m1", "m2", "C11", "C21", "C22", "density_gap"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("route")


def tabulate_methods(y: Floats, fits: Mapping[str, Draws]) -> dict[str, pd.DataFrame]:
    """Tabulate the exact posterior given `y`, each fit's errors, and each fit's histogram of sigma."""
    grid = exact.posterior(y)
    low, high = np.exp(exact.compute_quantiles(grid, 1e-5, 0.999 if len(y) > 5 else 0.9))
    sigma_draws = {method: np.exp(extract_log_sigma(fit)) for method, fit in fits.items()}
    return {
        "exact": grid,
        "methods": _compare_moments(grid, fits),
        "method_histograms": _compute_histograms(sigma_draws, max(0, low - (high - low) / 10), high),
    }


def tabulate_jacobian_fits(y: Floats, fits: Mapping[str, Draws]) -> dict[str, pd.DataFrame]:
    """Tabulate each fit's errors, NUTS's histograms, and the exact densities with and without the Jacobian."""
    correct, biased = exact.posterior(y), exact.posterior(y, with_jacobian=False)
    nuts_draws = {label: extract_log_sigma(fit) for label, fit in fits.items() if label.startswith("NUTS")}
    low, high = exact.compute_quantiles(biased, 1e-4)[0], exact.compute_quantiles(correct, 0.999)[0]
    curves = [correct.assign(curve="exact"), biased.assign(curve="exact, without the Jacobian")]
    return {
        "jacobian": _compare_moments(correct, fits),
        "jacobian_histograms": _compute_histograms(nuts_draws, low, high),
        "jacobian_exact": pd.concat(curves, ignore_index=True),
    }


def tabulate_jacobian_shifts(y: Floats, sample_sizes: list[int]) -> pd.DataFrame:
    """Tabulate the exact shift in the mean of log sigma that omitting the Jacobian causes, for prefixes of `y`."""
    rows = []
    for n in sorted({min(size, len(y)) for size in sample_sizes}):
        mean, sd = exact.moments(exact.posterior(y[:n]))
        shift = exact.moments(exact.posterior(y[:n], with_jacobian=False))[0] - mean
        rows.append({"n": n, "shift": shift, "shift_in_sds": shift / sd})
    return pd.DataFrame(rows)


def extract_log_sigma(fit: Draws) -> Floats:
    """Return the draws of log sigma, excluding failed bootstrap draws, which are NaN."""
    sigma = fit.stan_variable("sigma")
    return np.log(sigma[~np.isnan(sigma)])


def _compare_moments(grid: pd.DataFrame, fits: Mapping[str, Draws]) -> pd.DataFrame:
    """Tabulate each fit's mean and sd of log sigma, and their errors relative to the exact posterior `grid`."""
    mean, sd = exact.moments(grid)
    rows = {"exact": {"mean": mean, "sd": sd}}
    for method, fit in fits.items():
        log_sigma = extract_log_sigma(fit)
        rows[method] = {"mean": log_sigma.mean(), "sd": log_sigma.std()}
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")
    return table.assign(
        shift_in_sds=(table["mean"] - mean) / sd,
        sd_ratio=table["sd"] / sd,
        pareto_k=pd.Series({method: fit.diagnostics.get("pareto_k", np.nan) for method, fit in fits.items()}),
    )


def _compute_histogram(values: Floats, low: float, high: float, bin_count: int = 40) -> pd.DataFrame:
    """Bin the values on [low, high]. The density is normalised by the total count, out-of-range values included."""
    counts, edges = np.histogram(values, bin_count, (low, high))
    return pd.DataFrame(
        {"left": edges[:-1], "right": edges[1:], "density": counts / len(values) / np.diff(edges)}
    )


def _compute_histograms(samples: Mapping[str, Floats], low: float, high: float) -> pd.DataFrame:
    histograms = {method: _compute_histogram(values, low, high) for method, values in samples.items()}
    return pd.concat(histograms, names=["method"]).reset_index(level=0).reset_index(drop=True)
