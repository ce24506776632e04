"""Effects that sum to zero have the groups of their plain form, and every column keeps its meaning."""

import gc
import pickle
import weakref
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import bbstan
from bbstan.model.marginal.effects import build_marginal_model
from bbstan.model.marginal.errors import NoIndependentGroupsError
from bbstan.model.marginal.exact import build_exact_marginal

CASE = Path(__file__).parents[2] / "cases" / "intervals" / "compare_trusts_sum_to_zero"
J = 30
GAUSSIAN = "y ~ normal(a + b * x + u[g], sigma);"
LOGISTIC = "sigma ~ lognormal(0, 1); hit ~ bernoulli_logit(a + b * x + u[g]);"
CENTRED, NONCENTRED = "z ~ normal(0, tau);", "z ~ std_normal();"

# Each is the declaration of z, the definition of u, and the effects' density.
PLAIN = ("vector[J] z;", "u = z;", CENTRED)
SPELLINGS = {
    "declared": ("sum_to_zero_vector[J] z;", "u = z;", CENTRED),
    "declared, non-centred": ("sum_to_zero_vector[J] z;", "u = tau * z;", NONCENTRED),
    "mean": ("vector[J] z;", "u = z - mean(z);", CENTRED),
    "sum over J, non-centred": ("vector[J] z;", "u = tau * (z - sum(z) / J);", NONCENTRED),
    "mean after scaling": ("vector[J] z;", "u = tau * z; u -= mean(u);", NONCENTRED),
    "mean in a function": ("vector<multiplier=tau>[J] z;", "u = centre(z);", CENTRED),
    "sum in a loop": (
        "array[J] real z;",
        "{ real total = 0; for (j in 1:J) total += z[j]; u = to_vector(z) - total / J; }",
        CENTRED,
    ),
    "last element": ("vector[J - 1] z;", "u = append_row(z, -sum(z));", "u ~ normal(0, tau);"),
    "last element in a function": ("vector[J - 1] z;", "u = complete(z);", "u ~ normal(0, tau);"),
    "first element": (
        "vector[J - 1] z;",
        "u[1] = -sum(z); for (j in 2:J) u[j] = z[j - 1];",
        "u ~ normal(0, tau);",
    ),
    "soft": ("vector[J] z;", "u = z;", f"{CENTRED} sum(z) ~ normal(0, 0.001 * J);"),
    "soft mean, non-centred": ("vector[J] z;", "u = tau * z;", f"{NONCENTRED} mean(u) ~ normal(0, 0.001);"),
}
FORMS = SPELLINGS | {
    "plain": PLAIN,
    "loose": ("vector[J] z;", "u = z;", f"{CENTRED} mean(z) ~ normal(0, 0.1);"),
    "free elements": ("vector[J - 1] z;", "u = append_row(z, -sum(z));", CENTRED),
    "free elements, non-centred": (
        "vector[J - 1] z;",
        "u[1:(J - 1)] = tau * z; u[J] = -sum(u[1:(J - 1)]);",
        NONCENTRED,
    ),
}


@cache
def simulate_data(is_balanced):
    """The slopes vary between groups, which the programs ignore, so the posterior sd of b is too small."""
    rng = np.random.default_rng(1)
    g = np.repeat(np.arange(J), 8 if is_balanced else rng.integers(3, 16, J))
    x = rng.normal(size=len(g))
    mean = 1.2 * rng.normal(size=J)[g] + rng.normal(0.5, 0.5, J)[g] * x
    y, hit = 2 + mean + rng.normal(size=len(g)), (mean + rng.logistic(size=len(g)) > 0).astype(int)
    return {"N": len(g), "J": J, "g": g + 1, "h": np.arange(len(g)) % 4 + 1, "x": x, "y": y, "hit": hit}


