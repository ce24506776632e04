"""`compare_models` against closed forms, quadrature and ArviZ."""

import tracemalloc

import numpy as np
import pytest
from scipy import special, stats

import bbstan
from bbstan.errors import LimitExceededError, UnsupportedModelError
from bbstan.inference.model_comparison import compare_models, estimation
from bbstan.inference.model_comparison.thresholds import ModelComparisonThresholds

REGRESSION = """
data { int N; int K; matrix[N, K] X; vector[N] y; }
parameters { vector[K] b; }
model { %s y ~ normal(X * b, 1); }"""
MULTILEVEL = """
data { int N; int J; array[N] int<lower=1, upper=J> g; %s y; }
parameters { real<lower=0> tau; %s }
model { tau ~ normal(0, 2); %s }"""
TAUS = np.linspace(0.02, 8, 200)
LOG_TAU_PRIOR = stats.norm.logpdf(TAUS, 0, 2)

RNG = np.random.default_rng(0)
GROUPS = np.repeat(np.arange(14), [1, 1, 2, 2, 2, 3, 4, 5, 6, 8, 10, 1, 3, 2])
GROUP_Y = 2 * RNG.normal(size=14)[GROUPS] + RNG.normal(size=len(GROUPS))
SAME_GROUP = np.equal.outer(GROUPS, GROUPS)


def compute_gaussian_elpds(y, covariance, labels):
    """Return log p(y[unit] | the rest) for each unit, where y is a zero-mean Gaussian."""
    precision, elpds = np.linalg.inv(covariance), []
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        block, score = precision[np.ix_(rows, rows)], precision[rows] @ y
        elpds.append(np.linalg.slogdet(block / (2 * np.pi))[1] - score @ np.linalg.solve(block, score))
    return np.array(elpds) / 2


def integrate_over_tau(log_likelihoods, conditional_elpds):
    """Combine log p(y | tau), and log p(y[unit] | the rest, tau) of shape (taus, units), over the grid `TAUS`."""
    log_joint = np.asarray(log_likelihoods) + LOG_TAU_PRIOR
    return special.logsumexp(log_joint) - special.logsumexp(log_joint[:, None] - conditional_elpds, axis=0)


def compute_multilevel_elpds(y, labels, build_covariance):
    covariances = list(map(build_covariance, TAUS))
    return integrate_over_tau(
        [-(np.linalg.slogdet(matrix)[1] + y @ np.linalg.solve(matrix, y)) / 2 for matrix in covariances],
        np.array([compute_gaussian_elpds(y, matrix, labels) for matrix in covariances]),
    )


def assert_within_monte_carlo_error(comparison, expected, name="model"):
    units, total = comparison.pointwise.loc[name], comparison.table.loc[name]
    assert (units["method"] != "unreliable").all()
    np.testing.assert_array_less(np.abs(units["elpd"] - expected), 5 * units["mcse"] + 0.02)
    assert total["elpd"] == pytest.approx(expected.sum(), abs=4 * total["mcse"] + 0.02)
    assert total["mcse"] < 0.4


def sample_multilevel(parameters, model_block, y=GROUP_Y, outcome_type="vector[N]", draws=2000):
    code = MULTILEVEL % (outcome_type, parameters, model_block)
    return bbstan.sample(bbstan.Model(code, {"J": 14, "g": GROUPS + 1, "y": y}), draws, seed=2)


@pytest.fixture(scope="module")
def regression():
    """Row 1 is an outlier of high leverage, row 2 an outlier, and row 6 alone determines a coefficient."""
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(40), rng.normal(size=(40, 2)), np.arange(40) == 5])
    x[0, 1] = 12
    y = x @ [1, 1, 0, 0] + rng.normal(size=40) + np.append([-20, 9], np.zeros(38))
    fit = bbstan.sample(bbstan.Model(REGRESSION % "b ~ normal(0, 30);", {"X": x, "y": y}), seed=1)
    return fit, y, 900 * x @ x.T + np.eye(40)


