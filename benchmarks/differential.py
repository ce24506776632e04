"""The wide differential sweep of the embedded engine against CmdStan. It exits with 1 if they ever disagree.

The first run compiles eleven programs, which takes some twenty minutes and up to 6 GB. A function belongs in
bbstan/engines/embedded/passes/verified.txt only if a case that calls it agrees here.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from measure import print_table

from bbstan.engines.embedded import mir
from bbstan.engines.embedded.passes import subset
from bbstan.engines.embedded.stanc import translate_program

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from engines.sweep.compare import AGREES, DISAGREES, FALLS_BACK, compare_cases, read_cases
from engines.sweep.generators import compare_generators
from engines.sweep.whole_programs import compare_whole_programs

BATCHED_FAMILIES = [
    "densities",
    "tails",
    "multivariate",
    "elementwise",
    "containers",
    "statements",
    "solvers",
    "singles",
]
FAMILIES = [*BATCHED_FAMILIES, "generators", "programs"]


def compare_family(family):
    if family == "programs":
        return compare_whole_programs()
    return (compare_generators if family == "generators" else compare_cases)(read_cases(family))


def find_agreeing_functions(comparisons):
    """The functions in the first form of each case that agrees."""
    programs = {
        comparison.case: comparison.program
        for comparison in reversed(comparisons)
        if comparison.outcome == AGREES
    }
    procedures = (body for text in programs.values() for body in translate_program(text).procedures)
    return subset.get_library_functions(node for body in procedures for node in mir.list_expressions(body))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES, help=", ".join(FAMILIES))
    families = parser.parse_args().families
    comparisons, rows = [], []
    for family in families:
        actual = list(compare_family(family))
        counts = Counter(comparison.outcome for comparison in actual)
        cases = len({comparison.case for comparison in actual})
        rows.append([family, *map(str, [cases, counts[AGREES], counts[FALLS_BACK], counts[DISAGREES]])])
        comparisons += actual
    print_table(["Family", "Cases", "Forms that agree", "Go to CmdStan", "Disagree"], rows)
    failures = [
        f"{item.case}\n  {item.form}\n  {item.detail}" for item in comparisons if item.outcome == DISAGREES
    ]
    if families == FAMILIES:
        untested = subset.load_verified_functions() - find_agreeing_functions(comparisons)
        failures += [
            f"{name} is in verified.txt, and no case shows it to agree." for name in sorted(untested)
        ]
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
