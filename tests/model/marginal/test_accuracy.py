"""Every draw's population parameters, against marginal likelihoods that are implemented independently here."""

import numpy as np
import pytest
from known_cases import load_case_model, read_case_json
from scipy import optimize, special, stats

import bbstan

DOCUMENTED_TOLERANCE = 0.02
"""In standard errors."""


def draw_weights(draws, groups):
    return groups * np.random.default_rng(5).dirichlet(np.ones(groups), draws)


def assert_optima_match(model, columns, compute_log_likelihoods, draws=8, bounds=None):
    """`compute_log_likelihoods` maps the values of `columns` to each group's log likelihood. The prior has weight 0."""
    groups = len(compute_log_likelihoods(np.ones(len(columns))))
    weights = draw_weights(draws, groups)
    fit = bbstan.bootstrap(model, weights=weights, prior_weight=0, seed=1)
    estimates = fit.to_pandas()[columns].to_numpy()
    scale = (
        bbstan.laplace(model, 500, seed=1).to_pandas()[columns].quantile([0.16, 0.84]).diff().to_numpy()[1]
        / 2
    )
    exact = [
        optimize.minimize(
            lambda steps, w=w: -w @ compute_log_likelihoods(steps * scale),
            point / scale + 0.1,
            method="L-BFGS-B",
            bounds=bounds or [(None, None)] + [(1e-6, None)] * (len(columns) - 1),
            jac="3-point",
            tol=1e-13,
        ).x
        for w, point in zip(weights, estimates, strict=True)
    ]
    assert fit.diagnostics["inexact"] == 0
    assert np.abs(estimates / scale - exact).max() < DOCUMENTED_TOLERANCE
    return fit


META = """
data {{ int J; vector[J] y; vector[J] se; }}
parameters {{ real mu; real<lower=0> tau; {} }}
model {{ tau ~ normal(0, 5); {} }}
"""


@pytest.mark.parametrize(
    "parts",
    [
        ("vector[J] u;", "u ~ normal(mu, tau); y ~ normal(u, se);"),
        ("vector[J] z;", "z ~ std_normal(); y ~ normal(mu + tau * z, se);"),
        ("vector<offset=mu, multiplier=tau>[J] u;", "u ~ normal(mu, tau); y ~ normal(u, se);"),
    ],
)
@pytest.mark.parametrize("centre", [0, 1000])
def test_optima_at_and_near_zero_spread(parts, centre):
    rng = np.random.default_rng(3)
    se = rng.uniform(0.7, 1.5, 25)
    y = centre + 1.1 * se * stats.zscore(rng.normal(size=25))
    model = bbstan.Model(META.format(*parts), {"J": 25, "y": y, "se": se})
    fit = assert_optima_match(
        model, ["mu", "tau"], lambda p: stats.norm.logpdf(y, p[0], np.hypot(p[1], se)), draws=30
    )
    assert 3 < fit.on_bound.sum() < 27


def test_centred_hierarchy_reports_draws_on_the_bound():
    fit = bbstan.bootstrap(load_case_model("edges/centred_hierarchy"), 200, seed=1)
    data = read_case_json("edges/centred_hierarchy", "data")
    assert not fit.failed.any()
    assert fit.on_bound.mean() > 0.2
    assert (fit.stan_variable("tau")[fit.on_bound] < 0.02 * min(data["se"])).all()
    assert f"a bound holds {fit.on_bound.sum()} of the draws" in str(fit)
    assert "10 groups are few" in str(fit)


def test_probabilities_with_heavy_tails():
    rng = np.random.default_rng(1)
    k = rng.binomial(8, rng.beta(0.7, 1.5, 80))
    text = """
    data { int J; array[J] int k; }
    parameters { real<lower=0> a; real<lower=0> b; vector<lower=0, upper=1>[J] p; }
    model { a ~ exponential(0.1); b ~ exponential(0.1); p ~ beta(a, b); k ~ binomial(8, p); }
    """
    model = bbstan.Model(text, {"J": 80, "k": k})
    assert_optima_match(
        model, ["a", "b"], lambda p: stats.betabinom.logpmf(k, 8, *p), bounds=[(1e-3, None)] * 2
    )


