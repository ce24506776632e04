"""Mixtures of Student t distributions, and their fit to weighted points by EM (Cappé et al., 2008)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import lgamma, log, pi
from typing import NamedTuple

import numpy as np

from bbstan.numerics.arrays import Floats, Ints
from bbstan.numerics.gaussian import TINY, compute_whitener
from bbstan.numerics.resampling import resample_systematic
from bbstan.numerics.rowwise import compute_row_dots, compute_row_norms


class _MixtureSettings(NamedTuple):
    tail_share: float = 0.1
    tail_df: float = 2.0
    """This share of each component has these degrees of freedom, which keeps importance ratios bounded."""
    base_df: float = 12.0
    """A component starts with base_df + dims degrees of freedom, and may be fitted up to base_df + 2 * dims. In many
    dimensions, fewer would put most draws at the wrong radius."""
    candidate_dfs: tuple[float, ...] = (5.0, 8.0, 13.0, 20.0, 32.0, 50.0, 80.0, 130.0, 200.0, 500.0)
    min_variance_ratio: float = 1e-12
    """The smallest eigenvalue of an EM update over its largest, so that the update has full rank."""
    max_condition_number: float = 1e13
    """Of a row-equilibrated scale. Along an improper ridge, EM would stretch the scale until it is singular."""
    share_pseudocount: float = 0.02
    """Added to each share in an EM update, so that no component vanishes."""


_SETTINGS = _MixtureSettings()


def log_sum_exp(terms: Floats) -> Floats:
    """Return the log of the sum of the exponentials along the first axis."""
    maximum = terms.max(axis=0)
    return maximum + np.log(np.exp(terms - maximum).sum(axis=0))


def _compute_t_log_density(squared_norms: Floats, df: float, dims: int) -> Floats:
    """Return the log density of the standard multivariate t at points with these squared norms."""
    constant = lgamma((df + dims) / 2) - lgamma(df / 2) - dims / 2 * log(df * pi)
    return constant - (df + dims) / 2 * np.log1p(squared_norms / df)


@dataclass(frozen=True)
class StudentT:
    """A multivariate t with `df` degrees of freedom, mixed with a small share of a heavier-tailed t."""

    centre: Floats
    scale: Floats
    """`scale @ scale.T` is the scale matrix."""
    df: float

    @classmethod
    def from_gaussian(cls, centre: Floats, scale: Floats) -> "StudentT":
        """Return a t that is close to the Gaussian with this mean and this square root of its covariance."""
        return cls(centre, scale, _SETTINGS.base_df + len(centre))

    @cached_property
    def whitener(self) -> Floats:
        return compute_whitener(self.scale)

    @cached_property
    def _log_determinant(self) -> float:
        return float(np.linalg.slogdet(self.scale)[1])

    def whiten_points(self, points: Floats) -> Floats:
        return (points - self.centre) @ self.whitener.T

    def compute_log_density(self, points: Floats) -> Floats:
        whitened, dims, tail_share = self.whiten_points(points), len(self.centre), _SETTINGS.tail_share
        squared_norms = compute_row_dots(whitened, whitened)
        body = _compute_t_log_density(squared_norms, self.df, dims)
        tail = _compute_t_log_density(squared_norms, _SETTINGS.tail_df, dims)
        # `body - tail` is bounded above, so this cannot overflow, and it is faster than logaddexp.
        return tail + np.log(tail_share + (1 - tail_share) * np.exp(body - tail)) - self._log_determinant

    def draw_points(self, count: int, rng: np.random.Generator) -> Floats:
        dfs = np.where(rng.random(count) < _SETTINGS.tail_share, _SETTINGS.tail_df, self.df)
        whitened = rng.normal(size=(count, len(self.centre))) * np.sqrt(dfs / rng.chisquare(dfs))[:, None]
        return self.centre + whitened @ self.scale.T

    def run_em_step(self, points: Floats, weights: Floats) -> "StudentT":
        """Return the EM update. The change in scale is shrunk by its sampling noise (Ledoit and Wolf, 2004)."""
        whitened, dims = self.whiten_points(points), len(self.centre)
        weights = weights / weights.sum()
        ess = 1 / (weights @ weights)
        # The E step of a t distribution downweights distant points.
        robust_weights = weights * (self.df + dims) / (self.df + compute_row_dots(whitened, whitened))
        robust_weights /= robust_weights.sum()
        shift = robust_weights @ whitened
        whitened = whitened - shift
        change = (whitened.T * robust_weights) @ whitened - np.eye(dims)
        if not np.isfinite(change).all():
            return self
        noise = dims * (dims + 1) / ess
        shrinkage = max(0.0, 1 - noise / max(np.sum(change**2), TINY)) / (1 + dims / ess)
        variances, axes = np.linalg.eigh(np.eye(dims) + shrinkage * change)
        scale = self.scale @ (axes * np.sqrt(variances.clip(_SETTINGS.min_variance_ratio * variances.max())))
        if not np.linalg.cond(scale / compute_row_norms(scale)[:, None], 1) < _SETTINGS.max_condition_number:
            return self
        return replace(self, centre=self.centre + self.scale @ shift, scale=scale)

    def fit_df(self, points: Floats, weights: Floats) -> "StudentT":
        """Return a copy with the candidate degrees of freedom that maximise the weighted likelihood."""
        whitened, dims = self.whiten_points(points), len(self.centre)
        squared_norms = compute_row_dots(whitened, whitened)
        dfs = [df for df in _SETTINGS.candidate_dfs if df <= _SETTINGS.base_df + 2 * dims]
        best_df = max(dfs, key=lambda df: weights @ _compute_t_log_density(squared_norms, df, dims))
        return replace(self, df=best_df)


@dataclass(frozen=True)
class Mixture:
    components: Sequence[StudentT]
    shares: Floats
    """The mixing proportions, which sum to 1."""

    @classmethod
    def from_components(cls, components: Sequence[StudentT]) -> "Mixture":
        """Return the mixture with equal shares."""
        return cls(list(components), np.full(len(components), 1 / len(components)))

    def compute_log_terms(self, points: Floats) -> Floats:
        """Return the log of share times density, with shape (components, points)."""
        log_densities = np.array([component.compute_log_density(points) for component in self.components])
        return log_densities + np.log(self.shares)[:, None]

    def compute_log_density(self, points: Floats) -> Floats:
        if len(self.components) == 1:
            return self.components[0].compute_log_density(points)
        return log_sum_exp(self.compute_log_terms(points))

    def compute_responsibilities(self, points: Floats) -> Floats:
        """Return each component's fraction of the density, with shape (components, points)."""
        log_terms = self.compute_log_terms(points)
        return np.exp(log_terms - log_sum_exp(log_terms))

    def draw_points(self, count: int, rng: np.random.Generator) -> tuple[Floats, Ints]:
        """Return stratified draws and their component indices. Each component's count is exact to within one."""
        indices = resample_systematic(self.shares, count, rng)
        counts = np.bincount(indices, minlength=len(self.components))
        points = [part.draw_points(size, rng) for part, size in zip(self.components, counts, strict=True)]
        return np.concatenate(points), indices

    def run_em_step(self, points: Floats, weights: Floats) -> "Mixture":
        """Return the EM update of every component and share."""
        memberships = self.compute_responsibilities(points) * (weights / weights.sum()) + TINY
        components = [
            component.run_em_step(points, membership)
            for component, membership in zip(self.components, memberships, strict=True)
        ]
        shares = memberships.sum(axis=1) + _SETTINGS.share_pseudocount
        return Mixture(components, shares / shares.sum())

    def add_component(self, component: StudentT, share: float) -> "Mixture":
        """Return a new mixture in which `component` has `share`, and the other shares are scaled down."""
        return Mixture([*self.components, component], np.append(self.shares * (1 - share), share))