def test_rows_with_high_pareto_k_match_the_conjugate_regression(regression):
    fit, y, covariance = regression
    comparison = compare_models({"model": fit}, seed=1)
    assert_within_monte_carlo_error(comparison, compute_gaussian_elpds(y, covariance, np.arange(40)))
    assert comparison.pointwise.loc["model"].loc[[1, 6], "method"].isin(["refit", "moment matching"]).all()
    assert compare_models({"model": fit}, seed=1).table.equals(comparison.table)


def test_clusters_match_the_conjugate_regression(regression):
    fit, y, covariance = regression
    labels = np.array(list("abcd"))[np.arange(40) % 4]
    comparison = compare_models({"model": fit}, seed=1, cluster=labels)
    assert_within_monte_carlo_error(comparison, compute_gaussian_elpds(y, covariance, labels))
    assert comparison.pointwise.loc["model"].index.tolist() == list("abcd")


def test_units_beyond_max_refits_are_reported_before_the_table(regression):
    comparison = compare_models({"model": regression[0]}, seed=1, max_refits=0)
    assert comparison.pointwise.loc[("model", 1), "method"] == "unreliable"
    assert repr(comparison).splitlines()[1] == f"Warning: {comparison.find_diagnostic('loo.unreliable')}"
    assert "unreliable" in repr(comparison.table).splitlines()[0]


def test_too_many_refits_need_an_explicit_limit(regression, monkeypatch):
    monkeypatch.setattr(estimation, "THRESHOLDS", ModelComparisonThresholds(max_default_refits=0))
    with pytest.raises(LimitExceededError, match="max_refits="):
        compare_models({"model": regression[0]}, seed=1)


def test_row_that_alone_determines_a_flat_parameter_is_refused(regression):
    data = regression[0].model.data
    fit = bbstan.sample(bbstan.Model(REGRESSION % "", {"X": data["X"][2:], "y": data["y"][2:]}), 1000, seed=1)
    with pytest.raises(UnsupportedModelError, match=r"Without row 4, nothing determines b\[4\]"):
        compare_models({"model": fit}, seed=1)


def test_table_matches_arviz_where_no_row_is_influential():
    arviz = pytest.importorskip("arviz")
    rng = np.random.default_rng(1)
    x = np.column_stack([np.ones(150), rng.normal(size=150)])
    y = x @ [1, 0.3] + rng.normal(size=150)
    fits = {
        name: bbstan.sample(bbstan.Model(REGRESSION % "", {"X": x[:, :count], "y": y}), 2000, seed=1)
        for name, count in (("mean", 1), ("line", 2))
    }
    comparison, expected = compare_models(fits, seed=1), {}
    for name, fit in fits.items():
        loo = arviz.loo(fit.to_arviz(), pointwise=True, reff=1.0)
        expected[name] = np.asarray(loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i)
        np.testing.assert_allclose(comparison.pointwise.loc[name, "elpd"], expected[name], atol=1e-3)
        np.testing.assert_allclose(comparison.pointwise.loc[name, "pareto_k"], loo.pareto_k, atol=0.05)
        assert comparison.table.loc[name, "se"] == pytest.approx(loo.se, rel=0.01)
        assert comparison.table.loc[name, "p_loo"] == pytest.approx(
            loo.p if hasattr(loo, "p") else loo.p_loo, abs=0.01
        )
    differences = expected["mean"] - expected["line"]
    assert comparison.table.index.tolist() == ["line", "mean"]
    np.testing.assert_allclose(comparison.table["elpd_diff"], [0, differences.sum()], atol=0.01)
    np.testing.assert_allclose(comparison.table["se_diff"], [0, 150 * stats.sem(differences)], atol=0.01)


