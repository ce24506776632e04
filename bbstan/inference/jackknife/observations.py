"""The observations whose influence the jackknife measures: the groups of a multilevel program, or else the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bbstan.data import read_column
from bbstan.errors import UnsupportedModelError
from bbstan.inference.jackknife.factors import MultiwayDesign, create_multiway_design
from bbstan.inference.jackknife.influence import Covariances
from bbstan.inference.jackknife.thresholds import THRESHOLDS
from bbstan.inference.nuts import NutsDraws
from bbstan.model.marginal.coordinates import count_parameter_elements
from bbstan.model.marginal.effects import find_group_effects
from bbstan.model.marginal.errors import NotIntegrableError
from bbstan.model.marginal.model import MarginalModel
from bbstan.model.marginal.weighted import build_grouped_model, build_output_evaluator
from bbstan.model.stan import Model
from bbstan.model.weighted.design import Design, split_cluster_factors
from bbstan.model.weighted.model import WeightedModel, build_weighted_model
from bbstan.model.weighted.options import ObservationOptions
from bbstan.model.weighted.outputs import OutputsUnderWeights
from bbstan.numerics.arrays import Floats
from bbstan.results.diagnostics import Diagnostic, Severity


@dataclass(frozen=True)
class Observations:
    model: Model
    options: ObservationOptions
    weighted: WeightedModel
    unintegrated_effects: Sequence[str] = ()
    """The effects that could not be integrated out. If there are any, `weighted` has a weight for each row."""

    @classmethod
    def from_model(cls, model: Model, options: ObservationOptions) -> "Observations":
        try:
            return cls(model, options, build_grouped_model(model, options))
        except NotIntegrableError as error:
            return cls(model, options, build_weighted_model(model, options, jacobian=True), error.effects)

    @property
    def marginal(self) -> MarginalModel | None:
        """The model with its effects integrated out, if the observations are its groups."""
        return self.weighted.model if isinstance(self.weighted.model, MarginalModel) else None

    @cached_property
    def outputs(self) -> OutputsUnderWeights:
        return build_output_evaluator(self.weighted)

    def create_design(
        self, cluster: Any = None, strata: Any = None, block: int | None = None
    ) -> Design | MultiwayDesign:
        """Return a `MultiwayDesign` if `cluster` has several factors, or the effects are not integrated out."""
        if not self.unintegrated_effects and len(split_cluster_factors(cluster)) < 2:
            return self.weighted.create_design(cluster, strata, block)
        names = {*self.unintegrated_effects, *(self.marginal.effects if self.marginal else ())}
        # The error names only the effects of a learned scale, and not those of a fixed scale below them.
        names.update(find_group_effects(self.model) if names else ())
        effects = [name for name in count_parameter_elements(self.model) if name in names]
        rows = build_weighted_model(self.model, self.options, jacobian=True)
        return create_multiway_design(rows, self.options, effects, cluster, strata, block)

    def build_covariances(self, run: NutsDraws) -> Covariances:
        points = self.marginal.extract_population_points(run.points) if self.marginal else run.points
        longest_axis = max((max(np.shape(value), default=0) for value in self.model.data.values()), default=0)
        row_count = max(self.weighted.count, longest_axis)
        return Covariances(self._compute_log_likelihood, points, row_count, self.marginal is not None)

    def read_cluster_labels(self, design: Design, cluster: Any) -> list[Any] | None:
        """Return the label of each of the design's clusters, or None if no cluster is a union of whole weights."""
        clusters, marginal = design.clusters, self.marginal
        if clusters is None or design.expanded is not None:
            return None
        sources = (
            (self.model.original_data, self.model.data)
            if isinstance(cluster, str)
            else ({"cluster": cluster},)
        )
        name = cluster if isinstance(cluster, str) else "cluster"
        columns = (read_column(source, name) for source in sources if source is not None)
        labels = np.asarray(next(column for column in columns if column is not None))
        if marginal is None:
            labels = np.asarray(self.weighted.units.expand_to_weights(labels))
        elif (groups := marginal.group_of_row) is not None and (
            len(labels) != len(clusters) or len(labels) == len(groups)
        ):
            clusters = clusters[groups[: len(labels)]]  # The labels are given by row.
        by_cluster = dict(zip(clusters.tolist(), labels.tolist(), strict=True))
        return [by_cluster.get(index) for index in range(len(design.counts))]

    def list_limitations(self, design: Design, effects: Sequence[str]) -> list[Diagnostic]:
        """Return the reasons why a jackknife over these observations can miss variation in the data."""
        checks = (self._check_effects(effects), self._check_counts(design), self._check_mean_leverage())
        return [limitation for limitation in checks if limitation]

    def _check_effects(self, effects: Sequence[str]) -> Diagnostic | None:
        """Effects that are not integrated out absorb the residuals that their rows share."""
        integrated = self.marginal.effects if self.marginal else ()
        if fixed := [name for name in effects if name not in integrated]:
            template = "the effects {effects} are not integrated out, so the jackknife holds them fixed"
            return Diagnostic(
                "jackknife.fixed_effects", Severity.WARNING, template, details={"effects": fixed}
            )
        return None

    def _check_counts(self, design: Design) -> Diagnostic | None:
        """Independent trials reproduce the binomial variance, whatever the variation between rows."""
        units = self.weighted.units
        is_frequency_table = self.options.unit == "count" and len(units) == units.rows.max() + 1
        are_rows_clustered = design.clusters is not None and design.expanded is None
        if units.counts.max() <= 1 or is_frequency_table or are_rows_clustered:
            return None
        template = (
            "the counts were split into independent trials, which hides any overdispersion between rows "
            '(unit="row" or --unit row measures it)'
        )
        return Diagnostic("jackknife.split_counts", Severity.WARNING, template)

    def _check_mean_leverage(self) -> Diagnostic | None:
        """A fit with many parameters shrinks every residual."""
        observation_count, limit = self.weighted.units.observation_count, THRESHOLDS.max_mean_leverage
        leverage = self.model.dims / observation_count
        if self.marginal or leverage <= limit:
            return None
        template = "there are only {observations:,} observations for {parameters:,} parameters"
        details = {"observations": observation_count, "parameters": self.model.dims}
        return Diagnostic("jackknife.mean_leverage", Severity.WARNING, template, leverage, limit, details)

    def _compute_log_likelihood(self, points: Floats) -> Floats:
        terms = self.weighted.compute_log_likelihood(points)
        if not np.isfinite(terms).all():
            raise UnsupportedModelError(
                f"The log likelihood of {self.model.name} is not finite at some of the draws, so the jackknife is "
                "undefined. Try bagged."
            )
        return terms
