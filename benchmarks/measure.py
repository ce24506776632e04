"""Timing and table output for the benchmarks. As a script, it prints the time and peak memory of a bbstan command."""

import os
import resource
import subprocess
import sys
import time
from contextlib import contextmanager


def measure_wall_seconds(function):
    """Return the wall time of one call."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_mean_seconds(function, min_seconds=3.0, min_calls=3):
    """Return the mean wall time of repeated calls, after one warm-up call."""
    function()
    durations = []
    while sum(durations) < min_seconds or len(durations) < min_calls:
        durations.append(measure_wall_seconds(function))
    return sum(durations) / len(durations)


def measure_command(command_line, directory):
    """Return the wall time in seconds and the peak memory in MB of a bbstan command.

    An intermediate process starts the command, so that the peak excludes the memory of this process.
    """
    process = subprocess.run(
        [sys.executable, __file__, *command_line.split()],
        cwd=directory,
        capture_output=True,
        text=True,
        check=True,
    )
    duration, peak_memory = process.stdout.split()
    return float(duration), int(peak_memory)


@contextmanager
def pin_to_single_core():
    """Pin this process and its children to one core."""
    from threadpoolctl import threadpool_limits

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        with threadpool_limits(1):
            yield
    finally:
        os.sched_setaffinity(0, cores)


def print_table(header, rows):
    for row in (header, [":--", *["--:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)


if __name__ == "__main__":
    arguments = [sys.executable, "-m", "bbstan", *sys.argv[1:]]
    duration = measure_wall_seconds(lambda: subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL))
    print(f"{duration:.2f} {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024:.0f}")
