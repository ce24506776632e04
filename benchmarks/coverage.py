"""How often 95% intervals cover the truth, for a well-specified model and four misspecified ones.

    python benchmarks/coverage.py [--repeats 400] [--bagged-repeats 60] [--cache FILE]
    python benchmarks/coverage.py --few-units [--repeats 400] [--methods NAME ...] [--cells PATTERN ...] [--full]

Each repeat draws a new data set and fits it with default settings, except for 500 bootstrap draws and 2,000 of MCMC.
The truth is the estimate's large-sample limit. Bagging is the slowest method, so it has fewer repeats.

`--few-units` runs the cells `family/design/units/prior` of coverage_cells.py, with few draws. It compares the
calibrated interval with the uncalibrated one, and in a linear model its width with the adjusted delete-one
jackknife's. By default it runs a fraction of the grid, in which every level of every factor appears. `--cache` keeps
each finished cell.
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import product
from pathlib import Path

import numpy as np
from coverage_cells import (
    DEFAULT_SEED,
    DESIGNS,
    PRIOR_SDS,
    PROGRAM_PARTS,
    PROGRAMS,
    UNIT_COUNTS,
    simulate_repeat,
)
from measure import print_table
from scipy.stats import t as student_t

import bbstan
from bbstan.errors import BBStanError
from bbstan.runtime.console import suppress_messages

ROWS, GROUPS, GROUP_SIZE = 500, 100, 5
METHODS = ("posterior", "bootstrap", "bootstrap, BCa", "jackknife", "bagged")
CELL_DRAWS = {"bootstrap": 200, "jackknife": 400, "statistic": 1000}
MULTIWAY_CELLS = (
    "two-way/balanced/5/weak",
    "two-way/skewed/10/weak",
    "two-way/treated/20/weak",
    "two-way/balanced/100/weak",
    "crossed/balanced/5/weak",
    "crossed/balanced/10/weak",
    "crossed/treated/10/weak",
    "crossed/balanced/10/strong",
    "crossed/skewed/20/weak",
    "crossed-logistic/balanced/20/weak",
    "spline/balanced/100/weak",
    "spatial/skewed/100/weak",
)

LINEAR = """
data { int N; vector[N] x; vector[N] y; }
parameters { real a; real b; real<lower=0> sigma; }
model { a ~ normal(0, 10); b ~ normal(0, 10); sigma ~ normal(0, 10); y ~ normal(a + b * x, sigma); }
"""
POISSON = """
data { int N; vector[N] x; array[N] int y; }
parameters { real a; real b; }
model { a ~ normal(0, 10); b ~ normal(0, 10); y ~ poisson_log(a + b * x); }
"""
MULTILEVEL = """
data { int N; int J; array[N] int group; vector[N] x; vector[N] y; }
parameters { real a; real b; real<lower=0> tau; real<lower=0> sigma; vector[J] u; }
model {
  a ~ normal(0, 10); b ~ normal(0, 10); tau ~ normal(0, 10); sigma ~ normal(0, 10);
  u ~ normal(a, tau);
  y ~ normal(u[group] + b * x, sigma);
}
"""
GROUP = np.repeat(np.arange(GROUPS), GROUP_SIZE)


def simulate_well_specified(rng):
    x = rng.normal(size=ROWS)
    return {"x": x, "y": 1 + 0.5 * x + rng.normal(size=ROWS)}


def simulate_heteroskedastic(rng):
    x = rng.normal(size=ROWS)
    return {"x": x, "y": 1 + 0.5 * x + (0.2 + np.abs(x)) * rng.normal(size=ROWS)}


def simulate_overdispersed(rng):
    x = rng.normal(size=ROWS)
    return {"x": x, "y": rng.poisson(np.exp(1.5 + 0.5 * x) * rng.gamma(2, 1 / 2, ROWS))}


def simulate_clustered(rng):
    x = rng.normal(size=GROUPS)[GROUP]
    return {"x": x, "y": 1 + 0.5 * x + rng.normal(size=GROUPS)[GROUP] + rng.normal(size=ROWS)}


def simulate_skewed_effects(rng):
    """The effects are gamma with shape 4, which has skewness 1, scaled to an sd of 1."""
    x, effects = rng.normal(size=ROWS), (rng.gamma(4, size=GROUPS) - 4) / 2
    return {
        "J": GROUPS,
        "group": GROUP + 1,
        "x": x,
        "y": 1 + 0.5 * x + effects[GROUP] + rng.normal(size=ROWS),
    }


@dataclass(frozen=True)
class Scenario:
    program: str
    simulate: Callable
    truth: dict
    cluster: object = None


SCENARIOS = {
    "right model": Scenario(LINEAR, simulate_well_specified, {"a": 1, "b": 0.5}),
    "heteroskedasticity": Scenario(LINEAR, simulate_heteroskedastic, {"a": 1, "b": 0.5}),
    "overdispersion": Scenario(POISSON, simulate_overdispersed, {"a": 1.5, "b": 0.5}),
    "ignored clustering": Scenario(LINEAR, simulate_clustered, {"a": 1, "b": 0.5}, cluster=GROUP),
    "skewed effects": Scenario(MULTILEVEL, simulate_skewed_effects, {"a": 1, "b": 0.5, "tau": 1}),
}


def compute_intervals(method, model, scenario, seed):
    """Return the bounds for each parameter in `scenario.truth`. The jackknife's fit also gives the posterior's."""
    names, options = list(scenario.truth), {"seed": seed, "cluster": scenario.cluster}
    if method == "jackknife":
        fit = bbstan.jackknife(model, draws=2000, **options)
        table = fit.summary(names)
        posterior = [np.quantile(fit.stan_variable(name), [0.025, 0.975]).tolist() for name in names]
        return {
            "posterior": posterior,
            "jackknife": table[["robust_2.5%", "robust_97.5%"]].to_numpy().tolist(),
        }
    fit = getattr(bbstan, method)(model, draws=500 if method == "bootstrap" else 4000, workers=1, **options)
    kinds = {method: None} | ({"bootstrap, BCa": "bca"} if method == "bootstrap" else {})
    return {
        label: fit.summary(names, interval=kind)[["2.5%", "97.5%"]].to_numpy().tolist()
        for label, kind in kinds.items()
    }


def collect_intervals(repeats, cache):
    """Return every repeat's intervals by scenario and method. `cache` is a JSON file that persists them."""
    results = json.loads(cache.read_text()) if cache and cache.exists() else {}
    for scenario_index, (name, scenario) in enumerate(SCENARIOS.items()):
        scenario_results = results.setdefault(name, {method: [] for method in METHODS})
        for method, count in repeats.items():
            for repeat in range(len(scenario_results[method]), count):
                data = {"N": ROWS, **scenario.simulate(np.random.default_rng([scenario_index, repeat]))}
                with suppress_messages():
                    for label, bounds in compute_intervals(
                        method, bbstan.Model(scenario.program, data), scenario, repeat
                    ).items():
                        scenario_results[label].append(bounds)
                if cache and (repeat % 25 == 24 or repeat == count - 1):
                    cache.write_text(json.dumps(results))
    return results


