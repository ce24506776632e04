"""Short NUTS chains on a hierarchy. They measure how costly it is to sample, and find its typical set."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from bbstan.engines.sampling import Chains
from bbstan.errors import EngineError
from bbstan.inference.nuts.sampler import NutsSampler
from bbstan.model.dispersed_search import find_outlier_free_log_scale
from bbstan.model.hierarchy.jumps import find_effect_jumps
from bbstan.model.hierarchy.outliers import fit_every_group
from bbstan.model.hierarchy.search import find_higher_point
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats
from bbstan.numerics.flow.jumps import BURN_IN_ATTEMPTS, Jump, make_jumps

FULL_PILOT_CHAINS = 4


class _Window(NamedTuple):
    warmup: int
    """Under 20 iterations, Stan adapts only the step size. With more it also adapts each chain's own metric."""
    draws: int
    """For each chain. They give the next window's metric."""
    treedepth: int = 7


class _PilotSettings(NamedTuple):
    windows: tuple[_Window, ...] = (
        *[_Window(10, 10, 5)] * 2,
        _Window(10, 10, 6),
        _Window(10, 15, 6),
        _Window(10, 40),
    )
    """Long trajectories are wasted under the first metrics."""
    extra_windows: tuple[_Window, ...] = (_Window(150, 50), _Window(250, 100))
    """For chains that disagree."""
    saturation_factor: float = 4.0
    """The factor on the gradients of the pilot if it mostly reaches its depth. Stan's limit is 8 times as many."""
    max_variance_ratio: float = 12.0
    max_log_density_ratio: float = 3.0
    """Of the pooled variance to that within chains, in any coordinate and in the log density. Above either, the
    chains disagree."""
    mass_margin: float = 10.0
    mass_margin_per_dim: float = 0.25
    """Their sum bounds the error of a chain's estimated log mass."""


_SETTINGS = _PilotSettings()


def _concatenate_chains(runs: Sequence[Chains]) -> Chains:
    return Chains(
        np.concatenate([run.points for run in runs]),
        {name: np.concatenate([run.statistics[name] for run in runs]) for name in runs[0].statistics},
        np.concatenate([run.inverse_metrics for run in runs]),
    )


@np.errstate(all="ignore")
def _compute_log_variances(model: Model, window: Chains) -> np.ma.MaskedArray:
    """Return the log of each chain's range over that of its gradients. As nutpie's metric, it needs few draws."""
    points = window.points
    gradients = model.log_density_gradient(points.reshape(-1, model.dims))[1].reshape(points.shape)
    return np.ma.masked_invalid(np.log(np.ptp(points, axis=1) / np.ptp(gradients, axis=1)))


@np.errstate(all="ignore")
def _match_gradient_variances(model: Model, window: Chains) -> Floats:
    # One chain that is far from the typical set would dominate an arithmetic mean.
    variances = np.exp(_compute_log_variances(model, window).mean(axis=0).filled(np.nan))
    return np.where(np.isfinite(variances) & (variances > 0), variances, window.inverse_metrics[0])


def _estimate_log_masses(model: Model, window: Chains) -> Floats:
    """Return each chain's mean log density, plus the entropy of a Gaussian with its metric, up to a constant."""
    return (
        window.statistics["lp__"].mean(axis=1)
        + _compute_log_variances(model, window).sum(axis=1).filled(-np.inf) / 2
    )


def _is_saturated(window: Chains) -> bool:
    """Return True if most trajectories end at the limit on their depth."""
    return bool(window.statistics["n_leapfrog__"].mean() > 0.9 * 2 ** _SETTINGS.windows[-1].treedepth)


def _do_chains_agree(window: Chains, ignored_coordinates: Sequence[int]) -> bool:
    """Truncated trajectories cannot cross the typical set, so then only the log densities are compared."""

    def do_overlap(values: Floats, max_ratio: float) -> bool:
        return bool((values.var(axis=(0, 1)) < max_ratio * values.var(axis=1).mean(axis=0)).all())

    return do_overlap(window.statistics["lp__"], _SETTINGS.max_log_density_ratio) and (
        _is_saturated(window)
        or do_overlap(np.delete(window.points, ignored_coordinates, axis=2), _SETTINGS.max_variance_ratio)
    )