@pytest.mark.parametrize(
    "model_block",
    [
        "z ~ std_normal(); y ~ normal(tau * z[g], 1);",
        "z ~ normal(0, tau); y ~ normal(z[g], 1);",
        "target += -0.5 * dot_self(z / tau) - J * log(tau); y ~ normal(z[g], 1);",
    ],
    ids=["noncentred", "centred", "hand_written"],
)
def test_groups_match_the_gaussian_multilevel_model(model_block):
    comparison = compare_models(
        {"model": sample_multilevel("vector[J] z;", model_block)}, 1, leave_out="groups"
    )
    expected = compute_multilevel_elpds(
        GROUP_Y, GROUPS, lambda tau: tau**2 * SAME_GROUP + np.eye(len(GROUPS))
    )
    assert_within_monte_carlo_error(comparison, expected)
    assert comparison.find_diagnostic("loo.integrated").value == 14


@pytest.mark.parametrize(
    "cluster", [None, GROUPS // 2, np.arange(len(GROUPS)) % 3], ids=["rows", "pairs", "folds"]
)
def test_units_other_than_the_groups_match_the_gaussian_multilevel_model(cluster):
    fit = sample_multilevel("vector[J] z;", "z ~ normal(0, tau); y ~ normal(z[g], 1);")
    comparison = compare_models({"model": fit}, seed=1, cluster=cluster)
    labels = np.arange(len(GROUPS)) if cluster is None else cluster
    expected = compute_multilevel_elpds(
        GROUP_Y, labels, lambda tau: tau**2 * SAME_GROUP + np.eye(len(GROUPS))
    )
    assert_within_monte_carlo_error(comparison, expected)
    assert comparison.find_diagnostic("loo.integrated")


def test_model_without_effects_is_scored_on_the_other_models_groups():
    pooled = (
        "data { int N; vector[N] y; } parameters { real mu; } model { mu ~ normal(0, 5); y ~ normal(mu, 2); }"
    )
    fits = {
        "pooled": bbstan.sample(bbstan.Model(pooled, {"y": GROUP_Y}), 2000, seed=1),
        "multilevel": sample_multilevel("vector[J] z;", "z ~ normal(0, tau); y ~ normal(z[g], 1);"),
    }
    comparison = compare_models(fits, seed=1, leave_out="groups")
    expected = compute_gaussian_elpds(GROUP_Y, 25 + 4 * np.eye(len(GROUPS)), GROUPS)
    assert_within_monte_carlo_error(comparison, expected, "pooled")
    np.testing.assert_allclose(compare_models(fits, seed=1, cluster="g").table, comparison.table)


def test_one_factor_of_a_crossed_model_is_left_out():
    fit = sample_multilevel(
        "vector[J] z; vector[3] item; cholesky_factor_corr[3] unused;",
        "z ~ normal(0, tau); item ~ std_normal(); for (n in 1:N) y[n] ~ normal(z[g[n]] + item[1 + (n - 1) % 3], 1);",
    )
    items = np.arange(len(GROUPS)) % 3
    fixed_covariance = np.equal.outer(items, items) + np.eye(len(GROUPS))
    expected = compute_multilevel_elpds(GROUP_Y, GROUPS, lambda tau: tau**2 * SAME_GROUP + fixed_covariance)
    comparison = compare_models({"model": fit}, seed=1, cluster="g")
    assert_within_monte_carlo_error(comparison, expected)
    assert comparison.find_diagnostic("loo.integrated").details["effects"] == "`z`"


def test_effects_that_cannot_be_integrated_out_get_refits():
    fit = sample_multilevel("vector[J] z;", "z ~ normal(0, tau); y ~ normal(z[g] - mean(z), 1);")
    design = np.eye(14)[GROUPS] - 1 / 14
    labels = np.minimum(GROUPS // 5, 1)
    expected = compute_multilevel_elpds(
        GROUP_Y, labels, lambda tau: tau**2 * design @ design.T + np.eye(len(GROUPS))
    )
    comparison = compare_models({"model": fit}, seed=1, cluster=labels)
    assert_within_monte_carlo_error(comparison, expected)
    assert comparison.find_diagnostic("loo.refits")


@pytest.mark.parametrize(
    ("declaration", "prior", "distribution"),
    [
        ("vector[J] z;", "z ~ student_t(4, 0, tau);", lambda tau: stats.t(4, 0, tau)),
        ("vector<lower=0>[J] z;", "z ~ normal(0, tau);", lambda tau: stats.halfnorm(0, tau)),
    ],
    ids=["student_t", "half_normal"],
)
def test_poisson_groups_match_quadrature(declaration, prior, distribution):
    rng = np.random.default_rng(2)
    counts = rng.poisson(np.exp(1.5 * np.abs(rng.normal(size=14)))[GROUPS])
    fit = sample_multilevel(declaration, f"{prior} y ~ poisson_log(z[g]);", counts, "array[N] int", 1000)
    effects = np.arange(-12, 12, 0.01) + 0.005
    likelihoods = np.exp(stats.poisson.logpmf(counts, np.exp(effects)[:, None]) @ np.eye(14)[GROUPS])
    by_tau = np.log(0.01 * distribution(TAUS[:, None]).pdf(effects) @ likelihoods)
    comparison = compare_models({"model": fit}, seed=1, leave_out="groups")
    assert_within_monte_carlo_error(comparison, integrate_over_tau(by_tau.sum(axis=1), by_tau))
    assert comparison.find_diagnostic("loo.integrated").value == 14


def test_group_with_a_flat_effect_is_refused():
    fit = sample_multilevel("vector[J] z;", "y ~ normal(z[g], 1);")
    with pytest.raises(UnsupportedModelError, match="proper prior"):
        compare_models({"model": fit}, seed=1, cluster="g")


def test_memory_is_far_below_draws_times_rows():
    y = np.random.default_rng(0).normal(size=4000)
    code = "data { int N; vector[N] y; } parameters { real mu; } model { y ~ normal(mu, 1); }"
    fit = bbstan.sample(bbstan.Model(code, {"y": y}), 4000, seed=1)
    tracemalloc.start()
    try:
        comparison = compare_models({"model": fit}, seed=1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * len(fit) * len(y) / 2
    expected = stats.norm.logpdf(y, (y.sum() - y) / 3999, np.sqrt(4000 / 3999))
    assert_within_monte_carlo_error(comparison, expected)


def test_log_lik_of_a_hand_written_density_gets_refits(regression):
    fit, y, covariance = regression
    code = (
        REGRESSION.replace("y ~ normal(X * b, 1);", "target += -0.5 * square(y - X * b);")
        % "b ~ normal(0, 30);"
    )
    code += "generated quantities { vector[N] log_lik = -0.5 * square(y - X * b) - 0.5 * log(2 * pi()); }"
    comparison = compare_models(
        {"model": bbstan.sample(bbstan.Model(code, fit.model.data), 2000, seed=1)}, seed=1
    )
    assert_within_monte_carlo_error(comparison, compute_gaussian_elpds(y, covariance, np.arange(40)))
    assert comparison.find_diagnostic("loo.log_lik").is_problem and comparison.find_diagnostic("loo.refits")


def test_log_lik_of_a_joint_density_is_used():
    code = """
    data { int N; vector[N] y; matrix[N, N] S; } parameters { real<lower=0> tau; }
    transformed parameters { matrix[N, N] P = inverse_spd(add_diag(tau^2 * S, 1)); }
    model { tau ~ normal(0, 2); y ~ multi_normal_prec(rep_vector(0, N), P); }
    generated quantities { vector[N] log_lik = 0.5 * (log(diagonal(P) / (2 * pi())) - square(P * y) ./ diagonal(P)); }
    """
    y, same_group = GROUP_Y[:11], SAME_GROUP[:11, :11].astype(float)
    fit = bbstan.sample(bbstan.Model(code, {"y": y, "S": same_group}), 2000, seed=1)
    expected = compute_multilevel_elpds(y, np.arange(11), lambda tau: tau**2 * same_group + np.eye(11))
    assert_within_monte_carlo_error(compare_models({"model": fit}, seed=1), expected)
