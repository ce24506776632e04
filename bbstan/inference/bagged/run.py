"""`bagged`: choose what to weight, fit the full data, sample the bags and pool them."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from bbstan.errors import ConvergenceError, UnsupportedModelError
from bbstan.inference.bagged.bags import CHAINS, Bag, BaggingJob, BagSampler, sample_bags
from bbstan.inference.bagged.bias import require_unbiased_bags
from bbstan.inference.bagged.full_data import FullDataFit, draw_posterior_points, fit_full_data
from bbstan.inference.bagged.groups import GroupSampler
from bbstan.inference.bagged.result import BaggedDraws
from bbstan.inference.bagged.rows import RowSampler
from bbstan.inference.bagged.thresholds import THRESHOLDS
from bbstan.inference.bootstrap.reweighted import get_design_settings
from bbstan.model.marginal.effects import find_group_effects
from bbstan.model.marginal.weighted import GroupedModel, GroupedOutputs, weight_groups_or_rows
from bbstan.model.stan import Model, require_stan_model
from bbstan.model.weighted.model import WeightedModel
from bbstan.model.weighted.options import ObservationOptions
from bbstan.model.weighted.outputs import compute_draw_outputs, create_weighted_outputs
from bbstan.model.weighted.weights import RandomWeights
from bbstan.numerics.arrays import Floats, Ints
from bbstan.results.diagnostics import Diagnostic, Severity, wrap_notes
from bbstan.results.draws import build_draws_fields
from bbstan.runtime.console import log_message, show_progress
from bbstan.runtime.executors import map_tasks, require_executor
from bbstan.runtime.seeds import resolve_seed
from bbstan.runtime.threads import count_cores, limit_threads_to_workers
from bbstan.runtime.validation import validate_integer


@limit_threads_to_workers
def bagged(
    model: Model,
    draws: int = 4000,
    seed: int | None = None,
    *,
    bags: int = 50,
    cluster: Any = None,
    strata: Any = None,
    block: int | None = None,
    outcome: str | Sequence[str] | None = None,
    weight_variable: str | None = None,
    paired: bool | None = None,
    unit: str | None = None,
    effects: str | Sequence[str] | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
) -> BaggedDraws:
    """The bagged posterior: pooled draws from the posteriors of reweighted data (Huggins and Miller, 2019).

    Each bag gives the observations Dirichlet weights and samples that posterior by MCMC, starting from a fit to the
    full data. The pool's variance is about the posterior's plus the robust one. It needs no optimum. In a multilevel
    program the observations are the independent groups, or the rows if there are none.

    Parameters
    ----------
    model : Model
    draws : int
        In all bags together.
    seed : int, optional
        By default one is drawn and reported.
    bags : int
        How many reweighted data sets. With 50, an sd is good to between 5 and 10%.
    cluster, strata, block, outcome, weight_variable, paired, unit, effects : optional
        What the independent observations are, as in `bootstrap`.
    workers : int, optional
        How many bags to sample at a time here. It does not change the draws.
    executor : concurrent.futures.Executor or Dask client, optional
        Where to sample the bags.

    Returns
    -------
    BaggedDraws
        Its summary splits each sd into `within_sd` and `between_sd`, and `problems` lists the checks that fail.

    Raises
    ------
    UnsupportedModelError
        If effects form no independent groups, and weights on their rows bias a parameter such as their scale.

    Examples
    --------
    >>> model = bbstan.Model("examples/regression.stan", "examples/regression.csv")
    >>> bbstan.bagged(model, seed=1).summary()
    """
    require_stan_model(model)
    require_executor(executor)
    seed, draws = resolve_seed(seed), model.validate_draw_count(draws, 2)
    bags = min(validate_integer("bags", bags, 2, THRESHOLDS.max_bags), draws)
    if model.dims == 0:
        raise UnsupportedModelError(f"{model.name} has no parameters, so there is nothing to sample.")
    options = ObservationOptions(outcome, weight_variable, paired, unit, effects)

    weighted, row_fallback_reason = weight_groups_or_rows(model, options, jacobian=True)
    scheme = RandomWeights("dirichlet", weighted.create_design(cluster, strata, block), seed)
    outputs = (
        GroupedOutputs(weighted) if isinstance(weighted, GroupedModel) else create_weighted_outputs(weighted)
    )
    joint = weighted.model.joint if isinstance(weighted, GroupedModel) else weighted.model
    effect_names = find_group_effects(joint)
    sampler: BagSampler
    full_data: FullDataFit | None = None
    if isinstance(weighted, GroupedModel):
        sampler = GroupSampler.from_full_data(weighted.model, seed)
        has_free_effects = not set(effect_names) <= set(weighted.model.effects)
    else:
        full_data = fit_full_data(joint, seed)
        sampler = RowSampler.from_full_data(weighted, full_data)
        has_free_effects = bool(effect_names or row_fallback_reason)
    sampled_bags = _sample_all_bags(
        BaggingJob(sampler, scheme, -(-draws // bags), seed), bags, workers, executor
    )

    # Where the draws do not divide evenly, the first bags give one more.
    draw_counts = draws // bags + (np.arange(bags) < draws % bags)
    points = np.vstack([bag.points[:count] for bag, count in zip(sampled_bags, draw_counts, strict=True)])
    if np.isnan(points).all():
        raise ConvergenceError(
            f"No bag of {model.name} could start from the full data's draws. Check it with sample."
        )
    bag_of_draw = np.repeat(np.arange(bags), draw_counts)
    table = compute_draw_outputs(outputs, points, _DrawWeights(scheme, bag_of_draw), seed)
    settings = {
        "draws": draws,
        "bags": bags,
        **get_design_settings(cluster, strata, block),
        **options.settings,
    }
    result = BaggedDraws(
        **build_draws_fields("bagged", weighted.model, table, seed, settings),
        bag=bag_of_draw,
        converged=np.array([bag.converged for bag in sampled_bags]),
        retried=np.array([bag.retried for bag in sampled_bags]),
        r_hat=np.array([bag.r_hat for bag in sampled_bags]),
        divergences=np.array([bag.divergences for bag in sampled_bags]),
        full_data_converged=full_data is None or full_data.converged,
        scheme=scheme,
        weighting_diagnostics=[
            *_describe_weighting(weighted, row_fallback_reason),
            *wrap_notes("outputs", outputs.notes),
        ],
    )
    if has_free_effects:
        posterior_points = (
            full_data.points.reshape(-1, joint.dims) if full_data else draw_posterior_points(joint, seed)
        )
        require_unbiased_bags(result, joint.bijector.forward(posterior_points), effect_names)
    for warning in outputs.unweightable.values():
        log_message(warning)
    if result.problems:
        log_message(result.notes[-1])
    return result


def _describe_weighting(weighted: WeightedModel, row_fallback_reason: str) -> list[Diagnostic]:
    if isinstance(weighted, GroupedModel):
        # The bootstrap's warning about few groups does not apply, since each bag has the posterior's own spread.
        return wrap_notes("weighting", [f"{weighted.model.description} Each has one weight."])
    diagnostics = wrap_notes("weighting", [weighted.description])
    if row_fallback_reason:
        template = (
            "The rows were weighted, since {reason}. So the answer is robust to a wrong model of the rows, but not "
            "of the effects."
        )
        details = {"reason": row_fallback_reason}
        diagnostics.append(Diagnostic("bagged.row_fallback", Severity.WARNING, template, details=details))
    return diagnostics


def _sample_all_bags(job: BaggingJob, bags: int, workers: int | None, executor: Executor | None) -> list[Bag]:
    """Which bags share a task does not depend on the workers, and so neither do the draws."""
    batch_size = job.sampler.batch_size
    tasks = [range(start, min(start + batch_size, bags)) for start in range(0, bags, batch_size)]
    # The engines already run the chains of one bag in parallel.
    workers = workers or max(1, count_cores() // CHAINS)
    with show_progress("bagged", bags) as advance:
        batches = map_tasks(sample_bags, job, tasks, workers, executor, lambda task: advance(len(task)))
    return [bag for batch in batches for bag in batch]


@dataclass(frozen=True)
class _DrawWeights:
    """Each draw has the weights of its bag."""

    scheme: RandomWeights
    bag_of_draw: Ints

    def get_rows(self, start: int, stop: int) -> Floats:
        bags = self.bag_of_draw[start:stop]
        return self.scheme.get_rows(int(bags[0]), int(bags[-1]) + 1)[bags - bags[0]]
