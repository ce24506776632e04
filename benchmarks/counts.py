"""The CPU time of 1,000 draws for a two-arm trial and for censored units, as the counts grow."""

import numpy as np
from measure import pin_to_single_core, print_table
from statistic import measure_min_cpu_seconds

import bbstan

TWO_ARMS = """
data { array[2] int cured; array[2] int treated; }
parameters { vector<lower=0, upper=1>[2] p; }
model { cured ~ binomial(treated, p); }
generated quantities { real lift = p[2] - p[1]; }
"""
CENSORED = """
data { int N; vector[N] t; int late; real end; }
parameters { real<lower=0> rate; }
model { t ~ exponential(rate); target += late * exponential_lccdf(end | rate); }
"""
COUNTS = (10, 1000, 10**6, 10**9)


def time_bootstrap(program, data, repeats):
    """Return the CPU time in milliseconds, formatted for the table."""
    seconds = measure_min_cpu_seconds(
        lambda: bbstan.bootstrap(bbstan.Model(program, data), 1000, 1, workers=1), repeats
    )
    return f"{1000 * seconds:.0f}"


def main(quick=False):
    repeats = 2 if quick else 10
    event_times = np.random.default_rng(1).uniform(size=50)
    with pin_to_single_core():
        two_arm_times = [
            time_bootstrap(TWO_ARMS, {"cured": [4 * n // 10, 6 * n // 10], "treated": [n, n]}, repeats)
            for n in COUNTS
        ]
        censored_times = [
            time_bootstrap(CENSORED, {"t": event_times, "late": n, "end": 1}, repeats) for n in COUNTS
        ]
    print_table(
        ["CPU ms of 1,000 draws", *(f"{count:,}" for count in COUNTS)],
        [
            ["trials in each of two arms", *two_arm_times],
            ["censored units beside 50 events", *censored_times],
        ],
    )


if __name__ == "__main__":
    main()
