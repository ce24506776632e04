"""From a program and a JSON file to a model that gives gradients, beside stanli, on one core.

    python benchmarks/loading.py [PATH/TO/posteriordb]

bbstan vets a program's text once in a process, so the first load of each program is timed apart from later ones.
"""

import argparse
import json
import tempfile
import warnings
import zipfile
from itertools import count
from pathlib import Path

import numpy as np
import stanli
from bootstrap_models import make_growth_problem, make_regression_problem
from measure import measure_wall_seconds, pin_to_single_core, print_table

import bbstan

MIN_BYTES, MAX_BYTES = 100_000, 50_000_000
REPEAT_COUNT = 5
_comments = count()


def generate_simulated_cases(quick):
    problems = [make_regression_problem("logistic", 200, 3), make_regression_problem("logistic", 20_000, 15)]
    if not quick:
        problems += [
            make_regression_problem("linear", 4000, 2000),
            make_regression_problem("linear", 100_000, 3),
            make_growth_problem(20_000),
        ]
    for problem in problems:
        yield problem.name, problem.code, json.dumps(problem.data, default=np.ndarray.tolist).encode()


def read_posteriordb_cases(root):
    """Each large data set, with the first program that uses it."""
    database, seen = Path(root) / "posterior_database", set()
    for file in sorted((database / "posteriors").glob("*.json")):
        posterior = json.loads(file.read_text())
        zipped = database / f"data/data/{posterior['data_name']}.json.zip"
        if zipped.exists() and zipped not in seen:
            seen.add(zipped)
            with zipfile.ZipFile(zipped) as archive:
                (member, *_) = archive.infolist()
                if MIN_BYTES < member.file_size < MAX_BYTES:
                    code = (database / f"models/stan/{posterior['model_name']}.stan").read_text()
                    yield file.stem, code, archive.read(member)


def measure_speedups(code, path):
    """stanli's time over ours, for a program that is new to the process and for one that is not."""
    jobs = (
        lambda: stanli.Model(stan_code=code, data=path),
        lambda: bbstan.Model(f"// {next(_comments)}\n{code}", path, "embedded"),
        lambda: bbstan.Model(code, path, "embedded"),
    )
    stanli_seconds, first, later = (
        min(measure_wall_seconds(job) for _ in range(REPEAT_COUNT)) for job in jobs
    )
    return stanli_seconds, stanli_seconds / first, stanli_seconds / later


def print_speedups(title, cases):
    rows, all_speedups = [], []
    with (
        pin_to_single_core(),
        tempfile.TemporaryDirectory() as directory,
        warnings.catch_warnings(action="ignore"),
    ):
        for name, code, document in cases:
            (path := Path(directory, "data.json")).write_bytes(document)
            stanli_seconds, *speedups = measure_speedups(code, path)
            all_speedups.append(speedups)
            rows.append(
                [
                    name,
                    f"{len(document) / 1e6:.2f}",
                    f"{1000 * stanli_seconds:.1f}",
                    *_format_speedups(speedups),
                ]
            )
    rows.append(["geometric mean", "", "", *_format_speedups(np.exp(np.log(all_speedups).mean(axis=0)))])
    print_table([title, "MB", "stanli, ms", "First load", "Later loads"], rows)


def _format_speedups(speedups):
    return [f"{speedup:.2f}x" for speedup in speedups]


def main(quick=False):
    print_speedups("Simulated", generate_simulated_cases(quick))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posteriordb", nargs="?")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    main(arguments.quick)
    if arguments.posteriordb:
        print_speedups("posteriordb", read_posteriordb_cases(arguments.posteriordb))