def format_coverage(bounds, truth):
    """Format the coverage, its Monte Carlo error and the mean width."""
    if not bounds:
        return ""
    low, high = np.array(bounds).T
    covered = np.mean((low <= truth) & (truth <= high))
    error = np.sqrt(covered * (1 - covered) / len(low))
    return f"{100 * covered:.1f} ± {100 * error:.1f} ({np.mean(high - low):.3f})"


def compute_adjusted_half_width(data, unit):
    """Return the half-width of the adjusted delete-one jackknife's interval for a least-squares slope."""
    predictors, contrast = np.column_stack([np.ones(data["N"]), data["x"]]), np.array([0.0, 1.0])
    blocks = [(predictors[unit == index], data["y"][unit == index]) for index in np.unique(unit)]
    information, moments = np.array([x.T @ x for x, _ in blocks]), np.array([x.T @ y for x, y in blocks])
    inverse, deleted = (
        np.linalg.inv(information.sum(axis=0)),
        np.linalg.pinv(information.sum(axis=0) - information),
    )
    directions = deleted @ contrast
    changes = (directions * (moments.sum(axis=0) - moments)).sum(axis=1) - contrast @ inverse @ moments.sum(
        axis=0
    )
    images = np.einsum("gij,gj->gi", information, directions)
    covariance = np.diag((images * directions).sum(axis=1)) - images @ inverse @ images.T
    inflation = max(1, np.trace(covariance) / inverse[1, 1])
    degrees = max(1, np.trace(covariance) ** 2 / np.square(covariance).sum())
    return student_t.ppf(0.975, degrees) * np.sqrt(np.square(changes).sum() / inflation)


def compute_least_squares(data, weights):
    """Return the weighted slope, its exponential and the residual sd, for each row of `weights`."""
    shares = weights / weights.sum(axis=1, keepdims=True)
    x, y = (data[name] - (shares @ data[name])[:, None] for name in ("x", "y"))
    slope = (shares * x * y).sum(axis=1) / (shares * x * x).sum(axis=1)
    sigma = np.sqrt((shares * np.square(y - slope[:, None] * x)).sum(axis=1))
    return {"b": slope, "ratio": np.exp(slope), "sigma": sigma}


def fit_simulation(family, simulation, method, seed):
    options = {"draws": CELL_DRAWS[method], "seed": seed, "cluster": simulation.cluster}
    if method == "statistic":
        data = {name: simulation.data[name] for name in ("x", "y")}
        return bbstan.bootstrap_statistic(compute_least_squares, data, vectorized=True, **options)
    model = bbstan.Model(PROGRAMS[family], simulation.data)
    if family not in PROGRAM_PARTS:
        options["fit"] = bbstan.sample(model, CELL_DRAWS[method], seed, chains=1, warmup=150)
    return getattr(bbstan, method)(model, **options)


