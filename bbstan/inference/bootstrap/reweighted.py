"""The base class of the results of `bootstrap` and `bootstrap_statistic`: their weights and intervals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from bbstan.data import read_column
from bbstan.inference.bootstrap.bca import compute_bca_interval
from bbstan.inference.calibration.intervals import Calibration
from bbstan.model.weighted.design import split_cluster_factors
from bbstan.model.weighted.weights import RandomWeights, WeightScheme
from bbstan.numerics.arrays import Floats
from bbstan.results.draws import Draws, get_fields
from bbstan.results.storage import ResultRecord
from bbstan.results.weight_records import decode_weights, encode_weights
from bbstan.runtime.validation import validate_integer


def get_design_settings(cluster: Any, strata: Any, block: int | None) -> dict[str, Any]:
    """Return the options of the sampling design as plain data, which later changes to the arguments cannot alter."""

    def copy_labels(option: str, labels: Any) -> Any:
        is_name = labels is None or isinstance(labels, str)
        return labels if is_name else np.array(read_column({option: labels}, option))

    factors = [copy_labels("cluster", factor) for factor in split_cluster_factors(cluster)] or [None]
    cluster = factors if len(factors) > 1 else factors[0]
    return {"block": block, "cluster": cluster, "strata": copy_labels("strata", strata)}


def get_weight_settings(scheme: WeightScheme, cluster: Any, strata: Any, block: int | None) -> dict[str, Any]:
    """Return the options from which the same weights can be generated again."""
    weights = scheme.kind if isinstance(scheme, RandomWeights) else scheme.values
    return {"weights": weights, **get_design_settings(cluster, strata, block)}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ReweightedDraws(Draws):
    """Draws of which row b is a statistic of the data under the weights `weights(b)`."""

    scheme: WeightScheme
    estimate: Floats
    """Each column at unit weights."""
    acceleration: Floats
    """Each column's, for the BCa interval. NaN where that does not apply, and the percentile interval is used."""
    calibration: Calibration | None = None
    """None for weights that the user gave, and for a result saved without one. The default interval is then raw."""

    def to_record(self) -> ResultRecord:
        return super().to_record() | {
            "weights": encode_weights(self.scheme),
            "estimate": self.estimate,
            "acceleration": self.acceleration,
            "calibration": self.calibration and self.calibration.to_record(),
        }

    @staticmethod
    def from_record(record: ResultRecord) -> ReweightedDraws:
        return ReweightedDraws(
            **get_fields(Draws.from_record(record)),
            scheme=decode_weights(record["weights"]),
            estimate=record["estimate"],
            acceleration=record["acceleration"],
            calibration=Calibration.from_record(record.get("calibration")),
        )

    def weights(self, draw: int | None = None) -> Floats:
        """The weights behind the draws, in the order of the data's rows.

        Parameters
        ----------
        draw : int, optional
            One draw, counted from 0. By default all.

        Returns
        -------
        ndarray
            Of shape (observations,) for one draw, else (draws, observations).

        Examples
        --------
        >>> fit.weights(0).mean()
        """
        if draw is None:
            return self.scheme.get_rows(0, len(self)).copy()
        draw = validate_integer("draw", draw, 0, len(self) - 1)
        return self.scheme.get_rows(draw, draw + 1)[0].copy()

    @property
    def default_interval(self) -> str:
        return "calibrated" if self.calibration else "percentile"

    def _compute_weight_skewness(self) -> float:
        if isinstance(self.scheme, RandomWeights):
            return 2.0 if self.scheme.kind == "dirichlet" else 1.0
        deviations = self.scheme.values - self.scheme.values.mean()
        return float(np.mean(deviations**3) / deviations.var() ** 1.5) if deviations.any() else 1.0

    def _compute_interval(self, indices: list[int], level: float, interval: str) -> tuple[Floats, Floats]:
        if interval == "calibrated":
            limits = np.array(super()._compute_interval(indices, level, "percentile"))
            low, high = (
                self.calibration.widen_interval(indices, level, self.estimate[indices], limits)
                if self.calibration
                else limits
            )
            return low, high
        if interval != "bca":
            return super()._compute_interval(indices, level, interval)
        skewness = self._compute_weight_skewness()
        by_column = [
            compute_bca_interval(
                self.values[:, index], self.estimate[index], self.acceleration[index], level, skewness
            )
            for index in indices
        ]
        low, high = np.reshape(by_column, (-1, 2)).T
        return low, high
