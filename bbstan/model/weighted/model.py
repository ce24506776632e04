"""The weighted model: a log density for any weights on the observations."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.errors import WeightingError
from bbstan.frontend import Source
from bbstan.frontend.naming import choose_prefix
from bbstan.model.stan import Model, require_stan_model
from bbstan.model.weighted.declared import create_declared_layout, create_declared_units, fill_unit_weights
from bbstan.model.weighted.density import WeightedDensity, WeightsAsData, create_weighted_target
from bbstan.model.weighted.description import describe_weighting
from bbstan.model.weighted.design import Design, Units, create_sampling_design
from bbstan.model.weighted.layout import create_units, create_weight_layout
from bbstan.model.weighted.loading import check_unit_weight_gradient, get_analyzer, load_weighted_density
from bbstan.model.weighted.options import ObservationOptions
from bbstan.numerics.arrays import Floats
from bbstan.numerics.target import Target
from bbstan.transforms.outputs.layout import WeightLayout
from bbstan.transforms.weighting.declared import DeclaredWeights, find_declared_weights
from bbstan.transforms.weighting.inputs import WeightInput
from bbstan.transforms.weighting.program import build_weighted_program

DIFFERENCE_STEP = 1e-3
"""For the central differences that give scores, in units of the directions' length."""