def test_simplex_for_each_group():
    rng = np.random.default_rng(1)
    counts = rng.multinomial(20, rng.dirichlet([3, 4, 5], 40))
    text = """
    data { int J; array[J, 3] int counts; }
    parameters { vector<lower=0>[3] alpha; array[J] simplex[3] p; }
    model { alpha ~ exponential(0.1); for (j in 1:J) { p[j] ~ dirichlet(alpha); counts[j] ~ multinomial(p[j]); } }
    """
    model, columns = bbstan.Model(text, {"J": 40, "counts": counts}), ["alpha[1]", "alpha[2]", "alpha[3]"]
    assert_optima_match(
        model, columns, lambda p: stats.dirichlet_multinomial.logpmf(counts, p, 20), 4, [(1e-3, None)] * 3
    )


@pytest.mark.parametrize(
    ("statement", "density"),
    [("double_exponential(mu, tau)", stats.laplace), ("student_t(3, mu, tau)", stats.t(3))],
)
def test_effects_with_a_kink_or_a_second_mode(statement, density):
    rng = np.random.default_rng(2)
    y = np.append(density.rvs(size=39, random_state=rng) + rng.normal(size=39), 7)
    text = META.format("vector[J] u;", f"u ~ {statement}; y ~ normal(u, se);")
    grid = np.sinh(np.linspace(-4.5, 4.5, 1501))
    masses = density.pdf(grid) * np.gradient(grid)

    def compute_log_likelihoods(p):
        return np.log(np.exp(-0.5 * (y[:, None] - p[0] - p[1] * grid) ** 2) @ masses)

    assert_optima_match(
        bbstan.Model(text, {"J": 40, "y": y, "se": np.ones(40)}), ["mu", "tau"], compute_log_likelihoods, 4
    )


def test_nested_levels_of_unequal_size_that_are_not_gaussian():
    rng = np.random.default_rng(4)
    school = np.repeat(np.arange(25), rng.integers(1, 6, 25))
    k = rng.binomial(6, special.expit(1.2 * rng.normal(size=25)[school] + rng.normal(size=len(school))))
    text = """
    data { int S; int C; array[C] int school; array[C] int k; }
    parameters { vector[C] room; real mu; vector[S] z; real<lower=0> between; real<lower=0> within; }
    model {
        between ~ normal(0, 3); within ~ normal(0, 3);
        z ~ std_normal(); room ~ normal(mu + between * z[school], within); k ~ binomial_logit(6, room);
    }
    """
    grid = np.linspace(-6, 6, 41)
    masses = stats.norm.pdf(grid)

    def compute_log_likelihoods(p):
        probabilities = special.expit(p[0] + p[1] * grid[:, None] + p[2] * grid)
        by_count = np.log([(probabilities**n * (1 - probabilities) ** (6 - n)) @ masses for n in range(7)])
        return np.log(np.exp(np.eye(25)[school].T @ by_count[k]) @ masses)

    model = bbstan.Model(text, {"S": 25, "C": len(k), "school": school + 1, "k": k})
    assert_optima_match(model, ["mu", "between", "within"], compute_log_likelihoods, 4)


