"""`compare_models` against exact refits: the speed, and the agreement in units of Monte Carlo error.

    python benchmarks/model_comparison.py [--refits 12]

An exact refit runs `sample` on the data without the unit, and averages the unit's density over its draws in NumPy. A
group's density is integrated over a new effect by Gauss-Hermite quadrature. The units with the highest Pareto k and a
random choice of others are refitted, and their mean CPU time is multiplied by the number of units.
"""

import argparse
import time
import tracemalloc

import numpy as np
from measure import print_table
from scipy import special, stats

import bbstan

PROGRAM = """
data {{ int N; int K; int J; matrix[N, K] X; array[N] int<lower=1, upper=J> g; {outcome} y; }}
parameters {{ vector[K] b; {parameters} }}
model {{ b ~ normal(0, 5); {priors} y ~ {likelihood}; }}"""
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(61)
BATCH_COUNT = 20
CASES = {
    # The name, whether it is logistic, the rows, the groups, and what is left out.
    "linear, 2 outliers": (False, 300, 0, "rows"),
    "logistic": (True, 1000, 0, "rows"),
    "multilevel linear, rows": (False, 400, 100, "rows"),
    "multilevel linear, groups": (False, 1000, 200, "groups"),
    "multilevel logistic, groups": (True, 1000, 200, "groups"),
}


def create_model(is_logistic, row_count, group_count):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(row_count), rng.normal(size=(row_count, 3))])
    groups = np.sort(
        np.append(np.arange(group_count), rng.integers(max(group_count, 1), size=row_count - group_count))
    )
    predictor = x @ [0.5, 1, -0.5, 0] + (rng.normal(size=group_count)[groups] if group_count else 0)
    y = rng.binomial(1, special.expit(predictor)) if is_logistic else predictor + rng.normal(size=row_count)
    if not (is_logistic or group_count):
        x[0, 1], y[:2] = 20, [20 + 7, y[1] + 7]
    scales = ["sigma"] * (not is_logistic) + ["tau"] * bool(group_count)
    mean = "X * b + tau * z[g]" if group_count else "X * b"
    code = PROGRAM.format(
        outcome="array[N] int" if is_logistic else "vector[N]",
        parameters="".join(f"real<lower=0> {name}; " for name in scales) + "vector[J] z;" * bool(group_count),
        priors="".join(f"{name} ~ exponential(1); " for name in scales)
        + "z ~ std_normal();" * bool(group_count),
        likelihood=f"bernoulli_logit({mean})" if is_logistic else f"normal({mean}, sigma)",
    )
    return bbstan.Model(code, {"X": x, "y": y, "g": groups + 1, "J": max(group_count, 1)})


def compute_log_densities(fit, data, rows, is_new_group):
    """Return the log density of `rows` at each draw."""
    y, predictor = data["y"][rows], fit.stan_variable("b") @ data["X"][rows].T
    if is_new_group:
        predictor = predictor + NODES[:, None, None] * fit.stan_variable("tau")[:, None]
    elif "tau" in fit.columns:
        predictor = (
            predictor + fit.stan_variable("tau")[:, None] * fit.stan_variable("z")[:, data["g"][rows] - 1]
        )
    if "sigma" in fit.columns:
        log_densities = stats.norm.logpdf(y, predictor, fit.stan_variable("sigma")[:, None]).sum(axis=-1)
    else:
        log_densities = special.log_expit((2 * y - 1) * predictor).sum(axis=-1)
    if is_new_group:
        return special.logsumexp(log_densities, axis=0, b=NODE_WEIGHTS[:, None] / NODE_WEIGHTS.sum())
    return log_densities


def refit_unit(model, rows, is_new_group, seed):
    """Return the unit's elpd, its Monte Carlo error, and the CPU seconds of sampling."""
    start_time = time.process_time()
    kept = {name: model.data[name][~rows] for name in ("X", "y", "g")}
    fit = bbstan.sample(model.with_data(N=int((~rows).sum()), **kept), seed=seed)
    seconds = time.process_time() - start_time
    log_densities = compute_log_densities(fit, model.data, rows, is_new_group)
    elpd = special.logsumexp(log_densities) - np.log(len(fit))
    return elpd, stats.sem(np.exp(log_densities - elpd).reshape(BATCH_COUNT, -1).mean(axis=1)), seconds


def measure_case(is_logistic, row_count, group_count, leave_out, refit_count):
    model = create_model(is_logistic, row_count, group_count)
    fit = bbstan.sample(model, seed=1)
    _ = fit.problems  # R-hat is computed once for a fit, and is in neither time.
    start_time = time.process_time()
    units = bbstan.compare_models({"model": fit}, seed=1, leave_out=leave_out).pointwise
    seconds = time.process_time() - start_time

    by_k = np.argsort(-units["pareto_k"].to_numpy())
    selected = [*by_k[:3], *np.random.default_rng(0).permutation(by_k[3:])][:refit_count]
    unit_of_row = model.data["g"] - 1 if leave_out == "groups" else np.arange(row_count)
    elpds, errors, refit_seconds = np.transpose(
        [refit_unit(model, unit_of_row == unit, leave_out == "groups", 2 + int(unit)) for unit in selected]
    )
    differences = units["elpd"].to_numpy()[selected] - elpds
    z_scores = differences / np.hypot(errors, units["mcse"].to_numpy()[selected])
    all_refit_seconds = refit_seconds.mean() * len(units)
    return [
        len(units),
        int((units["method"] != "psis").sum()),
        f"{seconds:.2f}",
        f"{all_refit_seconds:.0f}",
        f"{all_refit_seconds / seconds:.0f}",
        f"{np.abs(differences).max():.3f}",
        f"{np.sqrt(np.mean(z_scores**2)):.1f}",
    ]


def measure_memory(row_count):
    fit = bbstan.sample(create_model(True, row_count, 0), seed=1)
    tracemalloc.start()
    bbstan.compare_models({"model": fit}, seed=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [f"{row_count:,}", f"{peak_bytes / 1e6:.0f}", f"{8 * len(fit) * row_count / 1e6:.0f}"]


def main(quick=False, refit_count=12):
    bbstan.compare_models({"imports": bbstan.sample(create_model(False, 20, 0), 400, seed=1)}, seed=1)
    print_table(
        ["Model", "Units", "Mended", "CPU s", "All refits, CPU s", "Speed-up", "Largest difference", "RMS z"],
        [[name, *measure_case(*case, 4 if quick else refit_count)] for name, case in CASES.items()],
    )
    print_table(["Rows", "Peak MB", "Draws times rows, MB"], [measure_memory(5000 if quick else 30_000)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--refits", type=int, default=12, help="the number of units that are refitted")
    main(refit_count=parser.parse_args().refits)
