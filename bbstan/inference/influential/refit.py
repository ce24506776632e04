"""MCMC without a set of units."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.errors import OPTIONAL_STEP_ERRORS, DataError, WeightingError
from bbstan.frontend import Source, ast
from bbstan.inference.bagged.groups import GroupSampler
from bbstan.inference.influential.goals import Posterior
from bbstan.inference.influential.surrogates import Prediction, get_weighted_points
from bbstan.inference.influential.thresholds import THRESHOLDS
from bbstan.inference.influential.units import RemovableUnits
from bbstan.inference.jackknife.influence import split_indices
from bbstan.inference.nuts import NutsSampler, sample
from bbstan.model.marginal.model import MarginalModel
from bbstan.model.stan import Model
from bbstan.model.weighted.model import WeightedModel, build_weighted_model
from bbstan.model.weighted.options import ObservationOptions
from bbstan.model.weighted.outputs import WeightedOutputs
from bbstan.numerics.arrays import Floats, get_column_variable
from bbstan.numerics.gaussian import Gaussian, compute_cholesky_from_root
from bbstan.numerics.optimization.mode import build_laplace_gaussian
from bbstan.runtime.console import suppress_messages
from bbstan.runtime.seeds import MAX_SEED
from bbstan.transforms.row_selection import build_selected_rows_program

_CHAINS = 2
_HMC_BATCHES, _HMC_ATTEMPT = 16, 1
"""For `GroupSampler`: how many pairs of short chains to run, and with which of its settings."""


@dataclass(frozen=True, eq=False)
class Refitter:
    """Samples the posterior of one column with the weights of some units at 0."""

    model: Model
    weighted: WeightedModel
    options: ObservationOptions
    units: RemovableUnits
    stan_columns: tuple[str, ...]
    column_index: int

    @cached_property
    def _outputs(self) -> WeightedOutputs:
        return WeightedOutputs(self.model, self.weighted.layout, self.weighted.weight_variable)

    @cached_property
    def _row_model(self) -> WeightedModel | None:
        """The joint model with a weight for each row. None if its groups do not consist of rows.

        With its rows at weight 0, a group's effects follow their own density and leave the rest of the posterior alone.
        """
        if not isinstance(marginal := self.weighted.model, MarginalModel):
            return self.weighted
        if marginal.group_of_row is None:
            return None
        options = ObservationOptions(self.options.outcome, paired=self.options.paired, unit="row")
        rows = build_weighted_model(self.model, options, jacobian=True, ask=False)
        return rows if rows.count == len(marginal.group_of_row) else None

    def require_weightable_column(self) -> None:
        """Raise if the column summarises the rows in a way that cannot follow their removal."""
        if self.column_index >= len(self.model.bijector.columns):
            name = get_column_variable(self.stan_columns[self.column_index])
            if reason := self._outputs.unweightable.get(name):
                raise WeightingError(f"{reason} Search on a parameter instead.")

    def sample_posterior(
        self, prediction: Prediction, previous: Posterior, rng: np.random.Generator
    ) -> Posterior:
        """Sample without the units of `prediction`, from its mode if it has one. `previous` holds typical points."""
        weights = self.units.to_weights(prediction.removed)
        with suppress_messages():
            if self._row_model:
                points, divergent_share = self._run_nuts(self._row_model, weights, prediction, previous, rng)
            else:
                points, divergent_share = self._run_marginal_hmc(weights, prediction, previous, rng)
            rows = points.reshape(-1, points.shape[-1])
            values = self._compute_column(rows, weights, rng).reshape(points.shape[:2])
        return Posterior(prediction.removed, rows, values, divergent_share)

    def _run_nuts(
        self,
        row_model: WeightedModel,
        weights: Floats,
        prediction: Prediction,
        previous: Posterior,
        rng: np.random.Generator,
    ) -> tuple[Floats, float]:
        mode = prediction.mode
        if isinstance(marginal := self.weighted.model, MarginalModel):
            weights, mode = weights[marginal.group_of_row], None
        check_points = previous.points[:: len(previous.points) // 3]
        subset = _try_select_rows(row_model, weights, check_points)
        model, draws = subset or row_model.fix_weights(weights), THRESHOLDS.costly_draws
        if mode is None:
            run = sample(model, draws, int(rng.integers(MAX_SEED)), chains=_CHAINS)
            return run.points.reshape(_CHAINS, -1, model.dims), run.diagnostics["divergences"] / len(run)
        sampler = NutsSampler(model, _CHAINS, (THRESHOLDS.draws if subset else draws) // _CHAINS, rng)
        chains = sampler.run_from_gaussian(build_laplace_gaussian(mode))
        return chains.points, float(chains.statistics["divergent__"].mean())

    def _run_marginal_hmc(
        self, weights: Floats, prediction: Prediction, previous: Posterior, rng: np.random.Generator
    ) -> tuple[Floats, float]:
        marginal, points = self.weighted.model, get_weighted_points(self.weighted, previous)
        assert isinstance(marginal, MarginalModel)
        if prediction.mode:
            gaussian = build_laplace_gaussian(prediction.mode)
        else:
            root = (points - points.mean(axis=0)).T / np.sqrt(len(points))
            gaussian = Gaussian(points.mean(axis=0), compute_cholesky_from_root(root))
        runs = GroupSampler(self.weighted.density, gaussian, _HMC_BATCHES).sample_chains(
            np.tile(weights, (_HMC_BATCHES, 1)), rng.spawn(_HMC_BATCHES), _HMC_ATTEMPT, 0
        )
        # The short chains are joined in pairs, since R-hat needs long ones.
        rows = np.concatenate([run.points for run in runs], axis=1).reshape(-1, marginal.dims)
        joint_points = marginal.sample_joint_points(rows, int(rng.integers(MAX_SEED)))
        divergent_share = sum(run.divergences for run in runs) / len(rows)
        return joint_points.reshape(len(runs[0].points), -1, joint_points.shape[1]), divergent_share

    def _compute_column(self, points: Floats, weights: Floats, rng: np.random.Generator) -> Floats:
        if self.column_index < len(self.model.bijector.columns):
            return self.model.bijector.forward(points)[:, self.column_index]
        parts = []
        for chunk in split_indices(len(points), len(weights) + len(self.stan_columns)):
            rows = np.broadcast_to(weights, (len(chunk), len(weights)))
            outputs = self._outputs.compute_outputs(points[chunk], rows, int(rng.integers(MAX_SEED)))
            parts.append(outputs.values[:, self.column_index].copy())
        return np.concatenate(parts)


def _try_select_rows(weighted: WeightedModel, weights: Floats, check_points: Floats) -> Model | None:
    """Return the model on the rows of nonzero weight, if its gradient is that of the weighted one at `check_points`.

    It is as fast to sample as the original, whereas weights can keep the engine from using sufficient statistics.
    """
    model, analysis = weighted.model, weighted.analysis
    if not isinstance(analysis, ProgramAnalysis) or len(analysis.groups) != 1:
        return None
    if not isinstance(size := analysis.groups[0].size, ast.Name):
        return None
    source, count_name, rows_name = build_selected_rows_program(model.program, size.name)
    data = {**model.data, count_name: np.count_nonzero(weights), rows_name: np.flatnonzero(weights) + 1}
    with suppress(DataError, *OPTIONAL_STEP_ERRORS):
        subset = Model(Source.from_text(source.text, model.name), data, model.engine, seed=model.seed)
        expected = weighted.create_target(weights).log_density(check_points)[1]
        errors = np.abs(subset.log_density_gradient(check_points)[1] - expected)
        if (errors <= THRESHOLDS.gradient_tolerance * np.abs(expected).max(axis=0)).all():
            return subset
    return None