def test_truncation_normaliser_takes_its_group_weight():
    rng = np.random.default_rng(6)
    x = rng.uniform(-1, 2, 60)
    y = stats.truncnorm.rvs(-x, np.inf, x, 1, random_state=rng) + 0.3 * rng.normal(size=60)
    text = """
    data { int J; vector[J] x; vector[J] y; }
    parameters { real b; real<lower=0> tau; vector<lower=0>[J] u; }
    model {
        target += normal_lpdf(u | b * x, tau) - normal_lccdf(0 | b * x, tau);
        y ~ normal(u, 0.3);
    }
    """

    def compute_log_likelihoods(p):
        total = p[1] ** 2 + 0.09
        mean, sd = (0.09 * p[0] * x + p[1] ** 2 * y) / total, 0.3 * p[1] / np.sqrt(total)
        log_retained_mass = special.log_ndtr(mean / sd) - special.log_ndtr(p[0] * x / p[1])
        return stats.norm.logpdf(y, p[0] * x, np.sqrt(total)) + log_retained_mass

    assert_optima_match(
        bbstan.Model(text, {"J": 60, "x": x, "y": y}), ["b", "tau"], compute_log_likelihoods, 4
    )


def test_items_in_rows_and_persons_in_columns():
    rng = np.random.default_rng(7)
    is_correct = rng.random((4, 100)) < special.expit(1.5 * rng.normal(size=100))
    text = """
    data { int T; int N; array[T, N] int right; }
    parameters { real mu; real<lower=0> tau; vector[N] z; }
    model { z ~ std_normal(); for (t in 1:T) right[t] ~ bernoulli_logit(mu + tau * z); }
    """
    grid = np.linspace(-7, 7, 201)

    def compute_log_likelihoods(p):
        return np.log(
            stats.binom.pmf(is_correct.sum(axis=0)[:, None], 4, special.expit(p[0] + p[1] * grid))
            @ stats.norm.pdf(grid)
        )

    assert_optima_match(
        bbstan.Model(text, {"T": 4, "N": 100, "right": is_correct.astype(int)}),
        ["mu", "tau"],
        compute_log_likelihoods,
        4,
    )


def test_draws_under_random_weights_meet_the_tolerance():
    data = read_case_json("multilevel/positive_effects", "data")
    y, exposure = np.array(data["y"]), np.array(data["exposure"])
    fit = bbstan.bootstrap(load_case_model("multilevel/positive_effects"), 300, seed=1)
    estimates, weights = fit.to_pandas()[["shape", "rate"]].to_numpy(), fit.scheme.get_rows(0, 300)
    exact = estimates.copy()
    for _ in range(6):  # Newton's method on the negative binomial, with the priors' slope of -0.5
        shape, rate = exact[:, :1], exact[:, 1:]
        first = [
            special.digamma(y + shape) - special.digamma(shape) - np.log1p(exposure / rate),
            shape / rate - (shape + y) / (rate + exposure),
        ]
        mixed = 1 / rate - 1 / (rate + exposure)
        second = [
            [special.polygamma(1, y + shape) - special.polygamma(1, shape), mixed],
            [mixed, (shape + y) / (rate + exposure) ** 2 - shape / rate**2],
        ]
        gradients = np.einsum("pbj,bj->bp", np.array(first), weights) - 0.5
        exact -= np.linalg.solve(np.einsum("pqbj,bj->bpq", np.array(second), weights), gradients[..., None])[
            ..., 0
        ]
    assert (
        np.abs(estimates - exact) / read_case_json("multilevel/positive_effects")["scale"]
    ).max() < DOCUMENTED_TOLERANCE


@pytest.mark.parametrize("prior", ["", "level ~ normal(0, 1000);"])
def test_parameter_per_row_does_not_bias_the_scale(prior):
    level, noise = np.random.default_rng(8).normal(size=(2, 2, 50))
    before, after = 3 * level[0] + noise
    text = f"""
    data {{ int N; vector[N] before; vector[N] after; }}
    parameters {{ real change; real<lower=0> sigma; vector[N] level; }}
    model {{ {prior} before ~ normal(level, sigma); after ~ normal(level + change, sigma); }}
    """
    model = bbstan.Model(text, {"N": 50, "before": before, "after": after})
    assert_optima_match(
        model, ["change", "sigma"], lambda p: stats.norm.logpdf(after - before, p[0], np.sqrt(2) * p[1]), 3
    )


