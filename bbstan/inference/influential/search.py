"""The greedy search under one surrogate: remove units until the goal is reached, then restore those not needed."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bbstan.inference.influential.goals import Goal, Posterior
from bbstan.inference.influential.surrogates import Prediction, Surrogate
from bbstan.inference.influential.thresholds import THRESHOLDS
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.runtime import processes


@dataclass
class GreedySearch:
    """One search from the draws in `posterior`, at which `surrogate` is anchored.

    Attributes
    ----------
    clearance : float
        How far past zero the margin must be predicted, in sds of the quantity.
    path : list of (int, float, float)
        The number of removed units, and the predicted mean and sd, after each removal of `find_set`.
    """

    surrogate: Surrogate
    posterior: Posterior
    goal: Goal
    clearance: float
    path: list[tuple[int, float, float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        anchor = self.surrogate.anchor
        # The statistic stays this many sds from the mean, which keeps the skew of the draws.
        self._offset = (self.goal.compute_statistic(self.posterior) - anchor.mean) / math.sqrt(
            anchor.variance
        )

    def compute_distance(self, prediction: Prediction) -> float:
        """Return the predicted margin plus the clearance. The goal is reached where it is negative."""
        return float(self._to_distances(prediction.mean, prediction.variance))

    def _to_distances(self, means: Any, variances: Any) -> Any:
        sds = np.sqrt(variances)
        return self.goal.sign * (means + self._offset * sds) + self.clearance * sds

    def find_set(self, max_count: int) -> Prediction:
        """Return a small set that reaches the goal, or else the nearest one of at most `max_count` units."""
        anchor, results = self.surrogate.anchor, []
        starts = [anchor, self._remove_masked_outliers(anchor, max_count), self._make_room(anchor, max_count)]
        for start in filter(None, starts):
            path = [anchor] if start is anchor else [anchor, start]
            path += self._remove_units(start, max_count)
            prediction = path[-1]
            if self.compute_distance(prediction) < 0:
                prediction = self._restore_units(prediction)
                max_count = int(prediction.removed.sum())
            steps = [(int(step.removed.sum()), step.mean, math.sqrt(step.variance)) for step in path]
            results.append((prediction, steps))
        prediction, self.path = min(results, key=lambda result: self.rank_prediction(result[0]))
        return prediction

    def rank_prediction(self, prediction: Prediction) -> tuple[float, int]:
        """Return a key by which the smallest set that reaches the goal is first, or else the nearest set."""
        return max(self.compute_distance(prediction), 0), int(prediction.removed.sum())

    def _remove_masked_outliers(self, prediction: Prediction, max_count: int) -> Prediction | None:
        """Remove the units of outlying leverage together, if that does much more than their single effects add up to.

        Outliers in another predictor hold each other in place so firmly that no single removal ranks high.
        """
        room = max_count - int(prediction.removed.sum())
        if room < 2 or self.compute_distance(prediction) < 0:
            return None
        newton, _, leverages = self._predict_gains(prediction, -1)
        limit = THRESHOLDS.outlier_leverage_ratio * leverages[~prediction.removed].mean()
        candidates = np.flatnonzero(
            ~prediction.removed & (leverages > limit) & (leverages < THRESHOLDS.extreme_leverage)
        )
        outliers = candidates[np.argsort(-leverages[candidates], kind="stable")[:room]]
        if len(outliers) < 2 or not (result := self._toggle_units(prediction, outliers)):
            return None
        excess = self.compute_distance(prediction) + newton[outliers].sum() - self.compute_distance(result)
        return (
            self._restore_units(result)
            if excess > THRESHOLDS.min_masked_effect * math.sqrt(prediction.variance)
            else None
        )

    def _make_room(self, prediction: Prediction, max_count: int) -> Prediction | None:
        """Restore the less useful half of a full set that was chosen without optimising, so that it is chosen anew."""
        candidates = np.flatnonzero(prediction.removed)
        if prediction.mode or len(candidates) < max_count or self.compute_distance(prediction) < 0:
            return None
        losses = self._predict_gains(prediction, 1)[0][candidates]
        return self._toggle_units(prediction, candidates[np.argsort(losses)[: (len(candidates) + 1) // 2]])

    def _predict_gains(self, prediction: Prediction, weight_change: int) -> tuple[Floats, Floats, Floats]:
        """Return each unit's change of the distance after one Newton step and to first order, and its leverage."""
        processes.raise_if_stopping()
        slopes = self.surrogate.compute_slopes(prediction)
        leverages = np.clip(slopes.leverages, 0, THRESHOLDS.max_leverage if weight_change < 0 else None)
        newton, linear = (
            self._to_distances(
                prediction.mean + steps * slopes.means,
                prediction.variance * np.maximum(1 + steps * slopes.log_variances, 0),
            )
            - self.compute_distance(prediction)
            for steps in (weight_change / (1 + weight_change * leverages), weight_change)
        )
        return newton, linear, leverages

    def _toggle_units(self, prediction: Prediction, units: Ints) -> Prediction | None:
        removed = prediction.removed.copy()
        removed[units] = ~removed[units]
        return self.surrogate.predict_moments(removed, prediction)

    def _remove_units(self, prediction: Prediction, max_count: int) -> list[Prediction]:
        """Return the prediction after each step, up to the goal or to `max_count` units."""
        is_excluded: Bools = np.zeros_like(prediction.removed)
        path = []
        while (distance := self.compute_distance(prediction)) >= 0 and (
            room := max_count - int(prediction.removed.sum())
        ) > 0:
            newton, linear, leverages = self._predict_gains(prediction, -1)
            candidates = np.flatnonzero(~prediction.removed & ~is_excluded)
            if not len(candidates) or is_excluded.sum() > THRESHOLDS.max_failures:
                break
            order = candidates[np.argsort(newton[candidates], kind="stable")]
            if leverages[order[0]] > THRESHOLDS.high_leverage:
                linear_order = candidates[np.argsort(linear[candidates], kind="stable")]
                trials = np.union1d(order[: THRESHOLDS.trial_count], linear_order[: THRESHOLDS.trial_count])
                batches = list(trials[:, None])
            else:
                needed_count = 1 + np.count_nonzero(
                    np.minimum.accumulate(np.cumsum(newton[order])) > -distance
                )
                size = _choose_batch_size(leverages[order], int(prediction.removed.sum()))
                batches = [order[: min(size, needed_count, room)]]
            extreme = order[leverages[order] > THRESHOLDS.extreme_leverage][: THRESHOLDS.trial_count]
            batches += list(np.setdiff1d(extreme, np.concatenate(batches))[:, None])
            results = []
            for batch in batches:
                if result := self._toggle_units(prediction, batch):
                    results.append(result)
                else:
                    is_excluded[batch[leverages[batch].argmax()]] = True
            if results:
                prediction = min(results, key=self.compute_distance)
                path.append(prediction)
        return path

    def _restore_units(self, prediction: Prediction) -> Prediction:
        """Restore the least useful units while the goal stays reached, or gets no further away."""
        limit = max(self.compute_distance(prediction), 0)
        while (removed_count := int(prediction.removed.sum())) > 1:
            losses = self._predict_gains(prediction, 1)[0]
            candidates = np.flatnonzero(prediction.removed)
            order = candidates[np.argsort(losses[candidates], kind="stable")]
            size = int(np.sum(np.cumsum(losses[order]) < limit - self.compute_distance(prediction)))
            size = min(size, removed_count - 1)
            while size:
                result = self._toggle_units(prediction, order[:size])
                if result and self.compute_distance(result) < limit:
                    prediction = result
                    break
                size //= 2
            else:
                break
        return prediction


def _choose_batch_size(leverages: Floats, removed_count: int) -> int:
    """Return how many of the ranked units to remove before ranking again. None of them has high leverage."""
    size = max(
        1,
        int(np.sum(np.cumsum(leverages) <= THRESHOLDS.batch_leverage)),
        int(THRESHOLDS.batch_growth * removed_count),
    )
    return int(np.flatnonzero(leverages > THRESHOLDS.high_leverage).min(initial=size))
