"""The ways to start and tune NUTS. Each ends in Stan's transitions under fixed settings, so each is exact MCMC."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bbstan.engines.sampling import ChainInitializationError, Chains, NutsSettings
from bbstan.inference.nuts.initialization import NutsInitialization, estimate_score_error
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats
from bbstan.numerics.gaussian import Gaussian
from bbstan.numerics.optimization import draw_random_starts
from bbstan.numerics.optimization.mode import build_laplace_gaussian
from bbstan.runtime.seeds import MAX_SEED

STAN_WARMUP, STAN_ADAPT_DELTA, STAN_MAX_TREEDEPTH = 1000, 0.8, 10


class StepSize(NamedTuple):
    size: float
    leapfrog_count: int
    """Under an exact metric a trajectory makes a U-turn after a time of about pi, which this many steps just reach."""
    min_acceptance: float
    max_score_error: float
    """The size is tried only if `estimate_score_error` is at most this."""


STEP_SIZES = (
    StepSize(1.05, 3, 0.62, 0.45),
    StepSize(0.57, 7, 0.75, 0.6),
    StepSize(0.27, 15, 0.8, 0.6),
    StepSize(0.13, 31, 0.8, 0.6),
)
"""An intermediate size costs as much as the next smaller one, and is accepted less often."""


class _TuningSettings(NamedTuple):
    score_error_points: int = 256
    pilot_draws: int = 25
    """Per chain: to test a step size, and again as burn-in."""
    max_start_attempts: int = 10
    non_gaussian_adapt_delta: float = 0.85
    """For a posterior that is known to be far from a Gaussian, where transitions tend to diverge."""
    base_warmup: int = 150
    warmup_per_dim: int = 10
    max_warmup: int = 750
    """Stan's warm-up from a fit. More parameters need longer, since the worst variance estimate limits the step."""
    always_dense_dims: int = 30
    """Stan factorises a dense metric at every iteration, which with more parameters can cost more than it gains."""
    max_diagonal_condition: float = 2.0
    """The condition number of the correlation's square root up to which a diagonal metric is nearly as good."""


_SETTINGS = _TuningSettings()


def _compute_inverse_metric(gaussian: Gaussian) -> Floats:
    """Return the covariance, or a diagonal that is nowhere wider than it if that is cheaper and nearly as good."""
    if len(gaussian.location) > _SETTINGS.always_dense_dims:
        axis_lengths = np.linalg.svd(gaussian.scale / gaussian.sds[:, None], compute_uv=False)
        if axis_lengths.max() < _SETTINGS.max_diagonal_condition * axis_lengths.min():
            return (axis_lengths.min() * gaussian.sds) ** 2
    return gaussian.scale @ gaussian.scale.T


