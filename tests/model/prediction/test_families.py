"""Each family has Stan's density, and its draws have its mean."""

import numpy as np
import pytest
from scipy import stats

import bbstan
from bbstan.model.prediction.families import FAMILIES, Truncated, compute_log_density

SIMPLEX, CUTS, FACTOR = [0.2, 0.5, 0.3], [-1.0, 0.5], [[1.5, 0.0], [0.6, 0.8]]
COVARIANCE, LOCATION = [[2.0, 0.7], [0.7, 1.0]], [1.0, -2.0]
CASES = {
    "std_normal": (0.4,),
    **dict.fromkeys(("normal", "cauchy", "double_exponential", "logistic", "gumbel"), (0.4, 1.2, 0.7)),
    **dict.fromkeys(("lognormal", "gamma", "inv_gamma", "weibull", "frechet", "beta"), (0.4, 3.5, 0.7)),
    **dict.fromkeys(("skew_normal", "exp_mod_normal", "skew_double_exponential"), (0.4, 1.2, 0.7, 0.3)),
    **dict.fromkeys(("chi_square", "inv_chi_square", "exponential", "rayleigh"), (0.4, 7.0)),
    **dict.fromkeys(("loglogistic", "pareto", "beta_proportion", "von_mises", "uniform"), (0.4, 0.3, 4.0)),
    "student_t": (0.4, 5.0, 1.2, 0.7),
    "scaled_inv_chi_square": (0.4, 7.0, 1.3),
    "pareto_type_2": (0.4, 0.1, 1.3, 5.0),
    **dict.fromkeys(("bernoulli", "bernoulli_logit"), (1, 0.3)),
    **dict.fromkeys(("binomial", "binomial_logit"), (2, 7, 0.3)),
    "beta_binomial": (2, 7, 1.5, 2.5),
    "discrete_range": (2, 1, 6),
    **dict.fromkeys(("poisson", "poisson_log"), (2, 1.3)),
    **dict.fromkeys(("neg_binomial", "neg_binomial_2", "neg_binomial_2_log"), (2, 1.3, 2.5)),
    **dict.fromkeys(("categorical", "categorical_logit"), (2, SIMPLEX)),
    **dict.fromkeys(("ordered_logistic", "ordered_probit"), (2, 0.3, CUTS)),
    "dirichlet": (SIMPLEX, [2.0, 0.5, 3.0]),
    **dict.fromkeys(("multi_normal", "multi_normal_prec"), (CUTS, LOCATION, COVARIANCE)),
    "multi_normal_cholesky": (CUTS, LOCATION, FACTOR),
    "multi_student_t": (CUTS, 5.0, LOCATION, COVARIANCE),
    "multi_student_t_cholesky": (CUTS, 5.0, LOCATION, FACTOR),
}


def create_distribution(family, draw_count):
    arguments = [
        np.broadcast_to(item, (draw_count, 1, *np.shape(item))).astype(float) for item in CASES[family][1:]
    ]
    return FAMILIES[family](*arguments)


@pytest.fixture(scope="module")
def stan_log_densities():
    def format_call(family):
        variate, *arguments = (f"{item}'" if np.ndim(item) == 1 else str(item) for item in CASES[family])
        suffix = "lpmf" if isinstance(CASES[family][0], int) else "lpdf"
        return f"{family}_{suffix}({variate} | {', '.join(arguments)})"

    code = f"generated quantities {{ row_vector[{len(CASES)}] values = [{', '.join(map(format_call, CASES))}]; }}"
    return dict(zip(CASES, bbstan.Model(code).compute_outputs(np.empty((1, 0)), 1).values[0], strict=True))


@pytest.mark.parametrize("family", CASES)
def test_log_density_matches_stan(family, stan_log_densities):
    variate = np.array([[CASES[family][0]]], dtype=float)
    assert compute_log_density(create_distribution(family, 1), variate).item() == pytest.approx(
        stan_log_densities[family]
    )


@pytest.mark.parametrize("family", sorted(CASES.keys() - {"cauchy", "von_mises"}))
def test_draws_have_the_mean(family):
    distribution, shape = create_distribution(family, 4000), (4000, 1, *np.shape(CASES[family][0]))
    draws = distribution.rvs(size=shape, random_state=np.random.default_rng(1))
    means = np.broadcast_to(create_distribution(family, 1).mean(), (1, *shape[1:]))
    assert (np.abs(draws.mean(axis=0) - means) < 4 * draws.std(axis=0) / np.sqrt(4000)).all()


@pytest.mark.parametrize("lower, upper", [(-1, 0.5), (0, np.inf), (9, np.inf), (-np.inf, -9)])
def test_truncated_normal_matches_closed_form(lower, upper):
    distribution, exact = (
        Truncated(stats.norm(np.zeros(1), np.ones(1)), lower, upper),
        stats.truncnorm(lower, upper),
    )
    assert distribution.mean().item() == pytest.approx(exact.mean(), rel=1e-6)
    assert stats.kstest(distribution.rvs((2000,), np.random.default_rng(1)), exact.cdf).pvalue > 0.001


def test_truncated_poisson_excludes_its_lower_bound():
    distribution = Truncated(stats.poisson(np.array([0.01, 2.0])), 0, np.inf)
    expected = np.array([0.01, 2.0]) / -np.expm1([-0.01, -2.0])
    draws = distribution.rvs((4000, 2), np.random.default_rng(1))
    assert distribution.mean() == pytest.approx(expected)
    assert (
        draws.min() == 1
        and (np.abs(draws.mean(axis=0) - expected) < 4 * draws.std(axis=0) / np.sqrt(4000)).all()
    )
