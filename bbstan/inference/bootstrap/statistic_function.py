"""Calls the user's statistic, and flattens its results into rows of numbers."""

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any

import numpy as np

from bbstan.errors import ArgumentError
from bbstan.model.weighted.outputs import WeightRows
from bbstan.model.weighted.weights import GivenWeights, get_stream_group_size
from bbstan.numerics.arrays import Floats

_MAX_BATCH_WEIGHTS = 2**17
"""Few enough to stay in the processor's cache between being drawn and being used."""


def count_rows(data: Any) -> int:
    """Return the number of observations. A scalar beside the arrays of a mapping or tuple is a constant."""
    if isinstance(data, Mapping):
        parts = {str(name): part for name, part in data.items()}
    elif isinstance(data, tuple):
        parts = {f"data[{position}]": part for position, part in enumerate(data)}
    else:
        parts = {"data": data}
    lengths = {name: len(part) for name, part in parts.items() if np.ndim(part)}
    if not any(lengths.values()):
        raise ArgumentError(
            "data must have rows: give an array, a DataFrame, or a mapping or tuple of arrays. "
            "Read a file first, as with pandas.read_csv."
        )
    if len(set(lengths.values())) > 1:
        description = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise ArgumentError(
            f"The arrays in data must share their rows, but {description}. For independent samples, join them into one "
            "array and give each row's sample as strata."
        )
    return next(iter(lengths.values()))


class StatisticFunction:
    """A function of data and weights. Its value at unit weights sets the names and shapes for every draw."""

    def __init__(
        self, function: Callable[[Any, Floats], Any], data: Any, row_count: int, vectorized: bool
    ) -> None:
        _require_two_arguments(function)
        self.function, self.data, self.row_count, self.vectorized = function, data, row_count, vectorized
        unit_weights = np.ones((2, row_count)) if vectorized else np.ones(row_count)
        unit_values = _convert_to_arrays(function(data, unit_weights))
        self.shapes = {
            name: value.shape[1:] if vectorized else value.shape for name, value in unit_values.items()
        }
        if not any(value.size for value in unit_values.values()):
            raise ArgumentError("The statistic returned no numbers.")
        self.estimate = (
            self._flatten_batch(unit_values, 2)[0] if vectorized else self._flatten_draw(unit_values)
        )

    def evaluate_draws(self, weights: WeightRows, draws: int) -> Floats:
        """Return one row of values for each of the first `draws` sets of weights."""
        values = np.empty((draws, len(self.estimate)))
        draws_per_stream = get_stream_group_size(self.row_count)
        batch_size = draws_per_stream * max(1, _MAX_BATCH_WEIGHTS // (draws_per_stream * self.row_count))
        for start in range(0, draws, batch_size):
            rows = weights.get_rows(start, min(start + batch_size, draws))
            if isinstance(weights, GivenWeights):
                rows = rows.copy()  # The statistic may change its weights in place.
            values[start : start + batch_size] = self._evaluate_batch(rows)
        return values

    def _evaluate_batch(self, rows: Floats) -> Floats:
        if self.vectorized:
            return self._flatten_batch(_convert_to_arrays(self.function(self.data, rows)), len(rows))
        returned = [self.function(self.data, row) for row in rows]
        if self.shapes == {"statistic": ()} and all(isinstance(value, float) for value in returned):
            return np.array(returned)[:, None]
        return np.array([self._flatten_draw(_convert_to_arrays(value)) for value in returned])

    def _flatten_draw(self, arrays: dict[str, Floats]) -> Floats:
        shapes = {name: value.shape for name, value in arrays.items()}
        if shapes != self.shapes:
            raise ArgumentError(
                f"The statistic must return the same names and shapes under all weights, but it returned "
                f"{self.shapes} and then {shapes}."
            )
        return np.concatenate([arrays[name].ravel(order="F") for name in self.shapes])

    def _flatten_batch(self, arrays: dict[str, Floats], draws: int) -> Floats:
        shapes = {name: value.shape for name, value in arrays.items()}
        if shapes != {name: (draws, *shape) for name, shape in self.shapes.items()}:
            raise ArgumentError(
                f"With vectorized=True the statistic must return the draws along its first axis. For weights of "
                f"shape {(draws, self.row_count)} it returned shapes {shapes}. Sum over the weights' last axis."
            )
        return np.hstack([arrays[name].reshape((draws, -1), order="F") for name in self.shapes])


def _require_two_arguments(function: Callable[..., Any]) -> None:
    try:
        takes_weights = list(signature(function).bind("data", "weights").arguments)[-1] != "axis"
    except ValueError:
        return  # Some built-in functions have no signature.
    except TypeError:
        takes_weights = False
    if not takes_weights:
        raise ArgumentError(
            "The statistic must take two arguments, the data and the weights, as in "
            "lambda y, w: np.average(y, weights=w)."
        )


def _convert_to_arrays(returned: Any) -> dict[str, Floats]:
    """Convert a statistic's result to arrays by name. A dict, a Series and a DataFrame all have `items`."""
    if hasattr(returned, "_asdict"):
        returned = returned._asdict()
    items = list(returned.items()) if hasattr(returned, "items") else [("statistic", returned)]
    arrays = {}
    for name, value in items:
        numbers = np.asarray(value)
        if numbers.dtype.kind not in "biuf":
            raise ArgumentError(f"The statistic must return real numbers, but {name} is {value!r:.60}.")
        arrays[str(name)] = numbers.astype(float, copy=False)
    if len(arrays) < len(items):
        raise ArgumentError("The statistic returned two values under one name. Give them distinct names.")
    return arrays
