"""Partitioning of the draws into tasks, and their execution."""

import time
from typing import Any, NamedTuple

import numpy as np

from bbstan.inference.bootstrap.optima.fitting import Batch
from bbstan.inference.bootstrap.optima.job import Fits, Job, Task
from bbstan.inference.bootstrap.optima.refinement import finish_fits
from bbstan.inference.bootstrap.optima.restarts import fit_from_restarts
from bbstan.inference.inits import Inits, count_listed_inits, draw_init_points
from bbstan.model.base import BaseModel
from bbstan.model.weighted.density import MAX_BATCH_ELEMENTS
from bbstan.model.weighted.weights import (
    STARTS,
    GivenWeights,
    RandomWeights,
    find_stream_groups,
    get_stream_group_size,
)
from bbstan.numerics.arrays import Floats
from bbstan.numerics.optimization import draw_random_starts
from bbstan.runtime.console import show_progress
from bbstan.runtime.executors import map_tasks
from bbstan.runtime.seeds import create_random_stream
from bbstan.runtime.threads import choose_thread_count, count_cores


class _SchedulingSettings(NamedTuple):
    """Cost estimates. They affect only the size of a task and the number of workers, never a draw."""

    task_seconds: float = 1.0
    """Short enough for a progress bar to move, and long enough to amortise numpy's overhead."""
    timed_gradients: int = 4
    smooth_gradients: int = 4
    """Per draw."""
    cold_gradients: int = 50
    """Per restart, and per parameter of a nonsmooth draw."""
    vectors_per_draw: int = 25
    """The arrays of length dims that the optimiser holds for one draw."""
    min_cached_draws: int = 32
    """Tasks use half the memory limit so that their weights stay in the cache, but are not cut below this."""
    min_threaded_seconds: float = 0.25
    thread_startup_gradients: int = 500
    """Each thread loads the program again. Less total work than either of these does not repay that."""
    tasks_per_worker: int = 4
    """For load balancing, where a task does not start a process."""
    executor_workers: int = 8
    """Assumed for an executor, whose size is unknown."""


_SETTINGS = _SchedulingSettings()


def _measure_gradient_seconds(job: Job) -> float:
    points, start_time = (
        np.tile(job.laplace_modes[0].point, (_SETTINGS.timed_gradients, 1)),
        time.perf_counter(),
    )
    job.density.evaluate(points, np.ones(job.density.weight_count))
    return (time.perf_counter() - start_time) / len(points)


def _estimate_floats_per_draw(job: Job) -> int:
    dims, warm_start = job.density.bijector.dims, job.warm_starts[0]
    matrix_size = (
        len(warm_start.preconditioners[0].limited) ** 2 // 3 if warm_start.is_smooth else 3 * dims**2
    )
    return job.density.weight_count + _SETTINGS.vectors_per_draw * dims + matrix_size


def _estimate_gradients_per_draw(job: Job, restarts: int) -> int:
    if job.warm_starts[0].is_smooth:
        return _SETTINGS.smooth_gradients + _SETTINGS.cold_gradients * restarts
    return _SETTINGS.cold_gradients * (job.density.bijector.dims + restarts)


def _partition_draws(
    job: Job, draws: int, restarts: int, workers: int | None, on_executor: bool
) -> tuple[list[range], int]:
    """Return the draws of each task, in whole random-number groups, and the number of workers to use."""
    group = get_stream_group_size(job.observation_count)
    memory_limit = MAX_BATCH_ELEMENTS // _estimate_floats_per_draw(job)
    max_size = min(job.density.max_batch, memory_limit)
    if job.density.in_process or job.use_stan_optimizer:
        gradient_seconds = _measure_gradient_seconds(job)
        draw_seconds = gradient_seconds * _estimate_gradients_per_draw(job, restarts)
        cache_limit = max(memory_limit // 2, _SETTINGS.min_cached_draws)
        max_size = min(max_size, cache_limit, int(_SETTINGS.task_seconds / draw_seconds))
        startup_seconds = max(
            _SETTINGS.min_threaded_seconds, _SETTINGS.thread_startup_gradients * gradient_seconds
        )
        call_seconds = job.density.measure_call_seconds(job.laplace_modes[0].point) or gradient_seconds
        threads = choose_thread_count(call_seconds) if draw_seconds * draws > startup_seconds else 1
        tasks_per_worker = _SETTINGS.tasks_per_worker
    else:
        threads, tasks_per_worker = count_cores(), 1
    workers = workers or (_SETTINGS.executor_workers if on_executor else threads)
    if workers > 1:
        max_size = min(max_size, draws // (tasks_per_worker * workers) + group)
    size = group * max(1, max_size // group)
    return [range(start, min(start + size, draws)) for start in range(0, draws, size)], workers


def fit_task(job: Job, task: Task) -> Fits:
    batch = Batch(job, job.generate_weights(task.weights, task.start, task.stop), task.start)
    if task.restarts is None:
        rows, warm_start = np.arange(task.stop - task.start), job.warm_starts[0]
        batch.fit_draws(rows, warm_start, batch.estimate_optima(batch.fits.starts))
        # A coarse rule's error can defeat every method, so the slow ones are left to the finer rule.
        if not (job.refines_optima and job.density.refine_density()):
            batch.refit_failed_draws(rows, warm_start)
    else:
        fit_from_restarts(batch, task.restarts)
    return finish_fits(batch)


def fit_all_tasks(job: Job, tasks: list[Task], workers: int, executor: Any) -> Fits:
    """Fit the draws of every task, on `workers` threads or on `executor`."""
    with show_progress("bootstrap", tasks[-1].stop) as advance:
        parts = map_tasks(
            fit_task, job, tasks, workers, executor, lambda task: advance(task.stop - task.start)
        )
    return Fits.join_parts(parts)


def fit_all_draws(
    job: Job,
    model: BaseModel,
    scheme: RandomWeights | GivenWeights,
    draws: int,
    restarts: int,
    inits: Inits | None = None,
    workers: int | None = None,
    executor: Any = None,
) -> Fits:
    """Fit the first `draws` draws of `scheme`. Each has `restarts` starts, at random or from `inits`."""

    def build_task(span: range) -> Task:
        task_scheme = scheme
        if not isinstance(scheme, RandomWeights):
            task_scheme = GivenWeights(scheme.get_rows(span.start, span.stop), span.start)
        starts = _draw_starts(job, model, inits, restarts, span) if restarts else None
        return Task(span.start, span.stop, task_scheme, starts)

    spans, workers = _partition_draws(job, draws, restarts, workers, executor is not None)
    return fit_all_tasks(job, [build_task(span) for span in spans], workers, executor)


def _draw_starts(job: Job, model: BaseModel, inits: Inits | None, start_count: int, span: range) -> Floats:
    """Draw starting points of shape (draws, `start_count`, parameters) for the draws in `span`."""
    batches, draws_per_stream = [], get_stream_group_size(job.observation_count)
    for index in find_stream_groups(span.start, span.stop, draws_per_stream):
        rng = create_random_stream(job.seed, STARTS, index)
        if inits is None:
            points = draw_random_starts(model.get_hessian_target(), draws_per_stream * start_count, rng)
        else:
            points = draw_init_points(model, inits, draws_per_stream * start_count, rng)
        points = np.resize(points, (draws_per_stream, start_count, model.dims))
        if inits is not None and count_listed_inits(inits):
            # The first of several equal optima is selected, so shuffle to favour no entry of the list.
            points = np.array([rng.permutation(starts) for starts in points])
        batches.append(points)
    return np.concatenate(batches)[: len(span)]