def build_model(
    declaration, definition, density, likelihood=GAUSSIAN, is_balanced=False, intercept="real a;"
):
    text = f"""
    functions {{
      vector centre(vector v) {{ return v - mean(v); }}
      vector complete(vector v) {{ return append_row(v, -sum(v)); }}
    }}
    data {{ int N; int J; array[N] int g; array[N] int h; vector[N] x; vector[N] y; array[N] int hit; }}
    parameters {{ {intercept} real b; real<lower=0> sigma; real<lower=0> tau; {declaration} }}
    transformed parameters {{ vector[J] u; {definition} }}
    model {{ {density} {likelihood} }}
    """
    return bbstan.Model(text, simulate_data(is_balanced))


@cache
def get_model(form, likelihood=GAUSSIAN, is_balanced=False):
    return build_model(*FORMS[form], likelihood, is_balanced)


@cache
def fit_bootstrap(form, likelihood=GAUSSIAN, is_balanced=False):
    return bbstan.bootstrap(get_model(form, likelihood, is_balanced), 200, seed=1)


def get_columns(fit, *names):
    return fit.values[:, [fit.stan_columns.index(name) for name in names]]


def get_effects(fit):
    return get_columns(fit, *(f"u.{j}" for j in range(1, J + 1)))


def compute_covariance(form, tau):
    """Return the prior covariance of u, and the log of the normalising constant that the program leaves in."""
    projection = np.eye(J) - 1 / J
    if form.startswith("free"):
        basis = np.vstack([np.eye(J - 1), -np.ones(J - 1)])
        return tau**2 * basis @ basis.T, 0
    if form.startswith(("soft", "loose")):
        variance, soft_variance = tau**2 / J, (0.1 if form == "loose" else 0.001) ** 2
        return tau**2 * projection + 1 / (1 / variance + 1 / soft_variance), -np.log(
            variance + soft_variance
        ) / 2
    return tau**2 * projection, -np.log(tau) * (form == "declared" or "element" in form)


@pytest.mark.parametrize("form", SPELLINGS)
def test_bootstrap_equals_that_of_the_plain_form(form):
    fit, plain = fit_bootstrap(form), fit_bootstrap("plain")
    expected = get_columns(plain, "b", "sigma", "tau")
    assert (np.abs(get_columns(fit, "b", "sigma", "tau") - expected) < 0.03 * expected.std(axis=0)).all()
    effect_means = get_effects(fit).mean(axis=1)
    assert np.abs(effect_means).max() < (0.005 if form.startswith("soft") else 1e-12)
    # The two programs report the same intercept for each group.
    actual, expected = (get_columns(result, "a") + get_effects(result) for result in (fit, plain))
    assert (np.abs(actual.mean(axis=0) - expected.mean(axis=0)) < 0.4 * expected.std(axis=0)).all()


@pytest.mark.parametrize(
    ("form", "is_balanced"), [("declared", True), ("sum over J, non-centred", False), ("soft", False)]
)
def test_logistic_bootstrap_equals_that_of_the_plain_form(form, is_balanced):
    actual, expected = (
        get_columns(fit_bootstrap(name, LOGISTIC, is_balanced), "b", "tau") for name in (form, "plain")
    )
    assert (np.abs(actual - expected) < 0.05 * expected.std(axis=0)).all()


@pytest.mark.parametrize("form", [name for name in FORMS if name != "plain"])
def test_marginal_density_equals_the_closed_form(form):
    """Both are integrated over the intercept, in which they are quadratic."""
    marginal, data = build_marginal_model(get_model(form)), simulate_data(False)
    differences = []
    for b, sigma, tau in [(0.5, 1.0, 1.0), (0.3, 1.3, 0.4), (0.6, 0.9, 2.5)]:
        points = np.array([[a, b, np.log(sigma), np.log(tau)] for a in (1, 2, 3)])
        low, middle, high = marginal.log_density(points)
        curvature = 2 * middle - low - high
        actual = middle + (high - low) ** 2 / (8 * curvature) - np.log(curvature) / 2

        effect_covariance, log_constant = compute_covariance(form, tau)
        covariance = effect_covariance[np.ix_(data["g"] - 1, data["g"] - 1)] + sigma**2 * np.eye(data["N"])
        precision, residuals = np.linalg.inv(covariance), data["y"] - b * data["x"]
        squares = residuals @ precision @ residuals - (precision @ residuals).sum() ** 2 / precision.sum()
        expected = -(np.linalg.slogdet(covariance)[1] + np.log(precision.sum()) + squares) / 2
        differences.append(actual - (expected + log_constant + np.log(sigma * tau)))
    assert np.ptp(differences) < 1e-5


