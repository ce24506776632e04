"""The peer of modes.py: blackjax's adaptive tempered SMC with HMC moves, on the same posteriors written in JAX.

It runs in a Python of its own, which needs blackjax and not bbstan:

    python modes_smc.py CASE_DIRECTORY SECONDS SEEDS

It tempers from the prior, with as many particles as fit in SECONDS of CPU time, and prints each run's error as JSON.
Compiling is not counted. The metric is the particles' variance, and the step size follows the acceptance rate.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr, logsumexp
from jax.scipy.stats import multivariate_normal, norm

jax.config.update("jax_enable_x64", True)

PILOT_PARTICLES, MOVES, LEAPFROG_STEPS, TARGET_ESS = 1000, 5, 8, 0.7


@dataclass
class Posterior:
    """On the unconstrained scale."""

    draw_prior: Callable
    log_prior: Callable
    log_likelihood: Callable
    columns: Callable
    """From rows of points to the columns that the case's events name."""


def make_normal_prior_posterior(means, sds, log_likelihood, columns):
    means, sds = np.asarray(means, dtype=float), np.asarray(sds, dtype=float)
    return Posterior(
        lambda rng, count: rng.normal(means, sds, (count, len(means))),
        lambda x: norm.logpdf(x, means, sds).sum(),
        log_likelihood,
        columns,
    )


def make_element_getter(name):
    return lambda x: {f"{name}[{index + 1}]": column for index, column in enumerate(x.T)}


def make_narrow_and_wide(data):
    def log_likelihood(x):
        return norm.logpdf(data["x"], jnp.where(x[0] > 0, 10 * x[0], -x[0])).sum()

    return make_normal_prior_posterior([0], 2, log_likelihood, lambda x: {"theta": x[:, 0]})


def make_labels(data):
    def log_likelihood(x):
        return logsumexp(norm.logpdf(data["y"][:, None], x), axis=1).sum()

    return make_normal_prior_posterior(data["prior_mean"], 3, log_likelihood, make_element_getter("mu"))


def make_factor_sign(data):
    size = int(data["P"])

    def log_likelihood(x):
        covariance = jnp.outer(x[:size], x[:size]) + jnp.diag(jnp.exp(2 * x[size:]))
        return multivariate_normal.logpdf(data["y"], jnp.zeros(size), covariance).sum()

    means, sds = np.repeat([data["prior_mean"], -0.5], size), np.repeat([1, 0.5], size)
    return make_normal_prior_posterior(means, sds, log_likelihood, make_element_getter("loading"))


def make_twenty_parameters(data):
    """The program has no prior, so tempering starts from a normal that covers both modes."""

    def log_ratio(x):
        z = (x[:, None] - data["location"]) / data["spread"]
        terms = (norm.logpdf(z) + log_ndtr(data["skew"] * z) - jnp.log(data["spread"])).sum(axis=0)
        shares = jnp.array([data["first_mass"], 1 - data["first_mass"]])
        return logsumexp(terms, b=shares) - norm.logpdf(x, 0, 2).sum()

    return make_normal_prior_posterior(np.zeros(int(data["D"])), 2, log_ratio, make_element_getter("x"))


def make_centred_schools(data):
    def draw_prior(rng, count):
        mu, tau = rng.normal(0, 5, (count, 1)), np.abs(5 * rng.standard_cauchy((count, 1)))
        return np.hstack([mu, np.log(tau), rng.normal(mu, tau, (count, len(data["y"])))])

    def log_prior(x):
        half_cauchy = x[1] - jnp.log1p(jnp.exp(2 * x[1]) / 25)
        return norm.logpdf(x[0], 0, 5) + half_cauchy + norm.logpdf(x[2:], x[0], jnp.exp(x[1])).sum()

    def log_likelihood(x):
        return norm.logpdf(data["y"], x[2:], data["se"]).sum()

    return Posterior(draw_prior, log_prior, log_likelihood, lambda x: {"tau": np.exp(x[:, 1])})


