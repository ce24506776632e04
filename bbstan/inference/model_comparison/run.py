"""`compare_models`: check that the fits can be compared, choose the units, and cross-validate each model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from bbstan.errors import ArgumentError, BBStanError
from bbstan.inference.model_comparison.alignment import require_same_observations
from bbstan.inference.model_comparison.estimation import CrossValidation
from bbstan.inference.model_comparison.posterior import Posterior, read_posterior
from bbstan.inference.model_comparison.result import ModelComparison
from bbstan.inference.model_comparison.units import (
    CrossValidationUnits,
    create_cluster_units,
    create_group_units,
    create_row_units,
)
from bbstan.model.weighted.options import ObservationOptions
from bbstan.runtime.seeds import resolve_seed
from bbstan.runtime.validation import MAX_DRAWS, validate_choice, validate_integer


def compare_models(
    fits: Mapping[str, Any],
    seed: int | None = None,
    *,
    leave_out: str | None = None,
    cluster: Any = None,
    max_refits: int | None = None,
    outcome: str | Sequence[str] | None = None,
    paired: bool | None = None,
) -> ModelComparison:
    """Which model predicts best? Compare the log density that each gives to data that it was not fitted to.

    Each unit is left out in turn by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry, 2017). Where that
    is unreliable, moment matching or an exact refit replaces it. The programs need no `log_lik`. Densities are those
    of the outcome in the data, so a model of `log(y)` can be compared with one of `y`.

    Parameters
    ----------
    fits : mapping
        A name and a fit for each model: a result of `sample`, `jackknife` or `multimodal`, the path of a saved one,
        or a pair (model, run) as `read_fit` takes. All must have the same rows of the same outcome.
    seed : int, optional
        For any refits. By default one is drawn and reported.
    leave_out : {"rows", "groups"}, optional
        "rows", the default, scores the prediction of a new row of a known group. "groups" scores that of a whole new
        group, with its effects integrated out. It is enough that one of the models has the effects.
    cluster : str or array, optional
        Leave out the rows that share a label: the name of a variable in any model's data, or a label for each row.
        Effects that belong to a single cluster are integrated out.
    max_refits : int, optional
        The most units of one model that get an exact refit. Any others are reported as unreliable. By default every
        unit that needs a refit gets one, and more than 100 are an error.
    outcome, paired : optional
        As in `bootstrap`, for all the models.

    Returns
    -------
    ModelComparison
        Its `table` has a row for each model, the best first, with `elpd`, `se`, `elpd_diff` and `se_diff`.

    Examples
    --------
    >>> line = bbstan.Model("examples/regression.stan", "examples/regression.csv")
    >>> flat = line.with_data(x=0 * line.data["x"])
    >>> fits = {"line": bbstan.sample(line, seed=1), "flat": bbstan.sample(flat, seed=1)}
    >>> bbstan.compare_models(fits, seed=1).table.index.tolist()
    ['line', 'flat']
    """
    if not (isinstance(fits, Mapping) and fits and all(isinstance(name, str) for name in fits)):
        raise ArgumentError(
            'fits must map the name of each model to its fit, as in compare_models({"full": fit, "reduced": other}).'
        )
    seed, options = resolve_seed(seed), ObservationOptions(outcome, paired=paired)
    if leave_out is not None:
        validate_choice("leave_out", leave_out, ("rows", "groups"))
    if leave_out == "rows" and cluster is not None:
        raise ArgumentError("cluster leaves out several rows at once, so it cannot go with leave_out=rows.")
    if max_refits is not None:
        max_refits = validate_integer("max_refits", max_refits, 0, MAX_DRAWS)

    posteriors = []
    for name, fit in fits.items():
        with _name_model_in_errors(name):
            posteriors.append(read_posterior(name, fit, options))
    for index, posterior in enumerate(posteriors):
        for other in posteriors[:index]:
            require_same_observations(other, posterior)
    units = _create_units(posteriors, leave_out, cluster)

    validations = [CrossValidation(posterior, units) for posterior in posteriors]
    for validation in validations:
        with _name_model_in_errors(validation.posterior.name):
            validation.estimate_units(max_refits, seed)
    return ModelComparison.from_validations(validations, seed)


def _create_units(
    posteriors: Sequence[Posterior], leave_out: str | None, cluster: Any
) -> CrossValidationUnits:
    if cluster is not None:
        units = create_cluster_units(posteriors, cluster)
    else:
        units = create_group_units(posteriors) if leave_out == "groups" else create_row_units(posteriors[0])
    if len(units) < 2:
        raise ArgumentError(f"There is only one {units.kind}, and cross-validation needs at least two.")
    return units


@contextmanager
def _name_model_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except BBStanError as error:
        error.args = (f"Model {name!r}: {error}",)
        raise
