"""Run every benchmark that needs no external files, and print Markdown tables. Linux only."""

import argparse
import importlib

BENCHMARKS = (
    "interface",
    "loading",
    "bootstrap",
    "post",
    "variational",
    "modes",
    "bagging",
    "generated",
    "counts",
    "statistic",
    "model_comparison",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small inputs only")
    quick = parser.parse_args().quick
    for name in BENCHMARKS:
        print(f"## {name}\n", flush=True)
        importlib.import_module(name).main(quick=quick)
