"""Posteriors with known answers, for the Gaussian fits."""

import numpy as np
from scipy import integrate, stats

import bbstan
from bbstan.studies.study import get_program_path


def make_gaussian_model(mean, covariance):
    code = """data { int K; vector[K] m; matrix[K, K] L; } parameters { vector[K] x; }
              model { x ~ multi_normal_cholesky(m, L); }"""
    return bbstan.Model(code, {"K": len(mean), "m": mean, "L": np.linalg.cholesky(covariance)})


def make_density_model(declarations, statements):
    return bbstan.Model(f"parameters {{ {declarations} }} model {{ {statements} }}")


def make_tutorial_model(y):
    return bbstan.Model(get_program_path("constrained_mean"), {"N": len(y), "y": y})


def compute_log_sigma_moments(y, jacobian=True):
    """Return the mean and sd of log sigma by quadrature over both parameters, independently of the study."""
    s = np.log(np.sqrt(np.mean(y**2))) + np.linspace(-3, 7, 501)
    sigma, z = np.exp(s)[:, None], np.linspace(-12, 12, 121)
    mu = y.mean() + sigma * z / np.sqrt(len(y))
    log_densities = stats.lognorm.logpdf(sigma, 3) + stats.norm.logpdf(mu, 0, sigma)
    log_densities += stats.norm.logpdf(y[:, None, None], mu, sigma).sum(axis=0) + jacobian * np.log(sigma)
    density = integrate.trapezoid(np.exp(log_densities - log_densities.max()), mu)
    mean = np.average(s, weights=density)
    return mean, np.sqrt(np.average((s - mean) ** 2, weights=density))
