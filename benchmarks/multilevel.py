"""The multilevel bootstrap against refitting resampled groups with lme4, and its scaling with the number of groups.

    python benchmarks/multilevel.py [--rscript PATH] [--quick]

Times are CPU seconds on one core. bbstan's run from the Stan text to 1,000 draws of every column, the effects included.
lme4's are the mean of some refits. On those same resamples, the two sets of maximum likelihood estimates are compared.
"""

import argparse
import io
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from measure import pin_to_single_core, print_table

import bbstan

CASES = Path(__file__).parents[1] / "tests" / "cases" / "multilevel"
DRAWS = 1000

LME4_SCRIPT = """
suppressMessages(library(lme4))
arguments <- commandArgs(TRUE)
rows <- read.csv(arguments[1]); counts <- as.matrix(read.csv(arguments[2], header = FALSE))
formula <- as.formula(arguments[3]); members <- split(seq_len(nrow(rows)), rows$g)
refit <- function(count, nodes) {
  chosen <- members[rep(seq_along(count), count)]
  resample <- rows[unlist(chosen), ]
  resample$g <- rep(seq_along(chosen), lengths(chosen))
  fit <- suppressMessages(suppressWarnings(
    if (all(rows$y %in% 0:1)) glmer(formula, resample, binomial, nAGQ = nodes)
    else lmer(formula, resample, REML = FALSE)
  ))
  spreads <- as.data.frame(VarCorr(fit))
  c(fixef(fit), spreads$sdcor[is.na(spreads$var2)])
}
invisible(refit(counts[1, ], 1))
seconds <- system.time(apply(counts, 1, refit, nodes = 1))
estimates <- t(apply(counts[1:5, ], 1, refit, nodes = as.integer(arguments[4])))
write.table(cbind(sum(seconds[1:2]) / nrow(counts), estimates), row.names = FALSE, col.names = FALSE)
"""

LOGISTIC_SLOPES = """
data { int N; int J; array[N] int g; vector[N] x; array[N] int y; }
parameters { real a; real b; vector<lower=0>[2] tau; cholesky_factor_corr[2] L; matrix[2, J] z; }
model {
  matrix[J, 2] u = (diag_pre_multiply(tau, L) * z)';
  tau ~ normal(0, 2);
  to_vector(z) ~ std_normal();
  y ~ bernoulli_logit(a + u[g, 1] + (b + u[g, 2]) .* x);
}
"""


def read_case_program(case):
    return (CASES / case / "model.stan").read_text()


@dataclass(frozen=True)
class Problem:
    title: str
    program: str
    formula: str
    columns: tuple[str, ...]
    """In lme4's order: the coefficients, then the sds from the innermost level to the residual."""
    data: dict
    nodes: int = 25
    """glmer's nAGQ for the comparison of estimates. With slopes it has only 1, which is not exact."""

    def load_model(self):
        # A unique comment defeats the caches that are keyed by the text.
        return bbstan.Model(self.program + f"// {time.time()}", self.data)

    def build_table(self):
        data = {name: np.array(values) for name, values in self.data.items()}
        if "school" in data:
            return pd.DataFrame({"y": data["y"], "room": data["room"], "g": data["school"][data["room"] - 1]})
        return pd.DataFrame({name: data[name] for name in ("y", "x", "g")})


def simulate_data(groups, rows_per_group, binary, slope_sd=0.0):
    rng = np.random.default_rng(1)
    g, x = np.repeat(np.arange(groups), rows_per_group), rng.normal(size=groups * rows_per_group)
    intercepts, slopes = rng.normal(size=(2, groups))
    mean = intercepts[g] + (0.7 + slope_sd * slopes[g]) * x
    y = (mean + rng.logistic(size=len(g)) > 0).astype(int) if binary else mean + rng.normal(size=len(g))
    return {"N": len(g), "J": groups, "g": g + 1, "x": x, "y": y}


