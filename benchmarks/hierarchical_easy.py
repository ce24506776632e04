"""`sample` where Stan's default NUTS is at its best: centred models whose groups are informative.

    python benchmarks/hierarchical_easy.py

The measure is that of `sampling.py`. Each ratio is the geometric mean over three simulated data sets.
"""

import numpy as np
from measure import print_table
from sampling import SEED, compute_scores, compute_speedup, measure_cpu_seconds, run_stan_default, warm_up
from scipy import special

import bbstan

CODE = """
data {{ int J; int N; array[N] int group; array[N] {type} y; vector[N] x; }}
parameters {{ real mu; real b; real<lower=0> tau; vector[J] u; {parameters} }}
model {{ tau ~ normal(0, 2); u ~ normal(mu, tau); vector[N] eta = b * x + u[group]; y ~ {density}; }}"""
SIGMA = "real<lower=0> sigma;"
FAMILIES = {
    "normal": (SIGMA, "normal(eta, sigma)", lambda eta, rng: rng.normal(eta, 0.5)),
    "Student t": (
        SIGMA,
        "student_t(4, eta, sigma)",
        lambda eta, rng: eta + 0.5 * rng.standard_t(4, len(eta)),
    ),
    "Laplace": (SIGMA, "double_exponential(eta, sigma)", lambda eta, rng: rng.laplace(eta, 0.5)),
    "Poisson": ("", "poisson_log(eta)", lambda eta, rng: rng.poisson(np.exp(1.5 + eta))),
    "binomial": ("", "binomial_logit(30, eta)", lambda eta, rng: rng.binomial(30, special.expit(eta))),
}
"""Further parameters, the outcome's density, and a function that simulates the outcome."""
DESIGNS = ((5, 10), (20, 10), (40, 2), (100, 5))
"""The groups, and the rows in each."""


def measure_speedup(family, group_count, rows_per_group, rng):
    parameters, density, simulate_outcome = FAMILIES[family]
    groups = np.repeat(np.arange(group_count), rows_per_group)
    x = rng.normal(size=len(groups))
    y = simulate_outcome(0.5 * x + rng.normal(size=group_count)[groups], rng)
    text = CODE.format(type="int" if y.dtype.kind == "i" else "real", parameters=parameters, density=density)
    data = {"J": group_count, "N": len(y), "group": (groups + 1).tolist(), "y": y.tolist(), "x": x.tolist()}
    fit, seconds = measure_cpu_seconds(lambda: bbstan.sample(bbstan.Model(text, data), seed=SEED))
    scores = compute_scores(fit.by_chain()[..., : fit.parameter_count], seconds)
    return compute_speedup(scores, run_stan_default(text, data, fit.parameter_count, 4, SEED), "bulk")


def main():
    warm_up()
    rng, rows = np.random.default_rng(0), []
    for family in FAMILIES:
        speedups = [[measure_speedup(family, *design, rng) for _ in range(3)] for design in DESIGNS]
        rows.append([family, *(f"{ratio:.1f}" for ratio in np.exp(np.log(speedups).mean(axis=1)))])
    print_table(["Outcome", *(f"{groups} groups of {size}" for groups, size in DESIGNS)], rows)


if __name__ == "__main__":
    main()
