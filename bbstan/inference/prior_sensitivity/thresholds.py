"""The thresholds of the power-scaling check."""

from typing import NamedTuple


class SensitivityThresholds(NamedTuple):
    noise_multiple: float = 2.5
    """A sensitivity below this multiple of its Monte Carlo noise may be noise. Independent columns exceed it in about
    one case in a hundred."""
    checked_draws: int = 16
    log_density_tolerance: float = 1e-5
    """A run's `lp__` replaces an evaluation at every draw if it is this accurate at `checked_draws` of them."""
    max_pareto_k: float = 0.5
    """Of the importance ratios of a power-scaled posterior. Above it, their variance is infinite."""
    max_printed_columns: int = 40
    max_plotted_columns: int = 25
    max_power_columns: int = 6
    """The columns that a summary, `plot` and `plot_powers` show by default."""


THRESHOLDS = SensitivityThresholds()
