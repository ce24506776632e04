"""The bootstrap's speed against loops over cmdstanpy's and stanli's optimisers, on one core."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import cmdstanpy
import numpy as np
import stanli
from bootstrap_models import iter_nonsmooth_problems, make_problems, make_regression_problem
from measure import (
    measure_command,
    measure_mean_seconds,
    measure_wall_seconds,
    pin_to_single_core,
    print_table,
)

import bbstan
from bbstan.engines.cmdstan import compiler

DRAWS = 4000


def time_optimize_loop(problem):
    """Return the seconds per draw of cmdstanpy's `optimize` on resampled rows, excluding compilation."""
    model, rng = (
        cmdstanpy.CmdStanModel(exe_file=compiler.compile_executable(problem.code)),
        np.random.default_rng(1),
    )
    with cmdstanpy.disable_logging():
        return measure_mean_seconds(
            lambda: model.optimize(problem.resample_data(rng), require_converged=False)
        )


def time_stanli_loop(problem):
    """Return the seconds per draw of a stanli model that is rebuilt for each resample from cached MIR."""
    mir, rng = stanli.stan_to_mir(problem.code), np.random.default_rng(1)
    return measure_mean_seconds(lambda: stanli.Model(mir=mir, data=problem.resample_data(rng)).optimize())


def time_bootstrap(problem, draws, engine="embedded", workers=1):
    """Return the seconds from Stan code to draws, and the fit. A random comment prevents cache hits."""
    code = problem.code + (f"// {np.random.random()}" if engine == "embedded" else "")
    fits = []
    duration = measure_wall_seconds(
        lambda: fits.append(
            bbstan.bootstrap(bbstan.Model(code, problem.data, engine), draws, 1, workers=workers)
        )
    )
    assert not fits[0].failed.any()
    return duration, fits[0]


def benchmark_speed(quick):
    rows, ratios = [], []
    time_bootstrap(make_problems()[0], 10)  # Warm up the imports.
    for problem in make_problems(quick):
        optimize_seconds, stanli_seconds = time_optimize_loop(problem), time_stanli_loop(problem)
        duration, fit = time_bootstrap(problem, DRAWS)
        time_bootstrap(problem, 1, "cmdstan")  # Warm up the compile cache.
        draws = 1000
        cmdstan_speedup = optimize_seconds * draws / time_bootstrap(problem, draws, "cmdstan")[0]
        ratios.append(
            [optimize_seconds * DRAWS / duration, stanli_seconds * DRAWS / duration, cmdstan_speedup]
        )
        gradients = f"{fit.diagnostics['gradients_per_draw']:.1f}"
        rows.append(
            [
                problem.name,
                f"{duration:.2f}",
                gradients,
                f"{1000 * optimize_seconds:.1f}",
                *_format_ratios(ratios[-1]),
            ]
        )
    rows.append(["geometric mean", "", "", "", *_format_ratios(np.exp(np.log(ratios).mean(axis=0)))])
    columns = ["seconds", "gradients a draw", "loop, ms a draw", "vs `optimize` loop", "vs stanli loop"]
    print_table(["Model", *columns, "`cmdstan` engine vs loop"], rows)


def _format_ratios(ratios):
    return [f"{ratio:.{int(ratio < 10)}f}x" for ratio in ratios]


def benchmark_scaling(quick):
    """Run large problems through the command line, in a subprocess, to measure peak memory."""
    draw_count = 1000 if quick else 10_000
    runs = [
        ("logistic", 10_000, 5, draw_count, 1),
        ("logistic", 100_000, 5, draw_count, 1),
        ("logistic", 100_000, 5, draw_count, 2),
    ]
    if not quick:
        runs += [("logistic", 1_000_000, 5, 20, 1), ("linear", 4000, 2000, 20, 1)]
    rows = []
    for kind, row_count, columns, draws, workers in runs:
        problem = make_regression_problem(kind, row_count, columns)
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "model.stan").write_text(problem.code)
            Path(directory, "data.json").write_text(json.dumps(problem.data, default=np.ndarray.tolist))
            duration, memory = measure_command(
                f"bootstrap model.stan data.json --draws {draws} --workers {workers}", directory
            )
        rows.append([problem.name, f"{draws:,}", workers, f"{duration:.1f}", memory])
    print_table(["Model", "draws", "workers", "seconds", "peak MB"], rows)


def benchmark_nonsmooth_problems(quick):
    """Report the maximum error over the draws, in sds, against a specialised solver."""
    rows = []
    for problem, solve in iter_nonsmooth_problems(quick):
        duration, fit = time_bootstrap(problem, 200)
        exact, start_time = [], time.process_time()
        for sqrt_weights in np.sqrt(fit.weights()):
            exact.append(solve(problem.data["X"], problem.data["y"], sqrt_weights))
        solver_seconds, sds = time.process_time() - start_time, np.std(exact, axis=0)
        error = (np.abs(fit.stan_variable("b") - exact) / np.maximum(sds, 0.3 * sds.mean())).max()
        gradients = fit.diagnostics["gradients_per_draw"]
        rows.append(
            [problem.name, f"{duration:.2f}", f"{solver_seconds:.2f}", f"{gradients:.1f}", f"{error:.4f}"]
        )
    print_table(["200 draws", "seconds", "scipy's solver, seconds", "gradients a draw", "worst error"], rows)


def main(quick=False):
    with pin_to_single_core():
        benchmark_speed(quick)
        benchmark_nonsmooth_problems(quick)
    benchmark_scaling(quick)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    main(parser.parse_args().quick)
