"""stanli's fast mode, which replaces a likelihood by its sufficient statistics where it can.

bbstan uses only the mode's runtime. Its stanc pass reorders arithmetic and gives no further speed-up.
"""

import numpy as np

from bbstan.engines.embedded.library import CompiledProgram, Handle, LoadError, get_row_addresses
from bbstan.numerics.arrays import Floats

_MIN_DATA_BYTES = 2000
"""With less data than this, a gradient costs no more than the call."""
_LARGE_DATA_BYTES, MIN_POINTS_FOR_LARGE_DATA = 1_000_000, 64
"""Loading takes as long as some hundreds of gradients, so large data need a large batch to repay it."""
_MAX_COLLAPSED_COLUMNS = 60
"""stanli reduces a normal regression to its cross-products only if it has fewer columns."""
_RELATIVE_TOLERANCE = 1e-9


def should_use_fast_mode(data_bytes: int, points: float) -> bool:
    """Decide for one batch. The result depends on no timing and no earlier call, so a seeded run is reproducible."""
    return data_bytes >= _MIN_DATA_BYTES and (
        data_bytes < _LARGE_DATA_BYTES or points >= MIN_POINTS_FOR_LARGE_DATA
    )


def can_collapse(matrix: Floats) -> bool:
    """Return True if a regression on `matrix` may have sufficient statistics. A wide matrix needs repeated rows."""
    if matrix.shape[1] < _MAX_COLLAPSED_COLUMNS:
        return True
    fingerprints = matrix @ np.random.default_rng(0).uniform(size=matrix.shape[1])
    return len(np.unique(fingerprints.astype(np.float32))) <= len(matrix) / 2


def load_verified_handle(exact: Handle, program: CompiledProgram, data: bytes, seed: int) -> Handle | None:
    """Load the program in fast mode. Return None unless it differs from `exact` at three points by rounding only.

    A handle with identical results has collapsed nothing, and would only prevent the use of threads.
    """
    # The faults of fusion do not depend on the point, so without branches on parameters the comparison finds them.
    if not (program.fuses_iterations or program.has_parameter_branches) and (
        fused := load_verified_handle(exact, program._replace(fuses_iterations=True), data, seed)
    ):
        return fused
    try:
        fast = Handle(program, data, seed, fast=True)
    except LoadError:
        return None
    points = np.random.default_rng(0).uniform(0, 1, (3, exact.dims))
    expected, actual = _evaluate_points(exact, points), _evaluate_points(fast, points)
    valid = np.isfinite(expected).all(axis=1)
    if (valid != np.isfinite(actual).all(axis=1)).any():
        return None
    errors = np.abs(actual[valid] - expected[valid]) / (1 + np.abs(expected[valid]))
    return fast if 0 < errors.max(initial=0) <= _RELATIVE_TOLERANCE else None


def _evaluate_points(handle: Handle, points: Floats) -> Floats:
    values, gradients = np.zeros(len(points)), np.zeros(points.shape)
    handle.log_densities(get_row_addresses(points), get_row_addresses(values), get_row_addresses(gradients))
    return np.column_stack([values, gradients])
