"""multimodal beside four NUTS chains and CmdStan's Pathfinder, on posteriors whose mode masses are known.

Every method gives 4,000 draws on its default settings. A run's error is the largest gap, over a case's intervals,
between the share of its draws in the interval and the true probability. The table has the mean over the seeds, our
worst seed, how often two of our standard errors covered the truth, and our median CPU time.

With --smc PYTHON, the peer is instead blackjax's tempered SMC (modes_smc.py), run by a Python that has blackjax and
given our mean CPU time. Each side's probabilities then come from all its weighted points.
"""

import argparse
import json
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import cmdstanpy
import numpy as np
from measure import pin_to_single_core, print_table

import bbstan
from bbstan.numerics.arrays import to_bracketed_name

CASES = Path(__file__).parents[1] / "tests" / "cases"
DRAWS = 4000
SMC_CASES = (
    "multimodal/narrow_and_wide",
    "multimodal/unequal_labels",
    "multimodal/factor_sign",
    "more_modes/twenty_four_modes",
    "more_modes/twenty_parameters",
    "tempered/centred_schools",
    "tempered/galaxies",
)


def compute_max_error(values, columns, events):
    errors = []
    for event in events:
        column = values.reshape(-1, len(columns))[
            :, [*map(to_bracketed_name, columns)].index(event["column"])
        ]
        errors.append(
            abs(np.mean((event["low"] < column) & (column <= event["high"])) - event["probability"])
        )
    return max(errors)


def compare_with_stan(case, seeds):
    model = bbstan.Model(case / "model.stan", case / "data.json", "embedded")
    events, on_cmdstan = json.loads((case / "expected.json").read_text())["events"], model.on("cmdstan")
    multimodal_errors, nuts, pathfinder, covered, times = [], [], [], [], []
    for seed in range(1, seeds + 1):
        with pin_to_single_core():
            start_time = time.process_time()
            fit = bbstan.multimodal(model, DRAWS, seed)
            times.append(time.process_time() - start_time)
        multimodal_errors.append(compute_max_error(fit.values, fit.stan_columns, events))
        for event in events:
            estimate, se = fit.probability(event["column"], event["low"], event["high"])
            covered.append(abs(estimate - event["probability"]) <= 2 * se)
        chains = bbstan.sample(model, DRAWS, seed, warmup=1000)
        nuts.append(compute_max_error(chains.values, chains.stan_columns, events))
        with suppress(bbstan.BBStanError), cmdstanpy.disable_logging():
            table = on_cmdstan.loaded.pathfinder(DRAWS, seed)
            pathfinder.append(compute_max_error(table.values, table.columns, events))
    peers = [
        f"{np.mean(errors):.3f} ({np.mean(errors) / np.mean(multimodal_errors):.0f}x)"
        for errors in (nuts, pathfinder)
    ]
    cells = [
        f"{np.mean(multimodal_errors):.4f}",
        f"{max(multimodal_errors):.4f}",
        f"{np.mean(covered):.0%}",
        f"{np.median(times):.1f}",
    ]
    return [f"{case.name} ({model.dims})", *cells, *peers]


def compare_with_smc(case, seeds, python):
    events, errors, times = json.loads((case / "expected.json").read_text())["events"], [], []
    with pin_to_single_core():
        for seed in range(1, seeds + 1):
            start_time = time.process_time()
            fit = bbstan.multimodal(bbstan.Model(case / "model.stan", case / "data.json"), DRAWS, seed)
            times.append(time.process_time() - start_time)
            estimates = [fit.probability(event["column"], event["low"], event["high"])[0] for event in events]
            errors.append(np.abs(np.subtract(estimates, [event["probability"] for event in events])).max())
        command = [python, Path(__file__).with_name("modes_smc.py"), case, str(np.mean(times)), str(seeds)]
        peer = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    mean_error, peer_error = np.mean(errors), np.mean(peer["errors"])
    cells = [f"{mean_error:.4f}", f"{np.max(errors):.4f}", f"{np.mean(times):.1f}"]
    return [
        case.name,
        *cells,
        f"{peer_error:.4f} ({peer_error / mean_error:.{int(peer_error < 10 * mean_error)}f}x)",
        f"{np.mean(peer['seconds']):.1f}",
        peer["particles"],
    ]


def print_smc_table(python, seeds):
    bbstan.multimodal(bbstan.Model("parameters { real x; } model { x ~ std_normal(); }"))  # imports
    header = ["Case", "error", "worst seed", "seconds", "blackjax SMC", "its seconds", "its particles"]
    print_table(header, [compare_with_smc(CASES / case, seeds, python) for case in SMC_CASES])


def main(quick=False):
    cases = [case for kind in ("multimodal", "more_modes") for case in sorted((CASES / kind).iterdir())]
    rows = [compare_with_stan(case, 3 if quick else 10) for case in (cases[2:4] if quick else cases)]
    header = ["Case (parameters)", "error", "worst seed", "within 2 se", "seconds", "NUTS", "Pathfinder"]
    print_table(header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--smc", metavar="PYTHON", help="a Python that has blackjax")
    parser.add_argument("--seeds", type=int, default=3, help="for --smc")
    arguments = parser.parse_args()
    if arguments.smc:
        print_smc_table(arguments.smc, arguments.seeds)
    else:
        main(arguments.quick)
