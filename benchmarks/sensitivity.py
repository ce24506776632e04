"""Time `check_prior_sensitivity` and `find_influential_observations`, as ratios to `sample` in the same process.

    python benchmarks/sensitivity.py [--posteriordb CHECKOUT] [--programs DIRECTORY] [--timeout SECONDS]

With no option it runs simulated regressions. DIRECTORY holds NAME.stan beside NAME.json, as brms writes them. Times
are CPU times. A program is skipped if it needs CmdStan or if `sample` exceeds the timeout.
"""

import argparse
import signal
import time
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
from measure import print_table
from posteriordb import find_smallest_data, read_data

import bbstan
from bbstan import check_prior_sensitivity, find_influential_observations
from bbstan.runtime.console import suppress_messages

DATA = "int N; int K; matrix[N, K] X;"
PRIORS = "a ~ normal(0, 5); b ~ normal(0, 1);"
LINEAR = f"""data {{ {DATA} vector[N] y; }}
parameters {{ real a; vector[K] b; real<lower=0> sigma; }}
model {{ {PRIORS} sigma ~ exponential(1); y ~ normal(a + X * b, sigma); }}"""
CENTRED = f"""data {{ {DATA} vector[N] y; }}
transformed data {{ matrix[N, K] Z; for (k in 1:K) Z[, k] = X[, k] - mean(X[, k]); }}
parameters {{ real a; vector[K] b; real<lower=0> sigma; }}
model {{ {PRIORS} sigma ~ exponential(1); y ~ normal(a + Z * b, sigma); }}"""
LOGISTIC = f"""data {{ {DATA} array[N] int y; }}
parameters {{ real a; vector[K] b; }}
model {{ {PRIORS} y ~ bernoulli_logit(a + X * b); }}"""
MULTILEVEL = f"""data {{ {DATA} vector[N] y; int J; array[N] int g; }}
parameters {{ real a; vector[K] b; real<lower=0> sigma; real<lower=0> tau; vector[J] z; }}
model {{
  {PRIORS} sigma ~ exponential(1); tau ~ normal(0, 1); z ~ std_normal();
  y ~ normal(a + X * b + tau * z[g], sigma);
}}"""
CASES = [
    ("linear", LINEAR, 100, 2),
    ("linear", LINEAR, 2_000, 10),
    ("linear", LINEAR, 50_000, 5),
    ("linear, centred in the program", CENTRED, 10_000, 5),
    ("logistic", LOGISTIC, 500, 5),
    ("logistic", LOGISTIC, 10_000, 10),
    ("multilevel", MULTILEVEL, 1_000, 3),
]


class SampleTimeoutError(Exception):
    pass


def measure_cpu_seconds(function, *arguments, **options):
    start_time = time.process_time()
    result = function(*arguments, **options)
    return result, time.process_time() - start_time


def simulate_model(code, row_count, column_count):
    """The first coefficient is about three standard errors from zero."""
    rng = np.random.default_rng(row_count)
    X, group = rng.normal(size=(row_count, column_count)), np.arange(row_count) // 20
    predictor = X @ np.r_[(6 if code is LOGISTIC else 3) / np.sqrt(row_count), np.full(column_count - 1, 0.2)]
    if code is LOGISTIC:
        return bbstan.Model(code, {"X": X, "y": rng.binomial(1, 1 / (1 + np.exp(-predictor)))})
    y = predictor + rng.normal(size=row_count)
    if code is MULTILEVEL:
        return bbstan.Model(
            code, {"X": X, "y": y + rng.normal(size=row_count)[group], "g": group + 1, "J": 50}
        )
    return bbstan.Model(code, {"X": X, "y": y})


def run_simulated_cases():
    rows = []
    for name, code, row_count, column_count in CASES:
        model = simulate_model(code, row_count, column_count)
        fit, sample_seconds = measure_cpu_seconds(bbstan.sample, model, seed=1)
        cells = [f"{measure_cpu_seconds(check_prior_sensitivity, fit)[1] / sample_seconds:.2f}"]
        for change in ("sign", "interval"):
            result, seconds = measure_cpu_seconds(find_influential_observations, fit, "b[1]", change)
            cells.append(f"{seconds / sample_seconds:.1f} ({len(result.observations) or 'none'})")
        rows.append([name, f"{row_count:,}", model.dims, f"{sample_seconds:.2f}", *cells])
    header = ["Model", "Rows", "Parameters", "`sample` (s)", "Prior", "Sign (set)", "Interval (set)"]
    print_table(header, rows)

    fit = bbstan.sample(simulate_model(LINEAR, 50_000, 5), seed=1)
    for function, arguments in ((check_prior_sensitivity, ()), (find_influential_observations, ("b[1]",))):
        tracemalloc.start()
        function(fit, *arguments)
        print(f"{function.__name__}: peak {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB", end="; ")
        tracemalloc.stop()
    print(f"draws times rows: {len(fit) * 50_000 * 8 / 1e6:,.0f} MB")


