"""The variation in derived quantities that does not come through the parameters.

An average over the rows also changes with the rows themselves. A simulated quantity, or a group's effect, also
varies when the population parameters are held fixed.
"""

from collections.abc import Collection

import numpy as np

from bbstan.inference.jackknife.influence import Covariances, split_indices
from bbstan.inference.jackknife.observations import Observations
from bbstan.inference.jackknife.thresholds import THRESHOLDS
from bbstan.model.marginal.weighted import GroupedOutputs
from bbstan.model.weighted.outputs import OutputsUnderWeights
from bbstan.model.weighted.weights import RandomWeights
from bbstan.numerics.arrays import Bools, Floats, get_column_variable
from bbstan.results import roles
from bbstan.results.draws import Draws

_PILOT_PROBES = 16
"""Weight vectors that show which columns depend on the weights directly."""
_WEIGHT_STEP = 0.01


def flag_variable_columns(run: Draws, names: Collection[str]) -> Bools:
    """Flag the columns of `run` that belong to the variables in `names`."""
    return np.array([get_column_variable(column) in names for column in run.stan_columns])


def _select_evenly_spaced(points: Floats, count: int) -> Floats:
    return points[np.linspace(0, len(points) - 1, count).astype(int)]


def estimate_conditional_variances(observations: Observations, points: Floats, seed: int) -> Floats:
    """Estimate each column's mean variance given the parameters, from two runs of the outputs at the same points.

    `points` are draws of the whole model. Any group effects are drawn again for one of the runs.
    """
    subset, marginal = _select_evenly_spaced(points, THRESHOLDS.conditional_pair_count), observations.marginal
    redrawn = (
        marginal.sample_joint_points(marginal.extract_population_points(subset), seed) if marginal else subset
    )
    first = observations.model.compute_outputs(redrawn, seed).values
    second = observations.model.compute_outputs(subset, seed ^ 1).values
    return np.asarray(np.nanmean(np.square(first - second), axis=0) / 2)


def compute_output_changes(
    outputs: OutputsUnderWeights, points: Floats, weights: Floats, seed: int
) -> Floats:
    """Return the outputs under `weights` minus those under unit weights, with the same random numbers in both."""
    if isinstance(outputs, GroupedOutputs):
        points, outputs = outputs.sample_joint_points(points, seed), outputs.joint_outputs
    evaluate = outputs.compute_outputs
    return evaluate(points, weights, seed).values - evaluate(points, np.ones_like(weights), seed).values


def estimate_direct_variances(
    observations: Observations, covariances: Covariances, values: Floats, scheme: RandomWeights
) -> tuple[Floats, Floats]:
    """Estimate the variance that each column gains by summing over the rows itself, and the error of that estimate.

    Under random weights w, the posterior mean moves by (w - 1) @ influence through the parameters, and directly by
    the effect of w on the outputs. The first term's variance is known, so only the rest is simulated.
    """
    gains, errors = np.zeros((2, values.shape[1]))
    points = _select_evenly_spaced(covariances.points, THRESHOLDS.direct_probe_count)
    pilot = compute_output_changes(
        observations.outputs, points[:_PILOT_PROBES], scheme.get_rows(0, _PILOT_PROBES), scheme.seed
    )
    columns = np.flatnonzero((np.abs(pilot) > 1e-9 * np.nanstd(values, axis=0)).any(axis=0))
    if not len(columns):
        return gains, errors
    influences = covariances.estimate_by_batch(values[:, columns], np.asarray).mean(axis=0)
    terms = []
    for chunk in split_indices(len(points), observations.weighted.count + values.shape[1]):
        weights = scheme.get_rows(int(chunk[0]), int(chunk[-1]) + 1)
        direct = compute_output_changes(observations.outputs, points[chunk], weights, scheme.seed)[:, columns]
        # The simulation's variance is counted elsewhere. A product of two independent runs leaves it out.
        second = direct
        if roles.find_simulated_variables(observations.model.program):
            second = compute_output_changes(observations.outputs, points[chunk], weights, scheme.seed ^ 1)[
                :, columns
            ]
        terms.append(direct * second + (direct + second) * ((weights - 1) @ influences))
    gains[columns] = np.concatenate(terms).mean(axis=0)
    errors[columns] = np.concatenate(terms).std(axis=0) / np.sqrt(len(points))
    return gains, errors


def compute_direct_influence(observations: Observations, points: Floats, column: int, seed: int) -> Floats:
    """Differentiate one column in each weight, by forward differences at the mean of `points`."""
    count = observations.weighted.count
    centre, derivatives = points.mean(axis=0, keepdims=True), np.zeros(count)
    uneven_weights = np.linspace(0.5, 1.5, count)[None]
    if (
        not observations.outputs.follows_weights
        or not compute_output_changes(observations.outputs, centre, uneven_weights, seed)[0, column]
    ):
        return derivatives
    for chunk in split_indices(count, count):
        weights = 1 + _WEIGHT_STEP * (chunk[:, None] == np.arange(count))
        changes = compute_output_changes(
            observations.outputs, centre.repeat(len(chunk), axis=0), weights, seed
        )
        derivatives[chunk] = changes[:, column] / _WEIGHT_STEP
    return derivatives
