"""The CPU time of 50 bags, including setup, as a fraction of 50 runs of Stan's default NUTS on the same engine.

    python benchmarks/bagging.py [NAME ...]

A default run has four chains, each with 1,000 warmup iterations and 1,000 draws. The mean of two runs is scaled to 50.
"""

import sys
import time

import numpy as np
import stanli
from measure import print_table

import bbstan

REGRESSION = """
data { int N; int K; matrix[N, K] X; %s y; }
parameters { real a; vector[K] b; %s }
model { a ~ normal(0, 5); b ~ normal(0, 5); %s }
"""
GROUPS = """
data { int N; int J; array[N] int g; vector[N] x; %s y; }
parameters { real a; real b; real<lower=0> tau; vector[J] z; %s }
model { a ~ normal(0, 5); b ~ normal(0, 5); tau ~ normal(0, 2); z ~ std_normal(); %s }
"""
CROSSED = """
data { int N; int I; int J; array[N] int i; array[N] int j; array[N] int y; }
parameters { real a; real<lower=0> s; real<lower=0> t; vector[I] u; vector[J] v; }
model {
  a ~ normal(0, 5); s ~ normal(0, 2); t ~ normal(0, 2); u ~ std_normal(); v ~ std_normal();
  y ~ bernoulli_logit(a + s * u[i] + t * v[j]);
}
"""
SPLINE = """
data { int N; int K; matrix[N, K] B; vector[N] y; }
parameters { real a; real<lower=0> tau; real<lower=0> sigma; vector[K] z; }
model {
  a ~ normal(0, 5); tau ~ normal(0, 2); sigma ~ normal(0, 2); z ~ std_normal();
  y ~ normal(a + B * (tau * z), sigma);
}
"""
SIGMA = "real<lower=0> sigma;"


def iter_models():
    rng = np.random.default_rng(1)

    def draw_bernoulli(log_odds):
        return (rng.logistic(size=len(log_odds)) < log_odds).astype(int)

    x = rng.normal(size=(100, 1))
    code = REGRESSION % ("vector[N]", SIGMA, "y ~ normal(a + X * b, sigma);")
    yield "linear, 100 rows", code, {"N": 100, "K": 1, "X": x, "y": x[:, 0] + rng.normal(size=100)}

    x = rng.normal(size=(500, 3))
    code = REGRESSION % ("array[N] int", "", "y ~ poisson_log(a + X * b);")
    y = rng.poisson(np.exp(2 + 0.3 * x.sum(axis=1)) * rng.gamma(2, 0.5, 500))
    yield "overdispersed Poisson, 500 rows", code, {"N": 500, "K": 3, "X": x, "y": y}

    x = rng.normal(size=(3000, 10))
    code = REGRESSION % ("array[N] int", "", "y ~ bernoulli_logit_glm(X, a, b);")
    yield "logistic, 3,000 rows", code, {"N": 3000, "K": 10, "X": x, "y": draw_bernoulli(0.3 * x.sum(axis=1))}

    groups, x = np.arange(600) % 100, rng.normal(size=600)
    common_data, means = {"N": 600, "J": 100, "g": groups + 1, "x": x}, rng.normal(size=100)[groups] + 0.5 * x
    code = GROUPS % ("vector[N]", SIGMA, "y ~ normal(a + b * x + tau * z[g], sigma);")
    yield "normal, 100 groups", code, common_data | {"y": means + rng.normal(size=600)}
    code = GROUPS % ("array[N] int", "", "y ~ bernoulli_logit(a + b * x + tau * z[g]);")
    yield "logistic, 100 groups", code, common_data | {"y": draw_bernoulli(means)}

    # With fewer rows for each level, the weights bias the scales and `bagged` refuses.
    i, j = np.divmod(np.arange(800) % 100, 10)
    y = draw_bernoulli(rng.normal(size=10)[i] + rng.normal(size=10)[j])
    yield "crossed, 10 by 10", CROSSED, {"N": 800, "I": 10, "J": 10, "i": i + 1, "j": j + 1, "y": y}

    x = rng.uniform(size=200)
    basis = np.exp(-(((x[:, None] - np.linspace(0, 1, 12)) * 11) ** 2) / 2)
    yield (
        "spline, 200 rows",
        SPLINE,
        {"N": 200, "K": 12, "B": basis, "y": np.sin(8 * x) + rng.normal(0, 0.5, 200)},
    )


def measure_cpu_seconds(function, *arguments):
    start_time = time.process_time()
    result = function(*arguments)
    return time.process_time() - start_time, result


def run_default_nuts(code, data, seed):
    return stanli.Model(stan_code=code, data=data).sample(chains=4, seed=seed, refresh=0)


def run_bagged(code, data):
    return bbstan.bagged(bbstan.Model(code, data), seed=1)


def main(only=(), quick=False):
    # Exclude the import time and the engine's start-up time from the measurements.
    warmup_code = "data { vector[3] y; } parameters { real mu; } model { y ~ normal(mu, 1); }"
    bbstan.bagged(bbstan.Model(warmup_code, {"y": [1, 2, 4]}), bags=2)
    rows = []
    for name, code, data in iter_models():
        if (only and not any(pattern in name for pattern in only)) or (quick and data["N"] > 500):
            continue
        nuts_seconds = np.mean(
            [measure_cpu_seconds(run_default_nuts, code, data, seed)[0] for seed in (1, 2)]
        )
        bagged_seconds, fit = measure_cpu_seconds(run_bagged, code, data)
        counts = [fit.diagnostics["retried"], fit.diagnostics["unconverged"]]
        rows.append(
            [
                name,
                f"{nuts_seconds:.2f}",
                f"{bagged_seconds:.2f}",
                f"{bagged_seconds / (50 * nuts_seconds):.3f}",
                *counts,
            ]
        )
    print_table(
        ["Model", "One default run, s", "50 bags, s", "Share of 50 runs", "Retried", "Unconverged"], rows
    )


if __name__ == "__main__":
    main(sys.argv[1:])