def select_variable(fit):
    """Return the population parameter that takes both signs, or can, and is nearest 2.5 sds from zero."""
    parameters = fit.values[:, : fit.parameter_count]
    declarations = fit.model.program.get_declarations("parameters")
    names = {
        item.name
        for item in declarations
        if item.type_spec.kind in ("real", "vector") and not (item.type_spec.lower or item.type_spec.upper)
    } - set(fit.group_effects)
    indices = [
        index for index in range(fit.parameter_count) if fit.stan_columns[index].split(".")[0] in names
    ]
    scores = np.abs(np.abs(parameters[:, indices].mean(axis=0) / parameters[:, indices].std(axis=0)) - 2.5)
    return fit.columns[indices[scores.argmin()]] if indices else None


def sample_within_timeout(program, data, timeout):
    def raise_timeout(*_):
        raise SampleTimeoutError

    model = bbstan.Model(program, data, engine="embedded")
    signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, timeout)
    try:
        return measure_cpu_seconds(bbstan.sample, model, seed=1)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def run_programs(programs, timeout):
    outcomes, ratios = Counter(), {"prior": [], "search": []}
    for program, data in programs:
        try:
            fit, sample_seconds = sample_within_timeout(program, data, timeout)
        except (SampleTimeoutError, bbstan.BBStanError):
            outcomes["skipped"] += 1
            continue
        line = f"{program.stem}: sample {sample_seconds:.2f} s, {len(fit.columns)} columns"
        calls = {"prior": (check_prior_sensitivity, fit)}
        if variable := select_variable(fit):
            calls["search"] = (find_influential_observations, fit, variable, "interval")
        for name, call in calls.items():
            try:
                result, seconds = measure_cpu_seconds(*call)
            except bbstan.BBStanError as error:
                outcomes[f"{name} refused"] += 1
                line += f"; {name} refused ({str(error).splitlines()[0][:110]})"
                continue
            ratios[name].append(seconds / sample_seconds)
            line += f"; {name} {ratios[name][-1]:.2f}"
            if name == "search":
                outcomes["set found" if result.found else "none found"] += 1
                codes = [record.code for record in result.diagnostic_records if record.is_problem]
                line += f" ({result.unit}s {result.table.index[1:].tolist()}, found {result.found}) {' '.join(codes)}"
        print(line, flush=True)
    print(dict(outcomes))
    for (name, values), limit in zip(ratios.items(), (0.25, 5), strict=True):
        median, high, maximum = np.quantile(values, [0.5, 0.9, 1])
        print(f"{name}: median {median:.2f}, 90% {high:.2f}, largest {maximum:.2f}; ", end="")
        print(f"{np.sum(np.array(values) <= limit)} of {len(values)} within {limit}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--posteriordb", type=Path)
    parser.add_argument("--programs", type=Path)
    parser.add_argument("--timeout", type=float, default=2.0, help="CPU seconds for one run of sample")
    arguments = parser.parse_args()
    warm_up = bbstan.sample(bbstan.Model("examples/regression.stan", "examples/regression.csv"), seed=1)
    check_prior_sensitivity(warm_up), find_influential_observations(warm_up, "b")
    if arguments.programs:
        paths = sorted(arguments.programs.glob("*.stan"))
        run_programs([(path, path.with_suffix(".json")) for path in paths], arguments.timeout)
    if arguments.posteriordb:
        database = next(arguments.posteriordb.rglob("posteriors")).parent
        files = sorted(find_smallest_data(database).items())
        run_programs(
            (
                (database / "models" / "stan" / f"{name}.stan", read_data(file))
                for name, file in files
                if file.stat().st_size < 150_000
            ),
            arguments.timeout,
        )
    if not (arguments.programs or arguments.posteriordb):
        run_simulated_cases()


if __name__ == "__main__":
    with suppress_messages():
        main()
