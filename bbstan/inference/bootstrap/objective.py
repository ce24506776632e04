"""Builds the objective that the bootstrap maximises, and the outputs that it reports."""

from bbstan.errors import ArgumentError
from bbstan.model.base import BaseModel
from bbstan.model.marginal.weighted import build_grouped_model, build_output_evaluator
from bbstan.model.stan import require_stan_model
from bbstan.model.weighted.model import WeightedModel
from bbstan.model.weighted.options import ObservationOptions
from bbstan.model.weighted.outputs import OutputsUnderWeights


def build_objective(
    model: BaseModel, options: ObservationOptions, jacobian: bool, prior_weight: float | str
) -> tuple[WeightedModel, OutputsUnderWeights]:
    """Return the weighted model, and its outputs at any point under any weights."""
    if options.weight_variable is not None and (prior_weight == 0 or (prior_weight != 1 and jacobian)):
        raise ArgumentError(
            "With weight_variable, bbstan cannot separate the prior from the likelihood, so prior_weight must be "
            "above 0 and jacobian off. Weight the prior in the program, or use automatic weighting."
        )
    weighted = build_grouped_model(
        require_stan_model(model), options, jacobian, prior_weight != 1, for_optima=True
    )
    return weighted, build_output_evaluator(weighted)
