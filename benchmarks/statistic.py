"""`bootstrap_statistic` against `scipy.stats.bootstrap`: 4,000 draws and a 95% interval, in CPU time on one core."""

import argparse
import time

import numpy as np
from measure import pin_to_single_core, print_table
from scipy import stats

import bbstan

DRAWS = 4000
SCIPY_BATCH_ELEMENTS = 2**25
"""scipy holds all its resamples at once unless it is given a batch size."""


def compute_mean(y, weights):
    return weights @ y / len(y)


def compute_median(sorted_values, weights):
    """The measured time includes sorting the rows once."""
    return sorted_values[(weights.cumsum(axis=1) >= len(sorted_values) / 2).argmax(axis=1)]


def compute_correlation(data, weights):
    x, y = data
    mx, my, xx, yy, xy = (weights @ np.column_stack([x, y, x * x, y * y, x * y])).T / len(x)
    return (xy - mx * my) / np.sqrt((xx - mx**2) * (yy - my**2))


def compute_resampled_correlation(x, y, axis):
    """Faster than scipy's `pearsonr`, which also computes a p-value."""
    x, y = x - x.mean(axis, keepdims=True), y - y.mean(axis, keepdims=True)
    return (x * y).sum(axis) / np.sqrt((x * x).sum(axis) * (y * y).sum(axis))


def measure_min_cpu_seconds(function, repeats):
    durations = []
    for _ in range(repeats):
        start_time = time.process_time()
        function()
        durations.append(time.process_time() - start_time)
    return min(durations)


def benchmark_statistic(name, row_count, repeats):
    rng = np.random.default_rng(1)
    x = rng.exponential(size=row_count)
    y = x + rng.normal(size=row_count)
    statistic, prepare, scipy_statistic, samples = {
        "mean": (compute_mean, lambda: x, np.mean, (x,)),
        "median": (compute_median, lambda: np.sort(x), np.median, (x,)),
        "correlation": (compute_correlation, lambda: (x, y), compute_resampled_correlation, (x, y)),
    }[name]

    def run_bbstan():
        fit = bbstan.bootstrap_statistic(statistic, prepare(), DRAWS, seed=1, vectorized=True)
        return fit.summary(interval="bca")

    def run_scipy(method):
        options = {
            "n_resamples": DRAWS,
            "batch": SCIPY_BATCH_ELEMENTS // row_count,
            "paired": len(samples) > 1,
        }
        return stats.bootstrap(samples, scipy_statistic, method=method, **options)

    sd_ratio = run_bbstan()["sd"].iloc[0] / run_scipy("percentile").standard_error
    bbstan_seconds = measure_min_cpu_seconds(run_bbstan, repeats)
    scipy_seconds = [
        measure_min_cpu_seconds(lambda method=method: run_scipy(method), repeats)
        for method in ("BCa", "percentile")
    ]
    return [
        name,
        f"{row_count:,}",
        f"{1000 * bbstan_seconds:.1f}",
        *(f"{peer / bbstan_seconds:.1f}x" for peer in scipy_seconds),
        f"{sd_ratio:.2f}",
    ]


def main(quick=False):
    with pin_to_single_core():
        table = [
            benchmark_statistic(name, row_count, 20 if row_count <= 1000 else 2)
            for name in ("mean", "median", "correlation")
            for row_count in ((200, 1000) if quick else (200, 1000, 5000))
        ]
    header = ["Statistic", "rows", "ms", "vs scipy's default (BCa)", "vs its percentile", "sd over scipy's"]
    print_table(header, table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    main(**vars(parser.parse_args()))
