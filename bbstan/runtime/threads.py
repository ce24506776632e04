"""Thread parallelism. Stan releases the GIL, so threads speed up slow gradients and slow down fast ones."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from bbstan.runtime.validation import validate_integer

_MAX_WORKERS = 1024
_SECONDS_PER_THREAD = 12e-6
"""The gradient time needed for each thread. Below it, contention for the GIL outweighs the gain."""
_MIN_PARALLEL_SECONDS = 0.005
_SECONDS_PER_CHUNK = 0.05
"""Short enough for Ctrl-C to be prompt."""


_thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def count_cores() -> int:
    """Return the number of cores that the current call may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _thread_limit.get() or cores)


def limit_threads(
    count: int | None, function: Callable[_Arguments, _Result]
) -> Callable[_Arguments, _Result]:
    """Return `function` with `count_cores` at most `count` during each call. With None, the caller's limit applies."""

    def call_with_limit(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        token = _thread_limit.set(count or _thread_limit.get())
        try:
            return function(*arguments, **keywords)
        finally:
            _thread_limit.reset(token)

    return call_with_limit


def limit_threads_to_workers(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorate a public function so that its keyword `workers` is validated, and limits every phase's threads."""

    @wraps(function)
    def call_with_workers(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        count = None
        if keywords.get("workers") is not None:
            keywords["workers"] = count = validate_integer("workers", keywords["workers"], 1, _MAX_WORKERS)
        return limit_threads(count, function)(*arguments, **keywords)

    return call_with_workers


@cache
def _get_pool_controller() -> Any:
    from threadpoolctl import (
        ThreadpoolController,
    )  # Every command imports this module, and most never need it.

    return ThreadpoolController()


def limit_blas_threads() -> Any:
    """Return a context in which BLAS uses one thread, so that its rounding is the same on every worker."""
    return _get_pool_controller().limit(limits=1, user_api="blas")


def choose_thread_count(gradient_seconds: float) -> int:
    """Return the number of threads that speeds up a gradient that takes `gradient_seconds`."""
    return max(1, min(count_cores(), int(gradient_seconds / _SECONDS_PER_THREAD)))


def run_in_chunks(work: Callable[[slice], None], count: int) -> None:
    """Call `work` on slices that cover `count` points, in threads if timing the first four predicts a gain."""
    start_time, timed_count = time.thread_time(), min(count, 4)
    work(slice(0, timed_count))
    seconds_per_point = (time.thread_time() - start_time) / max(
        timed_count, 1
    ) + 1e-9  # a coarse clock can read zero
    threads = (
        choose_thread_count(seconds_per_point / 2)
        if seconds_per_point * (count - timed_count) > _MIN_PARALLEL_SECONDS
        else 1
    )
    if threads == 1:
        return work(slice(timed_count, count))
    chunk_size = max(
        1, min(int(_SECONDS_PER_CHUNK / seconds_per_point), -(-(count - timed_count) // threads))
    )
    with ThreadPoolExecutor(threads) as pool:
        list(
            pool.map(
                work, (slice(start, start + chunk_size) for start in range(timed_count, count, chunk_size))
            )
        )
    return None
