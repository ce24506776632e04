"""The posterior's draws, with a robust sd for each column."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bbstan.errors import ArgumentError, WeightingError
from bbstan.inference.calibration.intervals import Calibration
from bbstan.inference.jackknife.calibration import Linearization
from bbstan.inference.jackknife.derived import compute_direct_influence
from bbstan.inference.jackknife.factors import MultiwayDesign
from bbstan.inference.jackknife.observations import Observations
from bbstan.inference.jackknife.thresholds import THRESHOLDS
from bbstan.inference.nuts import NutsDraws
from bbstan.model.stan import require_stan_model
from bbstan.model.weighted.options import ObservationOptions
from bbstan.numerics.arrays import Floats, Ints, get_column_variable
from bbstan.numerics.student_t import compute_t_multipliers
from bbstan.results.diagnostics import Diagnostic, Severity, wrap_notes
from bbstan.results.draws import get_fields
from bbstan.results.storage import ResultRecord

if TYPE_CHECKING:
    import pandas as pd

    from bbstan.inference.jackknife.influence_table import Influence


def select_population_columns(run: NutsDraws) -> list[int]:
    """Return the indices of the parameters that are neither group effects nor constant."""
    parameters = run.values[:, : run.parameter_count]
    is_varying = parameters.std(axis=0) > 1e-12 * np.abs(parameters[0])
    return [
        index
        for index in np.flatnonzero(is_varying).tolist()
        if get_column_variable(run.stan_columns[index]) not in run.group_effects
    ]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class JackknifeDraws(NutsDraws):
    """The rows are draws from the posterior. The robust results are in `summary` and `influence`.

    Attributes
    ----------
    robust_sd : ndarray
        For each column, how much its estimate would vary over new data. NaN where the data cannot show that.
    robust_sd_mcse, robust_sd_sampling_error : ndarray
        Its standard errors: due to the finite number of draws, and of observations.
    """

    robust_sd: Floats
    robust_sd_mcse: Floats
    robust_sd_sampling_error: Floats
    chain_count: int
    unit_count: int
    """The number of independent observations, groups, clusters or blocks."""
    degrees_of_freedom: int
    effective_unit_counts: Floats
    """For each parameter, how many of those hold its information. NaN where that was not measured."""
    description: Sequence[str]
    """The weighted model's description of the observations."""
    immobile: Ints
    """The indices of the columns that one or two observations determine alone."""
    limitations: Sequence[Diagnostic]
    """The reasons why the jackknife can miss variation in these data, as clauses."""
    calibration: Calibration | None = None
    """None for a result that was saved without one, which keeps its uncalibrated intervals."""
    cluster_labels: list[Any] | None = None
    """Each cluster's label in the user's data."""

    def to_record(self) -> ResultRecord:
        record = super().to_record()
        # An external run has the same draws as this result, so only its seed and settings are stored.
        run = record["settings"].pop("fit", None)
        return record | {
            "kind": "jackknife",
            "external_run": None
            if run is None
            else {"seed": run.seed, "settings": run.to_record()["settings"]},
            "robust_sd": self.robust_sd,
            "robust_sd_mcse": self.robust_sd_mcse,
            "robust_sd_sampling_error": self.robust_sd_sampling_error,
            "chain_count": self.chain_count,
            "unit_count": self.unit_count,
            "degrees_of_freedom": self.degrees_of_freedom,
            "effective_unit_counts": self.effective_unit_counts,
            "description": self.description,
            "high_leverage_columns": self.immobile,
            "limitations": [limitation.to_record() for limitation in self.limitations],
            "calibration": self.calibration and self.calibration.to_record(),
            "cluster_labels": self.cluster_labels,
        }

    @staticmethod
    def from_record(record: ResultRecord) -> JackknifeDraws:
        draws = NutsDraws.from_record(record)
        if external := record["external_run"]:
            run = replace(draws, method="sample", seed=external["seed"], settings=external["settings"])
            draws = replace(draws, settings={**draws.settings, "fit": run})
        return JackknifeDraws(
            **get_fields(draws),
            robust_sd=record["robust_sd"],
            robust_sd_mcse=record["robust_sd_mcse"],
            robust_sd_sampling_error=record["robust_sd_sampling_error"],
            chain_count=record["chain_count"],
            unit_count=record["unit_count"],
            degrees_of_freedom=record["degrees_of_freedom"],
            effective_unit_counts=record["effective_unit_counts"],
            description=record["description"],
            immobile=record["high_leverage_columns"],
            limitations=list(map(Diagnostic.from_record, record["limitations"])),
            calibration=Calibration.from_record(record.get("calibration")),
            cluster_labels=record.get("cluster_labels"),
        )

    @property
    def calibrated_sd(self) -> Floats:
        """Each column's standard error, corrected for leverage. NaN where the column gets no interval."""
        return self.calibration.standard_error if self.calibration else self.robust_sd

    @property
    def effective_degrees_of_freedom(self) -> Floats:
        """The degrees of freedom of each column's `calibrated_sd`."""
        if self.calibration:
            return self.calibration.degrees_of_freedom
        return np.full(len(self.robust_sd), float(self.degrees_of_freedom))

    @property
    def default_interval(self) -> str:
        return "calibrated"

    @property
    def chains(self) -> int:
        return self.chain_count

    @cached_property
    def diagnostics(self) -> Mapping[str, Any]:
        return {**super().diagnostics, "units": self.unit_count}

    def influence(self, column: str) -> Influence:
        """Each unit's influence on one posterior mean: the mean with the unit, minus the mean without it.

        The units are the observations, groups or clusters that were weighted. This evaluates the log likelihood
        again, and refits without the units of the highest leverage and influence.

        Parameters
        ----------
        column : str
            Such as ``"sigma"`` or ``"b[2]"``.

        Returns
        -------
        Influence
            A pandas Series, indexed by the unit's label, or else its number from 1. Rows that `drop_missing`
            dropped keep their numbers. With crossed factors the index is (factor, level). Its `plot` shows the largest.

        Examples
        --------
        >>> robust.influence("b").abs().nlargest(3)
        >>> robust.influence("b").plot()
        """
        from bbstan.inference.jackknife.influence_table import Influence, compute_level_influences

        index, observations = self._select_element(column), self._observations
        if reason := observations.outputs.unweightable.get(column.partition("[")[0]):
            raise WeightingError(reason)
        if self.calibration:
            design = observations.create_design(*map(self.settings.get, ("cluster", "strata", "block")))
            if isinstance(design, MultiwayDesign) and design.has_labels:
                changes, labels = compute_level_influences(self, design, self.seed, index)
                return Influence(changes, labels, name=self._format_titles([index])[0])
        covariances = observations.build_covariances(self)
        influences: Any = covariances.estimate_by_batch(self.values[:, [index]], np.asarray).mean(axis=0)[
            :, 0
        ]
        influences += compute_direct_influence(observations, covariances.points, index, self.seed)
        unit_of_weight, labels = self._label_units()
        influences = np.bincount(unit_of_weight, influences, len(labels))
        if self.calibration and (
            linearization := Linearization.from_draws(
                observations, covariances.points, self.values[:, [index]]
            )
        ):
            influences = linearization.correct_influences(influences, unit_of_weight)
        return Influence(influences, labels, name=self._format_titles([index])[0])

    def _label_units(self) -> tuple[Ints, pd.Index]:
        """Return the index of each weight's cluster, group or row, and the labels of those."""
        import pandas as pd

        weighted, marginal = self._observations.weighted, self._observations.marginal
        units = weighted.units
        if self.cluster_labels is not None:
            clusters = weighted.create_design(self.settings["cluster"]).clusters
            assert clusters is not None
            return clusters, pd.Index(self.cluster_labels, name="cluster")
        # A row of counts has several weights.
        unit_of_weight = np.arange(len(units)) if units.samples.any() else units.rows
        numbers = np.arange(unit_of_weight.max() + 1)
        if marginal:
            for name in marginal.effects if self.calibration else ():
                for axis in self.record.labels.get(name, ()):
                    if axis is not None and len(axis) == len(numbers):
                        return unit_of_weight, pd.Index(list(axis), name="group")
            is_row = np.array_equal(np.asarray(marginal.group_of_row), numbers)
        else:
            is_row = len(numbers) == units.rows.max() + 1
        numbers = self._restore_row_indices(numbers) if is_row else numbers
        return unit_of_weight, pd.Index(numbers + 1, name="group" if marginal else "observation")

    def _restore_row_indices(self, rows: Ints) -> Ints:
        """Convert indices among the retained rows to indices in the user's data. Each outcome may repeat the rows."""
        is_complete = self.record.complete_rows
        if is_complete is None or len(rows) % is_complete.sum():
            return rows
        return np.flatnonzero(np.tile(is_complete, len(rows) // is_complete.sum()))

    @cached_property
    def _observations(self) -> Observations:
        return Observations.from_model(
            require_stan_model(self.model), ObservationOptions.from_settings(self.settings)
        )

    def _compute_statistics(self, indices: list[int], level: float, interval: str) -> dict[str, Floats]:
        if interval not in ("calibrated", "percentile"):
            raise ArgumentError(
                f"The jackknife has no {interval} interval. Leave out interval, or give 'percentile' for the mean "
                "plus or minus an uncalibrated multiple of robust_sd."
            )
        posterior = super()._compute_statistics(indices, level, "percentile")
        tail, robust_sd = (1 - level) / 2, self.robust_sd[indices]
        half_width = (
            compute_t_multipliers(np.array([self.degrees_of_freedom], dtype=float), level) * robust_sd
        )
        limits = posterior["mean"] + np.outer([-1, 1], half_width)
        if self.calibration and interval == "calibrated":
            limits = self.calibration.compute_interval(indices, level, posterior["mean"])
        return {
            "mean": posterior["mean"],
            "sd": posterior["sd"],
            "robust_sd": robust_sd,
            "robust_sd_mcse": self.robust_sd_mcse[indices],
            f"robust_{100 * tail:.4g}%": limits[0],
            f"robust_{100 * (1 - tail):.4g}%": limits[1],
            **{name: posterior[name] for name in ("mcse", "ess_bulk", "r_hat")},
        }

    @cached_property
    def population_columns(self) -> list[int]:
        return select_population_columns(self)

    @property
    def high_leverage_parameters(self) -> list[str]:
        """The parameters whose information lies in so few observations that `robust_sd` understates their error."""
        # With few observations in all, only an uneven split is reported.
        limit = min(THRESHOLDS.min_effective_units, self.unit_count / 2)
        return [self.columns[index] for index in np.flatnonzero(self.effective_unit_counts < limit)]

    @property
    def diagnostic_records(self) -> list[Diagnostic]:
        records = wrap_notes("weighting", self.description)
        if self.calibration:
            records += self.calibration.diagnostic_records
        if self.limitations:
            template = "robust_sd can be too small: {causes}."
            if any(limitation.code == "jackknife.row_fallback" for limitation in self.limitations):
                template += " It is therefore never below sd."
            records.append(
                Diagnostic("jackknife.limited", Severity.WARNING, template, causes=tuple(self.limitations))
            )
        if self.unit_count < (limit := THRESHOLDS.min_reliable_units):
            template = "With only {value} independent observations, robust_sd is imprecise and tends to be too small."
            if self.calibration:
                template += " The interval allows for that."
            records.append(
                Diagnostic("jackknife.few_units", Severity.WARNING, template, self.unit_count, limit)
            )
        return [*records, *self._check_leverage(), *super().diagnostic_records, *self._check_sd_ratios()]

    def _check_leverage(self) -> list[Diagnostic]:
        records, immobile = [], [self.columns[index] for index in self.immobile]
        if immobile:
            template = (
                "There is no robust_sd for {columns}: one or two observations, or identical counted ones, determine it "
                "alone, so the data cannot show how it would vary. Use sd there."
            )
            records.append(
                Diagnostic("jackknife.immobile", Severity.ERROR, template, details={"columns": immobile})
            )
        if columns := [name for name in self.high_leverage_parameters if name not in immobile]:
            template = (
                "robust_sd and influence can be far too small for {columns}: a few observations of high leverage "
                "hold most of the information."
            )
            if self.calibration:
                template = (
                    "robust_sd can be far too small for {columns}: a few observations of high leverage hold most "
                    "of the information. Use the interval."
                )
            count, limit = float(np.nanmin(self.effective_unit_counts)), THRESHOLDS.min_effective_units
            records.append(
                Diagnostic(
                    "jackknife.high_leverage", Severity.WARNING, template, count, limit, {"columns": columns}
                )
            )
        return records

    def _check_sd_ratios(self) -> list[Diagnostic]:
        parameters, limit = self.values[:, : self.parameter_count], THRESHOLDS.notable_sd_ratio
        with np.errstate(all="ignore"):
            ratios = self.robust_sd[: self.parameter_count] / parameters.std(axis=0)
        ratios[~np.isfinite(ratios) | (np.ptp(parameters, axis=0) < 1e-12)] = 1
        records = []
        if ratios.max() > limit:
            template = (
                "robust_sd is up to {value:.1f} times sd, for {column}: the posterior may be overconfident."
            )
            details = {"column": self.columns[ratios.argmax()]}
            records.append(
                Diagnostic("jackknife.wider", Severity.WARNING, template, ratios.max(), limit, details)
            )
        if ratios.min() < 1 / limit:
            template = (
                "robust_sd is as little as {value:.2g} times sd, for {column}. It counts only the variation in the "
                "data, and none of the prior's uncertainty: the larger of the two is safer."
            )
            details = {"column": self.columns[ratios.argmin()]}
            records.append(
                Diagnostic("jackknife.narrower", Severity.INFO, template, ratios.min(), 1 / limit, details)
            )
        return records
