import pickle

import numpy as np
import pytest
from gaussian_targets import (
    compute_log_sigma_moments,
    make_density_model,
    make_gaussian_model,
    make_tutorial_model,
)
from known_cases import load_case_model
from scipy import stats

import bbstan
from bbstan.errors import ArgumentError, ConvergenceError, LimitExceededError, UnsupportedModelError
from bbstan.inference.gaussian_draws.drawing import OutsideSupportError
from bbstan.inference.variational.failures import ImproperPosteriorError
from bbstan.numerics.optimization.diagnosis import UnboundedDensityError

for_all_algorithms = pytest.mark.parametrize("algorithm", ["batch-match", "advi", "proximal", "natural"])
MEAN, COVARIANCE = np.array([1.0, -2, 3]), np.array([[1, 1.6, 0.1], [1.6, 4, -0.1], [0.1, -0.1, 0.25]])
SDS = np.sqrt(np.diag(COVARIANCE))


def run_variational(model, algorithm="batch-match", **options):
    return bbstan.variational(model, algorithm, **{"draws": 1000, "seed": 1, **options})


def is_flagged(fit):
    return fit.find_diagnostic("evidence").is_problem


@for_all_algorithms
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 0.01), ({"location": -5, "scale": 0.1}, 0.02), ({"location": 0, "steps": 1500, "batch": 32}, 0.12)],
)
def test_recovers_a_correlated_gaussian(algorithm, options, tolerance):
    fit = run_variational(make_gaussian_model(MEAN, COVARIANCE), algorithm, **options)
    np.testing.assert_allclose((fit.location - MEAN) / SDS, 0, atol=tolerance)
    np.testing.assert_allclose((fit.covariance - COVARIANCE) / np.outer(SDS, SDS), 0, atol=2 * tolerance)
    assert fit.diagnostics["converged"]


@pytest.mark.parametrize("algorithm", ["advi", "proximal"])
@pytest.mark.parametrize("options", [{}, {"location": 0}])
def test_mean_field_finds_the_conditional_sds(algorithm, options):
    fit = run_variational(make_gaussian_model(MEAN, COVARIANCE), algorithm, family="mean-field", **options)
    np.testing.assert_allclose((fit.location - MEAN) / SDS, 0, atol=0.05)
    np.testing.assert_allclose(fit.scale, np.diag(np.linalg.inv(COVARIANCE)) ** -0.5, rtol=0.04)
    assert is_flagged(fit)


def test_mean_field_accepts_more_parameters_than_full_rank():
    sds = np.geomspace(1e-2, 1e2, 2500)
    code = "data { vector[2500] s; } parameters { vector[2500] x; } model { x ~ normal(3 * s, s); }"
    model = bbstan.Model(code, {"s": sds})
    with pytest.raises(LimitExceededError, match="2,500"):
        run_variational(model)
    fit = run_variational(model, "advi", family="mean-field")
    np.testing.assert_allclose(fit.location / sds, 3, atol=0.05)
    np.testing.assert_allclose(fit.scale, sds, rtol=0.05)


def test_tutorial_settings_give_the_published_statistics():
    statistics = []
    for seed in range(38):
        model = make_tutorial_model(np.random.default_rng(seed).normal(size=30))
        fit = run_variational(model, seed=seed, location=0, scale=0.6, steps=100)
        assert len(fit.trace) == 100
        assert fit.converged
        statistics.append([fit.scale[1, 1], fit.scale[0, 0] * np.sqrt(31) / np.exp(fit.location[1])])
    published, spread = np.array([0.1246, 0.969]), np.array([0.0022, 0.018])
    error = np.sqrt((spread**2 + np.var(statistics, axis=0)) / 38)
    assert (np.abs(np.mean(statistics, axis=0) - published) < 3 * error).all()
    assert (np.abs(np.log(np.std(statistics, axis=0) / spread)) < np.log(1.8)).all()


@for_all_algorithms
@pytest.mark.parametrize(("n", "size"), [(8, 1), (30, 1), (30, 1000), (30, 1e-4)])
def test_defaults_match_quadrature_on_the_tutorial_model(algorithm, n, size):
    for seed in range(3):
        y = size * np.random.default_rng(seed).normal(size=n)
        fit, (mean, sd) = (
            run_variational(make_tutorial_model(y), algorithm, seed=seed),
            compute_log_sigma_moments(y),
        )
        assert abs(fit.location[1] - mean) < 0.15 * sd
        assert 0.75 < np.sqrt(fit.covariance[1, 1]) / sd < 1.1
        assert fit.converged