@pytest.mark.parametrize("form", ["declared", "soft mean, non-centred", "loose"])
def test_gradient_matches_finite_differences(form):
    marginal, point, steps = (
        build_marginal_model(get_model(form)),
        np.array([2, 0.5, 0.1, -1.0]),
        1e-4 * np.eye(4),
    )
    expected = (marginal.log_density(point + steps) - marginal.log_density(point - steps)) / 2e-4
    assert marginal.log_density_gradient(point)[1] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("form", "likelihood", "is_balanced"),
    [
        ("declared", GAUSSIAN, True),
        ("mean after scaling", GAUSSIAN, False),
        ("loose", GAUSSIAN, False),
        ("first element", GAUSSIAN, True),
        ("free elements", GAUSSIAN, False),
        ("declared, non-centred", LOGISTIC, False),
    ],
)
def test_laplace_and_jackknife_match_nuts(form, likelihood, is_balanced):
    model, names = get_model(form, likelihood, is_balanced), ("a", "b", "tau", "z.1", "u.1", f"u.{J}")
    robust = bbstan.jackknife(model, seed=1)
    actual, expected = get_columns(bbstan.laplace(model, seed=1), *names), get_columns(robust, *names)
    assert (np.abs(actual.mean(axis=0) - expected.mean(axis=0)) < 0.25 * expected.std(axis=0)).all()
    assert actual.std(axis=0) == pytest.approx(expected.std(axis=0), rel=0.12)
    assert robust.unit_count == J and not robust.limitations
    # The model of the intercept is right, so its robust sd is the posterior's.
    assert robust.robust_sd[0] == pytest.approx(expected[:, 0].std(), rel=0.2)


@pytest.mark.parametrize("is_balanced", [True, False])
def test_spread_of_the_slope_is_the_cluster_robust_error(is_balanced):
    model, data = get_model("declared", GAUSSIAN, is_balanced), simulate_data(is_balanced)
    fit = bbstan.bootstrap(model, 1000, seed=1)
    sigma, tau = np.median(get_columns(fit, "sigma", "tau"), axis=0)
    design, same_group = np.column_stack([np.ones(data["N"]), data["x"]]), data["g"][:, None] == data["g"]
    weighted_design = np.linalg.solve(tau**2 * same_group + sigma**2 * np.eye(data["N"]), design)
    covariance = np.linalg.inv(design.T @ weighted_design)
    residuals = data["y"] - design @ covariance @ weighted_design.T @ data["y"]
    influences = np.bincount(data["g"], (weighted_design @ covariance)[:, 1] * residuals)
    expected = np.linalg.norm(influences)
    assert expected > 1.3 * np.sqrt(covariance[1, 1])

    assert get_columns(fit, "b").std() == pytest.approx(expected, rel=0.12)
    assert bbstan.jackknife(model, seed=1).robust_sd[1] == pytest.approx(expected, rel=0.15)
    bagged = bbstan.bagged(model, 2000, seed=1, bags=100)
    assert get_columns(bagged, "b").std() == pytest.approx(np.sqrt(expected**2 + covariance[1, 1]), rel=0.2)
    assert np.abs(get_effects(bagged).sum(axis=1)).max() < 1e-10


def test_compare_reports_overconfidence():
    comparison = bbstan.compare(bbstan.Model(CASE / "model.stan", CASE / "data.json"), seed=1)
    assert "overconfident" in comparison.headline[1] and "for b (1." in comparison.headline[1]


