"""Distribution of tasks over local threads, or over the workers of an executor."""

import os
import pickle
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, as_completed, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from bbstan.errors import ArgumentError, BBStanError, MissingDependencyError
from bbstan.runtime import processes
from bbstan.runtime.threads import count_cores, limit_blas_threads, limit_threads

Job = TypeVar("Job")
Task = TypeVar("Task")
Result = TypeVar("Result")

_JOB_CACHE_SIZE = 4


class ExecutorError(BBStanError):
    """An executor or a Dask scheduler is unreachable, or failed to run a task."""


def require_executor(executor: Any) -> None:
    """Raise ArgumentError unless `executor` is None or has a `submit` method."""
    if executor is not None and not hasattr(executor, "submit"):
        raise ArgumentError(
            f"executor must be a concurrent.futures.Executor, not a {type(executor).__name__}."
        )


def map_tasks(
    work: Callable[[Job, Task], Result],
    job: Job,
    tasks: Sequence[Task],
    workers: int = 1,
    executor: Any = None,
    on_done: Callable[[Task], object] = lambda _task: None,
) -> list[Result]:
    """Compute `work(job, task)` for every task.

    Parameters
    ----------
    work
        A function at the top level of a module, so that another process can import it.
    job
        What all tasks share. Each worker of an executor is sent it once.
    tasks
        What differs from call to call.
    workers
        How many threads to use when there is no executor.
    executor
        A `concurrent.futures.Executor` or a Dask client.
    on_done
        Called in this thread with each task as it finishes, as for a progress bar.

    Returns
    -------
    list
        The results, in the order of `tasks`. An error or Ctrl-C cancels the tasks that have not begun.

    Examples
    --------
    >>> map_tasks(pow, 2, [1, 2, 3], workers=2)
    [2, 4, 8]
    """
    with ExitStack() as stack:
        stack.enter_context(processes.kill_children_on_signal())
        stack.enter_context(limit_blas_threads())
        if executor is not None:
            finished = _run_on_executor(work, job, tasks, executor, stack)
        elif workers == 1:
            finished = ((index, work(job, task)) for index, task in enumerate(tasks))
        else:
            pool = ThreadPoolExecutor(workers)
            stack.callback(pool.shutdown, cancel_futures=True)
            shared_work = limit_threads(max(1, count_cores() // workers), work)
            indices = {pool.submit(shared_work, job, task): index for index, task in enumerate(tasks)}
            finished = ((indices[future], future.result()) for future in as_completed(indices))
        results = {}
        for index, result in finished:
            results[index] = result
            on_done(tasks[index])
    return [results[index] for index in range(len(tasks))]


@dataclass(frozen=True)
class _JobRequest:
    """The result of a task on a worker that has not yet received the job."""

    worker: str


_received_jobs: dict[str, Any] = {}
"""A worker's LRU cache of the jobs that it has received."""
_received_lock = threading.Lock()


def _run_in_worker(work: Callable[[Any, Any], Any], key: str, task: Any, pickled_job: bytes | None) -> Any:
    with _received_lock:
        if key not in _received_jobs:
            if pickled_job is None:
                return _JobRequest(f"{socket.gethostname()}:{os.getpid()}")
            _received_jobs[key] = pickle.loads(pickled_job)
        job = _received_jobs[key] = _received_jobs.pop(key)
        if len(_received_jobs) > _JOB_CACHE_SIZE:
            del _received_jobs[next(iter(_received_jobs))]
    with limit_blas_threads():
        return work(job, task)


def _run_on_executor(
    work: Callable[[Job, Task], Result], job: Job, tasks: Sequence[Task], executor: Any, stack: ExitStack
) -> Iterator[tuple[int, Result]]:
    """Yield each task's index and result. Tasks are sent without the job, which a worker requests once."""
    key, pickled_job, job_on_cluster = uuid.uuid4().hex, pickle.dumps(job), None
    client: Any = executor if hasattr(executor, "get_executor") else getattr(executor, "_client", None)
    if hasattr(client, "get_executor"):
        # Dask transfers a result to each worker once, and recomputes it if the worker that held it dies.
        job_on_cluster = client.submit(bytes, pickled_job, key=f"bbstan-job-{key}")
        executor = client.get_executor(pure=False) if executor is client else executor

    running: dict[Future[Any], int] = {}
    deliveries: dict[Future[Any], str] = {}
    stack.callback(lambda: [future.cancel() for future in running])

    def submit_task(index: int, attached_job: Any) -> Future[Any]:
        future: Future[Any] = executor.submit(_run_in_worker, work, key, tasks[index], attached_job)
        running[future] = index
        return future

    queued = list(range(len(tasks)))
    try:
        while queued or running:
            # While the job is in transit to a worker, that worker would reject further tasks too.
            if not deliveries:
                for index in queued:
                    submit_task(index, job_on_cluster)
                queued = []
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                index, result = running.pop(future), future.result()
                deliveries.pop(future, None)
                if not isinstance(result, _JobRequest):
                    yield index, result
                elif result.worker in deliveries.values():
                    queued.append(index)
                else:
                    deliveries[submit_task(index, pickled_job)] = result.worker
    except BBStanError:
        raise
    except Exception as error:
        raise ExecutorError(
            f"The executor could not finish the draws ({type(error).__name__}: {error}). "
            "Check that its workers are running and have this version of bbstan."
        ) from error


@contextmanager
def connect_to_dask(address: str) -> Iterator[Executor]:
    """Connect to a Dask scheduler, for as long as the `with` block lasts.

    Parameters
    ----------
    address
        The scheduler's address, as `dask scheduler` prints it.

    Yields
    ------
    concurrent.futures.Executor
        To pass as a method's `executor`.

    Examples
    --------
    >>> with dask_cluster("tcp://127.0.0.1:8786") as executor:  # doctest: +SKIP
    ...     fit = bbstan.bootstrap(model, executor=executor)
    """
    try:
        from distributed import Client
    except ImportError:
        raise MissingDependencyError(
            'A scheduler needs Dask. Install it with: pip install "dask[distributed]"'
        ) from None
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ExecutorError(f"No Dask scheduler answers at {address} ({error}). Check the address.") from None
    with client:
        yield client.get_executor(pure=False)
