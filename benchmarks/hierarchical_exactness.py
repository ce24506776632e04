"""Evidence that `sample` is exact on hierarchies, and how its time grows with the groups.

python benchmarks/hierarchical_exactness.py quadrature|modes|calibration|scaling [--flow]
python benchmarks/hierarchical_exactness.py reference PATH/TO/posteriordb [--flow]

`--flow` disables the transport sampler and NUTS, so that the flow sampler runs.
"""

import argparse
import resource
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
from arviz_stats.base import array_stats
from measure import print_table
from scipy import special, stats

import bbstan
from bbstan.inference.nuts import run, selection

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from hierarchies import (
    CROSSED,
    LOG_TAUS,
    build_binary_groups,
    build_funnel,
    build_two_mode_variance,
    simulate_crossed,
)

REPLICATES, CALIBRATION_DRAWS, BIN_COUNT = 200, 400, 10
MODE_REPLICATES = 200
VARIANCE_PRIORS = ((0.001, 0.001), (1, 0.01), (0.5, 0.0005), (1, 5e-5), (2, 1))
PROBABILITIES = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)
GROUPS = """
data {{ int N; int J; array[N] int g; vector[N] x; {outcome} }}
parameters {{ real mu; real b; real<lower=0> tau; {residual} vector[J] a; }}
model {{ mu ~ normal(0, 1); b ~ normal(0, 1); tau ~ normal(0, 1); a ~ normal(mu, tau); {likelihood} }}"""
GAUSSIAN = GROUPS.format(
    outcome="vector[N] y;",
    residual="real<lower=0> sigma;",
    likelihood="sigma ~ lognormal(0, 0.5); y ~ normal(a[g] + b * x, sigma);",
)
LOGISTIC = GROUPS.format(
    outcome="array[N] int y;", residual="", likelihood="y ~ bernoulli_logit(a[g] + b * x);"
)


def simulate_groups(code, group_count, rng, tau=None):
    """Draw the parameters from the prior, unless `tau` is given. Groups have between 0 and about 10 rows."""
    truth = {"mu": rng.normal(), "b": rng.normal(), "tau": tau or abs(rng.normal())}
    effects = truth["mu"] + truth["tau"] * rng.normal(size=group_count)
    g, x = rng.integers(group_count, size=4 * group_count), rng.normal(size=4 * group_count)
    predictors = effects[g] + truth["b"] * x
    if code is GAUSSIAN:
        truth["sigma"] = rng.lognormal(0, 0.5)
        y = rng.normal(predictors, truth["sigma"])
    else:
        y = rng.binomial(1, special.expit(predictors))
    return {"J": group_count, "g": g + 1, "x": x, "y": y}, truth | {"a[1]": effects[0]}


def simulate_crossed_prior(rng):
    truth = {"mu": 2 * rng.normal(), "tau_a": abs(rng.normal()), "tau_b": abs(rng.normal())}
    truth["sigma"] = rng.lognormal(0, 0.5)
    data, effects = simulate_crossed(50, (10, 6), rng, truth["mu"], list(truth.values())[1:])
    return data, truth | {"a[1]": effects[0]}


def report_quadrature(_arguments):
    rows = []
    for name, build in (("Gaussian", build_funnel), ("3 binary trials", build_binary_groups)):
        for group_count in (5, 20, 150):
            for form in ("centred", "noncentred"):
                model, cdf = build(form, group_count)
                fit = bbstan.sample(model, 20_000, seed=1)
                draws, masses = np.log(fit.by_chain()[..., fit.columns.index("tau")]), np.gradient(cdf)
                mean, scores = masses @ LOG_TAUS, []
                for probability in PROBABILITIES:
                    is_below = (draws < np.interp(probability, cdf, LOG_TAUS)).astype(float)
                    scores.append(abs(is_below.mean() - probability) / array_stats.mcse(is_below))
                moments = (draws.mean(), mean, draws.std(), np.sqrt(masses @ (LOG_TAUS - mean) ** 2))
                cells = [*(f"{value:.3f}" for value in moments), f"{max(scores):.1f}"]
                rows.append(
                    [name, str(group_count), form, fit.sampler, *cells, "no" if fit.problems else "yes"]
                )
    header = ["Outcome", "Groups", "Form", "Sampler", "Mean of log tau", "Exact", "sd", "Exact"]
    print_table([*header, "Largest quantile error, in MCSEs", "Passes"], rows)


def report_reference(arguments):
    from sampling import compute_max_error, iter_reference_posteriors

    rows = []
    for name, (text, data, file) in iter_reference_posteriors(arguments.posteriordb):
        if name.startswith(("eight_schools", "gp_pois_regr-gp_pois")):
            fit = bbstan.sample(bbstan.Model(text, data), 20_000, seed=1)
            rows.append([name, fit.sampler, f"{compute_max_error(fit, file):.1f}"])
    print_table(["Posterior", "Sampler", "Largest error in a mean or variance, in MCSEs"], rows)