@pytest.mark.parametrize(
    ("intercept", "declaration", "statements", "absorbers"),
    [
        ("real<lower=0> a;", "", GAUSSIAN, "a"),
        ("vector[4] a;", "", "y ~ normal(a[h] + b * x + u[g], sigma);", "a"),
        (
            "real a;",
            "sum_to_zero_vector[4] f;",
            "f ~ normal(0, 5); y ~ normal(a + b * x + u[g] + f[h], sigma);",
            "a",
        ),
        (
            "real a;",
            "real<lower=0> omega; sum_to_zero_vector[J] v;",
            "v ~ std_normal(); y ~ normal(a + (b + omega * v[g]) .* x + u[g], sigma);",
            "a, b",
        ),
    ],
)
def test_other_absorbers_match_nuts(intercept, declaration, statements, absorbers):
    model = build_model(
        f"sum_to_zero_vector[J] z; {declaration}", "u = z;", CENTRED, statements, intercept=intercept
    )
    assert build_marginal_model(model).description.endswith(f"into {absorbers}).")
    actual, expected = (method(model, seed=1).values for method in (bbstan.laplace, bbstan.sample))
    assert (np.abs(actual.mean(axis=0) - expected.mean(axis=0)) < 0.3 * expected.std(axis=0)).all()
    assert actual.std(axis=0) == pytest.approx(expected.std(axis=0), rel=0.15)


DECLARED = SPELLINGS["declared"]
NO_INTERCEPT = "a ~ std_normal(); y ~ normal(b * x + u[g], sigma);"
OTHER_MODELS = {
    "no intercept": (*DECLARED, NO_INTERCEPT, "absorbs the mean"),
    "no intercept, non-centred": (*SPELLINGS["declared, non-centred"], NO_INTERCEPT, "absorbs the mean"),
    "narrow prior": (*DECLARED, f"a ~ normal(2, 0.05); {GAUSSIAN}", "prior of `a`"),
    "heavy tails": (*DECLARED[:2], "z ~ student_t(3, 0, tau);", GAUSSIAN, "not normal"),
    "location": (
        "real m; vector[J] z;",
        "u = z - mean(z);",
        "m ~ std_normal(); z ~ normal(m, tau);",
        GAUSSIAN,
        "mean 0",
    ),
    "partial centring": ("vector[J] z;", "u = z - mean(z) / 2;", CENTRED, GAUSSIAN, "different posterior"),
    "nonzero sum": (
        "vector[J] z;",
        "u = z;",
        f"{CENTRED} sum(z) ~ normal(5, 0.03);",
        GAUSSIAN,
        "mean 0",
    ),
    "spatial": (*DECLARED[:2], "z[2:] - z[:J - 1] ~ normal(0, tau);", GAUSSIAN, "joint optimum.$"),
    "crossed": (
        "sum_to_zero_vector[J] z; vector[4] f;",
        "u = z;",
        f"{CENTRED} f ~ normal(0, tau);",
        "y ~ normal(a + b * x + u[g] + f[h], sigma);",
        "joint optimum.$",
    ),
}


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_constraint_that_changes_the_model_is_refused(name):
    *program, cause = OTHER_MODELS[name]
    with pytest.raises(NoIndependentGroupsError, match=cause):
        bbstan.bootstrap(build_model(*program), 10, seed=1)


def test_exact_samplers_do_not_use_the_relaxed_program():
    assert build_exact_marginal(get_model("plain")) is not None
    assert build_exact_marginal(get_model("declared")) is None


def test_relaxation_can_be_pickled_and_does_not_retain_the_model():
    model, point = build_model(*SPELLINGS["soft"]), np.array([[2, 0.5, 0, 0.0]])
    density = build_marginal_model(model).build_marginal_density()
    assert (
        pickle.loads(pickle.dumps(density)).evaluate(point, np.ones(J))[0]
        == density.evaluate(point, np.ones(J))[0]
    )
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
