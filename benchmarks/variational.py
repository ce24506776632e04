"""The default variational fit beside CmdStan's full-rank ADVI and Pathfinder, with long NUTS runs as the reference.

Every method gives 4,000 draws on its default settings. The errors are root mean squares over the parameters: of
the mean in posterior sds, and of the log sd. Errors and times are medians over the seeds that did not fail.
Time is CPU time on one core, without compiling. Ours includes loading the data, the search for modes and Pareto k.
"""

import argparse
import resource
import time
import warnings

import cmdstanpy
import numpy as np
from measure import pin_to_single_core, print_table
from variational_models import list_problems

import bbstan
from bbstan.engines.cmdstan import compiler

DRAWS = 4000


def get_cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def make_fitters(problem):
    """Return for each method a function from a seed to the draws and their column names."""
    peer = cmdstanpy.CmdStanModel(exe_file=compiler.compile_executable(problem.code))

    model = bbstan.Model(problem.code, problem.data)

    def fit_bbstan(seed):
        fit = bbstan.variational(model.with_data(**problem.data), draws=DRAWS, seed=seed)
        if not fit.diagnostics["converged"]:
            raise RuntimeError("The fit did not converge.")
        return fit.values, fit.columns

    def fit_advi(seed):
        fit = peer.variational(
            problem.data, seed=seed, algorithm="fullrank", draws=DRAWS, require_converged=False
        )
        return fit.variational_sample, fit.column_names

    def fit_pathfinder(seed):
        fit = peer.pathfinder(problem.data, seed=seed, draws=DRAWS)
        return fit.draws(), fit.column_names

    return {"bbstan": fit_bbstan, "ADVI": fit_advi, "Pathfinder": fit_pathfinder}


def compute_reference(problem, draws):
    """Return the mean and sd of each parameter that varies."""
    fit = bbstan.sample(
        bbstan.Model(problem.code, problem.data), draws, seed=1, adapt_delta=0.95, max_treedepth=12
    )
    assert fit.diagnostics["r_hat"] < 1.01, f"{problem.name}: {fit.problems}"
    table = fit.to_pandas().iloc[:, : fit.parameter_count].agg(["mean", "std"]).T
    return table[table["std"] > 0]


def score_fitter(fitter, reference, seeds):
    """Return the error in means, the error in sds and the time, and how many seeds failed."""
    runs = []
    for seed in range(1, seeds + 1):
        start_time = get_cpu_seconds()
        try:
            values, columns = fitter(seed)
        except (RuntimeError, bbstan.BBStanError):
            continue
        seconds = get_cpu_seconds() - start_time
        values = values[:, [list(columns).index(name) for name in reference.index]]
        shifts = (values.mean(axis=0) - reference["mean"]) / reference["std"]
        ratios = np.log(np.maximum(values.std(axis=0) / reference["std"], 1e-6))
        runs.append([np.sqrt(np.mean(shifts**2)), np.sqrt(np.mean(ratios**2)), seconds])
    return np.median(runs, axis=0) if runs else np.full(3, np.nan), seeds - len(runs)


def main(quick=False):
    seeds, rows, ratios = 3 if quick else 10, [], {"ADVI": [], "Pathfinder": []}
    for problem in list_problems(quick):
        reference, methods = compute_reference(problem, 8000 if quick else 40_000), make_fitters(problem)
        with pin_to_single_core(), cmdstanpy.disable_logging(), warnings.catch_warnings(action="ignore"):
            methods["bbstan"](0)  # imports
            scores = {name: score_fitter(fitter, reference, seeds) for name, fitter in methods.items()}
        for name, ((means, sds, seconds), failed) in scores.items():
            label = f"{problem.name} ({len(reference)})" if name == "bbstan" else ""
            rows.append([label, name, f"{means:.3f}", f"{sds:.3f}", f"{1000 * seconds:.0f}", failed])
        for name, peer_ratios in ratios.items():
            peer_ratios.append(scores[name][0] / scores["bbstan"][0])
    for name, peer_ratios in ratios.items():
        overall = np.exp(np.nanmean(np.log(peer_ratios), axis=0))
        rows.append(["geometric mean", f"{name} / bbstan", *(f"{ratio:.1f}x" for ratio in overall), ""])
    print_table(
        ["Model (parameters)", "method", "error in means", "error in sds", "ms", "failed seeds"], rows
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    main(parser.parse_args().quick)
