"""The programs and simulated data of the cells `family/design/units/prior` that coverage.py measures."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, ndtr

UNIT_COUNTS, UNIT_SIZE, DESIGNS = (5, 10, 20, 100), 6, ("balanced", "skewed", "treated")
PRIOR_SDS = {"weak": 10.0, "strong": 0.2}
SLOPE, WEIBULL_SHAPE, CENSORING_TIME = 0.5, 1.5, 4.0
ITEM_SD, SLOPE_SD, MAX_ITEMS, BASIS_SIZE = 0.7, 0.4, 12, 10
DEFAULT_SEED = 3
"""The calibration's rules were chosen on seeds 0 to 2."""

TEMPLATE = """
data {{ int N; real prior_sd; vector[N] x; {} }}
parameters {{ real a; real b; {} }}
model {{ a ~ normal(0, 10); b ~ normal(0, prior_sd); {} }}
generated quantities {{ real ratio = exp(b); {} }}
"""
LINEAR = ("vector[N] y;", "real<lower=0> sigma;", "y ~ normal(a + b * x, sigma);")
PROGRAM_PARTS = {
    "rows": LINEAR,
    "linear": LINEAR,
    "logistic": ("array[N] int y;", "", "y ~ bernoulli_logit(a + b * x);"),
    "poisson": ("array[N] int y;", "", "y ~ poisson_log(a + b * x);"),
    "survival": (
        "vector[N] y; array[N] int event;",
        "real<lower=0> shape;",
        """shape ~ normal(0, 10);
        for (n in 1:N) {
          if (event[n]) target += weibull_lpdf(y[n] | shape, exp(a + b * x[n]));
          else target += weibull_lccdf(y[n] | shape, exp(a + b * x[n]));
        }""",
    ),
    "multilevel": (
        "int J; array[N] int group; vector[N] y;",
        "real<lower=0> tau; real<lower=0> sigma; vector[J] u;",
        "tau ~ normal(0, 10); sigma ~ normal(0, 10); u ~ normal(a, tau); y ~ normal(u[group] + b * x, sigma);",
    ),
}
CROSSED_DATA = "int S; int I; array[N] int subject; array[N] int item;"
CROSSED_PARAMETERS = "real<lower=0> tau; real<lower=0> omega; vector[S] u; vector[I] v;"
CROSSED_PRIORS = "tau ~ normal(0, 3); omega ~ normal(0, 3); u ~ normal(0, tau); v ~ normal(0, omega);"
MULTIWAY_PARTS = {
    "two-way": LINEAR,
    "crossed": (
        f"{CROSSED_DATA} vector[N] y;",
        f"real<lower=0> sigma; {CROSSED_PARAMETERS}",
        f"{CROSSED_PRIORS} y ~ normal(a + b * x + u[subject] + v[item], sigma);",
    ),
    "crossed-logistic": (
        f"{CROSSED_DATA} array[N] int y;",
        CROSSED_PARAMETERS,
        f"{CROSSED_PRIORS} y ~ bernoulli_logit(a + b * x + u[subject] + v[item]);",
    ),
    "spline": (
        "int K; matrix[N, K] basis; vector[N] y;",
        "real<lower=0> sigma; real<lower=0> tau; vector[K] z;",
        "tau ~ normal(0, 3); z ~ std_normal(); y ~ normal(a + b * x + basis * (tau * z), sigma);",
    ),
    "spatial": (
        "int J; int E; array[N] int area; array[E] int left; array[E] int right; vector[N] y;",
        "real<lower=0> sigma; real<lower=0> tau; sum_to_zero_vector[J] z;",
        """tau ~ normal(0, 3); target += -dot_self(z[left] - z[right]) / 2;
        y ~ normal(a + b * x + tau * z[area], sigma);""",
    ),
}
CURVE_OUTPUTS = {
    "spline": "real curve = a + basis[1] * (tau * z);",
    "spatial": "real curve = a + tau * z[1];",
}
PROGRAMS = {
    family: TEMPLATE.format(*parts, CURVE_OUTPUTS.get(family, ""))
    for family, parts in (PROGRAM_PARTS | MULTIWAY_PARTS).items()
}


@dataclass(frozen=True)
class Simulation:
    data: dict
    truth: dict
    cluster: object = None

    @property
    def units(self):
        return np.arange(self.data["N"]) if self.cluster is None else self.cluster


def simulate_covariate(design, unit_count, rng):
    """Return one value for each unit: normal, lognormal, or an indicator of about 15% of the units."""
    if design == "treated":
        return 1.0 * (np.arange(unit_count) < max(2, round(0.15 * unit_count), 3 * (unit_count > 5)))
    return rng.lognormal(0, 0.75, unit_count) - 1.3 if design == "skewed" else rng.normal(size=unit_count)


