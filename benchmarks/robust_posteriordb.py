"""How many of posteriordb's programs get a robust answer, end to end, and why the others do not.

    python benchmarks/robust_posteriordb.py PATH/TO/posteriordb [--cache FILE] [--seconds 60] [--only NAME ...]

Each program runs unmodified on its smallest data set, with no options, in a subprocess with a limit on CPU
time. The bootstrap is tried first, then the jackknife, then bagging. With `--cache`, a later run repeats only the
programs that had no answer, or failed a diagnostic.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
import traceback
from collections import defaultdict
from pathlib import Path

import numpy as np
from posteriordb import find_smallest_data, read_data

import bbstan

SETTINGS = {"bootstrap": {"draws": 40}, "jackknife": {"draws": 2000}, "bagged": {"draws": 400, "bags": 10}}
MAX_FAILED_FRACTION = 0.05


def describe_problems(method, fit):
    """Return the failed diagnostics of the fit as text, or an empty string."""
    if method != "bootstrap":
        return "; ".join(fit.problems)
    failed_fraction = np.isnan(fit.values[:, : fit.parameter_count]).all(axis=1).mean()
    return (
        f"{failed_fraction:.0%} of the draws have no optimum" if failed_fraction > MAX_FAILED_FRACTION else ""
    )


def try_methods(program, data_file):
    """Run in the subprocess. Print a JSON line per method, so that a timeout loses only the last outcome."""

    def print_outcome(method, outcome, detail):
        line = {
            "method": method,
            "outcome": outcome,
            "detail": detail,
            "seconds": round(time.process_time(), 1),
        }
        print(f"\n{json.dumps(line)}", flush=True)

    data = read_data(data_file)
    for method, settings in SETTINGS.items():
        print_outcome(method, "out of time", "")
        try:
            fit = getattr(bbstan, method)(bbstan.Model(program, data), seed=1, **settings)
            fit.summary()
            problems = describe_problems(method, fit)
        except bbstan.BBStanError as error:
            print_outcome(method, "refused", str(error))
        except Exception:
            print_outcome(method, "crashed", traceback.format_exc(limit=-3))
        else:
            print_outcome(method, "doubtful" if problems else "answered", problems or fit.engine)
            # Bagging starts from the same sampler as the jackknife, so it would fail the same checks.
            if not problems or method == "jackknife":
                return


def run_in_subprocess(program, data_file, seconds):
    """Return the final outcome of each method that was tried, and the end of the subprocess's stderr."""
    process = subprocess.run(
        [sys.executable, __file__, "--child", str(program), str(data_file)],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds)),
        check=False,
    )
    lines = [json.loads(line) for line in process.stdout.splitlines() if line.startswith('{"method"')]
    attempts = list({line["method"]: line for line in lines}.values())
    # The CPU limit sends SIGKILL. Any other nonzero exit status is a crash.
    if process.returncode not in (0, -9):
        last = attempts.pop() if attempts else {"method": "start"}
        attempts.append(last | {"outcome": "crashed", "detail": f"exit status {process.returncode}"})
    return {"attempts": attempts, "messages": process.stderr[-1000:]}


def classify_result(result):
    """Return the category that a program is counted under, and the reason."""
    attempts = result["attempts"]
    for outcome, heading in (
        ("answered", "answered by {}"),
        ("doubtful", "answered by {}, with failed checks"),
    ):
        for attempt in attempts:
            if attempt["outcome"] == outcome:
                return heading.format(attempt["method"]), attempt["detail"] if outcome == "doubtful" else ""
    if not attempts:
        return "no answer: the checkout has no data", ""
    last = attempts[-1]
    return f"no answer: {last['outcome']}", f"{last['method']}: {' '.join(last['detail'].split())}"


def print_counts(results):
    programs = defaultdict(list)
    for name, result in results.items():
        heading, reason = classify_result(result)
        programs[heading].append((name, reason))
    print(f"{len(results):4} programs")
    for heading, members in sorted(programs.items()):
        print(f"{len(members):4} {heading}")
        if heading.startswith("no answer") or heading.endswith("checks"):
            print(*(f"       {name}: {reason[:200]}" for name, reason in members), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--seconds", type=int, default=60, help="CPU seconds for each program")
    parser.add_argument("--only", nargs="*", help="run only these programs, even if they are cached")
    arguments = parser.parse_args()
    database, cache = arguments.checkout / "posterior_database", arguments.cache
    programs = sorted((database / "models" / "stan").glob("*.stan"))
    if not programs:
        parser.error(f"there are no Stan programs under {database}")
    results = json.loads(cache.read_text()) if cache and cache.exists() else {}
    data_files = find_smallest_data(database)
    for program in programs:
        name = program.stem
        answered = any(
            attempt["outcome"] == "answered" for attempt in results.get(name, {}).get("attempts", ())
        )
        should_run = not answered if arguments.only is None else name in arguments.only
        if not should_run:
            continue
        results[name] = {"attempts": [], "messages": ""}
        if name in data_files:
            results[name] = run_in_subprocess(program, data_files[name], arguments.seconds)
        if cache:
            cache.write_text(json.dumps(results, indent=1))
    print_counts(results)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        try_methods(*map(Path, sys.argv[2:4]))
    else:
        main()
