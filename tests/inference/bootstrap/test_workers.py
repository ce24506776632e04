"""A draw depends on the seed and its number alone, wherever it is computed."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from distributed import Client, LocalCluster
from known_cases import CASES, load_case_model

import bbstan
from bbstan.runtime.executors import map_tasks
from bbstan.runtime.threads import count_cores, limit_threads_to_workers


@pytest.fixture(scope="module")
def model():
    return load_case_model("bootstrap/ordered_mixture")


@pytest.fixture(scope="module")
def serial_fit(model):
    return bbstan.bootstrap(model, 3000, seed=4, workers=1).values


@pytest.mark.parametrize("draws", [1, 70, 3000])
def test_draws_do_not_depend_on_threads_or_draw_count(model, serial_fit, draws):
    np.testing.assert_array_equal(
        bbstan.bootstrap(model, draws, seed=4, workers=3).values, serial_fit[:draws]
    )


@pytest.mark.parametrize(
    ("workers", "task_workers", "expected"), [(1, 1, 1), (4, 1, 4), (4, 2, 2), (None, 8, 1)]
)
def test_workers_limit_the_threads_within_each_task(monkeypatch, workers, task_workers, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: range(8), raising=False)

    @limit_threads_to_workers
    def count_task_cores(*, workers):
        return map_tasks(lambda _job, _task: count_cores(), None, range(3), task_workers)

    assert count_task_cores(workers=workers) == [expected] * 3
    assert count_cores() == 8


def test_restarts_and_a_random_prior_weight(model):
    options = {"seed": 4, "restarts": 2, "prior_weight": "random"}
    many = bbstan.bootstrap(model, 200, workers=2, **options).values
    np.testing.assert_array_equal(bbstan.bootstrap(model, 70, workers=1, **options).values, many[:70])


class CountingPool(ProcessPoolExecutor):
    parcels = 0

    def submit(self, function, *arguments):
        self.parcels += arguments[-1] is not None
        return super().submit(function, *arguments)


def test_a_process_pool_is_not_sent_the_data_with_every_task(model, serial_fit):
    with CountingPool(1, mp_context=get_context("spawn")) as pool:
        np.testing.assert_array_equal(bbstan.bootstrap(model, 3000, seed=4, executor=pool).values, serial_fit)
    assert pool.parcels == 1


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(processes=True, **options) as cluster, Client(cluster) as client:
        yield client


def test_a_dask_cluster_from_the_command_line(client, serial_fit, tmp_path):
    case = CASES / "bootstrap/ordered_mixture"
    options = [
        "--draws=3000",
        "--seed=4",
        "--out",
        tmp_path / "draws.csv",
        "--scheduler",
        client.scheduler.address,
    ]
    subprocess.run(
        [sys.executable, "-m", "bbstan", "bootstrap", case / "model.stan", case / "data.json", *options],
        check=True,
    )
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "draws.csv", delimiter=",", skiprows=1), serial_fit)


def test_a_dask_worker_that_is_killed_midway(client, model):
    expected = bbstan.bootstrap(model, 30_000, seed=4, workers=1).values
    victim, killed = next(iter(client.run(os.getpid).items())), []

    def kill_when_busy():
        for _ in range(3000):
            if client.processing()[victim[0]]:
                time.sleep(0.1)
                os.kill(victim[1], signal.SIGKILL)
                killed.append(time.monotonic())
                return
            time.sleep(0.01)

    killer = threading.Thread(target=kill_when_busy)
    killer.start()
    values = bbstan.bootstrap(model, 30_000, seed=4, executor=client.get_executor()).values
    finished = time.monotonic()
    killer.join()
    assert killed[0] < finished
    np.testing.assert_array_equal(values, expected)