def simulate_units(family, design, unit_count, rng):
    """Simulate independent units. The rows of a unit share the covariate and an effect."""
    sizes = rng.integers(2, 2 * UNIT_SIZE, unit_count) if design == "skewed" else UNIT_SIZE
    unit = np.repeat(np.arange(unit_count), 1 if family == "rows" else sizes)
    x, effects = simulate_covariate(design, unit_count, rng)[unit], rng.normal(size=unit_count)[unit]
    noise, data, truth = (
        rng.normal(size=len(unit)),
        {"N": len(unit), "x": x},
        {"b": SLOPE, "ratio": np.exp(SLOPE)},
    )
    # A Gaussian copula correlates a unit's rows and leaves their marginal distributions unchanged.
    uniform = ndtr(0.5 * effects + np.sqrt(0.75) * noise)
    if family == "rows":
        return Simulation(data | {"y": 1 + SLOPE * x + np.sqrt(0.5 + np.abs(x)) * noise}, truth)
    if family == "multilevel":
        data |= {"J": unit_count, "group": unit + 1, "y": 1 + SLOPE * x + effects + noise}
        return Simulation(data, truth | {"tau": 1, "sigma": 1})
    if family == "logistic":
        data["y"] = 1 * (uniform < expit(SLOPE * x))
    elif family == "poisson":
        data["y"] = rng.poisson(np.exp(1 + SLOPE * x) * rng.gamma(5, 1 / 5, unit_count)[unit])
    elif family == "survival":
        times = np.exp(1 + SLOPE * x) * (-np.log(uniform)) ** (1 / WEIBULL_SHAPE)
        data |= {"y": np.minimum(times, CENSORING_TIME), "event": 1 * (times < CENSORING_TIME)}
        truth["shape"] = WEIBULL_SHAPE
    else:
        data["y"], truth["sigma"] = 1 + SLOPE * x + effects + noise, np.sqrt(2)
    return Simulation(data, truth, unit)


def simulate_crossed(family, design, subject_count, rng):
    """Simulate subjects and items. In the linear families, both have random slopes that the program omits.

    The covariate varies within both if the design is balanced, belongs to the subject if it is treated, and has a part
    from each if it is skewed. A skewed design also lacks many cells, and its levels differ in size.
    """
    item_count = min(subject_count + 2, MAX_ITEMS)
    subject, item = np.divmod(np.arange(subject_count * item_count), item_count)
    x, is_kept = simulate_covariate(design, subject_count, rng)[subject], np.full(len(item), True)
    if design == "balanced":
        x = (subject + item) % 2 * 2.0 - 1
    elif design == "skewed":
        x += rng.normal(size=item_count)[item] / 2 + rng.normal(size=len(item)) / 2
        is_kept = rng.random(len(item)) < rng.uniform(0.4, 1, subject_count)[subject]
    subject, item, x = subject[is_kept], item[is_kept], x[is_kept]
    effects = (
        rng.normal(size=(2, subject_count))[:, subject] + ITEM_SD * rng.normal(size=(2, item_count))[:, item]
    )
    data = {"N": len(x), "x": x}
    truth = {"a": 1, "b": SLOPE, "ratio": np.exp(SLOPE)}
    mean = 1 + SLOPE * x + effects[0]
    y = mean + SLOPE_SD * effects[1] * x + rng.normal(size=len(x))
    if family == "two-way":
        return Simulation(data | {"y": y}, truth, [subject, item])
    data |= {"S": subject_count, "I": item_count, "subject": subject + 1, "item": item + 1}
    # The omitted slopes enlarge the scales, by an amount that is simple only in the balanced design.
    if family == "crossed-logistic" or design == "balanced":
        truth |= {"tau": 1, "omega": ITEM_SD}
    if family == "crossed-logistic":
        y = 1 * (rng.random(len(x)) < expit(mean))
    elif design == "balanced":
        truth["sigma"] = np.sqrt(1 + SLOPE_SD**2 * (1 + ITEM_SD**2))
    return Simulation(data | {"y": y}, truth)


def simulate_smooth(family, design, row_count, rng):
    """Simulate a random curve, or a field on a square lattice, under errors whose variance grows with |x|.

    `curve` is the value at one random location.
    """
    x = simulate_covariate(design, row_count, rng)
    if family == "spline":
        distances = rng.random((row_count, 1)) - np.linspace(0, 1, BASIS_SIZE)
        basis = np.exp(-np.square(distances * BASIS_SIZE) / 2)
        field, data = basis @ rng.normal(size=BASIS_SIZE), {"K": BASIS_SIZE, "basis": basis}
    else:
        side = round(np.sqrt(row_count / 3))
        grid = rng.permutation(side**2).reshape(side, side)
        left, right = np.hstack([[lattice[:-1].ravel(), lattice[1:].ravel()] for lattice in (grid, grid.T)])
        differences, area = np.eye(side**2)[left] - np.eye(side**2)[right], np.arange(row_count) % side**2
        field = (np.linalg.pinv(differences) @ rng.normal(size=len(left)))[area]
        data = {"J": side**2, "E": len(left), "area": area + 1, "left": left + 1, "right": right + 1}
    y = 1 + SLOPE * x + field + np.sqrt(0.1 + np.abs(x) / 2) * rng.normal(size=row_count)
    truth = {"a": 1, "b": SLOPE, "curve": 1 + field[0], "tau": 1}
    return Simulation(data | {"N": row_count, "x": x, "y": y}, truth)


def simulate_cell(cell, rng):
    family, design, unit_count, prior = cell.split("/")
    simulate = simulate_smooth if family in CURVE_OUTPUTS else simulate_crossed
    simulation = (simulate_units if family in PROGRAM_PARTS else simulate)(
        family, design, int(unit_count), rng
    )
    simulation.data["prior_sd"] = PRIOR_SDS[prior]
    return simulation


def simulate_repeat(cell, repeat, seed=DEFAULT_SEED):
    return simulate_cell(cell, np.random.default_rng([seed, *cell.encode(), repeat]))