@dataclass(frozen=True)
class WeightedModel:
    """log prior + sum(weight * log likelihood), for any weights.

    Weights have mean 1, and at unit weights this is the model's own posterior.
    """

    model: Model
    """At unit weights, and on the engine that can run the weighted program."""
    density: WeightedDensity
    units: Units
    """What each weight stands for."""
    description: str
    """What was weighted, for the user."""
    analysis: ProgramAnalysis | DeclaredWeights | None = None
    """What the weighted program is built from. None for a density that is not one Stan program."""
    layout: WeightLayout = field(default_factory=WeightLayout)
    """Where each weight sits in the data, for generated quantities."""

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The observed variables, unless the program declares its own weights."""
        return self.analysis.outcomes if isinstance(self.analysis, ProgramAnalysis) else ()

    @property
    def weight_variable(self) -> str | None:
        """The name of the program's own vector of weights, if that is what is used."""
        return self.analysis.declaration.name if isinstance(self.analysis, DeclaredWeights) else None

    @property
    def extra_data(self) -> Mapping[str, Any]:
        """The data that the weighted program declares besides the original's and the weights."""
        return self.analysis.unit_maps.data if isinstance(self.analysis, ProgramAnalysis) else {}

    def build_program(self, weight_input: WeightInput) -> Source:
        """Return the weighted program, with no weight on the prior."""
        assert self.analysis, "the density is not one Stan program"
        if isinstance(self.analysis, DeclaredWeights):
            return self.analysis.build_program(weight_input)
        return build_weighted_program(self.analysis, weight_input)

    @property
    def count(self) -> int:
        """The number of weights, not counting the prior's."""
        return len(self.units)

    def create_design(self, cluster: Any = None, strata: Any = None, block: int | None = None) -> Design:
        """Return the design by which random weights are drawn. `create_weight_scheme` describes the options."""
        return create_sampling_design(
            self.units, cluster, strata, block, [self.model.data, self.model.original_data]
        )

    def create_target(self, weights: Floats | None = None) -> Target:
        """Return the log density at these weights, or at unit weights. A prior with no weight given has weight 1."""
        all_weights = np.ones(self.density.weight_count)
        if weights is not None:
            all_weights[: len(weights)] = weights
        return create_weighted_target(self.density, all_weights)

    def compute_log_likelihood(self, points: Floats) -> Floats:
        """Return what each weight multiplies, at rows of unconstrained points: an array (points, weights).

        Terms that depend on no parameter may be missing, as after `~`. A count's column is the total of its
        observations.
        """
        density = self.density
        ones = np.ones(density.weight_count)
        gradients = density.compute_log_likelihoods(points, ones)
        if gradients is not None:
            return gradients[:, : self.count]
        # Stan gives no gradient in data, so each weight in turn is doubled.
        baseline, positions = density.evaluate(points, ones)[0], np.arange(density.weight_count)
        doubled = (np.where(positions == unit, 2.0, 1.0) for unit in range(self.count))
        return np.column_stack([density.evaluate(points, weights)[0] - baseline for weights in doubled])

    def fix_weights(self, weights: Floats) -> Model:
        """Return the weighted posterior as an ordinary model, on which any method can run.

        It has the same parameters and no generated quantities. Models at different weights share one compile.
        """
        if isinstance(self.density, WeightsAsData):
            return self.density.reweight_model(weights)
        return self._with_weights_as_data.with_data(**{f"{choose_prefix(self.model.program)}weight": weights})

    @cached_property
    def _with_weights_as_data(self) -> Model:
        model, prefix = self.model, choose_prefix(self.model.program)
        source = Source.from_text(self.build_program("data").text, f"the weighted form of {model.name}")
        data = {
            **model.data,
            **self.extra_data,
            f"{prefix}count": self.count,
            f"{prefix}weight": np.ones(self.count),
        }
        return Model(source, data, model.requested_engine, seed=model.seed)

    def compute_scores(self, point: Floats, directions: Floats) -> Floats:
        """Return the derivatives of `compute_log_likelihood` along each column of `directions`: (weights, directions).

        They are central differences, so each direction should be about one posterior sd long, as the columns of
        `Mode.scale` are.
        """
        parts = []
        for steps in np.array_split(DIFFERENCE_STEP * directions.T, 1 + directions.shape[1] // 32):
            forward, backward = np.split(
                self.compute_log_likelihood(np.concatenate([point + steps, point - steps])), 2
            )
            parts.append((forward - backward) / (2 * DIFFERENCE_STEP))
        return np.concatenate(parts).T


_live_models: WeakValueDictionary[tuple[object, ...], WeightedModel] = WeakValueDictionary()
"""Live results of `build_weighted_model`, by its arguments. Methods that run together share them."""


def build_weighted_model(
    model: Model,
    options: ObservationOptions | None = None,
    jacobian: bool = False,
    weigh_prior: bool = False,
    *,
    ask: bool = True,
) -> WeightedModel:
    """Give each observation of a model a weight, and check the rewritten program against the original.

    Parameters
    ----------
    model : Model
    options : ObservationOptions, optional
        `effects` is not read here.
    jacobian : bool
        Whether the density is that of the unconstrained parameters.
    weigh_prior : bool
        Whether one more weight, the last, multiplies the prior. With `weight_variable` the prior cannot be told
        from the rest, and `density.weight_count` stays `count`.
    ask : bool
        With False, where `paired` and `unit` are not given, each row is one observation, and outcomes of one size
        share their rows. That suits a pointwise log likelihood, but may give a bootstrap the wrong spread.
    """
    require_stan_model(model)
    options = options or ObservationOptions()
    key = (model, repr(astuple(options)), jacobian, weigh_prior, ask)
    if (weighted := _live_models.get(key)) is not None:
        return weighted
    if options.weight_variable is None:
        weighted = _weight_automatically(model, options, jacobian, weigh_prior, ask)
    else:
        weighted = _weight_by_variable(
            model, options.weight_variable, options.unit or (None if ask else "row"), jacobian
        )
    _live_models[key] = weighted
    return weighted


def weighted_program(
    model: Model,
    outcome: str | Sequence[str] | None = None,
    *,
    paired: bool | None = None,
    unit: str | None = None,
) -> str:
    """Show how the bootstrap weights a program.

    Parameters
    ----------
    model : Model
    outcome, paired, unit : optional
        As for `bootstrap`.

    Returns
    -------
    str
        The Stan program that the bootstrap fits, with its weights written as data.

    Examples
    --------
    >>> import bbstan
    >>> code = "data { int N; vector[N] y; } parameters { real mu; } model { y ~ normal(mu, 1); }"
    >>> "bb_weight" in bbstan.weighted_program(bbstan.Model(code, {"y": [1.2, 0.4, 2.0]}))
    True
    """
    options = ObservationOptions(outcome, paired=paired, unit=unit)
    return (
        build_weighted_model(require_stan_model(model).select_fastest_engine(), options)
        .build_program("readable")
        .text
    )


def get_unit_weight_model(model: Model, options: ObservationOptions) -> Model:
    """Return the model at unit weights: with ones for a weight variable that the data lack."""
    if options.weight_variable is None:
        return model
    return fill_unit_weights(model, find_declared_weights(model.program, options.weight_variable))


def _weight_automatically(
    model: Model, options: ObservationOptions, jacobian: bool, weights_prior: bool, refuses_ambiguity: bool
) -> WeightedModel:
    _ = model.loaded  # Raises if the data are incomplete.
    analyzer, spec = get_analyzer(model), options.to_spec(refuses_ambiguity)
    analysis = analyzer.find_units(spec)
    try:
        return _load_analysis(model, analysis, jacobian, weights_prior)
    except WeightingError:
        # The work arrays do carry values from row to row, so the units may be longer than a row.
        if not (analysis.flow.work_arrays and (traced := analyzer.try_tracing_units(spec))):
            raise
    return _load_analysis(model, traced, jacobian, weights_prior)


def _load_analysis(
    model: Model, analysis: ProgramAnalysis, jacobian: bool, weights_prior: bool
) -> WeightedModel:
    units = create_units(analysis)
    build_program = partial(build_weighted_program, analysis, weights_prior=weights_prior)
    model, density = load_weighted_density(
        model, build_program, len(units) + weights_prior, jacobian, analysis.unit_maps.data
    )
    check_unit_weight_gradient(model, density)
    return WeightedModel(
        model, density, units, describe_weighting(analysis, units), analysis, create_weight_layout(analysis)
    )


def _weight_by_variable(model: Model, name: str, unit: str | None, jacobian: bool) -> WeightedModel:
    declared = find_declared_weights(model.program, name)
    model = fill_unit_weights(model, declared)
    declared = replace(declared, multiplies=bool((model.data[name] != 1).any()))
    units = create_declared_units(name, model.data[name], unit)
    description = f"Weighted {units.observation_count:,} observations through the program's own {name}."
    if declared.multiplies:
        description += " The random weights multiply its values in the data."
    density: WeightedDensity
    if declared.can_be_parameter:
        model, density = load_weighted_density(model, declared.build_program, len(units), jacobian)
        check_unit_weight_gradient(model, density)
    else:
        density = WeightsAsData(model, name, jacobian, len(units))
    return WeightedModel(
        model, density, units, description, declared, create_declared_layout(model, declared, unit)
    )
