"""The bootstrap of a plain Python function of data and weights."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from bbstan.errors import ArgumentError
from bbstan.inference.bootstrap.bca import Probes, get_design
from bbstan.inference.bootstrap.calibration import calibrate_statistic
from bbstan.inference.bootstrap.reweighted import ReweightedDraws, get_weight_settings
from bbstan.inference.bootstrap.statistic_function import StatisticFunction, count_rows
from bbstan.model.record import ModelRecord
from bbstan.model.weighted.design import Units
from bbstan.model.weighted.weights import RandomWeights, create_weight_scheme, resolve_draw_count
from bbstan.numerics.arrays import Floats
from bbstan.results.diagnostics import Diagnostic, Severity
from bbstan.results.draws import get_fields
from bbstan.results.storage import ResultRecord
from bbstan.runtime.console import log_message
from bbstan.runtime.seeds import resolve_seed
from bbstan.runtime.validation import validate_draw_count


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StatisticDraws(ReweightedDraws):
    """The result of `bootstrap_statistic`: row b is the statistic under the weights `weights(b)`."""

    shapes: Mapping[str, tuple[int, ...]]
    """The shape of each value that the statistic returns, by its name."""
    observation_count: int

    def to_record(self) -> ResultRecord:
        return super().to_record() | {
            "kind": "statistic",
            "shapes": self.shapes,
            "observation_count": self.observation_count,
        }

    @staticmethod
    def from_record(record: ResultRecord) -> StatisticDraws:
        return StatisticDraws(
            **get_fields(ReweightedDraws.from_record(record)),
            shapes=record["shapes"],
            observation_count=record["observation_count"],
        )

    @cached_property
    def columns(self) -> list[str]:
        return [
            f"{name}[{','.join(index)}]" if index else name
            for name, shape in self.shapes.items()
            for index in _list_indices(shape)
        ]

    @cached_property
    def _variable_columns(self) -> dict[str, list[int]]:
        positions = iter(range(len(self.columns)))
        return {name: [next(positions) for _ in _list_indices(shape)] for name, shape in self.shapes.items()}

    def _format_titles(self, indices: list[int]) -> list[str]:
        return [self.columns[index] for index in indices]

    def stan_variable(self, name: str) -> Any:
        """The draws of one value of the statistic, of shape (draws, its shape), or of one element."""
        values = self.values[:, self._select_columns(name)]
        return values.reshape((len(self), *self.shapes.get(name, ())), order="F")

    @property
    def heading(self) -> str:
        return f"{self.method}: {len(self):,} draws, seed {self.seed}"

    @property
    def diagnostics(self) -> Mapping[str, Any]:
        return {
            "observations": self.observation_count,
            "failed": int(np.isnan(self.values).any(axis=1).sum()),
        }

    @property
    def diagnostic_records(self) -> list[Diagnostic]:
        records = [
            Diagnostic(
                "weighting", Severity.INFO, "Weighted {value:,} observations.", self.observation_count
            ),
            *(self.calibration.diagnostic_records if self.calibration else ()),
        ]
        # The tolerance is for a statistic such as `y.sum() / weights.sum()`, which only rounding changes.
        is_constant = np.asarray(np.isclose(self.values, self.estimate, rtol=1e-14, atol=0).all(axis=0))
        if len(self) > 1 and is_constant.any():
            template = "The weights have no effect on {columns}."
            if is_constant.all():
                template = (
                    "The statistic ignores its weights: it has the same value in every draw. Use its second "
                    "argument, as in np.average(data, weights=weights)."
                )
            details = {"columns": list(compress(self.columns, is_constant))}
            records.append(
                Diagnostic("statistic.ignores_weights", Severity.WARNING, template, details=details)
            )
        if failed_count := self.diagnostics["failed"]:
            template = "The statistic is NaN in {value:,} of {draws:,} draws, which the summary leaves out."
            records.append(
                Diagnostic("statistic.nan", Severity.WARNING, template, failed_count, 0, {"draws": len(self)})
            )
        return records

    def _check_missing_values(self, indices: list[int]) -> list[Diagnostic]:
        return []


def bootstrap_statistic(
    statistic: Callable[[Any, Floats], Any],
    data: Any,
    draws: int | None = None,
    seed: int | None = None,
    *,
    weights: Any = "dirichlet",
    cluster: Any = None,
    strata: Any = None,
    block: int | None = None,
    vectorized: bool = False,
) -> StatisticDraws:
    """The Bayesian bootstrap (Rubin, 1981) of a function of data and weights. It needs no Stan.

    Parameters
    ----------
    statistic : function
        ``statistic(data, weights)`` returns a number, an array, a dict of those, or a Series. `weights` has one
        number for each row, with mean 1.
    data : array, DataFrame, mapping or tuple of arrays
        Its first axis runs over the observations. The arrays of a mapping or tuple share their rows.
    draws : int, optional
        4,000 by default. With your own weights, the number of their rows.
    seed : int, optional
        By default one is drawn, and the result reports it.
    weights, cluster, strata, block
        As for `bootstrap`, which gives the same weights for the same seed.
    vectorized : bool
        Whether the statistic takes a matrix of weights, one row a draw, and returns values with the draws along
        their first axis. That is many times faster.

    Returns
    -------
    StatisticDraws
        Its columns are named by the keys of a dict or the index of a Series, and otherwise `statistic`.

    Examples
    --------
    >>> y = np.random.default_rng(1).exponential(size=50)
    >>> fit = bbstan.bootstrap_statistic(lambda y, w: np.average(y, weights=w), y, seed=1)
    >>> fit.summary(interval="bca")
    """
    from bbstan import __version__

    if not callable(statistic):
        raise ArgumentError(
            "The first argument must be a function of the data and the weights, as in "
            "bootstrap_statistic(lambda y, w: np.average(y, weights=w), y)."
        )
    seed = resolve_seed(seed)
    data = np.asarray(data) if isinstance(data, list | range) else data
    units = Units.from_row_count(count_rows(data))
    tables = [data] if hasattr(data, "keys") else []
    scheme = create_weight_scheme(
        weights, units, seed, cluster=cluster, strata=strata, block=block, data=tables
    )
    draws = resolve_draw_count(scheme, None if draws is None else validate_draw_count(draws), default=4000)

    function = StatisticFunction(statistic, data, len(units), bool(vectorized))
    values = function.evaluate_draws(scheme, draws)
    probes = Probes.from_design(get_design(scheme, units), draws)
    # Stan's names for columns reserve some punctuation.
    stan_columns = [
        ".".join([re.sub(r"[.:,]", "_", name), *index])
        for name, shape in function.shapes.items()
        for index in _list_indices(shape)
    ]
    result = StatisticDraws(
        method="bootstrap_statistic",
        stan_columns=tuple(stan_columns),
        values=values,
        parameter_count=len(stan_columns),
        seed=seed,
        settings={
            "draws": draws,
            **get_weight_settings(scheme, cluster, strata, block),
            "vectorized": bool(vectorized),
        },
        engine="python",
        versions={"bbstan": __version__, "numpy": np.__version__},
        record=ModelRecord(name=getattr(statistic, "__name__", "the statistic"), text=None, data={}),
        scheme=scheme,
        estimate=function.estimate,
        acceleration=probes.estimate_acceleration(function.evaluate_draws(probes, len(probes)), values),
        calibration=calibrate_statistic(function.evaluate_draws, function.estimate, scheme.design, values)
        if isinstance(scheme, RandomWeights)
        else None,
        shapes=function.shapes,
        observation_count=len(units),
    )
    for diagnostic in result.diagnostic_records:
        if diagnostic.is_problem:
            log_message(str(diagnostic))
    return result


def _list_indices(shape: tuple[int, ...]) -> list[list[str]]:
    """Return each element's indices from 1, in Stan's order: the first changes fastest."""
    return [[str(position + 1) for position in reversed(index)] for index in np.ndindex(*reversed(shape))]
