"""The study's tables: the labelling of each draw, the labellings' shares, and held-out scores."""

from collections.abc import Mapping
from itertools import permutations

import numpy as np
import pandas as pd

from bbstan import Draws, Model
from bbstan.numerics.arrays import Floats, Ints

PERMUTATIONS = list(permutations(range(3)))
LABELLINGS = ["<".join(str(index + 1) for index in permutation) for permutation in PERMUTATIONS]
"""Each labelling lists the components in increasing order of their means."""
MIN_COVERED_SHARE = 0.05
"""A method covers a labelling that has at least this share of its draws."""

_BATCH_COUNT = 10


def tabulate_means(fits: Mapping[str, Draws]) -> pd.DataFrame:
    """Tabulate every method's draws of the three means with their labelling, excluding failed draws."""
    frames = []
    for method, fit in fits.items():
        frame = fit.to_pandas().filter(like="mu[").dropna()
        labellings = np.take(LABELLINGS, _find_labelling_indices(frame.to_numpy()))
        frames.append(frame.assign(labelling=labellings, method=method))
    return pd.concat(frames, ignore_index=True)


def tabulate_shares(fits: Mapping[str, Draws]) -> pd.DataFrame:
    """Tabulate the share of draws by method (row) and labelling (column). A method with no draws has NaNs."""
    draws = tabulate_means(fits)
    table = pd.crosstab(draws["method"], draws["labelling"], normalize="index")
    return table.reindex(columns=LABELLINGS, fill_value=0.0).reindex(list(fits)).rename_axis(columns=None)


def tabulate_coverage(fits: Mapping[str, Draws]) -> pd.DataFrame:
    """Tabulate each method's shares, number of covered labellings, held-out score and number of failed draws."""
    shares = tabulate_shares(fits)
    return shares.assign(
        covered=(shares >= MIN_COVERED_SHARE).sum(axis=1),
        score=[_compute_score(fit.stan_variable("predictive")) for fit in fits.values()],
        failed=[int(np.isnan(fit.values[:, 0]).sum()) for fit in fits.values()],
    )


def tabulate_share_errors(fits: Mapping[str, Draws], true_shares: Floats) -> pd.DataFrame:
    """Tabulate the true shares and each method's, with the largest absolute error in each row."""
    shares = pd.concat([pd.DataFrame([true_shares], ["truth"], LABELLINGS), tabulate_shares(fits)])
    return shares.assign(error=(shares - true_shares).abs().max(axis=1)).rename_axis("method")


def compute_score_at(model: Model, parameters: Mapping[str, Floats]) -> float:
    """Return the held-out score of one set of parameter values."""
    outputs = model.compute_outputs(model.bijector.inverse(parameters)[None], 1)
    return _compute_score(outputs.values[:, [column.startswith("predictive") for column in outputs.columns]])


def compute_true_shares(
    symmetric_model: Model, asymmetric_model: Model, symmetric_fit: Draws
) -> tuple[Floats, float]:
    """Return the labellings' masses under the asymmetric prior, and their largest batch-means standard error.

    The symmetric posterior is invariant under relabelling, so the six permutations of its draws cover every mode
    equally, with no search. Importance weights, the ratio of the two priors, then give the asymmetric posterior.
    """
    # The axes are draw, parameter (share, mu, sigma) and component.
    values = symmetric_fit.values[:, : symmetric_fit.parameter_count].reshape(len(symmetric_fit), 3, 3)
    permuted = np.stack([values[:, :, permutation] for permutation in PERMUTATIONS], axis=1).reshape(-1, 3, 3)
    points = symmetric_model.bijector.inverse(permuted.reshape(-1, 9))
    weights = np.exp(asymmetric_model.log_density(points) - symmetric_model.log_density(points))
    indicators = np.eye(len(LABELLINGS))[_find_labelling_indices(permuted[:, 1])]
    batches = np.array_split(indicators * weights[:, None], _BATCH_COUNT)
    totals = np.array([batch.sum(axis=0) for batch in batches])
    batch_sds = (totals / totals.sum(axis=1, keepdims=True)).std(axis=0, ddof=1)
    return totals.sum(axis=0) / totals.sum(), float(batch_sds.max() / np.sqrt(_BATCH_COUNT))


def _find_labelling_indices(means: Floats) -> Ints:
    """Return the index into `LABELLINGS` of each row of three means."""
    return (np.argsort(means, axis=1)[:, None] == PERMUTATIONS).all(axis=2).argmax(axis=1)


def _compute_score(predictive: Floats) -> float:
    """Return the mean log predictive density, from densities with shape (draws, test points)."""
    return float(np.log(np.nanmean(predictive, axis=0)).mean())
