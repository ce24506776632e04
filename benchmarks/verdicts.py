"""What `compare` and `jackknife` cost, on posteriordb's reference posteriors or on hierarchical programs.

    python benchmarks/verdicts.py PATH/TO/posteriordb [--hierarchies PATH/TO/stanli/tests/brms] [--only NAME ...]

`compare` is timed from Stan code to verdict, against one default run of Stan's NUTS on stanli. The
jackknife's post-processing is timed against `sample`. Times are CPU seconds. The hierarchies are those of
hierarchical.py that `sample` finishes in 20 s, except election88.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from hierarchical import BRMS, RADON, SMALL, read_program
from measure import print_table
from sampling import (
    ONE_CHAIN,
    SEED,
    iter_reference_posteriors,
    measure_cpu_seconds,
    retry_until_success,
    run_stan_default,
)

import bbstan

LARGE = [
    "radon_mod-radon_county",
    "lsat_data-lsat_model",
    "butterfly-multi_occupancy",
    "dogs-dogs_nonhierarchical",
    *(f"radon_all-{name}" for name in RADON),
]
HIERARCHIES = [*SMALL, *(f"brms_{name}" for name in BRMS), *LARGE]
MAX_REPEATED_SECONDS = 10
"""Where `compare` takes longer, the jackknife is not timed, since that samples again."""


def measure_stan_seconds(name, code, data):
    """Return the time of four chains. On the slowest programs one chain is timed.

    A chain that sticks can take many times as long, so a reference posterior gets new seeds until Stan converges.
    Many hierarchies never converge, and run once.
    """
    chains = 1 if name in [*ONE_CHAIN, *LARGE] else 4
    if name in HIERARCHIES:
        return run_stan_default(code, data, 1, chains, SEED + 1)["seconds"] * 4 / chains
    return retry_until_success(run_stan_default, code, data, 1, chains)["seconds"] * 4 / chains


def measure_jackknife_overhead(code, data):
    """Return the jackknife's time given a fit, divided by the time to load the model and sample."""
    model, load_seconds = measure_cpu_seconds(lambda: bbstan.Model(code, data))
    fit, sample_seconds = measure_cpu_seconds(lambda: bbstan.sample(model, seed=SEED))
    try:
        return measure_cpu_seconds(lambda: bbstan.jackknife(model, SEED, fit=fit))[1] / (
            load_seconds + sample_seconds
        )
    except bbstan.BBStanError:
        return np.nan


def benchmark_posterior(name, code, data):
    comparison, seconds = measure_cpu_seconds(lambda: bbstan.compare(bbstan.Model(code, data), SEED))
    ratios = [
        seconds / measure_stan_seconds(name, code, data),
        measure_jackknife_overhead(code, data) if seconds < MAX_REPEATED_SECONDS else np.nan,
    ]
    row = [
        name,
        f"{seconds:.2f}",
        *(f"{ratio:.2f}" for ratio in ratios),
        " ".join(comparison.table["verdict"]),
    ]
    print(*row, file=sys.stderr, flush=True)
    return ratios, row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posteriordb")
    parser.add_argument("--hierarchies", dest="brms")
    parser.add_argument("--only", nargs="*")
    arguments = parser.parse_args()
    # Exclude the import time and the engine's start-up time from the measurements.
    examples = Path(__file__).parents[1] / "examples"
    bbstan.compare(bbstan.Model(examples / "regression.stan", examples / "regression.csv"), SEED)

    references = (name for name, _ in iter_reference_posteriors(arguments.posteriordb))
    names = arguments.only or (HIERARCHIES if arguments.brms else references)
    print_costs([benchmark_posterior(name, *read_program(arguments, name)) for name in names])


def print_costs(results):
    ratios, rows = map(list, zip(*results, strict=True))
    for label, values in (
        ("geometric mean", np.exp(np.nanmean(np.log(ratios), 0))),
        ("worst", np.nanmax(ratios, 0)),
    ):
        rows.append([label, "", *(f"{ratio:.2f}" for ratio in values), ""])
    print_table(["Posterior", "compare, s", "over Stan's NUTS", "jackknife over sample", "Verdicts"], rows)


if __name__ == "__main__":
    main()