def report_calibration(_arguments):
    """Simulation-based calibration (Talts et al., 2018): the truth's rank among the draws is uniform."""
    simulators = {
        "Gaussian, 12 groups": (GAUSSIAN, lambda rng: simulate_groups(GAUSSIAN, 12, rng)),
        "logistic, 12 groups": (LOGISTIC, lambda rng: simulate_groups(LOGISTIC, 12, rng)),
        "crossed, 10 by 6": (CROSSED, simulate_crossed_prior),
    }
    rows = []
    for name, (code, simulate) in simulators.items():
        rng, ranks, samplers = np.random.default_rng(1), [], Counter()
        for seed in range(REPLICATES):
            data, truth = simulate(rng)
            fit = bbstan.sample(bbstan.Model(code, data), CALIBRATION_DRAWS, seed)
            draws = fit.values[:, [fit.columns.index(column) for column in truth]]
            ranks.append((draws < list(truth.values())).mean(axis=0))
            samplers[fit.sampler] += 1
        counts = [np.histogram(column, BIN_COUNT, (0, 1))[0] for column in np.transpose(ranks)]
        p_values = ", ".join(
            f"{key} {stats.chisquare(row).pvalue:.2f}" for key, row in zip(truth, counts, strict=True)
        )
        coverage = np.mean(np.abs(np.subtract(ranks, 0.5)) < 0.45)
        rows.append(
            [
                name,
                ", ".join(f"{key} {count}" for key, count in samplers.items()),
                p_values,
                f"{coverage:.1%}",
            ]
        )
    print_table(["Model", "Samplers", "p-values of uniform ranks", "90% intervals cover"], rows)


def report_scaling(arguments):
    rng = np.random.default_rng(1)
    cases = {
        f"{name}-{count}": (
            code,
            lambda code=code, count=count: simulate_groups(code, count, rng, 1.0)[0],
            count,
        )
        for name, code, counts in (
            ("gaussian", GAUSSIAN, (1000, 10_000, 100_000)),
            ("logistic", LOGISTIC, (1000, 10_000)),
        )
        for count in counts
    } | {
        f"crossed-{first}x{second}": (
            CROSSED,
            lambda counts=(first, second): simulate_crossed(10 * counts[0], counts, rng)[0],
            first + second,
        )
        for first, second in ((200, 100), (2000, 1000))
    }
    for name in arguments.only or cases:
        code, simulate, count = cases[name]
        data, start_time = simulate(), time.process_time()
        fit = bbstan.sample(bbstan.Model(code, data), 1000, seed=1)
        seconds, peak = time.process_time() - start_time, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        ess = array_stats.ess(np.moveaxis(fit.by_chain()[..., :20], -1, 0)).min()
        print(f"{name}: {fit.sampler}, {seconds:.1f} s, {1e3 * seconds / count:.2f} ms a group, ", end="")
        print(f"ESS {ess:.0f} in the first 20 columns, peak {peak / 1024:.0f} MB so far", flush=True)


def report_modes(_arguments):
    """Hold one-way models under inverse gamma priors to quadrature, by Kolmogorov's distance in log tau."""
    rng, rows = np.random.default_rng(1), []
    for index in range(MODE_REPLICATES):
        form, prior = ("centred", "noncentred")[index % 2], VARIANCE_PRIORS[index % len(VARIANCE_PRIORS)]
        scale, spread = 10 ** rng.uniform(-1, 3), rng.uniform(0.5, 3)
        model, cdf = build_two_mode_variance(form, rng.choice([8, 20, 50, 150]), scale, spread, prior, index)
        fit = bbstan.sample(model, seed=index)
        log_taus = np.sort(np.log(fit.stan_variable("tau") / scale))
        distance = np.abs(np.searchsorted(log_taus, LOG_TAUS) / len(fit) - cdf).max()
        rows.append([fit.mode_visits is not None, not fit.problems, distance])
    has_modes, passes, distances = np.transpose(rows)
    print(f"{passes.sum():.0f} of {len(rows)} pass, and {has_modes.sum():.0f} report several modes.")
    print(f"The largest distances among those that pass: {np.sort(distances[passes > 0])[-3:].round(3)}")


def main():
    reports = {
        "quadrature": report_quadrature,
        "modes": report_modes,
        "reference": report_reference,
        "calibration": report_calibration,
        "scaling": report_scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", choices=reports)
    parser.add_argument("posteriordb", nargs="?")
    parser.add_argument("--only", nargs="*")
    parser.add_argument("--flow", action="store_true")
    arguments = parser.parse_args()
    if arguments.flow:
        run.try_transport_sampler = lambda *_: selection.TransportAttempt()
        selection.try_nuts_from_pilot = lambda *_: None
    reports[arguments.report](arguments)


if __name__ == "__main__":
    main()
