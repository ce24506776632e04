"""The embedded engine with and without BLAS for the products of large design matrices, in CPU time on one core.

python benchmarks/predictors.py [--bootstrap]
"""

import sys
import time
from functools import partial
from unittest.mock import patch

import numpy as np
from bootstrap_models import make_regression_problem
from measure import pin_to_single_core, print_table

import bbstan
from bbstan.engines.embedded import predictor_rewriting

POINT_COUNT, DRAW_COUNT, REPEAT_COUNT = 32, 1000, 2
GRADIENT_SHAPES = [("logistic", 5000, 12), ("logistic", 30_000, 20), ("linear", 4000, 500)]
BOOTSTRAP_SHAPES = [("logistic", 5000, 12), ("logistic", 5000, 30), ("linear", 2000, 200)]


def measure_cpu_seconds(job):
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.process_time()
        job()
        durations.append(time.process_time() - start_time)
    return min(durations)


def measure_loading(problem):
    return measure_cpu_seconds(partial(bbstan.Model, problem.code, problem.data))


def measure_gradients(problem):
    model = bbstan.Model(problem.code, problem.data)
    return measure_cpu_seconds(partial(model.log_density_gradient, np.zeros((POINT_COUNT, model.dims))))


def measure_bootstrap(problem):
    return measure_cpu_seconds(
        lambda: bbstan.bootstrap(bbstan.Model(problem.code, problem.data), DRAW_COUNT, seed=1, workers=1)
    )


def print_comparison(title, measure_problem, shapes):
    rows = []
    for shape in shapes:
        problem = make_regression_problem(*shape)
        with_blas = measure_problem(problem)
        with patch.object(predictor_rewriting, "MIN_ELEMENTS", np.inf):
            without_blas = measure_problem(problem)
        rows.append(
            [
                problem.name,
                f"{1000 * without_blas:.0f}",
                f"{1000 * with_blas:.0f}",
                f"{without_blas / with_blas:.1f}x",
            ]
        )
    print_table([title, "Stan's product, ms", "BLAS, ms", "Speed-up"], rows)


if __name__ == "__main__":
    with pin_to_single_core():
        print_comparison("Loading", measure_loading, GRADIENT_SHAPES)
        print_comparison(f"{POINT_COUNT} gradients", measure_gradients, GRADIENT_SHAPES)
        if "--bootstrap" in sys.argv:
            print_comparison(f"Loading and {DRAW_COUNT} bootstrap draws", measure_bootstrap, BOOTSTRAP_SHAPES)