def make_galaxies(data):
    """A point holds the means, the log sds, and the logs of three gamma variables that give the shares."""

    def draw_prior(rng, count):
        shape = (count, 3)
        return np.hstack(
            [rng.normal(20, 10, shape), rng.normal(size=shape), np.log(rng.exponential(size=shape))]
        )

    def log_prior(x):
        return (norm.logpdf(x[:3], 20, 10) + norm.logpdf(x[3:6]) + x[6:] - jnp.exp(x[6:])).sum()

    def log_likelihood(x):
        terms = jax.nn.log_softmax(x[6:]) + norm.logpdf(data["y"][:, None], x[:3], jnp.exp(x[3:6]))
        return logsumexp(terms, axis=1).sum()

    def compute_columns(x):
        gaps = {"first_gap": x[:, 1] - x[:, 0], "second_gap": x[:, 2] - x[:, 1]}
        return gaps | {"over_the_others": x[:, 0] - x[:, 1:3].max(axis=1)}

    return Posterior(draw_prior, log_prior, log_likelihood, compute_columns)


POSTERIORS = {
    "narrow_and_wide": make_narrow_and_wide,
    "unequal_labels": make_labels,
    "twenty_four_modes": make_labels,
    "factor_sign": make_factor_sign,
    "twenty_parameters": make_twenty_parameters,
    "centred_schools": make_centred_schools,
    "galaxies": make_galaxies,
}


def make_sampler(posterior):
    """Return a function from a particle count and a seed to the final particles, their weights and the CPU time."""

    def build_algorithm(step_size, variances):
        tuning = {
            "step_size": step_size,
            "inverse_mass_matrix": variances,
            "num_integration_steps": LEAPFROG_STEPS,
        }
        return blackjax.adaptive_tempered_smc(
            posterior.log_prior,
            posterior.log_likelihood,
            blackjax.hmc.build_kernel(),
            blackjax.hmc.init,
            blackjax.smc.extend_params(tuning),
            blackjax.smc.resampling.systematic,
            TARGET_ESS,
            num_mcmc_steps=MOVES,
        )

    @jax.jit
    def advance_particles(key, state, step_size):
        state, info = build_algorithm(step_size, state.particles.var(axis=0)).step(key, state)
        return state, step_size * jnp.exp(2 * (info.update_info.acceptance_rate.mean() - 0.7))

    def run_smc(count, seed):
        start_time, step_size, key = time.process_time(), jnp.float64(0.1), jax.random.key(seed)
        particles = jnp.asarray(posterior.draw_prior(np.random.default_rng(seed), count))
        state = build_algorithm(step_size, particles.var(axis=0)).init(particles)
        while state.tempering_param < 1:
            key, subkey = jax.random.split(key)
            state, step_size = advance_particles(subkey, state, step_size)
        return np.asarray(state.particles), np.asarray(state.weights), time.process_time() - start_time

    return run_smc


def main(case, seconds, seeds):
    data = {name: np.asarray(value) for name, value in json.loads((case / "data.json").read_text()).items()}
    events, posterior = (
        json.loads((case / "expected.json").read_text())["events"],
        POSTERIORS[case.name](data),
    )
    run_smc = make_sampler(posterior)
    run_smc(PILOT_PARTICLES, 0)  # compiles
    count = max(100, int(PILOT_PARTICLES * seconds / run_smc(PILOT_PARTICLES, 0)[2]))
    run_smc(count, 0)  # compiles for this number of particles
    errors, times = [], []
    for seed in range(1, seeds + 1):
        particles, weights, cpu_seconds = run_smc(count, seed)
        columns = posterior.columns(particles)
        inside = [
            (event["low"] < columns[event["column"]]) & (columns[event["column"]] <= event["high"])
            for event in events
        ]
        errors.append(
            float(np.abs(np.array(inside) @ weights - [event["probability"] for event in events]).max())
        )
        times.append(cpu_seconds)
    print(json.dumps({"particles": count, "errors": errors, "seconds": times}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
