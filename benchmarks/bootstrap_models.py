"""The bootstrap benchmark's programs and simulated data."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linprog, nnls

LINEAR = """
data { int N; int K; matrix[N, K] X; vector[N] y; }
parameters { real a; vector[K] b; real<lower=0> sigma; }
model { b ~ normal(0, 5); sigma ~ exponential(1); y ~ normal(a + X * b, sigma); }
"""
LOGISTIC = """
data { int N; int K; matrix[N, K] X; array[N] int<lower=0, upper=1> y; }
parameters { real a; vector[K] b; }
model { a ~ normal(0, 5); b ~ normal(0, 2); y ~ bernoulli_logit_glm(X, a, b); }
"""
MIXTURE = """
data { int N; vector[N] y; }
parameters { ordered[2] mu; vector<lower=0>[2] sigma; real<lower=0, upper=1> share; }
model {
  mu ~ normal(0, 3); sigma ~ lognormal(0, 1); share ~ beta(2, 2);
  for (n in 1:N) target += log_mix(share, normal_lpdf(y[n] | mu[1], sigma[1]), normal_lpdf(y[n] | mu[2], sigma[2]));
}
"""
GROWTH = """
data { int N; vector[N] t; vector[N] y; }
parameters { real top; real<lower=0> rise; real<lower=0> rate; real<lower=0> sigma; }
model {
  top ~ normal(0, 10); rise ~ normal(0, 10); rate ~ lognormal(0, 1); sigma ~ exponential(1);
  for (n in 1:N) y[n] ~ normal(top - rise * exp(-rate * t[n]), sigma);
}
"""


@dataclass(frozen=True)
class Problem:
    name: str
    code: str
    data: dict

    def resample_data(self, rng):
        indices = rng.integers(self.data["N"], size=self.data["N"])
        return {name: value[indices] if np.ndim(value) else value for name, value in self.data.items()}


def make_regression_problem(kind, row_count, column_count):
    rng = np.random.default_rng(row_count + column_count)
    x = rng.normal(size=(row_count, column_count))
    predictor = 0.3 + x @ rng.normal(size=column_count) / np.sqrt(column_count)
    y = (
        predictor + rng.normal(size=row_count)
        if kind == "linear"
        else (predictor > rng.logistic(size=row_count)).astype(int)
    )
    code = LINEAR if kind == "linear" else LOGISTIC
    return Problem(
        f"{kind}, N = {row_count:,}, K = {column_count}",
        code,
        {"N": row_count, "K": column_count, "X": x, "y": y},
    )


def make_mixture_problem(row_count):
    rng = np.random.default_rng(row_count)
    y = rng.normal(np.where(rng.random(row_count) < 0.35, -2, 2), 0.9)
    return Problem(f"mixture, N = {row_count:,}", MIXTURE, {"N": row_count, "y": y})


def make_growth_problem(row_count):
    rng = np.random.default_rng(row_count)
    t = rng.uniform(0, 8, row_count)
    return Problem(
        f"nonlinear, N = {row_count:,}",
        GROWTH,
        {"N": row_count, "t": t, "y": rng.normal(3 - 2 * np.exp(-0.6 * t), 0.2)},
    )


def make_problems(quick=False):
    small = [
        make_regression_problem("linear", 50, 1),
        make_regression_problem("logistic", 500, 5),
        make_mixture_problem(200),
        make_growth_problem(100),
    ]
    if quick:
        return small
    large = [
        make_regression_problem("linear", 2000, 10),
        make_regression_problem("linear", 30_000, 10),
        make_regression_problem("logistic", 3000, 10),
    ]
    return [
        *small,
        *large,
        make_regression_problem("logistic", 30_000, 20),
        make_mixture_problem(3000),
        make_growth_problem(5000),
    ]


def _solve_non_negative(x, y, sqrt_weights):
    return nnls(x * sqrt_weights[:, None], y * sqrt_weights, maxiter=10**5)[0]


def _solve_on_simplex(x, y, sqrt_weights):
    residuals = (x - y[:, None]) * sqrt_weights[:, None]
    unscaled = nnls(np.vstack([residuals, np.ones(x.shape[1])]), np.append(0 * y, 1), maxiter=10**5)[0]
    return unscaled / unscaled.sum()


def _solve_median(x, y, sqrt_weights):
    dual = linprog(
        -y, A_eq=x.T, b_eq=np.zeros(x.shape[1]), bounds=np.column_stack([-(sqrt_weights**2), sqrt_weights**2])
    )
    return -dual.eqlin.marginals


def iter_nonsmooth_problems(quick=False):
    """Yield (problem, solver) for optima on bounds or at nondifferentiable points. Solvers take sqrt(weights)."""
    kinds = {
        "non-negative": ("vector<lower=0>", "normal", _solve_non_negative),
        "simplex": ("simplex", "normal", _solve_on_simplex),
        "median": ("vector", "double_exponential", _solve_median),
    }
    sizes = [("non-negative", 100, 3), ("non-negative", 200, 20), ("simplex", 200, 20), ("median", 200, 5)]
    if not quick:
        sizes += [("non-negative", 400, 200), ("simplex", 400, 200)]
    for kind, row_count, column_count in sizes:
        declaration, density, solve = kinds[kind]
        rng = np.random.default_rng(row_count + column_count)
        x, b = (
            rng.normal(size=(row_count, column_count)),
            rng.random(column_count) * (np.arange(column_count) % 3 == 0),
        )
        code = f"""data {{ int N; int K; matrix[N, K] X; vector[N] y; }}
                   parameters {{ {declaration}[K] b; real<lower=0> sigma; }} model {{ y ~ {density}(X * b, sigma); }}"""
        data = {
            "N": row_count,
            "K": column_count,
            "X": x,
            "y": x @ b / b.sum() + rng.normal(0, 0.3, row_count),
        }
        yield Problem(f"{kind}, N = {row_count}, K = {column_count}", code, data), solve
