"""Stan's distributions as SciPy's, or as classes with the same methods.

An argument has the shape (draws, events), followed by the axes of a vector or a matrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special, stats

from bbstan.numerics.arrays import Floats

_QUADRATURE_NODE_COUNT = 64
_MIN_TAIL_PROBABILITY = 1e-15


@dataclass(frozen=True)
class Categorical:
    """A distribution on 1, 2, ..., K."""

    probabilities: Floats

    def rvs(self, size: tuple[int, ...], random_state: np.random.Generator) -> Floats:
        cumulative = np.cumsum(self.probabilities, axis=-1)
        codes = 1.0 + (random_state.random(size)[..., None] >= cumulative[..., :-1]).sum(axis=-1)
        return np.where(np.isclose(cumulative[..., -1], 1), codes, np.nan)

    def mean(self) -> Floats:
        return self.probabilities @ np.arange(1.0, self.probabilities.shape[-1] + 1)

    def logpmf(self, values: Floats) -> Floats:
        is_value = values[..., None] == np.arange(1, self.probabilities.shape[-1] + 1)
        return np.log((self.probabilities * is_value).sum(axis=-1))


@dataclass(frozen=True)
class Multinomial:
    probabilities: Floats
    totals: Floats

    def rvs(self, size: tuple[int, ...], random_state: np.random.Generator) -> Floats:
        return random_state.multinomial(self.totals.astype(int), self.probabilities).astype(float)

    def mean(self) -> Floats:
        return self.totals[..., None] * self.probabilities

    def logpmf(self, values: Floats) -> Floats:
        return special.xlogy(values, self.probabilities).sum(axis=-1)


@dataclass(frozen=True)
class Dirichlet:
    concentrations: Floats

    def rvs(self, size: tuple[int, ...], random_state: np.random.Generator) -> Floats:
        return special.softmax(stats.loggamma.rvs(self.concentrations, random_state=random_state), axis=-1)

    def mean(self) -> Floats:
        return self.concentrations / self.concentrations.sum(axis=-1, keepdims=True)

    def logpdf(self, values: Floats) -> Floats:
        terms = special.xlogy(self.concentrations - 1, values) - special.gammaln(self.concentrations)
        return terms.sum(axis=-1) + special.gammaln(self.concentrations.sum(axis=-1))


@dataclass(frozen=True)
class Elliptical:
    """A multivariate normal, or a Student t if it has `degrees` of freedom. `factor @ factor.T` is its scale."""

    location: Floats
    factor: Floats
    degrees: Floats | None = None

    def rvs(self, size: tuple[int, ...], random_state: np.random.Generator) -> Floats:
        noise = (self.factor @ random_state.standard_normal(size)[..., None])[..., 0]
        if self.degrees is not None:
            noise *= np.sqrt(self.degrees / random_state.chisquare(self.degrees, size[:-1]))[..., None]
        return self.location + noise

    def mean(self) -> Floats:
        return (
            self.location
            if self.degrees is None
            else np.where(self.degrees[..., None] > 1, self.location, np.inf)
        )

    def logpdf(self, values: Floats) -> Floats:
        whitened = np.linalg.solve(self.factor, (values - self.location)[..., None])[..., 0]
        distances, dimension = (whitened**2).sum(axis=-1), values.shape[-1]
        log_determinant = np.linalg.slogdet(self.factor)[1]
        if self.degrees is None:
            return -(distances + dimension * np.log(2 * np.pi)) / 2 - log_determinant
        power = (self.degrees + dimension) / 2
        constant = (
            special.gammaln(power)
            - special.gammaln(self.degrees / 2)
            - dimension / 2 * np.log(self.degrees * np.pi)
        )
        return constant - log_determinant - power * np.log1p(distances / self.degrees)


@dataclass(frozen=True)
class Truncated:
    """A univariate distribution of SciPy, given that `lower < value <= upper`."""

    base: Any
    lower: Any
    upper: Any

    def compute_mass(self) -> Floats:
        start, stop, _ = self._get_probability_range()
        return np.abs(stop - start)

    def _get_probability_range(self) -> tuple[Floats, Floats, Any]:
        """Return the bounds' cdfs, or their survival functions where those are the more precise."""
        below = self.base.cdf(self.lower)
        is_upper_tail = below > 0.5
        start = np.where(is_upper_tail, self.base.sf(self.lower), below)
        return (
            start,
            np.where(is_upper_tail, self.base.sf(self.upper), self.base.cdf(self.upper)),
            is_upper_tail,
        )

    def _compute_quantiles(self, shares: Sequence[Any]) -> Any:
        start, stop, is_upper_tail = self._get_probability_range()
        for share in shares:
            levels = start + np.clip(share, _MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY) * (stop - start)
            values = self.base.ppf(levels)
            if is_upper_tail.any():
                values = np.where(is_upper_tail, self.base.isf(levels), values)
            lowest = np.floor(self.lower) + 1 if hasattr(self.base, "pmf") else self.lower
            yield np.clip(values, lowest, self.upper)

    def rvs(self, size: tuple[int, ...], random_state: np.random.Generator) -> Floats:
        values = self.base.rvs(size=size, random_state=random_state).astype(float)
        # An accepted draw has the truncated distribution, and the inverse cdf is slow.
        is_rejected = (values <= self.lower) | (values > self.upper)
        if is_rejected.any():

            def select_rejected(array: Any) -> Floats:
                return np.broadcast_to(array, size)[is_rejected]

            keywords = {name: select_rejected(value) for name, value in self.base.kwds.items()}
            base = self.base.dist(*map(select_rejected, self.base.args), **keywords)
            rejected = Truncated(base, select_rejected(self.lower), select_rejected(self.upper))
            (values[is_rejected],) = rejected._compute_quantiles([random_state.random(is_rejected.sum())])
        return values

    def mean(self) -> Floats:
        mean, (low, high) = self.base.mean(), self.base.support()
        if np.all((self.lower < low) | ((self.lower == low) & hasattr(self.base, "pdf"))) and np.all(
            self.upper >= high
        ):
            return mean
        if hasattr(self.base, "pmf"):
            return self._sum_support(mean) / self.compute_mass()
        nodes, weights = compute_normal_quadrature()
        quantiles = self._compute_quantiles(special.ndtr(nodes))
        is_finite = np.isfinite(mean) | (np.isfinite(self.lower) & np.isfinite(self.upper))
        return np.where(
            is_finite, sum(weight * value for weight, value in zip(weights, quantiles, strict=True)), np.inf
        )

    def _sum_support(self, mean: Floats) -> Floats:
        """Return the sum of `value * pmf(value)` between the bounds, for a distribution of counts."""

        def sum_up_to(bound: Any) -> Any:
            limit = int(np.max(np.where(np.isfinite(bound), bound, 0)))
            total = sum(value * self.base.pmf(value) * (value <= bound) for value in range(1, limit + 1))
            return np.where(np.isposinf(bound), mean, total)

        return sum_up_to(self.upper) - sum_up_to(self.lower)


