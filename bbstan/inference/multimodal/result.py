"""Draws with the table of modes that they came from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from bbstan.errors import ArgumentError, ConvergenceError
from bbstan.inference.multimodal.importance.basins import Basins
from bbstan.inference.multimodal.importance.masses import MASSES, add_bias_allowance
from bbstan.inference.multimodal.importance.sample import WeightedPoints
from bbstan.inference.multimodal.records import (
    decode_basins,
    decode_importance_sample,
    encode_basins,
    encode_importance_sample,
)
from bbstan.model.base import BaseModel
from bbstan.model.marginal.exact import ExactMarginal, build_exact_marginal
from bbstan.numerics.arrays import Bools, Floats, Ints, to_row_matrix
from bbstan.numerics.optimization import Mode
from bbstan.results.diagnostics import Diagnostic, Severity
from bbstan.results.draws import Draws, get_fields
from bbstan.results.printing import PrintedTable
from bbstan.results.storage import ResultRecord

if TYPE_CHECKING:
    import pandas as pd
    from plotnine import ggplot

_PRINTED_MODES, _PRINTED_COLUMNS = 12, 11
_POINTS_PER_BATCH = 10_000
_MIN_REPORTED_UNSEEN_MASS = 5e-4
"""A smaller mass would print as 0.0%."""
_MIN_REPORTED_NEW_MODE_PROBABILITY = 0.005
"""The search's stopping rule accepts this much after any round."""
_LEGEND = (
    "mass_se is the mass's standard error, and height the log density relative to the highest mode. start_share and "
    "bootstrap_share are how often an optimiser, and the bootstrap, end in the mode."
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MultimodalDraws(Draws):
    """Draws in random order, with the modes that they came from. If the method declined, every draw is NaN.

    Attributes
    ----------
    modes : DataFrame
        One row per mode, heaviest first. `multimodal` describes the columns.
    reliable : bool
        Whether the method's checks passed.
    reason : str
        Why it declined, or "" if it did not.
    points : ndarray
        The draws on the unconstrained scale.
    """

    points: Floats
    failure: Diagnostic | None
    """Why the method declined, if it did."""
    modes: pd.DataFrame
    weighted_points: WeightedPoints | None
    """The importance sample that the draws were resampled from. None if the method declined."""
    basins: Basins
    basin_rows: Ints
    """The row of `modes` that each basin counts towards, or -1."""
    basin_confirmed: Bools
    """Whether each basin's mode was confirmed by its curvature."""
    metrics: Mapping[str, float]

    def to_record(self) -> ResultRecord:
        return super().to_record() | {
            "kind": "multimodal",
            "points": self.points,
            "failure": self.failure.to_record() if self.failure else None,
            "modes": self.modes,
            "importance_sample": encode_importance_sample(self.weighted_points),
            "basins": encode_basins(self.basins),
            "basin_rows": self.basin_rows,
            "basin_confirmed": self.basin_confirmed,
            "metrics": self.metrics,
        }

    @staticmethod
    def from_record(record: ResultRecord) -> MultimodalDraws:
        return MultimodalDraws(
            **get_fields(Draws.from_record(record)),
            points=record["points"],
            failure=Diagnostic.from_record(record["failure"]) if record["failure"] else None,
            modes=record["modes"],
            weighted_points=decode_importance_sample(record["importance_sample"]),
            basins=decode_basins(record["basins"]),
            basin_rows=record["basin_rows"],
            basin_confirmed=record["basin_confirmed"],
            metrics=record["metrics"],
        )

    @property
    def fitted_model(self) -> BaseModel:
        """The posterior that was sampled, and whose points `weighted_points` and `basins` hold."""
        return self.model

    def to_fitted_points(self, points: Floats) -> Floats:
        """Convert points of the program to points of `fitted_model`."""
        return points

    @property
    def reliable(self) -> bool:
        return self.failure is None

    @property
    def reason(self) -> str:
        return str(self.failure or "")

    @property
    def confirmed_modes(self) -> list[Mode]:
        """The modes that have a Laplace approximation, on the unconstrained scale of `fitted_model`."""
        return [
            mode for mode, confirmed in zip(self.basins.modes, self.basin_confirmed, strict=True) if confirmed
        ]

    @property
    def diagnostics(self) -> Mapping[str, Any]:
        """`ess` is of the returned draws. `unseen` estimates the mass of modes that no start reached."""
        return self.metrics

    def mode_of(self, points: ArrayLike) -> Ints:
        """Return the mode that gradient ascent reaches from each point.

        Parameters
        ----------
        points : array_like
            One point on the unconstrained scale, or rows of them.

        Returns
        -------
        ndarray
            Rows of `modes`, with -1 for a NaN point and for one that leads to no listed mode.

        Examples
        --------
        >>> np.bincount(fit.mode_of(fit.points)) / len(fit)
        """
        rows = to_row_matrix(points, self.points.shape[1])
        is_finite, mode_rows = np.isfinite(rows).all(axis=1), np.full(len(rows), -1)
        mode_rows[is_finite] = self.basin_rows[
            self.basins.assign_points(self.fitted_model.target, self.to_fitted_points(rows[is_finite]))
        ]
        return mode_rows

    def probability(self, column: str, low: float = -np.inf, high: float = np.inf) -> tuple[float, float]:
        """Estimate the posterior probability that low < column <= high, from all the weighted points.

        Parameters
        ----------
        column : str
            One element of a parameter, transformed parameter or generated quantity, such as ``"mu[1]"``.
        low, high : float
            The interval's ends.

        Returns
        -------
        estimate, standard_error : float
            Both are NaN if the method declined.

        Examples
        --------
        >>> estimate, standard_error = fit.probability("theta", low=0)
        """
        chosen = self._select_columns(column)
        if len(chosen) != 1:
            example = f", such as {self.columns[chosen[0]]}" if chosen else ""
            raise ArgumentError(f"{column} has {len(chosen)} elements. Name one element{example}.")
        if not (isinstance(low, Real) and isinstance(high, Real) and low <= high):
            raise ArgumentError(
                f"low and high must be numbers, with low at most high, not {low!r} and {high!r}."
            )
        if self.weighted_points is None:
            return np.nan, np.nan
        values = self._compute_column(chosen[0], self.weighted_points.points)
        estimate, error = self.weighted_points.estimate_mean(1.0 * ((low < values) & (values <= high)))
        return estimate, float(add_bias_allowance(estimate, error, self.metrics["doubt"]))

    def _compute_column(self, column: int, points: Floats) -> Floats:
        """Compute one output column in batches, since all the outputs at all the points may not fit in memory."""
        model, name, batches = self.fitted_model, self.stan_columns[column], []
        for batch, rows in enumerate(np.array_split(points, 1 + len(points) // _POINTS_PER_BATCH)):
            if name in model.bijector.columns:
                values = model.bijector.forward(rows)[:, model.bijector.columns.index(name)]
            else:
                values = model.compute_outputs(rows, (self.seed + batch) % 2**31).values[:, column]
            batches.append(values.copy())
        return np.concatenate(batches)

    def _compute_precision_columns(self, chosen: list[int], sds: Floats) -> dict[str, Floats]:
        return {"mcse": sds / np.sqrt(self.metrics["ess"])}

    @property
    def diagnostic_records(self) -> list[Diagnostic]:
        if self.failure:
            template = "Declined: no masses and no draws. {causes}"
            return [Diagnostic("multimodal.declined", Severity.ERROR, template, causes=(self.failure,))]
        if not (count := len(self.modes) - int(self.basin_confirmed.sum())):
            return [self._summarize_evidence()]
        template = (
            "The location of {modes} is approximate: the density has a gradient jump, a boundary, a ridge or a "
            "funnel there, and no smooth peak."
        )
        details = {"modes": _format_mode_count(count)}
        unconfirmed = Diagnostic(
            "multimodal.unconfirmed_modes", Severity.INFO, template, count, details=details
        )
        return [unconfirmed, self._summarize_evidence()]

    def _summarize_evidence(self) -> Diagnostic:
        metrics, with_mass = self.metrics, int((self.modes["mass"] > MASSES.min_mass).sum())
        template = "Evidence: {modes}" + (
            " ({with_mass} with mass)" if with_mass < metrics["modes_found"] else ""
        )
        template += " from {starts:,} starts; "
        if metrics["new_mode_chance"] > _MIN_REPORTED_NEW_MODE_PROBABILITY:
            template += "{new_mode_chance:.1%} of starts still find new modes; "
        if metrics["unseen"] > _MIN_REPORTED_UNSEEN_MASS:
            template += "modes like them that no start reached may hold {unseen:.1%}, and "
        template += "a search can miss a narrow or distant mode; Pareto k {pareto_k:.2f}; {points:,} "
        template += "annealed" if metrics["temperatures"] else "weighted"
        template += " points are worth {points_ess:,.0f} draws."
        details = {
            **metrics,
            "modes": _format_mode_count(int(metrics["modes_found"])),
            "with_mass": with_mass,
        }
        return Diagnostic("evidence", Severity.INFO, template, details=details)

    def plot(self, variables: str | Sequence[str] | None = None) -> ggplot:
        if not self.reliable:
            raise ConvergenceError(f"There are no draws to plot. {self.reason}")
        return super().plot(variables)

    def _format_mode_table(self) -> PrintedTable:
        shown, omitted = (
            self.modes.iloc[:_PRINTED_MODES, :_PRINTED_COLUMNS],
            self.modes["mass"].iloc[_PRINTED_MODES:],
        )
        columns = {
            str(name): values.to_numpy() for name, values in shown.round({"mass": 4, "height": 2}).items()
        }
        columns["mass_se"] = np.ceil(columns["mass_se"].round(10) * 1e4) / 1e4
        notes = [_LEGEND] if len(self.modes) > 1 else []
        if len(omitted):
            mass = f", with mass {omitted.sum():.4f}" if self.reliable else ""
            notes.insert(0, f"... and {len(omitted)} more modes{mass}")
        return PrintedTable([f"mode {row}" for row in shown.index], columns, notes)

    def __repr__(self) -> str:
        modes = f"{self._format_mode_table()!r}\n\n" if len(self.modes) else ""
        if not self.reliable:
            return f"multimodal: seed {self.seed}, {self.engine} engine\n{modes}{self.notes[0]}"
        return f"{self.heading}\n{modes}{self._build_overview_table()!r}"

    def _repr_html_(self) -> str:
        modes = self._format_mode_table()._repr_html_() if len(self.modes) else ""
        if not self.reliable:
            return f"<p><b>{escape(self.notes[0])}</b></p>{modes}"
        return f"<p><b>{escape(self.heading)}</b></p>{modes}{self._build_overview_table()._repr_html_()}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MarginalMultimodalDraws(MultimodalDraws):
    """The modes are those of the population parameters alone. Each draw's group effects are drawn given those."""

    integrated: str
    """A description of the effects that were integrated out."""

    def to_record(self) -> ResultRecord:
        return super().to_record() | {
            "kind": "marginal_multimodal",
            "description": self.integrated,
        }

    @staticmethod
    def from_record(record: ResultRecord) -> MarginalMultimodalDraws:
        return MarginalMultimodalDraws(
            **get_fields(MultimodalDraws.from_record(record)),
            integrated=record["description"],
        )

    @cached_property
    def fitted_model(self) -> ExactMarginal:
        marginal = build_exact_marginal(self.model)
        assert marginal is not None
        return marginal

    def to_fitted_points(self, points: Floats) -> Floats:
        return self.fitted_model.marginal.extract_population_points(points)

    @property
    def diagnostic_records(self) -> list[Diagnostic]:
        template, details = (
            "{description} The modes are those of the other parameters.",
            {"description": self.integrated},
        )
        return [
            Diagnostic("integrated_effects", Severity.INFO, template, details=details),
            *super().diagnostic_records,
        ]


def _format_mode_count(count: int) -> str:
    return "1 mode" if count == 1 else f"{count} modes"
