"""The settings and results of an engine's No-U-Turn sampler."""

from collections.abc import Mapping
from dataclasses import dataclass

from bbstan.errors import ConvergenceError, EngineError
from bbstan.numerics.arrays import Floats


class ChainInitializationError(ConvergenceError):
    """A chain could not be initialised at its starting point. Another starting point may succeed."""


def create_sampler_error(reason: str, output: str) -> ChainInitializationError | EngineError:
    """Return the error for a failed run, given Stan's `reason` and its complete console `output`."""
    if "initialization" in output.lower():
        return ChainInitializationError(f"NUTS could not start: {reason.rstrip('.')}. Give other inits.")
    return EngineError(f"NUTS failed: {reason}")


@dataclass(frozen=True, kw_only=True)
class NutsSettings:
    """Settings of Stan's No-U-Turn sampler. Counts are for each chain."""

    chains: int
    draws: int
    warmup: int
    seed: int
    adapt_delta: float
    max_treedepth: int
    starts: Floats
    """One unconstrained point for each chain."""
    inverse_metric: Floats | None = None
    """A vector for a diagonal metric or a matrix for a dense one. None is the diagonal identity."""
    step_size: float = 1.0
    adapt: bool = True
    """Whether warm-up tunes the sampler. Under 20 iterations it tunes the step size and keeps the metric."""

    @property
    def metric(self) -> str:
        """Stan's name for the kind of metric."""
        is_dense = self.inverse_metric is not None and self.inverse_metric.ndim == 2
        return "dense_e" if is_dense else "diag_e"

    @property
    def adapts(self) -> bool:
        return self.adapt and self.warmup > 0


@dataclass(frozen=True)
class Chains:
    """The sampler's draws after warm-up. `Model.outputs` turns the points into a table of values."""

    points: Floats
    """Unconstrained, of shape (chains, draws, dims)."""
    statistics: Mapping[str, Floats]
    """`lp__`, `stepsize__`, `divergent__` and so on, each of shape (chains, draws)."""
    inverse_metrics: Floats
    """Each chain's inverse metric at the end of warm-up."""

    @property
    def diverged(self) -> bool:
        return bool(self.statistics["divergent__"].any())
