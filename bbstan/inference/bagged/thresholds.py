"""The thresholds and chain lengths of bagging."""

from typing import NamedTuple


class BaggingThresholds(NamedTuple):
    max_bags: int = 100_000
    """Bags. Each is a separate MCMC run."""
    max_r_hat: float = 1.2
    """Split R-hat, far above the 1.01 of a long run, since chains this short often exceed 1.1 by chance.

    The pool has the right distribution once every chain is independent of its start, however few effective draws a
    single bag has.
    """
    max_full_data_r_hat: float = 1.05
    """Above it, or with any divergence, NUTS cannot be trusted in a hierarchy's funnel."""
    min_acceptance: float = 0.5
    """A bag's mean acceptance probability. A lower one means that the full-data step size does not suit it."""
    max_divergent_share: float = 0.05
    """The share of a bag's transitions that may diverge."""
    target_chain_ess: int = 15
    """Effective draws in one NUTS chain, which sets its length at the first attempt."""
    min_chain_length: int = 40
    max_chain_length: int = 200
    """Draws in one NUTS chain at the first attempt. They bound the noise in R-hat, and the cost."""
    max_moment_dims: int = 50
    """Population parameters. With more, the covariance of a short run's draws is too noisy for a metric."""
    divergent_energy_error: float = 1000.0
    """In units of log density: Stan's threshold."""
    max_quadrature_error: float = 0.1
    """In posterior sds: less than the Monte Carlo error of a mean over 50 bags."""
    min_coverage: float = 0.93
    """Of a 95% interval, given the pool's shift from the posterior's median. It allows 0.5 to 0.9 of the pool's sd."""
    chance_shift_z: float = 3.0
    """Standard errors of a mean over the bags, within which a shift may be Monte Carlo error."""


THRESHOLDS = BaggingThresholds()
