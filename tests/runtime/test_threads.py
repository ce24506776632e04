import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bbstan
from bbstan.engines.embedded import library, program
from bbstan.runtime import threads


@pytest.fixture
def force_two_threads(monkeypatch):
    """So that the test depends neither on this machine's cores nor on its clock."""
    monkeypatch.setattr(threads, "_MIN_PARALLEL_SECONDS", -1)
    monkeypatch.setattr(program, "_LOADS_BEFORE_THREADS", 0)
    monkeypatch.setattr(threads, "choose_thread_count", lambda _seconds: 2)


def test_threaded_batch_equals_serial_evaluation(force_two_threads, monkeypatch):
    rng = np.random.default_rng(1)
    # stanli differentiates this cdf on a stack that each thread must have been given.
    code = """data { vector[200] y; } parameters { real mu; real s; }
              model { y ~ student_t(4, mu, s); target += von_mises_lcdf(0 | mu / 9, 1); }"""
    model, points = bbstan.Model(code, {"y": rng.normal(size=200)}), rng.normal(1, 1, (101, 2))
    serial_results = [model.log_density_gradient(point) for point in points]

    workers, barrier, evaluate = (
        set(),
        threading.Barrier(2, timeout=60),
        library.Bridge.log_densities,
    )

    def evaluate_at_barrier(*arguments):
        if threading.current_thread() not in workers:
            workers.add(threading.current_thread())
            barrier.wait()
        evaluate(*arguments)

    monkeypatch.setattr(library.Bridge, "log_densities", evaluate_at_barrier)
    log_densities, gradients = model.log_density_gradient(points)
    assert len(workers) == 2
    np.testing.assert_array_equal(log_densities, [value for value, _ in serial_results])
    np.testing.assert_array_equal(gradients, [gradient for _, gradient in serial_results])
    np.testing.assert_array_equal(np.isinf(log_densities), points[:, 1] <= 0)


def test_results_are_independent_of_the_thread():
    code = """parameters { corr_matrix[3] R; }
              model { R ~ lkj_corr(2); }
              generated quantities { real g = normal_rng(von_mises_lcdf(R[1, 2] | 0, 1), 1); }"""
    points = np.random.default_rng(1).normal(size=(4, 3))

    def compute_outputs():
        model = bbstan.Model(code)
        parts = [
            *model.log_density_gradient(points),
            model.bijector.forward(points),
            model.compute_outputs(points, 1).values,
        ]
        return np.column_stack(parts)

    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_array_equal(pool.submit(compute_outputs).result(), compute_outputs())
