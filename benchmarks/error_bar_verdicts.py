"""How often the error bars get each verdict: under right models, and where a true sd is 1.5 times the posterior's.

python benchmarks/error_bar_verdicts.py [DATA_SETS]
"""

import sys
from collections import Counter
from functools import partial

import numpy as np
from measure import print_table

import bbstan
from bbstan.inference.comparison.error_bars import check_error_bars

REGRESSION = """data { int N; vector[N] x; %s } parameters { real a; real b; %s } model { %s }"""
LINEAR = REGRESSION % ("vector[N] y;", "real<lower=0> sigma;", "y ~ normal(a + b * x, sigma);")
POISSON = REGRESSION % ("array[N] int y;", "", "y ~ poisson_log(a + b * x);")
LOGISTIC = REGRESSION % ("array[N] int y;", "", "y ~ bernoulli_logit(a + b * x);")
BINOMIAL = REGRESSION % ("array[N] int y;", "", "y ~ binomial_logit(20, a + b * x);")


def simulate_linear(rng, x, variance_slope=0.0):
    """The squared sd ratio of `b` is 1 + 2 * `variance_slope`."""
    return x + rng.normal(0, np.sqrt(1 + variance_slope * (x**2 - 1)))


def simulate_heavy_tails(rng, x):
    """With a kurtosis of 5.5, the squared sd ratio of `sigma` is (5.5 - 1) / 2."""
    return x + rng.standard_t(6.4, len(x))


def simulate_counts(rng, x, dispersion=1.0):
    means = np.exp(1.5 + 0.3 * x)
    return rng.poisson(means if dispersion == 1 else rng.gamma(means / (dispersion - 1), dispersion - 1))


def simulate_trials(rng, x, trial_count=20, dispersion=1.0):
    probabilities = 1 / (1 + np.exp(-0.5 * x))
    if dispersion > 1:
        concentration = (trial_count - 1) / (dispersion - 1) - 1
        probabilities = rng.beta(concentration * probabilities, concentration * (1 - probabilities))
    return rng.binomial(trial_count, probabilities)


SCENARIOS = (
    ("right: linear", LINEAR, simulate_linear, "b", (100, 500)),
    ("right: logistic", LOGISTIC, partial(simulate_trials, trial_count=1), "b", (500,)),
    ("right: Poisson", POISSON, simulate_counts, "b", (500,)),
    ("right: binomial", BINOMIAL, simulate_trials, "b", (500,)),
    ("unequal variances", LINEAR, partial(simulate_linear, variance_slope=0.625), "b", (100, 500)),
    ("heavy tails", LINEAR, simulate_heavy_tails, "sigma", (100, 500)),
    ("overdispersed Poisson", POISSON, partial(simulate_counts, dispersion=2.25), "b", (30, 500)),
    ("overdispersed binomial", BINOMIAL, partial(simulate_trials, dispersion=2.25), "b", (30,)),
)
"""Name, program, simulator of y, the parameter whose true sd is measured, and the numbers of rows."""


def count_verdicts(code, simulate_outcome, parameter, row_count, data_set_count):
    """Return the parameter's sd over the data sets divided by its posterior sd, and each verdict's share."""
    counts, means, variances = Counter(), [], []
    for seed in range(data_set_count):
        rng = np.random.default_rng([row_count, seed])
        x = rng.normal(size=row_count)
        model = bbstan.Model(code, {"x": x, "y": simulate_outcome(rng, x)})
        fit = bbstan.jackknife(model, seed, unit="row" if code == BINOMIAL else None)
        counts[check_error_bars(fit, None).diagnostic.code] += 1
        means.append(fit.stan_variable(parameter).mean())
        variances.append(fit.stan_variable(parameter).var())
    shares = [counts[f"error_bars.{verdict}"] / data_set_count for verdict in ("adequate", "overconfident")]
    return [
        f"{np.std(means, ddof=1) / np.sqrt(np.mean(variances)):.2f}",
        *(f"{share:.0%}" for share in (*shares, 1 - sum(shares))),
    ]


def print_verdict_rates(data_set_count):
    rows = [
        [name, row_count, *count_verdicts(code, simulate_outcome, parameter, row_count, data_set_count)]
        for name, code, simulate_outcome, parameter, row_counts in SCENARIOS
        for row_count in row_counts
    ]
    print_table(["Scenario", "Rows", "True sd ratio", "adequate", "overconfident", "inconclusive"], rows)


if __name__ == "__main__":
    print_verdict_rates(int(sys.argv[1]) if sys.argv[1:] else 400)
