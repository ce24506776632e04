"""What the calibrated interval costs in width and time, and clubSandwich's CR2 interval on the same data sets.

    python benchmarks/calibration.py cr2 [CELL ...]
    python benchmarks/calibration.py width
    python benchmarks/calibration.py time

`cr2` needs R with clubSandwich. It uses the data sets of `coverage.py --few-units`, so that their rows compare.
"""

import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pandas as pd
from coverage import compute_adjusted_half_width, simulate_well_specified
from coverage_cells import PROGRAMS, SLOPE, simulate_cell, simulate_repeat
from measure import print_table

import bbstan
from bbstan.inference.bootstrap import run as bootstrap_run
from bbstan.inference.jackknife import run as jackknife_run

CR2_SCRIPT = """
suppressMessages(library(clubSandwich))
rows <- read.csv(file("stdin"))
for (part in split(rows, rows$data_set)) {
  interval <- conf_int(lm(y ~ x, part), vcov = "CR2", cluster = part$unit, coefs = "x")
  cat(interval$CI_L, interval$CI_U, "\\n")
}
"""
CR2_CELLS = (
    "rows/skewed/10/weak",
    "linear/treated/10/weak",
    "linear/balanced/10/weak",
    "rows/treated/20/weak",
)
TIMED_CELLS = (
    ("rows/balanced/500/weak", "bootstrap"),
    ("rows/balanced/5000/weak", "bootstrap"),
    ("rows/balanced/500/weak", "jackknife"),
    ("rows/balanced/5000/weak", "jackknife"),
    ("multilevel/balanced/100/weak", "bootstrap"),
    ("multilevel/balanced/100/weak", "jackknife"),
    ("two-way/balanced/100/weak", "jackknife"),
    ("crossed/balanced/30/weak", "jackknife"),
    ("crossed/balanced/300/weak", "jackknife"),
)


def report_cr2(*cells, repeats=400):
    rows = []
    for cell in cells or CR2_CELLS:
        simulations = [simulate_repeat(cell, repeat) for repeat in range(repeats)]
        table = pd.concat(
            pd.DataFrame({"data_set": index, "x": item.data["x"], "y": item.data["y"], "unit": item.units})
            for index, item in enumerate(simulations)
        )
        process = subprocess.run(
            ["Rscript", "-e", CR2_SCRIPT], input=table.to_csv(), capture_output=True, text=True, check=True
        )
        low, high = np.loadtxt(process.stdout.splitlines()).T
        widths = (high - low) / [
            2 * compute_adjusted_half_width(item.data, item.units) for item in simulations
        ]
        rows.append(
            [cell, f"{100 * np.mean((low <= SLOPE) & (high >= SLOPE)):.1f}", f"{np.median(widths):.2f}"]
        )
    print_table(["Cell", "CR2 %", "Relative width"], rows)


def report_widths(repeats=20):
    """With 500 balanced rows, print the calibrated interval's width over the uncalibrated one's."""
    rows, names = [], ["a", "b", "sigma"]
    for method in (bbstan.bootstrap, bbstan.jackknife):
        ratios = []
        for seed in range(repeats):
            data = simulate_well_specified(np.random.default_rng(seed)) | {"prior_sd": 10}
            fit = method(bbstan.Model(PROGRAMS["rows"], data), seed=seed)
            calibrated, raw = (
                np.ptp(fit.summary(names, interval=kind).filter(regex=r"\.5%").to_numpy(), axis=1)
                for kind in ("calibrated", "percentile")
            )
            ratios.append(calibrated / raw)
        rows.append(
            [method.__name__, *(f"{np.median(part):.3f} ({part.max():.3f})" for part in np.transpose(ratios))]
        )
    print_table(["Median (largest) ratio", *names], rows)


def measure_calibration_time(cell, method):
    """Return the CPU seconds of a default run, and those of its calibration or its multiway deletions."""
    simulation, seconds = simulate_cell(cell, np.random.default_rng(0)), []
    module, name = (bootstrap_run, "calibrate_bootstrap")
    if method == "jackknife":
        is_multiway = cell.startswith(("two-way", "crossed"))
        module, name = jackknife_run, "estimate_multiway_errors" if is_multiway else "calibrate_jackknife"
    function = getattr(module, name)

    def run_timed(*arguments):
        start_time = time.process_time()
        result = function(*arguments)
        seconds.append(time.process_time() - start_time)
        return result

    start_time = time.process_time()
    with mock.patch.object(module, name, run_timed):
        model = bbstan.Model(PROGRAMS[cell.split("/")[0]], simulation.data)
        getattr(bbstan, method)(model, seed=1, cluster=simulation.cluster)
    return time.process_time() - start_time, sum(seconds)


def report_times():
    rows = []
    for cell in ("rows/balanced/20/weak", "crossed/balanced/5/weak"):  # These load the modules.
        measure_calibration_time(cell, "jackknife")
    for cell, method in TIMED_CELLS:
        total, added = measure_calibration_time(cell, method)
        rows.append([cell, method, f"{total:.2f}", f"{added:.3f}", f"{added / (total - added):.0%}"])
    print_table(["Cell", "Method", "CPU seconds", "Of which calibration", "Added"], rows)


if __name__ == "__main__":
    {"cr2": report_cr2, "width": report_widths, "time": report_times}[sys.argv[1]](*sys.argv[2:])
