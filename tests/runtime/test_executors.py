import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from bbstan.runtime.executors import ExecutorError, map_tasks


def wait_at_barrier(barrier, task):
    barrier.wait(timeout=30)
    return task, threading.get_ident()


def test_threads_run_concurrently_and_preserve_order():
    done = []
    tasks, threads = zip(
        *map_tasks(wait_at_barrier, threading.Barrier(3), range(6), 3, on_done=done.append), strict=True
    )
    assert list(tasks) == sorted(done) == list(range(6))
    assert len(set(threads)) == 3


def test_an_executor_gives_the_same_results():
    with ThreadPoolExecutor(2) as pool:
        assert map_tasks(pow, 2, range(5), executor=pool) == [1, 2, 4, 8, 16]


def test_shut_down_executor_raises():
    pool = ThreadPoolExecutor(1)
    pool.shutdown()
    with pytest.raises(ExecutorError, match="executor could not finish"):
        map_tasks(pow, 2, [1], executor=pool)
