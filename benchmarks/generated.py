"""Weighted generated quantities: the coverage of an average treatment effect's interval, and the block's cost."""

import argparse

import numpy as np
from measure import pin_to_single_core, print_table
from statistic import measure_min_cpu_seconds

import bbstan

MODEL = """
data { int N; vector[N] x; vector[N] treated; vector[N] y; }
parameters { real a; real t; real b; real c; real<lower=0> sigma; }
model { y ~ normal(a + t * treated + b * x + c * treated .* x, sigma); }
"""
BLOCKS = {
    "an average effect": "real ate = mean(t + c * x);",
    "R squared": "real r2 = 1 - variance(y - a - t * treated - b * x - c * treated .* x) / variance(y);",
    "a loop over the treated": """real att = 0; int count = 0;
        for (n in 1:N) if (treated[n] == 1) { att += t + c * x[n]; count += 1; }
        att /= count;""",
    "a quantile": "real q = quantile(t + c * x, 0.9);",
    "a deviance": "real d = -2 * normal_lpdf(y | a + t * treated + b * x + c * treated .* x, sigma);",
    "a share, by a test on parameters": "real s = 0; for (n in 1:N) if (t + c * x[n] > 0) s += 1.0 / N;",
}
TRUE_EFFECT = 1.0


def simulate_data(rng, row_count):
    """Return data whose treatment effect, 1 + 3 x, varies with a covariate of mean 0."""
    x, treated = rng.normal(size=row_count), rng.integers(0, 2, row_count).astype(float)
    return {"x": x, "treated": treated, "y": x + treated * (TRUE_EFFECT + 3 * x) + rng.normal(size=row_count)}


def create_program(block):
    return f"{MODEL} generated quantities {{ {block} }}"


def measure_coverage(dataset_count):
    rng, covered = np.random.default_rng(1), {}
    for seed in range(dataset_count):
        data = simulate_data(rng, 200)
        fit = bbstan.bootstrap(
            bbstan.Model(create_program(BLOCKS["an average effect"]), data), 1000, seed, workers=1
        )
        intervals = {
            kind: fit.summary("ate", interval=kind).iloc[0, [2, 4]] for kind in ("percentile", "bca")
        }
        unweighted = fit.stan_variable("t") + fit.stan_variable("c") * data["x"].mean()
        intervals["percentile, if the block were unweighted"] = np.quantile(unweighted, [0.025, 0.975])
        for kind, (low, high) in intervals.items():
            covered.setdefault(kind, []).append(low <= TRUE_EFFECT <= high)
    rows = [
        [kind, f"{np.mean(is_covered):.1%}", f"{np.std(is_covered) / dataset_count**0.5:.1%}"]
        for kind, is_covered in covered.items()
    ]
    print_table(
        [f"95% interval of the effect, {dataset_count:,} data sets of 200 rows", "covers", "se"], rows
    )


def measure_cost(sizes):
    def measure_cpu_seconds(program, data):
        return measure_min_cpu_seconds(
            lambda: bbstan.bootstrap(bbstan.Model(program, data), 1000, 1, workers=1), 5
        )

    datasets = [simulate_data(np.random.default_rng(1), size) for size in sizes]
    baselines = [measure_cpu_seconds(MODEL, data) for data in datasets]
    rows = [
        [
            name,
            *(
                f"{measure_cpu_seconds(create_program(block), data) / baseline:.2f}"
                for data, baseline in zip(datasets, baselines, strict=True)
            ),
        ]
        for name, block in BLOCKS.items()
    ]
    print_table(
        ["CPU time of 1,000 draws over that with no block", *(f"N = {size:,}" for size in sizes)], rows
    )


def main(quick=False):
    with pin_to_single_core():
        measure_cost((200,) if quick else (200, 1000, 5000))
        measure_coverage(100 if quick else 1500)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    main(**vars(parser.parse_args()))