def compute_normal_quadrature() -> tuple[Floats, Floats]:
    """Return the nodes and weights of Gauss-Hermite quadrature against the standard normal density."""
    nodes, weights = special.roots_hermitenorm(_QUADRATURE_NODE_COUNT)
    return nodes, weights / weights.sum()


def compute_log_density(distribution: Any, values: Floats) -> Floats:
    return distribution.logpmf(values) if hasattr(distribution, "logpmf") else distribution.logpdf(values)


def _create_ordinal(cdf: Callable[[Floats], Floats]) -> Callable[..., Categorical]:
    return lambda location, cuts: Categorical(np.diff(cdf(cuts - location[..., None]), prepend=0, append=1))


def _create_negative_binomial(mean: Floats, precision: Floats) -> Any:
    # Beyond this precision, the success probability rounds to 1 and the distribution is Poisson to nine digits.
    precision = np.minimum(precision, 1e9 * np.maximum(mean, 1e-300))
    return stats.nbinom(precision, precision / (precision + mean))


def _invert_factor(precision: Floats) -> Floats:
    return np.linalg.cholesky(np.linalg.inv(precision))


_expit = special.expit
FAMILIES: dict[str, Callable[..., Any]] = {
    "std_normal": lambda: stats.norm(0.0, 1.0),
    "normal": stats.norm,
    "student_t": stats.t,
    "cauchy": stats.cauchy,
    "double_exponential": stats.laplace,
    "logistic": stats.logistic,
    "gumbel": stats.gumbel_r,
    "skew_normal": lambda location, scale, shape: stats.skewnorm(shape, location, scale),
    "exp_mod_normal": lambda location, scale, rate: stats.exponnorm(1 / (scale * rate), location, scale),
    "skew_double_exponential": lambda location, scale, skew: stats.laplace_asymmetric(
        np.sqrt(skew / (1 - skew)), location, scale / (2 * np.sqrt(skew * (1 - skew)))
    ),
    "lognormal": lambda location, scale: stats.lognorm(scale, scale=np.exp(location)),
    "chi_square": stats.chi2,
    "inv_chi_square": lambda degrees: stats.invgamma(degrees / 2, scale=0.5),
    "scaled_inv_chi_square": lambda degrees, scale: stats.invgamma(degrees / 2, scale=degrees * scale**2 / 2),
    "exponential": lambda rate: stats.expon(scale=1 / rate),
    "gamma": lambda shape, rate: stats.gamma(shape, scale=1 / rate),
    "inv_gamma": lambda shape, scale: stats.invgamma(shape, scale=scale),
    "weibull": lambda shape, scale: stats.weibull_min(shape, scale=scale),
    "frechet": lambda shape, scale: stats.invweibull(shape, scale=scale),
    "rayleigh": lambda scale: stats.rayleigh(scale=scale),
    "loglogistic": lambda scale, shape: stats.fisk(shape, scale=scale),
    "pareto": lambda minimum, shape: stats.pareto(shape, scale=minimum),
    "pareto_type_2": lambda location, scale, shape: stats.lomax(shape, location, scale),
    "beta": stats.beta,
    "beta_proportion": lambda mean, precision: stats.beta(mean * precision, (1 - mean) * precision),
    "von_mises": lambda location, concentration: stats.vonmises(concentration, location),
    "uniform": lambda low, high: stats.uniform(low, high - low),
    "bernoulli": stats.bernoulli,
    "bernoulli_logit": lambda logit: stats.bernoulli(_expit(logit)),
    "binomial": lambda trials, probability: stats.binom(trials.astype(int), probability),
    "binomial_logit": lambda trials, logit: stats.binom(trials.astype(int), _expit(logit)),
    "beta_binomial": lambda trials, a, b: stats.betabinom(trials.astype(int), a, b),
    "discrete_range": lambda low, high: stats.randint(low.astype(int), high.astype(int) + 1),
    "poisson": stats.poisson,
    "poisson_log": lambda log_rate: stats.poisson(np.exp(log_rate)),
    "neg_binomial": lambda shape, rate: _create_negative_binomial(shape / rate, shape),
    "neg_binomial_2": _create_negative_binomial,
    "neg_binomial_2_log": lambda log_mean, precision: _create_negative_binomial(np.exp(log_mean), precision),
    "categorical": Categorical,
    "categorical_logit": lambda logits: Categorical(special.softmax(logits, axis=-1)),
    "categorical_logit_glm": lambda logits, intercepts: Categorical(
        special.softmax(logits + intercepts, axis=-1)
    ),
    "ordered_logistic": _create_ordinal(_expit),
    "ordered_probit": _create_ordinal(special.ndtr),
    "multinomial": Multinomial,
    "multinomial_logit": lambda logits, totals: Multinomial(special.softmax(logits, axis=-1), totals),
    "dirichlet": Dirichlet,
    "multi_normal": lambda location, covariance: Elliptical(location, np.linalg.cholesky(covariance)),
    "multi_normal_cholesky": Elliptical,
    "multi_normal_prec": lambda location, precision: Elliptical(location, _invert_factor(precision)),
    "multi_student_t": lambda degrees, location, scale: Elliptical(
        location, np.linalg.cholesky(scale), degrees
    ),
    "multi_student_t_cholesky": lambda degrees, location, factor: Elliptical(location, factor, degrees),
}
"""A function of Stan's arguments for each family. A multinomial takes each event's total count as well."""
