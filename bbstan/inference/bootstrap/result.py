"""Bootstrap draws, with a description of the weighting and the status of each fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bbstan.errors import ArgumentError
from bbstan.inference.bootstrap.objective import build_objective
from bbstan.inference.bootstrap.reweighted import ReweightedDraws
from bbstan.model.weighted.density import MAX_BATCH_ELEMENTS, WeightedDensity
from bbstan.model.weighted.options import ObservationOptions
from bbstan.model.weighted.weights import draw_prior_weights
from bbstan.numerics.arrays import Bools, Floats, to_row_matrix
from bbstan.results.diagnostics import Diagnostic, wrap_notes
from bbstan.results.draws import get_fields
from bbstan.results.storage import ResultRecord


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BootstrapDraws(ReweightedDraws):
    """The result of `bootstrap`: row b is the optimum under the weights `weights(b)`.

    Attributes
    ----------
    weighted : str
        What was weighted: the outcome, the count and the lines.
    points : ndarray
        The draws on the unconstrained scale.
    starts : ndarray
        The parameter values from which each draw's optimum was found.
    failed, on_bound : ndarray of bool
        Which draws have no optimum, and which lie on a bound.
    unweightable : sequence of str
        The variables that summarise the observations in a way that cannot be weighted. They are NaN.
    immobile : sequence of str
        The columns that the data do not identify, the weights can hardly move, or a bound or penalty holds. The
        summary gives them no interval.
    """

    weighted: str
    points: Floats
    starts: Floats
    failed: Bools
    on_bound: Bools
    unweightable: Sequence[str]
    immobile: Sequence[str]
    metrics: Mapping[str, Any]
    """The diagnostics that the other fields do not give."""
    run_diagnostics: Sequence[Diagnostic]
    """The diagnostics that are printed after `weighted`. The last is the evidence."""

    def to_record(self) -> ResultRecord:
        return super().to_record() | {
            "kind": "bootstrap",
            "description": self.weighted,
            "points": self.points,
            "starts": self.starts,
            "failed": self.failed,
            "on_bound": self.on_bound,
            "unweightable": self.unweightable,
            "suppressed_intervals": self.immobile,
            "metrics": self.metrics,
            "diagnostics": [diagnostic.to_record() for diagnostic in self.run_diagnostics],
        }

    @staticmethod
    def from_record(record: ResultRecord) -> BootstrapDraws:
        return BootstrapDraws(
            **get_fields(ReweightedDraws.from_record(record)),
            weighted=record["description"],
            points=record["points"],
            starts=record["starts"],
            failed=record["failed"],
            on_bound=record["on_bound"],
            unweightable=record["unweightable"],
            immobile=record["suppressed_intervals"],
            metrics=record["metrics"],
            run_diagnostics=list(map(Diagnostic.from_record, record["diagnostics"])),
        )

    @property
    def prior_weights(self) -> Floats:
        """The prior's weight in each draw."""
        return draw_prior_weights(self.settings["prior_weight"], self.seed, 0, len(self))

    @property
    def optimum(self) -> dict[str, float]:
        """The parameters at the full-data optimum."""
        return dict(zip(self.columns, self.estimate[: self.parameter_count].tolist(), strict=False))

    @property
    def diagnostics(self) -> Mapping[str, Any]:
        return {**self.metrics, "failed": int(self.failed.sum()), "on_bound": int(self.on_bound.sum())}

    @property
    def diagnostic_records(self) -> list[Diagnostic]:
        calibration = self.calibration.diagnostic_records if self.calibration else []
        return [*wrap_notes("weighting", [self.weighted]), *calibration, *self.run_diagnostics]

    @cached_property
    def _density(self) -> WeightedDensity:
        settings = self.settings
        options = ObservationOptions.from_settings(settings)
        weighted, _ = build_objective(self.model, options, settings["jacobian"], settings["prior_weight"])
        return weighted.density

    def log_density_gradient(self, points: ArrayLike) -> tuple[Floats, Floats]:
        """Evaluate the objective that each draw maximised, and its gradient. This loads the weighted program again.

        Parameters
        ----------
        points : array_like
            One unconstrained point for each draw. Row b is evaluated under the weights of draw b.

        Returns
        -------
        log_densities, gradients : ndarray

        Examples
        --------
        >>> abs(fit.log_density_gradient(fit.points)[1]).max() < 0.01
        """
        points = to_row_matrix(points, self.points.shape[1])
        if len(points) != len(self):
            raise ArgumentError(f"Give one point for each of the {len(self):,} draws, not {len(points):,}.")
        density, prior_weight_column, batches = self._density, self.prior_weights[:, None], []
        batch_size = max(1, MAX_BATCH_ELEMENTS // density.weight_count)
        for start in range(0, len(self), batch_size):
            stop = min(start + batch_size, len(self))
            weights = self.scheme.get_rows(start, stop)
            if density.weight_count > weights.shape[1]:
                weights = np.hstack([weights, prior_weight_column[start:stop]])
            else:
                weights = weights / prior_weight_column[start:stop]
            batches.append(density.bind_weights(weights)(points[start:stop], np.arange(stop - start)))
        log_densities, gradients = zip(*batches, strict=True)
        return np.concatenate(log_densities), np.concatenate(gradients)

    def _compute_interval(self, indices: list[int], level: float, interval: str) -> tuple[Floats, Floats]:
        low, high = super()._compute_interval(indices, level, interval)
        is_suppressed = np.isin([self.columns[index] for index in indices], self.immobile)
        return np.where(is_suppressed, np.nan, low), np.where(is_suppressed, np.nan, high)

    def _check_missing_values(self, indices: list[int]) -> list[Diagnostic]:
        explained = {index for name in self.unweightable for index in self._variable_columns.get(name, ())}
        return super()._check_missing_values([index for index in indices if index not in explained])
