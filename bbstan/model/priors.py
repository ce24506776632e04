"""The log density of each prior statement of a model, at any points."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from bbstan.analysis.priors import find_likelihood_terms
from bbstan.analysis.refusals import format_names
from bbstan.analysis.terms.term import Term
from bbstan.engines.loading import DEFAULT_ENGINE, load_or_fall_back
from bbstan.engines.protocol import LoadedProgram
from bbstan.errors import ArgumentError
from bbstan.frontend import Program, Source, ast
from bbstan.model.bijector import Bijector
from bbstan.model.marginal.coordinates import count_parameter_elements
from bbstan.model.prior_effects import confirm_prior_effects, propose_prior_effects
from bbstan.model.stan import Model
from bbstan.model.weighted.loading import get_analyzer
from bbstan.model.weighted.options import ObservationOptions
from bbstan.numerics.arrays import Floats
from bbstan.transforms.priors import (
    TermPartition,
    build_prior_program,
    find_prior_parameters,
    partition_terms,
)


@dataclass(frozen=True)
class Statement:
    """One statement that adds to the log density."""

    location: str
    """Such as `line 12`, or `priors.stan, line 2` in an included file."""
    text: str
    parameters: tuple[str, ...] = ()
    """For a prior, the parameters that it is the prior of."""

    def __str__(self) -> str:
        return f"{self.location}: {self.text}"


@dataclass(frozen=True)
class PriorDensity:
    """A model's log density, divided into priors, likelihood and the densities of group effects."""

    priors: Sequence[Statement]
    likelihood: Sequence[Statement]
    effect_densities: Sequence[Statement]
    flat_parameters: Sequence[str]
    """The parameters that have no prior statement and no density as effects."""
    accumulators: frozenset[str]
    """The variables that sum prior statements, such as `lprior`."""
    _loaded: LoadedProgram

    def evaluate(self, points: Floats) -> tuple[Floats, Floats]:
        """Evaluate at rows of unconstrained points.

        Returns
        -------
        log_priors : ndarray
            Of shape (points, prior statements), without the Jacobians of declared constraints.
        log_remainders : ndarray
            The model's log density minus its log likelihood, up to a constant.
        """
        weights = np.ones((len(points), len(self.priors) + 1))
        totals, gradients = self._loaded.log_density(np.hstack([points, weights]), True)
        return gradients[:, points.shape[1] : -1].copy(), totals - gradients[:, -1]

    def compute_gradients(self, points: Floats) -> Floats:
        """Return the gradient of the model's log density without its likelihood, at rows of unconstrained points."""
        weights = np.tile([*np.ones(len(self.priors)), 0.0], (len(points), 1))
        return self._loaded.log_density(np.hstack([points, weights]), True, keep=points.shape[1])[1]


def create_prior_density(
    model: Model, points: Floats, options: ObservationOptions | None = None, is_normalized: bool = False
) -> PriorDensity:
    """Find the prior statements of `model`, and load a program that evaluates them without the likelihood.

    Parameters
    ----------
    model : Model
    points : array
        Unconstrained posterior draws. They show whether a fixed density describes a population of groups.
    options : ObservationOptions, optional
        Only `outcome` and `effects` are read. The densities of `effects` are not priors.
    is_normalized : bool
        Whether `~` and `_lupdf` keep their constants.

    Raises
    ------
    WeightingError
        If a term may be prior or likelihood.
    """
    options = options or ObservationOptions()
    analysis, likelihood = find_likelihood_terms(get_analyzer(model), options.outcome or ())

    def load_density(effects: Collection[str]) -> PriorDensity:
        return _load_density(model, partition_terms(analysis, likelihood, effects), effects, is_normalized)

    if options.effects is not None:
        names = [declaration.name for declaration in model.program.get_declarations("parameters")]
        if unknown_names := set(options.effects) - set(names):
            raise ArgumentError(
                f"effects names {format_names(unknown_names)}, but the parameters block of {model.name} declares "
                f"{format_names(names)}. For `u = tau * z`, name `z`."
            )
        return load_density(options.effects)
    proposal = propose_prior_effects(model, analysis, likelihood)
    density = load_density(proposal.names)
    effects = confirm_prior_effects(model, proposal, points, density.compute_gradients, options.outcome)
    return density if effects == proposal.names else load_density(effects)


def _load_density(
    model: Model, partition: TermPartition, effects: Collection[str], is_normalized: bool
) -> PriorDensity:
    program = model.program
    priors = [
        _describe_statement(program, node, tuple(sorted(find_prior_parameters(terms))))
        for node, terms in partition.priors.items()
    ]
    covered_names = set(effects).union(*(prior.parameters for prior in priors))
    source = Source.from_text(
        build_prior_program(partition, is_normalized).text, f"the priors of {model.name}"
    )
    # Without its likelihood, a program that needs CmdStan can usually run with no compile.
    loaded = load_or_fall_back(
        source,
        model.data,
        DEFAULT_ENGINE,
        requested=None,
        transform=Bijector(source, model.data, seed=model.seed),
        seed=model.seed,
    )
    parents = (term.parent.node for term in partition.analysis.terms if term.parent)
    return PriorDensity(
        priors,
        _describe_terms(program, partition.likelihood),
        _describe_terms(program, partition.effect_densities),
        [name for name in count_parameter_elements(model) if name not in covered_names],
        frozenset(node.name for node in parents if isinstance(node, ast.Name)),
        loaded,
    )


def _describe_statement(program: Program, node: ast.Node, parameters: tuple[str, ...] = ()) -> Statement:
    location = program.locate_node(node).removeprefix(f"{program.source.name}, ")
    return Statement(location, program.quote_node(node).rstrip("; "), parameters)


def _describe_terms(program: Program, terms: Sequence[Term]) -> list[Statement]:
    return list(dict.fromkeys(_describe_statement(program, term.site.statement) for term in terms))
