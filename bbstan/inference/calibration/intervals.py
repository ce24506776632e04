"""`Calibration`, the stored quantities from which a calibrated interval of any level is computed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from bbstan.inference.calibration.thresholds import THRESHOLDS
from bbstan.numerics.arrays import Floats
from bbstan.numerics.student_t import compute_t_multipliers
from bbstan.results.diagnostics import Diagnostic, Severity
from bbstan.results.storage import ResultRecord


@dataclass(frozen=True)
class Calibration:
    """Each array has an entry for each column on its last axis."""

    standard_error: Floats
    """Corrected for leverage. NaN where the column gets no interval."""
    linear_sd: Floats
    """The part of the uncorrected spread that `standard_error` replaces."""
    degrees_of_freedom: Floats
    bias: Floats
    """The interval extends up to this much further on the opposite side. It is 0 except for scales and ratios."""
    bounds: Floats
    """The lower and the upper limit of the support."""
    unit_count: int
    unit_name: str
    """One of "observation", "group", "cluster" or "block"."""
    withheld: Sequence[Diagnostic] = ()
    """Why columns get no interval. Each lists them in `details["columns"]`."""

    def to_record(self) -> ResultRecord:
        return {
            "standard_error": self.standard_error,
            "linear_sd": self.linear_sd,
            "degrees_of_freedom": self.degrees_of_freedom,
            "bias": self.bias,
            "bounds": self.bounds,
            "unit_count": self.unit_count,
            "unit_name": self.unit_name,
            "withheld": [diagnostic.to_record() for diagnostic in self.withheld],
        }

    @staticmethod
    def from_record(record: ResultRecord | None) -> Calibration | None:
        """Invert `to_record`. A result that was saved without a calibration has None."""
        if record is None:
            return None
        return Calibration(
            standard_error=record["standard_error"],
            linear_sd=record["linear_sd"],
            degrees_of_freedom=record["degrees_of_freedom"],
            bias=record["bias"],
            bounds=record["bounds"],
            unit_count=record["unit_count"],
            unit_name=record["unit_name"],
            withheld=list(map(Diagnostic.from_record, record["withheld"])),
        )

    @property
    def diagnostic_records(self) -> list[Diagnostic]:
        """The number of units, and the reasons for any missing interval."""
        degrees = self.degrees_of_freedom[self.standard_error > 0]
        template = "Intervals are calibrated for {value:,} {unit}s"
        template += ", with at least {degrees:,.1f} effective degrees of freedom." if len(degrees) else "."
        details = {"unit": self.unit_name, "degrees": float(degrees.min(initial=self.unit_count))}
        summary = Diagnostic("interval.calibrated", Severity.INFO, template, self.unit_count, details=details)
        return [summary, *self.withheld]

    def compute_interval(self, indices: list[int], level: float, centre: Floats) -> Floats:
        """Return the limits of `centre` plus or minus t times `standard_error`, on a scale that respects the bounds."""
        return self._clip(
            indices, centre + np.array([[-1], [1]]) * self._compute_t_distances(indices, level, centre)
        )

    def widen_interval(self, indices: list[int], level: float, centre: Floats, limits: Floats) -> Floats:
        """Widen the percentile `limits`, of shape (2, columns).

        Each squared distance from `centre` gains the amount by which that of the t interval exceeds that of the
        uncorrected normal one. The draws' skewness is kept, and the gain vanishes with many balanced units.
        """
        centre, z = centre.clip(*limits), NormalDist().inv_cdf((1 + level) / 2)
        uncorrected = self._compute_distances(indices, centre, z * self.linear_sd[indices])
        t_distances = self._compute_t_distances(indices, level, centre)
        gains = np.maximum(np.square(t_distances) - np.square(uncorrected), 0)
        distances = np.sqrt(np.square(limits - centre) + gains)
        # With few degrees of freedom the draws' skewness is mostly noise, so neither side may fall short.
        distances += self._compute_small_sample_weights(indices) * np.maximum(t_distances - distances, 0)
        widened = self._clip(indices, centre + np.array([[-1], [1]]) * distances)
        return np.where((self.standard_error[indices] == 0) | np.isinf(limits), limits, widened)

    def _clip(self, indices: list[int], limits: Floats) -> Floats:
        return np.asarray(limits.clip(*self.bounds[:, indices]))

    def _compute_t_distances(self, indices: list[int], level: float, centre: Floats) -> Floats:
        multipliers = compute_t_multipliers(self.degrees_of_freedom[indices], level)
        distances = self._compute_distances(indices, centre, multipliers * self.standard_error[indices])
        bias = self.bias[indices] * self._compute_small_sample_weights(indices)
        return np.asarray(distances + np.outer([1, -1], bias).clip(min=0))

    def _compute_small_sample_weights(self, indices: list[int]) -> Floats:
        return np.asarray(np.minimum(1, THRESHOLDS.few_degrees / self.degrees_of_freedom[indices]))

    def _compute_distances(self, indices: list[int], centre: Floats, half_width: Floats) -> Floats:
        """Return the distances below and above `centre` of an interval that is symmetric on the log or logit scale.

        `half_width` is carried to that scale by the delta method. Without bounds, both distances equal it.
        """
        with np.errstate(all="ignore"):
            gaps = np.abs(self.bounds[:, indices] - centre)
            rates = np.minimum(half_width / gaps, THRESHOLDS.max_link_step)
            rates = np.nan_to_num(rates)
            step = rates.sum(axis=0)
            growth = np.where(step > 1e-9, np.expm1(step) / step, 1)
            linked = half_width * growth / (1 + growth * rates)
        # Next to a bound the link is too steep to be trusted, so the interval extends to that bound.
        return np.where(half_width > THRESHOLDS.max_link_step * gaps, np.maximum(gaps, linked), linked)
