"""The two Metropolis transitions, for a batch of independent runs. Each leaves the target invariant."""

import numpy as np

from bbstan.numerics.arrays import Bools, Floats
from bbstan.numerics.rowwise import compute_row_dots
from bbstan.numerics.transport.conditionals import Conditionals
from bbstan.numerics.transport.marginal import LaplaceMarginal

_ANGLE_RANGE = (0.42 * np.pi, 0.62 * np.pi)
"""A quarter turn replaces Gaussian noise by an independent draw."""
_SLACK_PER_SD = 0.1
"""In log density, for the square root of the dimension."""
_SHORT_STEP_PROBABILITY = 0.1
"""A step that is shortened at random lets a run leave a region of high curvature."""


class RunState:
    """The state of each run, which the transitions change in place. One conditional may serve all runs."""

    def __init__(
        self, marginal: LaplaceMarginal, conditionals: Conditionals, noise: Floats, log_proposals: Floats
    ) -> None:
        self.marginal, self.conditionals = marginal, conditionals
        self.noise, self.log_proposals = noise, log_proposals
        self.points, self.log_densities, self.gradients = conditionals.evaluate_noise(marginal, noise)
        # A run cannot leave a point that the target rejects, so it starts at the mode instead.
        if not (is_valid := np.isfinite(self.log_densities)).all():
            self.noise = noise * is_valid[:, None]
            self.points, self.log_densities, self.gradients = conditionals.evaluate_noise(
                marginal, self.noise
            )

    def compute_forces(self, offsets: Floats, gradients: Floats) -> Floats:
        """Return the gradient in the noise, less that of a standard normal density of `offsets`."""
        return self.conditionals.factors.whiten_gradients(self.marginal.get_latents(gradients)) + offsets

    def _accept_points(self, rows: Bools, points: Floats, log_densities: Floats, gradients: Floats) -> None:
        for array, values in ((self.points, points), (self.gradients, gradients)):
            np.copyto(array, values, where=rows[:, None])
        np.copyto(self.log_densities, log_densities, where=rows)

    def update_hyperparameters(
        self, proposals: Conditionals, log_proposals: Floats, rng: np.random.Generator
    ) -> Floats:
        """Propose independent hyperparameters with the noise fixed. Return the acceptance probabilities.

        The state takes over `proposals`, which the caller must not use again.
        """
        points, log_densities, gradients = proposals.evaluate_noise(self.marginal, self.noise)
        log_ratios = log_densities - proposals.log_determinants - log_proposals
        log_ratios -= self.log_densities - self.conditionals.log_determinants - self.log_proposals
        accepted = log_ratios > -rng.exponential(size=len(points))
        rejected_rows = np.flatnonzero(~accepted)
        proposals[rejected_rows] = self.conditionals[rejected_rows]
        self.conditionals, self.log_proposals = (
            proposals,
            np.where(accepted, log_proposals, self.log_proposals),
        )
        self._accept_points(accepted, points, log_densities, gradients)
        return np.exp(np.minimum(np.fmax(log_ratios, -np.inf), 0))

    def update_noise(
        self, center: Floats, step_count: int, rng: np.random.Generator, is_settling: bool = False
    ) -> Floats:
        """Make a transition of split Hamiltonian Monte Carlo (Shahbaba et al., 2014). Return the acceptances.

        A standard normal density around `center` is integrated exactly, as a rotation, so one step is exact for a
        Gaussian conditional. With `is_settling` the test is lenient, so the transition is not exact. That lets
        runs leave a start that is far from the typical set, where the energy error is biased.
        """
        count = len(self.noise)
        uniforms = rng.random((2, count, 1))
        angles = (_ANGLE_RANGE[0] + (_ANGLE_RANGE[1] - _ANGLE_RANGE[0]) * uniforms[0]) / step_count
        angles *= np.minimum(uniforms[1] / _SHORT_STEP_PROBABILITY, 1)
        cosines, sines = np.cos(angles), np.sin(angles)
        # This kick is exact for a constant force, and tends to half the angle.
        kicks = np.tan(angles / 2)
        offsets, momenta = self.noise - center, rng.standard_normal(self.noise.shape)
        log_ratios = compute_row_dots(momenta, momenta) / 2 - self.log_densities
        impulses = kicks * self.compute_forces(offsets, self.gradients)
        for _ in range(step_count):
            momenta += impulses
            offsets, momenta = cosines * offsets + sines * momenta, cosines * momenta - sines * offsets
            noise = center + offsets
            points, log_densities, gradients = self.conditionals.evaluate_noise(self.marginal, noise)
            impulses = kicks * self.compute_forces(offsets, gradients)
            momenta += impulses
        log_ratios += log_densities - compute_row_dots(momenta, momenta) / 2
        slack = is_settling * _SLACK_PER_SD * np.sqrt(len(center))
        accepted = log_ratios + slack > -rng.exponential(size=count)
        np.copyto(self.noise, noise, where=accepted[:, None])
        self._accept_points(accepted, points, log_densities, gradients)
        return np.exp(np.minimum(np.fmax(log_ratios, -np.inf), 0))
