"""Stan's No-U-Turn sampler inside stanli.

This calls stanli's C function, because its Python wrapper drops the unconstrained draws, ignores SIGTERM, erases a
draw whose generated quantities fail, and draws the transformed data again from the sampler's seed.
"""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import stanli

from bbstan.engines.sampling import Chains, NutsSettings, create_sampler_error
from bbstan.runtime.threads import count_cores


def run_nuts(model: stanli.Model, settings: NutsSettings) -> Chains:
    """Run the chains in parallel. The caller must hold the lock of `model`."""
    # A chain crashes on a thread that stanli did not start, and stanli starts none for a single chain.
    chains, dims = max(settings.chains, 2), model.n_unconstrained
    starts = np.resize(settings.starts, (chains, dims)).astype(float)
    initial_metric = np.ones(dims) if settings.inverse_metric is None else settings.inverse_metric
    initial_metrics = np.array([initial_metric] * chains, dtype=float)
    final_metrics = initial_metrics.copy()
    points = np.empty((chains, settings.draws, dims))
    statistics = np.empty((chains, settings.draws, len(stanli.SAMPLER_COLUMNS)))
    error = ctypes.create_string_buffer(4096)

    options = stanli._SampleOpts()
    stanli._lib.stanli_sample_opts_init(options)
    options.seed, options.chains, options.inits = settings.seed, chains, stanli._dptr(starts)
    options.warmup, options.samples = settings.warmup, settings.draws
    options.delta, options.max_depth = settings.adapt_delta, settings.max_treedepth
    options.num_threads = max(2, min(chains, count_cores()))
    metric = stanli._MetricOpts(
        metric=stanli._METRICS.index(settings.metric),
        inv_metric=stanli._dptr(initial_metrics),
        step_size=settings.step_size,
        adapt_engaged=settings.adapts,
        adapted_inv_metric=stanli._dptr(final_metrics),
    )

    def run_chains(should_stop: Any) -> int:
        return stanli._lib.stanli_sample_multi_metric(
            *(model._m, options, metric, 0),
            *(stanli._dptr(points), stanli._dptr(statistics), None),
            *(stanli._SampleProgressCallback(), None, should_stop, None),
            *(ctypes.c_int(), None, error, len(error)),
        )

    if _run_interruptibly(run_chains):
        output = error.value.decode(errors="replace")
        raise create_sampler_error(output.partition("\n")[0], output)
    requested_chains = slice(settings.chains)
    by_name = {
        name: statistics[requested_chains, :, index] for index, name in enumerate(stanli.SAMPLER_COLUMNS)
    }
    return Chains(points[requested_chains], by_name, final_metrics[requested_chains])


def _run_interruptibly(run_chains: Callable[[Any], int]) -> int:
    """Python handles signals only between bytecodes of the main thread, so the C call runs on another thread."""
    stop = threading.Event()
    should_stop = stanli._SamplePollCallback(lambda _context: stop.is_set())
    with ThreadPoolExecutor(1) as pool:
        try:
            future = pool.submit(run_chains, should_stop)
            while not future.done():
                wait([future], timeout=0.1)  # on Windows, Ctrl-C cannot end a wait that has no limit
            return future.result()
        finally:
            stop.set()