@dataclass
class NutsSampler:
    """Runs `chains` chains of `draws` draws each on one model."""

    model: Model
    chains: int
    draws: int
    rng: np.random.Generator
    adapt_delta: float | None = None
    max_treedepth: int = STAN_MAX_TREEDEPTH
    adaptation: str = field(default="stan", init=False)
    """The source of the last run's metric: "fit" or "stan"."""

    def run_chains(self, initialization: NutsInitialization) -> Chains:
        """Run from the modes if there are several, else from the Gaussian if there is one, else from random starts."""
        if len(initialization.modes) > 1:
            return self.run_from_modes(
                list(map(build_laplace_gaussian, initialization.modes)), initialization.mode_masses
            )
        return (
            self.run_from_gaussian(initialization.gaussian)
            if initialization.gaussian
            else self.run_from_random()
        )

    def run_from_points(
        self,
        starts: Floats,
        warmup: int = STAN_WARMUP,
        variances: Floats | None = None,
        default_adapt_delta: float = STAN_ADAPT_DELTA,
    ) -> Chains:
        """Run with Stan's adaptation of the step size and of a diagonal inverse metric that starts as `variances`."""
        self.adaptation, adapt_delta = "stan", self.adapt_delta or default_adapt_delta
        return self.run_nuts(
            self.model, starts=starts, warmup=warmup, inverse_metric=variances, adapt_delta=adapt_delta
        )

    def run_from_random(self, warmup: int = STAN_WARMUP) -> Chains:
        """Run with Stan's defaults. The starts are drawn here, so that a failure can report Stan's reason."""

        def draw_starts() -> Floats:
            starts = draw_random_starts(self.model.target, self.chains, self.rng)
            return np.resize(starts, (self.chains, self.model.dims))

        return self._run_with_retries(draw_starts, warmup)

    def run_from_modes(self, modes: Sequence[Gaussian], masses: Floats) -> Chains:
        """Run with Stan's adaptation. The heaviest modes get one chain each, and other chains are allocated by mass."""
        counts = np.zeros(len(modes), dtype=int)
        counts[: self.chains] = 1
        while counts.sum() < self.chains:
            counts[np.argmax(masses * self.chains - counts)] += 1

        def draw_starts() -> Floats:
            pairs = zip(modes, counts, strict=True)
            return np.concatenate([self._draw_starts(mode, count) for mode, count in pairs if count])

        # A metric that suits the narrowest mode keeps each chain in its mode during the first iterations.
        return self._run_with_retries(
            draw_starts, STAN_WARMUP, np.min([mode.sds for mode in modes], axis=0) ** 2
        )

    def run_from_gaussian(self, gaussian: Gaussian) -> Chains:
        """Run from a full-rank fit. If it is accurate, its covariance is the inverse metric. Otherwise Stan adapts."""
        chains = self.run_with_fixed_metric(gaussian)
        if chains is not None:
            return chains
        # The chains start in the typical set and with the right scales, so the warm-up can be shorter than Stan's.
        warmup = min(_SETTINGS.base_warmup + _SETTINGS.warmup_per_dim * self.model.dims, _SETTINGS.max_warmup)
        return self._run_with_retries(
            lambda: self._draw_starts(gaussian, self.chains),
            warmup,
            gaussian.sds**2,
            _SETTINGS.non_gaussian_adapt_delta,
        )

    @cached_property
    def _tuning_model(self) -> Model:
        """The model on its fastest engine. Any engine may do the work that only chooses settings."""
        return self.model.select_fastest_engine()

    def run_with_fixed_metric(self, gaussian: Gaussian) -> Chains | None:
        """Run under the covariance of `gaussian`, unless that is too poor a fit."""
        error = estimate_score_error(self._tuning_model, gaussian, self.rng, _SETTINGS.score_error_points)
        steps = [step for step in STEP_SIZES if error <= step.max_score_error]
        if not steps:
            return None
        return self.run_with_step_sizes(
            self._draw_starts(gaussian, self.chains), _compute_inverse_metric(gaussian), steps
        )

    def run_with_step_sizes(
        self, starts: Floats, inverse_metric: Floats, steps: Sequence[StepSize]
    ) -> Chains | None:
        """Run with the first of `steps` that is accepted often enough and does not diverge, if there is one."""
        for step in steps:
            tuning = {"inverse_metric": inverse_metric, "adapt": False, "step_size": step.size}
            pilot = self.run_nuts(
                self._tuning_model, starts=starts, warmup=0, draws=_SETTINGS.pilot_draws, **tuning
            )
            starts = pilot.points[:, -1]
            acceptance = pilot.statistics["accept_stat__"].mean()
            if pilot.diverged or acceptance < (self.adapt_delta or step.min_acceptance):
                continue
            chains = self.run_nuts(self.model, starts=starts, warmup=_SETTINGS.pilot_draws, **tuning)
            if not chains.diverged:
                self.adaptation = "fit"
                return chains
            if step is not STEP_SIZES[0]:
                # A moderate step diverges only where the posterior is much narrower than the fit.
                return None
        return None

    def _draw_starts(self, gaussian: Gaussian, count: int) -> Floats:
        """Draw starting points from `gaussian`. Its mean replaces any that Stan rejects."""
        points = gaussian.transform_noise(self.rng.standard_normal((count, self.model.dims)))
        log_densities, gradients = self._tuning_model.log_density_gradient(points)
        points[~np.isfinite(log_densities + gradients.sum(axis=1))] = gaussian.location
        return points

    def _run_with_retries(self, draw_starts: Callable[[], Floats], *settings: Any) -> Chains:
        """Call `run_from_points`, drawing new starts whenever Stan cannot initialise, as Stan itself does."""
        for _ in range(_SETTINGS.max_start_attempts - 1):
            with suppress(ChainInitializationError):
                return self.run_from_points(draw_starts(), *settings)
        return self.run_from_points(draw_starts(), *settings)

    def run_nuts(self, model: Model, **settings: Any) -> Chains:
        """Run once. `settings` are fields of `NutsSettings`, which override those of this sampler."""
        defaults: dict[str, Any] = {
            "chains": self.chains,
            "draws": self.draws,
            "seed": int(self.rng.integers(MAX_SEED)),
            "adapt_delta": STAN_ADAPT_DELTA,
            "max_treedepth": self.max_treedepth,
        }
        return model.loaded.sample(NutsSettings(**defaults | settings))
