"""The result of a Gaussian fit: its draws, and the distribution that they came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from bbstan.errors import UnsupportedModelError
from bbstan.inference.gaussian_draws.checks import check_importance_weights, check_modes, check_truncation
from bbstan.inference.gaussian_draws.drawing import build_draw_fields
from bbstan.model.base import BaseModel
from bbstan.numerics.arrays import Floats, to_row_matrix
from bbstan.numerics.gaussian import Gaussian
from bbstan.numerics.psis import PSIS, smooth_importance_ratios
from bbstan.results.diagnostics import Diagnostic, Severity, summarize_evidence
from bbstan.results.draws import Draws, get_fields
from bbstan.results.storage import ResultRecord
from bbstan.runtime.seeds import resolve_seed


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GaussianDraws(Draws):
    """A Gaussian on the unconstrained space, mapped to the parameters and truncated to the posterior's support."""

    gaussian: Gaussian
    points: Floats
    """The draws on the unconstrained scale."""
    log_ratios: Floats
    """The log importance ratio of each evaluated point. The points at minus infinity were rejected and replaced."""
    rejection: str
    """The reason for the first rejection, with advice."""
    mode_log_masses: Floats | None
    """Laplace's estimate for each known mode, the nearest to the fit first. None if there was no search."""

    def to_record(self) -> ResultRecord:
        return super().to_record() | {
            "kind": "gaussian",
            "gaussian": {"location": self.gaussian.location, "scale": self.gaussian.scale},
            "points": self.points,
            "log_ratios": self.log_ratios,
            "rejection": self.rejection,
            "mode_log_masses": self.mode_log_masses,
        }

    @staticmethod
    def from_record(record: ResultRecord) -> GaussianDraws:
        return GaussianDraws(
            **get_fields(Draws.from_record(record)),
            gaussian=Gaussian(location=record["gaussian"]["location"], scale=record["gaussian"]["scale"]),
            points=record["points"],
            log_ratios=record["log_ratios"],
            rejection=record["rejection"],
            mode_log_masses=record["mode_log_masses"],
        )

    @property
    def fitted_model(self) -> BaseModel:
        """The model on whose unconstrained parameters the Gaussian lies."""
        return self.model

    @property
    def location(self) -> Floats:
        """The mean on the unconstrained scale."""
        return self.gaussian.location.copy()

    @property
    def scale(self) -> Floats:
        """The Cholesky factor of the covariance on the unconstrained scale. For a mean-field fit, the sds."""
        return self.gaussian.scale.copy()

    @property
    def covariance(self) -> Floats:
        """The covariance matrix on the unconstrained scale."""
        return np.diag(self.scale**2) if self.gaussian.mean_field else self.scale @ self.scale.T

    def sample(self, draws: int = 4000, seed: int | None = None) -> Self:
        """Draw again from the same fit.

        Parameters
        ----------
        draws : int
        seed : int, optional
            By default one is drawn and reported.

        Returns
        -------
        GaussianDraws
            A result of the same kind. Its `settings` hold the seed of the fit itself as ``fit_seed``.

        Examples
        --------
        >>> more = bbstan.laplace(model, seed=1).sample(10_000, seed=2)
        """
        settings = {"fit_seed": self.seed, **self.settings}
        fields = build_draw_fields(
            self.method,
            self.fitted_model,
            self.gaussian,
            self.model.validate_draw_count(draws),
            resolve_seed(seed),
            settings,
        )
        return replace(self, **fields)

    def log_density(self, values: ArrayLike | Mapping[str, Any]) -> Any:
        """Return the fit's normalised log density at parameter values.

        Parameters
        ----------
        values : mapping or array_like
            Each parameter's value by name, or one flat row of values, or many rows.

        Returns
        -------
        float or ndarray
            One number a row, which is minus infinity outside the constraints.

        Examples
        --------
        >>> bbstan.laplace(model, seed=1).log_density({"a": 2, "b": 0.5, "sigma": 1})
        """
        bijector = self.fitted_model.bijector
        if not bijector.is_invertible:
            raise UnsupportedModelError(
                "Many points give the same unit_vector, so the fit has no density in closed form. Use its draws."
            )
        flat = bijector.flatten(values) if isinstance(values, Mapping) else values
        points = bijector.unconstrain(to_row_matrix(flat, len(bijector.columns)))
        inside = np.asarray(np.isfinite(points).all(axis=1))
        if self._rejected_share:
            inside[inside] = np.isfinite(self.fitted_model.log_density(points[inside]))
        log_densities = np.full(len(points), -np.inf)
        log_densities[inside] = (
            self.gaussian.compute_log_density(self.gaussian.to_noise(points[inside]))
            - bijector.log_jacobian(points[inside])
            - np.log1p(-self._rejected_share)
        )
        return log_densities if np.ndim(flat) == 2 else float(log_densities[0])

    @property
    def pareto_k(self) -> float:
        """The tail shape of the importance ratios. Above 0.7, the fit has too little density somewhere."""
        return self._psis.pareto_k

    @property
    def diagnostics(self) -> Mapping[str, Any]:
        return {
            "pareto_k": self.pareto_k,
            "efficiency": self._efficiency,
            "rejected_share": self._rejected_share,
        }

    @property
    def diagnostic_records(self) -> list[Diagnostic]:
        evidence = summarize_evidence(self._list_checks())
        if not (rejected_count := int(np.isinf(self.log_ratios).sum())):
            return [evidence]
        template = (
            "{value:,} of {total:,} points were drawn again, since the density is zero there {explanation}"
        )
        details = {"total": len(self.log_ratios), "explanation": self.rejection}
        return [
            Diagnostic("gaussian.rejections", Severity.INFO, template, rejected_count, details=details),
            evidence,
        ]

    @cached_property
    def _psis(self) -> PSIS:
        return smooth_importance_ratios(self.log_ratios)

    @property
    def _rejected_share(self) -> float:
        return float(np.isinf(self.log_ratios).mean())

    @property
    def _efficiency(self) -> float:
        """The effective sample size of the importance weights, over the number of draws."""
        return float(1 / np.exp(2 * self._psis.log_weights).sum() / np.isfinite(self.log_ratios).sum())

    def _list_checks(self) -> list[Diagnostic]:
        checks = [
            check_modes(self.mode_log_masses),
            check_importance_weights(self.pareto_k, self._efficiency, len(self.log_ratios)),
        ]
        return [*checks, check_truncation(self._rejected_share)] if self._rejected_share else checks