@dataclass
class NutsPilot:
    """Short chains that run on demand."""

    model: Model
    rng: np.random.Generator
    starts: Floats | None = None
    """Rows that the chains take in turn. By default the starts are random."""
    _runs: list[Chains] = field(default_factory=list, init=False)

    def _create_sampler(self, count: int, window: _Window) -> NutsSampler:
        return NutsSampler(self.model, count, window.draws, self.rng, None, window.treedepth)

    def _run_windows(self, count: int, starts: Floats | None) -> Chains:
        first, *windows = _SETTINGS.windows
        sampler = self._create_sampler(count, first)
        if starts is None:
            chains = sampler.run_from_random(first.warmup)
        else:
            chains = sampler.run_from_points(np.resize(starts, (count, self.model.dims)), first.warmup)
        return reduce(self._continue_chains, windows, chains)

    def _continue_chains(self, chains: Chains, window: _Window) -> Chains:
        """Run on from the last draws, under the metric that `chains` give."""
        sampler, starts = self._create_sampler(len(chains.points), window), chains.points[:, -1]
        variances = _match_gradient_variances(self.model, chains)
        step_size = float(np.median(chains.statistics["stepsize__"]))
        # Under a metric that is far too small for some chain, Stan's search for a step size fails.
        with suppress(EngineError):
            return sampler.run_nuts(
                self.model, starts=starts, warmup=window.warmup, inverse_metric=variances, step_size=step_size
            )
        return sampler.run_from_points(starts, window.warmup)

    def run_chains(self, min_count: int = 2) -> Chains:
        """Return all chains so far, after adding enough to have `min_count`."""
        if (count := min_count - sum(len(run.points) for run in self._runs)) > 0:
            chains = self._run_windows(count, self.starts)
            if (point := find_higher_point(self.model, chains.points[:, -1])) is not None:
                chains = self._run_windows(count, point[None])
            self._runs.append(chains)
        return _concatenate_chains(self._runs)

    def find_outlier_mode_points(self) -> Floats | None:
        """Return a point in each mode that may have mass, if the chains treat a group as noise and need not."""
        if find_outlier_free_log_scale(self.model, self.model.program) is None:
            return None
        chains = self.run_chains(FULL_PILOT_CHAINS)
        if (point := fit_every_group(self.model, chains.points[0, -1])) is None:
            return None
        chains = _concatenate_chains([self._run_windows(1, point[None]), chains])
        log_masses = _estimate_log_masses(self.model, chains)
        has_mass = (
            log_masses
            > log_masses.max() - _SETTINGS.mass_margin - _SETTINGS.mass_margin_per_dim * self.model.dims
        )
        if not has_mass[0] or (has_mass.all() and _do_chains_agree(chains, [])):
            return None
        return chains.points[has_mass, -1]

    @cached_property
    def jumps(self) -> list[Jump]:
        """The proposals for the effects that have several modes."""
        return find_effect_jumps(self.model, self.run_chains(FULL_PILOT_CHAINS).points)

    def get_dispersed_starts(self, count: int) -> Floats:
        """Return the chains' last draws. Their effects alternate between any modes, so that R-hat detects those."""
        starts = self.run_chains(count).points[:count, -1].copy()
        for jump in self.jumps:
            starts[:, jump.coordinate] = np.resize(jump.centers[[0, -1]], count)
        return starts

    def run_until_agreement(self, min_count: int) -> Chains | None:
        """Return the first window in which the chains overlap, or None if there is none, as in separate modes."""
        chains = self.run_chains(max(min_count, FULL_PILOT_CHAINS))
        ignored_coordinates = [jump.coordinate for jump in self.jumps]
        for window in _SETTINGS.extra_windows:
            if _do_chains_agree(chains, ignored_coordinates):
                break
            ends, log_density = chains.points[:, -1], self.model.target.log_density
            ends[:] = make_jumps(
                log_density, ends, log_density(ends)[0], BURN_IN_ATTEMPTS * self.jumps, self.rng
            )
            self._runs = [chains := self._continue_chains(chains, window)]
        return chains if _do_chains_agree(chains, ignored_coordinates) else None

    def estimate_steps(self) -> float:
        """Return the mean number of gradients for each transition of Stan's default run."""
        chains = self.run_chains()
        factor = _SETTINGS.saturation_factor if _is_saturated(chains) else 1
        return factor * float(chains.statistics["n_leapfrog__"].mean())

    @np.errstate(all="ignore")
    def estimate_autocorrelation_time(self) -> float:
        """Return that of the slowest coordinate, in transitions, as if it were a first-order autoregression."""
        points = self.run_chains().points
        squared_jumps = np.square(np.diff(points, axis=1)).mean(axis=(0, 1))
        return float(np.nan_to_num(4 * points.var(axis=(0, 1)) / squared_jumps - 1, nan=np.inf).max())
