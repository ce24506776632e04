"""Compare the bootstrap and Laplace's approximation with NUTS on posteriordb's hierarchical programs.

    python benchmarks/multilevel_posteriordb.py PATH/TO/posteriordb [--cache DIRECTORY] [PROGRAM ...]

A program counts as hierarchical if it is in the list below, or if bbstan detects effects. NUTS is posteriordb's
reference draws where they exist, and otherwise one run of `bbstan.sample`. Of the population parameters, the table has
the largest distance of a median from NUTS's in NUTS's sds, and the range of the ratios of the central 68% intervals.
Of the effects, it has the median such ratio. The bootstrap is not meant to match NUTS where groups are few, a spread
is near 0 or the model is wrong. `Reweighted` is Laplace's draws under importance weights: that tests the integral.
"""

import argparse
import json
import re
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
from measure import print_table
from posteriordb import find_smallest_data, read_data

import bbstan
from bbstan.model.marginal.effects import build_marginal_model
from bbstan.model.marginal.errors import NotIntegrableError
from bbstan.numerics.psis import smooth_importance_ratios

HIERARCHICAL_PREFIXES = (
    "2pl_latent|GLMM|Mh_|Mtbh_|Mth_|accel_|bym2|covid19|dogs_nonhier|eight_schools|election88|gp_pois|gpcm|grsm|"
    "hier_2pl|hierarchical_gp|irt_2pl|logistic_regression_rhs|losscurve|lsat|multi_occupancy|nn_rbm|pilots|"
    "radon_hier|radon_partially|radon_variable|rats|seeds|state_space|surgical"
)
LEVELS = [0.16, 0.5, 0.84]


def load_nuts_quantiles(database, name, model, cache):
    """The quantiles of every column, one row a level."""
    file = cache / f"{name}.csv" if cache else None
    if file and file.exists():
        return pd.read_csv(file, index_col=0)
    # The centred and non-centred eight schools have one posterior, and only the second has reference draws.
    shared = name.replace("schools_centered", "schools_noncentered")
    for reference in (database / "reference_posteriors" / "draws" / "draws").glob(f"*-{shared}.json.zip"):
        with zipfile.ZipFile(reference) as archive:
            return pd.concat(map(pd.DataFrame, json.loads(archive.read(archive.namelist()[0])))).quantile(
                LEVELS
            )
    quantiles = bbstan.sample(model, 2000, seed=1).to_pandas().quantile(LEVELS)
    if file:
        quantiles.to_csv(file)
    return quantiles


def compute_reweighted_quantiles(fit, columns):
    table = fit.to_pandas()[columns].iloc[: len(fit.log_ratios)]
    weights = np.exp(smooth_importance_ratios(fit.log_ratios[: len(table)]).log_weights)
    quantiles = {
        name: np.quantile(table[name], LEVELS, weights=weights, method="inverted_cdf") for name in columns
    }
    return pd.DataFrame(quantiles, index=LEVELS)


def compare_quantiles(approximation, nuts, columns):
    """The largest shift of a median in sds, and the ratio of each column's interval."""
    (low, median, high), (approximate_low, approximate_median, approximate_high) = (
        quantiles[columns].to_numpy() for quantiles in (nuts, approximation)
    )
    return np.max(np.abs(approximate_median - median) / ((high - low) / 2)), (
        approximate_high - approximate_low
    ) / (high - low)


def build_table_row(database, name, model, marginal, cache, draws):
    nuts = load_nuts_quantiles(database, name, model, cache)
    varying = nuts.columns[nuts.iloc[0] != nuts.iloc[-1]]
    population = [column for column in marginal.bijector.names if column in varying]
    effects = [column for column in varying if column.partition("[")[0] in marginal.effects]
    start_time = time.process_time()
    fit = bbstan.bootstrap(model, draws, seed=1, workers=1)
    seconds = time.process_time() - start_time
    bootstrap_quantiles, gaussian = fit.to_pandas().quantile(LEVELS), bbstan.laplace(model, 1000, seed=1)
    shift, ratios = compare_quantiles(bootstrap_quantiles, nuts, population)
    return [
        name,
        marginal.group_count,
        f"{shift:.2f}",
        f"{ratios.min():.2f} to {ratios.max():.2f}",
        f"{np.median(compare_quantiles(bootstrap_quantiles, nuts, effects)[1]):.2f}" if effects else "",
        f"{fit.on_bound.mean():.0%}",
        int(fit.failed.sum() + fit.diagnostics["inexact"]),
        f"{seconds:.1f}",
        f"{compare_quantiles(gaussian.to_pandas().quantile(LEVELS), nuts, population)[0]:.2f}",
        f"{compare_quantiles(compute_reweighted_quantiles(gaussian, population), nuts, population)[0]:.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posteriordb", type=Path)
    parser.add_argument("programs", nargs="*")
    parser.add_argument("--cache", type=Path, help="a directory that caches NUTS's quantiles")
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--detect-only", action="store_true", help="fit nothing")
    arguments = parser.parse_intermixed_args()
    database, rows, names_by_outcome = arguments.posteriordb / "posterior_database", [], {}
    for name, file in sorted(find_smallest_data(database).items()):
        if arguments.programs and name not in arguments.programs:
            continue
        try:
            model = bbstan.Model(database / "models" / "stan" / f"{name}.stan", read_data(file), "embedded")
            marginal = build_marginal_model(model)
        except bbstan.BBStanError as error:
            outcome = "Refused for their effects" if isinstance(error, NotIntegrableError) else "Other errors"
            names_by_outcome.setdefault(outcome, []).append(name)
            continue
        if marginal and arguments.detect_only:
            names_by_outcome.setdefault("Integrated", []).append(name)
        elif marginal:
            rows.append(build_table_row(database, name, model, marginal, arguments.cache, arguments.draws))
        elif re.match(HIERARCHICAL_PREFIXES, name):
            names_by_outcome.setdefault("HIERARCHICAL, BUT NO EFFECTS FOUND", []).append(name)
    header = ["Program", "Groups", "Shift", "Spread", "Effects", "On a bound", "Failed or flagged", "Seconds"]
    print_table([*header, "Laplace's shift", "Reweighted"], rows)
    for outcome, names in names_by_outcome.items():
        print(f"{outcome} ({len(names)}): {', '.join(names)}.")


if __name__ == "__main__":
    main()