@pytest.mark.parametrize("family", ["normal(", "student_t(5, "])
@pytest.mark.parametrize(("unit", "origin"), [(1, 1000), (1e5, 3e6)])
def test_optima_are_equivariant_to_the_units_of_the_data(family, unit, origin):
    data, weights = read_case_json("multilevel/intercepts_centred", "data"), draw_weights(2, 50)
    text = f"""
    data {{ int N; int J; array[N] int g; vector[N] x; vector[N] y; }}
    parameters {{ real mu; real b; real<lower=0> tau; real<lower=0> sigma; vector[J] z; }}
    model {{ z ~ std_normal(); y ~ {family}mu + tau * z[g] + b * x, sigma); }}
    """
    original, scaled = (
        bbstan.bootstrap(bbstan.Model(text, data | {"y": y}), weights=weights, seed=1).values[:, :4]
        for y in (data["y"], origin + unit * np.array(data["y"]))
    )
    assert (scaled - [origin, 0, 0, 0]) / unit == pytest.approx(original, abs=1e-3)


def test_surrogate_optima_are_accurate_in_the_tails():
    k = np.random.default_rng(9).binomial(6, special.expit(np.random.default_rng(10).normal(0.5, 1, 40)))
    text = """
    data { int J; array[J] int k; }
    parameters { real mu; real<lower=0> tau; vector[J] z; }
    model { z ~ std_normal(); k ~ binomial_logit(6, mu + tau * z); }
    """
    fit = bbstan.bootstrap(bbstan.Model(text, {"J": 40, "k": k}), 1000, seed=1)
    estimates, totals = fit.values[:, :2], fit.scheme.get_rows(0, 1000) @ np.eye(7)[k]
    grid, counts = np.linspace(-7, 7, 101), np.arange(7)[:, None]

    def compute_gradients(points):
        probabilities = special.expit(points[:, :1] + points[:, 1:] * grid)[:, None]
        masses = probabilities**counts * (1 - probabilities) ** (6 - counts) * stats.norm.pdf(grid)
        scores = masses / masses.sum(axis=2, keepdims=True) * (counts - 6 * probabilities)
        return np.einsum("bk,bkn,pn->bp", totals, scores, [np.ones_like(grid), grid])

    hessians = (
        np.stack(
            [compute_gradients(estimates + step) - compute_gradients(estimates) for step in 1e-5 * np.eye(2)],
            axis=2,
        )
        / 1e-5
    )
    newton_steps = np.linalg.solve(hessians, compute_gradients(estimates)[..., None])[..., 0]
    assert (np.abs(newton_steps) / estimates.std(axis=0))[~fit.on_bound].max() < DOCUMENTED_TOLERANCE