@pytest.mark.parametrize("algorithm", ["advi", "proximal", "natural"])
def test_nonsmooth_density_gives_the_kl_optimum(algorithm):
    # The ELBO is log s - s sqrt(2 / pi) / 3.
    fit = run_variational(make_density_model("real x;", "x ~ double_exponential(5, 3);"), algorithm)
    assert fit.location == pytest.approx([5], abs=0.05)
    assert fit.scale[0, 0] == pytest.approx(3 * np.sqrt(np.pi / 2), rel=0.04)


@for_all_algorithms
def test_funnel_is_fitted_far_from_its_mode_and_flagged(algorithm):
    # The mode is at v = -40.5. The KL optimum has mean 0 and variance 1 / (1 / 9 + 9 / 2).
    fit = run_variational(
        make_density_model("real v; vector[9] x;", "v ~ normal(0, 3); x ~ normal(0, exp(v / 2));"), algorithm
    )
    assert is_flagged(fit)
    if algorithm == "batch-match":
        assert abs(fit.location[0]) < 3
    else:
        assert abs(fit.location[0]) < 1
        assert fit.scale[0, 0] == pytest.approx(0.466, rel=0.1)


@pytest.mark.parametrize(
    "form",
    [
        "parameters { real mu; real<lower=0> tau; vector[30] theta; } model { theta ~ normal(mu, tau);",
        """parameters { real mu; real<lower=0> tau; vector[30] z; }
           model { vector[30] theta = mu + tau * z; z ~ std_normal();""",
    ],
)
def test_hierarchies_match_quadrature(form):
    y = np.random.default_rng(0).normal(250, 20, 30)
    fit = run_variational(
        bbstan.Model(f"data {{ vector[30] y; }} {form} y ~ normal(theta, 10); }}", {"y": y})
    )
    s = np.linspace(-2, 5, 701)
    variance = np.exp(2 * s) + 100
    density = np.exp(s - 29 / 2 * np.log(variance) - 30 * y.var() / variance / 2)
    mean = np.average(s, weights=density)
    assert abs(fit.location[1] - mean) < 0.3 * np.sqrt(np.average((s - mean) ** 2, weights=density))
    assert fit.location[0] == pytest.approx(y.mean(), abs=0.5)
    assert fit.converged


def test_small_hierarchy_is_flagged_even_with_low_k():
    eight_schools = make_density_model(
        "real mu; real<lower=0> tau; vector[8] z;",
        """mu ~ normal(0, 5); tau ~ cauchy(0, 5); z ~ std_normal();
           [28, 8, -3, 7, -1, 1, 18, 12]' ~ normal(mu + tau * z, [15, 10, 16, 11, 9, 11, 10, 18]');""",
    )
    assert all(is_flagged(run_variational(eight_schools, seed=seed)) for seed in range(4))


def test_good_fit_is_not_flagged():
    model = make_tutorial_model(np.random.default_rng(0).normal(size=30))
    assert not any(is_flagged(run_variational(model, seed=seed)) for seed in range(10))


def test_start_is_the_heaviest_mode_unless_inits_are_given():
    model = make_density_model(
        "real x;", "target += log_mix(0.8, normal_lpdf(x | 1.5, 0.3), normal_lpdf(x | -1, 0.05));"
    )
    assert run_variational(model).location == pytest.approx([1.5], abs=0.01)
    other = run_variational(model, inits={"x": -1})
    assert other.location == pytest.approx([-1], abs=0.01)
    assert other.find_diagnostic("other_modes").value == pytest.approx(0.8, abs=0.005)


@for_all_algorithms
@pytest.mark.parametrize("options", [{}, {"location": -1, "scale": 3}])
def test_rejected_points_are_handled(algorithm, options):
    model = make_density_model("real x;", 'if (x < 0) reject("negative"); x ~ normal(1, 1);')
    fit = run_variational(model, algorithm, **options)
    assert stats.kstest(fit.stan_variable("x"), stats.truncnorm(-1, np.inf, 1).cdf).pvalue > 0.001
    assert fit.trace["rejected"].sum() > 0
    assert "negative" in fit.find_diagnostic("gaussian.rejections").details["explanation"]


