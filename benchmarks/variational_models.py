"""The variational benchmark's programs and simulated data."""

import numpy as np
from bootstrap_models import (
    LINEAR,
    LOGISTIC,
    Problem,
    make_growth_problem,
    make_mixture_problem,
    make_regression_problem,
)

from bbstan.studies.study import get_program_path

GROUPS = """
data { int N; int J; array[N] int group; vector[N] x; array[N] int y; }
parameters { real a; real b; real<lower=0> tau; vector[J] z; }
model {
  a ~ normal(0, 3); b ~ normal(0, 3); tau ~ normal(0, 1); z ~ std_normal();
  y ~ poisson_log(a + b * x + tau * z[group]);
}
"""
COVARIANCE = """
data { int N; int K; array[N] vector[K] y; }
parameters { vector[K] mu; vector<lower=0>[K] sds; cholesky_factor_corr[K] L; }
model {
  mu ~ normal(0, 100); sds ~ lognormal(0, 3); L ~ lkj_corr_cholesky(2);
  y ~ multi_normal_cholesky(mu, diag_pre_multiply(sds, L));
}
"""


def make_tutorial_problem(scale):
    y = scale * np.random.default_rng(30).normal(size=30)
    code = get_program_path("constrained_mean").read_text(encoding="utf-8")
    return Problem(f"the tutorial's, scale {scale:,}", code, {"N": 30, "y": y})


def make_badly_scaled_problem():
    """An age, a weekly income and a rate, none of them centred."""
    rng = np.random.default_rng(1)
    x = rng.normal([50, 900, 0.05], [8, 200, 0.01], (300, 3))
    y = rng.normal(x @ [0.05, 0.002, 5] + 20)
    return Problem("linear, badly scaled", LINEAR, {"N": 300, "K": 3, "X": x, "y": y})


def make_correlated_logistic_problem():
    rng = np.random.default_rng(2)
    x = 0.7 * rng.normal(size=(1000, 49)) + 0.7 * rng.normal(size=(1000, 1))
    y = (x @ rng.normal(0, 0.2, 49) > rng.logistic(size=1000)).astype(int)
    return Problem("logistic, correlated", LOGISTIC, {"N": 1000, "K": 49, "X": x, "y": y})


def make_groups_problem():
    rng = np.random.default_rng(3)
    group, x = np.repeat(np.arange(20), 8), rng.normal(size=160)
    y = rng.poisson(np.exp(0.5 + 0.4 * x + rng.normal(0, 0.5, 20)[group]))
    return Problem("Poisson, 20 groups", GROUPS, {"N": 160, "J": 20, "group": group + 1, "x": x, "y": y})


def make_covariance_problem():
    rng = np.random.default_rng(4)
    y = (rng.normal(size=(100, 4)) + rng.normal(size=(100, 1))) * [0.1, 1, 3, 30]
    return Problem("covariance, badly scaled", COVARIANCE, {"N": 100, "K": 4, "y": y})


def list_problems(quick=False):
    small = [
        make_regression_problem("linear", 200, 4),
        make_badly_scaled_problem(),
        make_regression_problem("logistic", 500, 5),
    ]
    if quick:
        return small
    return [
        make_tutorial_problem(1),
        make_tutorial_problem(1000),
        *small,
        make_correlated_logistic_problem(),
        make_regression_problem("linear", 5000, 10),
        make_mixture_problem(200),
        make_growth_problem(100),
        make_groups_problem(),
        make_covariance_problem(),
    ]