def list_problems():
    def load_problem(title, case, formula, columns):
        return Problem(
            title,
            read_case_program(case),
            formula,
            columns,
            json.loads((CASES / case / "data.json").read_text()),
        )

    linear, logistic, intercepts = ("mu", "b", "tau", "sigma"), ("a", "b", "tau"), "y ~ x + (1 | g)"
    slopes, nested = (
        ("beta[1]", "beta[2]", "tau[1]", "tau[2]", "sigma"),
        ("mu", "sd_room", "sd_school", "sigma"),
    )
    return [
        load_problem("lmer: intercepts, 50 groups", "intercepts_centred", intercepts, linear),
        load_problem("lmer: correlated slopes, 40 groups", "correlated_slopes", "y ~ x + (x | g)", slopes),
        load_problem("lmer: 90 rooms in 30 schools", "nested_levels", "y ~ (1 | g / room)", nested),
        Problem(
            "lmer: 200 groups of 25",
            read_case_program("intercepts_noncentred"),
            intercepts,
            linear,
            simulate_data(200, 25, False),
        ),
        load_problem("glmer: 120 groups of 1 to 8", "logistic_small_groups", intercepts, logistic),
        Problem(
            "glmer: 200 groups of 25",
            read_case_program("logistic_small_groups"),
            intercepts,
            logistic,
            simulate_data(200, 25, True),
        ),
        Problem(
            "glmer: correlated slopes, 100 groups of 10",
            LOGISTIC_SLOPES,
            "y ~ x + (x | g)",
            ("a", "b", "tau[1]", "tau[2]"),
            simulate_data(100, 10, True, 0.7),
            nodes=1,
        ),
    ]


def time_bootstrap(problem, draws):
    start_time = time.process_time()
    fit = bbstan.bootstrap(problem.load_model(), draws, seed=1, workers=1)
    return time.process_time() - start_time, fit


def compare_with_lme4(problem, rscript, refits):
    rows = problem.build_table()
    groups = rows["g"].max()
    counts = np.random.default_rng(1).multinomial(groups, np.full(groups, 1 / groups), refits)
    with tempfile.TemporaryDirectory() as directory:
        files = [Path(directory, name) for name in ("refits.R", "rows.csv", "counts.csv")]
        files[0].write_text(LME4_SCRIPT)
        rows.to_csv(files[1], index=False)
        np.savetxt(files[2], counts, fmt="%d", delimiter=",")
        process = subprocess.run(
            [rscript, *files, problem.formula, str(problem.nodes)], capture_output=True, text=True, check=True
        )
    lme4_results = np.loadtxt(io.StringIO(process.stdout))

    seconds, fit = time_bootstrap(problem, DRAWS)
    refit = bbstan.bootstrap(problem.load_model(), weights=counts[:5], prior_weight=0, seed=1)
    columns = list(problem.columns)
    errors = np.abs(refit.to_pandas()[columns] - lme4_results[:, 1:]) / fit.to_pandas()[columns].std()
    bbstan_ms, lme4_ms = 1000 * seconds / DRAWS, 1000 * lme4_results[0, 0]
    return (
        problem.title,
        f"{bbstan_ms:.2f}",
        f"{lme4_ms:.1f}",
        f"{lme4_ms / bbstan_ms:.0f}x",
        f"{errors.max().max():.3f}",
    )


def print_time_and_memory(groups, binary, draws):
    """Run in a process of its own, so that the peak memory is this fit's."""
    case = "logistic_small_groups" if binary else "intercepts_noncentred"
    seconds = time_bootstrap(
        Problem("", read_case_program(case), "", (), simulate_data(groups, 5, binary)), draws
    )[0]
    print(f"{seconds:.1f} {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f}")


def measure_scaling(groups, draws):
    row = [f"{groups:,}"]
    for binary in (0, 1):
        command = [sys.executable, __file__, "--scale", str(groups), str(binary), str(draws)]
        row += subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    return row


def main(quick=False, rscript="Rscript", parts=("lme4", "scaling")):
    with pin_to_single_core():
        if "lme4" in parts and shutil.which(rscript):
            time_bootstrap(list_problems()[0], 10)  # imports are not counted, on either side
            rows = [compare_with_lme4(problem, rscript, 5 if quick else 20) for problem in list_problems()]
            print_table(
                ["Model", "bbstan, ms a draw", "lme4, ms a refit", "Ratio", "Largest difference, sds"], rows
            )
        elif "lme4" in parts:
            print(f"{rscript} was not found, so lme4 is skipped.\n")
        if "scaling" in parts:
            rows = [measure_scaling(groups, 100) for groups in (1000, 10_000, 100_000)[: 1 if quick else 3]]
            print_table(["Groups of 5 rows, 100 draws", "Linear, s", "MB", "Logistic, s", "MB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small inputs only")
    parser.add_argument("--rscript", default="Rscript", help="an Rscript that has lme4")
    parser.add_argument("--only", choices=["lme4", "scaling"])
    parser.add_argument("--scale", nargs=3, type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.scale:
        print_time_and_memory(*arguments.scale)
    else:
        main(arguments.quick, arguments.rscript, [arguments.only] if arguments.only else ("lme4", "scaling"))