def test_three_poisson_levels_with_their_own_orders_match_a_fine_grid():
    code = """
    data { int N; array[N] int y; array[N] int school; array[N] int room; }
    parameters { real a; real<lower=0> tau; vector[6] u; vector[12] v; vector[N] w; }
    model {
      tau ~ normal(0, 1); u ~ normal(0, tau); v ~ normal(0, tau); w ~ normal(0, tau);
      y ~ poisson_log(a + u[school] + v[room] + w);
    }"""
    rng, rows = np.random.default_rng(0), np.arange(36)
    y = rng.poisson(
        np.exp(0.5 + rng.normal(0, 0.7, (3, 36))[[[0], [1], [2]], [rows // 6, rows // 3, rows]].sum(0))
    )
    grid = np.linspace(-12, 12, 241)

    def compute_log_likelihoods(values):
        """Each level convolves the likelihood below it, as a function of the linear predictor, with a normal."""
        kernel = stats.norm.pdf(grid[:, None], grid, values[1]) * (grid[1] - grid[0])
        likelihoods = stats.poisson.pmf(y[:, None], np.exp(values[0] + grid))
        for child_count in (3, 2):
            likelihoods = (likelihoods @ kernel).reshape(-1, child_count, len(grid)).prod(axis=1)
        return np.log(likelihoods @ kernel[:, len(grid) // 2])

    model = bbstan.Model(code, {"y": y, "school": rows // 6 + 1, "room": rows // 3 + 1})
    assert_optima_match(
        model, ["a", "tau"], compute_log_likelihoods, draws=4, bounds=[(None, None), (1, None)]
    )


@pytest.mark.parametrize(("group_count", "sd"), [(6, 0.7), (25, 0.5)])
def test_logistic_optima_beside_zero_spread(group_count, sd):
    """The density depends on tau², so it has a saddle point or a flat maximum at and near tau = 0."""
    rng = np.random.default_rng(1)
    k = rng.binomial(8, special.expit(rng.normal(0, sd, group_count)))
    text = """
    data { int J; array[J] int k; }
    parameters { real mu; real<lower=0> tau; vector[J] z; }
    model { tau ~ normal(0, 2); z ~ std_normal(); k ~ binomial_logit(8, mu + tau * z); }
    """
    fit = bbstan.bootstrap(bbstan.Model(text, {"J": group_count, "k": k}), 300, seed=1)
    estimates, weights = fit.to_pandas()[["mu", "tau"]].to_numpy(), fit.scheme.get_rows(0, 300)
    nodes, masses = np.polynomial.hermite_e.hermegauss(60)

    def compute_loss(values, row_weights):
        chances = special.expit(values[0] + np.sqrt(values[1]) * nodes)
        likelihoods = (chances ** k[:, None] * (1 - chances) ** (8 - k[:, None])) @ masses
        return values[1] / 8 - row_weights @ np.log(likelihoods)

    # In the variance, tau = 0 is an ordinary bound.
    options = {"bounds": [(None, None), (0, None)], "jac": "3-point", "tol": 1e-14}
    expected = np.array([optimize.minimize(compute_loss, [0, 0.3], (row,), **options).x for row in weights])
    expected[:, 1] **= 0.5
    assert 0.05 < fit.on_bound.mean() < 0.7
    assert fit.diagnostics["inexact"] == 0
    assert (np.abs(estimates - expected) / expected.std(axis=0)).max() < DOCUMENTED_TOLERANCE


def test_item_response_optima_with_one_sided_differences():
    """With over 40 population parameters, the Hessians and the scores take one-sided differences."""
    rng = np.random.default_rng(0)
    y = (rng.logistic(size=(120, 42)) < rng.normal(size=(120, 1)) - rng.normal(0, 0.7, 42)).astype(int)
    text = """
    data { int J; int K; array[J, K] int y; }
    parameters { vector[K] beta; vector[J] theta; }
    model { beta ~ std_normal(); theta ~ std_normal(); for (j in 1:J) y[j] ~ bernoulli_logit(theta[j] - beta); }
    """
    fit = bbstan.bootstrap(bbstan.Model(text, {"J": 120, "K": 42, "y": y}), 20, seed=1)
    nodes = np.linspace(-6, 6, 121)

    def compute_loss(beta, weights):
        chances = special.expit(nodes[:, None] - beta)
        log_joints = y @ np.log(chances).T + (1 - y) @ np.log1p(-chances).T - nodes**2 / 2
        residuals = y - special.softmax(log_joints, axis=1) @ chances
        return beta @ beta / 2 - weights @ special.logsumexp(log_joints, axis=1), beta + weights @ residuals

    rows = fit.scheme.get_rows(0, 20)
    expected = np.array([optimize.minimize(compute_loss, np.zeros(42), (row,), jac=True).x for row in rows])
    errors = np.abs(fit.stan_variable("beta") - expected) / expected.std(axis=0)
    assert errors.max() < DOCUMENTED_TOLERANCE