@pytest.mark.parametrize("options", [{}, {"steps": 100}])
def test_start_outside_the_support_raises(options):
    model = make_density_model("real x;", 'if (x < 0) reject("negative"); x ~ normal(1, 1);')
    with pytest.raises(OutsideSupportError, match="negative"):
        run_variational(model, location=-100, **options)


@for_all_algorithms
@pytest.mark.parametrize(("case", "names"), [("unidentified", "left and right"), ("separation", "slope")])
def test_improper_posterior_raises(algorithm, case, names):
    with pytest.raises(ImproperPosteriorError, match=names):
        run_variational(load_case_model(f"refused/{case}"), algorithm)


@for_all_algorithms
@pytest.mark.parametrize("value", [7, 0, 1e6 + 0.1])
def test_collapsing_scale_is_named(algorithm, value):
    model = load_case_model("faults/constant_data").with_data(y=np.full(12, value))
    with pytest.raises(UnboundedDensityError, match="s goes to 0") as caught:
        run_variational(model, algorithm)
    assert "eclare" not in str(caught.value)


def test_function_model_result_pickles():
    fit = run_variational(
        bbstan.FunctionModel(lambda x: (4 * np.log(x[0]) - x[0], 4 / x - 1), "real<lower=0> x;")
    )
    assert fit.sample(2000, seed=2).values.mean() == pytest.approx(5, rel=0.1)
    assert fit.log_density([5.0]) == pytest.approx(stats.gamma(5).logpdf(5), abs=0.1)
    assert repr(pickle.loads(pickle.dumps(fit))) == repr(fit)


def test_pickled_fit_draws_again():
    fit = run_variational(make_gaussian_model(MEAN, COVARIANCE))
    copy = pickle.loads(pickle.dumps(fit))
    np.testing.assert_array_equal(copy.sample(10, seed=2).values, fit.sample(10, seed=2).values)


def test_parameter_without_a_density_is_named():
    with pytest.raises(ConvergenceError, match="unused"):
        run_variational(make_density_model("real x; real unused;", "x ~ normal(0, 1);"))


@pytest.mark.parametrize("options", [{"steps": 5}, {"max_steps": 5}, {"max_steps": 100}])
def test_unconverged_run_is_flagged(options):
    fit = run_variational(
        make_gaussian_model(1e4 * MEAN, COVARIANCE * 1e4), "advi", location=0, scale=0.01, **options
    )
    assert not fit.diagnostics["converged"]
    assert len(fit.trace) == max(options.values())
    assert fit.find_diagnostic("variational.convergence").is_problem
    assert "compare" in fit.notes[-1]


def test_elbo_of_an_exact_fit_is_the_log_evidence():
    fit = run_variational(make_density_model("real x;", "target += normal_lpdf(x | 3, 2) + 7;"))
    np.testing.assert_allclose(fit.trace["elbo"], 7, atol=1e-6)
    assert fit.diagnostics["pareto_k"] == 0


def test_seed_reproduces_the_run():
    model = make_tutorial_model(np.arange(8.0))
    fit = run_variational(model, seed=None)
    np.testing.assert_array_equal(run_variational(model, seed=fit.seed).values, fit.values)


def test_unit_vector_has_draws_but_no_density():
    fit = run_variational(make_density_model("unit_vector[2] x;", "target += 20 * x[1];"))
    assert fit.stan_variable("x")[:, 0].mean() > 0.9
    with pytest.raises(UnsupportedModelError, match="unit_vector"):
        fit.log_density([1, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "bam"}, "algorithm must be one of batch-match"),
        ({"family": "mean-field"}, "use advi or proximal"),
        ({"step_size": 0.1}, "sets its own step size"),
        ({"algorithm": "natural", "step_size": 0}, "step_size must be"),
        ({"batch": 1}, "batch must be"),
        ({"batch": 10**6}, "batch must be"),
        ({"steps": 0}, "steps must be"),
        ({"steps": 5, "max_steps": 5}, "not both"),
        ({"location": 0, "inits": {"x": MEAN}}, "not both"),
        ({"location": [0, 1]}, "location must be one number or 3"),
        ({"scale": np.nan}, "scale must be"),
        ({"scale": -1}, "positive"),
        ({"scale": COVARIANCE}, "Cholesky"),
    ],
)
def test_invalid_settings_raise(options, message):
    with pytest.raises(ArgumentError, match=message):
        run_variational(make_gaussian_model(MEAN, COVARIANCE), **options)
