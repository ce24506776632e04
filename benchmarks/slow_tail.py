"""CPU time of 200 bootstrap draws on slow kinds of program, against an earlier checkout of bbstan. Linux only.

    python benchmarks/slow_tail.py PATH/TO/example-models PATH/TO/old-bbstan [--max-ratio 6] [--all | NAME ...]

Each run is a new process, and its time includes `Model` but not the imports. The earlier checkout is stopped at
`--max-ratio` times the present one's time. Where it finishes, the last column compares the two runs' optima.
A refusal counts as a finished run. `--all` takes every program that has data, and skips the earlier checkout where the
present one takes under 3 s.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from measure import print_table

DRAWS = 200
MIN_COMPARED_SECONDS = 3
COMPARED_COLUMNS = 2
"""The first columns are population parameters, except in irt, irt2 and litter, whose random effects cannot agree."""
PROGRAMS = {
    "cjs_group": "BPA/Ch.07",
    "cjs_age": "BPA/Ch.07",
    "cjs_ind_raneff": "BPA/Ch.07",
    "mr_ss": "BPA/Ch.08",
    "ms": "BPA/Ch.09",
    "tempemi": "BPA/Ch.09",
    "lifedead": "BPA/Ch.09",
    "agerecruitment": "BPA/Ch.09",
    "js_ms": "BPA/Ch.10",
    "binmix_cov": "BPA/Ch.12",
    "Nmix0": "BPA/Ch.12",
    "Nmix1": "BPA/Ch.12",
    "Dynocc": "BPA/Ch.13",
    "dina_independent": "education/dina_independent",
    "dina_nostructure": "education/dina_independent",
    "reg_centered": "education/tutorial_twopl",
    "reg_noncentered": "education/tutorial_twopl",
    "reg_dif": "education/tutorial_twopl",
    "irt": "misc/irt",
    "irt2": "misc/irt",
    "sir": "knitr/convert-odes",
    "one_comp_mm_elim_abs": "knitr/convert-odes",
    "mvn_orange": "bugs_examples/vol2/mvn_orange",
    "litter": "bugs_examples/vol1/litter",
    "blocker": "bugs_examples/vol1/blocker",
    "leukfr": "bugs_examples/vol1/leukfr",
    "negative_binomial2": "basic_estimators",
    "lda": "misc/cluster/lda",
    "gp-predict": "misc/gaussian-process",
}
POISSON_DESIGNS = {
    "three_level_poisson": ((10, 30, 120), 0.8),
    "three_level_poisson_pairs": ((10, 30, 60), 0.5),
    "three_level_poisson_small": ((6, 24, 120), 0.4),
    "three_level_poisson_many": ((20, 40, 120), 0.4),
}
"""The number of groups at each level, and the sd of their effects."""
POISSON_CODE = """
data { int N; array[N] int y; vector[N] x; array[3] int J; array[3, N] int level; }
parameters { real a; real b; vector<lower=0>[3] tau; vector[J[1]] u; vector[J[2]] v; vector[J[3]] w; }
model {
  a ~ normal(0, 5); b ~ normal(0, 5); tau ~ normal(0, 1);
  u ~ normal(0, 1); v ~ normal(0, 1); w ~ normal(0, 1);
  y ~ poisson_log(a + b * x + tau[1] * u[level[1]] + tau[2] * v[level[2]] + tau[3] * w[level[3]]);
}
"""


def simulate_poisson_data(level_sizes=(10, 30, 120), sd=0.8, row_count=120):
    rng = np.random.default_rng(1)
    levels, x = [np.arange(row_count) * size // row_count for size in level_sizes], rng.normal(size=row_count)
    effects = sum(rng.normal(0, sd, level.max() + 1)[level] for level in levels)
    return {
        "y": rng.poisson(np.exp(0.5 + 0.3 * x + effects)),
        "x": x,
        "J": level_sizes,
        "level": np.add(levels, 1),
    }


def run_bootstrap(examples, name, timeout, output_path):
    """Run in a child process. Save the CPU seconds and the compared columns."""
    import bbstan

    mean_code = "data { int N; vector[N] y; } parameters { real mu; } model { y ~ normal(mu, 1); }"
    bbstan.bootstrap(bbstan.Model(mean_code, {"y": [1, 2, 3, 5]}), draws=20, seed=1)  # finishes the imports
    start_time = time.process_time()
    resource.setrlimit(resource.RLIMIT_CPU, (int(start_time + float(timeout)) + 1,) * 2)
    if name in POISSON_DESIGNS:
        inputs = POISSON_CODE, simulate_poisson_data(*POISSON_DESIGNS[name])
    else:
        inputs = [Path(examples, PROGRAMS.get(name, ""), name + suffix) for suffix in (".stan", ".data.json")]
    draws = None
    with suppress(bbstan.BBStanError):
        fit = bbstan.bootstrap(bbstan.Model(*inputs), draws=DRAWS, seed=1, workers=1)
        draws = fit.to_pandas().iloc[:, :COMPARED_COLUMNS]
    pd.to_pickle((time.process_time() - start_time, draws), output_path)


def measure_checkout(checkout, examples, name, timeout):
    """Return the CPU seconds and the draws, or None after a timeout."""
    with tempfile.NamedTemporaryFile() as output:
        command = [sys.executable, __file__, "--child", examples, name, str(timeout), output.name]
        environment = {**os.environ, "PYTHONPATH": str(checkout), "OPENBLAS_NUM_THREADS": "1"}
        process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if process.returncode > 0:
            raise RuntimeError(f"{name} failed in {checkout}:\n{process.stderr}")
        return None if process.returncode else pd.read_pickle(output.name)


def compare_checkouts(options, name):
    if not (present := measure_checkout(Path(__file__).parents[1], options.examples, name, options.timeout)):
        return [name, f"over {options.timeout:g}", "", "", ""]
    seconds, draws = present
    if options.all and seconds < MIN_COMPARED_SECONDS:
        return [name, f"{seconds:.1f}", "", "", ""]
    if not (
        earlier := measure_checkout(options.earlier, options.examples, name, options.max_ratio * seconds)
    ):
        return [
            name,
            f"{seconds:.1f}",
            f"over {options.max_ratio * seconds:.0f}",
            f"over {options.max_ratio:g}",
            "",
        ]
    difference = "refused"
    if draws is not None and earlier[1] is not None:
        difference = f"{((draws - earlier[1]).abs() / draws.std()).max(axis=None):.3f}"
    return [name, f"{seconds:.1f}", f"{earlier[0]:.1f}", f"{earlier[0] / seconds:.1f}", difference]


def list_programs(examples):
    """Return the relative path, without a suffix, of each program that has data."""
    paths = (
        path for path in sorted(Path(examples).rglob("*.stan")) if path.with_suffix(".data.json").exists()
    )
    return [str(path.relative_to(examples).with_suffix("")) for path in paths]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("examples")
    parser.add_argument("earlier")
    parser.add_argument("names", nargs="*", default=[*PROGRAMS, *POISSON_DESIGNS])
    parser.add_argument("--max-ratio", type=float, default=6)
    parser.add_argument("--timeout", type=float, default=200, help="CPU seconds for the present checkout")
    parser.add_argument("--all", action="store_true")
    options = parser.parse_intermixed_args()
    names = list_programs(options.examples) if options.all else options.names
    header = ["Program", "Now (s)", "Earlier (s)", "Ratio", "Largest difference (sds)"]
    print_table(header, [compare_checkouts(options, name) for name in names])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        run_bootstrap(*sys.argv[2:])
    else:
        main()
