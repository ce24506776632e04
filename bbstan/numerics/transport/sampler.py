"""Tunes the transport sampler, and runs it with fixed settings."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bbstan.errors import ConvergenceError
from bbstan.numerics.arrays import Floats
from bbstan.numerics.runs import CALL_COST, RunSampler, Trace
from bbstan.numerics.transport.conditionals import ConditionalMap, Conditionals, PiecewiseMap
from bbstan.numerics.transport.kernel import RunState
from bbstan.numerics.transport.marginal import LaplaceMarginal, Maximum
from bbstan.numerics.transport.proposal import (
    Proposal,
    RegionProposal,
    normalize_weights,
    run_importance_rounds,
)
from bbstan.numerics.transport.regions import Partition
from bbstan.numerics.transport.search import has_one_conditional_mode, require_converged
from bbstan.numerics.transport.settings import TRANSPORT
from bbstan.numerics.transport.tuning import run_pilot


class TransportSampler(RunSampler):
    """Construction runs the pilot and the burn-in. `maxima` are those of the marginal, the heaviest first.

    Raises
    ------
    ConvergenceError
        If the sampler does not suit the target.
    """

    @np.errstate(all="ignore")
    def __init__(
        self,
        marginal: LaplaceMarginal,
        maxima: Sequence[Maximum],
        chains: int,
        draws: int,
        rng: np.random.Generator,
    ) -> None:
        self.chains, self.draws, self.rng = chains, draws, rng
        require_converged(maxima)
        if len(maxima) > TRANSPORT.max_maxima or not has_one_conditional_mode(marginal, maxima):
            raise ConvergenceError(
                "The posterior has many modes, or the effects have several given their scales."
            )
        marginals, maxima, tunings = zip(*(run_pilot(marginal, item, rng) for item in maxima), strict=True)
        self.marginal, self.tuning, self.partition = marginals[0], tunings[0], Partition(marginal, maxima)
        self.step_count = max(tuning.step_count for tuning in tunings)
        parts, maps = [], []
        for tilted, region in zip(marginals, self.partition.regions, strict=True):
            base, training = run_importance_rounds(tilted, region, rng)
            parts.append(
                RegionProposal(
                    base, region, training.hyperparameters, training.log_marginals, training.weights
                )
            )
            maps.append(ConditionalMap(tilted, base, training, self._move_cost, rng))
        self.conditional_map = PiecewiseMap(self.partition, maps, [tuning.center for tuning in tunings])
        self.proposal = Proposal(parts)
        # This balances the overhead of the calls against the burn-in of more runs.
        overhead = CALL_COST * (2 + self.step_count) * chains * draws
        run_count = math.sqrt(overhead / (TRANSPORT.burn_in * self._iteration_cost))
        self.runs_per_chain = max(1, min(round(run_count / chains), draws // TRANSPORT.run_length))
        self._evaluations: list[tuple[Floats, Floats, Floats]] = []
        self.state = self._create_state(chains * self.runs_per_chain)
        self._run_burn_in()

    @property
    def _move_cost(self) -> float:
        return (1 + self.step_count) * self.marginal.product_cost

    @property
    def _iteration_cost(self) -> float:
        return self._move_cost + self.conditional_map.maps[0].cost

    @property
    def cost(self) -> float:
        """The estimated microseconds for each effective draw."""
        overhead = CALL_COST * (2 + self.step_count) / len(self.state.noise)
        return (self._iteration_cost + overhead) * self.autocorrelation_time

    @property
    def tail_mass(self) -> float:
        """The posterior mass, by Laplace's marginal, that the chains may miss.

        That is where the importance weights are extreme, where the support ends, or where no conditional mode is found.
        """
        points, log_marginals, log_weights = self._weigh_proposals()
        weights, indices = normalize_weights(log_weights), self.partition.assign_points(points)
        is_missed = weights > TRANSPORT.max_weight / len(weights)
        is_near = np.zeros_like(is_missed)
        for index, part in enumerate(self.proposal.parts):
            is_missed |= (indices == index) & ~part.region.is_in_box(points, TRANSPORT.edge_share)
            # A failure far from every point that has weight is in the proposal's tail, and not in the posterior's.
            heavy_points = points[(indices == index) & (weights > weights.mean() / 4)]
            low, high = heavy_points.min(axis=0, initial=np.inf), heavy_points.max(axis=0, initial=-np.inf)
            is_near |= ((points > low - part.base.sds) & (points < high + part.base.sds)).all(axis=1)
        return float(weights[is_missed].sum() + np.mean(is_near & ~np.isfinite(log_marginals)))

    def compute_mode_visits(self, points: Floats) -> Floats | None:
        """Return the share of each chain's `points` in each region with mass, or None if there is only one.

        A region has mass if either the chains or Laplace's marginal say so.
        """
        proposals, _, log_weights = self._weigh_proposals()
        count, hyperparameters = len(self.partition.maxima), points[..., self.marginal.hyperparameters]
        masses = np.bincount(self.partition.assign_points(proposals), normalize_weights(log_weights), count)
        counts = [
            np.bincount(self.partition.assign_points(chain), minlength=count) for chain in hyperparameters
        ]
        visits = np.array(counts) / points.shape[1]
        has_mass = np.maximum(masses, visits.mean(axis=0)) > TRANSPORT.min_reported_mass
        return visits[:, has_mass] if has_mass.sum() > 1 else None

    def _weigh_proposals(self) -> tuple[Floats, Floats, Floats]:
        """Return the current proposal's draws so far, their log marginals and their log importance weights."""
        points, log_marginals, log_proposals = map(np.concatenate, zip(*self._evaluations, strict=True))
        return points, log_marginals, log_marginals - log_proposals

    def _refit_proposal(self) -> bool:
        """If the draws so far show that the proposal is poor, fit a new one to them, and start the runs again."""
        points, log_marginals, log_weights = self._weigh_proposals()
        weights = normalize_weights(log_weights)
        is_efficient = weights @ weights * len(weights) * TRANSPORT.min_proposal_efficiency < 1
        if is_efficient and self.tail_mass < TRANSPORT.refit_tail_mass:
            return False
        log_weights[weights == 0] = -np.inf
        parts = self.proposal.parts
        self.proposal = Proposal([part.refit_to_points(points, log_marginals, log_weights) for part in parts])
        self._evaluations.clear()
        self.state = self._create_state(len(self.state.noise))
        return True

    def _iter_proposals(self, iteration_count: int, run_count: int) -> Iterator[tuple[Conditionals, Floats]]:
        """Proposals do not depend on the state, so those of several iterations are computed together."""
        points, log_proposals = self.proposal.draw_points(iteration_count * run_count, self.rng)
        batch_size = run_count * math.ceil(
            TRANSPORT.batch_entries / (run_count * self.marginal.hessian.layout.entry_count)
        )
        for start in range(0, len(points), batch_size):
            conditionals = self.conditional_map.evaluate_points(points[start : start + batch_size])
            log_densities = log_proposals[start : start + batch_size]
            self._evaluations.append(
                (conditionals.hyperparameters.copy(), conditionals.log_marginals.copy(), log_densities)
            )
            for first in range(0, len(log_densities), run_count):
                yield conditionals[first : first + run_count], log_densities[first : first + run_count]

    def _create_state(self, run_count: int) -> RunState:
        conditionals, log_proposals = next(self._iter_proposals(1, run_count))
        noise = self.tuning.noise[np.arange(run_count) % len(self.tuning.noise)]
        return RunState(self.marginal, conditionals, noise, log_proposals)

    def _iter_transitions(self, count: int) -> Iterator[tuple[Floats, Floats]]:
        """Yield the acceptance probabilities of the hyperparameters and of the noise, after each transition."""
        state = self.state
        for conditionals, log_proposals in self._iter_proposals(count, len(state.noise)):
            acceptances = state.update_hyperparameters(conditionals, log_proposals, self.rng)
            yield acceptances, state.update_noise(self.tuning.center, self.step_count, self.rng)

    def _run_burn_in(self) -> None:
        """Run for as long as the acceptance rates require, and set the step count and the thinning from them."""
        transition_count, total_count = TRANSPORT.burn_in, 0
        while transition_count > 0:
            history = np.array(list(self._iter_transitions(transition_count)))
            acceptance, noise_acceptance = history[transition_count // 4 :].mean(axis=(0, 2))
            if min(acceptance, noise_acceptance) < TRANSPORT.min_acceptance:
                raise ConvergenceError(
                    f"Only {min(acceptance, noise_acceptance):.0%} of the proposals are accepted."
                )
            # Runs stick where they are rejected, so this is somewhat above that of a constant acceptance rate.
            self.autocorrelation_time = float(2.5 / min(acceptance, noise_acceptance) - 1.5)
            needed_thinning = math.ceil(self.autocorrelation_time / TRANSPORT.target_autocorrelation_time)
            self.thinning, total_count = max(self.thinning, needed_thinning), total_count + transition_count
            larger_counts = [count for count in TRANSPORT.step_counts if count > self.step_count]
            if noise_acceptance < TRANSPORT.min_burn_in_acceptance and larger_counts:
                self.step_count, self.thinning, total_count = larger_counts[0], 1, 0
            transition_count = TRANSPORT.burn_in * self.thinning - total_count
        if not np.isfinite(self.state.log_densities).all():
            raise ConvergenceError("A run has not reached the support of the posterior.")

    def iter_states(self, count: int) -> Iterator[Trace]:
        """`accept_stat__` is that of the hyperparameters."""
        for acceptances, _ in self._iter_transitions(count):
            yield Trace(self.state.points, {"lp__": self.state.log_densities, "accept_stat__": acceptances})

    @np.errstate(all="ignore")
    def run_chains(self, is_affordable: Callable[[float, bool], bool] = lambda *_: True) -> Trace:
        """Return arrays whose leading axes are (chains, draws). Runs that mix slowly are extended and thinned.

        `is_affordable` receives the cost of an effective draw, and whether the draws have been taken once already.

        Raises
        ------
        ConvergenceError
            If `is_affordable` refuses the cost of an effective draw, or much of the posterior is out of reach.
        """

        def require_affordable(has_drawn: bool = True) -> None:
            if not is_affordable(self.cost, has_drawn):
                raise ConvergenceError("The runs mix too slowly.")

        require_affordable(has_drawn=False)
        trace = self.record_draws()
        if self._refit_proposal():
            self._run_burn_in()
            require_affordable()
            self.record_draws(trace)
        if self.tail_mass > TRANSPORT.max_tail_mass:
            raise ConvergenceError(f"The proposal misses {self.tail_mass:.0%} of the posterior.")
        return self.extend_runs(trace, require_affordable)
