"""Predict from other people's programs, count the right, refused and wrong answers, and time a large prediction.

    python benchmarks/outcome_prediction.py PATH/TO/posteriordb PATH/TO/DIRECTORY_OF_STAN_AND_JSON_FILES

Both oracles use only the unmodified program, at fixed points:

- Replicates: the likelihood's gradient has mean zero over data from the right distribution. It is the program's
  gradient on a replicate, less the prior's part. The largest t statistic over a few directions must be below 5.
- New rows: two fitted rows, given as new data, must have the expected values that they have as fitted rows.
"""

import argparse
import re
import time
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
from measure import print_table
from posteriordb import find_smallest_data, read_data

import bbstan
from bbstan.engines.protocol import Outputs
from bbstan.errors import BBStanError
from bbstan.frontend import get_data_variables
from bbstan.model.pointwise import create_pointwise_density
from bbstan.results.draws import Draws, build_draws_fields

REPLICATE_COUNT, DIRECTION_COUNT, MAX_T_STATISTIC, STEP = 24, 4, 5.0, 1e-5
MAX_DATA_SIZE = 100_000


def create_fit(model, points):
    outputs = Outputs(model.bijector.columns, model.bijector.forward(points))
    return Draws(**build_draws_fields("fixed", model, outputs, 1, {}))


def check_replicates(model, point, replicates):
    names = list(dict.fromkeys(column.partition("[")[0] for column in replicates.columns))
    if not model.program.find_identifiers("parameters").isdisjoint(names):
        return "unchecked"  # A replicate would move a parameter's bounds, and so the point.
    directions = np.random.default_rng(1).normal(size=(DIRECTION_COUNT, model.dims))
    try:
        density = create_pointwise_density(model, np.array([point, point + 0.01 * directions[0]]))
        ends = [density.evaluate(point + sign * STEP * directions).sum(axis=1) for sign in (1, -1)]
        prior_slopes = directions @ model.log_density_gradient(point)[1] - (ends[0] - ends[1]) / (2 * STEP)
        arrays = {name: replicates.stan_variable(name) for name in names}
        # The replicates are uncensored, and brms marks censored rows in `cens`.
        fixed = {"cens": 0 * model.data["cens"]} if "cens" in model.data else {}
        models = (
            model.with_data(**fixed, **{name: arrays[name][row] for name in names})
            for row in range(len(replicates))
        )
        slopes = (
            np.array([directions @ other.log_density_gradient(point)[1] for other in models]) - prior_slopes
        )
    except BBStanError:  # The oracle has no normalised density, or the data block rejects a replicate.
        return "unchecked"
    statistics = slopes.mean(axis=0) / slopes.std(axis=0, ddof=1) * np.sqrt(len(slopes))
    if not np.isfinite(statistics).all():
        return "unchecked"
    return "right" if np.abs(statistics).max() < MAX_T_STATISTIC else "wrong"


def check_new_rows(model, fit, outcomes):
    variables = {variable.name: variable for variable in get_data_variables(model.program)}
    sizes = {variables[name].shape[0].text for name in outcomes if variables[name].shape}
    rows, new_data = [-1, 0], dict.fromkeys(sizes, 2)
    for name, variable in variables.items():
        if axes := [axis for axis, size in enumerate(variable.shape) if size.text in sizes]:
            new_data[name] = np.take(model.data[name], rows, axes[0])
    try:
        new, fitted = (fit.predict_outcomes(data, seed=1, expected=True) for data in (new_data, None))
    except BBStanError:  # Only the expected value may have been refused, as infinite.
        fit.predict_outcomes(new_data, seed=1)
        return "unchecked"
    name = new.columns[0].partition("[")[0]
    if any("New elements" in note for note in new.notes):  # Each new row draws an effect of its own.
        return "unchecked"
    is_equal = np.allclose(
        new.stan_variable(name), fitted.stan_variable(name)[:, rows], rtol=1e-4, equal_nan=True
    )
    return "right" if is_equal else "wrong"


def check_program(path, data):
    """Return the verdicts on replicates and on new rows, or None if the embedded engine cannot run the program."""
    try:
        model = bbstan.Model(path, data, "embedded")
        points = np.random.default_rng(0).normal(0, 0.2, (40, model.dims))
        points = points[np.isfinite(model.log_density(points))][:3]
        point = points[0]
    except (BBStanError, IndexError):
        return None
    if model.data_size > MAX_DATA_SIZE:
        return None
    try:
        replicates = create_fit(model, np.tile(point, (REPLICATE_COUNT, 1))).predict_outcomes(seed=1)
    except BBStanError:
        return "refused", "refused"
    verdict = check_replicates(model, point, replicates)
    try:
        return verdict, check_new_rows(
            model, create_fit(model, points), {column.partition("[")[0] for column in replicates.columns}
        )
    except BBStanError:
        return verdict, "refused"


def time_large_prediction(row_count=5000, new_row_count=5000, draw_count=4000):
    """Print the CPU time and peak memory of a multilevel prediction, as ratios to hand-written NumPy."""
    code = """data { int N, J, K; array[N] int<lower=1, upper=J> g; matrix[N, K] X; vector[N] y; }
        parameters { vector[K] b; vector[J] a; real<lower=0> s; }
        model { a ~ normal(0, 1); y ~ normal(a[g] + X * b, s); }"""
    generator = np.random.default_rng(0)
    data, new = (
        {
            "g": generator.integers(1, 51, count),
            "X": generator.normal(size=(count, 10)),
            "y": generator.normal(size=count),
        }
        for count in (row_count, new_row_count)
    )
    fit = create_fit(bbstan.Model(code, data | {"J": 50}), generator.normal(size=(draw_count, 61)))

    def predict_in_numpy():
        a, b, s = map(fit.stan_variable, "abs")
        return generator.normal(a[:, new["g"] - 1] + b @ new["X"].T, s[:, None])

    rows = []
    for name, predict in (("NumPy", predict_in_numpy), ("bbstan", lambda: fit.predict_outcomes(new, seed=1))):
        predict()
        start_time = time.process_time()
        predict()
        seconds = time.process_time() - start_time
        tracemalloc.start()
        predict()
        rows.append(
            [
                name,
                f"{seconds:.2f}",
                f"{tracemalloc.get_traced_memory()[1] / (8 * draw_count * new_row_count):.2f}",
            ]
        )
        tracemalloc.stop()
    print_table(["", "CPU seconds", "peak memory / result"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posteriordb", type=Path)
    parser.add_argument("programs", type=Path)
    parser.add_argument("--only", default="", help="A regular expression for the programs' names.")
    arguments = parser.parse_args()
    database = arguments.posteriordb / "posterior_database"
    files = sorted(find_smallest_data(database).items())
    cases = [
        ("programs", path, path.with_suffix(".json")) for path in sorted(arguments.programs.glob("*.stan"))
    ]
    cases += [("posteriordb", database / "models" / "stan" / f"{name}.stan", file) for name, file in files]
    counts = Counter()
    for source, path, file in cases:
        if re.search(arguments.only, path.stem) and (
            verdicts := check_program(path, read_data(file) if file.suffix == ".zip" else file)
        ):
            print(path.stem, *verdicts, flush=True)
            counts.update((source, *pair) for pair in zip(("replicates", "new rows"), verdicts, strict=True))
    verdicts = ("right", "unchecked", "refused", "wrong")
    keys = dict.fromkeys(key[:2] for key in counts)
    print_table(
        ["programs", "prediction", *verdicts],
        [[*key, *(counts[*key, item] for item in verdicts)] for key in keys],
    )
    time_large_prediction()


if __name__ == "__main__":
    main()