def measure_cell(cell, method, repeats, seed):
    """Return each data set's estimates and limits, by quantity. A data set that is refused has no entry."""
    family, start_time, records = cell.split("/")[0], time.process_time(), []
    for repeat in range(repeats):
        simulation = simulate_repeat(cell, repeat, seed)
        try:
            with suppress_messages():
                fit = fit_simulation(family, simulation, method, repeat)
        except BBStanError:
            continue
        names = list(simulation.truth)
        calibrated, raw = (fit.summary(names, interval=kind) for kind in ("calibrated", "percentile"))
        reference = np.nan
        if family in ("rows", "linear") and cell.endswith("weak"):
            reference = 2 * compute_adjusted_half_width(simulation.data, simulation.units)
        columns = [calibrated["mean"], *(table.filter(regex=r"\.5%") for table in (calibrated, raw))]
        rows = np.column_stack([*columns, list(simulation.truth.values()), np.full(len(names), reference)])
        records.append(dict(zip(names, rows.tolist(), strict=True)))
    seconds = time.process_time() - start_time
    return {"cell": cell, "method": method, "repeats": repeats, "seconds": seconds, "records": records}


def summarize_cell(result):
    """Return a table row for each quantity. Coverage is among the data sets that get an interval."""
    rows = []
    for name in result["records"][0] if result["records"] else ():
        values = np.array([record[name] for record in result["records"]])
        # No interval corrects a bias, so under a strong prior the target is the estimate's own mean.
        target = values[:, 0].mean() if result["cell"].endswith("strong") else None
        _, low, high, raw_low, raw_high, truth, reference = values[~np.isnan(values[:, 1])].T
        target = truth if target is None else target
        coverages = [
            100 * np.mean((lower <= target) & (target <= upper)) if len(low) else np.nan
            for lower, upper in ((low, high), (raw_low, raw_high))
        ]
        ratio = np.median((high - low) / reference) if name == "b" and len(low) else np.nan
        rows.append([result["cell"], result["method"], name, len(low), *coverages, ratio])
    return rows


def list_cells(is_full):
    """Return the (cell, method) pairs. The fraction rotates designs and priors over families, sizes and methods."""
    cells = []
    for indices in product(
        *map(range, (len(UNIT_COUNTS), len(PROGRAM_PARTS), len(CELL_DRAWS), len(DESIGNS), 2))
    ):
        size, family, method, design, prior = indices
        is_selected = design == (size + family + method) % 3 and prior == (
            (size + 2 * method - family) % 4 == 3
        )
        levels = (list(PROGRAM_PARTS)[family], DESIGNS[design], UNIT_COUNTS[size], list(PRIOR_SDS)[prior])
        if list(CELL_DRAWS)[method] == "statistic":
            is_selected = levels[0] in ("rows", "linear") and not prior
        else:
            is_selected |= is_full
        if is_selected:
            cells.append(("/".join(map(str, levels)), list(CELL_DRAWS)[method]))
    return cells + [(cell, "jackknife") for cell in MULTIWAY_CELLS]


def report_cells(arguments):
    cache = arguments.cache
    lines = cache.read_text().splitlines() if cache and cache.exists() else []
    results = {(result["cell"], result["method"]): result for result in map(json.loads, lines)}
    rows = []
    for pattern, (cell, method) in product(arguments.cells, list_cells(arguments.full)):
        if not fnmatch(cell, pattern) or method not in arguments.methods:
            continue
        if (cell, method) not in results:
            results[cell, method] = measure_cell(cell, method, arguments.repeats, arguments.seed)
            if cache:
                with cache.open("a") as file:
                    print(json.dumps(results[cell, method]), file=file)
        rows += summarize_cell(results[cell, method])
    print_table(
        ["Cell", "Method", "Quantity", "Intervals", "Calibrated %", "Uncalibrated %", "Relative width"],
        [
            [*map(str, row[:4]), f"{row[4]:.1f}", f"{row[5]:.1f}", f"{row[6]:.2f}".replace("nan", "")]
            for row in rows
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=400)
    parser.add_argument("--bagged-repeats", type=int, default=60)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--few-units", action="store_true")
    parser.add_argument("--cells", nargs="+", default=["*"])
    parser.add_argument("--methods", nargs="+", default=list(CELL_DRAWS))
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--seed", type=int, default=DEFAULT_SEED)
    arguments = parser.parse_args()
    if arguments.few_units:
        report_cells(arguments)
        return
    repeats = {
        "bootstrap": arguments.repeats,
        "jackknife": arguments.repeats,
        "bagged": arguments.bagged_repeats,
    }
    results = collect_intervals(repeats, arguments.cache)
    rows = [
        [
            name,
            parameter,
            *(
                format_coverage([bounds[index] for bounds in results[name][method]], truth)
                for method in METHODS
            ),
        ]
        for name, scenario in SCENARIOS.items()
        for index, (parameter, truth) in enumerate(scenario.truth.items())
    ]
    print("Coverage in % ± its Monte Carlo error (mean width)\n")
    print_table(["Scenario", "Parameter", *METHODS], rows)


if __name__ == "__main__":
    main()
