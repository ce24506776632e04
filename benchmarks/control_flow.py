"""Random programs on the embedded engine, against an independent oracle. Exits with 1 on any disagreement.

    python benchmarks/control_flow.py [--count 20000] [--first-seed 0] [--cmdstan 60] [--compact]
    python benchmarks/control_flow.py --show SEED

The generator and the oracle are in tests/engines/fuzz. `--cmdstan` also checks the oracle against CmdStan, on that
many programs in one compile. The programs run in worker processes, so that a crash counts as a disagreement.
`--compact` runs every program that can be traced in compact form, which by default only large programs take.
"""

import argparse
import signal
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from measure import print_table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from engines.fuzz.compare import Outcome, compare_cmdstan, compare_embedded, force_compaction
from engines.fuzz.grammar import generate_program, render_stan

TIMEOUT_SECONDS = 120


def compare_with_timeout(seed, is_compact):
    signal.alarm(TIMEOUT_SECONDS)  # its default action ends the worker, even inside stanli
    with force_compaction() if is_compact else nullcontext():
        return compare_embedded(seed)


def compare_seeds(is_compact, seeds):
    """Map each seed to its outcome and details, with a new worker after each crash."""
    results = {}
    while remaining := seeds[len(results) :]:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            try:
                for seed in remaining:
                    result = results[seed] = pool.submit(compare_with_timeout, seed, is_compact).result()
                    if result[0] is Outcome.DISAGREES:
                        print(f"seed {seed}: {result[1]}", flush=True)
            except BrokenProcessPool:
                print(f"seed {seeds[len(results)]}: crash or timeout", flush=True)
                results[seeds[len(results)]] = Outcome.DISAGREES, "crash or timeout"
    return results


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cmdstan", type=int, default=0, metavar="COUNT")
    parser.add_argument("--compact", action="store_true")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one program")
    options = parser.parse_args()
    if options.show is not None:
        print(render_stan(generate_program(options.show)))
        return
    seeds = range(options.first_seed, options.first_seed + options.count)
    with ThreadPoolExecutor(options.workers) as threads:
        shares = threads.map(
            partial(compare_seeds, options.compact),
            [seeds[start :: options.workers] for start in range(options.workers)],
        )
        counts = Counter(outcome for results in shares for outcome, _ in results.values())
    print_table(
        ["The embedded engine", "Programs"], [[outcome.value, counts[outcome]] for outcome in Outcome]
    )
    differences = compare_cmdstan(options.cmdstan)
    failures = [
        f"CmdStan, seed {seed}: {difference}" for seed, difference in differences.items() if difference
    ]
    if differences:
        print(
            f"The oracle agrees with CmdStan on {len(differences) - len(failures)} of {len(differences)} programs."
        )
    sys.exit("\n".join(failures) or int(counts[Outcome.DISAGREES] > 0))


if __name__ == "__main__":
    main()
